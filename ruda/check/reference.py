"""The backend that a device is compared with."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..backend.primitives import IN_NUMPY
from ..tensor import Backend, Op, Tensor, ops
from ..tensor.dtypes import FLOAT64, DType
from ..tensor.protocol import Array

_erf = np.vectorize(math.erf, [float])


class Reference(Backend):
    """NumPy on the CPU in float64, one primitive at a time. It uses none of ruda's kernels."""

    float_dtype = FLOAT64

    @property
    def key(self) -> Hashable:
        return ()

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if op.decompose:
            return op.decompose(*inputs, **attrs)
        arrays = [x.into_primitive() if isinstance(x, Tensor) else x for x in inputs]
        with np.errstate(all="ignore"):
            result = np.asarray((_erf if op is ops.ERF else IN_NUMPY[op])(*arrays, **attrs))
        return Tensor.from_primitive(self, result, result.shape, result.dtype)

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        return Tensor.from_primitive(self, np.array(array, dtype), array.shape, dtype)

    def to_numpy(self, tensor: Tensor) -> Array:
        array: Array = tensor.into_primitive()
        return array


class Mismatch(Exception):
    """A device has computed something else."""


def compare(what: str, got: Array, wanted: Array, tolerance: float) -> None:
    """`tolerance` is relative to the largest value that is wanted."""
    if got.shape != wanted.shape:
        raise Mismatch(f"{what} has shape {got.shape}, and not {wanted.shape}")
    errors = np.abs(got.astype(FLOAT64) - wanted)
    worst = np.unravel_index(errors.argmax(), errors.shape)  # which finds a NaN too
    if not errors[worst] <= tolerance * np.abs(wanted).max():
        place = f" at {list(map(int, worst))}" if worst else ""
        raise Mismatch(f"{what} is {got[worst]:.7g}{place}, where NumPy has {wanted[worst]:.7g}")
