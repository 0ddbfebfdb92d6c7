"""Checks of settings, so that a bad one raises at construction."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple


class Range(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


POSITIVE = Range("a number above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Range("a number of at least 0", lambda x: 0 <= x < math.inf)
FRACTION = Range("in [0, 1]", lambda x: 0 <= x <= 1)
DECAY = Range("in [0, 1)", lambda x: 0 <= x < 1)
COUNT = Range("a whole number of at least 1", lambda x: hasattr(x, "__index__") and x >= 1)
WHOLE = Range("a whole number of at least 0", lambda x: hasattr(x, "__index__") and x >= 0)
FLAG = (False, True)


def check_value(owner: str, name: str, value: Any, allowed: Range | tuple[Any, ...]) -> None:
    if isinstance(allowed, Range):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and allowed.holds(value)):
            raise ValueError(f"{owner}: {name} must be {allowed.text}, got {value!r}")
    elif value not in allowed:
        raise ValueError(f"{owner}: {name} must be one of {allowed}, got {value!r}")


def check(owner: object, **allowed: Range | tuple[Any, ...]) -> None:
    """Check each named attribute of `owner` against its range or its choices."""
    for name, values in allowed.items():
        check_value(type(owner).__name__, name, getattr(owner, name), values)
