"""Samplers: functions of `(epoch, batch_size, random)` that give indices or batches of them."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from ..settings import COUNT, check_value
from ..tensor.protocol import Array

# Sorting more batches together saves padding, and sorting fewer varies which samples meet.
_SORTED_BATCHES = 50


class WeightedSampler:
    """Draws each sample with a probability in proportion to its weight.

    Args:
        weights: a number of at least 0 for each sample of the data set.
        count: the draws in an epoch, of all ranks together. By default it is the number of
            samples, or without `replace` the number of those whose weight is above 0.
        replace: whether an epoch may have a sample several times.
    """

    def __init__(self, weights: ArrayLike, count: int | None = None, replace: bool = True) -> None:
        values = _per_sample("WeightedSampler", "weights", weights)
        if not values.any():
            raise ValueError("WeightedSampler: every weight is 0, so nothing can be drawn")
        values /= values.max()  # or the sum could overflow
        self._probabilities, self._length = values / values.sum(), len(values)
        drawable = int(np.count_nonzero(self._probabilities))
        if count is None:
            count = self._length if replace else drawable
        self._count, self._replace = check_value("WeightedSampler", "count", count, COUNT), replace
        if not replace and count > drawable:
            raise ValueError(
                f"WeightedSampler: count is {count}, but only {drawable} samples have a weight "
                "above 0; lower it, or use replace=True"
            )

    @staticmethod
    def balanced(labels: ArrayLike, count: int | None = None) -> WeightedSampler:
        """A sampler that draws every class equally often, given the label of each sample."""
        array = np.asarray(labels)
        if array.ndim != 1 or len(array) == 0:
            raise ValueError(
                "WeightedSampler.balanced: needs one label for each sample, "
                f"got shape {array.shape}"
            )
        _, classes, sizes = np.unique(array, return_inverse=True, return_counts=True)
        return WeightedSampler(1 / sizes[classes], count)

    def __call__(self, epoch: int, batch_size: int, random: np.random.RandomState) -> Array:
        return random.choice(self._length, self._count, self._replace, self._probabilities)


class LengthSampler:
    """Batches of samples of similar length, in a random order. An epoch has each sample once.

    Args:
        lengths: the length of each sample of the data set.
        max_tokens: a limit on a batch's number of samples times its longest length. The loader's
            `batch_size` still limits the number of samples.
    """

    def __init__(self, lengths: ArrayLike, max_tokens: int | None = None) -> None:
        self._lengths = _per_sample("LengthSampler", "lengths", lengths)
        self._length, self._max_tokens = len(self._lengths), max_tokens
        if max_tokens is not None:
            check_value("LengthSampler", "max_tokens", max_tokens, COUNT)
            if self._lengths[longest := self._lengths.argmax()] > max_tokens:
                raise ValueError(
                    f"LengthSampler: sample {longest} has length {self._lengths[longest]:g}, but "
                    f"max_tokens is {max_tokens}; raise it, or truncate the samples"
                )

    def __call__(self, epoch: int, batch_size: int, random: np.random.RandomState) -> list[Array]:
        order = random.permutation(self._length)
        if self._max_tokens is None:
            # The short batch is drawn at random and comes last, where drop_last can leave it out.
            order, rest = np.split(order, [self._length - self._length % batch_size])
            batches = self._full_batches(order, batch_size)
        else:
            batches, rest = self._batches_within(self._max_tokens, order, batch_size), order[:0]
        shuffled = [batches[at] for at in random.permutation(len(batches))]
        return [*shuffled, rest] if len(rest) else shuffled

    def _sorted(self, indices: Array) -> Array:
        return indices[np.argsort(self._lengths[indices], kind="stable")]

    def _full_batches(self, order: Array, batch_size: int) -> list[Array]:
        size = _SORTED_BATCHES * batch_size
        pools = (self._sorted(order[at : at + size]) for at in range(0, len(order), size))
        return [batch for pool in pools for batch in pool.reshape(-1, batch_size)]

    def _batches_within(self, max_tokens: int, order: Array, batch_size: int) -> list[Array]:
        order = self._sorted(order)  # as a whole, so that every epoch has as many batches
        starts = [0]
        for at, longest in enumerate(self._lengths[order].tolist()):
            size = at - starts[-1] + 1
            if size > batch_size or size * longest > max_tokens:
                starts.append(at)
        return np.split(order, starts[1:])


def _per_sample(owner: str, name: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{owner}: {name} must be one number for each sample, got rows") from None
    if array.ndim != 1 or len(array) == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{owner}: {name} must be one number for each sample, got {array.dtype} of shape "
            f"{array.shape}"
        )
    if len(wrong := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ValueError(
            f"{owner}: {name} must be finite and at least 0, got {array[wrong[0]]} for sample "
            f"{wrong[0]}"
        )
    return array.astype(np.float64)
