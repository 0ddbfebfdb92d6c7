"""What attention's kernels share: their operands, blocks of queries and of keys, and the masks.

`cpu.attention` lays out the words of `args`.
"""

import math
from typing import Any, NamedTuple

from ....tensor.random import threefry
from ..machine import tile_columns
from .calls import Inlined, Subroutine
from .intrinsics import (
    any_lane,
    clear_bytes,
    gather_at,
    load,
    load_one,
    number,
    operand,
    real,
    stack_memory,
    store,
    word,
)
from .offsets import even_steps, fill, new_table
from .vectors import LANES, Vector, size_of

# The operands, in the order of `args`. The forward kernel has none before Y.
FOR_Q, FOR_K, FOR_V, GRAD, Y, PEAK, SHARE, Q, K, V, MASK, LENGTH, FIRST, SECOND = range(14)
PLACES, POSITIONS = 14, 15  # have only a layout: the dropout's counter, and a query's number
# The words after the operands. The layouts follow, each of LAYOUT_WORDS.
HEADS, QUERIES, ALL_QUERIES, KEYS, DIM, DIM_V, QUERY_BLOCK, KEY_BLOCK = range(8)
PARTS, PARTIAL_K, PARTIAL_V, IS_CAUSAL, HAS_LENGTH, IS_PADDING = range(8, 14)
SCALE, RATE, GAIN, LAYOUTS = range(14, 18)
# A layout: the strides of the batch, the shared head and the key, then the axes of the queries.
LAYOUT_WORDS, KEY_STRIDE, QUERY_AXES = 8, 2, 3


class Form(NamedTuple):
    """What a kernel is compiled for."""

    dtype: str
    stored: str  # the dtype of the keys and values
    mask: str | None
    has_dropout: bool


class Task(NamedTuple):
    form: Form
    words: int
    starts: list[int]  # the address of each operand, at this task's batch and shared head
    keys: int  # that exist
    lead: int  # a query sees the keys up to its own number and so many more


class Queries(NamedTuple):
    """A block, with a table of offsets for each of some operands."""

    first: int
    length: int
    mask: int
    places: int
    positions: int


@Inlined
def open_task(
    form: Form, args: int, arrays: int, task: int, first_operand: int
) -> tuple[Task, int]:
    """The task, and its number among those of its batch and head."""
    words = args + (SECOND + 1 - first_operand) * 16
    plane, part = task // word(words, PARTS), task % word(words, PARTS)
    batch, head = plane // word(words, HEADS), plane % word(words, HEADS)
    starts = [
        (operand(args, 2 * (at - first_operand), arrays) if first_operand <= at <= SECOND else 0)
        + batch * word(layout_of(words, at), 0)
        + head * word(layout_of(words, at), 1)
        for at in range(POSITIONS + 1)
    ]
    starts[FOR_K] += part * word(words, PARTIAL_K)
    starts[FOR_V] += part * word(words, PARTIAL_V)
    keys = word(words, KEYS)
    if word(words, HAS_LENGTH):
        keys = max(min(word(starts[LENGTH], 0), keys), 0)
    lead = keys - word(words, QUERIES) * word(words, IS_CAUSAL)
    return Task(form, words, starts, keys, lead), part


@Inlined
def layout_of(words: int, which: int) -> int:
    return words + (LAYOUTS + which * LAYOUT_WORDS) * 8


@Inlined
def at_key(task: Task, which: int, key: int) -> int:
    """The address of what an operand holds for this key."""
    return task.starts[which] + key * word(layout_of(task.words, which), KEY_STRIDE)


@Inlined
def query_table(task: Task) -> int:
    return new_table(word(task.words, QUERY_BLOCK) + LANES)


@Inlined
def fill_rows(task: Task, which: int, table: int, first: int, length: int) -> int:
    """Fill `table` for a block of queries. The last one is repeated to the end of its vector."""
    fill(
        table, layout_of(task.words, which) + QUERY_AXES * 8, first, first + length, -length % LANES
    )
    return table


@Inlined
def query_block(task: Task, block: int, tables: list[int]) -> Queries:
    first = block * word(task.words, QUERY_BLOCK)
    length = min(word(task.words, QUERY_BLOCK), word(task.words, ALL_QUERIES) - first)
    for which, table in zip((MASK, PLACES, POSITIONS), tables):
        fill_rows(task, which, table, first, length)
    return Queries(first, length, *tables)


@Inlined
def end_of_keys(task: Task, queries: Queries, end: int) -> int:
    """How many keys the queries before `end` may see."""
    return min(word(queries.positions, min(end, queries.length) - 1) + task.lead + 1, task.keys)


@Inlined
def padded(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


def larger(x: Vector, peak: Vector) -> Vector:
    return (x > peak).choose(x, peak)


def finite(peak: Vector) -> Vector:
    """0 for a query that has seen no key."""
    return peak.equal(-math.inf).choose(0, peak)


def share_of(total: Vector) -> Vector:
    return total.equal(0).choose(0, total.lift(1) / total)


@Subroutine
def copy_rows(*words: int, dtype: str, stored: str) -> None:
    """Rows of `dim` elements, each padded with zeros to whole vectors."""
    target, source, offsets, count, dim = words
    for row in range(count):
        start = source + word(offsets, row)
        for at in range(0, dim, LANES):
            store(load(stored, start + at * size_of(stored), dim - at).cast(dtype), target)
            target += LANES * size_of(dtype)


class KeyCopies(NamedTuple):
    """Copies of a block of keys, or of values, that lie close together and have the right dtype."""

    which: int
    dim: int
    memory: int
    offsets: int  # of the rows in the operand
    rows: int  # and in the copy


@Inlined
def new_keys(task: Task, which: int, dim: int) -> KeyCopies:
    count, row_bytes = word(task.words, KEY_BLOCK), padded(dim) * size_of(task.form.dtype)
    offsets = even_steps(count, word(layout_of(task.words, which), KEY_STRIDE))
    memory = stack_memory((count + 1) * row_bytes)
    clear_bytes(memory, (count + 1) * row_bytes)  # a tile may read one more row
    return KeyCopies(which, dim, memory, offsets, even_steps(count + 1, row_bytes))


@Inlined
def read_keys(task: Task, keys: KeyCopies, first: int, count: int) -> None:
    form, words = task.form, task.words
    source = at_key(task, keys.which, first)
    copy_rows(
        keys.memory, source, keys.offsets, count, keys.dim, dtype=form.dtype, stored=form.stored
    )
    if form.mask == "bool" and word(words, IS_PADDING):
        for key in range(count):
            if not any_lane(load_one("bool", at_key(task, MASK, first + key))):
                clear_bytes(keys.memory + word(keys.rows, key), word(keys.rows, 1))


@Inlined
def hide(task: Task, queries: Queries, at: int, scores: int, first: int, count: int) -> None:
    """Apply the masks to one vector of queries and `count` keys, from the key `first` on."""
    form, words = task.form, task.words
    row_bytes = tile_columns(size_of(form.dtype)) * size_of(form.dtype)
    if form.mask:
        starts = [task.starts[MASK] + word(queries.mask, at + lane) for lane in range(LANES)]
        for key in range(count):
            offset = (first + key) * word(layout_of(words, MASK), KEY_STRIDE)
            if word(words, IS_PADDING):
                mask = load_one(form.mask, starts[0] + offset)
            else:
                mask = gather_at(form.mask, starts, offset)
            x = load(form.dtype, scores + key * row_bytes)
            x = mask.choose(x, -math.inf) if form.mask == "bool" else x + mask
            store(x, scores + key * row_bytes)
    last_seen = load("int64", queries.positions + at * 8) + number("int64", task.lead - first)
    for key in range(max(word(queries.positions, at) + task.lead - first + 1, 0), count):
        x = load(form.dtype, scores + key * row_bytes)
        store((number("int64", key) <= last_seen).choose(x, -math.inf), scores + key * row_bytes)


@Inlined
def is_kept(task: Task, queries: Queries, at: int, key: int) -> Any:
    """True where a vector of queries keeps its weight for this key."""
    places = load("int64", queries.places + at * 8) + number("int64", task.starts[PLACES] + key)
    seed: Any = [load_one("uint32", task.starts[which]) for which in (FIRST, SECOND)]
    bits: Any = threefry(seed, places.cast("uint32"), (places >> 32).cast("uint32"))[0]
    unit = (bits >> 8).cast("int32").cast("float32") * 2.0**-24
    return number("float32", real(task.words, RATE)) <= unit
