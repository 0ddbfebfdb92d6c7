"""The inner loops of a matrix product, which keep a tile of sums in registers.

A factor of A is `a + rows[i] + steps[k]`, with two tables of offsets. A row of B is `b + k·b_step`,
and can be read in whole vectors. A row of C is `c + c_rows[i]`.
"""

from ..machine import TILE_ROWS, tile_columns
from .calls import Inlined, Subroutine, unrolled
from .intrinsics import load, load_one, number, prefetch, store, word
from .vectors import LANES, Vector, size_of

FROM_C, FROM_ZERO = 0, 1  # what a product is added to, if not a row of bias
UNROLLED_STEPS = 4  # of a tile of two vectors, whose loop is then a twentieth faster
Left = tuple[int, int, int, int]  # a, rows, steps, depth
Right = tuple[int, int]  # b, b_step
Result = tuple[int, int, int, int]  # c, c_rows, columns, and what the product is added to
# Memory to fetch meanwhile: an address, a table of offsets from it, and the table's length.
Ahead = tuple[int, int, int]


@Inlined
def multiply(
    left: Left, right: Right, result: Result, height: int, dtype: str, ahead: Ahead = (0, 0, 0)
) -> None:
    """A·B for at most one tile's columns. The tables of rows repeat their last entry once."""
    most = tile_columns(size_of(dtype)) // LANES
    needed = min((result[2] + LANES - 1) // LANES, most)
    for fewer in unrolled(most):
        if needed == most - fewer:
            _strip(*left, *right, *result, height, *ahead, dtype=dtype, vectors=most - fewer)


@Subroutine
def _strip(*words: int, dtype: str, vectors: int) -> None:
    a, rows, steps, depth, b, b_step, c, c_rows, columns, start, height, ahead, lines, count = words
    share = count and count * TILE_ROWS // height + 1
    while height > 0:
        for at in range(min(share, count)):
            prefetch(ahead + word(lines, at), 2)
        lines, count = lines + share * 8, count - share
        done = 2
        if height > 8 or 4 < height <= TILE_ROWS:
            done = TILE_ROWS
        elif height > 2:  # twice for the last 8 rows: 2 rows leave the CPU waiting
            done = 4
        left, result = (a, rows, steps, depth), (c, c_rows, columns, start)
        for size in (TILE_ROWS, 4, 2):
            if done == size:
                write(_tile(left, (b, b_step), result, dtype, size, vectors), result, vectors)
        rows, c_rows, height = rows + done * 8, c_rows + done * 8, height - done


@Inlined
def _tile(
    left: Left, right: Right, result: Result, dtype: str, height: int, vectors: int
) -> list[Vector]:
    (a, rows, steps, depth), (b, b_step), step = left, right, LANES * size_of(dtype)
    for i in unrolled(height):
        for line in unrolled((vectors * step + 63) // 64):
            prefetch(result[0] + word(result[1], i) + line * 64, 1)
    sources = [a + word(rows, i) for i in range(height)]
    sums = [number(dtype, 0) for _ in range(height * vectors)]
    k = 0
    for together in (UNROLLED_STEPS, 1) if (height, vectors) == (TILE_ROWS, 2) else (1,):
        while k + together <= depth:
            for at in unrolled(together):
                offset = word(steps, k + at)
                row = [load(dtype, b + at * b_step + j * step) for j in range(vectors)]
                for i in unrolled(height):
                    factor = load_one(dtype, sources[i] + offset)
                    for j in unrolled(vectors):
                        sums[i * vectors + j] = factor.fma(row[j], sums[i * vectors + j])
            k, b = k + together, b + together * b_step
    return sums


@Inlined
def write(sums: list[Vector], result: Result, vectors: int) -> None:
    """Store rows of `vectors` sums each. All reads come first, since a row may be repeated."""
    c, c_rows, columns, start = result
    dtype, height = sums[0].dtype, len(sums) // vectors
    step, places = LANES * size_of(dtype), [(i, j) for i in range(height) for j in range(vectors)]
    counts = [columns - j * LANES if j == vectors - 1 else None for j in range(vectors)]
    targets = [c + word(c_rows, i) for i in range(height)]
    if start != FROM_ZERO:
        olds = [target if start == FROM_C else start for target in targets]
        terms = [load(dtype, olds[i] + j * step, counts[j]) for i, j in places]
        sums = [total + term for total, term in zip(sums, terms)]
    for i, j in places:
        store(sums[i * vectors + j], targets[i] + j * step, counts[j])
