"""Sorting, and the top k by selection. Both take every dtype, and never make the host wait."""

import math

from ...tensor import ops
from ...tensor.composites.reductions import TOP_PLACES
from ...tensor.dtypes import INT64
from .. import strides as layout
from ..graph import Graph, Node
from . import handwritten
from .launches import FULL_GPU

FIRST_RUN = 64  # the elements that one thread ranks in the first pass of a sort
SMALLEST_PIECE, LARGEST_PIECE = 4, 256  # in a selection, where one thread reads each


def argsort(graph: Graph, x: Node, axis: int = 0) -> Node:
    return _on_axis(graph, _sorted(graph, _rows(graph, x, axis), None, False), axis, x.shape[axis])


def top_places(graph: Graph, x: Node, k: int, axis: int, largest: bool) -> Node | None:
    """A row is dealt into pieces. Its top k lie in the k pieces with the best winners, so only the
    winners and those pieces are sorted: about √(k · length) elements each time."""
    if k == 0:
        return None
    keys, length, candidates = _rows(graph, x, axis), x.shape[axis], None
    size = min(math.isqrt(length // k), LARGEST_PIECE)
    if (length > FIRST_RUN or x.size > FULL_GPU // 2) and size >= SMALLEST_PIECE:
        pieces, lead = -(-length // size), keys.shape[:-1]
        shape, words = (*lead, pieces), (length, largest, pieces)
        winners = handwritten.launch(
            graph, TOP_PLACES, handwritten.BEST, shape, INT64, keys, *words
        )
        best = graph.tensor(_sorted(graph, keys, winners, largest))[..., :k, None] % pieces
        members = best + graph.apply(ops.ARANGE, size=size) * pieces
        candidates = members.flatten(-2)._value
    return _on_axis(graph, _sorted(graph, keys, candidates, largest), axis, k)


def _rows(graph: Graph, x: Node, axis: int) -> Node:
    rows: Node = graph.tensor(x).moveaxis(axis, -1)._value
    return graph.contiguous(rows)


def _on_axis(graph: Graph, rows: Node, axis: int, count: int) -> Node:
    """The first `count` of each row, with the rows along `axis`."""
    first = graph.view(rows, (*rows.shape[:-1], count), layout.dense(rows.shape))
    result: Node = graph.tensor(first).moveaxis(-1, axis)._value
    return result


def _sorted(graph: Graph, keys: Node, places: Node | None, descending: bool) -> Node:
    """A merge sort of some `places` in each row of `keys`, or of all."""
    shape, run, ways = (places or keys).shape, 1, FIRST_RUN
    while True:
        words = (keys.shape[-1], descending, places or 0, shape[-1], run, ways)
        places = handwritten.launch(
            graph, ops.ARGSORT, handwritten.MERGE, shape, INT64, keys, *words
        )
        run, ways = run * ways, 4
        if run >= shape[-1]:
            return places
