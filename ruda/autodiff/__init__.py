"""Tape-based automatic differentiation, as a decorator around any backend."""

from .anomaly import detect_nan
from .custom import custom_gradient
from .decorator import Autodiff
from .tape import Gradients

__all__ = ["Autodiff", "Gradients", "custom_gradient", "detect_nan"]
