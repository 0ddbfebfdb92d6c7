"""What a loader needs of one epoch, whether its samples come by index or from a stream."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..tensor.protocol import Array


class Batching(NamedTuple):
    """How samples are cut into steps, and a step into the batches of the ranks."""

    batch_size: int
    rank: int
    ranks: int
    drop_last: bool

    @property
    def stride(self) -> int:
        """The samples of all ranks in a full step."""
        return self.batch_size * self.ranks

    @property
    def smallest_step(self) -> int:
        """The fewest samples that still make a last step."""
        return self.stride if self.drop_last else 1

    def share(self, indices: Array) -> Array:
        """This rank's part of a step's indices."""
        return np.array_split(indices, self.ranks)[self.rank]

    def no_batch_error(self, samples: int) -> ValueError:
        return ValueError(
            f"DataLoader: drop_last leaves no batch, since a step takes {self.stride} samples "
            f"and there are {samples}; use a smaller batch_size"
        )


class Step(NamedTuple):
    """This rank's batch with its number of samples, and the offset after the whole step."""

    batch: Any
    size: int
    end: int
    is_last: bool


class Epoch(Protocol):
    """An offset counts the samples of all ranks from the start of the epoch."""

    def remaining(self, offset: int) -> int:
        """The steps that are left. A stream tells only whether there is one."""

    def starts(self, offset: int) -> Iterable[int]:
        """The offset of each step that is left."""

    def step(self, start: int) -> Step:
        """Several threads may call this at once."""

    def release(self, offset: int) -> None:
        """The samples before `offset` need not be kept."""


def epoch_random(seed: int, epoch: int) -> np.random.RandomState:
    # Unlike those of NumPy's Generator, RandomState's draws are the same in every release.
    return np.random.RandomState(np.random.PCG64([seed, epoch]))


def announce_epoch(iterable: object, epoch: int) -> None:
    """PyTorch's samplers and Hugging Face's streams learn the epoch through `set_epoch`."""
    if hasattr(iterable, "set_epoch"):
        iterable.set_epoch(epoch)
