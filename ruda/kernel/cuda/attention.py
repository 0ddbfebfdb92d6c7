"""Attention on a GPU: the composite's own blocks, sized for cuBLAS and added up in place."""

from ...tensor import Tensor
from ...tensor.composites.attention import BLOCK, Attention, Settings
from ...tensor.shapes import Region, Shape
from .. import strides as layout
from ..graph import Graph, Node

# The scores of a block of `BLOCK` queries. With fewer it takes more queries, to be worth its
# launches. With more it takes fewer, down to what still suits tensor cores.
FEWEST_SCORES, MOST_SCORES, SMALLEST_BLOCK = 2**24, 2**30, 16


class _Attention(Attention):
    def __init__(self, graph: Graph, *inputs: Node | None, settings: Settings) -> None:
        super().__init__(
            *(None if x is None else graph.tensor(x) for x in inputs), settings=settings
        )
        self._graph, (batch, heads, _, keys) = graph, self.shape
        per_query = batch * heads * keys
        self.block_size = BLOCK * max(FEWEST_SCORES // (per_query * BLOCK), 1)
        while self.block_size * per_query > MOST_SCORES and self.block_size > SMALLEST_BLOCK:
            self.block_size //= 2
        self.q, self.k, self.v = (self.in_one_batch(x._value) for x in (self.q, self.k, self.v))

    def in_one_batch(self, x: Node) -> Tensor:
        """cuBLAS has one stride for the batch and the heads. A copy now saves one in each block."""
        fits = layout.merged(x.shape[:2], x.strides[:2]) is not None and 1 in x.strides[2:]
        return self._graph.tensor(x if fits else self._graph.contiguous(x))

    def added(self, total: Tensor | None, part: Tensor, region: Region, shape: Shape) -> Tensor:
        graph = self._graph
        if self.block_size >= self.shape[2]:
            return super().added(total, part, region, shape)
        if total is None:
            return graph.tensor(graph.assemble([part._value], [region], shape))
        return graph.tensor(graph.add_in_place(total._value, region, part._value))


def forward(graph: Graph, *inputs: Node | None, settings: Settings) -> tuple[Node, ...] | None:
    if len({x.dtype for x in inputs[:3] if x}) > 1:
        return None  # it comes again with k and v widened
    return tuple(x._value for x in _Attention(graph, *inputs, settings=settings).forward())


def backward(
    graph: Graph, grad: Node, *inputs: Node | None, settings: Settings, for_mask: bool
) -> tuple[Node, ...]:
    saved = [graph.tensor(x) for x in inputs[:3] if x is not None]
    attention = _Attention(graph, *inputs[3:], settings=settings)
    grads = attention.backward(attention.in_one_batch(grad), *saved, for_mask=for_mask)
    return tuple(x._value for x in grads)
