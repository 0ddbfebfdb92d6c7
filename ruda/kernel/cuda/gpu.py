"""One GPU: its memory, its compiled kernels and its deferred index errors.

Of CuPy, ruda uses the allocator, copies, NVRTC, the launcher and cuBLAS. It describes arrays
itself, so every dtype works and no array function can wait for the host or promote differently.
Only linear algebra and FFTs call CuPy's array functions, in library.py.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import textwrap
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...tensor import ops
from ...tensor.dtypes import INT64, DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from ...transaction import Transaction
from .. import disk
from .. import strides as layout
from .prelude import PRELUDE

# Every product is rounded, as on the CPU. CuPy's RawKernel would also flush subnormals to zero.
OPTIONS = ("--std=c++17", "--fmad=false")
# CuPy pins the host memory for an upload, and keeps it for the next. That suits a batch. What is
# larger goes through the driver, which stages it in pieces while the host waits.
LARGEST_PINNED = 2**28
_INSTALL = "install ruda with its extra `cuda` (for CUDA 13) or `cuda12`"


@functools.cache
def library() -> Any:
    try:
        import cupy
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "is missing" if is_missing else f"cannot be loaded ({_summary(error)})"
        raise ImportError(f"CupyBackend: CuPy {cause}; {_INSTALL}") from error
    return cupy


def extensions() -> Any:
    """`cupyx`, which has the switch for cuSOLVER's errors, and triangular solves."""
    import cupyx.scipy.linalg

    return cupyx


def missing_library(name: str, error: ImportError) -> ImportError:
    return ImportError(f"{name}: a CUDA library cannot be loaded ({_summary(error)}); {_INSTALL}")


def _summary(error: Exception) -> str:
    """On one line. CuPy's messages can fill a page."""
    return textwrap.shorten(str(error).replace("=" * 10, ""), 300) or type(error).__name__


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


class _Current:
    """Makes a device and its default stream the thread's current ones, for a `with` block.

    One stream orders all of ruda's work: that of every thread, copies between devices, and the
    reuse of freed memory.
    """

    __slots__ = ("_cuda", "_device", "_number", "_stream")

    def __init__(self, cuda: Any, number: int) -> None:
        self._cuda, self._number = cuda, number

    def __enter__(self) -> None:
        cuda = self._cuda
        # A thread without a context reports device 0. Going back to it would open a context there,
        # which takes about 0.5 GB, and fails if another process has that GPU to itself.
        self._device = cuda.runtime.getDevice() if cuda.driver.ctxGetCurrent() else None
        if self._device != self._number:
            cuda.runtime.setDevice(self._number)
        self._stream = cuda.get_current_stream(self._number)
        if self._stream.ptr:
            cuda.Stream.null.use()

    def __exit__(self, *error: object) -> None:
        if self._stream.ptr:
            self._stream.use()
        if self._device not in (None, self._number):
            self._cuda.runtime.setDevice(self._device)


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
        self.current = functools.partial(_Current, cupy.cuda, number)
        self.kernel = functools.cache(self._load)
        with _needed("NVRTC, NVIDIA's compiler, cannot be loaded", _INSTALL, ImportError):
            self.nvrtc_version: tuple[int, int] = cupy.cuda.nvrtc.getVersion()
        with _needed("cuBLAS cannot be loaded", _INSTALL, ImportError):
            self.cublas = cupy.cuda.cublas
        remedy = "see whether it is free, and whether its driver fits CuPy's CUDA version"
        with _needed(f"GPU {number} cannot be used", remedy), self.current():
            self.capability = int(cupy.cuda.Device(number).compute_capability)
            self.cublas_version: int = self.cublas.getVersion(cupy.cuda.get_cublas_handle())
            self.index_errors = IndexErrors(self)
        remedy = "before sm_75 a GPU needs the extra `cuda12`, and a new one needs a new NVRTC"
        with _needed(f"no kernel can be built for sm_{self.capability}", remedy), self.current():
            self.kernel("KERNEL(1) {}")

    def empty(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> DeviceArray:
        pointer = self.cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        return DeviceArray(pointer.mem, pointer.ptr, shape, dtype, strides)

    def upload(self, array: Array) -> DeviceArray:
        """The host does not wait for the GPU, unless the array is larger than `LARGEST_PINNED`."""
        data = array.ravel().view(np.uint8)
        if data.size > LARGEST_PINNED:
            pointer = self.cupy.cuda.alloc(data.size)
            pointer.copy_from_host(data.ctypes.data, data.size)
        else:
            pointer = self.cupy.array(data).data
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

    def add_launch(
        self, transaction: Transaction, kernel: Any, words: Array, blocks: int, threads: int
    ) -> None:
        """A launch for this thread to commit. It is all native calls, which `current` is not."""
        cuda = self.cupy.cuda
        before = cuda.runtime.getDevice()  # which has a context, if the thread has used `current`
        if before != self.number:
            transaction.add(cuda.runtime.setDevice, self.number)
        transaction.add(kernel, (blocks,), (threads,), (by_value(words),), 0, cuda.Stream.null)
        if before != self.number:
            transaction.add(cuda.runtime.setDevice, before)

    def synchronize(self) -> None:
        with self.current():
            self.cupy.cuda.runtime.deviceSynchronize()

    def _load(self, source: str) -> Any:
        cuda, source = self.cupy.cuda, PRELUDE + source
        facts = repr((self.nvrtc_version, self.capability, OPTIONS, source))
        name = "cuda_" + hashlib.sha256(facts.encode()).hexdigest()[:32]
        module = cuda.Module()
        module.load(
            disk.cached(name, lambda: cuda.compiler.compile_using_nvrtc(source, OPTIONS)[0])
        )
        return module.get_function("kernel")


@contextlib.contextmanager
def _needed(problem: str, remedy: str, kind: type[Exception] = RuntimeError) -> Iterator[None]:
    """CuPy raises errors of many classes. A program that falls back to the CPU catches two."""
    try:
        yield
    except Exception as error:
        raise kind(f"CupyBackend: {problem} ({_summary(error)}); {remedy}") from error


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
