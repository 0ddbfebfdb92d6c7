"""The key-value cache of attention, and what decoding does with it besides adding to it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from .. import trees
from ..tensor import Tensor
from . import checks, functional

Cache = TypeVar("Cache")


class KeyValueCache(NamedTuple):
    """The keys and values so far, as [batch, capacity, heads, dim].

    Its shapes never change and `length` is a tensor, so every step runs the same kernels. What
    lies after `length` is never read, so a lower one takes the latest elements back. On the CPU the
    time for one token follows the `length` in use, and not the capacity.
    """

    keys: Tensor
    values: Tensor
    length: Tensor


def truncate_cache(cache: Cache, length: int | Tensor) -> Cache:
    """The cache of a layer or of a whole model, with only its first `length` elements.

    Nothing is copied. A `length` beyond the present one raises IndexError.
    """
    name = "truncate_cache"
    if not any(isinstance(x, KeyValueCache) for x in trees.nodes(cache)):
        raise TypeError(f"{name}: expected a cache from new_cache, got {type(cache).__name__}")
    if not isinstance(length, Tensor):
        checks.count(name, "length", length, least=0)
    elif checks.shaped(name, length, what="a length").dtype.kind not in "iu":
        raise TypeError(f"{name}: length must be an integer, got {length.dtype}")

    def truncated(entry: object) -> object:
        if not isinstance(entry, KeyValueCache):
            return entry
        old, limit = (
            Tensor.zeros((), entry.keys.backend, "int64") + entry.length,
            entry.keys.shape[1],
        )
        message = f"{name}: the length must be from 0 to that of the cache"
        # The checks are on the device, so they also hold in a compiled function.
        dropped = functional.checked_places(message, old - length, limit + 1)
        return entry._replace(length=functional.checked_places(message, old - dropped, limit + 1))

    result: Cache = trees.map_leaves(truncated, cache, lambda x: isinstance(x, KeyValueCache))
    return result


def reorder_cache(cache: Cache, rows: Sequence[int] | Tensor) -> Cache:
    """The cache of a layer or of a whole model, with sequence rows[i] in place i.

    Rows may be repeated or left out, as in a beam search. Each tensor that has axes counts the
    batch along its first.
    """
    name = "reorder_cache"
    tensors = [x for x in trees.leaves(cache) if isinstance(x, Tensor) and x.ndim]
    if len(batches := {len(x) for x in tensors}) != 1:
        raise ValueError(
            f"{name}: expected a cache from new_cache, whose tensors have one batch size; "
            f"this {type(cache).__name__} has {sorted(batches) or 'none'}"
        )
    order = rows if isinstance(rows, Tensor) else Tensor(rows, tensors[0].backend)
    checks.shaped(name, order, "batch", what="rows")
    result: Cache = trees.map_leaves(
        lambda x: functional.embedding(name, order, x) if isinstance(x, Tensor) and x.ndim else x,
        cache,
    )
    return result
