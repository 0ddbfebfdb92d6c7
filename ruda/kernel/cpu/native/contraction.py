"""The kernels behind every matrix product and convolution: C[m, n] = bias[n] + Σ A[m, k]·B[k, n].

Each task fills small tables with the offsets of its block, so m, n and k may each stand for several
axes with any strides. A window view of an image is then a valid A, and a convolution copies no
patches. `cpu.contraction` lays out the words of `args`.
"""

from collections.abc import Callable

from ..machine import (
    ACROSS,
    ALONG,
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    DEPTH,
    FEW_ROWS,
    IN_PLACE,
    tile_columns,
)
from . import packing, tiles
from .calls import Inlined, unrolled
from .intrinsics import (
    across,
    load,
    load_one,
    number,
    operand,
    stack_memory,
    store,
    store_one,
    word,
)
from .offsets import cut, fill, new_table, offset_of
from .tiles import FROM_C, FROM_ZERO
from .vectors import LANES, Vector, size_of

Kernel = Callable[[int, int, int], None]
Span = tuple[int, int]
HAS_BIAS, PACKS_A, B_LAYOUT, FETCHES_B, STEPS, PARTIAL_BYTES, CUTS = range(8, 15)
BATCHES, A_ROWS, C_ROWS, A_DEPTH, B_DEPTH, B_COLUMNS = 23, *range(27, 32)


@Inlined
def _task(args: int, arrays: int, task: int) -> tuple[list[int], Span, Span, Span]:
    """The addresses of C, A, B and the bias, and the task's rows, columns and depth.
    The bias is FROM_ZERO where this task adds none."""
    batch, _, n_first, n_end = cut(args + CUTS * 8, task)
    batch, _, m_first, m_end = cut(args + (CUTS + 3) * 8, batch)
    batch, partial, k_first, k_end = cut(args + (CUTS + 6) * 8, batch)
    c, a, b, bias = [operand(args, 2 * at, arrays) for at in range(4)]
    if batch:
        c, a, b, bias = [
            start + offset_of(_axes(args, BATCHES + at), batch)
            for at, start in enumerate((c, a, b, bias))
        ]
    c += partial * word(args, PARTIAL_BYTES)  # each cut of the depth has a result of its own
    bias = bias if word(args, HAS_BIAS) and partial == 0 else FROM_ZERO
    return [c, a, b, bias], (m_first, m_end), (n_first, n_end), (k_first, k_end)


@Inlined
def _axes(args: int, which: int) -> int:
    return args + word(args, which)


@Inlined
def _table(args: int, which: int, span: Span, overhang: int, room: int) -> int:
    table = new_table(room + overhang)
    fill(table, _axes(args, which), span[0], span[1], overhang)
    return table


@Inlined
def _added_to(bias: int, offset: int, is_first: bool) -> int:
    if not is_first:
        return FROM_C
    return FROM_ZERO if bias == FROM_ZERO else bias + offset


def tiled(dtype: str) -> Kernel:
    """For many rows. B is packed into a panel that is one tile wide, and A if that pays."""
    size = size_of(dtype)
    width = tile_columns(size)
    row_bytes = width * size

    def kernel(args: int, arrays: int, task: int) -> None:
        (c, a, b, bias), m_span, (n_first, n_end), (k_first, k_end) = _task(args, arrays, task)
        b_layout, height = word(args, B_LAYOUT), m_span[1] - m_span[0]
        a_rows = _table(args, A_ROWS, m_span, 1, BLOCK_ROWS)
        c_rows = _table(args, C_ROWS, m_span, 1, BLOCK_ROWS)
        a_steps, b_steps = new_table(DEPTH), new_table(DEPTH)
        b_columns = new_table(BLOCK_COLUMNS + LANES)
        if b_layout != ALONG:
            fill(b_columns, _axes(args, B_COLUMNS), n_first, n_end, (n_first - n_end) % LANES)
        packed, lines = stack_memory(DEPTH * row_bytes), new_table(DEPTH * ((row_bytes + 63) // 64))
        block, rows, steps = a, a_rows, a_steps
        if word(args, PACKS_A):
            block, rows, steps = packing.new_block(height, dtype)
        # The tiles of one panel fetch the part of B from which the next is packed.
        down, along = word(_axes(args, B_DEPTH), 2), word(_axes(args, B_COLUMNS), 2)
        count = 0
        if word(args, FETCHES_B):
            count = packing.lines_of_panel(lines, down, along, word(args, STEPS), dtype)
        for k in range(k_first, k_end, word(args, STEPS)):
            depth = min(word(args, STEPS), k_end - k)
            fill(a_steps, _axes(args, A_DEPTH), k, k + depth, 0)
            fill(b_steps, _axes(args, B_DEPTH), k, k + depth, 0)
            if word(args, PACKS_A):
                packing.block_across(block, a, a_rows, a_steps, height, depth, dtype)
            for n in range(n_first, n_end, width):
                columns, offsets = min(n_end - n, width), b_columns + (n - n_first) * 8
                panel, corner = packed, b + word(b_steps, 0)
                if b_layout == IN_PLACE:
                    panel = corner + word(offsets, 0)
                elif b_layout == ALONG:
                    packing.panel_along(panel, b + n * size, b_steps, depth, columns, dtype)
                elif b_layout == ACROSS:
                    packing.panel_across(panel, corner, offsets, depth, columns, dtype)
                else:
                    packing.panel_gathered(panel, b, offsets, b_steps, depth, columns, dtype)
                later = (n + width) * along if n + width < n_end else n_first * along + depth * down
                result = c + n * size, c_rows, columns, _added_to(bias, n * size, k == k_first)
                left, ahead = (block, rows, steps, depth), (corner + later, lines, count)
                tiles.multiply(left, (panel, row_bytes), result, height, dtype, ahead)

    return kernel


def few_rows_along(dtype: str, height: int) -> Kernel:
    """For few rows where B's columns are adjacent. Its rows are read once, in order, and the sums
    stay in the first-level cache. A task has all rows of A, and takes `height` at once."""
    size, together = size_of(dtype), 8 if height == 1 else 4

    @Inlined
    def add_rows(
        targets: list[int], factors: list[list[Vector]], rows: list[int], span: Span
    ) -> None:
        whole = span[1] - (span[1] - span[0]) % LANES
        for first, end, count in ((span[0], whole, None), (whole, span[1], span[1] - whole)):
            for n in range(first, end, LANES):
                sums = [load(dtype, target + n * size, count) for target in targets]
                for row, column in zip(rows, factors):
                    vector = load(dtype, row + n * size, count)
                    sums = [x.fma(vector, total) for x, total in zip(column, sums)]
                for total, target in zip(sums, targets):
                    store(total, target + n * size, count)

    def kernel(args: int, arrays: int, task: int) -> None:
        (c, a, b, bias), m_span, (n_first, n_end), (k_first, k_end) = _task(args, arrays, task)
        a_rows = _table(args, A_ROWS, m_span, height, FEW_ROWS)
        c_rows = _table(args, C_ROWS, m_span, 0, FEW_ROWS)
        a_steps, b_steps, columns = new_table(DEPTH), new_table(DEPTH), n_end - n_first
        # Sums in C itself would share cache lines with those of other tasks.
        row_bytes = (BLOCK_COLUMNS * 2 + 16) * size
        sums = stack_memory(FEW_ROWS * row_bytes)
        for m in range(min(m_span[1] + height - 1, FEW_ROWS)):
            for n in range(0, columns, LANES):
                start = number(dtype, 0)
                if bias != FROM_ZERO:
                    start = load(dtype, bias + (n_first + n) * size, columns - n)
                store(start, sums + m * row_bytes + n * size)
        for first in range(k_first, k_end, DEPTH):
            depth, k = min(DEPTH, k_end - first), 0
            fill(a_steps, _axes(args, A_DEPTH), first, first + depth, 0)
            fill(b_steps, _axes(args, B_DEPTH), first, first + depth, 0)
            for count in (together, 1):
                while k + count <= depth:
                    rows = [b + word(b_steps, k + at) + n_first * size for at in range(count)]
                    for m in range(0, m_span[1], height):
                        sources = [a + word(a_rows, m + i) for i in range(height)]
                        factors = [
                            [load_one(dtype, source + word(a_steps, k + at)) for source in sources]
                            for at in range(count)
                        ]
                        targets = [sums + (m + i) * row_bytes for i in range(height)]
                        add_rows(targets, factors, rows, (0, columns))
                    k += count
        for m in range(m_span[1]):
            for n in range(0, columns, LANES):
                total = load(dtype, sums + m * row_bytes + n * size)
                store(total, c + word(c_rows, m) + (n_first + n) * size, columns - n)

    return kernel


def few_rows_across(dtype: str, height: int) -> Kernel:
    """For few rows where the depth is adjacent in both A and B: dot products, several at once."""
    size, together = size_of(dtype), 2 if height == 4 else 4
    places = [(i, j) for i in range(height) for j in range(together)]

    def kernel(args: int, arrays: int, task: int) -> None:
        (c, a, b, bias), m_span, (n_first, n_end), (k_first, k_end) = _task(args, arrays, task)
        a_rows = _table(args, A_ROWS, m_span, height, FEW_ROWS)
        c_rows = _table(args, C_ROWS, m_span, height, FEW_ROWS)
        b_columns = _table(args, B_COLUMNS, (n_first, n_end), together, 2 * BLOCK_COLUMNS)
        whole = k_end - (k_end - k_first) % LANES
        for n in range(n_first, n_end, together):
            columns = [b + word(b_columns, n - n_first + j) for j in range(together)]
            for m in range(0, m_span[1], height):
                rows = [a + word(a_rows, m + i) for i in range(height)]
                sums = [number(dtype, 0) for _ in places]
                for first, end, count in ((k_first, whole, None), (whole, k_end, k_end - whole)):
                    for k in range(first, end, LANES):
                        left = [load(dtype, row + k * size, count) for row in rows]
                        right = [load(dtype, column + k * size, count) for column in columns]
                        sums = [left[i].fma(right[j], x) for (i, j), x in zip(places, sums)]
                for (i, j), total in zip(places, sums):
                    at, total = min(n + j, n_end - 1) * size, across(Vector.__add__, total)
                    if bias != FROM_ZERO:
                        total += load_one(dtype, bias + at)
                    store_one(total, c + word(c_rows, m + i) + at)

    return kernel


def lanewise(dtype: str) -> Kernel:
    """C[m, n] = bias[n] + Σ A[m, k, n]·B[k, n], where n is adjacent in all three. These are many
    products that are too narrow for a vector, such as the channels of a depthwise convolution."""
    size, height = size_of(dtype), 3
    step = LANES * size

    def kernel(args: int, arrays: int, task: int) -> None:
        (c, a, b, bias), m_span, (n_first, n_end), (k_first, k_end) = _task(args, arrays, task)
        a_rows = _table(args, A_ROWS, m_span, height, BLOCK_ROWS)
        c_rows = _table(args, C_ROWS, m_span, height, BLOCK_ROWS)
        a_steps, b_steps = new_table(DEPTH), new_table(DEPTH)
        pairs_end = n_end - (n_end - n_first) % (2 * LANES)
        for first in range(k_first, k_end, word(args, STEPS)):
            depth = min(word(args, STEPS), k_end - first)
            fill(a_steps, _axes(args, A_DEPTH), first, first + depth, 0)
            fill(b_steps, _axes(args, B_DEPTH), first, first + depth, 0)
            for m in range(0, m_span[1] - m_span[0], height):
                rows = [a + word(a_rows, m + i) for i in range(height)]
                for start, end, vectors in ((n_first, pairs_end, 2), (pairs_end, n_end, 1)):
                    for n in range(start, end, vectors * LANES):
                        count = LANES * vectors if vectors == 2 else n_end - n
                        sums = [number(dtype, 0) for _ in range(height * vectors)]
                        for k in range(depth):
                            offset, row = word(a_steps, k) + n * size, b + word(b_steps, k)
                            for j in unrolled(vectors):
                                factor = load(dtype, row + n * size + j * step, count)
                                for i in unrolled(height):
                                    term = load(dtype, rows[i] + offset + j * step, count)
                                    sums[i * vectors + j] = term.fma(factor, sums[i * vectors + j])
                        added_to = _added_to(bias, n * size, first == k_first)
                        tiles.write(sums, (c + n * size, c_rows + m * 8, count, added_to), vectors)

    return kernel
