"""Precision, recall and F-beta, from three counts for each class."""

from __future__ import annotations

import math
from abc import abstractmethod

import numpy as np

from ...settings import POSITIVE, check_value
from ...tensor.protocol import Array
from .base import Input, Metric, Part
from .inputs import Evidence, Kind, check_ignore_index, check_threshold, read


class _Confusion(Metric):
    """A share of each class's true positives, averaged as in scikit-learn."""

    def __init__(
        self,
        average: str = "macro",
        *,
        ignore_index: int | None = None,
        threshold: float | None = None,
    ) -> None:
        name = type(self).__name__
        averages = ("macro", "micro", "weighted", "binary")
        self._average = check_value(name, "average", average, averages)
        self._ignore_index = check_ignore_index(name, ignore_index)
        self._threshold = check_threshold(name, threshold)
        self._key = f"confusion({self._ignore_index}, {self._threshold})"
        super().__init__()

    @abstractmethod
    def _denominator(self, predicted: Array, actual: Array) -> Array:
        """What the true positives are a share of."""

    def _measure(self, predictions: Input, targets: Input) -> Part:
        batch = read(self._name, predictions, targets, self._ignore_index)
        decisions, truth, kept = batch.decisions(self._threshold), batch.targets, batch.kept
        if batch.kind is Kind.LABELS:
            counts = [(x * kept).sum(0) for x in (decisions & truth, decisions, truth)]
        else:
            decisions, truth = decisions[kept], truth[kept]
            classes = max(decisions.max(initial=1), truth.max(initial=1)) + 1
            columns = (truth[decisions == truth], decisions, truth)
            counts = [np.bincount(x, minlength=classes) for x in columns]
        # These are totals of the batch, so only the first column has them.
        first = [kept.sum(), batch.nan_count(), *batch.evidence()]
        totals = np.zeros((len(first), len(counts[0])), np.int64)
        totals[:, 0] = first
        return {"form": batch.form, "sums": np.vstack([*counts, totals])}

    def _compute(self, parts: list[Part]) -> float:
        counts, has_classes = parts[0]["sums"][:3], parts[0]["form"] == "classes"
        total, nans, *evidence = parts[0]["sums"][3:, 0].tolist()
        Evidence(*evidence).warn(self._name, self._threshold)
        if nans or not total:
            return math.nan
        if self._average == "binary":
            if not has_classes or counts.shape[1] > 2:
                raise ValueError(
                    f'{self._name}: average="binary" needs the classes 0 and 1, but there are '
                    f'{counts.shape[1]} classes or labels; use "macro", "micro" or "weighted"'
                )
            counts = counts[:, 1:]
        elif self._average == "micro":
            counts = counts.sum(1, keepdims=True)
        elif has_classes:
            counts = counts[:, counts.any(0)]
        hits, predicted, actual = counts
        denominator = self._denominator(predicted, actual)
        shares = hits / np.where(denominator > 0, denominator, 1)
        is_weighted = self._average == "weighted" and actual.any()
        return float(np.average(shares, weights=actual if is_weighted else None))


class Precision(_Confusion):
    """The share of a class's predictions that are right. The arguments are those of `FBeta`."""

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return predicted


class Recall(_Confusion):
    """The share of a class's targets that were predicted. The arguments are those of `FBeta`."""

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return actual


class FBeta(_Confusion):
    """(1 + β²) · precision · recall / (β² · precision + recall) for each class, averaged.

    A class whose share would be 0 / 0 has 0.

    Args:
        beta: how many times as much recall matters as precision. 1 gives F1.
        average: "macro" is the mean over the labels, or over the classes that are among the
            targets or the predictions. "weighted" weights them by their targets, "micro" pools
            their counts, and "binary" takes class 1 alone.
        ignore_index: a target that does not count, such as padding.
        threshold: a single score, or a label's, is positive above this. None is 0, for logits.
    """

    def __init__(
        self,
        beta: float = 1,
        average: str = "macro",
        *,
        ignore_index: int | None = None,
        threshold: float | None = None,
    ) -> None:
        self._beta = float(check_value("FBeta", "beta", beta, POSITIVE))
        super().__init__(average, ignore_index=ignore_index, threshold=threshold)

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        result: Array = (self._beta**2 * actual + predicted) / (1 + self._beta**2)
        return result
