"""What a traced function reads after an effect, such as a user's `step`, which ran in no trace.

The trace went on with the values from before the effect. So each replay compares these places
before and after it, and raises if the effect has changed one.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..tensor.tracing import CaptureError
from .guards import guard_of
from .places import Place
from .script import Script, Variable
from .snapshots import snapshot

CODE = (type, types.ModuleType, types.FunctionType, types.CodeType)


class Whole(Place):
    """All that a container or an array holds."""

    __slots__ = ()

    def __init__(self, owner: object, name: str) -> None:
        super().__init__(owner, None, name)
        self.get = functools.partial(snapshot, owner)


class Places(list[Place]):
    """An argument of a step, which is filled as the trace goes on."""


class _Check(NamedTuple):
    places: Places
    steps: tuple[Variable, Variable]


class LateReads:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._checks: list[_Check] = []  # one for each effect
        self._covered: dict[Place, int] = {}  # how many of the checks need not take it in any more
        self.follows_users_code = False
        self._after_users_code: dict[Place, object] = {}  # with the value at the first such read
        self.filled: set[Place] = set()  # by a library on first use, which may happen at any time

    def around(self, add_effect: Callable[[], Variable], runs_users_code: bool) -> Variable:
        places = Places()
        before = self._script.write(values_in, places)
        result = add_effect()
        after = self._script.write(check_unchanged, places, before)
        self._checks.append(_Check(places, (before, after)))
        self.follows_users_code |= runs_users_code
        return result

    def read(self, place: Place, value: object = None) -> None:
        # ruda's own effects swap no function or class.
        if self._checks and (self.follows_users_code or not issubclass(type(value), CODE)):
            for check in self._checks[self._covered.get(place, 0) :]:
                check.places.append(place)
            self._covered[place] = len(self._checks)
            if type(place) is not Whole:
                self.watch(place)

    def assign(self, place: Place) -> None:
        """What earlier effects left in this place no longer matters."""
        if self._checks:
            self._covered[place] = len(self._checks)

    def watch(self, place: Place) -> None:
        """The function may be about to change this in a way that is not taken back."""
        if self.follows_users_code and place not in self._after_users_code:
            self._after_users_code[place] = place.get()

    def finish(self, written: Collection[int]) -> None:
        """`written` has the `id` of each object whose changes a replay makes in their turn."""
        self._script.discard({x for check in self._checks if not check.places for x in check.steps})
        for place, value in self._after_users_code.items():
            is_in_order = id(place.owner) in written or place in self.filled
            if not is_in_order and not _holds(place, value):
                raise CaptureError(
                    f"the compiled function changes {place.name} in place after a step, which "
                    "runs only later. Change it before the step, in it, or outside the function"
                )


def _holds(place: Place, value: object) -> bool:
    if type(place) is Whole:
        return place.get() == value
    return place.get() is value or guard_of(place, value).holds()


# What the steps of a replay call


def values_in(places: Places) -> list[object]:
    return [place.get() for place in places]


def check_unchanged(places: Places, before: list[object]) -> None:
    for place, value in zip(places, before):
        if not _holds(place, value):
            raise CaptureError(
                f"the compiled function reads {place.name} after a call that changed it. "
                "Read it before that call, or outside the compiled function"
            )
