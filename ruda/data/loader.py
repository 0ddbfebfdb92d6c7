"""`DataLoader`: the loop over an epoch, and the position in it."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..settings import COUNT, WHOLE, check_value
from ..tensor.random import Stream, stream, using
from .collate import Collate
from .epoch import Batching, Epoch, Step, epoch_random
from .order import IndexedEpoch, Order, Sampler, check_ranks_agree, check_sampler, sampled_order
from .prefetch import prefetched
from .source import Source
from .streams import StreamEpoch, StreamSource, is_stream

if TYPE_CHECKING:
    from ..distributed import Collective


class DataLoader:
    """Batches of NumPy arrays. A loop over it runs from its position to the end of the epoch.

    Args:
        dataset: an array, anything with `__len__` and `__getitem__`, or a tuple or dict of those.
            Any other iterable, or a function that returns one, is a stream without a length.
        batch_size: the samples in one rank's batch.
        shuffle: whether each epoch has an order of its own.
        seed: decides the order, and what the data set and `collate` draw from ruda's random
            stream. By default it is drawn from that stream.
        drop_last: whether to leave out a last step that is not full.
        collate: makes a batch of a list of samples, in place of `default_collate`.
        workers: the threads that make batches in the background. They change no result.
        prefetch: the batches that each worker makes ahead.
        collective: shares out every step among its ranks. All get the same number of batches,
            so the last may have no rows.
        sampler: gives each epoch's indices, or its batches of indices. It is a list, or a function
            `(epoch, batch_size, random)` such as a `WeightedSampler` or a `LengthSampler`.
        shuffle_buffer: the samples among which a stream is shuffled.
    """

    # A loader that version 0.1.0 pickled lacks these.
    _sampler: Sampler | None = None
    _opened: Epoch | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        collate: Collate | None = None,
        workers: int = 0,
        prefetch: int = 2,
        collective: Collective | None = None,
        sampler: Sampler | None = None,
        shuffle_buffer: int = 1000,
    ) -> None:
        check_value("DataLoader", "batch_size", batch_size, COUNT)
        check_value("DataLoader", "seed", 0 if seed is None else seed, WHOLE)
        check_value("DataLoader", "workers", workers, WHOLE)
        check_value("DataLoader", "prefetch", prefetch, COUNT)
        check_value("DataLoader", "shuffle_buffer", shuffle_buffer, COUNT)
        if collate is not None and not callable(collate):
            raise TypeError(f"DataLoader: collate must be a function, got {collate!r}")
        if sampler is not None and shuffle:
            raise ValueError("DataLoader: a sampler decides the order, so leave out shuffle=True")
        self._source: Source | StreamSource
        if not is_stream(dataset):
            self._source = Source(dataset, collate)
        elif sampler is None:
            self._source = StreamSource(dataset, collate, int(shuffle_buffer) if shuffle else None)
        else:
            raise ValueError("DataLoader: a sampler needs a data set with a length, got a stream")
        self._sampler, self._collective = sampler, collective
        self._rank, self._ranks = (collective.rank, collective.size) if collective else (0, 1)
        self._stride = int(batch_size) * self._ranks
        self._shuffle, self._drop_last = bool(shuffle), drop_last
        self._workers, self._ahead = workers, workers * prefetch
        if seed is None:
            seed = int(stream().next_key()[0])
            seed = collective.all_gather_object(seed)[0] if collective else seed
        self._seed, self._last_size = int(seed), 0
        self.set_epoch(0)
        if isinstance(self._source, Source):
            if sampler is not None:
                check_sampler(sampler, self._source.length, self._seed, int(batch_size))
                if collective:
                    check_ranks_agree(self._order(self._source.length, self._seed, 0), collective)
            self._current()  # which raises if there is no batch

    @property
    def collective(self) -> Collective | None:
        """The ranks among which the samples are shared out."""
        return self._collective

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._epoch

    @property
    def remaining(self) -> int:
        """The number of batches that are left in this epoch. For a stream it is 1 until none is."""
        return self._current().remaining(self._offset)

    @property
    def last_size(self) -> int:
        """The number of samples in the batch that this rank got last."""
        return self._last_size

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch."""
        check_value("set_epoch", "epoch", epoch, WHOLE)
        # The offset counts the samples of all ranks, so it holds for any number of them.
        self._epoch, self._offset, self._loop = int(epoch), 0, object()
        self._opened = None

    def __len__(self) -> int:
        if isinstance(self._source, StreamSource):
            raise TypeError("DataLoader: a stream has no length")
        return self._current().remaining(0)

    def __bool__(self) -> bool:
        return True  # also for a stream, where Python would ask for the length

    def __iter__(self) -> Generator[Any, None, None]:
        loop = self._loop = object()
        if isinstance(self._source, StreamSource):
            self._opened = None  # so that a stream which has failed is tried again
        epoch = self._current()
        is_over = not epoch.remaining(self._offset)
        make = functools.partial(self._step, epoch, self._seed, self._epoch)
        steps = prefetched(make, epoch.starts(self._offset), self._workers, self._ahead)
        try:
            with closing(steps):
                while not is_over:
                    step = next(steps)
                    self._offset, self._last_size, is_over = step.end, step.size, step.is_last
                    epoch.release(step.end)
                    yield step.batch
                    if self._loop is not loop:
                        raise RuntimeError(
                            "DataLoader: it was moved or looped over inside a loop over it; "
                            "make a second loader for that"
                        )
        finally:  # also when `zip` or `break` leaves after the last batch
            if self._loop is loop and is_over:
                self.set_epoch(self._epoch + 1)

    def _step(self, epoch: Epoch, seed: int, number: int, start: int) -> Step:
        with using(Stream(seed, f"data/{number}/{start}/{self._rank}")):
            return epoch.step(start)

    @property
    def _batching(self) -> Batching:
        return Batching(self._stride // self._ranks, self._rank, self._ranks, self._drop_last)

    def _current(self) -> Epoch:
        """This epoch. It is opened on first use, so moving the position reads no stream."""
        if self._opened is None:
            source = self._source
            if isinstance(source, StreamSource):
                reader = source.reader_at(self._seed, self._epoch, self._offset)
                self._opened = StreamEpoch(reader, source.collate, self._batching)
            else:
                order = self._order(source.length, self._seed, self._epoch)
                self._opened = IndexedEpoch(source, order, self._batching)
        return self._opened

    def _order(self, length: int, seed: int, epoch: int) -> Order:
        if self._sampler is not None:
            return sampled_order(self._sampler, length, seed, epoch, self._batching.batch_size)
        if self._shuffle:
            return Order(epoch_random(seed, epoch).permutation(length))
        return Order(np.arange(length))

    def to_record(self) -> dict[str, Any]:
        """The seed and the position after the last batch handed out, as plain data."""
        position = {"seed": self._seed, "epoch": self._epoch, "offset": self._offset}
        if self._sampler is not None and self._offset:
            epoch = self._current()
            assert isinstance(epoch, IndexedEpoch)
            position["order"] = epoch.order.checksum()
        identity = {name: x for name, x in self._identity().items() if x is not None}
        return {"kind": "loader", **identity, **position}

    def _identity(self) -> dict[str, int | None]:
        source = self._source
        return {
            "length": source.length,
            "shuffle": self._shuffle,
            "sampler": None if self._sampler is None else True,
            "shuffle_buffer": source.buffer_size if isinstance(source, StreamSource) else None,
        }

    def load_record(self, record: Any) -> Self:
        """Go to a record's position, and return this loader. Batch size and ranks may differ."""
        tree = tree_of(record, "loader")
        for name, value in self._identity().items():
            if (saved := field_of(tree, name, int, None)) != value:
                raise RecorderError(
                    f"DataLoader: the record has {name}={saved}, but this loader has {value}; "
                    "resume with the same data and order"
                )
        seed, epoch, offset = (field_of(tree, name, int) for name in ("seed", "epoch", "offset"))
        if min(seed, epoch, offset) < 0 or offset > self._last_offset(tree):
            raise RecorderError(f"DataLoader: no position {seed=}, {epoch=}, {offset=} exists")
        self.set_epoch(epoch)
        self._seed, self._offset = seed, offset
        return self

    def _last_offset(self, tree: Mapping[str, Any]) -> float:
        """Where the record's epoch ends, once its order is known to be this loader's."""
        if isinstance(self._source, StreamSource):
            return math.inf
        if self._sampler is None or tree["offset"] == 0:
            return self._source.length
        order = self._order(self._source.length, tree["seed"], tree["epoch"])
        if order.checksum() != field_of(tree, "order", int):
            raise RecorderError(
                f"DataLoader: the sampler gives another order for epoch {tree['epoch']} than the "
                "saved one did; resume with the same sampler, and with the same batch_size if "
                "it makes whole batches"
            )
        return len(order.indices)
