"""The three kinds of function that run inside a kernel. Any other is called during translation."""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_OUTSIDE = "only a kernel can call this function"


class Intrinsic:
    """`emit(builder, *args)` writes its instructions. Integers arrive as 64-bit LLVM values."""

    def __init__(self, emit: Callable[..., Any]) -> None:
        self.emit = emit

    def __call__(self, *args: Any) -> Any:
        raise TypeError(_OUTSIDE)


class _Translated(Generic[Arguments, Result]):
    def __init__(self, body: Callable[Arguments, Result]) -> None:
        self.body = body

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        raise TypeError(_OUTSIDE)


class Inlined(_Translated[Arguments, Result]):
    """Its body is translated at each call."""


class Subroutine(_Translated[Arguments, None]):
    """A procedure of integers. It is translated once for each set of keyword arguments."""


def unrolled(count: int) -> range:
    """For a loop that is written out, since its length is known during translation."""
    return range(count)
