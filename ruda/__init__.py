"""The Burn deep-learning architecture in Python."""

import importlib
from typing import TYPE_CHECKING, Any

from .autodiff import Autodiff, Gradients, custom_gradient, detect_nan
from .backend import Autocast, CupyBackend, NumpyBackend, num_threads, profile, set_num_threads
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
from .transforms import scan

if TYPE_CHECKING:
    from . import data, distributed, linalg, nn, optim, record, train
    from .capture import CaptureError, compile
    from .functions import categorical, one_hot, permutation
else:

    def __getattr__(name: str) -> Any:
        """Imports the larger packages on first use, which keeps `import ruda` quick."""
        if name in ("CaptureError", "compile"):
            globals()[name] = getattr(importlib.import_module("ruda.capture"), name)
        elif name in ("categorical", "one_hot", "permutation"):
            globals()[name] = getattr(importlib.import_module("ruda.functions"), name)
        elif name in ("capture", "data", "distributed", "linalg", "nn", "optim", "record", "train"):
            importlib.import_module(f"ruda.{name}")
        else:
            raise AttributeError(f"module 'ruda' has no attribute {name!r}")
        return globals()[name]


__version__ = "0.2.0"

__all__ = [
    "Autocast",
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
    "categorical",
    "checkpoint",
    "compile",
    "concat",
    "custom_gradient",
    "data",
    "detect_nan",
    "distributed",
    "einsum",
    "linalg",
    "maximum",
    "minimum",
    "nn",
    "num_threads",
    "one_hot",
    "optim",
    "permutation",
    "profile",
    "random_state",
    "record",
    "scan",
    "seed",
    "set_num_threads",
    "set_random_state",
    "stack",
    "train",
    "where",
]
