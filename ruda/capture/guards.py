"""What must be as it was during a trace, for a replay to be right."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .places import Place
from .snapshots import METHODS, PLAIN, snapshot

NEVER = object()  # equal to no value and to no snapshot


class Guard(NamedTuple):
    """Holds if `get()` is the very object `value`, or else has the snapshot `contents`."""

    name: str
    get: Callable[[], object]
    value: object
    contents: object = NEVER

    def holds(self) -> bool:
        now = self.get()
        return now is self.value or (self.contents is not NEVER and snapshot(now) == self.contents)


class Guards:
    """All the guards of a trace. With a `flaw`, which says why, it is good for one call only."""

    def __init__(self, guards: Iterable[Guard], flaw: str | None = None) -> None:
        self.flaw, self._guards = flaw, [] if flaw else list(guards)
        self._slow = [guard for guard in self._guards if guard.value is NEVER]
        quick = [guard for guard in self._guards if guard.value is not NEVER]
        self._getters, self._values = [x.get for x in quick], [x.value for x in quick]

    def broken(self) -> str | None:
        """Why the trace does not apply now, or None if it does."""
        is_same = all(map(operator.is_, map(operator.call, self._getters), self._values))
        for guard in self._slow if is_same else self._guards:
            if not guard.holds():
                return f"{guard.name} changed"
        return self.flaw


def guard_of(place: Place, value: object) -> Guard:
    """An equal number or tuple does as well as the same one."""
    parts = value if type(value) is tuple else [value]
    by_value = all(issubclass(type(x), (*PLAIN, *METHODS, np.generic, np.dtype)) for x in parts)
    return Guard(place.name, place.get, value, snapshot(value) if by_value else NEVER)
