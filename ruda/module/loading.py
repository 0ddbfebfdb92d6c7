"""How one array of a record becomes the value of a parameter or of running state."""

from typing import Any

import numpy as np

from ..kernel.cpu import buffers
from ..record.arrays import converted
from ..record.deferred import DeferredArray
from ..tensor import Tensor, dispatch, dtypes
from ..tensor.dtypes import DType
from ..tensor.protocol import Array
from .param import Param, ParamMapper, RunningState

_ADOPTED_FROM = 2**22  # bytes. A smaller array is worth a copy, which is aligned for the kernels


class LoadError(Exception):
    """Why an array does not fit its place."""


def fitted(leaf: Param | RunningState, array: Any, is_private: bool) -> Tensor:
    """What the leaf stores of the array: of a sharded parameter, only this rank's piece.

    `is_private` says that nobody else holds the array, so that the tensor may keep its memory.
    """
    slot = leaf._form if isinstance(leaf, Param) else leaf.value
    mapper = leaf._mapper or ParamMapper()
    try:
        dtype = dtypes.resolve(array.dtype)
    except TypeError:
        raise LoadError(f"has the unsupported dtype {array.dtype}") from None
    if mapper.load:
        wide = dtypes.promote(dtype, slot.dtype)
        array = mapper.load(Tensor(np.asarray(array), slot.backend, wide)).numpy()
    _check_form(array, slot)
    is_deferred = type(array) is DeferredArray
    if mapper.cut is not None:
        array = mapper.cut.piece_of(np.asarray(array) if is_deferred else array)
    elif is_deferred or (is_private and _can_be_kept(array, slot.dtype)):
        backend = dispatch.place("load", slot.backend)
        values = _read(array, slot.dtype) if is_deferred else array
        return backend.base._adopt(values)._move(backend, slot.dtype)
    return Tensor(_in_range(np.asarray(array), slot.dtype), slot.backend, slot.dtype)


def _check_form(array: Any, slot: Tensor) -> None:
    if array.shape != slot.shape:
        hint = ""
        if array.shape[::-1] == slot.shape:
            hint = """; is it in PyTorch's layout? Use SafetensorsRecorder(layout="pytorch")"""
        raise LoadError(f"has shape {array.shape}, but the module needs {slot.shape}{hint}")
    if dtypes.is_float(array.dtype) != dtypes.is_float(slot.dtype):
        raise LoadError(f"has dtype {array.dtype}, but the module needs {slot.dtype}")


def _can_be_kept(array: Any, dtype: DType) -> bool:
    """Not a view, since others may hold its base."""
    is_plain = type(array) is np.ndarray and array.flags.owndata and array.flags.carray
    return is_plain and array.dtype == dtype and array.nbytes >= _ADOPTED_FROM


def _read(array: DeferredArray, dtype: DType) -> Array:
    """Converted and transposed a block at a time, so that there is never a second copy."""
    result = buffers.empty(array.shape, dtype)
    for block, place in array.blocks(result):
        place[...] = _in_range(block, dtype)
    return result


def _in_range(array: Array, dtype: DType) -> Array:
    """Values that a cast to `dtype` leaves as they are."""
    result = array if np.can_cast(array.dtype, dtype) else converted(array, dtype)
    if result is None:
        raise LoadError(f"has values that do not fit {dtype}")
    return result
