"""Attention by blocks of queries and of keys, with a softmax that each block brings up to date.

Vectors run along the queries, so scores are held transposed, as panels of [keys, queries]. The
softmax then needs no sum across a vector, and a head may have any size. The queries of all heads
that share their keys count as one run.
"""

import math
from typing import NamedTuple

from ..machine import tile_columns
from . import attention_blocks as blocks
from . import packing, tiles
from .attention_blocks import Form, KeyCopies, Queries, Task, finite, padded
from .calls import Inlined, Subroutine
from .contraction import Kernel
from .functions import exp_of_negative
from .intrinsics import (
    across,
    any_lane,
    clear_bytes,
    gather_at,
    load,
    load_one,
    number,
    real,
    scatter_at,
    set_word,
    stack_memory,
    store,
    store_one,
    word,
)
from .offsets import even_steps, new_table
from .tiles import FROM_C, FROM_ZERO
from .vectors import LANES, Vector, size_of


class _Panels(NamedTuple):
    """A block's [queries, dim], held as panels of [dim, queries] that are one tile wide."""

    dtype: str
    dim: int
    memory: int
    elements: int  # a table of the offsets in a row of [queries, dim]
    rows: int  # and of the rows of a panel


def _width(dtype: str) -> int:
    return tile_columns(size_of(dtype))


def _row_bytes(dtype: str) -> int:
    return _width(dtype) * size_of(dtype)


@Inlined
def _new_panels(task: Task, dim: int) -> _Panels:
    dtype = task.form.dtype
    memory = stack_memory(word(task.words, blocks.QUERY_BLOCK) * padded(dim) * size_of(dtype))
    elements, rows = even_steps(dim + 1, size_of(dtype)), even_steps(dim + 1, _row_bytes(dtype))
    return _Panels(dtype, dim, memory, elements, rows)


@Inlined
def _column(panels: _Panels, query: int) -> int:
    width = _width(panels.dtype)
    offset = query // width * width * padded(panels.dim) + query % width
    return panels.memory + offset * size_of(panels.dtype)


@Inlined
def _clear(panels: _Panels, length: int) -> None:
    end = _column(panels, length + -length % _width(panels.dtype))
    clear_bytes(panels.memory, end - panels.memory)


@Subroutine
def _transpose_in(*words: int, dtype: str) -> None:
    memory, dim, source, offsets, length = words
    for at in range(0, length, _width(dtype)):
        panel, columns = memory + at * padded(dim) * size_of(dtype), min(length - at, _width(dtype))
        packing.panel_across(panel, source, offsets + at * 8, dim, columns, dtype)


@Inlined
def _transpose_out(panels: _Panels, at: int, target: int, offsets: int, factor: Vector) -> None:
    """Write one vector of queries, times `factor`, to their rows."""
    dtype, column = panels.dtype, _column(panels, at)
    for first in range(0, panels.dim, LANES):
        starts = [column + (first + k) * _row_bytes(dtype) for k in range(LANES)]
        square = packing.transposed([load(dtype, start) * factor for start in starts])
        for lane, vector in enumerate(square):
            row = target + word(offsets, at + lane)
            store(vector, row + first * size_of(dtype), panels.dim - first)


@Inlined
def _scale(start: int, count: int, step: int, factor: Vector) -> None:
    for at in range(start, start + count * step, step):
        store(load(factor.dtype, at) * factor, at)


class _Strip(NamedTuple):
    """The queries of one panel, and the keys of one block that they may see."""

    start: int
    columns: int
    first_key: int
    keys: int
    key_rows: int  # a table of the rows of a panel of scores


@Inlined
def _strip(task: Task, queries: Queries, start: int, first_key: int, key_rows: int) -> _Strip:
    width = _width(task.form.dtype)
    seen = max(blocks.end_of_keys(task, queries, start + width) - first_key, 0)
    keys = min(seen, word(task.words, blocks.KEY_BLOCK))
    return _Strip(start, min(padded(queries.length - start), width), first_key, keys, key_rows)


@Inlined
def _score(scores: int, keys: KeyCopies, panels: _Panels, strip: _Strip) -> None:
    """scores[key, query] = Σ keys[key, d]·panels[d, query]"""
    left = keys.memory, keys.rows, panels.elements, panels.dim
    right = _column(panels, strip.start), _row_bytes(panels.dtype)
    result = scores, strip.key_rows, strip.columns, FROM_ZERO
    tiles.multiply(left, right, result, strip.keys, panels.dtype)


@Inlined
def _mix(panels: _Panels, values: KeyCopies, weights: int, strip: _Strip) -> None:
    """panels[d, query] += Σ values[key, d]·weights[key, query]"""
    left = values.memory, panels.elements, values.rows, strip.keys
    result = _column(panels, strip.start), panels.rows, strip.columns, FROM_C
    tiles.multiply(left, (weights, _row_bytes(panels.dtype)), result, panels.dim, panels.dtype)


@Inlined
def _weigh(task: Task, queries: Queries, at: int, scores: int, strip: _Strip, state: int) -> Vector:
    """Turn the scores of one vector of queries into weights under their peak so far, and return
    the factor for the earlier weights. `state` holds the peak and the total."""
    dtype = task.form.dtype
    step, totals = _row_bytes(dtype), state + LANES * size_of(dtype)
    old_peak = peak = load(dtype, state)
    for key in range(strip.keys):
        peak = blocks.larger(load(dtype, scores + key * step), peak)
    shift, total = finite(peak), number(dtype, 0)
    for key in range(strip.keys):
        weight = exp_of_negative(load(dtype, scores + key * step) - shift)
        total += weight
        if task.form.has_dropout:
            weight = blocks.is_kept(task, queries, at, strip.first_key + key).choose(weight, 0)
        store(weight, scores + key * step)
    factor = exp_of_negative(old_peak - shift)
    store(peak, state)
    store(load(dtype, totals).fma(factor, total), totals)
    return factor


def forward(*settings: str | bool | None) -> Kernel:
    """A task is one block of queries."""
    form = Form._make(settings)
    dtype, size = form.dtype, size_of(form.dtype)

    def kernel(args: int, arrays: int, number_of_task: int) -> None:
        task, block = blocks.open_task(form, args, arrays, number_of_task, blocks.Y)
        words, starts, table = task.words, task.starts, blocks.query_table(task)
        dim, dim_v = word(words, blocks.DIM), word(words, blocks.DIM_V)
        queries = blocks.query_block(task, block, [blocks.query_table(task) for _ in range(3)])
        length, key_block = queries.length, word(words, blocks.KEY_BLOCK)
        q, y = _new_panels(task, dim), _new_panels(task, dim_v)
        k, v = blocks.new_keys(task, blocks.K, dim), blocks.new_keys(task, blocks.V, dim_v)
        scores = stack_memory((key_block + 1) * _row_bytes(dtype))
        key_rows = even_steps(key_block + 1, _row_bytes(dtype))
        states = stack_memory(2 * padded(length) * size)
        _clear(y, length)
        blocks.fill_rows(task, blocks.Q, table, queries.first, length)
        _transpose_in(q.memory, dim, starts[blocks.Q], table, length, dtype=dtype)
        for at in range(0, length, LANES):
            _scale(_column(q, at), dim, _row_bytes(dtype), number(dtype, real(words, blocks.SCALE)))
            store(number(dtype, -math.inf), states + 2 * at * size)
            store(number(dtype, 0), states + (2 * at + LANES) * size)
        end = blocks.end_of_keys(task, queries, length)
        for first in range(0, end, key_block):
            blocks.read_keys(task, k, first, min(key_block, end - first))
            blocks.read_keys(task, v, first, min(key_block, end - first))
            for start in range(0, length, _width(dtype)):
                strip = _strip(task, queries, start, first, key_rows)
                if strip.keys == 0:
                    continue
                _score(scores, k, q, strip)
                for at in range(start, start + strip.columns, LANES):
                    column = scores + (at - start) * size
                    blocks.hide(task, queries, at, column, first, strip.keys)
                    factor = _weigh(task, queries, at, column, strip, states + 2 * at * size)
                    _scale(_column(y, at), dim_v, _row_bytes(dtype), factor)
                _mix(y, v, scores, strip)
        # The masks are done with their table, and peaks and shares have one layout.
        saved = blocks.fill_rows(task, blocks.PEAK, queries.mask, queries.first, length)
        blocks.fill_rows(task, blocks.Y, table, queries.first, length)
        for at in range(0, length, LANES):
            peak, total = [load(dtype, states + (2 * at + j) * size) for j in (0, LANES)]
            share = blocks.share_of(total)
            offsets = [word(saved, at + lane) for lane in range(LANES)]
            scatter_at(finite(peak), offsets, starts[blocks.PEAK])
            scatter_at(share, offsets, starts[blocks.SHARE])
            gain = number(dtype, real(words, blocks.GAIN))
            _transpose_out(y, at, starts[blocks.Y], table, share * gain)

    return kernel


class _Rows(NamedTuple):
    """A copy of a block's [queries, dim], whose rows are padded to whole vectors."""

    dim: int
    memory: int
    offsets: int


@Inlined
def _new_rows(task: Task, dim: int) -> _Rows:
    count, row_bytes = word(task.words, blocks.QUERY_BLOCK), padded(dim) * size_of(task.form.dtype)
    return _Rows(dim, stack_memory(count * row_bytes), even_steps(count, row_bytes))


@Inlined
def _read_rows(task: Task, which: int, rows: _Rows, queries: Queries, table: int) -> None:
    dtype, count = task.form.dtype, padded(queries.length)
    blocks.fill_rows(task, which, table, queries.first, queries.length)
    source = task.starts[which]
    blocks.copy_rows(rows.memory, source, table, count, rows.dim, dtype=dtype, stored=dtype)


@Inlined
def _prepare(task: Task, queries: Queries, q: _Rows, grad: _Rows, saved: int, table: int) -> None:
    """Read a block. `saved` gets a vector each of peaks, shares and Σ grad·y for each vector of
    queries. Queries are scaled, and zero if they see no key."""
    dtype, starts = task.form.dtype, task.starts
    size, scale = size_of(dtype), number(dtype, real(task.words, blocks.SCALE))
    _read_rows(task, blocks.Q, q, queries, table)
    _read_rows(task, blocks.GRAD, grad, queries, table)
    blocks.fill_rows(task, blocks.PEAK, table, queries.first, queries.length)
    for at in range(0, queries.length, LANES):
        offsets = [word(table, at + lane) for lane in range(LANES)]
        store(gather_at(dtype, offsets, starts[blocks.PEAK]), saved + 3 * at * size)
        store(gather_at(dtype, offsets, starts[blocks.SHARE]), saved + (3 * at + LANES) * size)
    blocks.fill_rows(task, blocks.Y, table, queries.first, queries.length)
    for at in range(padded(queries.length)):
        own, total = saved + (at // LANES * 3 * LANES + at % LANES) * size, number(dtype, 0)
        for d in range(0, grad.dim, LANES):
            y = load(dtype, starts[blocks.Y] + word(table, at) + d * size, grad.dim - d)
            total = y.fma(load(dtype, grad.memory + word(grad.offsets, at) + d * size), total)
        store_one(across(Vector.__add__, total), own + 2 * LANES * size)
        row = q.memory + word(q.offsets, at)
        _scale(row, padded(q.dim) // LANES, LANES * size, scale)
        if any_lane(load_one(dtype, own + LANES * size).equal(0)):
            clear_bytes(row, q.dim * size)


@Inlined
def _differentiate(
    task: Task, queries: Queries, at: int, columns: tuple[int, int], strip: _Strip, saved: int
) -> None:
    """For one vector of queries, turn scores into weights, and the weights' gradient into that of
    the scores."""
    dtype, (scores, grads) = task.form.dtype, columns
    step, gain = _row_bytes(dtype), number(dtype, real(task.words, blocks.GAIN))
    peak, share, mean = [load(dtype, saved + j * LANES * size_of(dtype)) for j in range(3)]
    for key in range(strip.keys):
        used = weight = exp_of_negative(load(dtype, scores + key * step) - peak) * share
        grad = load(dtype, grads + key * step)
        if task.form.has_dropout:
            is_kept = blocks.is_kept(task, queries, at, strip.first_key + key)
            used, grad = is_kept.choose(weight * gain, 0), is_kept.choose(grad * gain, 0)
        store(used, scores + key * step)
        store(weight * (grad - mean), grads + key * step)


@Inlined
def _add_to_keys(
    task: Task, which: int, left: tiles.Left, rows: _Rows, keys: tuple[int, int], table: int
) -> None:
    """gradient[key, d] += Σ left[key, query]·rows[query, d]"""
    dtype, (first, count) = task.form.dtype, keys
    size, stride = size_of(dtype), word(blocks.layout_of(task.words, which), blocks.KEY_STRIDE)
    for key in range(count + 1):
        set_word(table, key, (first + min(key, count - 1)) * stride)
    for d in range(0, rows.dim, _width(dtype)):
        result = task.starts[which] + d * size, table, min(rows.dim - d, _width(dtype)), FROM_C
        tiles.multiply(
            left, (rows.memory + d * size, padded(rows.dim) * size), result, count, dtype
        )


def backward(*settings: str | bool | None) -> Kernel:
    """A task takes every so-manyth block of queries, and has gradients of its own for the keys and
    values. It computes the weights again."""
    form = Form._make(settings)
    dtype, size = form.dtype, size_of(form.dtype)
    width, row_bytes = _width(dtype), _row_bytes(dtype)

    def kernel(args: int, arrays: int, number_of_task: int) -> None:
        task, part = blocks.open_task(form, args, arrays, number_of_task, blocks.FOR_Q)
        words, table = task.words, blocks.query_table(task)
        dim, dim_v = word(words, blocks.DIM), word(words, blocks.DIM_V)
        query_block, key_block = word(words, blocks.QUERY_BLOCK), word(words, blocks.KEY_BLOCK)
        for which, count in ((blocks.FOR_K, dim), (blocks.FOR_V, dim_v)):
            stride = word(blocks.layout_of(words, which), blocks.KEY_STRIDE)
            for key in range(word(words, blocks.KEYS)):
                clear_bytes(task.starts[which] + key * stride, count * size)
        tables = [blocks.query_table(task) for _ in range(3)]
        saved = stack_memory(3 * query_block * size)
        q_rows, grad_rows = _new_rows(task, dim), _new_rows(task, dim_v)
        q, grad, for_q = _new_panels(task, dim), _new_panels(task, dim_v), _new_panels(task, dim)
        k, v = blocks.new_keys(task, blocks.K, dim), blocks.new_keys(task, blocks.V, dim_v)
        # Both have a panel for each strip, since the keys' gradients sum over the whole block.
        panel_bytes = (key_block + 1) * row_bytes
        weights, grads = [stack_memory(query_block // width * panel_bytes) for _ in range(2)]
        key_rows, steps = even_steps(key_block + 1, row_bytes), new_table(query_block)
        left_rows, result_rows = new_table(key_block + 1), new_table(key_block + 1)
        for at in range(query_block):
            set_word(steps, at, at // width * panel_bytes + at % width * size)
        all_blocks = (word(words, blocks.ALL_QUERIES) + query_block - 1) // query_block
        for block in range(part, all_blocks, word(words, blocks.PARTS)):
            queries = blocks.query_block(task, block, tables)
            length = queries.length
            _prepare(task, queries, q_rows, grad_rows, saved, table)
            _transpose_in(q.memory, dim, q_rows.memory, q_rows.offsets, length, dtype=dtype)
            _transpose_in(
                grad.memory, dim_v, grad_rows.memory, grad_rows.offsets, length, dtype=dtype
            )
            _clear(for_q, length)
            end = blocks.end_of_keys(task, queries, length)
            for first in range(0, end, key_block):
                count = min(key_block, end - first)
                blocks.read_keys(task, k, first, count)
                blocks.read_keys(task, v, first, count)
                for start in range(0, length, width):
                    strip = _strip(task, queries, start, first, key_rows)
                    own, own_grads = [x + start // width * panel_bytes for x in (weights, grads)]
                    _score(own, k, q, strip)
                    _score(own_grads, v, grad, strip)
                    for at in range(start, start + strip.columns, LANES):
                        columns = own + (at - start) * size, own_grads + (at - start) * size
                        blocks.hide(task, queries, at, columns[0], first, strip.keys)
                        _differentiate(task, queries, at, columns, strip, saved + 3 * at * size)
                    if strip.keys < count:
                        for panel in (own, own_grads):
                            clear_bytes(
                                panel + strip.keys * row_bytes, (count - strip.keys) * row_bytes
                            )
                    if strip.keys:
                        _mix(for_q, k, own_grads, strip)
                for key in range(count + 1):
                    set_word(left_rows, key, min(key, count - 1) * row_bytes)
                for which, left, rows in (
                    (blocks.FOR_V, weights, grad_rows),
                    (blocks.FOR_K, grads, q_rows),
                ):
                    factors = left, left_rows, steps, length
                    _add_to_keys(task, which, factors, rows, (first, count), result_rows)
            blocks.fill_rows(task, blocks.FOR_Q, table, queries.first, length)
            for at in range(0, length, LANES):
                scale = number(dtype, real(words, blocks.SCALE))
                _transpose_out(for_q, at, task.starts[blocks.FOR_Q], table, scale)

    return kernel
