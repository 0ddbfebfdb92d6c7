"""Progress on the screen: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..data import DataLoader
from .tally import Sums, means

_PLAIN_SECONDS = 10.0


def describe(values: Mapping[str, float]) -> str:
    return "  ".join(f"{k} {x}" if type(x) is int else f"{k} {x:.4g}" for k, x in values.items())


def _live_bar() -> Any:
    try:
        from rich import progress
    except ImportError:
        return None
    bar = progress.Progress(
        progress.TextColumn("{task.description}", style="bold"),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(compact=True),
        progress.TextColumn("{task.fields[metrics]}", markup=False),
        transient=True,
        refresh_per_second=4,
    )
    return bar if bar.console.is_interactive else None


def length_of(loader: DataLoader) -> int | None:
    """The batches in an epoch, or None for a stream."""
    try:
        return len(loader)
    except TypeError:
        return None


class Display:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._bar: Any = None

    def say(self, line: str) -> None:
        if self._is_shown:
            print(line, flush=True)

    @contextlib.contextmanager
    def phase(
        self, title: str, total: int | None, done: int = 0
    ) -> Iterator[Callable[[Sums], None]]:
        """One pass over a loader, with a function to call after each batch. Phases may nest."""
        shown_at = time.monotonic()

        def advance(sums: Sums) -> None:
            nonlocal done, shown_at
            done, now = done + 1, time.monotonic()
            if self._bar:
                self._bar.update(task, completed=done, metrics=describe(means(sums)))
            elif now - shown_at >= _PLAIN_SECONDS:
                shown_at, count = now, f"{done}/{total}" if total else done
                self.say(f"{title}  batch {count}  {describe(means(sums))}".rstrip())

        outer = self._bar
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_bar", outer)
            if not outer and self._is_shown and sys.stdout.isatty() and (bar := _live_bar()):
                self._bar = stack.enter_context(bar)
            if self._bar:
                task = self._bar.add_task(title, total=total, completed=done, metrics="")
            if outer:
                stack.callback(outer.remove_task, task)
            yield advance
