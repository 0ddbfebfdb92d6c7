"""Sizes that are not fixed, with which one plan is made for many shapes.

A `Size` acts as the integer that it is now, and writes down the arithmetic that is done with it and
the outcome of each comparison. That gives a short function, which does the same for other sizes, or
finds that a comparison comes out otherwise. Any other use of a size fixes it at its present value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from .tracing import Placeholder

Function = TypeVar("Function", bound=Callable[..., Any])


class Formulas:
    """What has been done with some sizes, as lines of Python."""

    def __init__(self, values: Sequence[int]) -> None:
        self.arguments = [Size(self, f"a{at}", value) for at, value in enumerate(values)]
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # of the expressions so far
        self._constants: dict[str, object] = {}

    def define(self, expression: str, value: int) -> Size:
        if expression not in self._names:
            self._names[expression] = name = f"s{len(self._names)}"
            self._lines.append(f"{name} = {expression}")
        return Size(self, self._names[expression], value)

    def require(self, condition: str, outcome: bool) -> bool:
        if condition not in self._names:
            self._names[condition] = ""
            self._lines.append(f"if {'not ' * outcome}{condition}: return None")
        return outcome

    def text(self, value: Any) -> str:
        """The expression for a value that has sizes in it, in lists and tuples of any depth."""
        if type(value) is Size:
            return value.name
        if value is None or type(value) in (int, bool):
            return repr(value)
        if isinstance(value, list | tuple):
            items = "".join(f"{self.text(item)}, " for item in value)
            if type(value) in (list, tuple):
                return f"[{items}]" if type(value) is list else f"({items})"
            return f"{self.text(type(value))}({items})"
        self._constants[name := f"c{id(value)}"] = value
        return name

    def function(self, result: Any) -> Callable[..., Any]:
        """From other sizes to `result` for them, or to None if they would take another path."""
        header = f"def bind({', '.join(size.name for size in self.arguments)}):"
        lines, names = [header, *self._lines, f"return {self.text(result)}"], self._constants
        self._lines, self._names, self._constants = [], {}, {}  # caches may keep a size for long
        exec("\n    ".join(lines), names)
        return cast(Callable[..., Any], names["bind"])


def _value(x: Any) -> Any:
    return x.value if type(x) is Size else x


def _arithmetic(symbol: str, function: Callable[..., int], is_swapped: bool = False) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) not in (Size, int, bool):
            return function(other, int(self)) if is_swapped else function(int(self), other)
        if type(other) is int and symbol == "*" and other in (0, 1):
            return self if other else 0
        a, b = (other, self) if is_swapped else (self, other)
        return self.formulas.define(f"{a!r} {symbol} {b!r}", function(_value(a), _value(b)))

    return method


def _comparison(symbol: str, function: Callable[..., bool]) -> Any:
    def method(self: Size, other: Any) -> Any:
        if type(other) is Size and other.formulas is not self.formulas:
            return NotImplemented
        if type(other) is float and math.isinf(other):
            return function(0, other)
        if type(other) not in (Size, int, bool):
            return function(int(self), other) if hasattr(other, "__float__") else NotImplemented
        outcome = function(self.value, _value(other))
        if repr(self) == repr(other):
            return outcome
        return self.formulas.require(f"{self!r} {symbol} {other!r}", outcome)

    return method


class Size:
    __slots__ = ("formulas", "name", "value")

    def __init__(self, formulas: Formulas, name: str, value: int) -> None:
        self.formulas, self.name, self.value = formulas, name, value

    __add__ = __radd__ = _arithmetic("+", operator.add)
    __mul__ = __rmul__ = _arithmetic("*", operator.mul)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mod__, __rmod__ = _arithmetic("%", operator.mod), _arithmetic("%", operator.mod, True)
    __floordiv__ = _arithmetic("//", operator.floordiv)
    __rfloordiv__ = _arithmetic("//", operator.floordiv, True)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Size:
        return self.formulas.define(f"-{self.name}", -self.value)

    def __abs__(self) -> Size:
        return self.formulas.define(f"abs({self.name})", abs(self.value))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        self.formulas.require(f"{self.name} == {self.value}", True)
        return self.value

    def __hash__(self) -> int:
        """Not that of the integer, or a cache's entry for that one would fix this size."""
        return hash((id(self.formulas), self.value))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Span:
    """A `range` of such sizes."""

    start: int
    stop: int
    step: int

    @property
    def length(self) -> int:
        return max(-((self.start - self.stop) // self.step), 0)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Span | range):
            return NotImplemented
        return (self.start, self.stop, self.step) == (other.start, other.stop, other.step)

    def __hash__(self) -> int:
        return hash((self.start, self.stop, self.step))


@dataclass(frozen=True)
class FloatOfSize(Placeholder):
    size: Size


def as_float(size: int) -> float:
    """For use with a tensor. Unlike `float`, it does not fix the size."""
    given: object = size
    return cast(float, FloatOfSize(given)) if type(given) is Size else float(size)


def for_any_size(function: Function) -> Function:
    """Mark a function from integers to an integer, or to a tuple of them whose length is fixed.

    It is called again for other sizes, so the comparisons inside it may come out otherwise.
    """

    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        formulas = next((x.formulas for x in args if type(x) is Size), None)
        if formulas is None:
            return function(*args)
        result = function(*map(_value, args))
        whole = formulas.define(f"{formulas.text(function)}{formulas.text(args)}", result)
        if type(result) is not tuple:
            return whole
        return tuple(formulas.define(f"{whole!r}[{at}]", x) for at, x in enumerate(result))

    return cast(Function, wrapper)
