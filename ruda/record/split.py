"""Arrays whose elements are shared out among ranks, in a record that stays on its ranks."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda.record.errors import RecorderError
from ruda.settings import is_built_in
from ruda.tensor.protocol import Array
from ruda.trees import Opaque, map_leaves


@dataclass(frozen=True, eq=False)
class SplitArray(Opaque):
    """In row-major order, rank r has the elements from `bounds[r]` up to `bounds[r + 1]`.

    `fetch(r)` gives them as a flat array, from memory or from that rank's file.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    bounds: Sequence[int]
    fetch: Callable[[int], Array]

    @staticmethod
    def holding(
        own: Array, shape: tuple[int, ...], bounds: Sequence[int], rank: int
    ) -> "SplitArray":
        """The array of which this process, as `rank`, has `own` in memory."""
        return SplitArray(shape, own.dtype, bounds, _InMemory(own.reshape(-1), rank))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, stop: int) -> Array:
        """A flat range of the elements. Only the ranks that have some of them are asked."""
        parts = [
            self.fetch(rank)[max(start - first, 0) : stop - first]
            for rank, (first, end) in enumerate(itertools.pairwise(self.bounds))
            if max(start, first) < min(stop, end)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, self.dtype), *parts])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.read(0, self.size).reshape(self.shape), dtype, copy=copy or None)

    def __deepcopy__(self, memo: Any) -> "SplitArray":
        return self


ARRAYS = np.ndarray, SplitArray


def held_by_rank(tree: Any, rank: int, ranks: int) -> Any:
    """A plain tree whose arrays, when it is pickled, stay behind on this rank."""

    def split(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        bounds = [0 if other <= rank else leaf.size for other in range(ranks + 1)]
        return SplitArray.holding(leaf, leaf.shape, bounds, rank)

    return map_leaves(split, tree)


def read_whole(tree: Any) -> Any:
    """The tree with an ordinary array for each split one."""
    return map_leaves(lambda x: np.asarray(x) if isinstance(x, SplitArray) else x, tree)


@dataclass(frozen=True)
class _InMemory:
    values: Array | None = None
    rank: int | None = None

    def __call__(self, rank: int) -> Array:
        if self.values is None or rank != self.rank:
            raise RecorderError(
                f"a part of this record is in the memory of rank {rank}; let every rank call "
                "save_file, and load that file"
            )
        return self.values

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank learns only the form of the array."""
        return _InMemory, ()


def record_of(part: Any, is_split: bool) -> Any:
    """`part.to_record()`. With `is_split`, what ruda has sharded stays on its ranks."""
    is_own = hasattr(part, "_record") and is_built_in(type(part).to_record)
    return part._record(is_split) if is_own and is_split else part.to_record()
