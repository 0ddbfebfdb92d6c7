"""The kernels that are not loop nests. None adds floats with atomics, so a run repeats its bits.

The first word is the number of work items, `T` is the dtype, and `Sum` is that of a running total.
"""

import math

from ...tensor import Op
from ...tensor.dtypes import DType, accumulator, resolve
from ...tensor.shapes import Shape
from ..graph import Graph, Node
from .launches import Call, blocks_for


def _call(kernel: str, dtype: DType, count: int, *words: int | Node) -> Call:
    types = f"typedef {dtype.name} T; typedef {accumulator(dtype).name} Sum;"
    return Call(f"{types}\n{kernel}", [count, *words], blocks_for(count))


def launch(
    graph: Graph,
    op: Op,
    kernel: str,
    shape: Shape,
    dtype: DType,
    *words: int | Node,
    count: int = 0,
) -> Node:
    """The result of one kernel over its elements, or over `count` items.

    `words` follow the result's address. Nodes among them become contiguous, and the first gives T.
    """
    dense = {x: graph.contiguous(x) for x in words if isinstance(x, Node)}
    node = graph.call(op, list(dense.values()), {}, shape, dtype)
    given = [dense[x] if isinstance(x, Node) else x for x in words]
    count = count or math.prod(shape)
    node.attrs["calls"] = [_call(kernel, node.inputs[0].dtype, count, node, *given)]
    return node


def ramp(dtype: DType, count: int, result: int | Node, first: int, step: int) -> Call:
    return _call(RAMP, resolve(f"u{dtype.itemsize}"), count, result, first, step)


# The integers first, first + step, ... With a step of 0 it fills memory with the bits of any value.
RAMP = """KERNEL(4) {
    T *result = (T *)words.at[1];
    const uint64 first = words.at[2], step = words.at[3];
    EACH(at, words.at[0]) result[at] = T(first + at * step);
}"""

# Notes one bad index, and passes on 0 in its place so that later kernels stay in bounds.
CHECK_INDEX = """KERNEL(7) {
    int64 *result = (int64 *)words.at[1];
    const T *indices = (T *)words.at[2];
    uint64 *status = (uint64 *)words.at[3];
    const int64 lowest = words.at[4], size = words.at[5], check = words.at[6];
    EACH(at, words.at[0]) {
        const int64 index = indices[at];
        const bool fits = index >= (T(-1) < T(0) ? lowest : 0) && index < size;
        if (!fits && atomicCAS(status, 0ull, uint64(check)) == 0) status[1] = index;
        result[at] = !fits ? 0 : index < 0 ? index + size : index;
    }
}"""

TAKE = """KERNEL(5) {
    T *result = (T *)words.at[1];
    const T *table = (T *)words.at[2];
    const int64 *rows = (int64 *)words.at[3], width = words.at[4];
    EACH(at, words.at[0]) result[at] = table[rows[at / width] * width + at % width];
}"""


def put_rows(dtype: DType, table: int, indices: int, rows: int, shape: Shape, height: int) -> Call:
    return _call(
        PUT_ROWS, dtype, math.prod(shape), table, rows, indices, math.prod(shape[1:]), height
    )


# The inverse of `TAKE`, for distinct indices. It skips those that are beyond the table.
PUT_ROWS = """KERNEL(6) {
    T *table = (T *)words.at[1];
    const T *values = (T *)words.at[2];
    const int64 *rows = (int64 *)words.at[3], width = words.at[4], height = words.at[5];
    EACH(at, words.at[0]) {
        if (rows[at / width] < height) table[rows[at / width] * width + at % width] = values[at];
    }
}"""

# `order` sorts `rows`, and is cut into pieces. `sum_from` adds up the values of the rows that equal
# the one at `first`, as far as its piece goes.
_SORTED_ROWS = """
    const T *values = (T *)words.at[2];
    const int64 *rows = (int64 *)words.at[3], *order = (int64 *)words.at[4];
    const int64 length = words.at[5], width = words.at[6], piece = words.at[7];
    const auto row_at = [=](int64 place) { return place < length ? rows[order[place]] : -1; };
    const auto sum_from = [=](int64 first, int64 column) {
        const int64 row = row_at(first), end = (first / piece + 1) * piece;
        Sum total = 0;
        for (int64 next = first; next < end && row_at(next) == row; ++next) {
            total = op::add(total, Sum(values[order[next] * width + column]));
        }
        return total;
    };
"""

# For each piece but the first: the sum of what it has of the run with which it begins.
ADD_PIECES = f"""KERNEL(8) {{ {_SORTED_ROWS}
    Sum *result = (Sum *)words.at[1];
    EACH(at, words.at[0]) result[at] = sum_from((at / width + 1) * piece, at % width);
}}"""

# The first of each run of equal rows adds up the run: in its own piece, and then in whole pieces.
ADD_ROWS = f"""KERNEL(9) {{ {_SORTED_ROWS}
    T *result = (T *)words.at[1];
    const Sum *partials = (Sum *)words.at[8];
    EACH(at, words.at[0]) {{
        const int64 first = at / width, column = at % width, row = row_at(first);
        if (first > 0 && row_at(first - 1) == row) continue;
        Sum total = sum_from(first, column);
        for (int64 next = first / piece + 1; row_at(next * piece) == row; ++next) {{
            total = op::add(total, partials[(next - 1) * width + column]);
        }}
        result[row * width + column] = T(total);
    }}
}}"""

# Along the axis of size `capacity`: the first `length` of `old`, then `added`, and then zeros.
APPEND = """KERNEL(9) {
    T *result = (T *)words.at[1];
    const T *old = (T *)words.at[2], *added = (T *)words.at[3];
    const int64 length = *(int64 *)words.at[4];
    const int64 capacity = words.at[6], count = words.at[7], width = words.at[8];
    EACH(at, words.at[0]) {
        const int64 row = at / width, batch = row / capacity, place = row % capacity - length;
        const int64 own = (batch * count + place) * width + at % width;
        result[at] = place < 0 ? old[at] : place < count ? added[own] : T(0);
    }
}"""

# The order of the places in a row of `length` keys. NaN is largest, and equal keys keep their
# order. A place beyond the row has no key, and comes last.
_ORDER = """
    int64 *result = (int64 *)words.at[1];
    const int64 length = words.at[3], descending = words.at[4];
    const auto is_before = [=](T key, int64 place, T other_key, int64 other) {
        const bool ties = key == other_key || (key != key && other_key != other_key);
        if (ties || place >= length || other >= length) return place < other;
        return (key < other_key || other_key != other_key) != bool(descending);
    };
"""

# Piece j of a row has the places j, j + pieces, and so on. This gives the first of each in order.
BEST = f"""KERNEL(6) {{ {_ORDER}
    const int64 pieces = words.at[5];
    EACH(at, words.at[0]) {{
        const T *keys = (T *)words.at[2] + at / pieces * length;
        int64 best = at % pieces;
        T best_key = keys[best];
        for (int64 place = best + pieces; place < length; place += pieces) {{
            const T key = keys[place];
            if (is_before(key, place, best_key, best)) best = place, best_key = key;
        }}
        result[at] = best;
    }}
}}"""

# One pass of a merge sort of `count` places of each row, which are in order if `given` is null. It
# merges `ways` sorted runs: an element's rank is the number of those before it in all of them.
MERGE = f"""KERNEL(9) {{ {_ORDER}
    const int64 *given = (int64 *)words.at[5];
    const int64 count = words.at[6], run = words.at[7], ways = words.at[8];
    EACH(at, words.at[0]) {{
        const int64 own = at % count, row = at - own, start = own - own % (run * ways);
        const T *keys = (T *)words.at[2] + at / count * length;
        const int64 place = given ? given[at] : own;
        const T key = keys[place < length ? place : 0];
        int64 rank = start;
        for (int64 first = start; first < start + run * ways && first < count; first += run) {{
            int64 low = first, high = first + run < count ? first + run : count;
            while (low < high) {{
                const int64 middle = (low + high) / 2, other = given ? given[row + middle] : middle;
                const T rival = keys[other < length ? other : 0];
                if (is_before(rival, other, key, place)) low = middle + 1;
                else high = middle;
            }}
            rank += low - first;
        }}
        result[row + rank] = place;
    }}
}}"""

# Running sums of x [outer, length, inner] in runs, which start from the sums in `before`.
# With `totals_only` the result is [outer, runs, inner] and has the sum of each run.
RUNNING_SUMS = """KERNEL(8) {
    T *result = (T *)words.at[1];
    const T *x = (T *)words.at[2], *before = (T *)words.at[3];
    const int64 length = words.at[4], inner = words.at[5], run = words.at[6];
    const int64 totals_only = words.at[7], runs = (length + run - 1) / run;
    EACH(at, words.at[0]) {
        const int64 first = at / inner % runs * run;
        const int64 base = at / inner / runs * length * inner + at % inner;
        Sum total = first > 0 && !totals_only ? before[at - inner] : T(0);
        for (int64 next = first; next < first + run && next < length; ++next) {
            total = op::add(total, Sum(x[base + next * inner]));
            if (!totals_only) result[base + next * inner] = T(total);
        }
        if (totals_only) result[at] = T(total);
    }
}"""

# A block adds up the sums of the pieces of one row of a multi-tensor kernel.
ROW_SUMS = """KERNEL(3) {
    float64 *result = (float64 *)words.at[0], total = 0;
    const float64 *sums = (float64 *)words.at[1];
    const int64 *ends = (int64 *)words.at[2] + blockIdx.x;
    const uint32 team = blockDim.x;
    for (int64 at = ends[0] + threadIdx.x; at < ends[1]; at += team) total += sums[at];
    total = ACROSS(add, float64, total);
    if (threadIdx.x == 0) result[blockIdx.x] = total;
}"""
