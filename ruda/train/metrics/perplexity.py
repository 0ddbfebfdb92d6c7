"""The perplexity of a language model."""

from __future__ import annotations

import math

import numpy as np

from ...nn import cross_entropy
from ...tensor import dtypes
from .base import Input, Metric, Part
from .inputs import Kind, check_ignore_index, read


class Perplexity(Metric):
    """exp of the mean cross-entropy over all targets.

    Shapes: logits [..., classes], integer targets [...]. The logits at a position are for the
    target at that position, so shift the tokens as you do for the loss.

    Args:
        ignore_index: a target that does not count, such as padding.
    """

    _mode = "min"

    def __init__(self, *, ignore_index: int | None = None) -> None:
        self._ignore_index = check_ignore_index("Perplexity", ignore_index)
        self._key = f"cross_entropy({self._ignore_index})"
        super().__init__()

    def _measure(self, predictions: Input, targets: Input) -> Part:
        batch = read(self._name, predictions, targets, self._ignore_index)
        if batch.kind is not Kind.SCORES:
            raise ValueError(
                "Perplexity: needs logits of shape [..., classes] for targets of shape [...]"
            )
        logits = batch.predictions.astype(dtypes.working(batch.predictions.dtype))
        losses = cross_entropy(logits, batch.target_tensor().squeeze(1), reduction="none").numpy()
        losses = losses[batch.kept[:, 0]]
        return {"form": batch.form, "sums": np.array([[losses.sum(dtype=np.float64), losses.size]])}

    def _compute(self, parts: list[Part]) -> float:
        total, count = parts[0]["sums"][0].tolist()
        with np.errstate(over="ignore"):
            return float(np.exp(total / count)) if count else math.nan
