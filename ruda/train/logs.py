"""Metrics on disk: JSON Lines, TensorBoard's events, and a plot."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..record.files import FilePath
from .extras import extra

Row = dict[str, Any]


class MetricsLog:
    """Appends to `metrics.jsonl` after its first `rows` lines. Later ones are of lost steps."""

    def __init__(self, folder: Path, rows: int, step: int, tensorboard: bool) -> None:
        self._board = None
        folder.mkdir(parents=True, exist_ok=True)
        if tensorboard:
            writer = extra("tensorboardX").SummaryWriter
            self._board = writer(str(folder / "tensorboard"), purge_step=step + 1)
        self._file = open(folder / "metrics.jsonl", "a+b")  # noqa: SIM115
        self._file.seek(0)
        lines = itertools.islice(self._file, rows)
        self._file.truncate(sum(len(line) for line in lines if line.endswith(b"\n")))

    def write(self, kind: str, row: Row) -> None:
        finite = {
            name: x if math.isfinite(x) else None for name, x in row.items()
        }  # JSON has no NaN
        self._file.write(json.dumps({"kind": kind, **finite}).encode() + b"\n")
        self._file.flush()
        if self._board:
            for name in row.keys() - {"epoch", "step"}:
                self._board.add_scalar(f"{kind}/{name}", row[name], row["step"])

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def plot(history: Sequence[Mapping[str, float]], path: FilePath) -> None:
    splits = ("train", "valid")
    keys = [key.partition("_") for row in history for key in row]
    names = list(dict.fromkeys(name for split, _, name in keys if split in splits))
    if not names:
        raise ValueError("Learner.plot: no epoch has finished yet; call fit first")
    # A bare Figure needs no display, and leaves pyplot's state alone.
    figure = extra("matplotlib.figure").Figure((4.5 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0]):
        for split in splits:
            if rows := [row for row in history if f"{split}_{name}" in row]:
                values = [row[f"{split}_{name}"] for row in rows]
                axes.plot([row["epoch"] for row in rows], values, marker=".", label=split)
        axes.set(title=name, xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=120)
