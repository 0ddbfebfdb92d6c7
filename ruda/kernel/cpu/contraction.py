"""Plans a `contract`: its kernel, which axes are rows, columns and depth, and its tasks."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...tensor import ops
from ...tensor.composites.convolution import NARROW
from ...tensor.functions import zero_padded
from ...tensor.shapes import Shape
from ...tensor.sizes import for_any_size
from .. import strides as layout
from ..graph import Graph, Node
from .machine import (
    ACROSS,
    ALONG,
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    DEPTH,
    FEW_ROWS,
    GATHERED,
    IN_PLACE,
    TILE_ROWS,
    tile_columns,
)
from .program import Native, import_kernel, num_threads

SHARED_WORK = 2**19  # multiply-adds below which a second thread costs more than it saves
READING = 8  # multiply-adds that take as long as reading one element from memory
DEPTH_TASKS = 16  # a small result of a long sum is cut into about this many partial sums
SLACK = 0.05  # of a task's time, by which the last thread tends to finish late
CACHED_BYTES = 2**17  # of B, that are likely to be in a core's own cache


class _Operand(NamedTuple):
    node: Node
    labels: str

    def strides(self, group: Sequence[str]) -> list[int]:
        own = dict(zip(self.labels, self.node.strides))
        return [own.get(label, 0) for label in group]

    def in_order(self, graph: Graph, outermost_first: Sequence[str]) -> "_Operand":
        order = [self.labels.index(label) for label in outermost_first if label in self.labels]
        return _Operand(graph.copy(self.node, order), self.labels)


class _Product:
    """The roles of a contraction's axes. Vectors run along the columns."""

    def __init__(self, a: _Operand, b: _Operand, out: str) -> None:
        self.size = size = dict(zip(a.labels + b.labels, a.node.shape + b.node.shape))
        free = [x for x in out if size[x] > 1 and (x in a.labels) != (x in b.labels)]
        self.a, self.b = (b, a) if free and free[-1] in a.labels else (a, b)
        self.batch = [label for label in out if label in a.labels and label in b.labels]
        self.rows = [label for label in out if label not in self.b.labels]
        self.columns = [label for label in out if label not in self.a.labels]
        self.depth = [label for label in a.labels if label not in out]
        self.is_lanewise = self._choose_lanes(a, b, out)
        self.sort_depth(self.a)

    def _choose_lanes(self, a: _Operand, b: _Operand, out: str) -> bool:
        """Whether a batch axis takes the place of the columns, which then go to the batch."""
        lanes = [x for x in self.batch if self.size[x] > 1 and a.strides(x) == [1]]
        own = [label for label in out if label not in a.labels]
        if not lanes or self.count(own) > min(NARROW, self.size[lanes[0]] // 2):
            return False
        self.a, self.b, self.columns = a, b, lanes[:1]
        self.batch = [label for label in self.batch if label != lanes[0]] + own
        self.rows = [label for label in out if label not in b.labels]
        return True

    def sort_depth(self, x: _Operand) -> None:
        self.depth.sort(key=lambda label: -abs(x.strides(label)[0]))

    def sizes(self, group: Sequence[str]) -> list[int]:
        return [self.size[label] for label in group]

    def count(self, group: Sequence[str]) -> int:
        return math.prod(self.sizes(group))

    def is_adjacent(self, x: _Operand, group: Sequence[str]) -> bool:
        return layout.merged(self.sizes(group), x.strides(group)) == 1

    def in_panels(self, graph: Graph, b: Node) -> Node:
        """B packed whole, as [panels, depth, columns], for a loop that uses it again and again."""
        order = [self.b.labels.index(label) for label in self.depth + self.columns]
        k, n = self.count(self.depth), self.count(self.columns)
        width = tile_columns(b.dtype.itemsize)
        matrix = graph.tensor(b).transpose(order)._reshape((k, n))
        panels = zero_padded(matrix, ((0, 0), (0, -n % width)))._reshape((k, -(-n // width), width))
        return graph.contiguous(panels.swapaxes(0, 1)._value)

    def axes(self, x: _Operand, group: Sequence[str]) -> list[int]:
        unit = x.node.dtype.itemsize
        return axes_words(self.sizes(group), [stride * unit for stride in x.strides(group)])


def lower(graph: Graph, inputs: Sequence[Node], labels: tuple[str, str, str], shape: Shape) -> Node:
    (a, b, *biases), out = map(graph.stored, inputs), labels[2]
    product = _Product(_Operand(a, labels[0]), _Operand(b, labels[1]), out)
    order = [out.index(label) for label in sorted(out, key=lambda x: x in product.columns)]
    result = _Operand(Node("call", shape, a.dtype, layout.dense(shape, order), ops.CONTRACT), out)
    bias = _Operand(graph.repeated(biases[0], shape), out) if biases else None
    if bias and (any(bias.strides(product.rows)) or not product.is_adjacent(bias, product.columns)):
        plain = lower(graph, inputs[:2], labels, shape)
        return graph.map(ops.ADD, [plain, bias.node], shape, plain.dtype)
    node = result.node
    partials = _launch(graph, product, result, bias)
    if partials is None:
        return node
    node.shape, node.strides = (partials, *shape), (node.size, *node.strides)
    total = graph.reduce(ops.SUM, node, (0,))
    return graph.view(total, shape, total.strides[1:])


def _launch(graph: Graph, product: _Product, c: _Operand, bias: _Operand | None) -> int | None:
    """Add the call that fills `c`. If it cuts the depth, return the number of partial results."""
    dtype, groups = c.node.dtype, (product.batch, product.rows, product.columns, product.depth)
    batches, m, n, k = map(product.count, groups)
    panels = None
    if m > 3 and not product.batch and not product.is_lanewise:
        panels = graph.hoisted(product.b.node, product.in_panels)
    b_layout, packs_a = IN_PLACE if panels else _b_layout(graph, product, m), False
    a, b, work = product.a, product.b, batches * n * k * max(m, READING)
    b_depth, b_columns = product.axes(b, product.depth), product.axes(b, product.columns)
    if panels:
        strides = [stride * dtype.itemsize for stride in panels.strides]
        b, b_depth = _Operand(panels, ""), axes_words([k], strides[1:2])
        b_columns = axes_words(panels.shape[::2], strides[::2])
    is_dot = b_layout == ACROSS and product.is_adjacent(a, product.depth)
    if product.is_lanewise:
        kernel, steps, blocks = f"lanewise({dtype.name!r})", 64, _lanewise_blocks(batches, m, n, k)
    elif m <= FEW_ROWS and (b_layout == ALONG or is_dot):
        height = 1 if m == 1 else 2 if m == 2 else 4
        kernel = f"few_rows_{'across' if is_dot else 'along'}({dtype.name!r}, {height})"
        steps, blocks = DEPTH, _few_rows_blocks(batches, m, n, k, is_dot)
    else:
        kernel, packs_a = f"tiled({dtype.name!r})", _packs_a(product, m, n, k)
        blocks = _blocks(batches, m, n, k, dtype.itemsize, packs_a, num_threads())
        if panels and m >= 6 * num_threads():  # a loop's rows then stay with their cores
            multiple = TILE_ROWS if packs_a else 1  # a packed tile must not span two runs of rows
            m_block = _even(m, min(-(-m // num_threads()), BLOCK_ROWS // 2), multiple)
            blocks = m_block, _even(n, BLOCK_COLUMNS, tile_columns(dtype.itemsize)), blocks[2]
        steps = _even(blocks[2], DEPTH, 16)
    # For each axis, from the innermost of the tasks: its length, a block's, and how many blocks.
    spans = (n, blocks[1]), (m, blocks[0]), (k, blocks[2])
    cuts = [(length, block, -(-length // block)) for length, block in spans]
    tables = [
        *(product.axes(x, product.batch) for x in (c, a, b, bias or _Operand(a.node, ""))),
        *(product.axes(x, product.rows) for x in (a, c)),
        *(product.axes(a, product.depth), b_depth, b_columns),
    ]
    fetches_b = b_layout in (ALONG, ACROSS) and n * k * dtype.itemsize > CACHED_BYTES
    words = [bias is not None, packs_a, b_layout, fetches_b, steps, c.node.size * dtype.itemsize]
    words += itertools.chain(*cuts)
    words += itertools.accumulate((len(table) * 8 for table in tables[:-1]), initial=32 * 8)
    words += itertools.chain(*tables)
    tasks = batches * math.prod(count for _, _, count in cuts)
    native = Native(import_kernel("contraction", kernel), words, tasks, worth_sharing(work))
    c.node.inputs, c.node.attrs = (a.node, b.node, (bias or a).node), {"native": native}
    graph.add(c.node)
    return cuts[2][2] if cuts[2][2] > 1 else None


def worth_sharing(work: int) -> int:
    """Not 0 if the work is worth a second thread. A comparison would split a template in two."""
    return (work - 1) // SHARED_WORK


def _b_layout(graph: Graph, product: _Product, m: int) -> int:
    """How the kernel is to read B. This may reorder the depth, or replace B by a copy."""
    if product.is_adjacent(product.b, product.columns):
        return ALONG
    if not product.is_lanewise:
        if product.is_adjacent(product.b, product.depth):
            return ACROSS
        if m <= 2 * BLOCK_ROWS:  # B is read once or twice, which is no more than a copy reads it
            product.sort_depth(product.b)
            return ACROSS if product.is_adjacent(product.b, product.depth) else GATHERED
    product.b = product.b.in_order(graph, product.batch + product.depth + product.columns)
    return ALONG


def _packs_a(product: _Product, m: int, n: int, k: int) -> bool:
    unit = product.a.node.dtype.itemsize
    _, run, stride, *_ = product.axes(product.a, product.rows)
    tiles_are_adjacent = stride == unit and (run == m or run % TILE_ROWS == 0)
    return tiles_are_adjacent and n * unit >= 256 and k > DEPTH // 2


def axes_words(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    """A group of axes as `native.offsets` reads it, with neighbours merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(sizes), reversed(strides)):
        if size == 1:
            continue
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, stride))
    axes += [(1, 0)] * (2 - len(axes))
    return [len(axes), *itertools.chain(*axes)]


# How many rows, columns and steps of the depth a task takes. Cutting the depth changes the order
# of sums, so that depends on the shape alone.


@for_any_size
def _even(length: int, most: int, multiple: int) -> int:
    """The size of equal blocks of at most about `most`, rounded up to a `multiple`."""
    return -(-length // (-(-length // most) * multiple)) * multiple


def _depth_block(k: int, other_tasks: int, least: int) -> int:
    parts = min(DEPTH_TASKS // other_tasks, k // least)
    return _even(k, -(-k // parts), 16) if parts > 2 else k


@for_any_size
def _lanewise_blocks(batches: int, m: int, n: int, k: int) -> Shape:
    m_block, n_block = _even(m, BLOCK_ROWS, 3), _even(n, BLOCK_COLUMNS // 4, 32)
    others = batches * -(-m // m_block) * -(-n // n_block)
    return m_block, n_block, _depth_block(k, others, DEPTH)


@for_any_size
def _few_rows_blocks(batches: int, m: int, n: int, k: int, is_dot: bool) -> Shape:
    """Tasks take long runs of B, since memory is fastest when it is read in order."""
    if is_dot:
        n_block = _even(n, min(max(2**16 // k, 16), 2 * BLOCK_COLUMNS), 16)
        return m, n_block, _depth_block(k, batches * -(-n // n_block), 2**14)
    n_block = _even(n, 2 * BLOCK_COLUMNS, 16)
    return m, n_block, _depth_block(k, 2 * batches * -(-n // n_block), max(2**15 // n_block, 32))


@for_any_size
@functools.lru_cache(maxsize=4096)
def _blocks(batches: int, m: int, n: int, k: int, unit: int, packs_a: bool, threads: int) -> Shape:
    k_block = _depth_block(k, batches * -(-m // 144) * -(-n // 192), 2 * DEPTH)
    others = batches * -(-k // k_block)
    threads = threads if batches * m * n * k > SHARED_WORK else 1

    def time(blocks: tuple[int, int]) -> float:
        """Each task packs its part of B, and maybe of A. Spare tasks even out a slow thread."""
        tasks = others * -(-m // blocks[0]) * -(-n // blocks[1])
        each = (blocks[0] + 8) * (blocks[1] + (8 if packs_a else 2))
        return (-(-tasks // threads) + SLACK * (threads > 1)) * each

    def choices(length: int, most: int, multiple: int) -> list[int]:
        fewest = -(-length // most)
        counts = range(fewest, fewest + 4 * threads)
        return sorted({_even(length, -(-length // count), multiple) for count in counts})

    heights = choices(m, BLOCK_ROWS * 4 // unit, TILE_ROWS)
    blocks = itertools.product(heights, choices(n, BLOCK_COLUMNS, tile_columns(unit)))
    return *min(blocks, key=time), k_block
