"""The CPU backend."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from ..kernel import strides
from ..kernel.cpu import buffers
from ..kernel.cpu.kernels import CpuGraph
from ..kernel.cpu.multi_tensor import MultiTensorRunner, put_rows
from ..kernel.cpu.runner import NativeRunner, Runner
from ..kernel.cpu.schedule import RunnableGraph, Schedule, schedule
from ..kernel.graph import is_fusable
from ..kernel.multi_tensor import Traced
from ..kernel.plan import Plan, Signature
from ..memory import with_room
from ..tensor import Op, Tensor, dispatch, ops, random, tracing
from ..tensor.composites import reductions
from ..tensor.dtypes import DType
from ..tensor.observer import thread
from ..tensor.protocol import Array, MultiTensorKernel
from ..tensor.references import ONE_HOLDER
from ..tensor.tensor import make
from ..transaction import Transaction
from .device import Device, OpRun, Run, op_as_function
from .plan_cache import keep
from .primitives import IN_NUMPY
from .templates import Key, Templates, kind_and_sizes

_SEVERAL = 2**5


def _thresholds() -> dict[Op, float]:
    """For each op that gains from a plan, the number of elements from which it does."""
    # One plain pass is about as fast in NumPy until it is worth a second core.
    single = [op for op in ops.PRIMITIVES.values() if op.kind == "elementwise"]
    single += [ops.RESHAPE, ops.ASSEMBLE, ops.TAKE]
    slow = [ops.SUM, ops.MAX, ops.MIN, ops.FOLD, ops.ADD_ROWS, ops.TANH]
    # These take several calls of NumPy. Only what is tiny does without a compiler.
    several = [ops.CONTRACT, *(op for op in ops.COMPOSITES.values() if op not in IN_NUMPY)]
    # NumPy has no such op, or would take a hundred passes over memory.
    always = [ops.ERF, random.SAMPLE, random.DROPOUT]
    never = [ops.CHECK_INDEX, reductions.CUMPROD]  # their plans would only call NumPy
    sizes = ((single, 2**15), (slow, 2**10), (several, _SEVERAL), (always, 0), (never, math.inf))
    return {op: size for group, size in sizes for op in group}


_PLANNED_FROM = _thresholds()
_MAY_NOT_GAIN = ("view", "elementwise")
_templates: dict[Hashable, Templates] = {}
_reshaped_strides = functools.lru_cache(maxsize=1024)(strides.reshaped)


def _late_threshold(op: Op) -> float:
    """For an op that the table lacks, as it does the composites of packages that load later."""
    if op in CpuGraph.kernels:
        return 0
    if op.kind != "composite":
        return math.inf
    return 0 if thread.plans_small_ops else _SEVERAL


def _gains_from_plan(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> bool:
    if op is ops.RESHAPE:  # only where it has to copy
        return _reshaped_strides(inputs[0].shape, inputs[0]._value.strides, attrs["shape"]) is None
    return is_fusable(op, inputs)


@np.errstate(all="ignore")  # inf and NaN are values, as on a GPU
def _quietly(function: Callable[..., Any], arrays: Any, attrs: Any) -> Any:
    return function(*arrays, **attrs)


def _in_numpy(op: Op, *arrays: Any, **attrs: Any) -> Any:
    try:
        if op.kind == "view":
            return IN_NUMPY[op](*arrays, **attrs)
        return np.asarray(_quietly(IN_NUMPY[op], arrays, attrs))
    except MemoryError:
        pass  # as in `with_room`, but without a further call for every small op
    buffers.give_back()
    return np.asarray(_quietly(IN_NUMPY[op], arrays, attrs))


class NumpyBackend(Device):
    """The CPU. Devices are logical, so that code for several of them runs without a GPU."""

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        arrays, may_be_half, least = [], False, _PLANNED_FROM.get(op)
        if least is None:
            least = _late_threshold(op)
        elif thread.plans_small_ops and least < math.inf:
            least = 0
        for value in inputs:
            if type(value) is Tensor:
                value = value._value
                if value.size >= least and (
                    op.kind not in _MAY_NOT_GAIN or _gains_from_plan(op, inputs, attrs)
                ):
                    return self._apply_planned(op, inputs, attrs)
                may_be_half = may_be_half or value.itemsize == 2
            arrays.append(value)
        if op not in IN_NUMPY or (may_be_half and dispatch.needs_widening(op, inputs)):
            return tracing.untraced(dispatch.decomposed, (self, op, inputs, attrs), {})
        array = _in_numpy(op, *arrays, **attrs)
        return make(self, array, array.shape, array.dtype)

    @with_room
    def _compile(self, function: Callable[..., Any], signature: Signature) -> Run:
        return Runner(Plan(RunnableGraph(self.float_dtype), function, signature), _in_numpy)

    @with_room
    def _compile_op(self, key: Key) -> OpRun:
        kind, sizes = kind_and_sizes(key)
        if (templates := _templates.get((self.key, kind))) is None:
            keep(_templates, (self.key, kind), templates := Templates(), 1024)
        found = templates.bind(sizes) or templates.add(key, sizes, self._schedule)
        return super()._compile_op(key) if found is None else NativeRunner(found)

    def _schedule(self, key: Key) -> Schedule:
        return schedule(Plan(RunnableGraph(self.float_dtype), *op_as_function(key)))

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        if array.size * dtype.itemsize < buffers.SMALLEST:
            return make(self, np.array(array, dtype, order="C"), array.shape, dtype)
        copy = buffers.allocator(array.shape, dtype)()
        copy[...] = array
        return make(self, copy, array.shape, dtype)

    def to_numpy(self, tensor: Tensor) -> Array:
        array: Array = tensor._value
        return array

    def _adopt(self, array: Array) -> Tensor:
        return self._wrap(array)

    def _export(self, tensor: Tensor) -> Any:
        return tensor.numpy()

    def _multi_tensor_kernel(self, traced: Traced) -> MultiTensorKernel:
        return MultiTensorRunner(self, traced)

    def _contiguous(self, tensor: Tensor) -> Tensor:
        if tensor._value.flags.c_contiguous:
            return tensor
        return self.from_numpy(tensor._value, tensor.dtype)

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self._wrap(buffers.empty(shape, dtype))

    def _put_rows(
        self, transaction: Transaction, table: Tensor, indices: Tensor, rows: Tensor
    ) -> None:
        put_rows(transaction, table._value, indices._value, rows._value)

    def _is_private(self, tensor: Tensor) -> bool:
        # Views refer to the array's base.
        if getrefcount(tensor._value) != ONE_HOLDER or not tensor._value.flags.carray:
            return False
        return tensor._value.base is None or (
            type(tensor._value.base) is np.ndarray
            and getrefcount(tensor._value.base) == ONE_HOLDER
            and tensor._value.base.nbytes == tensor._value.nbytes
            and type(tensor._value.base.base) in (type(None), memoryview)
        )
