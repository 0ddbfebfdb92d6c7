"""What a traced function writes to objects that outlive it.

The writes really happen while tracing, so that the function sees them. They are then taken back,
and each replay makes them, the first one too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from .guards import NEVER
from .places import Place
from .script import Script, Variable
from .snapshots import snapshot

Real = Callable[[object], object]  # from a value in the trace to the same in a replay


@dataclass
class _Assignment:
    initial: object
    is_counter: bool  # an int that has only been added to, and that nothing has read
    noted: object = NEVER  # the latest value that the script stores
    noted_contents: object = NEVER


@dataclass
class _Log:
    items: list[object]
    initial_length: int
    noted_length: int


@dataclass
class Writes:
    script: Script
    _assignments: dict[Place, _Assignment] = field(default_factory=dict)
    _logs: dict[int, _Log] = field(default_factory=dict)
    # By the `id` of what they write.
    _steps: dict[int, list[Variable]] = field(default_factory=dict)

    def assign(self, place: Place) -> None:
        """The function is about to store a value in `place`, or to delete it."""
        self._assignments.setdefault(place, _Assignment(place.get(), False)).is_counter = False

    def count(self, place: Place) -> None:
        """The function is about to add to the int in `place`."""
        self._assignments.setdefault(place, _Assignment(place.get(), True, place.get()))

    def append(self, items: list[object]) -> None:
        """The function may be about to add to the end of a list."""
        self._logs.setdefault(id(items), _Log(items, len(items), len(items)))

    def is_assigned(self, place: Place) -> bool:
        """Whether the value in `place` is the function's own, whatever was there before."""
        return place in self._assignments and not self._assignments[place].is_counter

    def is_log(self, items: object) -> bool:
        return id(items) in self._logs

    def value_before(self, place: Place, present: object) -> object:
        return self._assignments[place].initial if place in self._assignments else present

    def miscounted(self) -> list[Place]:
        """The counters that are no longer ints, so that their step is not known exactly."""
        counters = (place for place, write in self._assignments.items() if write.is_counter)
        return [place for place in counters if type(place.get()) is not int]

    def has(self, place: Place) -> bool:
        return place in self._assignments

    def owners(self) -> set[int]:
        """The `id` of each object that was written."""
        return {id(place.owner) for place in self._assignments} | self._logs.keys()

    def add_to_script(self, real: Real) -> None:
        """Make replays repeat, at this point, the writes since the last call."""
        for place, write in self._assignments.items():
            value = place.get()
            if write.is_counter and type(value) is int and type(write.noted) is int:
                if value != write.noted:
                    self._add_step(place.owner, _add, place, value - write.noted)
            elif value is not write.noted or snapshot(value) != write.noted_contents:
                self._add_step(place.owner, type(place).set, place, real(value))
            write.noted, write.noted_contents = value, snapshot(value)
        for log in self._logs.values():
            if added := tuple(log.items[log.noted_length :]):
                self._add_step(log.items, list.extend, self.script.hold(log.items), real(added))
            log.noted_length = len(log.items)

    def _add_step(self, owner: object, function: Callable[..., object], *args: object) -> None:
        self._steps.setdefault(id(owner), []).append(self.script.write(function, *args))

    def leave(self, items: list[object]) -> bool:
        """Neither take back nor repeat the writes to a list, whose items may have moved.

        Returns whether there were any.
        """
        self.script.discard(set(self._steps.pop(id(items), [])))
        places = [place for place in self._assignments if place.owner is items]
        for place in places:
            del self._assignments[place]
        log = self._logs.pop(id(items), None)
        return bool(places) or (log is not None and len(items) != log.initial_length)

    def take_back(self) -> None:
        for place, write in reversed(self._assignments.items()):
            if place.get() is not write.initial:
                place.set(write.initial)
        for log in self._logs.values():
            del log.items[log.initial_length :]
        self._assignments, self._logs = {}, {}


def _add(place: Place, amount: int) -> None:
    place.set(place.get() + amount)  # type: ignore[operator]
