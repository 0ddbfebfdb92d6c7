"""Several changes that happen together or not at all, even under Ctrl-C."""

from collections.abc import Callable
from itertools import starmap
from operator import call
from typing import Any


class Transaction(list[tuple[Any, ...]]):
    """Calls that are collected first, as (function, *arguments), and then made as one unit.

    Python raises an interrupt only between the instructions of Python code. `commit` is a loop in
    C, so if every function is native too (`setattr`, `dict.update`, a kernel), an interrupt comes
    before the first call or after the last. That holds for any signal, and needs no handler.
    """

    __slots__ = ()

    def add(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.append((function, *arguments))

    def keep_alive(self, *objects: Any) -> None:
        """Hold on to objects that a call knows only by their address."""
        self.append((id, objects))

    def commit(self) -> None:
        list(starmap(call, self))
