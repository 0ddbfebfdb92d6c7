"""`Metric`: what is kept of each batch, how that is merged, and the value of it all."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ...tensor import Tensor
from ...tensor.protocol import Array
from ..ranks import Ranks

if TYPE_CHECKING:
    from ...distributed import Collective

Input = Tensor | ArrayLike

Part = dict[str, Any]
"""What a metric keeps of some batches, as plain data.

Its "form" says what the predictions were. It has either "sums", a matrix that adds to those of
other parts, or rows of its batch, whose place in the data set is "order".
"""


class Metric(ABC):
    """The base of the metrics. Each takes tensors or arrays, with the predictions first.

    Call one for the value of a single batch. For a data set, `update` it with each batch and
    then `compute`. A Learner keeps totals of its own, and leaves those of the metric alone.
    """

    _mode: ClassVar[str | None] = "max"  # which direction is better
    _key: str  # metrics with one key keep the same parts, and a checkpoint has those under it

    def __init__(self) -> None:
        self._name = type(self).__name__
        self._parts: list[Part] = []
        self._updates = 0

    def __call__(self, predictions: Input, targets: Input) -> float:
        return self._value([self._measure(predictions, targets)])

    def update(self, predictions: Input, targets: Input) -> None:
        """Add a batch."""
        self._add(self._parts, self._measure(predictions, targets), [self._updates])
        self._updates += 1

    def compute(self, collective: Collective | None = None) -> float:
        """The value over the batches so far, or NaN if nothing counted.

        With a `collective` it is over those of all ranks, each of which makes this call.
        """
        return self._value(self._merged(Ranks(collective).gather(self._parts)))

    def reset(self) -> None:
        """Forget the batches so far."""
        self._parts, self._updates = [], 0

    @abstractmethod
    def _measure(self, predictions: Input, targets: Input) -> Part:
        """What is kept of one batch."""

    @abstractmethod
    def _compute(self, parts: list[Part]) -> float:
        """The value of one part with sums, or of one or more with rows."""

    def _value(self, parts: list[Part]) -> float:
        return self._compute(parts) if parts else math.nan

    def _add(self, parts: list[Part], part: Part, order: list[int] | None = None) -> None:
        """Add to `parts` in place."""
        if parts and parts[0]["form"] != part["form"]:
            raise ValueError(
                f"{self._name}: one batch has {parts[0]['form']}, and another {part['form']}. "
                "Predictions of the targets' shape are labels side by side; for one logit a token, "
                "give them the shape [batch, seq, 1]"
            )
        if "sums" not in part:
            parts.append(part if order is None else part | {"order": order})
        elif parts:
            parts[0] = part | {"sums": _added(parts[0]["sums"], part["sums"])}
        else:
            parts.append(part)

    def _merged(self, ranks: Iterable[list[Part]]) -> list[Part]:
        """The parts of several ranks, with the rows in the order of the data."""
        result: list[Part] = []
        for parts in ranks:
            for part in parts:
                self._add(result, part)
        return sorted(result, key=lambda part: part.get("order", []))


def _added(first: Array, second: Array) -> Array:
    """A column is a class, and a batch need not have seen the last ones."""
    if first.shape[1] < second.shape[1]:
        first, second = second, first
    total = np.array(first)
    total[:, : second.shape[1]] += second
    return total
