"""Watches the Python that really runs during a trace, with `sys.settrace`."""

from __future__ import annotations

import gc
import itertools
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any, TypeVar

from ..tensor.tracing import CaptureError
from . import origins
from .lookup import Lookup
from .origins import Origin
from .reads import HANDS_OVER, Reads
from .stack import Stack

Result = TypeVar("Result")
_HAND_OVER = ("Thread.start", "ThreadPoolExecutor.submit", "ProcessPoolExecutor.submit", "Queue.")


class Watcher:
    def __init__(self, reads: Reads) -> None:
        self.reads, self.lookup = reads, Lookup(reads)
        self._origins: dict[int, tuple[types.CodeType, Origin]] = {}  # by the `id` of the code
        self._stacks: dict[types.FrameType, Stack] = {}
        self._ignored: types.FrameType | None = None  # nothing is watched until this frame ends
        self._refusal: CaptureError | None = None

    def run(self, function: Callable[[], Result]) -> Result:
        """A debugger's or a coverage tool's trace function is set aside meanwhile.

        So is the garbage collector. It would run finalizers and callbacks at any moment, which are
        no part of the function, and no replay must wait for or repeat what they do.
        """
        previous, own, frame = sys.gettrace(), self._on_call, sys._getframe()
        # Python 3.12 reports instructions only if some frame asked for them before `settrace`.
        asked, frame.f_trace_opcodes = frame.f_trace_opcodes, True
        was_collecting, is_undisturbed = gc.isenabled(), False

        def restore() -> None:
            if sys.gettrace() in (own, None):  # else `breakpoint()` has taken over
                sys.settrace(previous)
            if was_collecting:  # only now, since a collection may start at once
                gc.enable()

        try:
            try:
                gc.disable()
                sys.settrace(own)
                result = function()
                is_undisturbed = sys.gettrace() is own and bool(self._origins)
            finally:
                restore()
        except Exception:
            if self._refusal is None or isinstance(sys.exception(), CaptureError):
                raise
        finally:
            restore()  # again, in case an interrupt has cut it short
            frame.f_trace_opcodes, self._stacks, self._ignored = asked, {}, None
            refusal, self._refusal = self._refusal, None
            del frame
        if refusal is not None:  # an `except` caught it, and then did what eager code would not
            raise refusal
        if not is_undisturbed:
            self.reads.use_once("a debugger is active")
        return result

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        if self._ignored is not None:
            return None
        code = frame.f_code
        if (known := self._origins.get(id(code))) is None:
            known = self._origins[id(code)] = code, origins.of_code(code, frame.f_globals)
        if (origin := known[1]) is Origin.RUDA:
            return None
        caller = self._caller(frame)
        if origin is Origin.LIBRARY and caller is None and not self._serves_outside(frame):
            return None
        frame.f_trace_lines = False
        is_opaque = caller is not None and caller.is_in_opaque_call
        if origin is Origin.LIBRARY and code.co_qualname.startswith(_HAND_OVER):
            self.reads.use_once(HANDS_OVER)
            is_opaque = True  # other threads share its state, which is never to be taken back
        if origin is Origin.IGNORED or is_opaque or _is_signal_handler(frame):
            self._ignored = frame
            return self._on_ignored
        self._stacks[frame] = Stack(self.lookup, frame, origin is Origin.LIBRARY)
        self.reads.run(code)
        frame.f_trace = self._on_event  # which Python 3.13 wants before the next line
        frame.f_trace_opcodes = True
        return self._on_event

    def _caller(self, frame: types.FrameType) -> Stack | None:
        return self._stacks.get(frame.f_back) if frame.f_back else None

    def _serves_outside(self, frame: types.FrameType) -> bool:
        """Whether a library's function that ruda calls is the user's, as a decorator's wrapper is,
        or is a method of an outside object."""
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        owner = frame.f_locals.get("self") if is_method else None
        return self.reads.knows(frame.f_code) or self.reads.is_outside(owner)

    def _on_ignored(self, frame: types.FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._ignored = None
        return self._on_ignored

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if (stack := self._stacks.get(frame)) is None:  # a generator that outlives the trace
            return None
        if event == "opcode":
            try:
                stack.step()
            except CaptureError as refusal:  # raising here would end the watching
                self._refusal = self._refusal or refusal
            except Exception as error:  # an odd object; to trace each call is slow, but right
                if any(_is_signal_handler(x) for x, _ in traceback.walk_tb(error.__traceback__)):
                    raise
                self.reads.use_once(f"{frame.f_code.co_qualname} could not be followed: {error!r}")
        elif event == "exception":
            stack.forget()
            if isinstance(argument[1], CaptureError):
                self._refusal = self._refusal or argument[1]
        elif event == "return":
            caller = self._caller(frame) if stack.is_returning else None
            self._stacks.pop(frame).forget()
            if caller is None or not caller.receive(frame.f_code, argument):
                self.reads.use(argument)
        return self._on_event


def _is_signal_handler(frame: types.FrameType) -> bool:
    """Only a handler is given a number, and then the very frame that it has interrupted."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[-2:]]
    pairs = itertools.pairwise(values)
    return any(type(number) is int and given is frame.f_back for number, given in pairs)
