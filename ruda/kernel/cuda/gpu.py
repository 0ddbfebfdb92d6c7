"""One GPU: its memory, its compiled kernels and its deferred index errors.

Of CuPy, ruda uses the allocator, copies, NVRTC, the launcher and cuBLAS. It describes arrays
itself, so every dtype works and no array function can wait for the host or promote differently.
"""

from __future__ import annotations

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...tensor import ops
from ...tensor.dtypes import INT64, DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from .. import disk
from .. import strides as layout
from .prelude import PRELUDE

# Every product is rounded, as on the CPU. CuPy's RawKernel would also flush subnormals to zero.
OPTIONS = ("--std=c++17", "--fmad=false")


@functools.cache
def library() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "CupyBackend: CuPy is missing; install ruda with its extra `cuda` (for CUDA 13) or "
            "`cuda12`, or run: pip install cupy-cuda13x"
        ) from error
    return cupy


@functools.lru_cache(maxsize=4096)
def byte_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(stride * itemsize for stride in layout.dense(shape))


class DeviceArray:
    """A strided view of `memory`. Strides count bytes, and are 0 on axes of size 1."""

    __slots__ = (
        "__weakref__",
        "address",
        "dtype",
        "extremes",
        "is_part",
        "memory",
        "shape",
        "strides",
    )

    def __init__(
        self, memory: Any, address: int, shape: Shape, dtype: DType, strides: Shape | None = None
    ) -> None:
        self.memory, self.address, self.shape, self.dtype = memory, address, shape, dtype
        self.strides = byte_strides(shape, dtype.itemsize) if strides is None else strides
        # The least and the greatest value, known for integers that came from the host.
        self.extremes: tuple[int, int] | None = None
        self.is_part = False  # whether it may leave some of its memory out

    def check_extremes(self, name: str, lowest: int, size: int) -> None:
        for index in self.extremes or ():
            if not lowest <= index < size:
                raise ops.index_error(index, name, lowest, size)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == byte_strides(self.shape, self.dtype.itemsize)


class Gpu:
    """Allocating and launching need this to be the current device: `with gpu.current():`."""

    def __init__(self, cupy: Any, number: int) -> None:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(
                f"CupyBackend: found no GPU ({error}); install an NVIDIA driver that fits CuPy's "
                "CUDA version, or use NumpyBackend()"
            ) from None
        if number >= count:
            raise ValueError(f"CupyBackend: there is no device {number}; CUDA sees {count}")
        self.cupy, self.number = cupy, number
        self.current: Callable[[], Any] = functools.partial(cupy.cuda.Device, number)
        self.capability = int(self.current().compute_capability)
        self.kernel = functools.cache(self._load)
        self.index_errors = IndexErrors(self)

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> DeviceArray:
        pointer = self.cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        return DeviceArray(pointer.mem, pointer.ptr, shape, dtype, strides)

    def upload(self, array: Array) -> DeviceArray:
        """CuPy stages the bytes in pinned memory, so the host does not wait for the GPU."""
        pointer = self.cupy.array(array.ravel().view(np.uint8)).data
        return DeviceArray(pointer.mem, pointer.ptr, array.shape, array.dtype)

    def download(self, array: DeviceArray) -> Array:
        """Waits for the GPU. The array is contiguous."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        size = array.size * array.dtype.itemsize
        data: Array = self.cupy.ndarray((size,), np.uint8, self.pointer(array)).get()
        return data.view(array.dtype).reshape(array.shape)

    def pointer(self, array: DeviceArray) -> Any:
        return self.cupy.cuda.MemoryPointer(array.memory, array.address - array.memory.ptr)

    def launch(self, source: str, words: Sequence[Any], blocks: int, threads: int) -> None:
        if blocks:
            self.kernel(source)((blocks,), (threads,), (by_value(np.array(words, INT64)),))

    def _load(self, source: str) -> Any:
        cuda, source = self.cupy.cuda, PRELUDE + source
        facts = repr((cuda.nvrtc.getVersion(), self.capability, OPTIONS, source))
        name = "cuda_" + hashlib.sha256(facts.encode()).hexdigest()[:32]
        module = cuda.Module()
        module.load(
            disk.cached(name, lambda: cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0])
        )
        return module.get_function("kernel")


@functools.cache
def find_gpu(cupy: Any, number: int) -> Gpu:
    return Gpu(cupy, number)


@functools.cache
def _struct(count: int) -> DType:
    return np.dtype((np.void, count * INT64.itemsize))


def by_value(words: Array) -> Array:
    """CuPy passes an array of one element by value, here as a struct."""
    return words.view(_struct(len(words)))


class IndexErrors:
    """Kernels note a bad index in `status`, and the next read raises it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._lock = gpu, threading.Lock()
        self._checks: dict[tuple[str, int, int, bool], int] = {}
        self.is_pending = False  # whether a check has run since the last read
        # Those of the devices that sent tensors here since then.
        self.inherited: set[IndexErrors] = set()
        with gpu.current():
            self.status = gpu.upload(np.zeros(2, INT64))  # the number of a check, and the index

    def register(self, name: str, lowest: int, size: int, is_unsigned: bool) -> int:
        with self._lock:
            return self._checks.setdefault((name, lowest, size, is_unsigned), len(self._checks) + 1)

    def raise_pending(self) -> None:
        while self.inherited:
            self.inherited.pop().raise_pending()
        if not self.is_pending:
            return
        with self._lock, self._gpu.current():
            self.is_pending = False
            check, index = self._gpu.download(self.status).tolist()
            if check:
                self._gpu.pointer(self.status).memset_async(0, 2 * INT64.itemsize)
                name, lowest, size, is_unsigned = list(self._checks)[check - 1]
                error = ops.index_error(index % 2**64 if is_unsigned else index, name, lowest, size)
                error.add_note("An earlier op on the GPU met this index, and used 0 in its place.")
                raise error
