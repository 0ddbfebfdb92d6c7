"""Checks of settings, so that a bad one raises where it is given."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")


class Range(NamedTuple):
    """The numbers for which `holds` is true. `text` ends the sentence "it must be ..."."""

    text: str
    holds: Callable[[Any], bool]
    is_integer: bool = False


def at_least(least: int) -> Range:
    return Range(f"at least {least}", lambda x: x >= least, is_integer=True)


def between(low: float, high: float) -> Range:
    return Range(f"finite and in [{low}, {high}]", lambda x: low <= x <= high and math.isfinite(x))


POSITIVE = Range("a number above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Range("a number of at least 0", lambda x: 0 <= x < math.inf)
FRACTION = between(0, 1)
DECAY = Range("in [0, 1)", lambda x: 0 <= x < 1)
COUNT, WHOLE = at_least(1), at_least(0)
FLAG = (False, True)


def check_value(
    owner: str,
    name: str,
    value: Value,
    allowed: Range | tuple[Any, ...],
    wrong_type: type[Exception] = ValueError,
) -> Value:
    """`value`, if it is in the range or among the choices.

    Otherwise this raises ValueError, or `wrong_type` for what is not a number of the range's kind.
    """
    if not isinstance(allowed, Range):
        if value not in allowed:
            raise ValueError(f"{owner}: {name} must be one of {allowed}, got {value!r}")
        return value
    kind = numbers.Integral if allowed.is_integer else numbers.Real
    if not isinstance(value, kind) or isinstance(value, bool):
        wanted = "an integer" if allowed.is_integer else "a number"
        raise wrong_type(f"{owner}: {name} must be {wanted}, got {value!r}")
    if not allowed.holds(value):
        raise ValueError(f"{owner}: {name} must be {allowed.text}, got {value!r}")
    return value


def check(owner: object, **allowed: Range | tuple[Any, ...]) -> None:
    """Check each named attribute of `owner` against its range or its choices."""
    for name, values in allowed.items():
        check_value(type(owner).__name__, name, getattr(owner, name), values)
