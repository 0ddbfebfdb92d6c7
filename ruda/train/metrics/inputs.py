"""What the shapes and dtypes of a classifier's predictions and targets mean."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ...backend import NumpyBackend
from ...record.errors import warn
from ...settings import Range, at_least, check_value
from ...tensor import Tensor, dtypes
from ...tensor.decorator import on_base
from ...tensor.protocol import Array
from ..outputs import host_array
from .base import Input

# Fewer logits than this may well all lie between 0 and 1, and fewer rows all have one label.
_ENOUGH_TO_TELL = 30


class Kind(Enum):
    SCORES = auto()  # floats of [..., classes], for targets of [...]
    BINARY = auto()  # one float or bool for each target
    LABELS = auto()  # floats or bools of [..., labels], for targets of that shape
    CLASSES = auto()  # integers of the targets' shape


class Evidence(NamedTuple):
    """Counts that show whether scores which meet a threshold were meant as something else."""

    inside: int = 0  # the scores in [0, 1]
    outside: int = 0
    one_hot: int = 0  # the rows of targets that have exactly one label
    other_rows: int = 0

    def warn(self, owner: str, threshold: float | None) -> None:
        if threshold is not None:
            return
        if self.one_hot >= _ENOUGH_TO_TELL and not self.other_rows:
            warn(
                f"{owner}: every row of the targets has one label, but the labels are judged "
                "one by one; give targets.argmax(-1) for classes, or a threshold for labels"
            )
        elif self.inside >= _ENOUGH_TO_TELL and not self.outside:
            warn(
                f"{owner}: every prediction is in [0, 1], but they are read as logits, which are "
                "positive above 0; give threshold=0.5 for probabilities, or threshold=0 for logits"
            )


class Batch(NamedTuple):
    """Predictions with one row for each position, and their checked targets.

    The predictions stay on their device, since a language model's are too large to move.
    """

    kind: Kind
    predictions: Tensor  # [positions, classes or labels or 1]
    targets: Array  # [positions, labels or 1], with 0 for an ignored one
    kept: Array  # False for each ignored target

    @property
    def form(self) -> str:
        return f"{self.targets.shape[1]} labels" if self.kind is Kind.LABELS else "classes"

    def target_tensor(self) -> Tensor:
        return Tensor(self.targets, self.predictions.backend, dtypes.INT64)

    def nan_count(self) -> int:
        """The targets that are not ignored, and whose prediction has a NaN."""
        if not dtypes.is_float(self.predictions.dtype):
            return 0
        x = (
            self.predictions.max(-1, keepdims=True)
            if self.kind is Kind.SCORES
            else self.predictions
        )
        return int((x.isnan().numpy() & self.kept).sum())

    def decisions(self, threshold: float | None) -> Array:
        """The predicted class or label for each target."""
        if self.kind is Kind.SCORES:
            return self.predictions.argmax(-1, keepdims=True).numpy().astype(np.int64)
        values = self.predictions.numpy()
        if dtypes.is_float(values.dtype):
            values = values.astype(np.float64) > (threshold or 0.0)
        return values.astype(np.int64)

    def evidence(self) -> Evidence:
        if self.kind is Kind.SCORES or not dtypes.is_float(self.predictions.dtype):
            return Evidence()
        values = self.predictions.numpy()[self.kept].astype(np.float64)
        inside = int(((values >= 0) & (values <= 1)).sum())
        rows = self.targets[self.kept.any(-1)]
        one_hot = int((rows.sum(-1) == 1).sum()) if self.kind is Kind.LABELS else 0
        return Evidence(inside, values.size - inside, one_hot, len(rows) - one_hot)


def check_ignore_index(owner: str, value: int | None) -> int | None:
    if value is None:
        return None
    return int(check_value(owner, "ignore_index", value, at_least(-(2**63))))


def check_threshold(owner: str, value: float | None) -> float | None:
    if value is None:
        return None
    return float(check_value(owner, "threshold", value, Range("finite", math.isfinite)))


def read(owner: str, predictions: Input, targets: Input, ignore_index: int | None) -> Batch:
    if not isinstance(predictions, Tensor):
        array = host_array(owner, "predictions", predictions)
        predictions = Tensor(array, NumpyBackend(), array.dtype)
    predictions, truth = on_base(predictions.detach()), host_array(owner, "targets", targets)
    kind, width = _kind(owner, predictions, truth)
    predictions = predictions.reshape(predictions.size // width, width)
    truth = truth.reshape(-1, width if kind is Kind.LABELS else 1)
    kept = np.ones(truth.shape, bool) if ignore_index is None else truth != ignore_index
    truth = np.where(kept, truth, 0)
    classes = {Kind.SCORES: width, Kind.CLASSES: math.inf}.get(kind, 2)
    if (is_bad := ~((truth >= 0) & (truth < classes) & (truth == np.floor(truth)))).any():
        wanted = "of at least 0" if kind is Kind.CLASSES else f"from 0 to {classes - 1}"
        raise ValueError(
            f"{owner}: the targets must be whole numbers {wanted}, got {truth[is_bad][0]}; "
            "if that is padding, give it as ignore_index"
        )
    if kind is Kind.CLASSES and (predictions.numpy()[kept] < 0).any():
        raise ValueError(f"{owner}: integer predictions are classes, and cannot be below 0")
    return Batch(kind, predictions, truth.astype(np.int64), kept)


def _kind(owner: str, predictions: Tensor, targets: Array) -> tuple[Kind, int]:
    """Also the number of predictions for one position."""
    shape = predictions.shape or (1,)  # as `squeeze` leaves of a batch of one
    is_one_each = shape in (targets.shape, (*targets.shape, 1)) or (*shape, 1) == targets.shape
    if is_one_each and dtypes.is_integer(predictions.dtype):
        return Kind.CLASSES, 1
    if shape == targets.shape and len(shape) > 1 and shape[-1] > 1:
        return Kind.LABELS, shape[-1]
    if is_one_each:
        return Kind.BINARY, 1
    has_classes = targets.shape in (shape[:-1], (*shape[:-1], 1)) and shape[-1] > 1
    if has_classes and dtypes.is_float(predictions.dtype):
        return Kind.SCORES, shape[-1]
    raise ValueError(
        f"{owner}: targets of shape {targets.shape} need predictions of that shape, or floats "
        f"with one more axis for the classes; got {predictions.dtype} of shape {predictions.shape}"
    )
