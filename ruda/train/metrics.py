"""Metrics, and their exact means over batches and ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..tensor import Tensor

Sums = dict[str, list[float]]
"""For each metric, the sum of value·count and the sum of the counts."""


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


def weighted(values: Mapping[str, float], count: float) -> Sums:
    # The mean of an empty batch may be NaN.
    return {name: [value * count, count] for name, value in values.items()} if count else {}


def merged(parts: Iterable[Sums]) -> Sums:
    result: Sums = {}
    for part in parts:
        for name, (total, count) in part.items():
            old_total, old_count = result.get(name, (0.0, 0.0))
            result[name] = [old_total + total, old_count + count]
    return result


def means(sums: Sums, prefix: str = "") -> dict[str, float]:
    return {prefix + name: total / count for name, (total, count) in sums.items()}
