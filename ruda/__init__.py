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
    from . import array_api, data, distributed, export, linalg, nn, optim, record, train
    from . import signal as signal
    from .capture import CaptureError, compile
    from .functions import categorical, cummax, cummin, lgamma, median, one_hot, permutation, unfold
    from .generation import generate
    from .transforms.forward import jvp
    from .transforms.host import on_host
    from .transforms.mapping import vmap
    from .transforms.reverse import grad, value_and_grad, vjp
else:
    _PACKAGES = ("capture", "data", "distributed", "nn", "optim", "record", "train")
    _PACKAGES += ("array_api", "export", "linalg", "signal")
    _HOMES = {
        **dict.fromkeys(["CaptureError", "compile"], "capture"),
        **dict.fromkeys(["categorical", "one_hot", "permutation"], "functions"),
        **dict.fromkeys(["cummax", "cummin", "lgamma", "median", "unfold"], "functions"),
        **dict.fromkeys(["grad", "value_and_grad", "vjp"], "transforms.reverse"),
        "generate": "generation",
        "jvp": "transforms.forward",
        "on_host": "transforms.host",
        "vmap": "transforms.mapping",
    }

    def __getattr__(name: str) -> Any:
        """Imports the larger packages on first use, which keeps `import ruda` quick."""
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"ruda.{_HOMES[name]}"), name)
        elif name in _PACKAGES:
            importlib.import_module(f"ruda.{name}")
        else:
            raise AttributeError(f"module 'ruda' has no attribute {name!r}")
        return globals()[name]


__version__ = "0.2.0"

# `signal` is left out, since `from ruda import *` would hide the standard library's.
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
    "array_api",
    "categorical",
    "checkpoint",
    "compile",
    "concat",
    "cummax",
    "cummin",
    "custom_gradient",
    "data",
    "detect_nan",
    "distributed",
    "einsum",
    "export",
    "generate",
    "grad",
    "jvp",
    "lgamma",
    "linalg",
    "maximum",
    "median",
    "minimum",
    "nn",
    "num_threads",
    "on_host",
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
    "unfold",
    "value_and_grad",
    "vjp",
    "vmap",
    "where",
]
