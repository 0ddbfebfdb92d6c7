"""The value that decides which row of a run is the best, and when the run has stalled."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..optim import Optimizer, OptimizerAdaptor, PlateauLr
from .logs import SPLITS, Row
from .metrics import Metric


class Monitor:
    """`name` is that of a mean or a metric, as it was given or as the log shows it."""

    def __init__(
        self, name: str, mode: str | None, patience: int | None, metrics: Mapping[str, Metric]
    ) -> None:
        split, _, rest = str(name).partition("_")
        self._keys = [f"valid_{name}", f"train_{name}", *([name] if split in SPLITS else [])]
        modes = {"loss": "min"} | {key: metric._mode for key, metric in metrics.items()}
        mode = mode or modes.get(rest if split in SPLITS and name not in modes else name)
        if mode not in ("min", "max"):
            known = [key for key in modes if modes[key]]
            raise ValueError(
                f'Learner: say with mode="min" or "max" which {name!r} is better; '
                f"that is known only for {known}"
            )
        self.name, self.mode, self._patience = name, mode, patience

    def is_among(self, keys: Collection[str]) -> bool:
        return any(key in keys for key in self._keys)

    def missing_error(self, keys: Collection[str]) -> ValueError:
        shown = [key for key in dict.fromkeys(keys) if key.partition("_")[0] in SPLITS]
        names = list(dict.fromkeys(key.partition("_")[2] for key in shown))
        return ValueError(
            f"Learner: monitor is {self.name!r}, but the metrics are {names}, "
            f"which the log shows as {shown}"
        )

    def score(self, row: Row) -> float:
        return next((row[key] for key in self._keys if key in row), math.nan)

    def best(self, history: Sequence[Row]) -> int | None:
        """The position of the first row with the best finite score."""
        sign = 1 if self.mode == "min" else -1
        scores = [(sign * self.score(row), at) for at, row in enumerate(history)]
        return min((x for x in scores if math.isfinite(x[0])), default=(0, None))[1]

    def has_stalled(self, history: Sequence[Row]) -> bool:
        if self._patience is None:
            return False
        best = self.best(history)
        return len(history[0 if best is None else best + 1 :]) >= self._patience


def plateaus(lr: Any, optim: Optimizer) -> list[PlateauLr]:
    """Each one among the rate and the schedules of the optimizer's groups, once."""
    rates: list[Any] = [lr]
    if isinstance(optim, OptimizerAdaptor):
        rates += optim._groups.schedules.values()
    for rate in rates:
        rates += getattr(rate, "schedulers", ())
    return list({id(x): x for x in rates if isinstance(x, PlateauLr)}.values())
