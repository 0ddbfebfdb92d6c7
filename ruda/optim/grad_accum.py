"""Gradient accumulation over micro-batches."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any, Self

from ..module import Module, ModuleVisitor, Param, ParamId
from ..module.visitors import cuts_of
from ..settings import NOT_NEGATIVE, check_value
from ..tensor import Backend, Tensor, dtypes, tracing
from ..tensor.partial import Gradient, Rows, added
from ..tensor.stateful import Stateful
from ..transaction import Transaction
from .collective import distributed
from .grads import (
    GradientsParams,
    check_gradients,
    consume_traced,
    parts_of,
    summed,
    unknown_gradients,
)
from .grads_record import GradientsParamsRecord, in_background
from .visitor import visit_all


def _predict_accumulate(self: Any, module: Module, grads: Any, *args: Any, **kwargs: Any) -> None:
    consume_traced(grads)


class GradientsAccumulator(Stateful):
    """Adds up the gradients of a window of micro-batches. Half precision adds up in float32."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._sums: dict[ParamId, Gradient] = {}
        self._count, self._weight = 0, 0.0
        self._is_reduced = False  # whether every micro-batch was, across ranks

    @property
    def count(self) -> int:
        """The number of micro-batches in the window."""
        return self._count

    @property
    def weight(self) -> float:
        """Their total weight."""
        return self._weight

    @tracing.effect(_predict_accumulate)
    def accumulate(
        self, module: Module, grads: GradientsParams, weight: float | Tensor = 1.0
    ) -> None:
        """Add `weight` times `grads`, which are consumed.

        For an exact `mean`, pass the number of samples or tokens that the loss was averaged over.
        """
        weight = weight.item() if isinstance(weight, Tensor) else weight
        check_value("accumulate", "weight", weight, NOT_NEGATIVE)
        parts, transaction = parts_of(grads), Transaction()
        new = summed(parts, module)
        check_gradients("accumulate", module, new)
        check_gradients("accumulate", module, self._sums)
        new = dict(new) if weight else {}  # an empty micro-batch may have NaN gradients
        sums = dict(self._sums)
        if cuts_of(module):
            sums, new = distributed().in_pieces(module, sums, new, float(weight))
        visitor = ModuleGradsAccumulator(sums, new, float(weight))
        visit_all(module, visitor)
        was_reduced = self._is_reduced or not self._count
        window = {
            "_sums": visitor.grads,
            "_count": self._count + 1,
            "_weight": self._weight + float(weight),
            "_is_reduced": was_reduced and all(part._is_reduced for part in parts),
        }
        transaction.add(vars(self).update, window)
        for part in parts:
            part._consume(transaction)
        transaction.commit()

    @tracing.effect(unknown_gradients)
    def grads(self) -> GradientsParams:
        """The weighted sum. The window starts again."""
        return self._close(self._sums, None)

    @tracing.effect(unknown_gradients)
    def mean(self) -> GradientsParams:
        """The weighted mean. The window starts again."""
        return self._close({id: x / self._weight for id, x in self._sums.items()}, self._weight)

    def _close(self, tensors: dict[ParamId, Gradient], weight: float | None) -> GradientsParams:
        result = GradientsParams._of(tensors, weight, self._is_reduced)
        self._reset()
        return result

    def to_record(self) -> GradientsParamsRecord:
        """A snapshot of the window, which stays open."""
        return self._record(is_split=False)

    def _record(self, is_split: bool) -> GradientsParamsRecord:
        return GradientsParamsRecord._of(self._sums, self.count, self._weight, is_split)

    try_to_record = to_record

    def to_record_async(self) -> Awaitable[GradientsParamsRecord]:
        """A snapshot as of this call. The copy to the host does not block the event loop."""
        return in_background(GradientsParamsRecord._of, dict(self._sums), self.count, self._weight)

    def load_record(self, record: Any, backend: Backend) -> Self:
        """Replace the window with a recorded one, and return this accumulator."""
        record = GradientsParamsRecord.from_tree(record)
        sums = GradientsParams.from_record(record, backend)._tensors
        self._sums = {id: x.astype(dtypes.working(x.dtype)) for id, x in sums.items()}
        self._is_reduced = False
        # The record of plain gradients is one micro-batch.
        is_plain = bool(sums) and not record.weight
        self._count, self._weight = (1, 1.0) if is_plain else (record.count, float(record.weight))
        return self


class ModuleGradsAccumulator(ModuleVisitor):
    """Adds `weight` times each parameter's new gradient to its sum in `grads`."""

    def __init__(
        self, grads: dict[ParamId, Gradient], grads_new: dict[ParamId, Gradient], weight: float
    ) -> None:
        self.grads, self.grads_new, self.weight = grads, grads_new, weight

    def visit_float(self, param: Param) -> None:
        new, old = self.grads_new.pop(param.id, None), self.grads.get(param.id)
        if new is not None:
            new = new.astype(dtypes.working(new.dtype))
            new = new if self.weight == 1 else new * self.weight
            total = new if old is None else added(old, new)
            self.grads[param.id] = total.trimmed() if isinstance(total, Rows) else total
