"""First weights that are computed on their first use, as by Burn's `Param::uninitialized`.

So a weight that is loaded over costs neither time nor memory. Nothing else shows the delay.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

from ..autodiff.tape import taping
from ..settings import is_built_in
from ..tensor import Backend, Tensor
from ..tensor.observer import thread
from ..tensor.random import key_log
from ..tensor.shapes import Shape
from ..tensor.tracing import current

_MAX_DEPTH = 16  # so that a weight which is only ever frozen and unfrozen does not pile up recipes
_VALUE, _NODE = vars(Tensor)["_value"], vars(Tensor)["_node"]


class Recipe(NamedTuple):
    """What a `LazyTensor` holds in place of its values."""

    compute: Callable[[], Tensor]
    sample: Tensor  # a small one, with the backend, the dtype and the place on the tape
    depth: int  # how many recipes lead up to this one
    results: list[Tensor]  # threads may each compute one, and all take the first


class LazyTensor(Tensor):
    """It has a shape, a dtype and a backend. Reading more turns this very object into a `Tensor`.

    So all that hold it get the same values and tape node, and a `Tensor` pays nothing for it.
    """

    __slots__ = ()
    _value = property(lambda self: computed(self)._value)
    _node = property(lambda self: computed(self)._node)


def can_wait(backend: Backend) -> bool:
    """False where the moment of an op matters: in a trace, a transform or a `checkpoint`, and on a
    backend from outside, which may have state."""
    is_logged = any(x is not None for x in (taping.log, key_log.noted, key_log.replayed))
    if current.capture is not None or current.levels or is_logged or backend._level:
        return False
    return is_built_in(type(backend)) and (not backend.depth or can_wait(backend.inner))


def later(compute: Callable[[], Tensor], shape: Shape, sample: Tensor, depth: int = 0) -> Tensor:
    """What `compute` returns, which has this shape and is otherwise like `sample`."""
    if depth > _MAX_DEPTH or not can_wait(sample.backend):
        return compute()
    tensor = object.__new__(LazyTensor)
    tensor.backend, tensor.shape, tensor.dtype = sample.backend, shape, sample.dtype
    _VALUE.__set__(tensor, Recipe(compute, sample, depth, []))
    return tensor


def recipe_of(tensor: Tensor) -> Recipe | None:
    """None unless the tensor is still to be computed."""
    held = _VALUE.__get__(tensor) if type(tensor) is LazyTensor else None
    return held if type(held) is Recipe else None


def computed(tensor: Tensor) -> Tensor:
    """The same object, as a plain `Tensor`. Any line may be interrupted, or run by two threads."""
    if (recipe := recipe_of(tensor)) is not None:
        if not recipe.results:
            recipe.results.append(_dated_back(_unseen(recipe.compute), recipe.sample))
        _NODE.__set__(tensor, recipe.results[0]._node)
        _VALUE.__set__(tensor, recipe.results[0]._value)
    if type(tensor) is LazyTensor:
        tensor.__class__ = Tensor  # type: ignore[assignment]
    return tensor


# What a trace, a transform, a `checkpoint` or an observer sets in its thread, and the idle values.
_THREAD_STATE: list[tuple[object, str, Any]] = [
    (current, "capture", None),
    (current, "levels", ()),
    (thread, "observers", ()),
    (thread, "plans_small_ops", False),
    (key_log, "noted", None),
    (key_log, "replayed", None),
    (taping, "log", None),
]


def _unseen(compute: Callable[[], Tensor]) -> Tensor:
    """Call it outside of whatever makes the first use."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in _THREAD_STATE]
    try:
        for setting in _THREAD_STATE:
            setattr(*setting)
        return contextvars.Context().run(compute)
    finally:
        for setting in before:
            setattr(*setting)


def _dated_back(tensor: Tensor, sample: Tensor) -> Tensor:
    """With tape nodes as old as the sample's. Age orders the sums of a backward pass, and tells
    `checkpoint` and `custom_gradient` what their function closes over."""
    level = tensor
    while level.backend.depth:
        if level._node is not None:
            level._node.order = sample._node.order
        level, sample = level._value, sample._value
    return tensor
