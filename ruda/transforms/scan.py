"""`scan`: a loop with a carry, traced once."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .. import trees
from ..autodiff.tape import joint_nodes
from ..kernel.forms import Like
from ..tensor import Backend, Tensor, dispatch, random, stack
from ..tensor.composites.scan import apply_scan
from ..tensor.decorator import on_base
from ..tensor.observer import thread
from ..tensor.tensor import make
from ..tensor.tracing import Placeholder, current, inlined
from .body import OtherBackend, Scope
from .scan_gradient import Gradient

Carry = TypeVar("Carry")
_Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]], init: Carry, xs: Any, reverse: bool = False
) -> tuple[Carry, Any]:
    """The last carry and the stacked outputs of this loop, with `xs` sliced along axis 0:

        carry = init
        for x in xs:
            carry, y = f(carry, x)

    The carry, `xs` and `y` are tensors, or tuples, lists, dicts or dataclasses of them, and None
    stands for nothing. The carry keeps its shapes and dtypes. With `reverse` the loop starts at the
    end, and the outputs still line up with `xs`.

    `f` may use modules and tensors from outside, which get their gradients, and may draw from
    ruda's random stream. It is traced once, so it cannot read a tensor's value, and whatever else
    it does in Python, such as a draw from NumPy's generator, happens once for all steps.
    """
    if not callable(f):
        raise TypeError(f"scan: expected a function f(carry, x), got {type(f).__name__}")
    if not isinstance(reverse, bool | np.bool_):
        raise TypeError(f"scan: reverse must be True or False, got {reverse!r}")
    init, xs = (_at_hand(tree) for tree in (init, xs))
    backend = _backend_of(trees.leaves((init, xs)))
    carries, sequences = _tensors("init", init, backend), _tensors("xs", xs, backend)
    lengths = {x.shape[:1] for x in sequences}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"scan: xs needs tensors with one length on axis 0, got shapes "
            f"{[x.shape for x in sequences]}; for n steps without an input use "
            "Tensor.arange(n, backend)"
        )
    step = _FlatStep(f, init, xs, backend)
    while True:
        try:
            carries, stacks = _run(step, carries, sequences, backend, bool(reverse))
        except OtherBackend as other:
            if other.backend.base != backend.base:  # it is for a scan around this one
                raise
            backend = other.backend
            carries, sequences = (
                [x._move(backend, x.dtype) for x in xs] for xs in (carries, sequences)
            )
        else:
            return trees.with_leaves(init, carries), trees.with_leaves(step.y, stacks)


def _at_hand(tree: Any) -> Any:
    """With the values of any sharded weight gathered."""
    leaves = trees.leaves(tree)
    if not any(type(x) is Tensor and x.backend._is_deferred for x in leaves):
        return tree
    return trees.with_leaves(
        tree, [x.backend._at_hand(x) if type(x) is Tensor else x for x in leaves]
    )


def _backend_of(leaves: list[Any]) -> Backend:
    """Inside a trace the loop joins it even if no leaf has, since `f` may use traced tensors."""
    if capture := current.capture:
        leaves = [capture.adopt(x) if type(x) is Tensor else x for x in leaves]
    return dispatch.unify("scan", leaves)[0]


def _outline(tree: Any) -> Any:
    """What two trees share if their leaves line up. A list may stand for a tuple."""
    items = trees.children(tree)
    return tree is None if items is None else [(key, _outline(x)) for key, x in items.items()]


def _in_order_of(like: Any, tree: Any) -> Any:
    """`tree` with the keys of its dicts in the order of `like`'s."""
    expected, items = trees.children(like), trees.children(tree)
    if expected is None or items is None or expected.keys() != items.keys():
        return tree
    return trees.rebuild(like, [_in_order_of(x, items[key]) for key, x in expected.items()])


def _tensors(what: str, tree: Any, backend: Backend) -> list[Tensor]:
    """The leaves. Numbers and arrays become tensors."""
    leaves = trees.leaves(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor | np.ndarray | np.generic | int | float | Placeholder):
            raise TypeError(
                f"scan: {what} must hold tensors, got a {type(leaf).__name__}; f can use "
                "modules and settings from outside"
            )
    anchor = Tensor.zeros((), backend)
    tensors = [x if type(x) is Tensor else Tensor(x, backend) for x in leaves]
    return list(dispatch.unify("scan", [anchor, *tensors])[1][1:])


def _as_carries(tensors: list[Tensor]) -> list[Tensor]:
    """Under `Autocast` a carry may be narrow in one step and wide in the next, so it stays wide."""
    return [x.astype(x.backend._sum_dtype(x.dtype)) for x in tensors]


class _FlatStep:
    """`f` on lists of tensors, with its results checked. `y` is its latest output."""

    def __init__(self, f: Callable[..., Any], init: Any, xs: Any, backend: Backend) -> None:
        self._f, self._init, self._xs, self._backend = f, init, xs, backend
        self.y: Any = None

    def __call__(
        self, carries: list[Tensor], xs: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        result = self._f(trees.with_leaves(self._init, carries), trees.with_leaves(self._xs, xs))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: f must return a pair (carry, y); y may be None")
        carry = _in_order_of(self._init, result[0])
        new = _as_carries(_tensors("the carry", carry, xs[0].backend))
        dtype = (new or xs)[0].backend._sum_dtype  # `f` may have brought in `Autocast`
        before, after = ([(x.shape, dtype(x.dtype).name) for x in side] for side in (carries, new))
        if _outline(carry) != _outline(self._init) or before != after:
            raise TypeError(
                f"scan: f must return a carry like the one that it gets, but turns "
                f"{trees.with_leaves(self._init, before)} into {trees.with_leaves(carry, after)}"
            )
        self.y = trees.with_leaves(result[1], [0] * len(trees.leaves(result[1])))
        return new, _tensors("y", result[1], xs[0].backend)


def _run(
    step: _Step, carries: list[Tensor], sequences: list[Tensor], backend: Backend, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    carries, length = _as_carries(carries), len(sequences[0])
    if length == 0:  # one step on zeros shows what the outputs would be like
        with random.using(random.Stream(0)):
            _, ys = step(carries, [x.sum(0).astype(x.dtype) for x in sequences])
        return carries, [y.expand_dims(0)[:0] for y in ys]
    if length > 1 and not any(observer.needs_eager for observer in thread.observers):
        if current.levels:
            from .staging import staged  # which builds on this file

            if results := staged(step, carries, sequences, reverse):
                return results
        elif backend.tapes == backend.is_autodiff:  # none, or one on top
            return traced(step, carries, sequences, backend, reverse)
    rows, order = [], -1 if reverse else 1
    for at in range(length)[::order]:
        carries, ys = inlined(step, (carries, [x[at] for x in sequences]), {})
        rows.append(ys)
    return carries, [stack(column) for column in zip(*rows[::order])]


def traced(
    step: _Step, carries: list[Tensor], sequences: list[Tensor], backend: Backend, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    scope, length, gradient = Scope(backend), len(sequences[0]), None
    trace = scope.trace
    with scope.active():
        # Any carry may come to depend on what is tracked.
        inner_carries = [scope.leaf(trace.input(x), backend, backend.is_autodiff) for x in carries]
        slices = [
            scope.leaf(trace.input(Like(x.shape[1:], x.dtype)), backend, bool(x._node))
            for x in sequences
        ]
        outputs = [scope.adopt(x) for side in step(inner_carries, slices) for x in side]
        outputs = [x._move(scope.inside, x.dtype) for x in outputs]
        pairs = [*zip(carries, inner_carries), *zip(sequences, slices), *scope.adopted.values()]
        parents, counts = [x._node for x, _ in pairs], (len(carries), len(sequences))
        if any(parents) and any(x._node for x in outputs):
            gradient = Gradient(scope, [x for _, x in pairs], outputs, counts)
    given = {on_base(inside)._value: on_base(x) for x, inside in zip(sequences, slices)}
    given |= trace.drawn_keys(backend.base, length, reverse)
    values = [on_base(x)._value for x in outputs]
    saved = gradient.saved(given) if gradient else []
    body, constants = trace.loop(
        [on_base(x)._value for x in inner_carries], [*given], values + saved
    )
    inputs = *map(on_base, carries), *given.values(), *constants
    results = apply_scan(inputs, body, reverse)
    own = [x._move(backend, x.dtype) for x in results[: len(values)]]
    if gradient:
        stacks = given | dict(zip(saved, results[len(values) :]))
        homes = [x.backend.inner for x, _ in pairs]  # where each source has its gradient

        def pullback(grads: list[Tensor | None]) -> list[Tensor | None]:
            found = gradient.run([x if x is None else on_base(x) for x in grads], stacks, reverse)
            return [x if x is None else x._move(on, x.dtype) for x, on in zip(found, homes)]

        nodes = joint_nodes(own, parents, pullback)
        own = [
            make(backend, x._value, x.shape, x.dtype, y._node and node)
            for x, y, node in zip(own, outputs, nodes)
        ]
    return own[: len(carries)], own[len(carries) :]
