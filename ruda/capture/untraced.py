"""Calls with shapes that are not worth a trace yet, which run op by op."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import trees
from ..autodiff.tape import TapeNode
from ..tensor import Backend, Tensor, dtypes
from ..tensor.observer import thread
from ..tensor.shapes import Shape
from .attributes import unwalked
from .containers import is_same
from .copies import make_like, with_children

Shapes = tuple[Shape, ...]
FREE_SHAPES = 4  # traced at first sight: a full and a last batch, in training and in validation
# A trace takes about as long as the Python of so many calls, which is what a replay saves at least.
TRACE_COST, ALLOWANCE = 32, 0.1
LEAST_CALLS, MOST_COUNTED = 16, 4096


class Budget:
    """Once the shapes keep changing, traces are paid for with what replays have saved, and with a
    small allowance for each call that ran op by op."""

    def __init__(self) -> None:
        self._calls: Counter[Shapes] = Counter()  # that could not be replayed
        self.is_in_force, self.credit = False, 0.0

    def allows_trace(self, shapes: Shapes, is_new: bool) -> bool:
        if len(self._calls) > MOST_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1
        self.is_in_force = self.is_in_force or len(self._calls) > FREE_SHAPES
        if not self.is_in_force:
            return True
        is_allowed = self.credit >= TRACE_COST and (
            not is_new or self._calls[shapes] >= LEAST_CALLS
        )
        self.credit += -TRACE_COST if is_allowed else ALLOWANCE
        return is_allowed


def shapes_of(inputs: list[Any]) -> Shapes:
    return tuple([x.shape for x in inputs if isinstance(x, Tensor | np.ndarray)])


def run(
    function: Callable[..., Any], args: Any, kwargs: Any, array_backend: Callable[[], Backend]
) -> Any:
    """As a replay would: arrays arrive as tensors, small ops use the kernels that large ones do, so
    that they round alike, and the results keep no tape."""
    copies: list[tuple[Any, Any, dict[Any, Any]]] = []
    start, was_planning = TapeNode((), dtypes.FLOAT32).order, thread.plans_small_ops

    def as_tensor(x: Any) -> Any:
        is_array = isinstance(x, np.ndarray) and not np.ma.isMaskedArray(x)
        return array_backend().base.from_numpy(x, dtypes.resolve(x.dtype)) if is_array else x

    def detached(x: Any) -> Any:
        is_computed = (
            type(x) is Tensor and x._node and x._node.parents != () and x._node.order < start
        )
        return x.detach() if is_computed else x

    args, kwargs = _replaced(as_tensor, (args, kwargs), copies)
    try:
        thread.plans_small_ops = True
        result = function(*args, **kwargs)
    finally:
        thread.plans_small_ops = was_planning
        originals = _write_back(copies)
    return _replaced(lambda x: originals.get(id(x), detached(x)), result, [], originals)


def _replaced(function: Callable[[Any], Any], tree: Any, copies: list[Any], kept: Any = ()) -> Any:
    """`tree` with `function` applied to its leaves. Only containers that change are copied."""
    if id(tree) in kept or (items := trees.children(tree)) is None:
        return function(tree)
    children = {key: _replaced(function, item, copies, kept) for key, item in items.items()}
    if is_same(children, dict(items)):
        return tree
    copies.append((tree, with_children(tree, children, unwalked(tree, items)), children))
    return copies[-1][1]


def _write_back(copies: list[tuple[Any, Any, dict[Any, Any]]]) -> dict[int, Any]:
    """Do to the containers what was done to their copies, and return them by the copies' `id`."""
    originals = {id(copy): original for original, copy, _ in copies}
    for original, copy, given in copies:
        items, old = trees.children(copy) or {}, trees.children(original) or {}
        if not is_same(dict(items), given):
            back = {id(x): old[key] for key, x in given.items()} | originals
            children = {key: back.get(id(x), x) for key, x in items.items()}
            make_like(original, with_children(copy, children, unwalked(copy, items)))
    return originals
