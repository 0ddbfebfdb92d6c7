"""The hooks through which `ruda.compile` and transforms see what a function does besides ops."""

from __future__ import annotations

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

if TYPE_CHECKING:
    from .dtypes import DType
    from .protocol import Backend
    from .shapes import Shape
    from .tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
ON_TAPE = "tensor that is on the tape"


class CaptureError(RuntimeError):
    """A compiled function did something that a replay could not repeat."""


class Placeholder:
    """Stands for a Python float whose value is known only when a plan runs."""

    __slots__ = ()


class Capture(Protocol):
    def translate(self, backend: Backend) -> Backend:
        """The tracing form of a backend that the function closed over."""

    def adopt(self, tensor: Tensor) -> Tensor:
        """A tensor that the function closed over, as a constant of the trace."""

    def check_owned(self, tensor: Tensor, what: str) -> None:
        """Raise if the function closed over this state instead of taking it as an argument."""

    def text_for(self, tensor: Tensor) -> str:
        """What stands for the `repr` of a traced tensor."""

    def placeholder(self) -> Placeholder:
        """A new float, for the result of an effect."""

    def call(self, function: Callable[..., Any], predict: Callable[..., Any], *args: Any) -> Any:
        """Record a call that every replay makes again."""


class LoopScope(ABC):
    """The capture under which `scan` traces one step, for all steps."""

    outer: Capture | None  # the one around it

    @abstractmethod
    def step_key(self, shape: Shape) -> list[Tensor]:
        """The two words of random keys that are new in each step."""

    @abstractmethod
    def destination(self, tensor: Tensor, backend: Backend) -> Backend:
        """Where `tensor` goes if it is moved to `backend`. A stand-in stays in its trace."""


def refused_in_scan(what: str) -> CaptureError:
    return CaptureError(
        f"scan traces its function once for all steps, so that cannot {what}. Use the carry, the "
        "outputs and where(), or write a Python loop"
    )


Pullback = Callable[[list["Tensor | None"]], Sequence[Any]]  # from all results to all inputs


class Level(Protocol):
    """One call of a transform such as `vmap`. Its decorator stands around the user's backend, and
    around those of the calls that it is in. `ruda/transforms/level.py` explains each method."""

    name: str
    is_loop: bool

    def joined(self, name: str, backends: Sequence[Backend]) -> Backend: ...
    def moved(self, tensor: Tensor, backend: Backend, dtype: DType) -> Tensor: ...
    def detached(self, tensor: Tensor) -> Tensor: ...
    def inner(self, tensor: Tensor) -> Tensor: ...
    def key(self, outside: Callable[[], list[Tensor]], shape: Shape) -> list[Tensor]: ...
    def note_effect(self) -> None: ...
    def with_pullback(
        self, results: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback
    ) -> list[Tensor]: ...


class _Current(threading.local):
    capture: Capture | None = None
    is_inlining = False  # see `inlined`
    levels: tuple[Level, ...] = ()  # from the outermost call


current = _Current()


@contextlib.contextmanager
def at_levels(levels: tuple[Level, ...]) -> Iterator[None]:
    before = current.levels
    try:
        current.levels = levels
        yield
    finally:
        current.levels = before


def effect(predict: Callable[..., Any], is_barrier: bool = False) -> Callable[[Function], Function]:
    """Mark a function that reads or changes state outside of tensors.

    A trace does not run it. `predict`, given the same arguments, returns a stand-in for the
    result, and each replay makes the real call. If it returns NotImplemented, the function is
    traced like any other.

    A replay makes the call as early as it can, so that more ops share a plan. A barrier waits for
    all the ops before it.
    """

    def decorate(function: Function) -> Function:
        if is_barrier:
            vars(function)["_is_barrier"] = True

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for level in current.levels:
                level.note_effect()
            if current.capture is None:
                return function(*args, **kwargs)
            return current.capture.call(function, predict, args, kwargs)

        vars(wrapper)["_under_trace"] = decorate
        return cast(Function, wrapper)

    return decorate


def traceable(function: Function) -> Function:
    """Mark a method of a `Stateful` that may run in a trace, since it reads only settings."""
    vars(function)["_under_trace"] = traceable
    return function


def refusing(function: Function) -> Function:
    """Mark a function that raises inside a trace, where it would run once and never again."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if current.capture is not None:
            name = function.__qualname__
            raise CaptureError(f"{name} cannot be captured; use it outside the compiled function")
        return function(*args, **kwargs)

    vars(wrapper)["_under_trace"] = refusing
    return cast(Function, wrapper)


def nothing(*args: Any, **kwargs: Any) -> None:
    """The prediction for an effect without a result."""


def a_float(*args: Any, **kwargs: Any) -> Any:
    """The prediction for an effect that returns a float."""
    assert current.capture is not None
    return current.capture.placeholder()


def captured_by(
    capture: Capture | None, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call a function under another capture than the present one."""
    before = current.capture
    try:
        current.capture = capture
        return function(*args, **kwargs)
    finally:
        current.capture = before


untraced = functools.partial(captured_by, None)  # on real tensors, even in the middle of a trace


def outside_loops(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function once, before the loop of any `scan` whose step is being traced."""
    outer = current.capture
    while isinstance(outer, LoopScope):
        outer = outer.outer
    return captured_by(outer, function, args, {})


def inlined(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function in place of tracing it. As in a trace, a compiled function that it calls is
    then a plain one, through which gradients pass."""
    was_inlining = current.is_inlining
    try:
        current.is_inlining = True
        return function(*args, **kwargs)
    finally:
        current.is_inlining = was_inlining
