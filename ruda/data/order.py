"""An epoch over a data set with a length: its indices in order, cut into steps."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..tensor.protocol import Array
from ..tensor.random import Stream, using
from .epoch import Batching, Step, announce_epoch, epoch_random
from .samplers import LengthSampler, WeightedSampler
from .source import Source

if TYPE_CHECKING:
    from ..distributed import Collective

Sampler = Callable[[int, int, np.random.RandomState], Iterable[Any]] | Collection[Any]


class Order(NamedTuple):
    """The indices of an epoch. If a sampler gave whole batches, `bounds` lie around those."""

    indices: Array
    bounds: Array | None = None

    def checksum(self) -> int:
        arrays = [self.indices] if self.bounds is None else [self.indices, self.bounds]
        return zlib.crc32(np.concatenate(arrays).astype("<i8").tobytes())


class IndexedEpoch:
    def __init__(self, source: Source, order: Order, batching: Batching) -> None:
        self.order, self._source, self._batching = order, source, batching
        if not self.remaining(0):
            raise batching.no_batch_error(len(order.indices))

    def starts(self, offset: int) -> Sequence[int] | Array:
        (indices, bounds), batching = self.order, self._batching
        stop = len(indices) - batching.smallest_step + 1
        if bounds is None:
            return range(offset, stop, batching.stride)
        starts = bounds[np.searchsorted(bounds, offset) : -1 : batching.ranks]
        return starts[:-1] if len(starts) and starts[-1] >= stop else starts

    def remaining(self, offset: int) -> int:
        return len(self.starts(offset))

    def step(self, start: int) -> Step:
        (indices, bounds), batching = self.order, self._batching
        if bounds is None:
            end = min(start + batching.stride, len(indices))
            own = batching.share(indices[start:end])
        else:  # each rank takes the next whole batch, while there are any
            first = np.searchsorted(bounds, start)
            edges = bounds.take(first + np.arange(batching.ranks + 1), mode="clip")
            own, end = indices[edges[batching.rank] : edges[batching.rank + 1]], int(edges[-1])
        return Step(self._source.batch(own), len(own), end, not self.remaining(end))

    def release(self, offset: int) -> None:
        """The data set holds the samples."""


def check_sampler(sampler: Sampler, length: int, seed: int, batch_size: int) -> None:
    """Raise now for a sampler with which a resume or a second rank would get other samples."""
    has_items = isinstance(sampler, Iterable) and hasattr(sampler, "__len__")
    if isinstance(sampler, type | str) or not (callable(sampler) or has_items):
        raise TypeError(
            "DataLoader: sampler must be a list of indices or of batches, or a function "
            f"(epoch, batch_size, random) that returns one; got a {type(sampler).__name__}"
        )
    if isinstance(sampler, LengthSampler | WeightedSampler):
        if sampler._length != length:
            raise ValueError(
                f"DataLoader: the {type(sampler).__name__} is for {sampler._length} samples, "
                f"but the data set has {length}"
            )
        return
    first, second = (sampled_order(sampler, length, seed, 0, batch_size) for _ in range(2))
    if first.checksum() != second.checksum():
        raise ValueError(
            "DataLoader: the sampler gave two orders for one epoch, so a run could not resume; "
            "use WeightedSampler, LengthSampler, or a function (epoch, batch_size, random) "
            "that draws only from `random`"
        )


def check_ranks_agree(order: Order, collective: Collective) -> None:
    """Ranks that cut their shares from different orders would repeat samples and lose others."""
    if len(set(collective.all_gather_object(order.checksum()))) > 1:
        raise ValueError(
            "DataLoader: the sampler gives each rank another order. The loader shares out the "
            "samples itself, so give all ranks the same seed and the same sampler, for all the data"
        )


def sampled_order(sampler: Sampler, length: int, seed: int, epoch: int, batch_size: int) -> Order:
    """What the sampler gives for an epoch, checked against a data set of `length` samples."""
    with using(Stream(seed, f"data/{epoch}/sampler")):
        if callable(sampler):
            drawn = sampler(epoch, batch_size, epoch_random(seed, epoch))
        else:
            announce_epoch(sampler, epoch)
            drawn = sampler
        if not isinstance(drawn, Iterable):
            raise TypeError(f"DataLoader: the sampler must return indices, got {drawn!r}")
        items = np.asarray(drawn) if hasattr(drawn, "__array__") else list(drawn)
    if len(items) == 0:
        raise ValueError(f"DataLoader: the sampler gave no index for epoch {epoch}")
    if np.ndim(items[0]) == 0:
        return Order(_checked_indices(items, length))
    batches = [_checked_indices(batch, length) for batch in items]
    sizes = [len(batch) for batch in batches]
    if max(sizes) > batch_size:
        raise ValueError(
            f"DataLoader: the sampler gave a batch of {max(sizes)} samples, but batch_size is "
            f"{batch_size}; raise batch_size"
        )
    return Order(np.concatenate(batches), np.cumsum([0, *sizes]))


def _checked_indices(items: Sequence[Any] | Array, length: int) -> Array:
    try:
        indices = np.asarray(items)
    except ValueError:  # both indices and batches
        indices = np.asarray(items, object)
    if indices.size == 0:
        raise ValueError("DataLoader: the sampler gave an empty batch")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError(
            "DataLoader: the sampler must give integers or batches of them, got "
            f"{indices.dtype} of shape {indices.shape}; weights go in WeightedSampler(weights), "
            "and np.flatnonzero(mask) gives the indices of a mask"
        )
    if len(outside := indices[(indices < 0) | (indices >= length)]):
        raise ValueError(
            f"DataLoader: the sampler gave the index {outside[0]}, but the data set has "
            f"{length} samples"
        )
    return indices.astype(np.int64)
