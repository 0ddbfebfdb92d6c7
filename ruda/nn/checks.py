"""The checks that layers share. Every message starts with the layer's name."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from ..module import Param
from ..settings import Range, at_least, between, check_value, is_built_in
from ..tensor import Tensor, dispatch, ops
from ..tensor.shapes import Shape
from .quantized_weight import QuantizedWeight

Value = TypeVar("Value")
Sizes: TypeAlias = int | Sequence[int]
Weight: TypeAlias = Param | Tensor | QuantizedWeight
_HOLDERS = {Param, QuantizedWeight}
tensor = dispatch.expect_tensor


class Setting(Generic[Value]):
    """A setting that is newer than its layer, whose subclasses and pickles may not know of it.

    In ruda's own classes it is a plain field. In a user's subclass, which may have a field of that
    name already, it has another name. As an attribute of the class, it yields to such a field.
    """

    def __init__(self, name: str, default: Value) -> None:
        self.name, self._default = name, default

    def field(self, layer: object) -> str:
        return self.name if is_built_in(type(layer)) else f"_ruda_{self.name}"

    def of(self, layer: object) -> Value:
        value: Value = vars(layer).get(self.field(layer), self._default)
        return value

    def set(self, layer: object, value: Value) -> None:
        setattr(layer, self.field(layer), value)

    def __get__(self, layer: object, owner: type | None = None) -> Any:
        return self if layer is None else self.of(layer)


def count(name: str, setting: str, value: Any, least: int = 1) -> int:
    return int(check_value(name, setting, value, at_least(least), TypeError))


def per_axis(name: str, setting: str, value: Sizes, rank: int, least: int = 1) -> Shape:
    """One integer for each of `rank` axes."""
    values = value if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name}: {setting} must be one integer or {rank} of them, got {value}")
    return tuple(count(name, setting, item, least) for item in values)


def number(name: str, setting: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    value = int(value) if isinstance(value, bool) else value  # `dropout=False` means none
    return float(check_value(name, setting, value, between(low, high), TypeError))


def flag(name: str, setting: str, value: Any) -> bool:
    return bool(check_value(name, setting, value, (False, True)))


def optional_index(name: str, setting: str, value: Any, size: int) -> int | None:
    """None, or a position below `size`. A negative one counts from the end."""
    allowed = Range(f"in [{-size}, {size})", lambda x: -size <= x < size, is_integer=True)
    return (
        None if value is None else int(check_value(name, setting, value, allowed, TypeError)) % size
    )


def choice(name: str, setting: str, value: Any, *options: str) -> str:
    return options[options.index(check_value(name, setting, value, options))]


def activation(name: str, setting: str, value: Any) -> Callable[[Tensor], Tensor]:
    if not callable(value) or isinstance(value, type):
        raise TypeError(f"{name}: {setting} must be, say, nn.relu, got {value!r}")
    function: Callable[[Tensor], Tensor] = value
    return function


def divides(name: str, setting: str, part: int, other: str, whole: int) -> None:
    if whole % part:
        raise ValueError(f"{name}: {setting} = {part} must divide {other} = {whole}")


def floats(name: str, x: Any) -> Tensor:
    """`x` as a tensor of floats."""
    if type(x) is not Tensor or x.dtype.kind != "f":
        (x,) = dispatch.promoted(name, (tensor(name, x),), floating=True)
    result: Tensor = x
    return result


def operands(name: str, x: Any, *others: Weight | None, is_product: bool = False) -> list[Any]:
    """The input and the values of the others, on one backend and in one float dtype. For a product,
    a convolution or attention, that is the dtype which `Autocast` chooses."""
    x, op = floats(name, x), ops.CONTRACT if is_product else None
    values, alike = [x], op is None or x.backend._dtype_for(op, x.dtype) is x.dtype
    holders: Sequence[Any] = others
    for other in holders:
        value = other.value if type(other) in _HOLDERS else other
        if type(value) is Tensor:
            alike = alike and value.dtype is x.dtype and value.backend is x.backend
        elif value is not None:
            tensor(name, value)
        values.append(value)
    if alike:
        return values
    present = iter(dispatch.promoted(name, [value for value in values if value is not None], op=op))
    return [None if value is None else next(present) for value in values]


def shape_error(name: str, x: Tensor, *expected: Any, what: str = "input") -> ValueError:
    """The error for a tensor that does not have the `expected` axes."""
    axes = ", ".join("..." if axis is ... else str(axis) for axis in expected)
    return ValueError(f"{name}: expected {what} of shape ({axes}), got {x.shape}")


def shaped(name: str, x: Any, *expected: int | str, what: str = "input") -> Tensor:
    """`x`, which has the `expected` axes. A string stands for any size."""
    given = tensor(name, x)
    sizes = zip(given.shape, expected)
    if given.ndim != len(expected) or any(type(b) is int and a != b for a, b in sizes):
        raise shape_error(name, given, *expected, what=what)
    return given


def last_axis(name: str, x: Any, size: int) -> Tensor:
    """`x`, which has `size` features on its last axis."""
    given = tensor(name, x)
    if given.shape[-1:] != (size,):
        raise shape_error(name, given, ..., size)
    return given


def broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` itself."""
    sizes = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, other) for size, other in sizes)


def given(**options: Any) -> dict[str, Any]:
    """Those that are not None. A user's layer or override may not take the others."""
    return {name: value for name, value in options.items() if value is not None}
