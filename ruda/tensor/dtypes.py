"""The dtypes of ruda and their promotion, defined here so that backends cannot disagree."""

import functools
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = Any

BOOL: DType = np.dtype("bool")
INT64: DType = np.dtype("int64")
UINT32: DType = np.dtype("uint32")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NAMES = ["float16", "bfloat16", "float32", "float64", *_INTEGERS, "bool"]


@functools.cache
def resolve(dtype: DTypeLike) -> DType:
    """The one native-endian dtype object for a name, a NumPy type or a Python type."""
    try:
        name = dtype if dtype == "bfloat16" and isinstance(dtype, str) else np.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in _NAMES or dtype is None:
        raise TypeError(f"dtype {dtype!s} is not supported; use one of {', '.join(_NAMES)}")
    if name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError:
            raise ImportError("bfloat16 needs ml_dtypes: pip install ml_dtypes") from None
        name = ml_dtypes.bfloat16
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    return dtype.kind in "fV"  # NumPy files bfloat16 under "V"


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind in "fV"


def working(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is carried out in."""
    return FLOAT32 if is_half(dtype) else dtype


def accumulator(dtype: DType) -> DType:
    """The dtype of a running total. Floats add up in float64, so that a long sum loses nothing."""
    return FLOAT64 if is_float(dtype) else dtype


@functools.cache
def promote(first: DType, second: DType) -> DType:
    """The common dtype. Unlike in NumPy, an integer never widens a float."""
    if first == second:
        return first
    if is_float(first) != is_float(second):
        return first if is_float(first) else second
    if is_float(first):
        return FLOAT64 if FLOAT64 in (first, second) else FLOAT32
    common = np.promote_types(first, second)
    return INT64 if is_float(common) else common


@functools.cache
def integer_range(dtype: DType) -> range:
    return range(2) if dtype == BOOL else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
