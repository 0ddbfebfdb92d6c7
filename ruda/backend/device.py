"""What the NumPy and CuPy backends share: running ops and functions as cached plans."""

from __future__ import annotations

import functools
import operator
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any, Protocol

from ..kernel.plan import Plan, Signature
from ..tensor import Backend, Op, Tensor, dispatch, dtypes, tracing
from ..tensor.dtypes import DType, DTypeLike
from ..tensor.observer import thread
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from .plan_cache import keep


class OpRun(Protocol):
    """What runs on a device's arrays, and holds about `nbytes`."""

    output_forms: tuple[list[Shape], list[DType]]
    nbytes: int

    def __call__(self, inputs: list[Any], floats: Sequence[float]) -> list[Any]: ...


class Run(OpRun, Protocol):
    """A plan that is ready to run."""

    plan: Plan

    def observed(self, backend: Backend, inputs: list[Any], floats: Sequence[float]) -> list[Any]:
        """The same, with its kernels shown to the thread's observers."""


class Device(Backend):
    """A backend whose tensors hold strided arrays, and which has a kernel compiler."""

    _has_kernels = True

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

    def _compile_op(self, key: tuple[Any, ...]) -> OpRun:
        return self._compile(*op_as_function(key))

    @functools.cached_property
    def _op_plans(self) -> _OpPlans:
        return _shared_op_plans(self)

    def synchronize(self) -> None:
        """Wait until all work that was started on this device is done."""

    def _wrap(self, array: Any) -> Tensor:
        return make(self, array, array.shape, array.dtype)

    def _apply_planned(self, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        signature, arrays, floats = _split(inputs)
        run = self._op_plans[op, signature, *attrs.items()]
        results, (shapes, dtypes) = run(arrays, floats), run.output_forms
        if len(results) == 1:
            return make(self, results[0], shapes[0], dtypes[0])
        return tuple(map(make, repeat(self), results, shapes, dtypes))

    def _fuse(self, function: Callable[..., Sequence[Tensor]]) -> Fused:
        return Fused(self, function)


class Fused:
    """A function of tensors and floats, planned once for each layout of its arguments.

    It holds its latest plan, whatever the size, so that a steady loop is never planned again.
    Earlier ones count towards the budget that all plans share.
    """

    def __init__(self, device: Device, function: Callable[..., Sequence[Tensor]]) -> None:
        self.device, self._function = device, function
        self._latest: tuple[Signature, Run] | None = None
        self._earlier: dict[Signature, Run] = {}

    def plan_for(self, signature: Signature) -> Run:
        latest = self._latest
        if latest is not None and latest[0] == signature:
            return latest[1]
        run = self._earlier.get(signature) or self.device._compile(self._function, signature)
        if latest is not None and latest[0] not in self._earlier:
            keep(self._earlier, *latest, latest[1].nbytes)
        self._latest = signature, run
        return run

    def __call__(self, *arguments: Any) -> list[Tensor]:
        signature, arrays, floats = _split(arguments)
        run = self.plan_for(signature)
        results = (
            run.observed(self.device, arrays, floats) if thread.observers else run(arrays, floats)
        )
        device, forms = self.device, zip(results, *run.output_forms)
        return [make(device, array, shape, dtype) for array, shape, dtype in forms]

    def __str__(self) -> str:
        return str(self._latest[1].plan) if self._latest else "not planned yet"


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


def op_as_function(key: tuple[Any, ...]) -> tuple[Callable[..., Sequence[Tensor]], Signature]:
    op, signature, *attrs = key
    return lambda *xs: dispatch.all_results(dispatch.apply_all(op, *xs, **dict(attrs))), signature


class _OpPlans(dict[tuple[Any, ...], OpRun]):
    """The plans of single ops, by (op, signature, *attributes). A missing one is made."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __missing__(self, key: tuple[Any, ...]) -> OpRun:
        run: OpRun = tracing.untraced(self._device._compile_op, (key,), {})
        keep(self, key, run, run.nbytes)
        return run


_shared_op_plans = functools.cache(_OpPlans)  # by all equal backends
