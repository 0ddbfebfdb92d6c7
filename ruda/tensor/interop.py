"""Tensors in other libraries, and the warning for a gradient that stops there.

NumPy reads a tensor through `__array__`, and so do `np.asarray` and every plot. That says nothing
of what is computed next. A function that computes also calls `__array_function__`, or
`__array_wrap__` if it is a ufunc, so those two warn. `__array_ufunc__` would not do: with it,
`array + tensor`, which gives a tensor, could not be told from `np.add`, which gives an array.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from ..memory import with_room
from . import dtypes
from . import tensor as core
from .protocol import Array

_Context: TypeAlias = tuple[np.ufunc, tuple[object, ...], int]  # with the operands and an index

# NumPy would call these methods with arguments that they do not take.
_METHODS = {
    name: name for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all")
}
_METHODS |= {"amax": "max", "amin": "min"}
# Their results are floats with no gradient to lose.
_FLAT = {"sign", "floor", "ceil", "trunc", "fix", "rint", "round", "around", "floor_divide"}
_FLAT |= {"empty_like", "zeros_like", "ones_like", "full_like", "heaviside", "spacing"}
_FLAT |= {"histogram", "histogram2d", "histogramdd", "histogram_bin_edges", "unique"}
# What these packages compute from a tensor is shown or compared, and does not come back.
_READERS = {"numpy", "matplotlib", "mpl_toolkits", "seaborn", "plotly", "pandas", "tensorboardX"}
_NUMBERS = {bool, int, float}
_is_in_function = ContextVar("is_in_function", default=False)


def is_tracked(value: object) -> bool:
    """Whether a gradient could flow back from a tensor, or from one in nested sequences."""
    if isinstance(value, (list, tuple, deque)):
        return not _NUMBERS.issuperset(map(type, value)) and any(map(is_tracked, value))
    while isinstance(value, core.Tensor) and value.backend.tapes:
        if value._node is not None and value._node.parents is not None:
            return True
        value = value._value
    return False


def warn_gradient_stops(name: str, remedy: str) -> None:
    """Warn at the line outside ruda that made the call, unless that is in one of the `_READERS`."""
    frame, level = sys._getframe(), 1
    while frame.f_back and _package(frame) == "ruda":
        frame, level = frame.f_back, level + 1
    if _package(frame) not in _READERS:
        warnings.warn(
            f"{name} got a tracked tensor, and its gradient stops here. To keep it, {remedy}; "
            "to read only the values, pass tensor.detach()",
            stacklevel=level,
        )


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def call_function(
    function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    """What a NumPy function gives for arguments among which is a tensor."""
    name, implementation = function.__name__, getattr(function, "__wrapped__", function)
    if name in _METHODS and function is getattr(np, name):
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments
        # A caller may pass a default on, and that of `keepdims` is a marker that counts as true.
        options = {k: v for k, v in given.items() if v is not signature.parameters[k].default}
        x = options.pop("a")
        if isinstance(x, core.Tensor) and options.keys() <= {"axis", "keepdims", "ddof"}:
            return getattr(x, _METHODS[name])(**options)
        result = implementation(np.asarray(x), **options)
    else:
        token = _is_in_function.set(True)
        try:
            result = implementation(*args, **kwargs)
        finally:
            _is_in_function.reset(token)
    _check(name, [args, *kwargs.values()], result)
    return result


def wrapper_for(tensor: core.Tensor) -> Callable[..., object]:
    """The tensor's `__array_wrap__`, which it has only where a ufunc may have to warn.

    Given one, functions such as `np.argmax` and `np.nonzero` would return other types.
    """
    if _is_in_function.get() or not is_tracked(tensor):
        raise AttributeError("'Tensor' object has no attribute '__array_wrap__'")

    def wrap(array: Array, context: _Context | None = None, is_scalar: bool = False) -> object:
        _check(context[0].__name__ if context else "ufunc", tensor, array)
        for other in context[1] if context else ():
            if isinstance(other, np.ndarray) and type(other) is not np.ndarray:  # a masked array
                return other.__array_wrap__(array, context, is_scalar)
        return array[()] if is_scalar else array

    return wrap


@with_room
def exported(tensor: core.Tensor, is_shared: bool, device: tuple[int, int] | None) -> Any:
    """What speaks DLPack for the tensor. Most consumers ignore the read-only flag, so its memory
    is shared only on request."""
    array = tensor.backend._export(tensor)
    if isinstance(array, np.ndarray) and tensor.dtype.name == "bfloat16":
        raise BufferError(
            '__dlpack__: the CPU cannot export bfloat16; export astype("float32"), which is '
            "exact, and convert it back there"
        )
    if is_shared and min(array.strides, default=0) < 0:  # on which PyTorch aborts
        raise BufferError(
            "__dlpack__: a flipped tensor has negative strides and cannot be shared; "
            "leave out copy=False"
        )
    if is_shared and device is not None and tuple(device) != array.__dlpack_device__():
        raise BufferError(
            f"__dlpack__: a tensor on {tensor.backend.base} cannot be shared with another device; "
            "leave out copy=False"
        )
    return array if is_shared else array.copy()


def _check(name: str, arguments: object, result: object) -> None:
    if name not in _FLAT and _has_floats(result) and is_tracked(arguments):
        warn_gradient_stops(f"NumPy's {name}", "use ruda's ops or a custom_gradient")


def _has_floats(result: object) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_floats, result))
    if isinstance(result, np.ndarray | np.generic):
        return dtypes.is_float(result.dtype) or result.dtype.kind == "c"
    return isinstance(result, float)
