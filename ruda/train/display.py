"""Progress on the screen: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from .metrics import Sums, means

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


class Display:
    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown

    def say(self, line: str) -> None:
        if self._is_shown:
            print(line, flush=True)

    @contextlib.contextmanager
    def phase(self, title: str, total: int) -> Iterator[None]:
        """One pass over a loader."""
        self._title, self._total, self._shown_at = title, total, time.monotonic()
        self._bar = _live_bar() if self._is_shown and sys.stdout.isatty() else None
        with self._bar or contextlib.nullcontext():
            self._task = self._bar.add_task(title, total=total, metrics="") if self._bar else None
            yield

    def advance(self, remaining: int, sums: Sums) -> None:
        done, now = self._total - remaining, time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=done, metrics=describe(means(sums)))
        elif now - self._shown_at >= _PLAIN_SECONDS:
            self._shown_at = now
            self.say(f"{self._title}  batch {done}/{self._total}  {describe(means(sums))}")
