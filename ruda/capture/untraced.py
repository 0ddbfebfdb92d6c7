"""Calls with shapes that are not worth a trace yet, which run op by op."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import trees
from ..autodiff.tape import Log, taping
from ..module import Param
from ..module.fields import Frozen
from ..module.walker import flatten
from ..tensor import Tensor, dtypes, tracing
from ..tensor.observer import thread
from ..tensor.shapes import Shape
from . import tapes
from .arguments import backend_in_sight
from .attributes import unwalked
from .containers import is_same
from .copies import make_like, with_children
from .signature import is_float_input, tensor_of

Shapes = tuple[Shape, ...]
FREE_SHAPES = 4  # traced at first sight: a full and a last batch, in training and in validation
FEW_SHAPES, FEW_CALLS = 32, 8  # among so few, as with buckets, one is traced after so many calls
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
        is_bucket = len(self._calls) <= FEW_SHAPES and self._calls[shapes] >= FEW_CALLS
        if is_bucket or not self.is_in_force:
            return True
        is_allowed = self.credit >= TRACE_COST and (
            not is_new or self._calls[shapes] >= LEAST_CALLS
        )
        self.credit += -TRACE_COST if is_allowed else ALLOWANCE
        return is_allowed


def shapes_of(inputs: list[Any]) -> Shapes:
    return tuple([x.shape for x in inputs if isinstance(x, Tensor | np.ndarray)])


def can_run(inputs: list[Any]) -> bool:
    """Only a trace keeps a backward pass from going on into the tape of an argument."""
    leaves = (y for x in inputs for y in (flatten(x)[1] if isinstance(x, Frozen) else [x]))
    return not any(tapes.is_computed(tensor_of(x)) for x in leaves if type(x) in (Tensor, Param))


def run(function: Callable[..., Any], args: Any, kwargs: Any, is_closed: bool) -> Any:
    """As a replay would: arrays arrive as tensors, small ops use the kernels that large ones do, so
    that they round alike, and a closed function leaves no tape behind."""
    given = (*args, *kwargs.values())
    device = functools.cache(lambda: backend_in_sight(function, given).base)

    def stand_in(x: Any) -> Any:
        if isinstance(x, np.ndarray) and not np.ma.isMaskedArray(x):
            return device().from_numpy(x, dtypes.resolve(x.dtype))
        return float(x) if is_float_input(x) else x

    arguments, log = _Replacement(stand_in), Log([], [])
    args, kwargs = arguments.of((args, kwargs))
    before = thread.plans_small_ops, taping.log
    try:
        thread.plans_small_ops, taping.log = True, log
        result = tracing.inlined(function, args, kwargs)
    finally:
        thread.plans_small_ops, taping.log = before
        if is_closed or log.roots:
            tapes.cut(log)
        originals = arguments.write_back()
    return _Replacement(lambda x: x, originals).of(result) if originals else result


class _Copy(NamedTuple):
    original: Any
    copy: Any
    children: dict[Any, Any]  # of the copy, when it was made


class _Replacement:
    """Applies `function` to the leaves of trees. Only containers that change are copied, and what
    is one object stays one. `known` has what some objects become, by their `id`."""

    def __init__(self, function: Callable[[Any], Any], known: Mapping[int, Any] = {}) -> None:
        self._function, self._known, self._copies = function, dict(known), list[_Copy]()

    def of(self, tree: Any) -> Any:
        if id(tree) not in self._known:
            self._known[id(tree)] = self._replaced(tree)
        return self._known[id(tree)]

    def _replaced(self, tree: Any) -> Any:
        if (items := trees.children(tree)) is None:
            return self._function(tree)
        children = {key: self.of(item) for key, item in items.items()}
        if is_same(children, dict(items)):
            return tree
        copy = with_children(tree, children, unwalked(tree, items))
        if not isinstance(tree, tuple):
            self._copies.append(_Copy(tree, copy, children))
        return copy

    def write_back(self) -> dict[int, Any]:
        """Do to the containers what was done to their copies, and give them by the copies' `id`."""
        originals = {id(x.copy): x.original for x in self._copies}
        for original, copy, given in self._copies:
            items, old = trees.children(copy) or {}, trees.children(original) or {}
            if not is_same(dict(items), given):
                # An item that was there before is the caller's own again, and not its stand-in.
                own = {id(x): old[key] for key, x in given.items()} | originals
                children = {key: own.get(id(x), x) for key, x in items.items()}
                make_like(original, with_children(copy, children, unwalked(copy, items)))
        return originals
