"""Runs a function once on proxies, and returns its script with the conditions for replaying it."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import trees
from ..autodiff.tape import Log, taping
from ..settings import is_built_in
from ..tensor import tracing
from ..tensor.random import key_log
from ..tensor.stateful import Stateful
from ..tensor.tracing import CaptureError
from .arguments import backend_in_sight
from .backward import Backward
from .capture import Capture
from .guards import Guards
from .script import Script
from .snapshots import PLAIN_KINDS
from .trace import ESCAPED
from .watcher import Watcher


class _StaleValueError(CaptureError):
    """Takes the place of an error that may come from a value that a step has not yet stored.

    Eager code may raise that error too, so each subclass is also of its kind.
    """

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return CaptureError, self.args


# By what code raises when it finds a value missing, or still None or 0.
_STALE_VALUE_ERRORS: dict[type, type] = {
    kind: type(CaptureError.__name__, (_StaleValueError, kind), {})
    for kind in (AttributeError, IndexError, KeyError, TypeError, ZeroDivisionError)
}


class Traced(NamedTuple):
    script: Script
    guards: Guards
    is_nested: bool  # whether an argument is on several tapes
    has_ids: bool  # whether the function may tell one parameter's id from another
    written: set[int]  # the `id` of each outside object that it writes
    written_arguments: list[int]  # the positions of the inputs that it writes
    reached: frozenset[int]  # if there are any, the `id` of each outside object
    compared: dict[int, object]  # the outside objects whose identity it tests, by their `id`
    is_open: bool  # see `tapes`
    needs_eager: bool  # since a backward pass of its own would have no second derivatives
    backward: Backward | None


class _NoBackwardError(CaptureError):
    """The function can be compiled, but its backward pass cannot."""


def trace(function: Callable[..., Any], args: Any, kwargs: Any, keeps_activations: bool) -> Traced:
    with key_log.using(None, None):  # a checkpoint around the call sees the replay's draws
        try:
            return _attempt(function, args, kwargs, keeps_activations, None)
        except _NoBackwardError as error:
            cause = str(error)
        return _attempt(function, args, kwargs, None, cause)


def _attempt(
    function: Callable[..., Any], args: Any, kwargs: Any, keeps: bool | None, cause: str | None
) -> Traced:
    """With a `cause`, the results get no backward pass."""
    given = (*args, *kwargs.values())
    array_backend = functools.cache(lambda: backend_in_sight(function, given))
    capture = Capture(array_backend, False, cause)
    try:
        traced = _trace(capture, function, args, kwargs, keeps)
    except CaptureError:
        raise
    except Exception as first_error:
        # A user's `step` may return or do something else than ruda's. If the function then fails
        # on the predicted result, a second trace goes through that `step`.
        if not capture.overriders or not all(map(_has_plain_state, capture.overriders)):
            if capture.last_host is None or type(first_error) not in _STALE_VALUE_ERRORS:
                raise
            raise _STALE_VALUE_ERRORS[type(first_error)](
                f"the compiled function raised {first_error!r} after a method of "
                f"{type(capture.last_host).__name__}, such as step, which runs your code only once "
                "the trace is done. If it uses what that code stores, read that outside it"
            ) from first_error
        capture = Capture(array_backend, True, cause)
        try:
            traced = _trace(capture, function, args, kwargs, None)
        except Exception as error:
            raise error from first_error
    if capture.symbols.is_any_alive:
        gc.collect()
        if capture.symbols.is_any_alive:
            raise CaptureError(ESCAPED)
    return traced


def _trace(
    capture: Capture, function: Callable[..., Any], args: Any, kwargs: Any, keeps: bool | None
) -> Traced:
    """`keeps` is whether to keep activations for a backward pass, or None to trace none."""
    outside, reads, made = capture.outside, capture.outside.reads, capture.made
    log, outer_log, backward = Log([], []), taping.log, None
    try:
        tracing.current.capture, taping.log = capture, log
        reads.take(function, "the function")
        proxies = capture.arguments((*args, *kwargs.values()))
        named = dict(zip(kwargs, proxies[len(args) :]))
        result = Watcher(reads).run(lambda: function(*proxies[: len(args)], **named))
        result = capture.hand_over(result)
        is_open, is_tracked = not log.roots and not capture.uses_state, capture.has_tracked_results
        if is_open and is_tracked and keeps is not None and not capture.is_nested:
            try:
                backward = Watcher(reads).run(functools.partial(capture.add_backward, keeps))
            except Exception as error:
                raise _NoBackwardError(str(error)) from None
        capture.finish(result)
        written_arguments = capture.written_arguments()
    finally:
        tracing.current.capture, taping.log = None, outer_log
        try:
            outside.take_back()
        except KeyboardInterrupt:  # no proxy may stay in the user's objects
            outside.take_back()
            raise
        capture.close()
    traced = Traced(
        capture.script,
        outside.guards(),
        capture.is_nested,
        reads.has_ids,
        outside.written,
        written_arguments,
        frozenset(map(id, reads.outside()) if written_arguments else ()),
        reads.compared(),
        is_open,
        is_open and is_tracked and capture.is_nested,
        backward,
    )
    if traced.guards.flaw is not None:
        made.keep_identities(outside.holds_proxy)
    return traced


def _has_plain_state(owner: Stateful, seen: tuple[int, ...] = ()) -> bool:
    """Whether it holds only constants and other such objects, so that a trace can be taken back."""

    def is_plain(value: object) -> bool:
        if isinstance(value, Stateful):
            return id(value) in seen or _has_plain_state(value, (*seen, id(owner)))
        parts = list((trees.children(value) or {}).values())
        if type(value) is tuple or (parts and all(isinstance(x, Stateful) for x in parts)):
            return all(map(is_plain, parts))
        return isinstance(value, PLAIN_KINDS) or callable(value) or is_built_in(type(value))

    return is_built_in(type(owner)) or all(map(is_plain, vars(owner).values()))
