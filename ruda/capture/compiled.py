"""`compile`: trace a function once for each signature, and replay it from then on."""

from __future__ import annotations

import builtins
import functools
import gc
import inspect
import os
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from .. import trees
from ..module import Module, Param, RunningState
from ..module.walker import flatten
from ..tensor import Backend, Tensor, tracing
from ..tensor.observer import thread
from ..tensor.tracing import CaptureError
from . import checking
from .attributes import has_plain_state
from .capture import Capture
from .guards import Guards
from .script import Script
from .signature import describe, difference, sharing
from .trace import ESCAPED

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
MOST_PLANS, QUIET_TRACES = 16, 5


class RetraceWarning(UserWarning):
    """A compiled function keeps being traced again, which is slower than not compiling it."""


class _Replay:
    def __init__(self, key: Any, guards: Guards, script: Script, check: bool) -> None:
        self.key, self.guards, self.script = key, guards, script
        self.source, names = script.source()
        self.fused = [segment.device._fuse(segment) for segment in script.segments]
        for number, (segment, fused) in enumerate(zip(script.segments, self.fused)):
            # A segment may take no tensor at all, so this one shows it where it runs.
            anchor = Tensor.zeros((), segment.device)
            plan = functools.partial(fused, anchor)
            names[f"plan_{number}"] = checking.checked(segment, plan, anchor) if check else plan
        exec(builtins.compile(self.source, "<ruda.compile>", "exec"), names)
        self.run = names["replay"]


class Compiled(Generic[Arguments, Result]):
    """What `compile` returns. `traces` counts how often it has traced the function."""

    def __init__(self, function: Callable[Arguments, Result], enabled: bool, check: bool) -> None:
        if not callable(function) or isinstance(function, Module):
            raise TypeError(
                f"compile: expected a function, got {type(function).__name__}; a module must be "
                "an argument, as in compile(lambda model, x: model(x))"
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._check, self.traces = function, check, 0
        self._enabled = enabled and os.environ.get("RUDA_COMPILE") != "0"
        self._replays: list[_Replay] = []  # the latest first

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        is_watched = thread.observers and any(x.needs_eager for x in thread.observers)
        if not self._enabled or is_watched or tracing.current.capture is not None:
            return self._function(*args, **kwargs)
        inputs: list[Any] = []
        key = [describe(value, inputs) for value in (*args, *kwargs.values())]
        key += (tuple(kwargs), sharing(inputs))
        replays = self._replays
        for replay in replays:
            if replay.key == key and not replay.guards.changed():
                if self._check:
                    checking.check_same_trace(replay.script, self._trace(key, args, kwargs).script)
                break
        else:
            self._count_trace(key, args, kwargs)
            replay = self._trace(key, args, kwargs)
            self.traces += 1
        if not replays or replay is not replays[0]:
            self._replays = [replay, *(x for x in replays if x is not replay)][:MOST_PLANS]
        result: Result = replay.run(*inputs)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def explain(self) -> str:
        """The latest replay as text: its Python, and the kernels of each plan."""
        if not self._replays:
            return "not traced yet" if self._enabled else "compilation is switched off"
        plans = [f"plan_{number}: {plan}" for number, plan in enumerate(self._replays[0].fused)]
        lines = self._replays[0].source.splitlines()
        return "\n".join([*(x if len(x) <= 100 else x[:97] + "..." for x in lines), "", *plans])

    def _trace(self, key: Any, args: Any, kwargs: Any) -> _Replay:
        arguments, first_error = list(trees.nodes((args, kwargs))), None
        # A user's `step` may return or do something else than ruda's. If the function then fails on
        # the predicted result, a second trace goes through that `step`.
        while True:
            guards = Guards(self._function, arguments)
            backend = _first_backend([*arguments, *guards.values()])
            capture = Capture(backend, enters_overrides=first_error is not None)
            try:
                tracing.current.capture = capture
                self._run_on_proxies(capture, args, kwargs)
                break
            except Exception as error:
                if first_error is not None:
                    raise error from first_error
                can_retry = capture.overriders and all(map(has_plain_state, capture.overriders))
                if isinstance(error, CaptureError) or not can_retry:
                    raise
                first_error = error
            finally:
                tracing.current.capture = None
                capture.close()
        if capture.symbols.alive:
            gc.collect()
            if capture.symbols.alive:
                raise CaptureError(ESCAPED)
        guards.settle(capture.attributes.guards)
        return _Replay(key, guards, capture.script, self._check)

    def _run_on_proxies(self, capture: Capture, args: Any, kwargs: Any) -> None:
        """A function of its own, so that no proxy is left in a local variable afterwards."""
        args, kwargs = capture.argument((args, kwargs))
        capture.finish(self._function(*args, **kwargs))

    def _count_trace(self, key: Any, args: Any, kwargs: Any) -> None:
        if self.traces < QUIET_TRACES or self.traces % QUIET_TRACES:
            return
        latest, cause = self._replays[0], "the arguments changed"
        if latest.key == key:
            cause = f"the outer variable {latest.guards.changed()} changed"
        for name, old, new in zip([*_names(self._function, len(args)), *kwargs], latest.key, key):
            if old != new:
                cause = f"in the argument {name}, {difference(old, new)}"
        warnings.warn(
            f"{getattr(self, '__name__', 'a compiled function')} is being traced for time number "
            f"{self.traces + 1}: {cause}. Floats and tensors of one shape may change freely, so "
            "pass a changing number as a float argument, and pad batches to a few shapes",
            RetraceWarning,
            stacklevel=3,
        )


def _names(function: Any, count: int) -> list[str]:
    names = list(inspect.signature(function).parameters)
    return [names[at] if at < len(names) else f"number {at}" for at in range(count)]


def _first_backend(values: list[Any]) -> Backend | None:
    for value in values:
        for leaf in flatten(value)[1] if isinstance(value, Module) else [value]:
            if isinstance(leaf, Param | RunningState):
                leaf = leaf._value
            if isinstance(leaf, Tensor | Backend):
                return leaf.backend if isinstance(leaf, Tensor) else leaf
    return None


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
