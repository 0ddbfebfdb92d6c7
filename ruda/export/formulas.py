"""`Formula`: a number that depends on the dynamic axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

Column: TypeAlias = tuple[Any, ...]  # the value of one number in each trace
Size: TypeAlias = "int | Formula"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": min,
    "maximum": max,
    "power": math.pow,
    "log": math.log,
}


class NotFixed(Exception):
    """ONNX needs a fixed number where there is a formula."""


class Formula:
    """`function` of `operands`, or without a function the size of an axis of some tensor.

    It acts as a number does. Two are equal if they are so in every trace, and arithmetic whose
    result is the same in all of them gives a plain number. `key` tells how it is computed.
    """

    __slots__ = ("function", "key", "operands", "values")

    def __init__(self, values: Column, function: str = "", operands: Sequence[Any] = ()) -> None:
        self.values, self.function, self.operands = values, function, operands
        self.key: int = hash((function, *(x.key if type(x) is Formula else x for x in operands)))

    @property
    def is_float(self) -> bool:
        return type(self.values[0]) is float

    def __add__(self, other: Any) -> Any:
        return self if type(other) is int and other == 0 else applied("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return self if type(other) is int and other == 1 else applied("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self if type(other) is int and other == 0 else applied("subtract", self, other)

    def __rsub__(self, other: Any) -> Any:
        return applied("subtract", other, self)

    def __neg__(self) -> Any:
        return 0 - self

    def __floordiv__(self, other: Any) -> Any:
        return self if other == 1 else applied("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return applied("floor_divide", other, self)

    def __mod__(self, other: Any) -> Any:
        return applied("remainder", self, other)

    def __eq__(self, other: object) -> bool:
        return type(other) is Formula and self.values == other.values

    def __hash__(self) -> int:
        return hash(self.values)

    def _refuse(self, *_: object) -> NoReturn:
        raise NotFixed

    __index__ = __float__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def applied(function: str, *operands: Any) -> Any:
    """A formula, or a number if the result is the same in every trace."""
    count = next((len(x.values) for x in operands if type(x) is Formula), 1)
    columns = [x.values if type(x) is Formula else (x,) * count for x in operands]
    values = tuple(map(FUNCTIONS[function], *columns))
    return values[0] if len(set(values)) == 1 else Formula(values, function, operands)


def is_fixed(*numbers: object) -> bool:
    return Formula not in map(type, numbers)


def least(size: Size) -> int:
    """Its smallest value in any trace."""
    return int(min(size.values)) if isinstance(size, Formula) else size
