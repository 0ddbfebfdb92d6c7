"""The standard's dtypes, and what it asks about dtypes and devices."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from ..backend import CupyBackend, NumpyBackend
from ..tensor import Backend, Tensor, dispatch, dtypes
from ..tensor.dtypes import DType, DTypeLike

__all__ = [
    "__array_namespace_info__", "bool", "can_cast", "finfo", "float32", "float64", "iinfo", "int8",
    "int16", "int32", "int64", "isdtype", "result_type", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

bool, float32, float64 = dtypes.BOOL, dtypes.FLOAT32, dtypes.FLOAT64
int8, int16, int32, int64 = (dtypes.resolve(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtypes.resolve(f"uint{bits}") for bits in (8, 16, 32, 64))

_STANDARD = bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64
_KINDS = {  # NumPy's letters for each
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "fV",
    "complex floating": "",
    "numeric": "iufV",
}
_CPU = NumpyBackend()


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def backend_for(name: str, device: Backend | None, like: Tensor | None = None) -> Backend:
    """`device`, or else the backend of `like`, or else the CPU."""
    if device is None:
        device = _CPU if like is None else like.backend
    return dispatch.place(name, device)


def _dtype_of(value: Tensor | DTypeLike) -> DType:
    return value.dtype if isinstance(value, Tensor) else dtypes.resolve(value)


def finfo(type: Tensor | DTypeLike, /) -> FloatInfo:
    """The limits of a float dtype."""
    if not dtypes.is_float(dtype := _dtype_of(type)):
        raise TypeError(f"finfo: expected a float dtype, got {dtype}")
    library = importlib.import_module("ml_dtypes") if dtype.name == "bfloat16" else np
    info = library.finfo(dtype)
    eps, largest, smallest = map(float, (info.eps, info.max, info.smallest_normal))
    return FloatInfo(info.bits, eps, largest, -largest, smallest, dtype)


def iinfo(type: Tensor | DTypeLike, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    if not dtypes.is_integer(dtype := _dtype_of(type)):
        raise TypeError(f"iinfo: expected an integer dtype, got {dtype}")
    span = dtypes.integer_range(dtype)
    return IntegerInfo(dtype.itemsize * 8, span[-1], span[0], dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Whether `dtype` is the given one, or of a kind such as "integral", or any of several."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return dtypes.resolve(dtype) == dtypes.resolve(kind)
    if kind not in _KINDS:
        raise ValueError(f"isdtype: kind must be a dtype or one of {tuple(_KINDS)}, got {kind!r}")
    return dtypes.resolve(dtype).kind in _KINDS[kind]


def can_cast(from_: Tensor | DTypeLike, to: DTypeLike, /) -> builtins.bool:
    """Whether `to` is of the same kind as `from_`, and holds all its values."""
    source, target = _dtype_of(from_), dtypes.resolve(to)
    if dtypes.is_integer(source) and dtypes.is_integer(target):
        return np.can_cast(source, target)
    are_floats = dtypes.is_float(source) and dtypes.is_float(target)
    return source == target or (are_floats and dtypes.promote(source, target) == target)


def result_type(*arrays_and_dtypes: Tensor | DTypeLike | float) -> DType:
    """The dtype of a sum of such operands. A Python number widens no dtype of its own kind."""
    numbers = [x for x in arrays_and_dtypes if isinstance(x, int | float)]
    others = [x for x in arrays_and_dtypes if not isinstance(x, int | float)]
    if not others:
        raise ValueError("result_type: needs at least one tensor or dtype")
    dtype = functools.reduce(dtypes.promote, map(_dtype_of, others))
    backend = next((x.backend for x in others if isinstance(x, Tensor)), _CPU)
    sample: Tensor = dispatch.promoted("result_type", [Tensor.zeros((), backend, dtype), *numbers])[
        0
    ]
    return sample.dtype


class NamespaceInfo:
    """The standard's questions about a library."""

    def capabilities(self) -> dict[str, Any]:
        """Shapes may depend on values, though not under `ruda.compile`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Backend:
        return _CPU

    def default_dtypes(self, *, device: Backend | None = None) -> dict[str, DType]:
        floating = backend_for("default_dtypes", device).float_dtype
        return {"real floating": floating, "integral": int64, "indexing": int64}

    def dtypes(
        self, *, device: Backend | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        return {x.name: x for x in _STANDARD if kind is None or isdtype(x, kind)}

    def devices(self) -> tuple[Backend, ...]:
        """The CPU and each GPU."""
        found: list[Backend] = [_CPU]
        with contextlib.suppress(ImportError, RuntimeError, ValueError):
            for number in itertools.count():
                found.append(CupyBackend(number))
        return tuple(found)


def __array_namespace_info__() -> NamespaceInfo:
    """What the library can do, and its devices and dtypes."""
    return NamespaceInfo()
