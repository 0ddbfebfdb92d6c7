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

    A native function that raises an audit event, as `id` does, runs every audit hook, and those
    are Python code. Libraries install them, `filelock` among them. So only the first call may.
    """

    __slots__ = ()

    def add(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.append((function, *arguments))

    def keep_alive(self, *objects: Any) -> None:
        """Hold on to objects that a call knows only by their address."""
        self.append((len, objects))

    def add_job(self, run_each: Callable[..., Any], job: bytes, *arguments: Any) -> None:
        """Add to the one call `run_each(jobs, count, *arguments)`, which goes before all others.

        This is for a function of `ctypes`, whose call raises an audit event since Python 3.14.
        """
        if self and self[0][0] is run_each:
            self[0] = (run_each, self[0][1] + job, self[0][2] + 1, *arguments)
        else:
            self.insert(0, (run_each, job, 1, *arguments))

    def commit(self) -> None:
        list(starmap(call, self))
