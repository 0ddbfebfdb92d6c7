"""Arguments and results that are on a tape.

A function that only computes is *open*: its results join the tape of its arguments. One that runs a
backward pass or uses an optimizer is *closed*. Its replay cannot run the backward pass of what was
computed before the call, and leaves no tape for after it. Neither matters until a gradient would
have to cross that border, and then it is an error.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from ..autodiff.tape import Log, TapeNode, pulled_back
from ..module import lazy
from ..tensor import Backend, Tensor
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError
from .script import Call, Script, Variable, pack

_NODE, _PARENTS = operator.attrgetter("_node"), operator.attrgetter("parents")
Sources = list[weakref.ref[TapeNode]]


CLOSED = "it runs backward or uses an optimizer itself"


class _Border(NamedTuple):
    """The pullback of a result that has no other. It knows, but does not keep, its `sources`."""

    sources: Sources
    cause: str = CLOSED

    def __call__(self, grad: Tensor) -> NoReturn:
        raise CaptureError(
            f"backward cannot pass through the result of this compiled function: {self.cause}. "
            "Call backward inside it, detach() the result, or compile a smaller part"
        )


class Linked(NamedTuple):
    """The pullback of an open function's result, which comes from the arguments `sources`."""

    pullbacks: Any
    sources: list[TapeNode]

    def __call__(self, grad: Tensor) -> Any:
        return pulled_back(self.pullbacks, grad)


def _ancestors(node: TapeNode) -> set[TapeNode]:
    found: set[TapeNode | None] = set()
    queue = [node]
    for child in queue:
        if type(child.pullbacks) is _Border:
            found.update(source() for source in child.pullbacks.sources)
            continue
        parents = child.pullbacks.sources if type(child.pullbacks) is Linked else child.parents
        if unseen := set(parents or ()) - found:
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


def form(tensors: Sequence[Tensor], is_nested: bool, is_open: bool) -> object:
    """Which of the tensors are tracked, which share a node, and for a closed function which come
    from which."""
    if is_nested:  # below, reading its node computes each lazy weight
        tensors = [level for tensor in map(lazy.computed, tensors) for level in levels(tensor)]
    leaves, are_tracked = set(), []
    for tensor in tensors:  # mostly, each tracked one is a leaf of its own
        node = tensor._node
        if node is not None:
            if (node.parents and not is_open) or node in leaves:
                break
            leaves.add(node)
        are_tracked.append(node is not None)
    else:
        return are_tracked
    nodes = list(map(_NODE, tensors))
    tracked = list(filter(None, nodes))
    position = {node: at for at, node in enumerate(tracked)}
    asked = [] if is_open else tracked
    upstream = [{position[x] for x in _ancestors(node) if x in position} for node in asked]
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
        self.outputs: dict[Variable, Tensor] = {}  # the tracked results, by their real ones
        self.cause = CLOSED  # why no gradient passes through those, unless `link_results` runs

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
        real = self._script.call(_wrapped, backend, inner, sources, self.cause)
        if sources is not None:
            self.outputs[real] = value
        return real

    def ends(self) -> tuple[list[Tensor], Collection[TapeNode]]:
        """The tracked results, and the nodes of the arguments, which are now leaves."""
        for order, node in enumerate(self._inputs, 1):  # the caller's tape knows their relations
            node.parents, node.pullbacks, node.is_reported, node.order = (), (), True, order
        return list(self.outputs.values()), self._inputs

    def link_results(self, link: Callable[..., None], saved: Sequence[Variable]) -> None:
        """Add the step `link(results, arguments, saved)`, which replaces each `_Border`."""
        script, groups = self._script, (self.outputs, self._tensors, saved)
        script.effect(link, *(script.call(pack, *group) for group in groups))
        # Finding the sources would take as long as the caller's tape is.
        script.steps = [
            x._replace(args=()) if type(x) is Call and x.function is _sources else x
            for x in script.steps
        ]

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


def _wrapped(backend: Backend, inner: Tensor, sources: Sources | None, cause: str) -> Tensor:
    node = None if backend.is_autodiff else inner._node
    if sources is not None:
        node = TapeNode(inner.shape, inner.dtype, [None], _Border(sources, cause))
    return make(backend, inner, inner.shape, inner.dtype, node)
