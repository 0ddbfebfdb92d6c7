"""The kernels that are not loop nests. None adds floats with atomics, so a run repeats its bits.

The first word is the number of work items, `T` is the dtype, and `Sum` is that of a running total.
"""

from ...tensor.dtypes import DType, accumulator
from ..graph import Node
from .emitter import Call, blocks_for


def call(kernel: str, dtype: DType, count: int, *words: int | Node) -> Call:
    types = f"typedef {dtype.name} T; typedef {accumulator(dtype).name} Sum;"
    return Call(f"{types}\n{kernel}", [count, *words], blocks_for(count))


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

# `order` sorts `rows`. The first of each run of equal rows adds up the run.
ADD_ROWS = """KERNEL(7) {
    T *result = (T *)words.at[1];
    const T *values = (T *)words.at[2];
    const int64 *rows = (int64 *)words.at[3], *order = (int64 *)words.at[4];
    const int64 length = words.at[5], width = words.at[6];
    EACH(at, words.at[0]) {
        const int64 first = at / width, column = at % width, row = rows[order[first]];
        if (first > 0 && rows[order[first - 1]] == row) continue;
        Sum total = 0;
        for (int64 next = first; next < length && rows[order[next]] == row; ++next) {
            total = op::add(total, Sum(values[order[next] * width + column]));
        }
        result[row * width + column] = T(total);
    }
}"""

# One pass of a stable merge sort of each row, with NaN last. It merges `ways` sorted runs: an
# element's new place is the number of elements that come before it in all of them.
MERGE = """KERNEL(7) {
    int64 *result = (int64 *)words.at[1];
    const int64 length = words.at[4], run = words.at[5], ways = words.at[6];
    EACH(at, words.at[0]) {
        const int64 own = at % length, row = at - own, start = own - own % (run * ways);
        const T *keys = (T *)words.at[2] + row;
        const int64 *order = (int64 *)words.at[3] + row, index = run > 1 ? order[own] : own;
        const T key = keys[index];
        int64 place = start;
        for (int64 first = start; first < start + run * ways && first < length; first += run) {
            int64 low = first, high = first + run < length ? first + run : length;
            while (low < high) {
                const int64 middle = (low + high) / 2, other = run > 1 ? order[middle] : middle;
                const T rival = keys[other];
                const bool ties = rival == key || (rival != rival && key != key);
                if (ties ? other < index : rival < key || key != key) low = middle + 1;
                else high = middle;
            }
            place += low - first;
        }
        result[row + place] = index;
    }
}"""

# Running sums of x [outer, length, inner] in runs, which start from the sums in `before`.
# With `totals_only` the result is [outer, runs, inner] and has the sum of each run.
SCAN = """KERNEL(8) {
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
