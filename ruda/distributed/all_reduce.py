"""The sum or mean of gradients across ranks, which need not hold the same ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..module import ParamId
from ..optim import Collective, CollectiveError, ReduceOperation
from ..tensor import Backend, Tensor, dtypes
from .agreement import check_same, checked_operation, exchange
from .buckets import in_buckets


def all_reduce(
    grads: dict[ParamId, Tensor], weight: float | None, collective: Collective, op: str
) -> dict[ParamId, Tensor]:
    """The work of `GradientsParams.all_reduce`."""
    op, own = checked_operation(op), RankGradients(grads, weight)
    if collective.size == 1:
        return grads
    headers, ops = zip(*exchange(collective, "all_reduce", (own.header, op.value)))
    check_same("all_reduce", "op", ops, "pass the same on every rank")
    return own.reduce("all_reduce", collective, op, headers)


class RankGradients:
    """One rank's gradients, and the weight of their mean if they have one.

    The ranks first exchange a `header` of a fixed size. They list their gradients only if the
    headers differ.
    """

    def __init__(self, grads: Mapping[ParamId, Tensor], weight: float | None) -> None:
        self._grads = {id: grads[id] for id in sorted(grads)}
        # Unlike that of a string, the hash of numbers is the same in every process.
        layout = [(id, x.shape, x.dtype.itemsize == 8) for id, x in self._grads.items()]
        self.header = hash(tuple(layout)), weight, bool(grads)

    def reduce(
        self,
        name: str,
        collective: Collective,
        op: ReduceOperation,
        headers: Sequence[Any],
        locate: Callable[[ParamId], tuple[str, Backend]] | None = None,
    ) -> dict[ParamId, Tensor]:
        """The combined gradients. `locate` gives a parameter's path and backend."""
        # Half precision could overflow in the sum, and would lose the small terms.
        grads = {id: x.astype(dtypes.working(x.dtype)) for id, x in self._grads.items()}
        if any(header[0] != self.header[0] for header in headers):
            grads = _completed(name, collective, grads, locate)
        tensors, weights = list(grads.values()), weights_in(headers)
        share = None
        if op is ReduceOperation.Mean and min(weights) != max(weights):
            op, share = ReduceOperation.Sum, weights[collective.rank] / math.fsum(weights)

        def send(flat: Tensor) -> Tensor:
            return collective.all_reduce(flat if share is None else flat * share, op)

        return dict(zip(grads, in_buckets(send, tensors, collective.size)))


def weights_in(headers: Sequence[Any]) -> list[float]:
    """Without weights all ranks count alike. Among weights, a plain gradient counts once."""
    if all(weight is None for _, weight, _ in headers):
        return [1.0] * len(headers)
    return [float(has_any) if weight is None else weight for _, weight, has_any in headers]


def _completed(
    name: str,
    collective: Collective,
    grads: dict[ParamId, Tensor],
    locate: Callable[[ParamId], tuple[str, Backend]] | None,
) -> dict[ParamId, Tensor]:
    """The gradients in id order, with zeros for those that only other ranks have."""
    listing = {id: (x.shape, x.dtype.name) for id, x in grads.items()}
    first: dict[ParamId, tuple[int, Any]] = {}
    for rank, theirs in enumerate(exchange(collective, name, listing)):
        for id, form in theirs.items():
            earlier, known = first.setdefault(id, (rank, form))
            if form != known:
                raise CollectiveError(
                    f"{name}: the gradient of {locate(id)[0] if locate else id} has shape "
                    f"{known[0]} and dtype {known[1]} on rank {earlier}, but {form[0]} and "
                    f"{form[1]} on rank {rank}; every rank must train the same model"
                )
    spare: Any = None if locate else _some_backend(name, collective, grads)

    def zeros(id: ParamId) -> Tensor:
        shape, dtype = first[id][1]
        return Tensor.zeros(shape, locate(id)[1] if locate else spare, dtype)

    return {id: grads[id] if id in grads else zeros(id) for id in sorted(first)}


def _some_backend(name: str, collective: Collective, grads: dict[ParamId, Tensor]) -> Any:
    """A rank without gradients takes the last backend that it used, or else another rank's."""
    own = next((x.backend for x in grads.values()), getattr(collective, "_last_backend", None))
    if all(exchange(collective, name, own is not None)):
        return own
    return next(x for x in [own, *exchange(collective, name, own)] if x is not None)
