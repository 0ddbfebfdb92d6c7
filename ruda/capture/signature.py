"""What a plan depends on: structure, ties, flags, ints, shapes and dtypes."""

from __future__ import annotations

import enum
import operator
import types
from collections import deque
from typing import Any

import numpy as np

from .. import trees
from ..module import Module, Param, RunningState
from ..module.fields import Frozen
from ..module.walker import Branch, Layout, flatten
from ..optim import GradientsParams
from ..tensor import Backend, Tensor
from ..tensor.stateful import Stateful

_NUMBERS = (bool, int, float, np.generic, enum.Enum)
_PLAIN = (*_NUMBERS, type(None), str, bytes, range, slice, np.dtype, Backend)
_CODE = (type, types.ModuleType, types.FunctionType)
_OPAQUE = (*_CODE, Tensor, Module, Param, RunningState, Stateful)
# `Frozen` stands for `Module`, whose metaclass makes `isinstance` slow.
_FLOATS, _HOLDERS = (float, np.floating), (Frozen, Param, RunningState)
_MOST_BYTES, _MOST_ITEMS, _DEEPEST = 2**16, 256, 4


class Same:
    """Equal only for the very same object."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__} at {id(self.value):#x}>"


def is_fixed(value: Any) -> bool:
    """Whether the value can never change."""
    return isinstance(value, _PLAIN + _OPAQUE) or (
        type(value) is tuple and all(map(is_fixed, value))
    )


def snapshot(value: Any, depth: int = 0) -> Any:
    """Something that compares equal for as long as `value` would give the same trace."""
    if isinstance(value, _PLAIN):
        return type(value), repr(value) if isinstance(value, float | np.floating) else value
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return value  # made anew on each access, but equal
    if isinstance(value, _OPAQUE) or depth == _DEEPEST:
        return Same(value)
    if isinstance(value, np.ndarray):
        return (
            (value.shape, value.dtype, value.tobytes())
            if value.nbytes <= _MOST_BYTES
            else Same(value)
        )
    if isinstance(value, list | tuple | dict | set | deque) and len(value) > _MOST_ITEMS:
        return Same(value), len(value)
    if isinstance(value, set | deque):
        return Same(value), snapshot(list(value), depth)
    if (items := trees.children(value)) is None:
        return Same(value), snapshot(getattr(value, "__dict__", None), depth + 1)
    parts = [*items.values(), *trees.unwalked(value, items)]
    return type(value), tuple(items), [snapshot(part, depth + 1) for part in parts]


def _structure(branch: Branch | int) -> Any:
    if isinstance(branch, int):
        return branch
    children = [(key, _structure(child)) for key, child in branch.children]
    return branch.kind, snapshot(branch.items), children


_HOLDER_KEY = operator.attrgetter(
    "_value.backend", "_value.shape", "_value.dtype", "_id", "_mapper"
)


def _leaf_key(leaf: Any) -> Any:
    if type(leaf) is Tensor:
        return leaf.backend, leaf.shape, leaf.dtype, leaf._node is not None
    return _HOLDER_KEY(leaf)


def _structure_of(layout: Layout) -> Any:
    layout.signature = layout.signature or _structure(layout.root)
    return layout.signature


def module_form(module: Module) -> Any:
    """A module's key, without its backends."""
    layout, leaves = flatten(module)
    return _structure_of(layout), [key[1:] for key in map(_leaf_key, leaves)]


def describe(value: Any, inputs: list[Any]) -> Any:
    """The key of one argument. What a replay takes from it is appended to `inputs`."""
    kind = type(value)
    if kind is Tensor:
        inputs.append(value)
        return kind, value.shape, value.dtype, value.backend, value._node is not None
    if isinstance(value, Stateful):
        return id(value), value
    if isinstance(value, _FLOATS):
        inputs.append(float(value))
        return float
    if isinstance(value, Frozen):
        inputs.append(value)
        layout, leaves = flatten(value)
        key = _leaf_key if Tensor in layout.kinds else _HOLDER_KEY
        return Module, layout.signature or _structure_of(layout), list(map(key, leaves))
    if isinstance(value, np.ndarray):
        inputs.append(value)
        return np.ndarray, value.shape, value.dtype
    if kind in (Param, RunningState):
        inputs.append(value)
        return kind, *_leaf_key(value)
    if kind is GradientsParams:
        inputs.append(value)
        return kind, [(id, _leaf_key(grad)) for id, grad in value._tensors.items()]
    if (items := trees.children(value)) is not None:
        keys = [describe(child, inputs) for child in items.values()]
        return (kind, tuple(items)), keys + list(map(snapshot, trees.unwalked(value, items)))
    return snapshot(value)


def sharing(inputs: list[Any]) -> list[int]:
    """Which parameters and states several arguments have in common."""
    holders = [x for x in inputs if type(x) is not Tensor and isinstance(x, _HOLDERS)]
    if len(holders) < 2:
        return []
    leaves = [leaf for x in holders for leaf in (flatten(x)[1] if isinstance(x, Module) else [x])]
    first: dict[int, int] = {}
    return [first.setdefault(id(leaf), at) for at, leaf in enumerate(leaves)]


def difference(old: Any, new: Any) -> str:
    """The first thing in which two keys differ, for a person to read."""
    while type(old) is type(new) and type(old) in (list, tuple) and len(old) == len(new):
        if all(type(size) is int for size in old):
            break
        old, new = next((a, b) for a, b in zip(old, new) if a != b)
    return f"{str(old)[:80]} became {str(new)[:80]}"
