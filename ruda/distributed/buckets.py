"""Small tensors travel together in flat buckets, since each message has a fixed cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..tensor import Backend, Tensor, concat
from ..tensor.decorator import moved_to
from ..tensor.dtypes import DType
from ..tensor.shapes import Shape

# Both are bytes for each rank, since a reduction cuts a bucket into one message a rank.
ALONE = 2**17  # from here on, a tensor is not worth copying into a bucket
FULL = 2**20

Cut = Callable[[Tensor, Shape], Tensor]


@functools.lru_cache(maxsize=64)
def buckets_of(entries: tuple[tuple[int, DType], ...], ranks: int) -> list[list[int]]:
    """The positions in each bucket. All ranks find the same, from sizes and dtypes alone."""
    buckets: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for at, (size, dtype) in enumerate(entries):
        if size * dtype.itemsize >= ALONE * ranks:
            buckets.append([at])
            continue
        bucket, used = filling.pop(dtype, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(at)
        if (used + size) * dtype.itemsize < FULL * ranks:
            filling[dtype] = bucket, used + size
    return buckets


@functools.lru_cache(maxsize=512)
def _plans(
    backend: Backend, shapes: tuple[Shape, ...], sizes: Shape, cut: Cut
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Packing and unpacking, each as one call. Every unpacked tensor has memory of its own."""

    def pack(*tensors: Tensor) -> list[Tensor]:
        return [concat([tensor.flatten() for tensor in tensors])]

    def unpack(flat: Tensor) -> list[Tensor]:
        parts = flat.split(list(itertools.accumulate(sizes))[:-1], axis=-1)
        return [cut(part, shape) for part, shape in zip(parts, shapes)]

    return backend._fuse(pack), backend._fuse(unpack)


def in_buckets(
    send: Callable[[Tensor], Tensor],
    tensors: Sequence[Tensor],
    ranks: int,
    shapes: Sequence[Shape] | None = None,
    cut: Cut = Tensor.reshape,
) -> list[Tensor]:
    """`cut(send(tensor), shape)` for each tensor, in few calls of `send`.

    `send` keeps the last axis of a flat tensor. The shapes default to those of the tensors.
    """
    shapes = [tensor.shape for tensor in tensors] if shapes is None else shapes
    entries, results = tuple([(math.prod(x.shape), x.dtype) for x in tensors]), list(tensors)
    for bucket in buckets_of(entries, ranks):
        first = tensors[bucket[0]]
        if len(bucket) == 1:
            results[bucket[0]] = cut(send(first.flatten()), shapes[bucket[0]])
            continue
        backend, sizes = first.backend, tuple([entries[at][0] for at in bucket])
        pack, unpack = _plans(backend, tuple([shapes[at] for at in bucket]), sizes, cut)
        (flat,) = pack(*[moved_to(backend, tensors[at]) for at in bucket])
        for at, part in zip(bucket, unpack(send(flat))):
            results[at] = moved_to(tensors[at].backend, part)
    return results
