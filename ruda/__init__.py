"""The Burn deep-learning architecture in Python."""

from . import nn, optim, record
from .autodiff import Autodiff, Gradients, custom_gradient, detect_nan
from .backend import CupyBackend, NumpyBackend, num_threads, profile, set_num_threads
from .capture import CaptureError, compile
from .module import Module, Param, ParamId, RunningState, checkpoint
from .tensor import (
    Backend,
    Distribution,
    Tensor,
    concat,
    einsum,
    maximum,
    minimum,
    random_state,
    seed,
    set_random_state,
    stack,
    where,
)

__version__ = "0.1.0"

__all__ = [
    "Autodiff",
    "Backend",
    "CaptureError",
    "CupyBackend",
    "Distribution",
    "Gradients",
    "Module",
    "NumpyBackend",
    "Param",
    "ParamId",
    "RunningState",
    "Tensor",
    "checkpoint",
    "compile",
    "concat",
    "custom_gradient",
    "detect_nan",
    "einsum",
    "maximum",
    "minimum",
    "nn",
    "num_threads",
    "optim",
    "profile",
    "random_state",
    "record",
    "seed",
    "set_num_threads",
    "set_random_state",
    "stack",
    "where",
]
