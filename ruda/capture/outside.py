"""Keeps a trace's reads and writes of outside objects in order with its effects.

An effect, such as a user's `step`, really runs only in a replay, and may use the same objects.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator

from ..tensor import Backend, Tensor
from ..tensor.tracing import CaptureError
from .containers import contents_of, is_same
from .copies import Copy
from .guards import Guards
from .late import CODE, LateReads
from .reads import Reads
from .script import Real, Script, Variable
from .snapshots import items_of
from .trace import is_proxy
from .writes import Writes


class Outside:
    def __init__(self, script: Script, real: Real) -> None:
        self._real, self._writes, self._late = real, Writes(script), LateReads(script)
        self.reads = Reads(self._writes, self._late)
        self.written: set[int] = set()  # the `id` of each outside object that a replay writes
        self._held, self._is_finished = script.held, False

    def add_writes(self) -> None:
        for place in self._writes.counters():
            if type(place.get()) is not int:  # so its step is not known exactly
                self.reads.depend_on(place, None)
                self._writes.assign(place)
        self._writes.add_to_script(self._real)

    def add_effect(self, add: Callable[[], Variable], runs_users_code: bool) -> Variable:
        """Only a replay shows whether that effect changes what is read from now on."""
        if runs_users_code:
            for watched in self._writes.give_up_on_moved():
                self._writes.add_refill(watched, self._real)
            self._writes.keep_steps()
        self.reads.start_over()
        return self._late.around(add, runs_users_code)

    def finish(self, arguments: list[Copy]) -> None:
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
            if self._late.follows_users_code or self.holds_proxy(watched.container):
                self._writes.add_refill(watched, self._real)
        self.written = self._writes.owners()
        for copied in arguments:
            is_written = copied.is_changed or self.reads.is_changed(copied.original, self.written)
            if self.reads.is_outside(copied.original) and is_written:
                raise CaptureError(
                    f"the compiled function changes a {type(copied.original).__name__} that it has "
                    "both as an argument and from elsewhere. Reach it in only one of the two ways"
                )
        self._late.finish(self.written)
        self._is_finished = True

    @contextlib.contextmanager
    def only_reading(self) -> Iterator[None]:
        """After `finish`, for code that a replay does not run at once, as a backward pass."""
        flaw, watched = self.reads.flaw, self._writes.watched
        before = {key: contents_of(x.container) for key, x in watched.items()}
        try:
            yield
            self.reads.check_generators()
            is_changed = any(
                not is_same(contents_of(x.container), before.get(key, x.initial))
                for key, x in watched.items()
            )
            if is_changed or not self._writes.is_noted or self.reads.flaw != flaw:
                raise CaptureError("its backward pass changes an object outside of it")
        except Exception:  # no replay will follow, so every change is undone
            for x in watched.values():
                x.is_refilled = x.is_changed
            raise

    def holds_proxy(self, container: object) -> bool:
        queue, seen = [container], {id(container)}
        for value in queue:
            if is_proxy(value):
                return True
            items = items_of(value)
            is_old = self.reads.is_outside(value) and items is None
            if not is_old and not issubclass(type(value), (*CODE, Tensor, Backend)):
                # The collector does not list the keys of a dict that has only strings as keys.
                parts = [*gc.get_referents(value), *(items or ())]
                unseen = {id(x): x for x in parts if id(x) not in seen}
                seen.update(unseen)
                queue += unseen.values()
        return False

    def take_back(self) -> None:
        if not self._is_finished:  # no replay will follow, so every change is undone
            for watched in self._writes.give_up_on_moved():
                watched.is_refilled = True
        self._writes.take_back()

    def guards(self) -> Guards:
        """Once the writes are taken back. A guard that fails already saw another kind of change."""
        guards = self.reads.guards(self.written, self._held)
        for guard in guards:
            if not guard.holds():
                self.reads.use_once(f"it both reads and changes {guard.name}")
        return Guards(guards, self.reads.flaw)
