"""Keys's kernel, which weighs the four samples around a point in cubic interpolation."""

from typing import TypeVar

from ..tensor import Tensor
from ..tensor.protocol import Array

_A = -0.75  # its parameter, as in PyTorch and OpenCV
Fractions = TypeVar("Fractions", Tensor, Array)


def cubic_weights(t: Fractions) -> list[Fractions]:
    """Those of the samples at -1, 0, 1 and 2, for points `t` from 0 to 1."""
    return [_far(t + 1.0), _near(t), _near(1.0 - t), _far(2.0 - t)]


def _near(distance: Fractions) -> Fractions:
    """Up to a distance of 1."""
    return (distance * (_A + 2) - (_A + 3)) * distance * distance + 1.0


def _far(distance: Fractions) -> Fractions:
    """From 1 to 2."""
    return (distance - 1.0) * (distance - 2.0) ** 2 * _A
