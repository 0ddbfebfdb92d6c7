"""Checks at the start of a run that the monitor and the metrics will get values."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any

from ..data import DataLoader
from ..module import Module
from ..optim.options.donation import kept
from .evaluation import result_of, results_of, unmoved_random_stream
from .logs import Row
from .metrics import Metric
from .monitor import Monitor
from .ranks import Ranks
from .steps import OUTPUTS, Steps, Values


def no_outputs_error() -> ValueError:
    return ValueError(
        "Learner: metrics need the loss function to return a dict with 'loss', 'predictions' "
        "and 'targets'"
    )


class NameCheck:
    """Checks the first batch of one call of `fit`.

    Only a batch shows what the loss function returns. The function may count or collect what it
    sees, so it gets a call of its own only where the names cannot be known otherwise.
    """

    def __init__(
        self, monitor: Monitor, metrics: Mapping[str, Metric], steps: Steps, ranks: Ranks
    ) -> None:
        self._monitor, self._metrics, self._ranks = monitor, metrics, ranks
        self._measure = steps.measure_eagerly
        self.start({}, [])

    def start(self, loaders: Mapping[str, DataLoader], history: Sequence[Row]) -> None:
        known = [f"{split}_{name}" for split in loaders for name in ("loss", *self._metrics)]
        last = history[-1] if history else {}
        self._is_monitor_unknown = not self._monitor.is_among([*known, *last])
        self._are_outputs_unknown = not self._has_metrics(last)
        self._valid = loaders.get("valid")

    def before_batch(self, model: Module, batch: Any, size: int) -> None:
        if self._is_monitor_unknown:
            with unmoved_random_stream():  # and a copy has running statistics of its own
                values = result_of(self._measure, kept(model), batch, size, self._ranks)
            self._check(model, values)

    def after_batch(self, model: Module, values: Values | None) -> None:
        if self._are_outputs_unknown:
            self._check(model, values)

    def _check(self, model: Module, trained: Values | None) -> None:
        keys = self._keys("train", trained)
        if self._valid is not None:
            keys += [f"valid_{x}" for x in ("loss", *self._metrics) if f"train_{x}" in keys]
        if self._valid is not None and self._problem(keys):
            # A mean may be missing from some batches, so the search does not end with the first.
            results = results_of(self._measure, model.valid(), self._valid, self._ranks)
            with closing(results):
                for values in results:
                    keys = list(dict.fromkeys(keys + self._keys("valid", values)))
                    if not self._problem(keys):
                        break
        if problem := self._problem(keys):
            raise problem
        self._is_monitor_unknown = self._are_outputs_unknown = False

    def _has_metrics(self, keys: Collection[str]) -> bool:
        return all(f"train_{name}" in keys or f"valid_{name}" in keys for name in self._metrics)

    def _problem(self, keys: list[str]) -> ValueError | None:
        if not self._has_metrics(keys):
            return no_outputs_error()
        return None if self._monitor.is_among(keys) else self._monitor.missing_error(keys)

    def _keys(self, split: str, values: Values | None) -> list[str]:
        """What the log would show of one step of all ranks. One without samples has no values."""
        others = ("count", *OUTPUTS) if self._metrics else ("count",)
        names = [name for name in values or () if name not in others]
        if values and "predictions" in values:
            names += self._metrics
        return [f"{split}_{name}" for found in self._ranks.gather(names) for name in found]
