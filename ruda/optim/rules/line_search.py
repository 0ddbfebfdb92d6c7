"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, 2006, section 3.5)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    length: float
    loss: float
    slope: float
    payload: Any


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimum in [low, high] of the cubic through two trials."""
    if a.length > b.length:
        a, b = b, a
    try:
        first = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.length - b.length)
        second = math.sqrt(first**2 - a.slope * b.slope)
        share = (b.slope + second - first) / (b.slope - a.slope + 2 * second)
    except (ValueError, ArithmeticError):
        share = math.nan
    if math.isnan(share):
        return (low + high) / 2
    return min(max(b.length - (b.length - a.length) * share, low), high)


def strong_wolfe(
    evaluate: Callable[[float], Trial], start: Trial, length: float, finest: float, budget: int
) -> Trial:
    """The best trial, after the one at `length` and at most `budget` more."""

    def overshoots(trial: Trial) -> bool:
        return not trial.loss <= start.loss + _DECREASE * trial.length * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    # Go further until a good length lies between two trials.
    previous, trial, used = start, evaluate(length), 0
    while used < budget:
        if overshoots(trial) or (used > 1 and trial.loss >= previous.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        nearest = trial.length + 0.01 * (trial.length - previous.length)
        length = _cubic_minimum(previous, trial, nearest, 10 * trial.length)
        previous, trial, used = trial, evaluate(length), used + 1
    else:
        previous = start

    # Narrow the bracket, keeping away from its ends.
    best, other = (trial, previous) if trial.loss < previous.loss else (previous, trial)
    was_crowded = False
    while used < budget and abs(best.length - other.length) >= finest:
        low, high = sorted((best.length, other.length))
        length, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_crowded = min(high - length, length - low) < margin
        if is_crowded and (was_crowded or length in (low, high)):
            length = high - margin if high - length < length - low else low + margin
            is_crowded = False
        trial, used, was_crowded = evaluate(length), used + 1, is_crowded
        if overshoots(trial) or trial.loss >= best.loss:
            best, other = (trial, best) if trial.loss < best.loss else (best, trial)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best
