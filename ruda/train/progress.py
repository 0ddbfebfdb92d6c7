"""How far a run has come: the Learner's own part of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .logs import Row
from .metrics import Metric
from .ranks import Ranks
from .tally import Sums, Tally, merged

_FIELDS = {"step", "logged_rows", "history", "epoch_sums", "recent_sums"}
_OPTIONAL_FIELDS = {"rows_inside_epochs", "epoch_parts"}


def is_progress(data: object) -> bool:
    return isinstance(data, dict) and data.keys() - _OPTIONAL_FIELDS == _FIELDS


class Progress:
    def __init__(self, metrics: Mapping[str, Metric], ranks: Ranks) -> None:
        self._ranks = ranks
        self.step, self.epochs, self.logged_rows = 0, 0, 0
        self.history: list[Row] = []
        self.trained = Tally(metrics, ranks)
        self.recent_sums: Sums = {}  # since the last step row

    @property
    def last_row_step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def steps_in_epoch(self) -> int:
        earlier = (row["step"] for row in self.history if row["epoch"] <= self.epochs)
        return self.step - int(max(earlier, default=0))

    def to_data(self) -> dict[str, Any]:
        """Plain data with the totals of every rank, each of which makes this call."""
        data = {
            "step": self.step,
            "logged_rows": self.logged_rows,
            "history": self.history,
            "epoch_sums": self._ranks.gather(self.trained.sums),
            "recent_sums": self._ranks.gather(self.recent_sums),
        }
        if len(self.history) > self.epochs:
            data["rows_inside_epochs"] = len(self.history) - self.epochs
        if self.trained.parts:
            data["epoch_parts"] = self._ranks.gather(self.trained.parts)
        return data

    def load(self, data: Mapping[str, Any]) -> None:
        """Go to the `to_data` of any number of ranks."""
        self.trained.load(data["epoch_sums"], data.get("epoch_parts", []))
        self.recent_sums = merged(self._ranks.share(data["recent_sums"]))
        self.step, self.logged_rows = data["step"], data["logged_rows"]
        self.history = data["history"]
        self.epochs = len(self.history) - data.get("rows_inside_epochs", 0)
