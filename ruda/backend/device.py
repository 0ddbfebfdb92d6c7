"""What the NumPy and CuPy backends share: each op goes to the array library or to a cached plan."""

from __future__ import annotations

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..kernel import strides
from ..kernel.graph import is_fusable
from ..kernel.plan import Signature
from ..tensor import Backend, Op, Tensor, dispatch, dtypes, ops, tracing
from ..tensor.dtypes import DTypeLike
from ..tensor.tensor import make

Run = Callable[[list[Any], Sequence[float]], list[Any]]


class Device(Backend):
    """A backend whose tensors hold arrays of a library with NumPy's interface."""

    _primitives: dict[Op, Callable[..., Any]]
    # For each op that gains from a plan, the number of elements from which it does.
    _planned_from: dict[Op, int]

    def __init__(self, device: int = 0, float_dtype: DTypeLike = "float32") -> None:
        name = type(self).__name__
        if isinstance(device, bool) or not hasattr(device, "__index__") or device < 0:
            raise ValueError(f"{name}: device must be a whole number from 0, got {device!r}")
        self.device, self.float_dtype = operator.index(device), dtypes.resolve(float_dtype)
        if not dtypes.is_float(self.float_dtype):
            raise TypeError(f"{name}: float_dtype must be a float dtype, got {self.float_dtype}")

    @property
    def key(self) -> Hashable:
        return self.device, self.float_dtype

    def __repr__(self) -> str:
        dtype = "" if self.float_dtype == "float32" else f", float_dtype='{self.float_dtype}'"
        return f"{type(self).__name__}({self.device}{dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device, self.float_dtype.name)

    @abstractmethod
    def _compile(self, function: Callable[..., Any], signature: Signature) -> Run:
        """Plan `function` for arguments like those of `signature`."""

    @abstractmethod
    def _compute(self, op: Op, *arrays: Any, **attrs: Any) -> Any:
        """Run a primitive in the array library."""

    @functools.cached_property
    def _op_plan(self) -> Callable[..., Run]:
        return _planner(self)

    def synchronize(self) -> None:
        """Wait until all work that was started on this device is done."""

    def _run_sweep(self, runner: Callable[..., Any], *arguments: Any) -> Tensor | None:
        sums = runner(*arguments)
        return None if sums is None else self._wrap(sums)

    def _wrap(self, array: Any) -> Tensor:
        return make(self, array, array.shape, array.dtype)

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        arrays, largest, may_be_half = [], 0, False
        for value in inputs:
            if type(value) is Tensor:
                value = value._value
                largest = value.size if value.size > largest else largest
                may_be_half = may_be_half or value.itemsize == 2
            arrays.append(value)
        if largest >= self._planned_from.get(op, math.inf) and _has_kernel(op, inputs, attrs):
            return self._apply_planned(op, inputs, attrs)
        if may_be_half and dispatch.needs_widening(op, inputs):
            return dispatch.widened(self.apply, op, inputs, attrs)
        if op.decompose and op not in self._primitives:
            return tracing.untraced(op.decompose, inputs, attrs)
        array = self._compute(op, *arrays, **attrs)
        return make(self, array, array.shape, array.dtype)

    def _apply_planned(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        signature, arrays, floats = _split(inputs)
        results = self._op_plan(op, signature, *attrs.items())(arrays, floats)
        if len(results) == 1:
            return make(self, results[0], results[0].shape, results[0].dtype)
        return tuple(map(self._wrap, results))

    def _fuse(self, function: Callable[..., Sequence[Tensor]]) -> Fused:
        return Fused(self, function)


class Fused:
    """A function of tensors and floats, planned once for each layout of its arguments."""

    def __init__(self, device: Device, function: Callable[..., Sequence[Tensor]]) -> None:
        self.device, self._function = device, function
        self._plans: list[tuple[Signature, Run]] = []  # the latest first

    def plan_for(self, signature: Signature) -> Run:
        for known, run in self._plans:
            if known == signature:
                return run
        run = self.device._compile(self._function, signature)
        self._plans = [(signature, run), *self._plans[:7]]
        return run

    def __call__(self, *arguments: Any) -> list[Tensor]:
        signature, arrays, floats = _split(arguments)
        results = self.plan_for(signature)(arrays, floats)
        return [make(self.device, array, array.shape, array.dtype) for array in results]

    def __str__(self) -> str:
        return str(vars(self._plans[0][1])["plan"]) if self._plans else "not planned yet"


def _split(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any], list[float]]:
    """What a plan depends on, and the arrays and floats that it takes on each run."""
    signature: list[Any] = []
    arrays, floats = [], []
    for value in arguments:
        if type(value) is Tensor:
            arrays.append(value._value)
            signature.append((value.shape, value.dtype, value._value.strides))
        elif type(value) is float:
            floats.append(value)
            signature.append(float)
        else:
            signature.append(value)
    return tuple(signature), arrays, floats


_reshaped_strides = functools.lru_cache(maxsize=1024)(strides.reshaped)


def _has_kernel(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> bool:
    if op is ops.RESHAPE:  # only where it has to copy
        return _reshaped_strides(inputs[0].shape, inputs[0]._value.strides, attrs["shape"]) is None
    return op.kind != "elementwise" or is_fusable(op, inputs)


@functools.cache
def _planner(device: Device) -> Callable[..., Run]:
    """The plans of single ops, shared by all equal backends."""

    @functools.lru_cache(maxsize=1024)
    def plan(op: Op, signature: Signature, *attrs: tuple[str, Any]) -> Run:
        def function(*inputs: Any) -> Sequence[Tensor]:
            result = dispatch.apply(op, *inputs, **dict(attrs))
            return result if type(result) is tuple else (result,)

        return device._compile(function, signature)

    return plan
