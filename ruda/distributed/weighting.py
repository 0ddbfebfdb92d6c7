"""A backward pass of a sharded model in which the ranks do not count alike."""

from __future__ import annotations

from contextvars import ContextVar, copy_context
from typing import Any

from ..module import Module
from ..optim import Collective, GradientsParams, ReduceOperation
from ..tensor import Tensor, where
from ..tensor.decorator import moved_to, on_base
from ..tensor.dtypes import FLOAT64, working

_factor: ContextVar[Tensor | None] = ContextVar("factor", default=None)


def weighted(grad: Tensor) -> Tensor:
    """One rank's whole gradient, as it goes into the mean over the ranks."""
    grad, factor = grad.astype(working(grad.dtype)), _factor.get()
    if factor is None:
        return grad
    factor = moved_to(grad.backend, factor).astype(grad.dtype)
    return where(factor > 0, grad * factor, 0.0)  # a rank with nothing to count may have NaN


def weighted_backward(
    loss: Tensor, model: Module, weight: Any, collective: Collective
) -> tuple[GradientsParams, Tensor]:
    """The gradients of the ranks' losses, averaged by `weight`, and the mean weight."""
    own = Tensor(
        on_base(weight) if isinstance(weight, Tensor) else weight, loss.backend.base, FLOAT64
    )
    mean = collective.all_reduce(own.reshape(()), ReduceOperation.Mean)

    def backward() -> GradientsParams:
        _factor.set(own.reshape(()) / mean)
        grads = GradientsParams.from_grads(loss.backward(), model)._tensors
        return GradientsParams._of(
            {id: weighted(x) if isinstance(x, Tensor) else x for id, x in grads.items()}
        )

    return copy_context().run(backward), mean
