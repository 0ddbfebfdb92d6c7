"""The sum or mean of gradients across ranks, which need not hold the same ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..module import ParamId
from ..optim import Collective, CollectiveError, ReduceOperation
from ..tensor import Backend, Tensor, concat, dtypes
from ..tensor.functions import zero_padded
from ..tensor.partial import Gradient, Rows, whole
from .agreement import check_same, checked_operation, exchange
from .buckets import in_buckets
from .pieces import Cut, Piece, reduce_scatter


def all_reduce(
    grads: dict[ParamId, Gradient], weight: float | None, collective: Collective, op: str
) -> dict[ParamId, Gradient]:
    """The work of `GradientsParams.all_reduce`."""
    op, own = checked_operation(op), RankGradients(grads, weight)
    if collective.size == 1:
        return grads
    headers, ops = zip(*exchange(collective, "all_reduce", (own.header, op.value)))
    check_same("all_reduce", "op", ops, "pass the same on every rank")
    return own.reduce("all_reduce", collective, op, headers)


class Header(NamedTuple):
    layout: int  # a hash of the ids, shapes and kinds
    weight: float | None
    has_any: bool
    has_rows: bool
    pieces: int  # a hash of the ids of those that are in pieces


class RankGradients:
    """One rank's gradients, and the weight of their mean if they have one.

    The ranks first exchange a `header` of a fixed size. They list their gradients only if the
    headers differ.
    """

    def __init__(self, grads: Mapping[ParamId, Gradient], weight: float | None) -> None:
        self._pieces = {id: grads[id] for id in sorted(grads) if type(grads[id]) is Piece}
        self._grads = {id: grads[id] for id in sorted(grads) if id not in self._pieces}
        # Unlike that of a string, the hash of numbers is the same in every process.
        layout = [
            (id, x.shape, x.dtype.itemsize == 8, type(x) is Rows) for id, x in self._grads.items()
        ]
        has_rows = any(is_rows for *_, is_rows in layout)
        self.header = Header(
            hash(tuple(layout)), weight, bool(grads), has_rows, hash(tuple(self._pieces))
        )

    def reduce(
        self,
        name: str,
        collective: Collective,
        op: ReduceOperation,
        headers: Sequence[Header],
        locate: Callable[[ParamId], tuple[str, Backend]] | None = None,
        scatters: bool = False,
    ) -> dict[ParamId, Gradient]:
        """The combined gradients, or with `scatters` this rank's pieces of them.

        `locate` gives a parameter's path and backend.
        """
        remedy = "every rank must keep the same gradients of a sharded model"
        check_same(name, "the hash of the ids", [x.pieces for x in headers], remedy)
        # Half precision could overflow in the sum, and would lose the small terms.
        grads = {id: x.astype(dtypes.working(x.dtype)) for id, x in self._grads.items()}
        if any(header.layout != self.header.layout for header in headers):
            grads = _completed(name, collective, grads, locate)
        result, weights, share = dict(self._pieces), weights_in(headers), None
        if op is ReduceOperation.Sum:
            result = {id: piece * float(collective.size) for id, piece in result.items()}
        elif min(weights) != max(weights):
            op, share = ReduceOperation.Sum, weights[collective.rank] / math.fsum(weights)

        def send(flat: Tensor) -> Tensor:
            flat = flat if share is None else flat * share
            return (
                reduce_scatter(collective, flat, op)
                if scatters
                else collective.all_reduce(flat, op)
            )

        dense = {id: x for id, x in grads.items() if isinstance(x, Tensor)}
        if scatters and locate:
            cuts = [Cut(locate(id)[0], x.shape, collective) for id, x in dense.items()]
            pieces = in_buckets(send, list(dense.values()), collective.size, cuts, _WHOLE_TO_PIECE)
            result.update(zip(dense, map(Cut.holding, cuts, pieces)))
        else:
            result.update(zip(dense, in_buckets(send, list(dense.values()), collective.size)))
        for id, rows in grads.items():
            if isinstance(rows, Rows):
                total = _summed_rows(name, collective, rows if share is None else rows * share)
                result[id] = total / float(collective.size) if op is ReduceOperation.Mean else total
        return result


_WHOLE_TO_PIECE = Cut.stacked, Cut.trimmed


def _summed_rows(name: str, collective: Collective, rows: Rows) -> Rows:
    """Every rank gets all ranks' rows, and adds them up in the order of the ranks."""
    rows = rows.trimmed()
    counts = exchange(collective, name, len(rows.indices))

    def gathered(x: Tensor) -> Tensor:
        margins = [(0, max(counts) - len(x)), *[(0, 0)] * (x.ndim - 1)]
        stacked = collective.all_gather(zero_padded(x, margins))
        return concat([stacked[rank, :count] for rank, count in enumerate(counts)])

    return Rows.summed([rows.map_tensors(gathered)]) if any(counts) else rows


def weights_in(headers: Sequence[Header]) -> list[float]:
    """Without weights all ranks count alike. Among weights, a plain gradient counts once."""
    if all(x.weight is None for x in headers):
        return [1.0] * len(headers)
    return [float(x.has_any) if x.weight is None else x.weight for x in headers]


def _completed(
    name: str,
    collective: Collective,
    grads: dict[ParamId, Gradient],
    locate: Callable[[ParamId], tuple[str, Backend]] | None,
) -> dict[ParamId, Gradient]:
    """The gradients in id order, with zeros for those that only other ranks have.

    One is of rows only if it is so on every rank that has it.
    """
    listing = {id: (x.shape, x.dtype.name, type(x) is Rows) for id, x in grads.items()}
    first: dict[ParamId, tuple[int, Any]] = {}
    dense = set()
    for rank, theirs in enumerate(exchange(collective, name, listing)):
        for id, (*form, is_rows) in theirs.items():
            dense |= set() if is_rows else {id}
            earlier, known = first.setdefault(id, (rank, form))
            if form != known:
                raise CollectiveError(
                    f"{name}: the gradient of {locate(id)[0] if locate else id} has shape "
                    f"{known[0]} and dtype {known[1]} on rank {earlier}, but {form[0]} and "
                    f"{form[1]} on rank {rank}; every rank must train the same model"
                )
    spare: Any = None if locate else _some_backend(name, collective, grads)

    def completed(id: ParamId) -> Gradient:
        if id in grads:
            return whole(grads[id]) if id in dense else grads[id]
        (shape, dtype), backend = first[id][1], locate(id)[1] if locate else spare
        if id in dense:
            return Tensor.zeros(shape, backend, dtype)
        return Rows(Tensor.zeros((0, *shape[1:]), backend, dtype), shape, Tensor.arange(0, backend))

    return {id: completed(id) for id in sorted(first)}


def _some_backend(name: str, collective: Collective, grads: dict[ParamId, Gradient]) -> Any:
    """A rank without gradients takes the last backend that it used, or else another rank's."""
    own = next((x.backend for x in grads.values()), getattr(collective, "_last_backend", None))
    if all(exchange(collective, name, own is not None)):
        return own
    return next(x for x in [own, *exchange(collective, name, own)] if x is not None)
