"""From operands to a backend: which backend computes an op, and in which dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import dtypes, ops, shapes
from . import tensor as core
from .dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from .observer import observe_op, thread
from .ops import Op
from .protocol import Backend
from .tracing import Placeholder, current

Operand: TypeAlias = "core.Tensor | float | np.ndarray[Any, Any] | np.generic"

_FLOAT_ONLY = {ops.DIVIDE, ops.SQRT, ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P}
_FLOAT_ONLY |= {ops.SIN, ops.COS, ops.TANH, ops.ERF}
_NOT_FLOAT = {ops.AND, ops.OR, ops.XOR, ops.INVERT, ops.LEFT_SHIFT, ops.RIGHT_SHIFT}
_NOT_BOOL = {ops.NEGATIVE, ops.SUBTRACT, ops.SIGN, ops.POWER, ops.FLOOR_DIVIDE, ops.REMAINDER}
_NOT_BOOL |= {ops.LEFT_SHIFT, ops.RIGHT_SHIFT}


def place(name: str, backend: Backend) -> Backend:
    """The backend on which a new tensor is made."""
    if Backend not in type(backend).__mro__:  # quicker than isinstance of an abstract class
        raise TypeError(f"{name}: expected a backend such as NumpyBackend(), got {backend!r}")
    return backend if current.capture is None else current.capture.translate(backend)


def expect_tensor(name: str, value: Any) -> core.Tensor:
    if not isinstance(value, core.Tensor):
        hint = "use its .value" if hasattr(value, "value") else "wrap it: Tensor(data, backend)"
        raise TypeError(f"{name}: expected a Tensor, got {type(value).__name__}; {hint}")
    return value


def unify(name: str, inputs: Sequence[Any]) -> tuple[Backend, Sequence[Any]]:
    """The outermost backend among the tensors, and the inputs lifted to it."""
    backend = None
    for value in inputs:
        if type(value) is core.Tensor:
            if backend is None:
                backend = value.backend
            elif value.backend is not backend:
                return _lift_all(name, inputs)
    if backend is None:
        raise TypeError(f"{name}: at least one argument must be a Tensor")
    return backend, inputs


def _lift_all(name: str, inputs: Sequence[Any]) -> tuple[Backend, list[Any]]:
    if capture := current.capture:
        inputs = [capture.adopt(x) if type(x) is core.Tensor else x for x in inputs]
    backends = [value.backend for value in inputs if type(value) is core.Tensor]
    for backend in backends:
        if level := backend._level:
            inputs = [x.backend._at_hand(x) if type(x) is core.Tensor else x for x in inputs]
            backend = level.joined(name, [x.backend for x in inputs if type(x) is core.Tensor])
            break
    else:
        backend = max(backends, key=lambda backend: (backend._is_deferred, backend.depth))
    lifted = [backend._lift(value) if type(value) is core.Tensor else value for value in inputs]
    for before, after in zip(inputs, lifted):
        if after is None and before is not None:
            raise ValueError(
                f"{name}: tensors are on {backend} and on {before.backend}; move one with to_device"
            )
    return backend, lifted


def apply_all(op: Op, *inputs: Any, **attrs: Any) -> Any:
    """Apply an op to checked inputs, on their backend. Some composites give a tuple."""
    backend, lifted = unify(op.name, inputs)
    if thread.observers:
        return observe_op(backend, op, lifted, attrs)
    return backend.apply(op, *lifted, **attrs)


apply: Callable[..., core.Tensor] = apply_all  # for the ops with one result


def create(backend: Backend, op: Op, *numbers: Any, **attrs: Any) -> core.Tensor:
    """Apply an op that takes no tensor."""
    result: core.Tensor = observe_op(backend, op, numbers, attrs)
    return result


def promoted(
    name: str, operands: Sequence[Any], floating: bool = False, op: Op | None = None
) -> list[Any]:
    """The operands with one dtype, which is the backend's for `op` if that is given. Python numbers
    stay numbers, and never widen a tensor."""
    backend, operands = unify(name, operands)
    values = [_operand(name, value, backend, operands) for value in operands]
    dtype, integral = BOOL, False
    for value in values:
        if type(value) is core.Tensor:
            dtype = dtypes.promote(dtype, value.dtype)
        elif type(value) is int:
            integral = True
        elif type(value) is not bool:
            floating = True
    if floating and not dtypes.is_float(dtype):
        dtype = backend.float_dtype
    elif integral and dtype == BOOL:
        dtype = INT64
    if op is not None:
        dtype = backend._dtype_for(op, dtype)
    return [
        value.astype(dtype) if type(value) is core.Tensor else number(name, value, dtype)
        for value in values
    ]


def _operand(name: str, value: Any, backend: Backend, others: Sequence[Any]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, core.Tensor | int | float | Placeholder):
        return value
    if isinstance(value, np.ndarray | list | tuple):
        # Beside a float64 tensor, float data must not pass through a narrower dtype.
        is_wide = any(type(x) is core.Tensor and x.dtype == FLOAT64 for x in others)
        return core.Tensor(value, backend, FLOAT64 if is_wide else None)
    return expect_tensor(name, value)


def number(name: str, value: Any, dtype: DType) -> Any:
    """A Python number of the kind that `dtype` holds."""
    if isinstance(value, Placeholder):
        return value
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name}: expected a number, got {value!r}")
    if dtypes.is_float(dtype):
        return float(value)
    if dtype == BOOL:
        return bool(value)
    if not math.isfinite(value) or int(value) not in dtypes.integer_range(dtype):
        raise OverflowError(f"{name}: {value} does not fit {dtype}; widen the tensor with astype")
    return int(value)


def unary(op: Op, x: core.Tensor) -> core.Tensor:
    if x.dtype.kind != "f" or op in _NOT_FLOAT:
        (x,) = promoted(op.name, (x,), op in _FLOAT_ONLY)
        _check_dtype(op, x.dtype)
    return x._apply(op)


def binary(op: Op, a: Any, b: Any) -> core.Tensor:
    if type(a) is core.Tensor and a.dtype.kind == "f" and op not in _NOT_FLOAT:
        alike = type(b) is core.Tensor and b.backend is a.backend and b.dtype is a.dtype
        if alike and a.shape != b.shape:
            shapes.broadcast(op.name, a.shape, b.shape)
        if (alike or type(b) is float) and not thread.observers:
            result: core.Tensor = a.backend.apply(op, a, b)
            return result
    a, b = promoted(op.name, (a, b), op in _FLOAT_ONLY)
    if type(a) is type(b):
        shapes.broadcast(op.name, a.shape, b.shape)
    _check_dtype(op, (a if type(a) is core.Tensor else b).dtype)
    return apply(op, a, b)


def _check_dtype(op: Op, dtype: DType) -> None:
    if (op in _NOT_FLOAT and dtypes.is_float(dtype)) or (op in _NOT_BOOL and dtype == BOOL):
        raise TypeError(f"{op.name}: not defined for {dtype}; convert with astype")


def map_results(function: Callable[[Any], Any], results: Any) -> Any:
    """`function` of an op's result, or of each if it has several."""
    return tuple(map(function, results)) if type(results) is tuple else function(results)


def all_results(results: Any) -> tuple[core.Tensor, ...]:
    return results if type(results) is tuple else (results,)


def decomposed(backend: Backend, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """The result of an op that `backend` has no kernel for, from simpler ops.

    Arithmetic on half precision is the same op in float32, with its first result rounded once.
    Any other composite is its decomposition. For any other primitive this returns None.
    """
    if not needs_widening(op, inputs):
        return op.decompose(*inputs, **attrs) if op.decompose else None
    halves = [type(value) is core.Tensor and dtypes.is_half(value.dtype) for value in inputs]
    dtype = inputs[halves.index(True)].dtype
    wide = [value.astype(FLOAT32) if half else value for value, half in zip(inputs, halves)]
    result = backend.apply(op, *wide, **attrs)
    first, *rest = result if isinstance(result, tuple) else (result,)
    first = first.astype(backend._dtype_for(op, dtype)) if first.dtype == FLOAT32 else first
    return (first, *rest) if rest else first


def needs_widening(op: Op, inputs: Sequence[Any]) -> bool:
    """Whether the op does arithmetic on a half-precision tensor."""
    for value in inputs:
        if type(value) is core.Tensor and value.dtype.itemsize == 2 and value.dtype.kind in "fV":
            return op.widens
    return False
