"""Arguments and results that are on a tape.

A replay cannot run the backward pass of what was computed before the call, and leaves no tape for
after it. Neither matters until a gradient would have to cross that border, and then it is an error.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

from ..autodiff.tape import Log, TapeNode
from ..tensor import Backend, Tensor
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError
from .script import Script, Variable

_NODE, _PARENTS = operator.attrgetter("_node"), operator.attrgetter("parents")
Sources = list[weakref.ref[TapeNode]]


class _Border(NamedTuple):
    """The pullback of a compiled function's result. It knows, but does not keep, its `sources`."""

    sources: Sources

    def __call__(self, grad: Tensor) -> NoReturn:
        raise CaptureError(
            "backward cannot pass through the result of a compiled function; "
            "call backward inside it, or detach() the result"
        )


def _ancestors(node: TapeNode) -> set[TapeNode]:
    found: set[TapeNode | None] = set()
    queue = [node]
    for child in queue:
        if type(child.pullbacks) is _Border:
            found.update(source() for source in child.pullbacks.sources)
        elif unseen := set(child.parents or ()) - found:
            found |= unseen
            queue += filter(None, unseen)
    return set(filter(None, found))


def is_computed(tensor: Tensor) -> bool:
    """Whether a backward pass would not end at this tensor."""
    return any(x._node is not None and x._node.parents != () for x in levels(tensor))


def cut(log: Log) -> None:
    """Leave as little of a call's tape as a replay would."""
    for root in log.roots:
        if root._node is not None and root._node.parents is None:
            root._node = None
    reached: dict[weakref.ref[TapeNode], frozenset[TapeNode]] = {}

    def sources(node: TapeNode) -> frozenset[TapeNode]:
        if (reference := weakref.ref(node)) not in reached:
            reached[reference] = frozenset([node, *_ancestors(node)])
        return reached[reference]

    computed = []
    for reference in log.nodes:
        if (node := reference()) is not None and node.parents:
            parts = set(map(sources, filter(None, node.parents)))
            reached[reference] = parts.pop() if len(parts) == 1 else frozenset().union(*parts)
            computed.append(reference)
    for reference in reversed(computed):
        if (node := reference()) is not None:  # cutting the later ones has freed most
            border = _Border(list(map(weakref.ref, reached[reference])))
            node.parents, node.pullbacks, node.is_reported = [None], border, False


def levels(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor as each `Autodiff` around it sees it, from the outermost."""
    while tensor.backend.tapes:
        if tensor.backend.is_autodiff:
            yield tensor
        tensor = tensor._value


def form(tensors: Sequence[Tensor], is_nested: bool) -> object:
    """Which of the tensors are tracked, which share a node, and which come from which."""
    if is_nested:
        tensors = [level for tensor in tensors for level in levels(tensor)]
    leaves, are_tracked = set(), []
    for tensor in tensors:  # mostly, each tracked one is a leaf of its own
        node = tensor._node
        if node is not None:
            if node.parents or node in leaves:
                break
            leaves.add(node)
        are_tracked.append(node is not None)
    else:
        return are_tracked
    nodes = list(map(_NODE, tensors))
    tracked = list(filter(None, nodes))
    position = {node: at for at, node in enumerate(tracked)}
    upstream = [{position[x] for x in _ancestors(node) if x in position} for node in tracked]
    return [position.get(node) for node in nodes], upstream


class _Input(NamedTuple):
    number: int
    tensor: Variable
    backend: Backend  # in the trace


class Tapes:
    """The tape of one trace, as far as it touches the caller's."""

    def __init__(self, script: Script, stand_in: Callable[[Variable, TapeNode, Backend], Tensor]):
        """`stand_in` makes a traced tensor for a variable, with the shape and dtype of a node."""
        self._script, self._stand_in = script, stand_in
        self._proxies: dict[TapeNode, TapeNode] = {}
        self._inputs: dict[TapeNode, _Input] = {}  # the nodes whose real ones a replay has
        self._tensors: list[Variable] = []  # of those, by number
        self._reached: dict[TapeNode, int] = {}  # a bit for each input that a node comes from
        self._sources: dict[int, Variable] = {}

    def node_for(self, like: Tensor, real: Variable, backend: Backend) -> TapeNode | None:
        """The node of the proxy for `like`, which is real or else predicted by this trace."""
        node: TapeNode | None = like._node
        if node is None:
            return None
        if not like.backend.base._is_symbolic:
            if node not in self._proxies:
                self._proxies[node] = TapeNode(node.shape, node.dtype)
                self._proxies[node].order = node.order
            node = self._proxies[node]
        if node not in self._inputs:
            self._inputs[node] = _Input(len(self._tensors), real, backend)
            self._tensors.append(real)
        return node

    def link_arguments(self) -> None:
        """Where one argument was computed from another, let a gradient pass that cannot be had."""
        for node, proxy in self._proxies.items():
            upstream = _ancestors(node) & self._proxies.keys() if node.parents else ()
            if parents := sorted((self._proxies[x] for x in upstream), key=lambda x: x.order):
                proxy.parents = parents
                proxy.pullbacks = lambda _, parents=parents: list(map(self._lost, parents))

    def _lost(self, node: TapeNode) -> Tensor:
        return self._stand_in(self._script.call(_lost_gradient), node, self._inputs[node].backend)

    def check_nothing_is_lost(self) -> None:
        """By now the finished script has dropped each gradient that nothing needs."""
        if any(call.function is _lost_gradient for call in self._script.calls):
            _lost_gradient()

    def is_new_leaf(self, tensor: Tensor) -> bool:
        """Whether no gradient of a traced tensor would reach anything else."""
        nodes = filter(None, map(_NODE, levels(tensor)))
        return not any(node.parents or node in self._inputs for node in nodes)

    def wrap(self, value: Tensor, backend: Backend, inner: Variable) -> Variable:
        """The step that puts the real `inner` on the real `backend`, tracked as `value` is."""
        node, sources = value._node if backend.is_autodiff else None, None
        if node is not None and node.parents is not None:
            bits = self._inputs_reached(node)
            if bits not in self._sources:
                chosen = zip(self._tensors, reversed(bin(bits)))
                tensors = [tensor for tensor, bit in chosen if bit == "1"]
                self._sources[bits] = self._script.call(_sources, *tensors)
            sources = self._sources[bits]
        return self._script.call(_wrapped, backend, inner, sources)

    def _inputs_reached(self, root: TapeNode) -> int:
        unknown, queue = {root}, [root]
        for node in queue:
            parents = {x for x in node.parents or () if x and x not in self._reached} - unknown
            unknown |= parents
            queue += parents
        for node in sorted(unknown, key=lambda node: -node.order):  # the oldest first
            bits = 1 << self._inputs[node].number if node in self._inputs else 0
            for parent in filter(None, node.parents or ()):
                bits |= self._reached[parent]
            self._reached[node] = bits
        return self._reached[root]


# What the steps of a replay call


def _lost_gradient() -> NoReturn:
    raise CaptureError(
        "the compiled function needs the gradient of an argument from which another argument was "
        "computed, and that part of the tape is outside it. Compute the second inside the "
        "function, or detach() it if no gradient should pass through"
    )


def _sources(*tensors: Tensor) -> Sources:
    nodes: Sequence[TapeNode] = list(filter(None, map(_NODE, tensors)))
    if any(map(_PARENTS, nodes)):
        nodes = list(set(nodes).union(*map(_ancestors, nodes)))
    return list(map(weakref.ref, nodes))


def _wrapped(backend: Backend, inner: Tensor, sources: Sources | None) -> Tensor:
    node = None if backend.is_autodiff else inner._node
    if sources is not None:
        node = TapeNode(inner.shape, inner.dtype, [None], _Border(sources))
    return make(backend, inner, inner.shape, inner.dtype, node)
