"""Activation checkpointing: drop a function's tape, and compute it again during backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar

from .. import trees
from ..autodiff.tape import TapeNode, backward, joint_nodes
from ..tensor import Tensor, ops
from ..tensor.dtypes import FLOAT32
from ..tensor.partial import Gradient
from ..tensor.random import key_log
from ..tensor.tensor import make
from ..tensor.tracing import LoopScope, at_levels, current
from .fields import Frozen
from .param import Param, RunningState, make_param
from .walker import flatten

Result = TypeVar("Result")
Change = Callable[[Tensor], Tensor]


class TensorHolder:
    """Lets `checkpoint` reach the tensors of a class that this package cannot import."""

    def _held(self) -> list[Tensor]:
        raise NotImplementedError

    def _with_held(self, change: Change) -> "TensorHolder":
        """A new one, which holds `change(x)` for each `x` that this one holds."""
        raise NotImplementedError


def checkpoint(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """`function(*args, **kwargs)` without keeping its activations: backward runs it again.

    `function` is a module, a module's method, or a function that gets every module and tensor as
    an argument. Arguments and results may be tensors, modules and `GradientsParams`, also nested in
    tuples, lists, dicts and dataclasses.
    A subclass of `dict` outside a dataclass becomes a plain dict.
    The second run draws the same random numbers and changes no running statistics.
    """
    if not callable(function):
        raise TypeError(f"checkpoint: expected a module or a function, got {function!r}")
    if isinstance(current.capture, LoopScope) or any(level.is_loop for level in current.levels):
        return function(*args, **kwargs)  # a scan decides itself what it keeps
    return _Segment(function, args, kwargs).run(args, kwargs)  # type: ignore[no-any-return]


class _Segment:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        # Lists and gradients may change before backward.
        self.arguments = _mapped(lambda x: x, (args, kwargs), _is_copied)
        leaves = _leaves([getattr(function, "__self__", function), args, kwargs])
        tracked = [x for leaf in leaves for x in _tracked(leaf)]
        self.sources = dict.fromkeys(x._node for x in tracked)
        self.fewest_tapes = min((x.backend.tapes for x in tracked), default=0)
        self.pending = {leaf: leaf._pending for leaf in leaves if type(leaf) is RunningState}
        self.keys: list[Any] = []
        self.levels = current.levels  # of the transforms around it, which may end before backward

    def run(self, args: Any, kwargs: Any) -> Any:
        """The first run, which gets the caller's own `GradientsParams` as a plain call would."""
        with key_log.using(self.keys, key_log.replayed):
            result, outputs, used = self._call(*_mapped(lambda x: x, (args, kwargs), _is_on_tape))
        if key_log.noted is not None:  # an enclosing checkpoint replays these too
            key_log.noted += self.keys
        if not used:
            return result
        self.shapes, taped = [x.shape for x in outputs], list(map(_at_tape, outputs))
        self.sources = dict.fromkeys(node for node in self.sources if node in used)
        self.token = Tensor.zeros((), taped[0].backend.inner, FLOAT32)
        fresh = {}
        for x, node in zip(outputs, joint_nodes(taped, list(self.sources), self._pull)):
            node.is_reported = x.is_require_grad
            fresh[id(x)] = _with_node(x, node)

        def is_output(item: Any) -> bool:
            return any(id(x) in fresh for leaf in _leaves(item) for x in _tracked(leaf))

        return _mapped(lambda x: fresh.get(id(x), x), result, is_output)

    def _call(
        self, args: Any, kwargs: Any
    ) -> tuple[Any, list[Tensor], dict[TapeNode, list[TapeNode]]]:
        """The result, the tracked tensors that it adds, and the nodes that use each source.

        Without any such nodes, the result has to keep its tape.
        """
        start = TapeNode((), FLOAT32).order  # later nodes have lower numbers
        result = self.function(*args, **kwargs)
        tracked = [x for leaf in _leaves(result) for x in _tracked(leaf) if x._node.order < start]
        reported = {x._node for x in tracked if x.is_require_grad}
        # A new leaf has no tape to drop, and the sources are not on the tape of an inner backend.
        outputs = [x for x in tracked if x._node.parents and x.backend.tapes >= self.fewest_tapes]
        outputs = [x for x in outputs if _at_tape(x).backend.is_autodiff]
        # Each transform has a tape of its own, and one of them is spared.
        tapes = [_at_tape(x).backend._level for x in outputs]
        outputs = [x for x, tape in zip(outputs, tapes) if tape is tapes[0]]
        used: dict[TapeNode, list[TapeNode]] = {}
        queue = list(dict.fromkeys(x._node for x in outputs))
        seen = set(queue)
        for node in queue:
            for parent in filter(None, node.parents or ()):
                if parent in self.sources:
                    used.setdefault(parent, []).append(node)
                elif parent in reported:
                    # Its gradient would lack the share that comes from the other results.
                    return result, outputs, {}
                elif parent.order > start:
                    raise ValueError(
                        f"checkpoint: the function uses a parameter or tracked tensor of shape "
                        f"{parent.shape} that is not among its arguments; pass it, or its module, "
                        "as one: checkpoint(lambda layer, x: ..., layer, x)"
                    )
                elif parent not in seen:
                    seen.add(parent)
                    queue.append(parent)
        return result, outputs, used

    def _pull(self, grads: list[Tensor | None]) -> Sequence[Gradient | None]:
        root, stand_ins = self._second_tape(grads)
        reported = backward(root, self.token, keep_tape=False)
        return [reported.get(stand_ins.get(source, root)) for source in self.sources]

    def _second_tape(self, grads: list[Tensor | None]) -> tuple[TapeNode, dict[TapeNode, TapeNode]]:
        """A root that feeds `grads` to a new run, whose tape ends in stand-ins for the sources."""
        with (
            key_log.using(None, _replay(self.keys)),
            _rewound(self.pending),
            at_levels(self.levels),
        ):
            _, outputs, used = self._call(*_mapped(_disguised, self.arguments, _is_copied))
        if [x.shape for x in outputs] != self.shapes:
            raise _differs("returned other shapes")
        stand_ins = {source: TapeNode(source.shape, source.dtype) for source in used}
        for node in {node for users in used.values() for node in users}:
            node.parents = [x and stand_ins.get(x, x) for x in node.parents or ()]
        for source, leaf in stand_ins.items():
            leaf.order = source.order  # a node is finished only after all newer ones
        return TapeNode((), FLOAT32, [x._node for x in outputs], lambda _: grads), stand_ins


def _leaves(tree: Any) -> list[Any]:
    """All that is in the containers, with the leaves of each module in its place."""
    parts = (flatten(x)[1] if isinstance(x, Frozen) else [x] for x in trees.nodes(tree))
    return [leaf for part in parts for leaf in part]


def _tracked(leaf: Any) -> list[Tensor]:
    if isinstance(leaf, TensorHolder):
        return list(filter(_is_on_tape, leaf._held()))
    tensor = leaf._value if type(leaf) is Param else leaf
    return [tensor] if _is_on_tape(tensor) else []


def _is_on_tape(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf._node is not None


def _is_copied(leaf: Any) -> bool:
    """For the second run. A module or a parameter stays the object that it is."""
    return _is_on_tape(leaf) or isinstance(leaf, TensorHolder)


def _mapped(change: Change, tree: Any, is_wanted: Callable[[Any], bool]) -> Any:
    """New containers, with `change` applied to their tensors and to those in each wanted leaf.

    A dataclass is copied only along the way to wanted leaves. Its identity may matter to the
    function, and so may the classes of what it holds.
    """

    def is_kept(part: Any) -> bool:
        _, *inside = trees.nodes(part)
        if (isinstance(part, dict) and type(part) is not dict) or any(x is part for x in inside):
            return True  # it could not be rebuilt
        return not any(is_wanted(x) for x in inside if trees.children(x) is None)

    def changed(leaf: Any) -> Any:
        if type(leaf) is Tensor:
            return change(leaf)
        if not (isinstance(leaf, Param | Frozen | TensorHolder) and is_wanted(leaf)):
            return leaf
        if isinstance(leaf, Param):
            return make_param(leaf.id, change(leaf._value), leaf._mapper)
        if isinstance(leaf, TensorHolder):
            return leaf._with_held(change)
        layout, leaves = flatten(leaf)
        return layout.build(list(map(changed, leaves)))

    return trees.map_leaves(lambda x: trees.map_leaves(changed, x, is_kept), tree, is_dataclass)


def _at_tape(x: Tensor) -> Tensor:
    """A tracked tensor under the decorators that only pass its node on, as that of `vmap` does."""
    return _at_tape(x._value) if x._node is x._value._node else x


def _with_node(x: Tensor, node: TapeNode) -> Tensor:
    inner = x._value if _at_tape(x) is x else _with_node(x._value, node)
    return make(x.backend, inner, x.shape, x.dtype, node)


def _disguised(x: Tensor) -> Tensor:
    """While tracing, a new view of `x`. Otherwise a plan would share the two runs' activations."""
    if current.capture is None:
        return x
    if x.backend._level:
        return make(x.backend, _disguised(x._value), x.shape, x.dtype, x._node)
    view = x.inner()._apply(ops.BROADCAST, shape=x.shape)
    return make(x.backend, view, x.shape, x.dtype, x._node) if x.backend.is_autodiff else view


def _differs(how: str) -> RuntimeError:
    return RuntimeError(f"checkpoint: the second run {how}; it must depend only on its arguments")


def _replay(keys: list[Any]) -> Iterator[Any]:
    yield from keys
    raise _differs("drew more random numbers")


@contextlib.contextmanager
def _rewound(pending: dict[RunningState, Tensor | None]) -> Iterator[None]:
    """Give the states the values that the first run saw, and then undo all that happens."""
    latest = {state: state._pending for state in pending}
    try:
        for state, value in pending.items():
            state._pending = value
        yield
    finally:
        for state, value in latest.items():
            state._pending = value
