"""Plans the two passes of CTC: one task for each sequence, with room for its states."""

from ...tensor.composites.ctc import CTC_OCCUPANCY, CTC_PATHS
from ...tensor.dtypes import FLOAT64
from ...tensor.functions import zero_padded
from .. import strides as layout
from ..graph import Graph, Node
from .contraction import worth_sharing
from .program import Native, import_kernel

_MARGIN = 16  # elements after a row, so that the widest vector can start at its last
_WORK = 256  # of one position in one frame, counted in a product's multiply-adds


def paths(graph: Graph, log_probs: Node, labels: Node, *lengths: Node) -> tuple[Node, ...]:
    log_probs, (batch, width), dtype = graph.stored(log_probs), labels.shape, log_probs.dtype
    time, strides = log_probs.shape[1], [stride * dtype.itemsize for stride in log_probs.strides]
    inputs = [log_probs, _with_margins(graph, labels), *map(graph.contiguous, lengths)]
    attrs = {"native": _launch(f"paths({dtype.name!r})", time, labels, *strides)}
    totals = graph.call(CTC_PATHS, inputs, attrs, (batch,), dtype)
    shares = [graph.add_result(totals, (batch, time + 1, width), dtype) for _ in range(2)]
    graph.add_result(totals, (batch, 2, _room(labels)), FLOAT64)
    return totals, *shares


def occupancy(
    graph: Graph,
    scale: Node,
    into_blanks: Node,
    into_labels: Node,
    labels: Node,
    *lengths: Node,
    classes: int,
) -> Node | None:
    batch, time, dtype = labels.shape[0], into_blanks.shape[1] - 1, scale.dtype
    if time == 0:
        return None
    inputs = [scale, into_blanks, into_labels, _with_margins(graph, labels), *lengths]
    attrs = {"native": _launch(f"occupancy({dtype.name!r})", time, labels, batch, classes)}
    shape = (batch, time, classes)
    chances = graph.call(CTC_OCCUPANCY, [*map(graph.contiguous, inputs)], attrs, shape, dtype)
    chances.strides = layout.dense(shape, (1, 0, 2))
    graph.add_result(chances, (batch, 2, _room(labels)), dtype)
    return chances


def _room(labels: Node) -> int:
    return 1 + labels.shape[1] + _MARGIN


def _with_margins(graph: Graph, labels: Node) -> Node:
    return graph.contiguous(zero_padded(graph.tensor(labels), [(0, 0), (1, _MARGIN)])._value)


def _launch(kernel: str, time: int, labels: Node, *more: int) -> Native:
    (batch, width), room = labels.shape, _room(labels)
    is_shared = worth_sharing(batch * time * room * _WORK)
    return Native(import_kernel("ctc", kernel), [time, width, room, *more], batch, is_shared)
