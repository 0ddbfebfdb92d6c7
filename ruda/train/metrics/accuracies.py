"""The share of right predictions: of one batch as a tensor, and of a data set."""

from __future__ import annotations

import math

import numpy as np

from ...settings import COUNT, check_value
from ...tensor import Tensor
from ...tensor.protocol import Array
from .base import Input, Metric, Part
from .inputs import Batch, Evidence, Kind, check_ignore_index, check_threshold, read


def accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """The share of rows whose largest logit is the target's.

    Shapes: logits [..., classes], integer targets [...].
    """
    if logits.ndim == 0 or logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"accuracy: logits of shape {logits.shape} need targets of shape "
            f"{logits.shape[:-1]}, got {targets.shape}"
        )
    return (logits.detach().argmax(axis=-1) == targets).astype("float64").mean()


class Accuracy(Metric):
    """The share of targets that were predicted. A row of labels counts if all of them are right.

    Args:
        top_k: a target is right if it is among this many classes with the highest scores. Of
            equal scores, the first class wins for 1, as in `argmax`, and the last for more, as in
            scikit-learn's `top_k_accuracy_score`.
        ignore_index: a target that does not count, such as padding.
        threshold: a single score, or a label's, is positive above this. None is 0, for logits.
    """

    def __init__(
        self, top_k: int = 1, *, ignore_index: int | None = None, threshold: float | None = None
    ) -> None:
        self._top_k = int(check_value("Accuracy", "top_k", top_k, COUNT))
        self._ignore_index = check_ignore_index("Accuracy", ignore_index)
        self._threshold = check_threshold("Accuracy", threshold)
        self._key = f"hits({self._top_k}, {self._ignore_index}, {self._threshold})"
        super().__init__()

    def _measure(self, predictions: Input, targets: Input) -> Part:
        batch = read(self._name, predictions, targets, self._ignore_index)
        if self._top_k == 1:
            is_right = batch.decisions(self._threshold) == batch.targets
        else:
            is_right = self._places(batch) < self._top_k
        counted = batch.kept.any(-1)
        hits = (is_right | ~batch.kept).all(-1) & counted
        sums = [hits.sum(), counted.sum(), batch.nan_count(), *batch.evidence()]
        return {"form": batch.form, "sums": np.array([sums], np.int64)}

    def _places(self, batch: Batch) -> Array:
        """For each target, the number of classes that are ranked before it."""
        if batch.kind is not Kind.SCORES:
            raise ValueError(
                f"Accuracy: top_k={self._top_k} needs scores of shape [..., classes] for targets "
                "of shape [...]"
            )
        scores, targets = batch.predictions, batch.target_tensor()
        own, classes = scores.gather(targets), Tensor.arange(scores.shape[1], scores.backend)
        is_before = (scores > own) | ((scores == own) & (classes > targets))
        return is_before.sum(-1, keepdims=True).numpy()

    def _compute(self, parts: list[Part]) -> float:
        hits, count, nans, *evidence = parts[0]["sums"][0].tolist()
        Evidence(*evidence).warn(self._name, self._threshold)
        return hits / count if count and not nans else math.nan
