"""A user's function of all predictions and targets, as a metric."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np

from ..outputs import joined, on_host
from .base import Input, Metric, Part

MetricFunction = Callable[[Any, Any], SupportsFloat]


class FunctionMetric(Metric):
    """Keeps every prediction and target, and calls `function` with them as NumPy arrays."""

    _mode = None

    def __init__(self, name: str, function: MetricFunction) -> None:
        self._key = "outputs"
        super().__init__()
        self._name, self._function = f"Learner: the metric {name!r}", function

    def _measure(self, predictions: Input, targets: Input) -> Part:
        return {
            "form": "outputs",
            "predictions": on_host("Learner", "'predictions'", predictions),
            "targets": on_host("Learner", "'targets'", targets),
        }

    def _compute(self, parts: list[Part]) -> float:
        inputs = [joined("Learner", [x[key] for x in parts]) for key in ("predictions", "targets")]
        try:
            result = self._function(*inputs)
        except Exception as error:
            error.add_note(
                f"{self._name} raised this. It gets (predictions, targets) as NumPy arrays, or as "
                "lists of rows if their batches differ in shape"
            )
            raise
        value = np.asarray(result)
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise TypeError(
                f"{self._name} must return one number, got {type(result).__name__} "
                f"of shape {value.shape}"
            )
        return float(value.item())
