"""Small tensors travel together in flat buckets, since each message has a fixed cost."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..tensor import Backend, Tensor, concat
from ..tensor.decorator import moved_to
from ..tensor.dtypes import DType

# Both are bytes for each rank, since a reduction cuts a bucket into one message a rank.
ALONE = 2**17  # from here on, a tensor is not worth copying into a bucket
FULL = 2**20

# Two functions of a tensor's form: from the tensor to what is sent, and from what comes back to the
# result. The last axis is the one along which tensors share a bucket.
Packing: TypeAlias = tuple[Callable[[Any, Tensor], Tensor], Callable[[Any, Tensor], Tensor]]
_FLAT: Packing = (lambda shape, x: x.flatten(), lambda shape, x: x.reshape(shape))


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
    backend: Backend, forms: tuple[Any, ...], packing: Packing
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Packing and unpacking, each as one call. Every unpacked tensor has memory of its own."""
    (outgoing, incoming), ends = packing, list(itertools.accumulate(map(_length, forms)))

    def pack(*tensors: Tensor) -> list[Tensor]:
        return [concat(list(map(outgoing, forms, tensors)), -1)]

    def unpack(bucket: Tensor) -> list[Tensor]:
        return list(map(incoming, forms, bucket.split(ends[:-1], axis=-1)))

    return backend._fuse(pack), backend._fuse(unpack)


def _length(form: Any) -> int:
    return math.prod(form) if type(form) is tuple else int(form.length)


def in_buckets(
    send: Callable[[Tensor], Tensor],
    tensors: Sequence[Tensor],
    ranks: int,
    forms: Sequence[Any] | None = None,
    packing: Packing = _FLAT,
) -> list[Tensor]:
    """What `send` makes of each tensor, in few calls. It keeps the last axis.

    A form is a `Cut`, or by default the tensor's shape.
    """
    forms = [tensor.shape for tensor in tensors] if forms is None else forms
    # Each rank's piece may have another size, but a shape or a cut is the same on all.
    sizes = [math.prod(getattr(form, "shape", form)) for form in forms]
    entries, results = tuple(zip(sizes, [x.dtype for x in tensors])), list(tensors)
    for bucket in buckets_of(entries, ranks):
        first, form = tensors[bucket[0]], forms[bucket[0]]
        if len(bucket) == 1:
            results[bucket[0]] = packing[1](form, send(packing[0](form, first)))
            continue
        pack, unpack = _plans(first.backend, tuple([forms[at] for at in bucket]), packing)
        (packed,) = pack(*[moved_to(first.backend, tensors[at]) for at in bucket])
        for at, part in zip(bucket, unpack(send(packed))):
            results[at] = moved_to(tensors[at].backend, part)
    return results
