"""The primitives in NumPy, for small tensors and for ops without a kernel."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernel.expression import piles_up
from ..tensor import Op, ops, shapes
from ..tensor.composites import reductions
from ..tensor.dtypes import accumulator, is_float
from ..tensor.protocol import Array
from ..tensor.shapes import Region, Shape


def as_index(region: Region) -> tuple[Any, ...]:
    return (
        *[
            slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
            for r in region
        ],
        ...,
    )


@functools.lru_cache(maxsize=4096)
def _as_matmul(labels: tuple[str, str, str], a: Shape, b: Shape) -> tuple[Any, ...]:
    """The transposes and reshapes that turn a contraction into one batched product."""
    left, right, out = labels
    size = dict(zip(left + right, a + b))
    batch = [label for label in out if label in left and label in right]
    rows = [label for label in out if label not in right]
    columns = [label for label in out if label not in left]
    depth = [label for label in left if label not in out]
    lead = [size[label] for label in batch]
    m, n, k = (math.prod(size[label] for label in group) for group in (rows, columns, depth))
    product = batch + rows + columns
    return (
        ([left.index(label) for label in batch + rows + depth], (*lead, m, k)),
        ([right.index(label) for label in batch + depth + columns], (*lead, k, n)),
        ([size[label] for label in product], [product.index(label) for label in out]),
    )


def contract(a: Any, b: Any, bias: Any, labels: tuple[str, str, str]) -> Any:
    left, right, (shape, order) = _as_matmul(labels, a.shape, b.shape)
    a, b = a.transpose(left[0]).reshape(left[1]), b.transpose(right[0]).reshape(right[1])
    product = np.matmul(a, b).reshape(shape).transpose(order)
    if bias is not None:
        product += bias
    return product


def windows(x: Any, size: Shape, stride: Shape, dilation: Shape) -> Any:
    lead, space = x.strides[: -len(size)], x.strides[-len(size) :]
    strides = (*lead, *(step * gap for step, gap in zip(space * 2, stride + dilation)))
    shape = shapes.windowed(x.shape, size, stride, dilation)
    return np.lib.stride_tricks.as_strided(x, shape, strides)


def fold(x: Any, shape: Shape, size: Shape, stride: Shape, dilation: Shape) -> Any:
    result, counts = np.zeros(shape, x.dtype), x.shape[len(shape) - len(size) : len(shape)]
    for at in itertools.product(*map(range, size)):
        region = shapes.window_region(shape, at, counts, stride, dilation)
        result[as_index(region)] += x[(..., *at)]
    return result


def assemble(*parts: Any, shape: Shape, regions: tuple[Region, ...]) -> Any:
    result = np.zeros(shape, parts[0].dtype)
    for part, region in zip(parts, regions):
        result[as_index(region)] = part
    return result


def cumprod(x: Array, axis: int) -> Array:
    products = x.cumprod(axis, accumulator(x.dtype))
    if is_float(x.dtype) and (is_nan := np.isnan(products)).any():
        # Finite factors give NaN only where a zero meets a product that has overflowed.
        products[is_nan & np.logical_and.accumulate(np.isfinite(x), axis)] = 0
    return products.astype(x.dtype, copy=False)


def add_rows(values: Any, rows: Any, shape: Shape) -> Any:
    wide = accumulator(values.dtype) if piles_up(rows.size, shape[0]) else values.dtype
    result = np.zeros(shape, wide)
    np.add.at(result, rows, values.astype(wide, copy=False))
    return result.astype(values.dtype, copy=False)


def check_index(indices: Any, name: str, lowest: int, size: int) -> Any:
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if low < lowest or high >= size:
        raise ops.index_error(low if low < lowest else high, name, lowest, size)
    indices = indices.astype("int64", copy=False)
    return indices % size if low < 0 else indices


_elementwise = [op for op in ops.PRIMITIVES.values() if op.kind == "elementwise"]
IN_NUMPY: dict[Op, Callable[..., Any]] = {
    **{op: getattr(np, op.name) for op in _elementwise if hasattr(np, op.name)},
    ops.CAST: lambda x, dtype: x.astype(dtype),
    ops.SUM: lambda x, axes: x.sum(axis=axes, keepdims=True),
    ops.MAX: lambda x, axes: x.max(axis=axes, keepdims=True),
    ops.MIN: lambda x, axes: x.min(axis=axes, keepdims=True),
    ops.ARGMAX: lambda x, axis: x.argmax(axis=axis, keepdims=True).astype("int64", copy=False),
    ops.ARGSORT: lambda x, axis: np.argsort(x, axis, kind="stable").astype("int64", copy=False),
    ops.CUMSUM: lambda x, axis: x.cumsum(axis, accumulator(x.dtype)).astype(x.dtype, copy=False),
    reductions.CUMPROD: cumprod,
    ops.CONTRACT: contract,
    ops.FULL: lambda value, shape, dtype: np.full(shape, value, dtype),
    ops.ARANGE: lambda size: np.arange(size, dtype="int64"),
    ops.RESHAPE: lambda x, shape: x.reshape(shape),
    ops.BROADCAST: lambda x, shape: np.broadcast_to(x, shape),
    ops.TRANSPOSE: lambda x, axes: x.transpose(axes),
    ops.SLICE: lambda x, region: x[as_index(region)],
    ops.WINDOWS: windows,
    ops.ASSEMBLE: assemble,
    ops.FOLD: fold,
    ops.TAKE: lambda x, rows: x.take(rows, axis=0),
    ops.ADD_ROWS: add_rows,
    ops.CHECK_INDEX: check_index,
}
