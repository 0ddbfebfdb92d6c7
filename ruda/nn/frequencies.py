"""The frequencies of sinusoidal positions, and the ways to stretch them over a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..settings import POSITIVE, check_value
from ..tensor.protocol import Array

Scaling: TypeAlias = Mapping[str, Any] | Callable[[Array], Array]
_NAME = "RotaryEncoding"
_CONTEXT = "original_max_position_embeddings"


class Waves(NamedTuple):
    rates: list[float]  # in radians for each position
    amplitude: float = 1.0


def plain(d: int, base: float) -> list[float]:
    return [base ** (-at / d) for at in range(0, d, 2)]


class _Settings:
    """The numbers of a config. A key that nobody asks for might change the model, so it raises."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.unread = {key: value for key, value in config.items() if value is not None}

    def number(self, key: str, default: float | None = None) -> float:
        value = self.unread.pop(key, default)
        if value is None:
            raise ValueError(f"{_NAME}: this type of scaling needs {key!r}")
        return float(check_value(_NAME, key, value, POSITIVE, TypeError))


def _slowed(rates: Array, factor: float, share: Array) -> list[float]:
    """Each rate between itself, where its `share` is 0 or less, and rate / factor from 1 on."""
    share = share.clip(0, 1)
    return list((rates * (1 - share) + rates / factor * share).tolist())


def _default(rates: Array, theta: float, settings: _Settings) -> Waves:
    return Waves(rates.tolist())


def _linear(rates: Array, theta: float, settings: _Settings) -> Waves:
    """Position interpolation (Chen et al., 2023)."""
    return Waves((rates / settings.number("factor")).tolist())


def _llama3(rates: Array, theta: float, settings: _Settings) -> Waves:
    """Slows the pairs that turn only a few times within the original context."""
    turns = rates * settings.number(_CONTEXT) / math.tau
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if few >= many:
        raise ValueError(f"{_NAME}: low_freq_factor = {few} is not below high_freq_factor = {many}")
    return Waves(_slowed(rates, settings.number("factor"), (many - turns) / (many - few)))


def _yarn(rates: Array, theta: float, settings: _Settings) -> Waves:
    """The same idea by the pairs' numbers, with sharper attention (Peng et al., 2023)."""
    factor, context, d = settings.number("factor"), settings.number(_CONTEXT), 2 * len(rates)
    first, last = (
        d / 2 * math.log(context / (turns * math.tau), theta)
        for turns in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.unread.pop("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, d - 1)
    share = (np.arange(len(rates)) - first) / (last - first or 1e-3)
    amplitude = settings.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return Waves(_slowed(rates, factor, share), amplitude)


_TYPES = {"default": _default, "linear": _linear, "llama3": _llama3, "yarn": _yarn}


def scaled(d: int, theta: float, scaling: Scaling | None) -> Waves:
    if scaling is None:
        return Waves(plain(d, theta))
    rates = np.array(plain(d, theta))
    if callable(scaling):
        new = np.asarray(scaling(rates), float)
        if new.shape != rates.shape or not np.isfinite(new).all():
            raise ValueError(f"{_NAME}: scaling must give {len(rates)} finite numbers, got {new}")
        return Waves(new.tolist())
    if not isinstance(scaling, Mapping):
        raise TypeError(
            f"{_NAME}: scaling is a function, or a dict such as "
            f'{{"rope_type": "linear", "factor": 2}}, got {scaling!r}'
        )
    settings = _Settings(scaling)
    kind = settings.unread.pop("rope_type", settings.unread.pop("type", None))
    check_value(_NAME, "the rope_type of scaling", kind, tuple(_TYPES))
    if (stated := settings.number("rope_theta", theta)) != theta:
        raise ValueError(f"{_NAME}: scaling has rope_theta = {stated}, but theta is {theta}")
    waves = _TYPES[kind](rates, theta, settings)
    if settings.unread:
        raise ValueError(f"{_NAME}: {kind!r} scaling does not take {list(settings.unread)}")
    return waves
