"""Attention for so few queries that a vector of them would be mostly idle, as in decoding.

Vectors run along a head instead, and the keys and values are read where they lie.
"""

import math

from . import attention_blocks as blocks
from .attention_blocks import Form, Task, at_key, finite, larger, padded
from .calls import Inlined
from .contraction import Kernel
from .functions import exp_of_negative
from .intrinsics import (
    across,
    any_lane,
    clear_bytes,
    load,
    load_one,
    number,
    real,
    set_word,
    stack_memory,
    store,
    store_one,
    word,
)
from .offsets import new_table
from .vectors import LANES, Vector, size_of

KEYS_AT_ONCE = 64  # which stay in the first-level cache from one query to the next


@Inlined
def _score(task: Task, q: int, mask: int, keys: tuple[int, int], scores: int, values: int) -> int:
    """Note the score, and the address of the value, of each key that a bool mask does not hide.
    Return their number. `mask` is the query's offset in the mask."""
    form, dim, count = task.form, word(task.words, blocks.DIM), 0
    size = size_of(form.dtype)
    for key in range(keys[0], keys[1]):
        own_mask = at_key(task, blocks.MASK, key) + mask
        if form.mask == "bool" and not any_lane(load_one("bool", own_mask)):
            continue
        row, total = at_key(task, blocks.K, key), number(form.dtype, 0)
        for d in range(0, dim, LANES):
            part = load(form.stored, row + d * size_of(form.stored), dim - d).cast(form.dtype)
            total = part.fma(load(form.dtype, q + d * size), total)
        total = across(Vector.__add__, total)
        if form.mask == form.dtype:
            total += load_one(form.dtype, own_mask)
        store_one(total, scores + count * size)
        set_word(values, count, at_key(task, blocks.V, key))
        count += 1
    store(number(form.dtype, -math.inf), scores + count * size)
    return count


@Inlined
def _weigh(dtype: str, scores: int, count: int, state: int) -> Vector:
    """Turn scores into weights under their peak so far, and return the factor for the earlier
    weights. `state` holds the peak, and a vector of partial totals."""
    size, totals = size_of(dtype), state + LANES * size_of(dtype)
    old_peak = peak = load(dtype, state)
    for at in range(0, count, LANES):
        peak = larger(load(dtype, scores + at * size), peak)
    peak = across(larger, peak)
    factor = exp_of_negative(old_peak - finite(peak))
    total = load(dtype, totals) * factor
    for at in range(0, count, LANES):
        weights = exp_of_negative(load(dtype, scores + at * size) - finite(peak))
        store(weights, scores + at * size)
        total += weights
    store(peak, state)
    store(total, totals)
    return factor


@Inlined
def _mix(task: Task, y: int, factor: Vector, weights: int, values: int, count: int) -> None:
    """y[d] = y[d]·factor + Σ weights[key]·values[key][d]"""
    dtype, stored, dim = task.form.dtype, task.form.stored, word(task.words, blocks.DIM_V)
    size, whole = size_of(dtype), dim - dim % (4 * LANES)
    for first, end, vectors in ((0, whole, 4), (whole, dim, 1)):
        for d in range(first, end, vectors * LANES):
            places, left = (
                [d + j * LANES for j in range(vectors)],
                dim - d if vectors == 1 else None,
            )
            sums = [load(dtype, y + at * size) * factor for at in places]
            for key in range(count):
                weight, row = load_one(dtype, weights + key * size), word(values, key)
                parts = [load(stored, row + at * size_of(stored), left) for at in places]
                sums = [x.cast(dtype).fma(weight, total) for x, total in zip(parts, sums)]
            for total, at in zip(sums, places):
                store(total, y + at * size)


def forward(*settings: str | bool | None) -> Kernel:
    """A task is all queries that share their keys. It has no dropout."""
    form = Form._make(settings)
    dtype, size = form.dtype, size_of(form.dtype)
    state_bytes = 2 * LANES * size

    def kernel(args: int, arrays: int, number_of_task: int) -> None:
        task, _ = blocks.open_task(form, args, arrays, number_of_task, blocks.Y)
        queries = blocks.query_block(task, 0, [blocks.query_table(task) for _ in range(3)])
        words, starts, length = task.words, task.starts, queries.length
        dim, dim_v = word(words, blocks.DIM), word(words, blocks.DIM_V)
        q_rows, y_rows, saved = [
            blocks.fill_rows(task, which, blocks.query_table(task), 0, length)
            for which in (blocks.Q, blocks.Y, blocks.PEAK)
        ]
        q_bytes, y_bytes = padded(dim) * size, padded(dim_v) * size
        q, y, states = [stack_memory(length * each) for each in (q_bytes, y_bytes, state_bytes)]
        scores, values = stack_memory((KEYS_AT_ONCE + LANES) * size), new_table(KEYS_AT_ONCE)
        clear_bytes(y, length * y_bytes)
        clear_bytes(states, length * state_bytes)
        for at in range(length):
            store(number(dtype, -math.inf), states + at * state_bytes)
            for d in range(0, dim, LANES):
                part = load(dtype, starts[blocks.Q] + word(q_rows, at) + d * size, dim - d)
                store(part * number(dtype, real(words, blocks.SCALE)), q + at * q_bytes + d * size)
        for first in range(0, task.keys, KEYS_AT_ONCE):
            for at in range(length):
                keys = first, min(blocks.end_of_keys(task, queries, at + 1), first + KEYS_AT_ONCE)
                count = _score(task, q + at * q_bytes, word(queries.mask, at), keys, scores, values)
                factor = _weigh(dtype, scores, count, states + at * state_bytes)
                _mix(task, y + at * y_bytes, factor, scores, values, count)
        for at in range(length):
            peak, totals = [load(dtype, states + at * state_bytes + j * size) for j in (0, LANES)]
            share = blocks.share_of(across(Vector.__add__, totals))
            store_one(finite(peak), starts[blocks.PEAK] + word(saved, at))
            store_one(share, starts[blocks.SHARE] + word(saved, at))
            for d in range(0, dim_v, LANES):
                target = starts[blocks.Y] + word(y_rows, at) + d * size
                store(load(dtype, y + at * y_bytes + d * size) * share, target, dim_v - d)

    return kernel
