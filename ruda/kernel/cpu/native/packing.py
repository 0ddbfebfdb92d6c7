"""Copies blocks of a product's operands into the order in which its tiles read them."""

from ..machine import DEPTH, TILE_ROWS, tile_columns
from .calls import Inlined, unrolled
from .intrinsics import gather_at, load, set_word, stack_memory, store, word
from .offsets import even_steps, new_table
from .vectors import LANES, Vector, size_of

TILE_ROOM = DEPTH * TILE_ROWS + 16  # elements, with room for a last store of a whole vector


def transposed(rows: list[Vector]) -> list[Vector]:
    """A square of vectors transposed by shuffles that mostly stay inside 128 bits."""
    size, rows = 1, list(rows)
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


@Inlined
def panel_along(panel: int, b: int, steps: int, depth: int, columns: int, dtype: str) -> None:
    """A panel has `depth` rows of one tile's width. This is for a B whose columns are adjacent."""
    size = size_of(dtype)
    width = tile_columns(size)
    for k in range(depth):
        source, target = b + word(steps, k), panel + k * width * size
        for j in unrolled(width // LANES):
            vector = load(dtype, source + j * LANES * size, columns - j * LANES)
            store(vector, target + j * LANES * size)


@Inlined
def panel_across(panel: int, b: int, offsets: int, depth: int, columns: int, dtype: str) -> None:
    """For a B whose depth is adjacent. `offsets` has an entry for each lane of each vector."""
    size = size_of(dtype)
    for j in range(0, columns, LANES):
        starts = [b + word(offsets, j + lane) for lane in range(LANES)]
        for k in range(0, depth, LANES):
            rows = [load(dtype, start + k * size, depth - k) for start in starts]
            for at, vector in enumerate(transposed(rows)):
                store(vector, panel + ((k + at) * tile_columns(size) + j) * size)


@Inlined
def panel_gathered(
    panel: int, b: int, offsets: int, steps: int, depth: int, columns: int, dtype: str
) -> None:
    """For any layout of B."""
    size = size_of(dtype)
    for j in range(0, columns, LANES):
        starts = [b + word(offsets, j + lane) for lane in range(LANES)]
        for k in range(depth):
            vector = gather_at(dtype, starts, word(steps, k))
            store(vector, panel + (k * tile_columns(size) + j) * size)


@Inlined
def lines_of_panel(table: int, down: int, along: int, depth: int, dtype: str) -> int:
    """Fill `table` with the offsets of the cache lines that a panel is packed from, for a B with
    these strides, and return their number."""
    size, count = size_of(dtype), 0
    width = tile_columns(size)
    runs, stride, length = (depth, down, width) if along == size else (width, along, depth)
    for run in range(runs):
        for offset in range(0, length * size, 64):
            set_word(table, count, run * stride + offset)
            count += 1
    return count


@Inlined
def new_block(height: int, dtype: str) -> tuple[int, int, int]:
    """Memory for `block_across`, and the tables of its rows and its steps."""
    size, rows = size_of(dtype), new_table(height + 1)
    for m in range(height + 1):
        at = min(m, height - 1)
        set_word(rows, m, (at // TILE_ROWS * TILE_ROOM + at % TILE_ROWS) * size)
    block = stack_memory((height + TILE_ROWS - 1) // TILE_ROWS * TILE_ROOM * size)
    return block, rows, even_steps(DEPTH, TILE_ROWS * size)


@Inlined
def block_across(
    block: int, a: int, rows: int, steps: int, height: int, depth: int, dtype: str
) -> None:
    """Where A's rows are adjacent in memory, as in a weight's gradient, each step of a tile would
    touch another cache line. So the block is copied tile by tile."""
    size = size_of(dtype)
    for k in range(depth):
        target, source = block + k * TILE_ROWS * size, a + word(steps, k)
        for m in range(0, height, TILE_ROWS):
            # A whole vector may be read where the next tile's rows follow in memory.
            is_followed = m + LANES <= height and (
                word(rows, m + LANES - 1) - word(rows, m) == (LANES - 1) * size
            )
            count = LANES if is_followed else min(height - m, TILE_ROWS)
            store(load(dtype, source + word(rows, m), count), target)
            target += TILE_ROOM * size
