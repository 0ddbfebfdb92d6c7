"""The tape and the backward pass over it.

The tape is the graph of nodes that hangs off the tensors, so it is freed with them.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..tensor import Tensor
from ..tensor.dtypes import FLOAT32, DType
from ..tensor.functions import assemble, sum_to
from ..tensor.partial import Gradient, Rows, whole
from ..tensor.shapes import Region, Shape
from ..tensor.tracing import ON_TAPE, Pullback, current

_clock = itertools.count(0, -1)  # counts down, so that a heap yields the newest node first


class Log(NamedTuple):
    """What a thread has put on the tape, for a caller that wants to let go of it afterwards."""

    nodes: list[weakref.ref[TapeNode]]  # each new one
    roots: list[Tensor]  # each tensor that has run a backward pass


class _Thread(threading.local):
    log: Log | None = None
    is_in_custom = False  # whether a function with a backward of its own is running


taping = _Thread()


class TapeNode:
    """One tracked tensor: the nodes it was computed from, and how to reach their gradients.

    `pullbacks` is one function of the gradient for each parent, or a single function that
    returns all the parents' gradients. A leaf has no parents; a released node has None.
    """

    __slots__ = ("__weakref__", "dtype", "is_reported", "order", "parents", "pullbacks", "shape")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        parents: Sequence[TapeNode | None] = (),
        pullbacks: Any = (),
    ) -> None:
        self.shape, self.dtype, self.order = shape, dtype, next(_clock)
        self.parents: Sequence[TapeNode | None] | None = parents
        self.pullbacks = pullbacks
        self.is_reported = not parents
        if taping.log is not None:
            taping.log.nodes.append(weakref.ref(self))


class MixedTapeNode(TapeNode):
    """An op with an input that is a constant on this tape, but is tracked on an inner one."""

    __slots__ = ()


def ancestors(root: TapeNode) -> set[TapeNode]:
    """The node, and all that it was computed from."""
    seen, queue = {root}, [root]
    for node in queue:
        unseen = {parent for parent in node.parents or () if parent is not None} - seen
        seen |= unseen
        queue += unseen
    return seen


def reaches_inner_tape(root: TapeNode) -> bool:
    return any(type(node) is MixedTapeNode for node in ancestors(root))


def joint_nodes(
    results: Sequence[Tensor],
    parents: Sequence[TapeNode | None],
    pullback: Pullback,
    kind: type[TapeNode] = TapeNode,
) -> list[TapeNode]:
    """A node for each of several results. `pullback` gets all their gradients at once."""
    if len(results) == 1:
        return [kind(results[0].shape, results[0].dtype, parents, lambda grad: pullback([grad]))]
    # A node has one gradient, so each result notes its own and hands the hub only a token.
    grads: dict[int, Tensor] = {}
    token, places = Tensor.zeros((), results[0].backend.inner, FLOAT32), range(len(results))
    hub = kind((), FLOAT32, parents, lambda _: pullback([grads.pop(at, None) for at in places]))

    def note(at: int, grad: Tensor) -> Tensor:
        grads[at] = grad
        return token

    notes = (functools.partial(note, at) for at in places)
    return [TapeNode(x.shape, x.dtype, [hub], [own]) for x, own in zip(results, notes)]


class Patch(NamedTuple):
    """A gradient that is zero outside `region`. Many slices of one tensor then cost one buffer."""

    region: Region
    grad: Tensor


class Gradients:
    """What `backward` returns: the gradient of each tensor that asked with `require_grad`."""

    def __init__(self, by_node: dict[TapeNode, Gradient], is_partial: bool = False) -> None:
        self._is_partial = is_partial  # whether terms that an inner tape tracks were held constant
        self._by_node: dict[TapeNode, Gradient] | None = by_node

    def get(self, tensor: Tensor) -> Tensor | None:
        """The gradient of `tensor`, or None."""
        grad = self._live().get(self._find(tensor))
        return None if grad is None else whole(grad)

    def remove(self, tensor: Tensor) -> Tensor | None:
        """Take the gradient of `tensor` out, or return None."""
        grad = self._take(tensor)
        return None if grad is None else whole(grad)

    def _take(self, tensor: Tensor) -> Gradient | None:
        return self._live().pop(self._find(tensor), None)

    def _find(self, tensor: Tensor) -> Any:
        if tensor.backend._is_deferred:
            raise ValueError(
                "grad: a sharded parameter's gradient is in pieces; "
                "use GradientsParams.from_grads(grads, model).get(param.id)"
            )
        if current.capture is not None and tensor._node is not None:
            current.capture.check_owned(tensor, ON_TAPE)
        # Under nested Autodiff these gradients may belong to an inner level of the tensor.
        while tensor._node not in self._live() and tensor.backend.tapes:
            tensor = tensor._value
        return tensor._node

    def _live(self) -> dict[TapeNode, Gradient]:
        if self._by_node is None:
            raise RuntimeError(
                "these gradients were consumed by GradientsParams.from_grads; "
                "use from_module or from_params to take only a share"
            )
        return self._by_node

    def _consume(self) -> None:
        self._by_node = None

    def __len__(self) -> int:
        return len(self._live())


def backward(root: TapeNode, seed: Tensor, keep_tape: bool) -> dict[TapeNode, Gradient]:
    """The gradients of the reported nodes, given the gradient `seed` of `root`.

    That of a leaf which only sparse embeddings have used is `Rows`.
    """
    reported: dict[TapeNode, Gradient] = {}
    sums: dict[TapeNode, Tensor | None] = {root: seed}
    patches: dict[TapeNode, list[Patch]] = {}
    rows: dict[TapeNode, list[Rows]] = {}
    waiting = [(root.order, root)]
    while waiting:
        node = heapq.heappop(waiting)[1]
        grad = sums.pop(node)
        if node in patches:
            grad = _add_patches(grad, patches.pop(node), node.shape)
        if node in rows:
            total = Rows.summed(rows.pop(node))
            if grad is None and node.parents == ():
                reported[node] = total
                continue
            grad = total.whole() if grad is None else grad + total.whole()
        assert grad is not None
        if node.is_reported:
            reported[node] = grad
        parents, pullbacks = node.parents, node.pullbacks
        if parents is None:
            raise RuntimeError(
                "backward: this depends on a tensor that already ran backward and let go of its "
                "tape; call that one as backward(keep_tape=True), or detach() it"
            )
        if node is root and parents and not keep_tape:
            # Every node that no other tensor holds is now freed as the walk passes it.
            node.parents = node.pullbacks = None
        for parent, share in zip(parents, pulled_back(pullbacks, grad)):
            if parent is None or share is None:
                continue
            if parent not in sums:
                sums[parent] = None
                heapq.heappush(waiting, (parent.order, parent))
            if type(share) is Patch:
                patches.setdefault(parent, []).append(share)
                continue
            if type(share) is Rows:
                rows.setdefault(parent, []).append(share)
                continue
            if share.shape != parent.shape:
                share = sum_to(share, parent.shape)
            if share.dtype is not parent.dtype:
                share = share.astype(parent.dtype)
            so_far = sums[parent]
            sums[parent] = share if so_far is None else so_far + share
    return reported


def pulled_back(pullbacks: Any, grad: Tensor) -> Any:
    """The share of `grad` for each of a node's parents."""
    return pullbacks(grad) if callable(pullbacks) else [f and f(grad) for f in pullbacks]


def _add_patches(total: Tensor | None, patches: list[Patch], shape: Shape) -> Tensor | None:
    for group in [patches] if _are_disjoint(patches, len(shape)) else [[p] for p in patches]:
        whole = assemble([patch.grad for patch in group], [patch.region for patch in group], shape)
        total = whole if total is None else total + whole
    return total


def _are_disjoint(patches: list[Patch], rank: int) -> bool:
    """Whether along some axis no two regions share a position."""
    for axis in range(rank):
        spans = sorted(sorted((r[axis][0], r[axis][-1])) for r, _ in patches if r[axis])
        if all(before[1] < after[0] for before, after in itertools.pairwise(spans)):
            return True
    return False
