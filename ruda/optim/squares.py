"""Sums of squares of many gradients, in one pass and without overflow."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..kernel import multi_tensor
from ..tensor import Backend, Tensor, concat, dtypes, stack, where
from ..tensor.decorator import moved_to
from ..tensor.dtypes import FLOAT64, DType
from ..tensor.observer import observe_kernel
from ..tensor.partial import Gradient, held
from ..tensor.protocol import MultiTensorKernel

_SHRINK = 2.0**-600  # keeps the squares of the largest float64 values finite


def _squares(tensors: list[Tensor], scalars: Sequence[Any]) -> Tensor:
    wide = tensors[0].astype(FLOAT64)
    return (wide * scalars[0] if tensors[0].dtype == FLOAT64 else wide) ** 2


@functools.lru_cache(maxsize=64)
def _squares_kernel(backend: Backend, dtype: DType) -> MultiTensorKernel:
    return backend._multi_tensor_kernel(multi_tensor.trace(_squares, [dtype], 1))


def _sums(grads: list[Tensor], factor: float) -> Tensor:
    backend = grads[0].backend
    if not backend._has_kernels:
        return stack([_squares([grad], [factor]).sum() for grad in grads])
    sums, factors = _squares_kernel(backend, grads[0].dtype).sums, np.array([[factor]] * len(grads))
    result: Tensor = observe_kernel(backend, "optimizer kernel", lambda: sums(grads, factors))
    return result


def square_sums(grads: list[Any]) -> list[Tensor]:
    """Σ g² in float64 for each of some contiguous gradients of one kind, dtype and backend.

    For float64 gradients the sums of their shrunken squares follow. `roots` takes both.
    """
    first = grads[0]
    factors = (1.0, _SHRINK) if first.dtype == FLOAT64 else (1.0,)
    if type(first) is Tensor:
        return [_sums(grads, factor) for factor in factors]
    return [first.total(_sums(list(map(held, grads)), factor)) for factor in factors]


def roots(sums: Tensor, shrunken: Tensor | None = None) -> Tensor:
    norms = sums.sqrt()
    return norms if shrunken is None else where(norms.isfinite(), norms, shrunken.sqrt() / _SHRINK)


def contiguous(grad: Any) -> Any:
    if type(grad) is Tensor:
        return grad.backend._contiguous(grad)
    return grad.map_tensors(grad.backend._contiguous)


def joint_norm(grads: Collection[Gradient]) -> Tensor:
    """The norm of all the gradients together, in at least float32, on the first one's backend."""
    if any(grad.backend.depth for grad in grads):  # a decorator must see each op
        parts = [held(grad).astype(dtypes.working(grad.dtype)).norm() for grad in grads]
        return stack([moved_to(parts[0].backend.base, x) for x in parts]).norm()
    batches: dict[tuple[type, DType, Backend], list[Gradient]] = {}
    for grad in grads:
        batches.setdefault((type(grad), grad.dtype, grad.backend), []).append(contiguous(grad))
    norms = [roots(*square_sums(batch)) for batch in batches.values()]
    dtype = max((dtypes.working(kind[1]) for kind in batches), key=lambda x: x.itemsize)
    return concat([moved_to(norms[0].backend, x) for x in norms]).norm().astype(dtype)
