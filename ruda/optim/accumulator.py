"""Gradient accumulation over micro-batches."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, Self

from ..module import Module, ParamId
from ..settings import NOT_NEGATIVE, check_value
from ..tensor import Backend, Tensor, dtypes, tracing
from .gradients import GradAdaptor, GradientsParams, misfit, strangers, unknown_gradients
from .gradients_record import GradientsParamsRecord, in_background


def _consume_traced(self: Any, module: Module, grads: Any, weight: Any = 1.0) -> None:
    GradAdaptor(grads)._consume()


class GradientsAccumulator:
    """Adds up the gradients of a window of micro-batches. Half precision adds up in float32."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._sums: dict[ParamId, Tensor] = {}
        self._count, self._weight = 0, 0.0
        self._is_reduced = False  # whether every micro-batch was, across ranks

    @property
    def count(self) -> int:
        """The number of micro-batches in the window."""
        tracing.refuse("reading an accumulator's count")
        return self._count

    @property
    def weight(self) -> float:
        """Their total weight."""
        tracing.refuse("reading an accumulator's weight")
        return self._weight

    @tracing.effect(_consume_traced)
    def accumulate(self, module: Module, grads: GradientsParams, weight: float = 1.0) -> None:
        """Add `weight` times `grads`, which are consumed.

        For an exact `mean`, pass the number of samples or tokens that the loss was averaged over.
        """
        weight = weight.item() if isinstance(weight, Tensor) else weight
        check_value("accumulate", "weight", weight, NOT_NEGATIVE)
        source, params = GradAdaptor(grads), {p.id: (path, p) for path, p in module.named_params()}
        new, sums = source._summed(module), {}
        for ids in (new, self._sums):
            if ids.keys() - params.keys():
                raise strangers("accumulate", ids, module)
        for id, grad in new.items():
            (path, param), old = params[id], self._sums.get(id)
            for tensor in (grad,) if old is None else (grad, old):
                if problem := misfit("accumulate", path, param.value, tensor):
                    raise problem
            if weight:  # an empty micro-batch may have NaN gradients
                grad = grad.astype(dtypes.working(grad.dtype))
                grad = grad if weight == 1 else grad * float(weight)
                sums[id] = grad if old is None else old + grad._move(old.backend, grad.dtype)
        self._sums |= sums
        was_reduced = self._is_reduced or not self._count
        self._is_reduced = was_reduced and all(part._is_reduced for part in source._parts)
        self._count, self._weight = self._count + 1, self._weight + float(weight)
        source._consume()

    @tracing.effect(unknown_gradients)
    def grads(self) -> GradientsParams:
        """The weighted sum. The window starts again."""
        return self._close(self._sums, None)

    @tracing.effect(unknown_gradients)
    def mean(self) -> GradientsParams:
        """The weighted mean. The window starts again."""
        return self._close({id: x / self._weight for id, x in self._sums.items()}, self._weight)

    def _close(self, tensors: dict[ParamId, Tensor], weight: float | None) -> GradientsParams:
        result = GradientsParams._of(tensors)
        result._weight, result._is_reduced = weight, self._is_reduced
        self._reset()
        return result

    def to_record(self) -> GradientsParamsRecord:
        """A snapshot of the window, which stays open."""
        return GradientsParamsRecord._of(self._sums, self.count, self._weight)

    try_to_record = to_record

    def to_record_async(self) -> Awaitable[GradientsParamsRecord]:
        """A snapshot as of this call. The copy to the host does not block the event loop."""
        return in_background(GradientsParamsRecord._of, dict(self._sums), self.count, self._weight)

    def load_record(self, record: Any, backend: Backend) -> Self:
        """Replace the window with a recorded one, and return this accumulator."""
        tracing.refuse("loading an accumulator")
        record = GradientsParamsRecord.from_tree(record)
        sums = GradientsParams.from_record(record, backend)._tensors
        self._sums = {id: x.astype(dtypes.working(x.dtype)) for id, x in sums.items()}
        self._is_reduced = False
        # The record of plain gradients is one micro-batch.
        is_plain = bool(sums) and not record.weight
        self._count, self._weight = (1, 1.0) if is_plain else (record.count, float(record.weight))
        return self
