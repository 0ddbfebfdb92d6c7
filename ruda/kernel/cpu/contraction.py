"""Plans a `contract`: which axes are rows, columns and depth, and how it is cut into tasks."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...tensor import ops
from ...tensor.shapes import Shape
from .. import strides as layout
from ..graph import Graph, Node
from .machine import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    DEPTH,
    PACKED_ROWS,
    TILE_ROWS,
    packed_tile,
    tile_columns,
)
from .program import Native, import_kernel, num_threads

SHARED_WORK = 2**19  # multiply-adds below which a second thread costs more than it saves
DEPTH_TASKS = 16  # a small result of a long sum is cut into about this many partial sums
SLACK = 0.05  # of a task's time, by which the last thread tends to finish late


def lower(graph: Graph, inputs: Sequence[Node], labels: tuple[str, str, str], shape: Shape) -> Node:
    (a, b, *biases), (a_labels, b_labels, out) = map(graph.stored, inputs), labels
    size = dict(zip(a_labels + b_labels, a.shape + b.shape))
    free = [
        label for label in out if size[label] > 1 and (label in a_labels) != (label in b_labels)
    ]
    if free and free[-1] in a_labels:  # vectors run along the result's last axis
        a, b, a_labels, b_labels = b, a, b_labels, a_labels

    def steps(x: Node, x_labels: str, group: Sequence[str]) -> list[int]:
        return [x.strides[x_labels.index(label)] if label in x_labels else 0 for label in group]

    def sizes(group: Sequence[str]) -> list[int]:
        return [size[label] for label in group]

    batch = [label for label in out if label in a_labels and label in b_labels]
    rows = [label for label in out if label not in b_labels]
    columns = [label for label in out if label not in a_labels]
    depth = [label for label in a_labels if label not in out]
    depth.sort(key=lambda label: -abs(a.strides[a_labels.index(label)]))
    m, n, k = (math.prod(sizes(group)) for group in (rows, columns, depth))

    is_adjacent = layout.merged(sizes(columns), steps(b, b_labels, columns)) == 1
    is_transposed = not is_adjacent and layout.merged(sizes(depth), steps(b, b_labels, depth)) == 1
    if not is_adjacent and not is_transposed:
        b = graph.copy(b, [b_labels.index(label) for label in batch + depth + columns])
    order = [out.index(label) for label in sorted(out, key=lambda label: label in columns)]
    result = Node("call", shape, a.dtype, layout.dense(shape, order), ops.CONTRACT)
    bias = graph.repeated(biases[0], shape) if biases else None
    if bias and (
        any(steps(bias, out, rows)) or layout.merged(sizes(columns), steps(bias, out, columns)) != 1
    ):
        plain = lower(graph, inputs[:2], labels, shape)
        return graph.map(ops.ADD, [plain, bias], shape, plain.dtype)

    unit, batches = a.dtype.itemsize, math.prod(sizes(batch))

    def axes(x: Node, x_labels: str, group: Sequence[str]) -> list[int]:
        return _axes_words(sizes(group), [step * unit for step in steps(x, x_labels, group)])

    width, a_rows = tile_columns(unit), axes(a, a_labels, rows)
    _, run, row_stride, *_ = a_rows
    tiles_are_adjacent = row_stride == unit and (run == m or run % TILE_ROWS == 0)
    packs_a = m > 1 and tiles_are_adjacent and n >= 4 * width and k > DEPTH // 2
    m_block, n_block, k_block = _blocks(batches, m, n, k, width, packs_a)
    # For each axis, from the innermost of the tasks: its length, a block's, and how many blocks.
    cuts = [(x, block, -(-x // block)) for x, block in ((n, n_block), (m, m_block), (k, k_block))]
    tasks, partials = batches * math.prod(count for _, _, count in cuts), -(-k // k_block)
    operands = [(result, out), (a, a_labels), (b, b_labels), (bias or a, out if bias else "")]
    tile, row = np.divmod(np.arange(PACKED_ROWS * packs_a), TILE_ROWS)
    tables = [
        *(axes(x, x_labels, batch) for x, x_labels in operands),
        a_rows,
        axes(result, out, rows),
        axes(a, a_labels, depth),
        axes(b, b_labels, columns if is_transposed else depth),
        (tile * packed_tile() + row) * unit,
        np.arange(DEPTH * packs_a) * TILE_ROWS * unit,
    ]
    options = [bias is not None, packs_a, is_transposed, _even(k_block, DEPTH, 16)]
    options += [result.size * unit, *itertools.chain(*cuts)]
    places = itertools.accumulate((len(table) * 8 for table in tables[:-1]), initial=32 * 8)
    words = np.concatenate([[*options, *places], *tables])
    source = import_kernel("contraction", f"contraction({a.dtype.name!r})")
    result.inputs = (a, b, bias or a)
    result.attrs = {"native": Native(source, words, tasks, batches * m * n * k > SHARED_WORK)}
    graph.add(result)
    if partials == 1:
        return result
    strides = result.strides
    result.shape, result.strides = (partials, *shape), (result.size, *strides)
    total = graph.reduce(ops.SUM, result, (0,))
    return graph.view(total, shape, total.strides[1:])


def _axes_words(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """A group of axes as `native.offsets` reads it, with neighbours merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(sizes), reversed(strides)):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size > 1:
            axes.append((size, stride))
    axes += [(1, 0)] * (2 - len(axes))
    return [len(axes), *itertools.chain(*axes)]


def _even(length: int, most: int, multiple: int) -> int:
    """The size of equal blocks of at most about `most`, rounded up to a `multiple`."""
    return -(-length // (-(-length // most) * multiple)) * multiple


def _blocks(batches: int, m: int, n: int, k: int, width: int, packs_a: bool) -> Shape:
    """How many rows, columns and steps of the depth a task takes."""
    # Cutting the depth changes the order of sums, so that depends on the shape alone.
    parts = min(DEPTH_TASKS // (batches * -(-m // PACKED_ROWS) * -(-n // 192)), k // (2 * DEPTH))
    k_block = _even(k, -(-k // parts), 16) if parts > 2 else k
    others = batches * -(-k // k_block)
    threads = num_threads() if batches * m * n * k > SHARED_WORK else 1

    def time(blocks: tuple[int, int]) -> float:
        """Each task packs its part of B, and maybe of A. Spare tasks even out a slow thread."""
        tasks = others * -(-m // blocks[0]) * -(-n // blocks[1])
        each = (blocks[0] + 8) * (blocks[1] + (8 if packs_a else 2))
        return (-(-tasks // threads) + SLACK * (threads > 1)) * each

    def choices(length: int, most: int, multiple: int) -> list[int]:
        fewest = -(-length // most)
        counts = range(fewest, fewest + 4 * threads)
        return sorted({_even(length, -(-length // count), multiple) for count in counts})

    heights = choices(m, PACKED_ROWS if packs_a else BLOCK_ROWS, TILE_ROWS)
    m_block, n_block = min(itertools.product(heights, choices(n, BLOCK_COLUMNS, width)), key=time)
    return m_block, n_block, min(k_block, k)
