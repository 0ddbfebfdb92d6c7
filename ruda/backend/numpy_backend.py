"""The CPU backend."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..kernel.cpu import buffers
from ..kernel.cpu.runner import CpuGraph, Runner, SweepRunner
from ..kernel.plan import Plan, Signature
from ..kernel.sweep import trace_sweep
from ..tensor import Op, Tensor, composites, ops, random
from ..tensor.dtypes import DType
from ..tensor.protocol import Array, Sweep
from ..tensor.tensor import make
from .device import Device, Run
from .primitives import IN_NUMPY


def _thresholds() -> dict[Op, int]:
    # One plain pass is about as fast in NumPy until it is worth a second core.
    single = [op for op in ops.PRIMITIVES.values() if op.kind == "elementwise"]
    single += [ops.RESHAPE, ops.ASSEMBLE, ops.TAKE]
    slow = [ops.SUM, ops.MAX, ops.MIN, ops.CONTRACT, ops.FOLD, ops.ADD_ROWS, ops.TANH]
    several = [op for op in composites.COMPOSITES.values() if op is not composites.CUMPROD]
    # NumPy has no such op, or would take a hundred passes over memory.
    always = [ops.ERF, random.SAMPLE, random.DROPOUT]
    sizes = ((single, 2**15), (slow, 2**10), (several, 2**8), (always, 0))
    return {op: size for group, size in sizes for op in group}


@np.errstate(all="ignore")  # inf and NaN are values, as on a GPU
def _quietly(function: Callable[..., Any], arrays: Any, attrs: Any) -> Any:
    return function(*arrays, **attrs)


class NumpyBackend(Device):
    """The CPU. Devices are logical, so that code for several of them runs without a GPU."""

    _primitives = IN_NUMPY
    _planned_from = _thresholds()

    def _compute(self, op: Op, *arrays: Any, **attrs: Any) -> Any:
        if op.kind == "view":
            return self._primitives[op](*arrays, **attrs)
        return np.asarray(_quietly(self._primitives[op], arrays, attrs))

    def _compile(self, function: Callable[..., Any], signature: Signature) -> Run:
        return Runner(Plan(CpuGraph(self.float_dtype), function, signature), self._compute)

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        copy = buffers.allocator(array.shape, dtype)()
        copy[...] = array
        return make(self, copy, array.shape, dtype)

    def to_numpy(self, tensor: Tensor) -> Array:
        array: Array = tensor._value
        return array

    def _export(self, tensor: Tensor) -> Any:
        return tensor.numpy()

    def _sweep(self, function: Callable[..., Any], dtypes: Sequence[DType], scalars: int) -> Sweep:
        runner = SweepRunner(*trace_sweep(function, dtypes, scalars), len(dtypes))

        def run(tensors: Sequence[Tensor], numbers: Array, scales: Tensor | None = None) -> Any:
            arrays = [tensor._value for tensor in tensors]
            factors = None if scales is None else scales._value.copy()
            return self._run_sweep(runner, arrays, numbers, factors)

        return run

    def _contiguous(self, tensor: Tensor) -> Tensor:
        if tensor._value.flags.c_contiguous:
            return tensor
        return self.from_numpy(tensor._value, tensor.dtype)

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self._wrap(buffers.empty(shape, dtype))

    def _is_private(self, tensor: Tensor) -> bool:
        # Each count includes the argument of getrefcount. Views refer to the array's base.
        if sys.getrefcount(tensor._value) != 2 or not tensor._value.flags.carray:
            return False
        if tensor._value.base is None:
            return True
        return (
            type(tensor._value.base) is np.ndarray
            and sys.getrefcount(tensor._value.base) == 2
            and tensor._value.base.nbytes == tensor._value.nbytes
            and type(tensor._value.base.base) in (type(None), memoryview)
        )
