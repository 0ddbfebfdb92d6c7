"""Data without a length. A position in it is reached by reading it again from the start."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import numpy as np

from ..record import RecorderError
from ..tensor.random import Stream, using
from .collate import Collate, default_collate, without_rows
from .epoch import Batching, Step, announce_epoch, epoch_random
from .source import is_indexable

_RESTARTABLE = "give the loader a function that returns a new iterator"


def is_stream(dataset: object) -> bool:
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        # PyTorch's may have a length, and inherits a `__getitem__` that only raises.
        getter = getattr(type(dataset), "__getitem__", None)
        if getattr(getter, "__module__", "").startswith("torch."):
            return True
    # A set has another order in the next process, so no position in it could be resumed.
    if is_indexable(dataset) or isinstance(dataset, str | Set | type):
        return False
    return isinstance(dataset, Iterable) or callable(dataset)


class StreamSource:
    """An iterable, or a function that returns one. With a `buffer_size` it is shuffled."""

    length = None

    def __init__(
        self,
        dataset: Iterable[Any] | Callable[[], Iterable[Any]],
        collate: Collate | None,
        buffer_size: int | None,
    ) -> None:
        self._dataset, self.buffer_size = dataset, buffer_size
        self.collate = default_collate if collate is None else collate
        self._reader: Reader | None = None

    def reader_at(self, seed: int, epoch: int, offset: int) -> Reader:
        """The open reader if it can go on from there, and otherwise one that starts again."""
        old = self._reader
        can_go_on = old is not None and old.key == (seed, epoch) and old.first <= offset
        if old and can_go_on and old.failure is None:
            old.release(offset)  # or it would keep every sample on its way there
            return old
        noise = Stream(seed, f"data/{epoch}/stream")
        with using(noise):
            iterator = self._open(epoch)
        if old and iterator is old.iterator and not old.has_ended:
            if can_go_on:  # as far as its failure, which must not look like the end
                return old
            raise RuntimeError(
                f"DataLoader: a {type(iterator).__name__} can be read only once, so it cannot go "
                f"to sample {offset} of epoch {epoch}; {_RESTARTABLE}"
            )
        self._reader = Reader(iterator, (seed, epoch), offset, noise, self.buffer_size)
        return self._reader

    def _open(self, epoch: int) -> Iterator[Any]:
        samples = self._dataset if isinstance(self._dataset, Iterable) else self._dataset()
        if isinstance(samples, str | Set) or not isinstance(samples, Iterable):
            raise TypeError(
                "DataLoader: the function must return an iterable of samples in a fixed order, "
                f"got a {type(samples).__name__}"
            )
        announce_epoch(samples, epoch)
        return iter(samples)


class Reader:
    """One pass over a stream, which keeps the samples from offset `first` to `count`.

    Samples and their batches stay until they are released, so those that were made ahead survive
    the end of a loop.
    """

    def __init__(
        self,
        iterator: Iterator[Any],
        key: tuple[int, int],
        first: int,
        noise: Stream,
        buffer_size: int | None,
    ) -> None:
        self.iterator, self.key, self.first, self._noise = iterator, key, first, noise
        self._samples = iterator
        if buffer_size is not None:
            self._samples = _shuffled(iterator, buffer_size, epoch_random(*key))
        self.count, self.has_ended = 0, False
        self.failure: Exception | None = None
        self._kept: dict[int, Any] = {}
        self._batches: dict[int, _Once] = {}
        self._lock = threading.Lock()

    def read_to(self, stop: int) -> None:
        """Read until there are `stop` samples, the stream ends, or it fails."""
        if self.count >= stop:  # without waiting for a worker that reads further ahead
            return
        with self._lock, using(self._noise):
            try:
                while self.count < stop and not self.has_ended and self.failure is None:
                    sample = next(self._samples)
                    if self.count >= self.first:
                        self._kept[self.count] = sample
                    self.count += 1
            except StopIteration:
                self.has_ended = True
            except Exception as error:
                error.add_note(f"DataLoader: raised by the stream after {self.count} samples")
                self.failure = error
            except BaseException:  # Ctrl-C finishes a generator, which would then look complete
                self.failure = RuntimeError(
                    f"DataLoader: reading the stream was interrupted; {_RESTARTABLE}"
                )
                raise

    def take(self, start: int, stop: int) -> list[Any]:
        """The samples between two offsets, or fewer at the end of the stream."""
        self.read_to(stop)
        if self.failure is not None and self.count < stop:
            raise self.failure
        return [self._kept[at] for at in range(start, min(stop, self.count))]

    def batch_at(self, start: int, make: Callable[[], Any]) -> Any:
        """The first `make()` for this offset, since a collate function may change its samples."""
        return self._batches.setdefault(start, _Once()).get(make)

    def release(self, offset: int) -> None:
        first, self.first = self.first, offset
        for at in range(first, min(offset, self.count)):
            self._kept.pop(at, None)
            self._batches.pop(at, None)


class _Once:
    """A value that one thread makes, while any other that wants it waits."""

    def __init__(self) -> None:
        self._lock, self._is_made = threading.Lock(), False

    def get(self, make: Callable[[], Any]) -> Any:
        with self._lock:
            if not self._is_made:
                self._value, self._is_made = make(), True
        return self._value


def _shuffled(samples: Iterator[Any], size: int, random: np.random.RandomState) -> Iterator[Any]:
    """Each new sample takes the place of a random one in a buffer, and that one is given out."""
    buffer = list(itertools.islice(samples, size))
    for sample in samples:
        at = random.randint(size)
        chosen, buffer[at] = buffer[at], sample
        yield chosen
    yield from (buffer[at] for at in random.permutation(len(buffer)))


class StreamEpoch:
    """Every rank reads all samples and collates its share, so all agree on where the end is."""

    def __init__(self, reader: Reader, collate: Collate, batching: Batching) -> None:
        self._reader, self._collate, self._batching = reader, collate, batching

    def starts(self, offset: int) -> Iterator[int]:
        return itertools.count(offset, self._batching.stride)

    def remaining(self, offset: int) -> int:
        reader, needed = self._reader, offset + self._batching.smallest_step
        reader.read_to(needed)
        if reader.count >= needed or reader.failure is not None:  # raised when its batch is due
            return 1
        if reader.count == 0:
            raise ValueError(
                f"DataLoader: the stream has no sample for epoch {reader.key[1]}. If it is an "
                f"iterator, which can be read only once, {_RESTARTABLE}"
            )
        if reader.count < offset:
            raise RecorderError(
                f"DataLoader: the position is sample {offset}, but the stream ends after "
                f"{reader.count}; resume with the same data, from its start"
            )
        if offset == 0:
            raise self._batching.no_batch_error(reader.count)
        return 0

    def step(self, start: int) -> Step:
        samples = self._reader.take(start, start + self._batching.stride)
        if len(samples) < self._batching.smallest_step:  # a worker has run past the last step
            return Step(None, 0, start, True)
        own = [samples[at] for at in self._batching.share(np.arange(len(samples)))]
        batch = self._reader.batch_at(start, lambda: self._collate(own or samples[:1]))
        end = start + len(samples)
        return Step(batch if own else without_rows(batch), len(own), end, not self.remaining(end))

    def release(self, offset: int) -> None:
        self._reader.release(offset)
