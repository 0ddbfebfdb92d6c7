"""Checks of settings, so that a bad one raises where it is given."""

import inspect
import math
import numbers
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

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
COUNT, WHOLE = at_least(1), at_least(0)

# For the fields of a dataclass that is `Checked`.
Positive = Annotated[float, POSITIVE]
NotNegative = Annotated[float, NOT_NEGATIVE]
Fraction = Annotated[float, FRACTION]
Decay = Annotated[float, Range("in [0, 1)", lambda x: 0 <= x < 1)]
Count = Annotated[int, COUNT]
Whole = Annotated[int, WHOLE]
Flag = Annotated[bool, (False, True)]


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


def is_built_in(code: Any) -> bool:
    """Whether a class or a function is ruda's own, and not a user's."""
    return str(code.__module__).startswith("ruda.")


class Checked:
    """A dataclass whose fields are `Annotated` with a range, or with a tuple of choices."""

    def __post_init__(self) -> None:
        own = [base for base in type(self).__mro__ if is_built_in(base)]
        for name, kind in (item for base in own for item in inspect.get_annotations(base).items()):
            if hasattr(kind, "__metadata__"):
                value, is_optional = getattr(self, name), type(None) in get_args(kind.__origin__)
                if value is not None or not is_optional:
                    check_value(type(self).__name__, name, value, kind.__metadata__[0])
