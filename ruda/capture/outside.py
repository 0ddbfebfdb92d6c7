"""Keeps a trace's reads and writes of outside objects in order with its effects.

An effect, such as a user's `step`, really runs only in a replay, and may use the same objects.
"""

from __future__ import annotations

import gc
import types
from typing import NamedTuple

from ..tensor import Backend, Tensor
from ..tensor.tracing import CaptureError
from .arguments import Copy
from .guards import Guard, Guards, check_unchanged
from .places import Place
from .reads import Reads
from .script import Script, Variable
from .snapshots import items_of
from .trace import Scalar
from .writes import Real, Writes, refill

_CODE = (type, types.ModuleType, types.FunctionType, types.CodeType)


class _LateCheck(NamedTuple):
    key: Place | int
    guard: Guard
    step: Variable


class Outside:
    def __init__(self, script: Script, real: Real) -> None:
        self._script, self._real, self._writes = script, real, Writes(script)
        self.reads = Reads(self._writes)
        self.written: set[int] = set()  # the `id` of each outside object that a replay writes
        self._checks: list[_LateCheck] = []

    def add_writes(self) -> None:
        for place in self._writes.counters():
            if type(place.get()) is not int:  # so its step is not known exactly
                self.reads.depend_on(place, None)
                self._writes.assign(place)
        self._writes.add_to_script(self._real)

    def follow_effect(self) -> None:
        """Only a replay shows whether that effect changes what is read from now on."""
        self.reads.start_over()
        self.reads.on_guard = self._check_in_replay

    def _check_in_replay(self, key: Place | int, guard: Guard) -> None:
        is_own = key in self._writes.watched and self._holds_proxy(guard.get())
        if not is_own and not issubclass(type(guard.value), _CODE):
            self.add_writes()
            step = self._script.write(check_unchanged, guard)
            self._checks.append(_LateCheck(key, guard, step))

    def finish(self, copies: list[Copy], has_overrides: bool) -> None:
        """Refuse what the function changed in a way that no replay could put in its right order."""
        self.reads.check_generators()
        self.reads.guard_counters()
        for watched in self._writes.watched.values():
            if watched.is_changed:
                name = self.reads.name_of(watched.container)
                self.reads.use_once(f"it both reads and changes {name}")
        if self._writes.disturbed - self._writes.watched.keys():
            self.reads.use_once("another thread writes to its counter or log")
        # Other changes in place can stay as they are, since the trace serves only this call.
        for watched in self._writes.give_up_on_moved():
            if self._holds_proxy(watched.container):
                self._writes.add_refill(watched.container, self._real)
        self.written = self._writes.owners()
        for copied in copies:
            is_written = copied.is_changed or self.reads.is_changed(copied.original, self.written)
            if self.reads.is_outside(copied.original) and is_written:
                raise CaptureError(
                    f"the compiled function changes a {type(copied.original).__name__} that it has "
                    "both as an argument and from elsewhere. Reach it in only one of the two ways"
                )
        early = [x for x in self._checks if not self._is_replayed(x.key) and not x.guard.holds()]
        if early and has_overrides:
            raise CaptureError(
                f"the compiled function changes {early[0].guard.name} in place after a step, "
                "which runs only later. Change it before the step, in it, or outside the function"
            )
        self._script.discard({check.step for check in early})

    def _is_replayed(self, key: Place | int) -> bool:
        return self._writes.has(key) if isinstance(key, Place) else key in self.written

    def _holds_proxy(self, container: object) -> bool:
        queue, seen = [container], {id(container)}
        for value in queue:
            kind = type(value)
            if kind is Scalar or (type(value) is Tensor and value.backend.base._is_symbolic):
                return True
            is_old = self.reads.is_outside(value) and items_of(value) is None
            if not is_old and not issubclass(kind, (*_CODE, Tensor, Backend)):
                unseen = {id(x): x for x in gc.get_referents(value) if id(x) not in seen}
                seen |= unseen.keys()
                queue += unseen.values()
        return False

    def take_back(self) -> None:
        moved = self._writes.give_up_on_moved()
        self._writes.take_back()
        for container, initial in moved:
            if self._holds_proxy(container):
                if isinstance(initial, dict):
                    refill(container, tuple(initial), initial.values())
                else:
                    refill(container, None, initial)

    def guards(self) -> Guards:
        """Once the writes are taken back. A guard that fails already saw another kind of change."""
        guards = self.reads.guards(self.written)
        for guard in guards:
            if not guard.holds():
                self.reads.use_once(f"it both reads and changes {guard.name}")
        return Guards(guards, self.reads.flaw)
