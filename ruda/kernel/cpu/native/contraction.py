"""The kernel behind every matrix product and convolution: C[m, n] = bias[n] + Σ A[m, k]·B[k, n].

Each task fills small tables with the offsets of its block, so m and k may each stand for several
axes with any strides. A window view of an image is then a valid A, and a convolution copies no
patches.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from ..machine import DEPTH, PACKED_ROWS, TILE_ROWS, packed_tile, tile_columns
from . import memory
from .intrinsics import BARE, native, operand, word
from .offsets import fill, new_table, offset_of
from .vectors import ELEMENTS, I64, LANES, Vector, vector_type

FROM_C, FROM_ZERO = 0, 1


def _at(builder: Any, address: Any, index: Any, step: int) -> Any:
    return builder.add(address, builder.mul(I64(index) if type(index) is int else index, I64(step)))


def _tile(dtype: str, height: int) -> Any:
    """Adds A·panel to `height` rows of one panel of C, with the sums held in registers."""
    itemsize = np.dtype(dtype).itemsize
    width, step = tile_columns(itemsize) // LANES, LANES * itemsize

    def emit(builder: Any, a: Any, rows: Any, steps: Any, depth: Any, *rest: Any) -> None:
        panel, c, c_rows, columns, start = rest  # `start` is a row of bias, FROM_C or FROM_ZERO
        places, zero = list(np.ndindex(height, width)), vector_type(dtype)(None)
        sums = {place: cgutils.alloca_once_value(builder, zero) for place in places}

        def each_vector(action: Callable[[Any, Any, Any], None], row: Any = None) -> None:
            """Rows past the end of C stand for its last row, so that one comes after them."""
            is_whole = builder.icmp_signed(">=", columns, I64(width * LANES))
            with builder.if_else(is_whole, likely=True) as branches:
                for branch, masks in zip(branches, (False, True)):
                    with branch:
                        for i, j in reversed(places):
                            at = row or builder.add(c, memory.word(builder, c_rows, I64(i)))
                            count = _at(builder, columns, j, -LANES) if masks else None
                            action(sums[i, j], _at(builder, at, j, step), count)

        def read(total: Any, address: Any, count: Any) -> None:
            builder.store(memory.load(builder, dtype, address, count).value, total)

        def write(total: Any, address: Any, count: Any) -> None:
            memory.store(Vector(builder, builder.load(total), dtype), address, count)

        with builder.if_then(builder.icmp_signed("==", start, I64(FROM_C))):
            each_vector(read)
        with builder.if_then(builder.icmp_signed(">", start, I64(FROM_ZERO))):
            each_vector(read, start)
        sources = [builder.add(a, memory.word(builder, rows, I64(i))) for i in range(height)]
        with cgutils.for_range(builder, depth) as loop:
            offset = memory.word(builder, steps, loop.index)
            row = _at(builder, panel, loop.index, width * step)
            b = [memory.load(builder, dtype, _at(builder, row, j, step)) for j in range(width)]
            for i in range(height):
                factor = memory.load_one(builder, dtype, builder.add(sources[i], offset))
                for j in range(width):
                    total = factor.fma(b[j], factor.like(builder.load(sums[i, j])))
                    builder.store(total.value, sums[i, j])
        each_vector(write)

    return native(arity=9)(emit)


def _transposed(rows: list[Vector]) -> list[Vector]:
    """A square of vectors transposed by shuffles that mostly stay inside 128 bits."""
    size = 1
    while size < LANES:
        span = min(max(4, 2 * size), LANES)  # the lanes among which this round interleaves
        blocks = [range(at, at + size) for at in range(0, LANES, size)]
        for i in (i for i in range(LANES) if not i & size):
            halves: tuple[list[int], list[int]] = ([], [])
            for block in blocks:
                halves[block[0] % span >= span // 2].extend([*block, *(at + LANES for at in block)])
            rows[i], rows[i + size] = (rows[i].shuffle(half, rows[i + size]) for half in halves)
        size *= 2
    # The first two rounds leave the vectors of each four in the order 0, 2, 1, 3.
    return [rows[i & ~3 | (i & 1) << 1 | (i & 2) >> 1] for i in range(LANES)]


def _packers(dtype: str) -> tuple[Any, Any, Any]:
    """A panel holds `DEPTH` rows of B, each one tile wide."""
    itemsize = np.dtype(dtype).itemsize
    width, step = tile_columns(itemsize) // LANES, LANES * itemsize

    @native(types.int64)
    def new_panel(builder: Any, unused: Any) -> Any:
        with builder.goto_entry_block():
            panel = builder.alloca(vector_type(dtype), DEPTH * width)
            panel.align = 64
        return builder.ptrtoint(panel, I64)

    @native()
    def pack_row(builder: Any, target: Any, source: Any, columns: Any) -> None:
        for j in range(width):
            row = memory.load(
                builder, dtype, _at(builder, source, j, step), _at(builder, columns, j, -LANES)
            )
            memory.store(row, _at(builder, target, j, step))

    @native()
    def pack_square(builder: Any, target: Any, source: Any, offsets: Any, depth: Any) -> None:
        starts = [builder.add(source, memory.word(builder, offsets, I64(j))) for j in range(LANES)]
        square = _transposed([memory.load(builder, dtype, start, depth) for start in starts])
        for k, row in enumerate(square):
            memory.store(row, _at(builder, target, k, width * step))

    return new_panel, pack_row, pack_square


def _row_packer(dtype: str) -> tuple[Any, Any]:
    """Where A's rows are adjacent in memory, as in a weight's gradient, each step of a tile would
    touch another cache line. So a block of A is first copied, tile by tile."""

    @native(types.int64)
    def new_block(builder: Any, unused: Any) -> Any:
        with builder.goto_entry_block():
            block = builder.alloca(ELEMENTS[dtype], packed_tile() * PACKED_ROWS // TILE_ROWS)
        return builder.ptrtoint(block, I64)

    @native()
    def pack_step(builder: Any, target: Any, source: Any, count: Any) -> None:
        memory.store(memory.load(builder, dtype, source, count), target)

    return new_block, pack_step


@register_jitable(**BARE)  # type: ignore[untyped-decorator]
def _cut(words: int, task: int) -> tuple[int, int, int, int]:
    """Of an axis with these `words`, the number, start and end of the block that `task` takes.
    Before them comes the task's number among the blocks of the axes further out."""
    length, block, blocks = word(words, 0), word(words, 1), word(words, 2)
    rest, number = (task, 0) if blocks == 1 else (task // blocks, task % blocks)
    return rest, number, number * block, min((number + 1) * block, length)


def contraction(dtype: str) -> Callable[[int, int, int], None]:
    itemsize = np.dtype(dtype).itemsize
    width, tile_bytes = tile_columns(itemsize), packed_tile() * itemsize
    row_bytes = width * itemsize
    full_tile, short_tile, shortest_tile = (_tile(dtype, height) for height in (TILE_ROWS, 4, 2))
    new_panel, pack_row, pack_square = _packers(dtype)
    new_block, pack_step = _row_packer(dtype)

    def kernel(args: int, arrays: int, task: int) -> None:
        # `cpu.contraction` lays out the words of `args`: operands, options, cuts, table offsets.
        has_bias, packs_a, b_is_transposed = word(args, 8), word(args, 9), word(args, 10)
        block, partial_bytes = word(args, 11), word(args, 12)
        batch, _, n_first, n_end = _cut(args + 13 * 8, task)
        batch, _, m_first, m_end = _cut(args + 16 * 8, batch)
        batch, partial, k_first, k_end = _cut(args + 19 * 8, batch)
        c = operand(args, 0, arrays) + offset_of(args + word(args, 22), batch)
        a = operand(args, 2, arrays) + offset_of(args + word(args, 23), batch)
        b = operand(args, 4, arrays) + offset_of(args + word(args, 24), batch)
        bias = operand(args, 6, arrays) + offset_of(args + word(args, 25), batch)
        c += partial * partial_bytes  # each cut of the depth has a partial result of its own
        a_rows, c_rows, a_steps, b_offsets = new_table(0), new_table(0), new_table(0), new_table(0)
        fill(a_rows, args + word(args, 26), m_first, m_end, 1)  # tiles have even heights
        fill(c_rows, args + word(args, 27), m_first, m_end, 1)
        a_axes, b_axes = args + word(args, 28), args + word(args, 29)
        if b_is_transposed:
            fill(b_offsets, b_axes, n_first, n_end, (n_first - n_end) % width)
        packed_rows, packed_steps = args + word(args, 30), args + word(args, 31)
        panel, packed, height = new_panel(0), new_block(0), m_end - m_first
        for k in range(k_first, k_end, block):
            depth, left, all_rows, steps = min(block, k_end - k), a, a_rows, a_steps
            fill(a_steps, a_axes, k, k + depth, 0)
            if not b_is_transposed:
                fill(b_offsets, b_axes, k, k + depth, 0)
            if packs_a:
                for at in range(depth):
                    target, source = packed + at * TILE_ROWS * itemsize, a + word(steps, at)
                    for m in range(0, height, TILE_ROWS):
                        pack_step(target, source + word(a_rows, m), min(height - m, TILE_ROWS))
                        target += tile_bytes
                left, all_rows, steps = packed, packed_rows, packed_steps
            for n in range(n_first, n_end, width):
                columns = n_end - n
                if b_is_transposed:
                    for j in range(0, width, LANES):
                        for at in range(0, depth, LANES):
                            target = panel + at * row_bytes + j * itemsize
                            source = b + (k + at) * itemsize
                            offsets = b_offsets + (n - n_first + j) * 8
                            pack_square(target, source, offsets, depth - at)
                else:
                    for at in range(depth):
                        source = b + word(b_offsets, at) + n * itemsize
                        pack_row(panel + at * row_bytes, source, columns)
                start = bias + n * itemsize if has_bias and k == 0 else FROM_ZERO
                start = start if k == k_first else FROM_C
                m = 0
                while m < height:
                    rows, out, outs = all_rows + m * 8, c + n * itemsize, c_rows + m * 8
                    if height - m > 8 or 4 < height - m <= TILE_ROWS:
                        full_tile(left, rows, steps, depth, panel, out, outs, columns, start)
                        m += TILE_ROWS
                    elif height - m > 2:  # twice for the last 8 rows: 2 rows leave the CPU waiting
                        short_tile(left, rows, steps, depth, panel, out, outs, columns, start)
                        m += 4
                    else:
                        shortest_tile(left, rows, steps, depth, panel, out, outs, columns, start)
                        m += 2

    return kernel
