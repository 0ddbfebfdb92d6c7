"""What a traced function writes to objects that outlive it.

The writes really happen while tracing, so that the function sees them. They are then taken back,
and each replay makes them, the first one too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .containers import Contents, contents_of, is_same, refill
from .guards import NEVER
from .places import ABSENT, Place
from .script import Real, Script, Variable


@dataclass
class _Assignment:
    place: Place
    initial: Any
    is_counter: bool  # an int that has only been added to, and that nothing has read
    noted: Any = NEVER  # the latest value that the script stores
    confirmed: object = NEVER  # a counter's value after the function's own latest write

    def confirm(self) -> None:
        self.confirmed = self.place.get()


@dataclass
class _Log:
    items: list[object]
    initial_length: int
    confirmed: int  # its length after the function's own latest write
    noted: list[object] = field(default_factory=list)  # the items that the script adds

    def confirm(self) -> None:
        self.confirmed = len(self.items)


@dataclass
class Watched:
    """A container that went where it may be changed in any way."""

    container: Any
    initial: Contents
    expected: Contents  # what it holds, apart from the writes that are known
    is_refilled: bool = False  # whether a replay sets all its items

    @property
    def is_changed(self) -> bool:
        return self.is_refilled or not is_same(contents_of(self.container), self.initial)


class Writes:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._assignments: dict[Place, _Assignment] = {}
        # These are by the `id` of the object that is written.
        self._by_owner: dict[int, list[_Assignment]] = {}
        self._logs: dict[int, _Log] = {}
        self._steps: dict[int, list[Variable]] = {}  # those that no user's code has seen yet
        self.watched: dict[int, Watched] = {}
        self.disturbed: set[int] = set()  # another thread has written it meanwhile
        self.unconfirmed: list[_Assignment | _Log] = []  # what the present instruction writes
        self.is_noted = False  # whether the script has all writes so far

    def assign(self, place: Place) -> None:
        """The function is about to store a value in `place`, or to delete it."""
        write = self._assignment(place, is_counter=False)
        write.is_counter, write.noted = False, NEVER  # an effect may have replaced the noted value
        if place.get() is ABSENT:  # a new key goes to the end of its dict
            self._assignments[place] = self._assignments.pop(place)

    def count(self, place: Place) -> None:
        """The function is about to add to the int in `place`."""
        write = self._assignment(place, is_counter=True)
        self._check_counter(write)
        self.unconfirmed.append(write)

    def _assignment(self, place: Place, is_counter: bool) -> _Assignment:
        self.is_noted = False
        if place not in self._assignments:
            write = self._assignments[place] = _Assignment(place, place.get(), is_counter)
            self._by_owner.setdefault(id(place.owner), []).append(write)
            if is_counter:
                write.noted = write.confirmed = write.initial
        return self._assignments[place]

    def append(self, items: list[object]) -> None:
        """The function may be about to add to the end of a list."""
        log = self._logs.setdefault(id(items), _Log(items, len(items), len(items)))
        self._check_log(log)
        self.unconfirmed.append(log)
        self.is_noted = False

    def _check_counter(self, write: _Assignment) -> None:
        if write.is_counter and write.place.get() is not write.confirmed:
            self.disturbed.add(id(write.place.owner))

    def _check_log(self, log: _Log) -> None:
        if len(log.items) != log.confirmed and id(log.items) not in self.watched:
            self.disturbed.add(id(log.items))

    def watch(self, container: Any) -> Contents:
        """Returns what the container held before the trace."""
        if id(container) not in self.watched:
            initial = self._without_writes(container)
            self.watched[id(container)] = Watched(container, initial, initial)
        return self.watched[id(container)].initial

    def _without_writes(self, container: Any) -> Contents:
        contents: Any = contents_of(container)
        if log := self._logs.get(id(container)):
            del contents[log.initial_length :]
        for write in self._by_owner.get(id(container), ()):
            if write.initial is ABSENT:
                contents.pop(write.place.key, None)
            elif type(contents) is dict or write.place.key in range(len(contents)):
                contents[write.place.key] = write.initial
        return contents  # type: ignore[no-any-return]

    def is_assigned(self, place: Place) -> bool:
        """Whether the value in `place` is the function's own, whatever was there before."""
        return place in self._assignments and not self._assignments[place].is_counter

    def is_log(self, items: object) -> bool:
        return id(items) in self._logs

    def is_written(self, owner: object) -> bool:
        return id(owner) in self._logs or id(owner) in self._by_owner

    def value_before(self, place: Place, present: object) -> object:
        return self._assignments[place].initial if place in self._assignments else present

    def counters(self) -> list[Place]:
        return [place for place, write in self._assignments.items() if write.is_counter]

    def owners(self) -> set[int]:
        """The `id` of each object that a replay writes."""
        refilled = {key for key, watched in self.watched.items() if watched.is_refilled}
        return self._by_owner.keys() | self._logs.keys() | refilled

    def add_to_script(self, real: Real) -> None:
        """Make replays repeat, at this point, the writes since the last call."""
        for place, write in self._assignments.items():
            self._check_counter(write)
            value = place.get()
            if write.is_counter and type(value) is int and type(write.noted) is int:
                if value != write.noted:
                    self._add_step(place.owner, _add, place, value - write.noted)
            elif value is not write.noted:
                self._add_step(place.owner, type(place).set, place, real(value))
            write.noted = value
        for log in self._logs.values():
            self._check_log(log)
            items, added = self._script.hold(log.items), log.items[log.initial_length :]
            if not is_same(added[: len(log.noted)], log.noted):
                self._add_step(items, list.__delitem__, items, slice(-len(log.noted), None))
                log.noted = []
            if len(added) > len(log.noted):
                self._add_step(items, list.extend, items, real(tuple(added[len(log.noted) :])))
            log.noted = added
        self.is_noted = True

    def _add_step(self, owner: object, function: Callable[..., object], *args: object) -> None:
        self._steps.setdefault(id(owner), []).append(self._script.write(function, *args))

    def give_up_on_moved(self) -> list[Watched]:
        """The containers that were also changed in other ways than those known here, as by `sort`.

        Their writes are neither repeated nor taken back, unless they are then refilled.
        """
        moved = [
            watched
            for watched in self.watched.values()
            if not is_same(self._without_writes(watched.container), watched.expected)
        ]
        for watched in moved:
            key, watched.expected = id(watched.container), contents_of(watched.container)
            self._script.discard(set(self._steps.pop(key, [])))
            self._logs.pop(key, None)
            for write in self._by_owner.pop(key, []):
                del self._assignments[write.place]
        return moved

    def add_refill(self, watched: Watched, real: Real) -> None:
        """Make a replay give the container its present contents, whatever it then holds."""
        watched.is_refilled = True
        contents = self._script.pack(contents_of(watched.container), real)
        self._script.write(refill, self._script.hold(watched.container), contents)

    def keep_steps(self) -> None:
        """A user's code is about to see the writes so far, so they cannot be given up later."""
        self._steps = {}

    def take_back(self) -> None:
        """What another thread has added since the last `add_to_script` stays."""
        for place, write in reversed(list(self._assignments.items())):
            if write.is_counter and self.is_noted:
                _add(place, write.initial - write.noted)
            elif place.get() is not write.initial:
                place.set(write.initial)
            del self._assignments[place]
        for key, log in list(self._logs.items()):
            end = log.initial_length + len(log.noted) if self.is_noted else None
            list.__delitem__(log.items, slice(log.initial_length, end))
            del self._logs[key]
        self._by_owner = {}
        for watched in self.watched.values():
            if watched.is_refilled:
                refill(watched.container, watched.initial)
                watched.expected = watched.initial


# What the steps of a replay call


def _add(place: Place, amount: int) -> None:
    place.set(place.get() + amount)  # type: ignore[operator]
