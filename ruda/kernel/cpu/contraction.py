"""Plans a `contract`: which axes are rows, columns and depth, and how it is cut into tasks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...tensor import ops
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from .. import strides as layout
from ..graph import Graph, Node
from .machine import DEPTH, PACKED_ROWS, TILE_ROWS, packed_tile, tile_columns
from .program import Native, import_kernel, num_threads

SHARED_WORK = 2**19  # multiply-adds below which a second thread costs more than it saves
DEPTH_TASKS = 16  # a small result of a long sum is cut into about this many partial sums
SLACK = 0.05  # of a task's time, by which the last thread tends to finish late
BLOCK_COLUMNS = 512
BLOCK_ROWS = 44 * TILE_ROWS  # rows of A that stay in the second-level cache beside a panel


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

    def offsets(x: Node, x_labels: str, group: Sequence[str], extra: int = 0) -> Array:
        """Byte offsets. `extra` repeats of the last let a tile overhang without a mask."""
        table = np.zeros(1, np.int64)
        for length, step in zip(sizes(group), steps(x, x_labels, group)):
            table = np.add.outer(table, np.arange(length) * step * x.dtype.itemsize).ravel()
        return np.concatenate([table, table[-1:].repeat(extra)])

    unit, batches = a.dtype.itemsize, math.prod(sizes(batch))
    width, a_rows = tile_columns(unit), offsets(a, a_labels, rows, TILE_ROWS)
    tiles_are_adjacent = ((np.diff(a_rows[:m]) == unit) | (np.arange(1, m) % TILE_ROWS == 0)).all()
    packs_a = m > 1 and tiles_are_adjacent and n >= 4 * width and k > DEPTH // 2
    m_cuts, n_cuts, k_cuts = _cuts(batches, m, n, k, width, packs_a)
    operands = [(result, out), (a, a_labels), (b, b_labels), (bias or a, out if bias else "")]
    starts = np.stack([offsets(x, x_labels, batch) for x, x_labels in operands], axis=1)
    blocks = np.array([(*ms, *ns, *ks) for ks in k_cuts for ms in m_cuts for ns in n_cuts])
    jobs = np.hstack([starts.repeat(len(blocks), axis=0), np.tile(blocks, (batches, 1))])
    # Each cut of the depth has a partial result of its own.
    jobs[:, 0] += jobs[:, 8] // k_cuts[0][1] * result.size * a.dtype.itemsize
    tile, row = np.divmod(np.arange(PACKED_ROWS * packs_a), TILE_ROWS)
    tables = [
        jobs.ravel(),
        a_rows,
        offsets(a, a_labels, depth),
        offsets(result, out, rows, TILE_ROWS),
        offsets(b, b_labels, depth),
        offsets(b, b_labels, columns, width),
        (tile * packed_tile() + row) * unit,
        np.arange(DEPTH * packs_a) * TILE_ROWS * unit,
    ]
    options = [bias is not None, packs_a, is_transposed, _even(k_cuts[0][1], DEPTH, 16)]
    places = itertools.accumulate((len(table) * 8 for table in tables[:-1]), initial=20 * 8)
    words = np.concatenate([[*options, *places], *tables])
    source = import_kernel("contraction", f"contraction({a.dtype.name!r})")
    result.inputs = (a, b, bias or a)
    result.attrs = {"native": Native(source, words, len(jobs), batches * m * n * k > SHARED_WORK)}
    graph.add(result)
    if len(k_cuts) == 1:
        return result
    strides = result.strides
    result.shape, result.strides = (len(k_cuts), *shape), (result.size, *strides)
    total = graph.reduce(ops.SUM, result, (0,))
    return graph.view(total, shape, total.strides[1:])


def _even(length: int, most: int, multiple: int) -> int:
    """The size of equal blocks of at most about `most`, rounded up to a `multiple`."""
    return -(-length // (-(-length // most) * multiple)) * multiple


def _cuts(batches: int, m: int, n: int, k: int, width: int, packs_a: bool) -> list[list[Any]]:
    """The (start, end) blocks of the rows, the columns and the depth."""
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
    return [
        [(start, min(start + block, length)) for start in range(0, length, block)]
        for length, block in ((m, m_block), (n, n_block), (k, k_block))
    ]
