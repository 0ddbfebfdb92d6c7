"""The GPU backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from sys import getrefcount
from typing import Any

import numpy as np

from ..kernel.cuda import gpu, handwritten
from ..kernel.cuda.gpu import DeviceArray
from ..kernel.cuda.kernels import CudaGraph
from ..kernel.cuda.runner import MultiTensorRunner, Runner
from ..kernel.graph import Graph
from ..kernel.multi_tensor import Traced
from ..kernel.plan import Signature
from ..tensor import Op, Tensor, dtypes, ops
from ..tensor.decorator import on_base
from ..tensor.dtypes import INT64, DType, DTypeLike
from ..tensor.protocol import Array, MultiTensorKernel
from ..tensor.references import ONE_HOLDER
from ..tensor.shapes import Shape
from ..transaction import Transaction
from .device import Device, Run

_DLPACK_CUDA = 2


class CupyBackend(Device):
    """An NVIDIA GPU, through CuPy. The host waits for it only when a value is read.

    With `tf32`, float32 products round their inputs to 10 bits of mantissa and run on tensor
    cores. Products of float16 or bfloat16 tensors always do, and add up in float32.
    """

    def __init__(
        self, device: int = 0, float_dtype: DTypeLike = "float32", *, tf32: bool = False
    ) -> None:
        super().__init__(device, float_dtype)
        if not isinstance(tf32, bool):
            raise TypeError(f"CupyBackend: tf32 must be True or False, got {tf32!r}")
        self.tf32, self._gpu = tf32, gpu.find_gpu(gpu.library(), self.device)

    @property
    def key(self) -> Hashable:
        return self.device, self.float_dtype, self.tf32, self._gpu

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (", tf32=True)" if self.tf32 else ")")

    def __reduce__(self) -> tuple[Any, ...]:
        constructor, arguments = super().__reduce__()
        return functools.partial(constructor, tf32=self.tf32), arguments

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if op.kind in ("view", "creation") or op is ops.CHECK_INDEX:
            arrays = [value._value if type(value) is Tensor else value for value in inputs]
            if array := self._compute(op, *arrays, **attrs):
                return self._wrap(array)
        return self._apply_planned(op, inputs, attrs)

    def _compute(self, op: Op, *arrays: Any, **attrs: Any) -> DeviceArray | None:
        """The result of an op that may need no plan, or None if it does."""
        if op is ops.ARANGE:
            return self._ramp((attrs["size"],), INT64, 0, 1)
        (x,) = arrays
        if op is ops.FULL:
            with np.errstate(all="ignore"):
                bits = np.array(x).astype(attrs["dtype"]).view(f"i{attrs['dtype'].itemsize}")
            return self._ramp(attrs["shape"], attrs["dtype"], bits.item(), 0)
        if op is ops.CHECK_INDEX:
            return _checked_on_host(x, **attrs)
        if not (found := _view(op, x.shape, x.dtype, x.strides, *attrs.items())):
            return None
        view = DeviceArray(x.memory, x.address + found[0], found[1], x.dtype, found[2])
        view.is_part = x.is_part or op in (ops.SLICE, ops.WINDOWS)
        view.extremes = None if view.is_part else x.extremes
        return view

    def _ramp(self, shape: Shape, dtype: DType, first: int, step: int) -> DeviceArray:
        with self._gpu.current():
            array = self._gpu.empty(shape, dtype)
            self._gpu.launch(*handwritten.ramp(dtype, array.size, array.address, first, step))
        return array

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def _compile(self, function: Callable[..., Any], signature: Signature) -> Run:
        return Runner(CudaGraph(self.float_dtype, self._gpu, self.tf32), function, signature)

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        # CuPy would read a caller's pinned buffer later, when it may have been refilled.
        is_read_later = array.size * dtype.itemsize <= gpu.LARGEST_PINNED
        array = np.array(array, dtype, order="C", copy=is_read_later or None)
        with self._gpu.current():
            copy = self._gpu.upload(array)
        if dtypes.is_integer(dtype) and array.size:
            copy.extremes = int(array.min()), int(array.max())
        return self._wrap(copy)

    def to_numpy(self, tensor: Tensor) -> Array:
        with self._gpu.current():
            array = self._gpu.download(self._contiguous(tensor)._value)
        self._gpu.index_errors.raise_pending()
        return array

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        tensor = on_base(tensor)
        source = tensor.backend
        if not isinstance(source, CupyBackend):
            return super()._receive(tensor, dtype)
        if source._gpu is self._gpu:  # a real copy: an optimizer writes to what it receives
            shared = self._wrap(tensor._value)
            return self._copy(shared) if dtype == tensor.dtype else shared.astype(dtype)
        array, copy = source._contiguous(tensor)._value, self._empty(tensor.shape, tensor.dtype)
        if size := array.size * array.dtype.itemsize:
            # This copy is ordered with the work of both devices, and the host does not wait.
            with self._gpu.current():
                self._gpu.cupy.cuda.runtime.memcpyPeer(
                    copy._value.address, self.device, array.address, source.device, size
                )
        copy._value.extremes = array.extremes
        self._gpu.index_errors.inherited.add(source._gpu.index_errors)
        return copy.astype(dtype)

    def _export(self, tensor: Tensor) -> Any:
        return _Exported(self, tensor)

    def _read_dlpack(self, source: Any) -> Array | Tensor:
        kind, number = source.__dlpack_device__()
        if kind != _DLPACK_CUDA:
            return super()._read_dlpack(source)
        owner = CupyBackend(number, self.float_dtype, tf32=self.tf32)
        with owner._gpu.current():
            x = owner._gpu.cupy.from_dlpack(source)
            shared = DeviceArray(x.data.mem, x.data.ptr, x.shape, x.dtype, x.strides)
            copy = owner._copy(owner._wrap(shared))
            owner.synchronize()  # the other library may write to its array on any stream
        return copy

    def _multi_tensor_kernel(self, traced: Traced) -> MultiTensorKernel:
        return MultiTensorRunner(self, self._gpu, traced)

    def _contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor._value.is_contiguous else self._copy(tensor)

    def _copy(self, tensor: Tensor) -> Tensor:
        array = tensor._value
        if not array.size:
            return self._empty(array.shape, array.dtype)
        (copy,) = _copier(self, (array.shape, array.dtype, array.strides))([array], ())
        return self._wrap(copy)

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        with self._gpu.current():
            return self._wrap(self._gpu.empty(shape, dtype))

    def _put_rows(
        self, transaction: Transaction, table: Tensor, indices: Tensor, rows: Tensor
    ) -> None:
        addresses = table._value.address, indices._value.address, rows._value.address
        call = handwritten.put_rows(table.dtype, *addresses, rows.shape, len(table))
        with self._gpu.current():
            kernel = self._gpu.kernel(call.source)
        if rows.size:
            words = np.array(call.words, INT64)
            self._gpu.add_launch(transaction, kernel, words, call.blocks, call.threads)
            transaction.keep_alive(table, indices, rows)

    def _is_private(self, tensor: Tensor) -> bool:
        # Views and exports refer to the memory.
        return (
            getrefcount(tensor._value) == ONE_HOLDER
            and getrefcount(tensor._value.memory) == ONE_HOLDER
            and tensor._value.is_contiguous
            and not tensor._value.is_part
        )


def _checked_on_host(x: DeviceArray, name: str, lowest: int, size: int) -> DeviceArray | None:
    """Indices that came from the host raise at once, and mostly need no kernel."""
    x.check_extremes(name, lowest, size)
    return x if x.extremes and x.dtype == INT64 and x.extremes[0] >= 0 else None


@functools.lru_cache(maxsize=4096)
def _view(
    op: Op, shape: Shape, dtype: DType, strides: Shape, *attrs: tuple[str, Any]
) -> tuple[int, Shape, Shape] | None:
    """The offset, shape and strides of a view, or None if it needs memory of its own."""
    graph, unit = Graph(dtype), dtype.itemsize
    x = graph.input(shape, dtype, tuple(stride // unit for stride in strides))
    node = graph.apply(op, x, **dict(attrs))._value
    if node.base is not x._value:
        return None
    return node.offset * unit, node.shape, tuple(stride * unit for stride in node.strides)


@functools.lru_cache(maxsize=1024)
def _copier(backend: CupyBackend, layout: tuple[Shape, DType, Shape]) -> Run:
    return backend._compile(lambda x: [x.backend.tensor(x.backend.copy(x._value))], [layout])


class _Exported:
    """A tensor for DLPack. CuPy's own `copy` would land on whichever device is current."""

    def __init__(self, backend: CupyBackend, tensor: Tensor) -> None:
        self._backend, self._tensor, self.strides = backend, tensor, tensor._value.strides

    def copy(self) -> _Exported:
        return _Exported(self._backend, self._backend._copy(self._tensor))

    def __dlpack_device__(self) -> Any:
        array = self._tensor._value
        start = DeviceArray(array.memory, array.address, (0,), INT64)
        return self._in_cupy(start).__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        self._backend._gpu.index_errors.raise_pending()
        with self._backend._gpu.current():
            return self._in_cupy(self._tensor._value).__dlpack__(**options)

    def _in_cupy(self, array: DeviceArray) -> Any:
        device = self._backend._gpu
        if array.dtype.name == "bfloat16" and device.cupy.__version__.startswith("13."):
            raise TypeError("__dlpack__: bfloat16 needs CuPy 14; upgrade, or convert with astype")
        strides = None if array.is_contiguous else array.strides
        return device.cupy.ndarray(array.shape, array.dtype, device.pointer(array), strides)
