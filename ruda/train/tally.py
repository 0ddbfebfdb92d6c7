"""What a rank has added up of some batches: the loss function's means, and the metrics."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from ..settings import NOT_NEGATIVE, check_value
from .metrics import Metric
from .metrics.base import Part
from .ranks import Ranks
from .steps import OUTPUTS, Values

Sums = dict[str, list[float]]
"""For each mean, the sum of value·count and the sum of the counts."""

Parts = dict[str, list[Part]]
"""What the metrics keep, by their keys."""


def merged(parts: Iterable[Sums]) -> Sums:
    result: Sums = {}
    for part in parts:
        for name, (total, count) in part.items():
            old_total, old_count = result.get(name, (0.0, 0.0))
            result[name] = [old_total + total, old_count + count]
    return result


def means(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}


def prefixed(split: str, values: Mapping[str, float]) -> dict[str, float]:
    """The values under the names that the log gives them."""
    return {f"{split}_{name}": value for name, value in values.items()}


class Tally:
    def __init__(self, metrics: Mapping[str, Metric], ranks: Ranks) -> None:
        self._metrics, self._ranks = metrics, ranks
        self._by_key = {metric._key: metric for metric in metrics.values()}
        self.clear()

    def clear(self) -> None:
        self.sums: Sums = {}
        self.parts: Parts = {key: [] for key in self._by_key}

    def add(self, values: Values, size: int, step: int) -> Sums:
        """Add the loss function's result for `size` samples, and return that batch's sums."""
        outputs = OUTPUTS if self._metrics else ()
        numbers = {name: float(x) for name, x in values.items() if name not in outputs}
        count = numbers.pop("count", float(size))
        check_value("Learner", "the loss function's count", count, NOT_NEGATIVE)
        if both := sorted(numbers.keys() & self._metrics.keys()):
            raise ValueError(
                f"Learner: {both[0]!r} is both in metrics and a result of the loss function; "
                "rename one"
            )
        for key, parts in self.parts.items() if "predictions" in values else ():
            metric = self._by_key[key]
            part = metric._measure(values["predictions"], values["targets"])
            metric._add(parts, part, [step, self._ranks.rank])
        # The mean of an empty batch may be NaN.
        sums = {name: [x * count, count] for name, x in numbers.items()} if count else {}
        self.sums = merged([self.sums, sums])
        return sums

    def values(self) -> dict[str, float]:
        """The means and the metrics over all ranks, each of which makes this call."""
        sums, parts = zip(*self._ranks.gather((self.sums, self.parts)))
        values = means(merged(sums))
        for name, metric in self._metrics.items():
            if metric._key not in self.parts:
                values[name] = math.nan
            elif whole := metric._merged(x[metric._key] for x in parts):
                values[name] = metric._compute(whole)
        return values

    def load(self, sums: Sequence[Sums], parts: Sequence[Parts]) -> None:
        """Take over a share of the `sums` and `parts` of each rank of a saved run."""
        self.clear()
        self.sums = merged(self._ranks.share(sums))
        for key, metric in self._by_key.items():
            if parts and key in parts[0]:
                self.parts[key] = metric._merged(x[key] for x in self._ranks.share(parts))
            elif any(sums):  # a metric that is new has missed batches, so it has no value
                del self.parts[key]
