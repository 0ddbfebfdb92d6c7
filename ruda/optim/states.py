"""A rule's state as a tree of tensors, and as plain data."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..record import RecorderError
from ..tensor import Tensor

_TYPE = "@type"  # marks the dict that stands for a dataclass or a named tuple


def _fields(value: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def _with_fields(model: Any, fields: dict[str, Any]) -> Any:
    if isinstance(model, tuple):
        return type(model)(**fields)
    result = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def _map_children(function: Callable[[Any], Any], state: Any) -> Any:
    if (fields := _fields(state)) is not None:
        return _with_fields(state, _map_children(function, fields))
    if isinstance(state, dict):
        return {key: function(value) for key, value in state.items()}
    return type(state)(map(function, state)) if isinstance(state, list | tuple) else state


def map_tensors(function: Callable[[Any], Any], state: Any) -> Any:
    """The state with `function` applied to each tensor or array."""
    if isinstance(state, Tensor | np.ndarray):
        return function(state)
    return _map_children(lambda child: map_tensors(function, child), state)


def parts(state: Any) -> Iterator[Any]:
    """The state and everything in it."""
    yield state
    children = _fields(state) or state
    if isinstance(children, dict | list | tuple):
        for child in children.values() if isinstance(children, dict) else children:
            yield from parts(child)


def tensors_in(state: Any) -> list[Any]:
    return [part for part in parts(state) if isinstance(part, Tensor | np.ndarray)]


def to_plain(state: Any) -> Any:
    if (fields := _fields(state)) is not None:
        return {_TYPE: type(state).__name__, **to_plain(fields)}
    return state.numpy() if isinstance(state, Tensor) else _map_children(to_plain, state)


def from_plain(plain: Any, example: Callable[[], Any]) -> Any:
    """Undo `to_plain`. Classes are taken from an example state, since a file may name no code."""
    state = _map_children(lambda child: from_plain(child, example), plain)
    if not isinstance(state, dict) or _TYPE not in state:
        return state
    name = state.pop(_TYPE)
    for model in parts(example()):
        if type(model).__name__ == name and (_fields(model) or {}).keys() == state.keys():
            return _with_fields(model, state)
    raise RecorderError(f"the rule has no state of type {name!r} with the fields {list(state)}")
