"""What a plan depends on in the arguments: structure, ties, flags, ints, shapes and dtypes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import trees
from ..module import Module, Param, ParamId, RunningState
from ..module.fields import Frozen
from ..module.walker import Branch, Layout, flatten
from ..optim import GradientsParams
from ..tensor import Tensor
from ..tensor.partial import Gradient
from ..tensor.stateful import Stateful
from . import tapes
from .attributes import unwalked
from .snapshots import identity, snapshot


def is_float_input(value: object) -> bool:
    return isinstance(value, (float, np.floating)) and not isinstance(value, enum.Enum)


def _structure(branch: Branch | int) -> Any:
    if isinstance(branch, int):
        return branch
    children = [(key, _structure(child)) for key, child in branch.children]
    items = branch.items.items() if isinstance(branch.items, dict) else enumerate(branch.items)
    return branch.kind, [(key, identity(item)) for key, item in items], children


def _leaf_keys(leaves: Iterable[Any]) -> list[tuple[Any, ...]]:
    return [
        (leaf.backend, leaf.shape, leaf.dtype)
        if type(leaf) is Tensor
        else (leaf._value.backend, leaf._value.shape, leaf._value.dtype, leaf._mapper)
        for leaf in leaves
    ]


def _gradient_key(grad: Gradient) -> Any:
    if isinstance(grad, Tensor):
        return _leaf_keys([grad])[0]
    return type(grad), grad.shape, getattr(grad, "cut", None), _leaf_keys(grad.tensors().values())


def structure_of(layout: Layout) -> Any:
    layout.signature = layout.signature or _structure(layout.root)
    return layout.signature


def module_form(module: Module) -> Any:
    """A module's key and ids, without its backends."""
    layout, leaves = flatten(module)
    return structure_of(layout), [key[1:] for key in _leaf_keys(leaves)], layout._ids


def describe(value: Any, inputs: list[Any]) -> Any:
    """The key of one argument. What a replay takes from it is appended to `inputs`."""
    kind = type(value)
    if kind is Tensor:
        inputs.append(value)
        return kind, value.shape, value.dtype, value.backend
    if isinstance(value, Stateful):
        return id(value), value
    if kind is float or is_float_input(value):
        inputs.append(float(value))
        return float
    if isinstance(value, Frozen):  # `Module`'s metaclass makes `isinstance` slow
        inputs.append(value)
        layout, leaves = flatten(value)
        return Module, layout.signature or structure_of(layout), _leaf_keys(leaves)
    if isinstance(value, np.ndarray):
        inputs.append(value)
        return kind, value.shape, value.dtype
    if kind in (Param, RunningState):
        inputs.append(value)
        return kind, *_leaf_keys([value])[0]
    if kind is GradientsParams:
        inputs.append(value)
        forms = [(id, _gradient_key(grad)) for id, grad in value._tensors.items()]
        return kind, forms, value._weight is None, value._is_reduced
    if (items := trees.children(value)) is not None:
        if not isinstance(value, tuple):  # a replay may write to it
            inputs.append(value)
        keys = [describe(child, inputs) for child in items.values()]
        names = tuple(items), tuple(map(type, items)) if isinstance(value, dict) else ()
        return (kind, names), keys + list(map(snapshot, unwalked(value, items).values()))
    return identity(value)


class Relations(NamedTuple):
    """How the inputs of a call stand to one another."""

    aliases: Sequence[int]  # which are one object
    tape: object  # which are tracked, and which were computed from which
    ids: list[ParamId]


def relations(inputs: list[Any], is_nested: bool, is_open: bool) -> Relations:
    """`is_nested` says that some tensor is on more than one tape, which is slower to look at."""
    objects: list[object] = []
    tensors: list[Tensor] = []
    ids: list[ParamId] = []
    for value in inputs:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
        elif kind is float or kind is np.ndarray:
            continue
        elif isinstance(value, Frozen):
            layout, leaves = flatten(value)
            objects += leaves
            ids += layout._ids
            for leaf in leaves:
                tensors.append(leaf if type(leaf) is Tensor else leaf._value)
        elif kind is Param or kind is RunningState:
            tensors.append(value._value)
            ids.append(value._id)
        objects.append(value)
    return Relations(repeats(list(map(id, objects))), tapes.form(tensors, is_nested, is_open), ids)


def tensor_of(leaf: Any) -> Tensor:
    """The tensor that a module's leaf is or holds."""
    tensor: Tensor = leaf if type(leaf) is Tensor else leaf._value
    return tensor


def repeats(values: Sequence[int]) -> Sequence[int]:
    """The position at which each value first occurs, or nothing if they all differ."""
    if len(set(values)) == len(values):
        return ()
    first: dict[int, int] = {}
    return [first.setdefault(value, at) for at, value in enumerate(values)]


def difference(old: Any, new: Any) -> str:
    """The first thing in which two keys differ, for a person to read."""
    while type(old) is type(new) and type(old) in (list, tuple) and len(old) == len(new):
        if all(type(size) is int for size in old):
            break
        old, new = next((a, b) for a, b in zip(old, new) if a != b)
    return f"{str(old)[:80]} became {str(new)[:80]}"
