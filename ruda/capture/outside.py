"""Keeps a trace's reads and writes of outside objects in order with its effects.

An effect, such as a user's `step`, really runs only in a replay, and may use the same objects.
"""

from __future__ import annotations

import types
from typing import NamedTuple

from ..tensor.tracing import CaptureError
from .arguments import Copy
from .guards import Guard, Guards, check_unchanged
from .places import Place
from .reads import Reads
from .script import Script, Variable
from .writes import Real, Writes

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
        for place in self._writes.miscounted():
            self.reads.depend_on(place, None)
            self._writes.assign(place)
        self._writes.add_to_script(self._real)

    def follow_effect(self) -> None:
        """Only a replay shows whether that effect changes what is read from now on."""
        self.reads.start_over()
        self.reads.on_guard = self._check_in_replay

    def _check_in_replay(self, key: Place | int, guard: Guard) -> None:
        if not issubclass(type(guard.value), _CODE):
            self._writes.add_to_script(self._real)
            step = self._script.write(check_unchanged, guard)
            self._checks.append(_LateCheck(key, guard, step))

    def finish(self, copies: list[Copy], has_overrides: bool) -> None:
        """Refuse what the function changed in a way that no replay could put in its right order."""
        self.reads.check_generators()
        self._leave_lists()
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

    def _leave_lists(self) -> None:
        for items in self.reads.lists_used_whole():
            if self._writes.leave(items):
                self.reads.use_once(f"it both reads and changes {self.reads.name_of(items)}")

    def take_back(self) -> None:
        self._leave_lists()
        self._writes.take_back()

    def guards(self) -> Guards:
        """Once the writes are taken back. A guard that fails already saw another kind of change."""
        guards = self.reads.guards(self.written)
        for guard in guards:
            if not guard.holds():
                self.reads.use_once(f"it both reads and changes {guard.name}")
        return Guards(guards, self.reads.flaw)
