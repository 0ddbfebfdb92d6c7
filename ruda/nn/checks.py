"""The checks that layers share. Every message starts with the layer's name."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from ..module import Param
from ..tensor import Tensor, dispatch
from ..tensor.shapes import Shape

Sizes: TypeAlias = int | Sequence[int]


def count(name: str, setting: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name}: {setting} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name}: {setting} must be at least {least}, got {value}")
    return int(value)


def per_axis(name: str, setting: str, value: Sizes, rank: int, least: int = 1) -> Shape:
    """One integer for each of `rank` axes."""
    values = value if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name}: {setting} must be one integer or {rank} of them, got {value}")
    return tuple(count(name, setting, item, least) for item in values)


def number(name: str, setting: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: {setting} must be a number, got {value!r}")
    if not (low <= float(value) <= high and math.isfinite(value)):
        raise ValueError(f"{name}: {setting} must be finite and in [{low}, {high}], got {value}")
    return float(value)


def choice(name: str, setting: str, value: Any, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name}: {setting} must be one of {options}, got {value!r}")
    return value


def divides(name: str, setting: str, part: int, other: str, whole: int) -> None:
    if whole % part:
        raise ValueError(f"{name}: {setting} = {part} must divide {other} = {whole}")


def floats(name: str, x: Any) -> Tensor:
    """`x` as a tensor of floats."""
    if dispatch.expect_tensor(name, x).dtype.kind != "f":
        (x,) = dispatch.promoted(name, (x,), floating=True)
    result: Tensor = x
    return result


def operands(name: str, x: Any, *others: Param | Tensor | None) -> list[Any]:
    """The input and the values of the others, on one backend and in one float dtype."""
    x = floats(name, x)
    values, alike = [x], True
    for other in others:
        value: Any = other.value if type(other) is Param else other
        if value is not None:
            dispatch.expect_tensor(name, value)
            alike = alike and value.dtype is x.dtype and value.backend is x.backend
        values.append(value)
    if alike:
        return values
    present = iter(dispatch.promoted(name, [value for value in values if value is not None]))
    return [None if value is None else next(present) for value in values]


def misfit(name: str, x: Tensor, *expected: Any, what: str = "input") -> ValueError:
    """The error for a tensor that does not have the `expected` axes."""
    axes = ", ".join("..." if axis is ... else str(axis) for axis in expected)
    return ValueError(f"{name}: expected {what} of shape ({axes}), got {x.shape}")


def shaped(name: str, x: Any, *expected: int | str, what: str = "input") -> Tensor:
    """`x`, which has the `expected` axes. A string stands for any size."""
    tensor = dispatch.expect_tensor(name, x)
    sizes = zip(tensor.shape, expected)
    if tensor.ndim != len(expected) or any(type(b) is int and a != b for a, b in sizes):
        raise misfit(name, tensor, *expected, what=what)
    return tensor


def last_axis(name: str, x: Any, size: int) -> Tensor:
    """`x`, which has `size` features on its last axis."""
    tensor = dispatch.expect_tensor(name, x)
    if tensor.shape[-1:] != (size,):
        raise misfit(name, tensor, ..., size)
    return tensor


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` itself."""
    sizes = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, other) for size, other in sizes)
