"""`compile`: trace a function once for each signature, and replay it from then on."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from ..module import Module
from ..tensor import tracing
from ..tensor.observer import thread
from ..tensor.tracing import CaptureError
from . import untraced
from .replay import Replay
from .signature import describe, difference
from .tracer import trace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
MOST_PLANS, MOST_PLANS_ALIKE = 320, 16  # in all, and for arguments of the same shapes
QUIET_PLANS, QUIET_STREAK = 5, 50
# A replay is compared with a new trace on its second call, and then ever more rarely. Once two
# traces have differed for no visible reason, the next replay must pass more comparisons in a row.
CHECK_GROWTH, PROBATION = 4, 16
LATE_CHECK = 511  # the next after the second call, where there are replays for many shapes


class RetraceWarning(UserWarning):
    """A compiled function keeps being traced again, which is slower than not compiling it."""


class Compiled(Generic[Arguments, Result]):
    """What `compile` returns. `traces` counts the traces that gave a new plan."""

    def __init__(self, function: Callable[Arguments, Result], enabled: bool, check: bool) -> None:
        if not callable(function) or isinstance(function, Module):
            raise TypeError(
                f"compile: expected a function, got {type(function).__name__}; a module must be "
                "an argument, as in compile(lambda model, x: model(x))"
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._check, self.traces = function, check, 0
        self._enabled = enabled and os.environ.get("RUDA_COMPILE") != "0"
        self._replays: list[Replay] = []  # the latest first
        self._streak = 0  # the calls in a row that were traced
        self._is_closed = False  # whether any trace was; see `tapes`
        self._keeps_activations = False  # for a backward pass, once one has come through
        self._next_warning, self._budget = QUIET_PLANS, untraced.Budget()

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        is_watched = thread.observers and any(x.needs_eager for x in thread.observers)
        is_inner = tracing.current.capture is not None or tracing.current.is_inlining
        if not self._enabled or is_watched or is_inner or tracing.current.levels:
            return self._function(*args, **kwargs)
        inputs: list[Any] = []
        key = [describe(value, inputs) for value in (*args, *kwargs.values())]
        key.append(tuple(kwargs))
        replays, found = self._replays, None
        shapes = untraced.shapes_of(inputs) if self._budget.is_in_force else None
        for replay in replays:
            if (
                (shapes is None or replay.shapes == shapes)
                and replay.key == key
                and replay.mismatch(inputs) is None
            ):
                found = replay
                break
        if found is None or found.calls >= found.next_check or self._check:
            if self._runs_untraced(inputs, is_new=found is None):
                return cast(Result, untraced.run(self._function, args, kwargs, self._is_closed))
            found = self._trace(found, key, inputs, args, kwargs)
        else:
            self._budget.credit += 1
            self._streak, found.is_unchecked = 0, True
            if found is not replays[0]:
                self._replays = [found, *(x for x in replays if x is not found)]
        found.calls += 1
        if found.needs_eager:
            return cast(Result, untraced.run(self._function, args, kwargs, is_closed=False))
        result: Result = found.run(*inputs)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where it has taken its function's, as a decorator does. Plans are not kept."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Compiled, (self._function, self._enabled, self._check))

    def explain(self) -> str:
        """The latest replay as text: its Python, and the kernels of each plan."""
        if not self._replays:
            return "not traced yet" if self._enabled else "compilation is switched off"
        plans = [f"plan_{number}: {plan}" for number, plan in enumerate(self._replays[0].fused)]
        lines = self._replays[0].source.splitlines()
        return "\n".join([*(x if len(x) <= 100 else x[:97] + "..." for x in lines), "", *plans])

    def _runs_untraced(self, inputs: list[Any], is_new: bool) -> bool:
        if self._check or (self._is_closed and not untraced.can_run(inputs)):
            return False
        return not self._budget.allows_trace(untraced.shapes_of(inputs), is_new)

    def _trace(
        self, expected: Replay | None, key: list[Any], inputs: list[Any], args: Any, kwargs: Any
    ) -> Replay:
        """A new replay. `expected` is one whose guards hold, which it must then agree with."""
        traced = trace(self._function, args, kwargs, self._keeps_activations)
        self._is_closed |= not traced.is_open
        if traced.backward is not None:
            traced.backward.on_use = self._keep_activations
        alike = [replay for replay in self._replays if replay.key == key]
        new = Replay(key, inputs, traced, alike, self._check)
        twins = [old for old in alike if old.fingerprint.plan == new.fingerprint.plan]
        cause = self._cause(key, inputs, len(args), kwargs) if expected is None else _UNSEEN
        # One that was good for a single call stays for its kernels, until another has them.
        others = [x for x in self._replays if x is not expected and not (x.is_spent and x in twins)]
        if expected is None:
            self._streak += 1
        elif expected.is_outdated:
            twins.append(expected)  # to the caller it is the same plan
        else:
            self._replays = others
            self._compare(expected, new)
        same_shapes = [x for x in others if x.shapes == new.shapes]
        dropped = same_shapes[MOST_PLANS_ALIKE - 1 :]
        self._replays = [new, *(x for x in others if x not in dropped)][:MOST_PLANS]
        self.traces += 0 if twins else 1
        if self._budget.is_in_force and not same_shapes and not twins:  # it has been paid for
            self._next_warning += 1
        if self.traces > self._next_warning or self._streak == QUIET_STREAK:
            self._next_warning = max(self._next_warning, 2 * self.traces - 2)
            warnings.warn(
                f"{getattr(self, '__name__', 'a compiled function')} keeps being traced again, "
                f"which is slow: {cause}",
                RetraceWarning,
                stacklevel=3,
            )
        return new

    def _keep_activations(self) -> None:
        """A gradient has come through, so from now on none is computed twice."""
        if not self._keeps_activations:
            self._keeps_activations = True
            for replay in self._replays:
                if replay.backward is not None:
                    replay.is_outdated, replay.next_check = True, 0

    def _compare(self, old: Replay, new: Replay) -> None:
        """The safety net under the guards. It also sets when `new` is to be checked in its turn."""
        if old.fingerprint.whole == new.fingerprint.whole:
            new.calls, new.probation, self._streak = old.calls, old.probation, 0
            is_trusted = new.calls >= new.probation
            later = max(new.calls * CHECK_GROWTH + 3, LATE_CHECK if self._budget.is_in_force else 0)
            new.next_check = later if is_trusted else new.calls
        elif old.fingerprint.plan != new.fingerprint.plan and (old.is_unchecked or self._check):
            raise CaptureError(
                "for the same kind of arguments the function now does something else, so earlier "
                "calls may have been stale. It reads a value whose changes compile cannot see, "
                "such as the time or a file: pass that as an argument"
            )
        else:
            new.probation = PROBATION
            self._streak += 1

    def _cause(self, key: list[Any], inputs: list[Any], count: int, kwargs: Any) -> str:
        """Why the latest replay does not serve this call, and what to do about it."""
        if not self._replays:
            return ""
        if (latest := next((x for x in self._replays if x.key == key), None)) is not None:
            return f"{latest.mismatch(inputs)}. {_ADVICE}"
        names = [*_names(self._function, count), *kwargs]
        changes = [x for x in zip(names, self._replays[0].key, key) if x[1] != x[2]]
        cause = "the arguments changed"
        if changes and len(key) == len(self._replays[0].key):
            cause = f"in the argument {changes[0][0]}, {difference(*changes[0][1:])}"
        return f"{cause}. {_ADVICE}"


_ADVICE = "Pass what changes as a float or a tensor argument"
_UNSEEN = f"two traces differed, though nothing that compile can see had changed. {_ADVICE}"


def _names(function: Any, count: int) -> list[str]:
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:  # some built-in functions have none
        names = []
    return [names[at] if at < len(names) else f"number {at}" for at in range(count)]


@overload
def compile(
    function: Callable[Arguments, Result], *, enabled: bool = True, check: bool = False
) -> Compiled[Arguments, Result]: ...
@overload
def compile(
    *, enabled: bool = True, check: bool = False
) -> Callable[[Callable[Arguments, Result]], Compiled[Arguments, Result]]: ...
def compile(function: Any = None, *, enabled: bool = True, check: bool = False) -> Any:
    """A faster form of `function`, such as a whole training step. Also works as a decorator.

    Modules, tensors, arrays and floats among the arguments are inputs. Anything else, and every
    shape and dtype, selects a plan. `enabled=False` or `RUDA_COMPILE=0` runs the function as it
    is, and `check=True` compares every replay with eager execution.
    """
    if function is None:
        return functools.partial(Compiled, enabled=enabled, check=check)
    return Compiled(function, enabled, check)
