"""`DataLoader`: the order of the samples, each rank's share, and the position."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..settings import COUNT, WHOLE, check_value
from ..tensor.protocol import Array
from ..tensor.random import Stream, stream, using
from .prefetch import prefetched
from .source import Source

if TYPE_CHECKING:
    from ..distributed import Collective


class DataLoader:
    """Batches of NumPy arrays. A loop over it runs from its position to the end of the epoch.

    Args:
        dataset: an array, anything with `__len__` and `__getitem__`, or a tuple or dict of those.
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
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        workers: int = 0,
        prefetch: int = 2,
        collective: Collective | None = None,
    ) -> None:
        check_value("DataLoader", "batch_size", batch_size, COUNT)
        check_value("DataLoader", "seed", 0 if seed is None else seed, WHOLE)
        check_value("DataLoader", "workers", workers, WHOLE)
        check_value("DataLoader", "prefetch", prefetch, COUNT)
        self._source, self._collective = Source(dataset, collate), collective
        self._rank, self._ranks = (collective.rank, collective.size) if collective else (0, 1)
        self._stride = int(batch_size) * self._ranks
        self._shuffle, self._drop_last = bool(shuffle), drop_last
        self._workers, self._ahead = workers, workers * prefetch
        if len(self) == 0:
            raise ValueError(
                f"DataLoader: drop_last leaves no batch, since a step takes {self._stride} samples "
                f"and there are {self._source.length}; use a smaller batch_size"
            )
        if seed is None:
            seed = int(stream().next_key()[0])
            seed = collective.all_gather_object(seed)[0] if collective else seed
        self._seed, self._last_size = int(seed), 0
        self.set_epoch(0)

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
        """The number of batches that are left in this epoch."""
        return len(self._starts(self._offset))

    @property
    def last_size(self) -> int:
        """The number of samples in the batch that this rank got last."""
        return self._last_size

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch."""
        check_value("set_epoch", "epoch", epoch, WHOLE)
        # The offset counts the samples of all ranks, so it holds for any number of them.
        self._epoch, self._offset, self._loop = int(epoch), 0, object()

    def __len__(self) -> int:
        return len(self._starts(0))

    def _starts(self, offset: int) -> range:
        spare = self._stride - 1 if self._drop_last else 0
        return range(offset, self._source.length - spare, self._stride)

    def __iter__(self) -> Generator[Any, None, None]:
        loop = self._loop = object()
        starts, length = self._starts(self._offset), self._source.length
        # Unlike those of NumPy's Generator, RandomState's shuffles are the same in every release.
        shuffler = np.random.RandomState(np.random.PCG64([self._seed, self._epoch]))
        order = shuffler.permutation(length) if self._shuffle else np.arange(length)
        make = functools.partial(self._batch, self._seed, self._epoch, order)
        try:
            with closing(prefetched(make, starts, self._workers, self._ahead)) as batches:
                for start, (batch, size) in zip(starts, batches):
                    self._offset, self._last_size = min(start + self._stride, length), size
                    yield batch
                    if self._loop is not loop:
                        raise RuntimeError(
                            "DataLoader: it was moved or looped over inside a loop over it; "
                            "make a second loader for that"
                        )
        finally:  # also when `zip` or `break` leaves after the last batch
            if self._loop is loop and not self.remaining:
                self.set_epoch(self._epoch + 1)

    def _batch(self, seed: int, epoch: int, order: Array, start: int) -> tuple[Any, int]:
        indices = np.array_split(order[start : start + self._stride], self._ranks)[self._rank]
        with using(Stream(seed, f"data/{epoch}/{start}/{self._rank}")):
            return self._source.batch(indices), len(indices)

    def to_record(self) -> dict[str, Any]:
        """The seed and the position after the last batch handed out, as plain data."""
        position = {"seed": self._seed, "epoch": self._epoch, "offset": self._offset}
        return {"kind": "loader", **self._identity(), **position}

    def _identity(self) -> dict[str, Any]:
        return {"length": self._source.length, "shuffle": self._shuffle}

    def load_record(self, record: Any) -> Self:
        """Go to a record's position, and return this loader. Batch size and ranks may differ."""
        tree = tree_of(record, "loader")
        for name, value in self._identity().items():
            if (saved := field_of(tree, name, int)) != value:
                raise RecorderError(
                    f"DataLoader: the record has {name}={saved}, but this loader has {value}; "
                    "resume with the same data and order"
                )
        seed, epoch, offset = (field_of(tree, name, int) for name in ("seed", "epoch", "offset"))
        if min(seed, epoch, offset) < 0 or offset > self._source.length:
            raise RecorderError(f"DataLoader: no position {seed=}, {epoch=}, {offset=} exists")
        self.set_epoch(epoch)
        self._seed, self._offset = seed, offset
        return self
