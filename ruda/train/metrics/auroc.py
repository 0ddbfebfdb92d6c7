"""The area under the ROC curve, from every score and not from bins."""

from __future__ import annotations

import math

import numpy as np

from ...settings import check_value
from ...tensor import dtypes
from ...tensor.protocol import Array
from ..outputs import host_array
from .base import Input, Metric, Part
from .inputs import Kind, check_ignore_index, read

_SUM_TOLERANCE = 0.01  # probabilities in bfloat16 sum to 1 no more closely


class Auroc(Metric):
    """The chance that a positive has a higher score than a negative, with a tie counting half.

    Several classes are each ranked against the rest by their probability. A class or label
    without positives or without negatives has no curve, and is left out. It keeps every score.

    Args:
        average: "macro" is the mean over the classes or labels, "weighted" weights them by their
            positives, and "micro" ranks all their scores together.
        ignore_index: a target that does not count, such as padding.
    """

    def __init__(self, average: str = "macro", *, ignore_index: int | None = None) -> None:
        self._average = check_value("Auroc", "average", average, ("macro", "micro", "weighted"))
        self._ignore_index = check_ignore_index("Auroc", ignore_index)
        self._key = f"scores({self._ignore_index})"
        super().__init__()

    def _measure(self, predictions: Input, targets: Input) -> Part:
        batch = read(self._name, predictions, targets, self._ignore_index)
        if not dtypes.is_float(batch.predictions.dtype):
            raise TypeError(
                f"Auroc: needs logits or probabilities, got {batch.predictions.dtype} predictions; "
                "pass the scores, before any argmax or threshold"
            )
        rows, width = batch.kept.any(-1), batch.predictions.shape[1]
        return {
            "form": batch.form if batch.kind is Kind.LABELS else f"{width} scores for a target",
            "scores": host_array(self._name, "predictions", batch.predictions)[rows],
            "targets": np.where(batch.kept, batch.targets, -1)[rows].astype(np.int32),
        }

    def _compute(self, parts: list[Part]) -> float:
        scores, targets = (np.concatenate([x[key] for x in parts]) for key in ("scores", "targets"))
        if scores.shape != targets.shape:
            scores, targets = _one_against_rest(scores.astype(np.float64), targets)
        if np.isnan(scores[targets >= 0]).any():
            return math.nan
        if self._average == "micro":
            scores, targets = scores.reshape(-1, 1), targets.reshape(-1, 1)
        areas, weights = [], []
        for column, truth in zip(scores.T, targets.T):
            positives, negatives = column[truth == 1], column[truth == 0]
            if positives.size and negatives.size:
                areas.append(_area(positives, negatives))
                weights.append(positives.size if self._average == "weighted" else 1)
        return float(np.average(areas, weights=weights)) if areas else math.nan


def _one_against_rest(scores: Array, targets: Array) -> tuple[Array, Array]:
    """The scores and targets of classes, as those of labels. Two classes are one label."""
    classes = scores.shape[1]
    with np.errstate(invalid="ignore"):  # infinite logits may give NaN, which is then the result
        are_probabilities = (scores >= 0).all() and (abs(scores.sum(1) - 1) < _SUM_TOLERANCE).all()
        if classes == 2 and are_probabilities:
            return scores[:, 1:], targets
        if classes == 2:  # the softmax would round large differences to ties
            return scores[:, 1:] - scores[:, :1], targets
        if not are_probabilities:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
    return scores, targets == np.arange(classes)


def _area(positives: Array, negatives: Array) -> float:
    negatives = np.sort(negatives)
    below, not_above = (negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return (int(below) + int(not_above)) / (2 * positives.size * negatives.size)
