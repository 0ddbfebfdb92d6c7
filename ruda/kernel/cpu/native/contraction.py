"""The kernel behind every matrix product and convolution: C[m, n] = bias[n] + Σ A[m, k]·B[k, n].

Offsets come from tables, so m and k may each stand for several axes with any strides. A window
view of an image is then a valid A, and a convolution copies no patches.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from ..machine import DEPTH, PACKED_ROWS, TILE_ROWS, packed_tile, tile_columns
from . import memory
from .intrinsics import native, operand, word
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


def contraction(dtype: str) -> Callable[[int, int, int], None]:
    itemsize = np.dtype(dtype).itemsize
    width, tile_bytes = tile_columns(itemsize), packed_tile() * itemsize
    row_bytes = width * itemsize
    full_tile, short_tile, shortest_tile = (_tile(dtype, height) for height in (TILE_ROWS, 4, 2))
    new_panel, pack_row, pack_square = _packers(dtype)
    new_block, pack_step = _row_packer(dtype)

    def kernel(args: int, arrays: int, task: int) -> None:
        # `cpu.contraction` lays out the words of `args`: operands, options, then table offsets.
        has_bias, packs_a, b_is_transposed = word(args, 8), word(args, 9), word(args, 10)
        block, job = word(args, 11), args + word(args, 12) + task * 80
        a_rows, a_steps, c_rows = (
            args + word(args, 13),
            args + word(args, 14),
            args + word(args, 15),
        )
        b_steps, b_columns = args + word(args, 16), args + word(args, 17)
        packed_rows, packed_steps = args + word(args, 18), args + word(args, 19)
        c, a = operand(args, 0, arrays) + word(job, 0), operand(args, 2, arrays) + word(job, 1)
        b, bias = operand(args, 4, arrays) + word(job, 2), operand(args, 6, arrays) + word(job, 3)
        m_first, m_end, n_first, n_end = word(job, 4), word(job, 5), word(job, 6), word(job, 7)
        k_first, k_end = word(job, 8), word(job, 9)
        panel, packed = new_panel(0), new_block(0)
        for k in range(k_first, k_end, block):
            depth, left, all_rows, steps = min(block, k_end - k), a, a_rows, a_steps + k * 8
            if packs_a:
                for at in range(depth):
                    target, source = packed + at * TILE_ROWS * itemsize, a + word(steps, at)
                    for m in range(m_first, m_end, TILE_ROWS):
                        pack_step(target, source + word(a_rows, m), min(m_end - m, TILE_ROWS))
                        target += tile_bytes
                left, all_rows, steps = packed, packed_rows - m_first * 8, packed_steps
            for n in range(n_first, n_end, width):
                columns = n_end - n
                if b_is_transposed:
                    for j in range(0, width, LANES):
                        for at in range(0, depth, LANES):
                            target = panel + at * row_bytes + j * itemsize
                            source = b + (k + at) * itemsize
                            pack_square(target, source, b_columns + (n + j) * 8, depth - at)
                else:
                    for at in range(depth):
                        source = b + word(b_steps, k + at) + n * itemsize
                        pack_row(panel + at * row_bytes, source, columns)
                start = bias + n * itemsize if has_bias and k == 0 else FROM_ZERO
                start = start if k == k_first else FROM_C
                m = m_first
                while m < m_end:
                    rows, out, outs = all_rows + m * 8, c + n * itemsize, c_rows + m * 8
                    if m_end - m > 8 or 4 < m_end - m <= TILE_ROWS:
                        full_tile(left, rows, steps, depth, panel, out, outs, columns, start)
                        m += TILE_ROWS
                    elif m_end - m > 2:  # twice for the last 8 rows: 2 rows leave the CPU waiting
                        short_tile(left, rows, steps, depth, panel, out, outs, columns, start)
                        m += 4
                    else:
                        shortest_tile(left, rows, steps, depth, panel, out, outs, columns, start)
                        m += 2

    return kernel
