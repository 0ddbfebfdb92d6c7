"""Plans attention and its gradient: the blocks, the tasks and the layout of each operand."""

import itertools
from collections.abc import Sequence

from ...tensor import Op, dtypes, ops
from ...tensor.composites.attention import ATTENTION, ATTENTION_BACKWARD, Settings, is_padding
from ...tensor.dtypes import BOOL, FLOAT32, FLOAT64
from ...tensor.shapes import Shape
from ...tensor.sizes import for_any_size
from .. import strides as layout
from ..graph import Graph, Node
from ..writer import constant_words
from .contraction import worth_sharing
from .machine import tile_columns
from .program import Native, import_kernel

LARGEST_HEAD = 2048  # bytes. A task keeps several blocks of rows on its stack
FEW_QUERIES = 4  # that share their keys. So few would leave most of a vector of queries idle
BACKWARD_TASKS = 8  # fewer heads than this are split, at the cost of more gradients to add up
_BY_POSITION = (0, 2, 1, 3)  # the order in memory in which a projection takes and gives heads


def forward(graph: Graph, *inputs: Node | None, settings: Settings) -> tuple[Node, ...] | None:
    q, k, v, mask, *scalars = inputs
    assert q is not None and k is not None and v is not None
    q = graph.tensor(q).astype(dtypes.working(q.dtype))._value  # the kernel widens k and v itself
    if not _fits(q, k, v, mask):
        return None
    shape, (q, k, v) = (*q.shape[:3], v.shape[3]), (_by_rows(graph, x) for x in (q, k, v))
    call = _Call(graph, ATTENTION, shape, [q, k, v, mask, *scalars], settings)
    saved = [graph.add_result(call.node, (*shape[:3], 1), q.dtype) for _ in range(2)]
    module = "few_queries" if _has_few_queries(q, k) and not settings.p else "attention"
    call.launch((module, "forward"), [None] * 4, [call.node, *saved], call.blocks)
    y = call.node if k.dtype == q.dtype else graph.map(ops.CAST, [call.node], shape, k.dtype)
    return y, *saved


def backward(
    graph: Graph, *inputs: Node | None, settings: Settings, for_mask: bool
) -> tuple[Node, ...] | None:
    grad, y, peak, share, q, k, v, mask, *scalars = inputs
    assert grad and y and peak and share and q and k and v
    if for_mask or not _fits(q, k, v, mask) or _has_few_queries(q, k):
        return None
    grad, y, q, k, v = (_by_rows(graph, x) for x in (grad, y, q, k, v))
    given = [grad, y, graph.contiguous(peak), graph.contiguous(share)]
    call = _Call(graph, ATTENTION_BACKWARD, q.shape, [q, k, v, mask, *scalars], settings, given)
    planes = k.shape[0] * k.shape[1]
    parts = _parts(planes, call.blocks)
    partials, totals = [], []
    for x in (k, v):
        batch, heads, keys, dim = x.shape
        all_parts = graph.add_result(call.node, (parts, batch, keys, heads, dim), x.dtype)
        partials.append(graph.view(all_parts, x.shape, layout.dense(x.shape, _BY_POSITION)))
        total = graph.reduce(ops.SUM, all_parts, (0,))
        totals.append(graph.view(total, x.shape, [total.strides[1 + at] for at in _BY_POSITION]))
    call.launch(("attention", "backward"), [call.node, *partials, grad], given[1:], parts)
    return call.node, *totals


@for_any_size
def _parts(planes: int, blocks: int) -> int:
    return min(-(-BACKWARD_TASKS // planes), max(blocks // 2, 1))


def _fits(q: Node, k: Node, v: Node, mask: Node | None) -> bool:
    is_narrow = q.dtype == FLOAT32 and dtypes.is_half(k.dtype)
    return (
        q.dtype in (FLOAT32, FLOAT64)
        and k.dtype == v.dtype
        and (k.dtype == q.dtype or is_narrow)
        and (mask is None or mask.dtype in (BOOL, q.dtype))
        and max(q.shape[3], v.shape[3]) * q.dtype.itemsize <= LARGEST_HEAD
    )


def _has_few_queries(q: Node, k: Node) -> bool:
    return q.shape[1] // k.shape[1] * q.shape[2] <= FEW_QUERIES


def _by_rows(graph: Graph, x: Node) -> Node:
    return graph.stored(x) if x.shape[3] == 1 or x.strides[3] == 1 else graph.copy(x)


class _Call:
    """`inputs` are q, k, v, the mask, the length and the two words of the dropout's key."""

    def __init__(
        self,
        graph: Graph,
        op: Op,
        shape: Shape,
        inputs: Sequence[Node | None],
        settings: Settings,
        before: Sequence[Node] = (),
    ) -> None:
        self.inputs, self.settings = [x and graph.stored(x) for x in inputs], settings
        q, k, v, *_ = self.inputs
        assert q is not None and k is not None and v is not None
        self.q, self.k, self.v, self.group = q, k, v, q.shape[1] // k.shape[1]
        operands = [x or q for x in self.inputs]  # one that is missing keeps its place, unread
        self.node = graph.call(op, [*before, *operands], {}, shape, q.dtype)
        self.node.strides = layout.dense(shape, _BY_POSITION)
        width = tile_columns(q.dtype.itemsize)
        row_bytes = max(q.shape[3], v.shape[3]) * q.dtype.itemsize
        # Blocks are as large as the first-level cache allows.
        self.query_block = max(min(2**14 // row_bytes, 128) // width, 1) * width
        self.key_block = 96 if row_bytes <= 512 else 24
        self.blocks = -(-q.shape[2] * self.group // self.query_block)

    def launch(
        self,
        kernel: tuple[str, str],
        gradients: Sequence[Node | None],
        results: Sequence[Node],
        parts: int,
    ) -> None:
        """`kernel` is a module and a name. The words are in the order of `attention_blocks`."""
        (scale, causal, p), (mask, length, key, _) = self.settings, self.inputs[3:]
        (batch, heads, queries, dim), (_, shared, keys, dim_v) = self.q.shape, self.v.shape
        unit = self.q.dtype.itemsize
        words = [shared, queries, queries * self.group, keys, dim, dim_v, self.query_block]
        words += [self.key_block, parts, self.k.size * unit, self.v.size * unit, causal]
        words += [length is not None, mask is not None and is_padding(mask.shape, self.group)]
        words += constant_words([float(scale), float(p), 1 / (1 - p) if p < 1 else 0.0])
        by_query, by_key = self._by_query, self._by_key
        layouts = [by_query(_bytes(gradients[0])), *(by_key(_bytes(x)) for x in gradients[1:3])]
        layouts += [by_query(_bytes(x)) for x in (gradients[3], *results, self.q)]
        layouts += [by_key(_bytes(self.k)), by_key(_bytes(self.v)), by_query(_bytes(mask))]
        layouts += [by_key(_bytes(None))] * 3
        layouts += [by_query(layout.dense((batch, heads, queries, keys))), by_query((0, 0, 1, 0))]
        form = self.q.dtype.name, self.k.dtype.name, mask and mask.dtype.name, key is not None
        work = batch * heads * (queries + 8) * keys * (dim + dim_v)
        words += itertools.chain(*layouts)
        source, tasks = import_kernel(kernel[0], f"{kernel[1]}{form}"), batch * shared * parts
        self.node.attrs["native"] = Native(source, words, tasks, worth_sharing(work))

    def _by_query(self, strides: Shape) -> list[int]:
        batch, head, query, last = strides
        return [batch, head * self.group, last, 2, self.group, head, self.q.shape[2], query]

    def _by_key(self, strides: Shape) -> list[int]:
        return [*strides[:3], 0, 0, 0, 0, 0]


def _bytes(x: Node | None) -> Shape:
    return (0, 0, 0, 0) if x is None else tuple(stride * x.dtype.itemsize for stride in x.strides)
