"""Groups element-wise ops and reductions into kernels, and drops dead work.

The graph is read backwards, and each node joins the kernel of its first consumer if it fits.
So a value is computed as late as possible, and is stored only if something else needs it too.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..tensor import ops, shapes
from ..tensor.shapes import Shape
from . import strides as layout
from .expression import ADJACENT, FIXED, STRIDED, Expression, Kernel, Operand
from .graph import Graph, Node

LARGEST_KERNEL = 192  # instructions; compile time grows faster than linearly
# Not worth computing again for every element that they are broadcast to.
_COSTLY = {ops.DIVIDE, ops.SQRT, ops.POWER, ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P}
_COSTLY |= {ops.SIN, ops.COS, ops.TANH, ops.ERF}


@dataclass
class Launch:
    """A kernel with what it runs on."""

    kernel: Kernel
    sizes: list[int]  # of the loop axes
    operands: list[Node]
    strides: list[list[int]]  # for each operand and loop axis
    constants: list[float]
    last_run: int = 0  # with a ragged axis: the size of the first reduced axis in the last run


@dataclass(eq=False)
class _Group:
    position: tuple[int, int]  # the steps run in this order
    shape: Shape
    axes: Shape | None
    members: list[Node]  # the last one first
    stored: set[Node] = field(default_factory=set)

    def try_add(self, node: Node, is_stored: bool) -> bool:
        root = self.members[0]
        in_runs = root.kind == "reduce" and root.reduces is None
        if len(self.members) >= LARGEST_KERNEL or node.owner is not None:
            return False
        if node.reduces and node.reduces[0] == self.shape:
            fits = not in_runs and self.axes in (None, node.reduces[1])
            self.axes = node.reduces[1] if fits else self.axes
        elif node.kind == "reduce":
            fits = False
        else:
            per_row = self.axes is not None and shapes.reduced(self.shape, self.axes)
            repeats = not is_stored and (node.op not in _COSTLY or node.size == 1)
            fits = node.shape in (self.shape, per_row) or repeats
        if fits:
            self.members.append(node)
            self.stored.update([node] * is_stored)
        return fits


_Uses = set[tuple[_Group, bool]]
_POSITION = operator.attrgetter("position")


def fuse(graph: Graph, outputs: Sequence[Node]) -> list[Launch | Node]:
    """The kernels and calls that compute `outputs`, in order."""
    end = _Group((len(graph.nodes), 0), (), None, [])
    # For each node, the steps that use it, and whether they use it other than through memory.
    uses: dict[Node, _Uses] = defaultdict(set)
    for output in outputs:
        uses[output].add((end, False))
    groups: list[_Group] = []
    for position, node in reversed(list(enumerate(graph.nodes))):
        users = uses.pop(node, None)
        if not users:
            continue
        if node.kind == "view":
            onward = {(group, False) for group, _ in users}
        elif node.kind in ("map", "reduce", "call"):
            first = min((group for group, _ in users), key=_POSITION)
            joins = node.kind != "call" and (first, False) not in users
            if _is_repeated(node, users):
                homes = [group for group, _ in users if group.try_add(node, is_stored=False)]
                if len(homes) < len(users):
                    homes.append(_new_group(groups, node, (position, 0)))
            elif joins and first.try_add(node, is_stored=len(users) > 1):
                homes = [first]
            else:
                homes = [
                    _sibling(node, uses, first)
                    or _new_group(groups, node, _start(node, position, first))
                ]
            onward = {(group, node.kind != "call") for group in homes}
        for source in node.inputs:
            uses[source] |= onward
    groups.sort(key=_POSITION)
    return [g.members[0] if g.members[0].kind == "call" else _launch(g) for g in groups]


def _new_group(groups: list[_Group], node: Node, position: tuple[int, int]) -> _Group:
    shape = node.inputs[0].shape if node.kind == "reduce" else node.shape
    shape, axes = node.reduces or (shape, None)
    groups.append(_Group(position, shape, axes, [node], {node}))
    return groups[-1]


def _start(node: Node, position: int, first_user: _Group) -> tuple[int, int]:
    """A later stage of a reduction waits for its user, so that the first may join a sibling."""
    if node.kind == "reduce" and node.inputs[0].attrs.get("is_streamed"):
        return first_user.position[0], position - first_user.position[0]
    return position, 0


def _is_repeated(node: Node, users: _Uses) -> bool:
    """Whether several kernels had better each compute it than load it. So it is with x - mean."""
    if node.op is not ops.SUBTRACT or node.kind != "map" or node.owner or len(users) < 2:
        return False
    x, shift = node.inputs
    is_stored = x.kind in ("input", "call", "view") and shift.size < node.size
    return is_stored and all(is_fused for _, is_fused in users)


def _sibling(node: Node, uses: dict[Node, _Uses], first_user: _Group) -> _Group | None:
    """A kernel that streams over the same input for the same kind of totals. The node joins it."""
    if not node.attrs.get("is_streamed"):
        return None
    x = node.inputs[0]
    for group in sorted((group for group, is_fused in uses[x] if is_fused), key=_POSITION):
        root = group.members[0]
        if root.attrs.get("is_streamed") and group.position < first_user.position:
            forms = [(y.shape, y.strides, y.inputs[0].shape) for y in (root, node)]
            if forms[0] == forms[1] and len(group.members) < LARGEST_KERNEL:
                group.members.append(node)
                group.stored.add(node)
                return group
    return None


def _launch(group: _Group) -> Launch:
    members = group.members[::-1]
    expression = Expression()
    for node in members:
        expression.compute(node)
    stored = [node for node in members if node in group.stored]
    stores = [
        (expression.position(x), len(expression.operands) + at) for at, x in enumerate(stored)
    ]
    nodes = expression.operands + stored
    axes = _arranged(list(_loop_axes(group, nodes)))
    sizes, reduced, columns, _ = zip(*axes)
    strides = [list(row) for row in zip(*columns)]
    operands = []
    for node, row in zip(nodes, strides):
        moves = [STRIDED if stride else FIXED for stride in row]
        moves[-1] = ADJACENT if row[-1] == 1 else moves[-1]
        operands.append(Operand(node.dtype.name, tuple(moves), node.base.kind == "index"))
    is_streamed = bool(members[-1].attrs.get("is_streamed"))
    kernel = Kernel(
        tuple(expression.instructions), tuple(operands), tuple(stores), reduced, is_streamed
    )
    launch = Launch(kernel, list(sizes), nodes, strides, expression.constants)
    for at, axis in enumerate(axes):
        if axis.ragged is not None:
            last, length = axis.ragged
            launch.kernel = kernel._replace(ragged_axis=at)
            launch.last_run = sizes[reduced.index(True)] // length * last
    return launch


class _Axis(NamedTuple):
    size: int
    is_reduced: bool
    steps: tuple[int, ...]  # the stride of each operand
    ragged: tuple[int, int] | None = None  # the lengths of the last run and of the others


def _loop_axes(group: _Group, nodes: list[Node]) -> Iterator[_Axis]:
    """The axes in memory order."""
    root = group.members[0]
    reductions = [node for node in group.members if node.kind == "reduce"]
    leader = reductions[-1].inputs[0] if reductions else root
    result = reductions[-1] if reductions else min(group.stored, key=lambda node: node.size)
    kept = (1,) * (len(leader.shape) - len(result.shape)) + result.shape
    for axis in layout.order_of(leader.strides):
        size, runs = leader.shape[axis], kept[axis]
        steps = tuple(layout.spread(node.strides, len(leader.shape))[axis] for node in nodes)
        if 1 < runs < size:  # a first stage: the result has one value for each run
            length, ragged = size // runs, None
            if result.attrs["is_ragged"]:
                length = -(-size // runs)
                ragged = size - (runs - 1) * length, length
            between = tuple(s if x in reductions else s * length for x, s in zip(nodes, steps))
            within = tuple(0 if x in reductions else s for x, s in zip(nodes, steps))
            yield from (_Axis(runs, False, between, ragged), _Axis(length, True, within))
        elif size > 1:
            yield _Axis(size, runs == 1, steps)
    if leader.size == 1:
        yield _Axis(1, False, (0,) * len(nodes))


def _arranged(axes: list[_Axis]) -> list[_Axis]:
    """With the reduced axes moved inward, up to the last."""
    *outer, inner = _merged(axes)
    return _merged([*sorted(outer, key=lambda axis: axis.is_reduced), inner])


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """With neighbours that every operand walks as one made one. Ragged runs keep their axis."""
    result: list[_Axis] = []
    for axis in axes:
        if result and not (axis.ragged or result[-1].ragged):
            outer, whole = result[-1], tuple(step * axis.size for step in axis.steps)
            if (outer.is_reduced, outer.steps) == (axis.is_reduced, whole):
                axis = axis._replace(size=axis.size * result.pop().size)
        result.append(axis)
    return result
