"""The containers that a compiled function may take and return."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..module import Module
from ..module.fields import retuple
from ..optim import (
    ExponentialMovingAverage,
    GradientsAccumulator,
    LossScaler,
    LrScheduler,
    MultiGradientsParams,
    OptimizerAdaptor,
)

# Their state is reached only through effects, so a plan depends on just their identity.
STATEFUL = (
    OptimizerAdaptor,
    GradientsAccumulator,
    LrScheduler,
    LossScaler,
    ExponentialMovingAverage,
)


def take_apart(value: Any) -> tuple[Any, Sequence[Any]] | None:
    """A container's form and its children, or None for anything else."""
    if isinstance(value, list | tuple):
        return (type(value), len(value)), value
    if isinstance(value, dict):
        return (dict, tuple(value)), list(value.values())
    if type(value) is MultiGradientsParams:
        return (MultiGradientsParams, len(value.grads)), value.grads
    if dataclasses.is_dataclass(value) and not isinstance(value, (Module, type, *STATEFUL)):
        names = tuple(field.name for field in dataclasses.fields(value))
        return (type(value), names), [getattr(value, name) for name in names]
    return None


def put_together(form: Any, children: Sequence[Any]) -> Any:
    kind, names = form
    if isinstance(names, int):
        return retuple(kind, children)
    if kind is dict:
        return dict(zip(names, children))
    result = object.__new__(kind)
    for name, child in zip(names, children):
        object.__setattr__(result, name, child)
    return result


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    parts = take_apart(value)
    if parts is None:
        return function(value)
    return put_together(parts[0], [map_leaves(function, child) for child in parts[1]])


def leaves_of(value: Any) -> Iterator[Any]:
    parts = take_apart(value)
    if parts is None:
        yield value
    for child in parts[1] if parts else ():
        yield from leaves_of(child)
