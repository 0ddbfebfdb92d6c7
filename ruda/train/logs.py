"""Metrics on disk: JSON Lines, TensorBoard's events, and a plot."""

from __future__ import annotations

import itertools
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from ..record.errors import attempting
from ..record.paths import FilePath, expanded, located
from .extras import extra

Row = dict[str, Any]
SPLITS = ("train", "valid")  # a value's key in a row is one of these, "_" and its name


class MetricsLog:
    """Appends to `metrics.jsonl` after its first `rows` lines. Later ones are of lost steps."""

    def __init__(self, folder: Path, rows: int, step: int, tensorboard: bool) -> None:
        folder = located(folder)
        path = folder / "metrics.jsonl"
        self._action = f"write {str(path)!r}"
        with ExitStack() as stack:
            self._board = None
            if tensorboard:
                self._board = stack.enter_context(closing(_Board(folder / "tensorboard", step)))
            with attempting(self._action):
                folder.mkdir(parents=True, exist_ok=True)
                self._file = stack.enter_context(open(path, "a+b"))
                self._file.seek(0)
                lines = itertools.islice(self._file, rows)
                self._file.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))
            self._open_files = stack.pop_all()

    def write(self, kind: str, row: Row) -> None:
        # JSON has no NaN.
        finite = {name: x if math.isfinite(x) else None for name, x in row.items()}
        with attempting(self._action):
            self._file.write(json.dumps({"kind": kind, **finite}).encode() + b"\n")
            self._file.flush()
        if self._board:
            self._board.write(kind, row)

    def close(self) -> None:
        with self._open_files, attempting(self._action):
            self._file.close()


class _Board:
    """TensorBoard's events after `step`, written by the caller's thread.

    `SummaryWriter` has a thread of its own, whose death on a full disk blocks the next writes.
    """

    def __init__(self, folder: Path, step: int) -> None:
        self._action = f"write TensorBoard's events in {str(folder)!r}"
        self._library = extra("tensorboardX")
        with attempting(self._action):
            folder.mkdir(parents=True, exist_ok=True)
            self._writer = self._library.event_file_writer.EventsWriter(str(folder / "events"))
        # A start makes TensorBoard drop the events of lost steps.
        self._add(step + 1, session_log={"status": "START"})

    def write(self, kind: str, row: Row) -> None:
        for name in row.keys() - {"epoch", "step"}:
            self._add(
                row["step"], summary=self._library.summary.scalar(f"{kind}/{name}", row[name])
            )

    def _add(self, step: int, **content: object) -> None:
        event = self._library.proto.event_pb2.Event(wall_time=time.time(), step=step, **content)
        with attempting(self._action):
            self._writer.write_event(event)
            self._writer.flush()

    def close(self) -> None:
        with attempting(self._action):
            self._writer.close()


def plot(history: Sequence[Mapping[str, float]], path: FilePath, over: str) -> None:
    keys = [key.partition("_") for row in history for key in row]
    names = list(dict.fromkeys(name for split, _, name in keys if split in SPLITS))
    if not names:
        raise ValueError("Learner.plot: no epoch has finished yet; call fit first")
    # A bare Figure needs no display, and leaves pyplot's state alone.
    figure = extra("matplotlib.figure").Figure((4.5 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0]):
        for split in SPLITS:
            if rows := [row for row in history if f"{split}_{name}" in row]:
                values = [row[f"{split}_{name}"] for row in rows]
                axes.plot([row[over] for row in rows], values, marker=".", label=split)
        axes.set(title=name, xlabel=over)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    with attempting(f"save the plot {str(path)!r}"):
        if isinstance(path, str | os.PathLike):  # matplotlib also takes an open file
            path = expanded(path)
            path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)
