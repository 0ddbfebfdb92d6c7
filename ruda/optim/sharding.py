"""Optimizer state that is shared out among the ranks (ZeRO stage 1; Rajbhandari et al., 2020).

An element-wise rule needs no more than a piece of a parameter, so each is cut into one piece a
rank. Any other rule needs the whole parameter, which then has one owner.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..module import ParamId
from ..tensor import Tensor, concat, ops, stack
from ..tensor.shapes import Shape
from .batches import Batch, Prepared
from .buckets import in_buckets
from .collective import Collective, CollectiveError, check_same, exchange
from .groups import Treatment
from .records import AdaptorRecord
from .slots import Slot, check_fit, check_rule
from .states import map_tensors
from .store import Store


def sharded_store(store: Store, collective: Collective | None) -> Store:
    """The store for a step on these ranks. Loaded state is whole until its first step."""
    if isinstance(store, ShardedStore):
        if store.collective != collective:
            raise ValueError(
                "step: the optimizer's state is sharded, but the module is not replicated on the "
                "same ranks; replicate it, or load to_record() into a new optimizer"
            )
        return store
    return store if collective is None else ShardedStore(collective, store.records())


class ShardedStore(Store):
    """Every rank has a slot of the whole shape for each parameter, with its share of the state."""

    def __init__(self, collective: Collective, waiting: dict[ParamId, AdaptorRecord]) -> None:
        super().__init__()
        self.collective, self.waiting = collective, waiting
        self._owners: dict[ParamId, int] = {}
        self._loads = [0] * collective.size

    def _piece(self, whole: Any) -> Any:
        """Pieces have one length, so the last may overlap. Both ranks then compute the same."""
        size = whole.size
        length = -(-size // self.collective.size)
        start = min(self.collective.rank * length, size - length)
        if type(whole) is not Tensor:  # an array of a loaded record
            return whole.reshape(size)[start : start + length]
        return whole._reshape((size,))._apply(ops.SLICE, region=(range(start, start + length),))

    def _owner(self, id: ParamId, size: int) -> int:
        if id not in self._owners:
            self._owners[id] = self._loads.index(min(self._loads))
            self._loads[self._owners[id]] += size
        return self._owners[id]

    def fitted(self, id: ParamId, treatment: Treatment, path: str, value: Tensor) -> Slot:
        if not treatment.is_elementwise:
            slot = super().fitted(id, treatment, path, value)
            if self._owner(id, value.size) != self.collective.rank:
                slot.state = slot.master = None
            return slot
        live = self.slots.get(id)
        record = live.to_record(copy=False) if live else self.waiting.get(id)
        if record is not None and live and live.shape == value.shape:
            check_rule(record, treatment, path)
        elif record is not None:
            check_fit(record, treatment, path, value, is_saved=not live)
            record = _mapped(self._piece, record)
        slot = Slot(treatment, path, self._piece(value), record)
        slot.shape = value.shape
        return slot

    def prepare(self, batch: Batch, leaves: Sequence[Any], lr: float, unscale: float) -> Prepared:
        """`batch.prepare` for this rank's share. The write also fetches the other shares."""
        results: list[Tensor] = []
        if batch.treatment.is_elementwise:
            share = copy.copy(batch)
            share.rows = [
                (at, slot, self._piece(value), self._piece(grad), is_owned)
                for at, slot, value, grad, is_owned in batch.rows
            ]
            values, write_share = share.prepare(lr, unscale)
            fetch = functools.partial(self._joined, values, [row[1].shape for row in batch.rows])
        else:
            owners = [self._owners[leaves[row[0]]._id] for row in batch.rows]
            write_share, fetch = self._prepare_owned(batch, owners, lr, unscale)

        def write() -> None:
            write_share()
            results.extend(fetch())

        return results, write

    def _prepare_owned(
        self, batch: Batch, owners: list[int], lr: float, unscale: float
    ) -> tuple[Callable[[], None], Any]:
        share = copy.copy(batch)
        own = [number for number, owner in enumerate(owners) if owner == self.collective.rank]
        share.rows = [batch.rows[number] for number in own]
        if own and batch.scales is not None:
            share.scales = stack([batch.scales[number] for number in own])
        try:
            values, write = share.prepare(lr, unscale)
        except Exception as error:  # only the owner runs the rule, and the others would wait
            exchange(self.collective, "a sharded step", str(error))
            raise
        for rank, problem in enumerate(exchange(self.collective, "a sharded step", None)):
            if problem is not None:
                raise CollectiveError(f"{problem} (on rank {rank})")

        def fetch() -> list[Tensor]:
            tensors = dict(enumerate(row[2] for row in batch.rows)) | dict(zip(own, values))
            for root in sorted(set(owners)):
                numbers = [number for number, owner in enumerate(owners) if owner == root]
                send = functools.partial(self.collective.broadcast, root=root)
                received = in_buckets(send, [tensors[n] for n in numbers], self.collective.size)
                tensors.update(zip(numbers, received))
            return list(tensors.values())

        return write, fetch

    def _joined(self, pieces: list[Tensor], shapes: list[Shape]) -> list[Tensor]:
        return in_buckets(self.collective.all_gather, pieces, self.collective.size, shapes, _whole)

    def records(self) -> dict[ParamId, AdaptorRecord]:
        """The whole state on every rank, in arrays on the host, since it may not fit a GPU."""
        counts = exchange(self.collective, "to_record of a sharded optimizer", len(self.slots))
        check_same("to_record", "the number of states", counts, "record the same optimizer")
        records = dict(self.waiting)
        for id, slot in self.slots.items():
            record = slot.to_record(copy=False)
            if not slot.treatment.is_elementwise:
                trees = exchange(self.collective, "to_record", record and record.to_tree())
                tree = trees[self._owners[id]]
                record = tree and AdaptorRecord.from_tree(tree)
            elif record is not None:
                record = _mapped(functools.partial(self._on_host, slot.shape), record)
            if record is not None:
                records[id] = record
        return records

    def _on_host(self, shape: Shape, piece: Tensor) -> Any:
        return self._joined([piece], [shape])[0].numpy()


def _mapped(function: Callable[[Any], Any], record: AdaptorRecord) -> AdaptorRecord:
    state, master = map_tensors(function, (record.state, record.master))
    return dataclasses.replace(record, state=state, master=master)


def _whole(pieces: Tensor, shape: Shape) -> Tensor:
    """The tensor whose pieces are the rows of `pieces`."""
    if pieces.size == math.prod(shape):
        return pieces.reshape(shape)
    full, rest = divmod(math.prod(shape), pieces.shape[1])
    return concat([pieces[:full].flatten(), pieces[-1, pieces.shape[1] - rest :]]).reshape(shape)
