"""A strict stand-in for CuPy with two devices. It runs the CUDA source itself, built for the host.

It has only the names that ruda calls, and test_cupy_names.py finds each of them in the real CuPy.
Its arrays do no arithmetic and do not convert to NumPy. Kernels, copies and products may touch only
live memory of the right device, and new memory holds garbage. It says nothing about speed.
"""

import collections
import contextlib
import ctypes
import threading
from types import SimpleNamespace

import numpy as np

from ruda.kernel.cuda import gpu
from tests.gpu import host_build

__version__ = "13.6.0"  # the last without bfloat16, which NumPy could not take from it either
DEVICES = 2
# Of uploads, downloads, waits, peer copies, loads, launches, products and library calls.
counts = collections.Counter()
compiled = {}  # the source of every kernel that was loaded, in order
# What a launch costs: the bytes of all the sectors that it reads or writes, the same with a sector
# counted for each request of a warp, the loads and stores of all threads, and those of the busiest.
COSTS = ("bytes moved", "bytes requested", "accesses", "serial accesses")
_meters = []


@contextlib.contextmanager
def metered():
    """The sums of `COSTS` over all launches, and of the bytes that products move. Also the number
    of "launches", with products, the "most blocks" of one, and the "peak bytes" newly allocated."""
    _meters.append(costs := collections.Counter())
    try:
        yield costs
    finally:
        _meters.pop()


contexts = set()  # the devices on which the process has opened one


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def use(self):
        _current.streams[_current.device] = self


Stream.null = Stream(null=True)


class _Current(threading.local):
    def __init__(self):
        self.device, self.has_context, self.streams = 0, False, [Stream.null] * DEVICES
        self.on_linalg_error = "ignore"


_current = _Current()


class CUDARuntimeError(RuntimeError):
    pass


def getDevice():
    return _current.device


def setDevice(device):
    """As it has since CUDA 12, this opens a context."""
    if not 0 <= device < DEVICES:
        raise CUDARuntimeError("cudaErrorInvalidDevice")
    _current.device, _current.has_context = device, True
    contexts.add(device)


def ctxGetCurrent():
    return 2000 + _current.device if _current.has_context else 0


def get_current_stream(device_id=-1):
    return _current.streams[_current.device if device_id < 0 else device_id]


def _queue(stream=None):
    """Work on one stream is in order. Between two, ruda would need events, and it has none."""
    setDevice(_current.device)
    if (stream or get_current_stream()).ptr:
        raise CUDARuntimeError("this is not ordered with the work on the default stream")


def deviceSynchronize():
    counts["waits"] += 1


def _bytes(address, size, device):
    found = host_build.device().device_of(address, size)
    if found != device:
        raise CUDARuntimeError("illegal address" if found < 0 else "address on another device")
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Device:
    def __init__(self, device):
        self._number = device

    @property
    def compute_capability(self):
        before = getDevice()
        setDevice(self._number)
        setDevice(before)
        return "80"


class BaseMemory:
    def __init__(self, size):
        # As in CuPy's pool, it starts at a multiple of 512. The gap after the end keeps an overrun
        # from landing in another allocation.
        data = np.full(512 + size + 64, 0xFF, np.uint8)
        self._data, self._device = data[-data.ctypes.data % 512 :][:size], _current.device
        self._free, self._meters = host_build.device().freed, list(_meters)
        for costs in self._meters:
            costs["bytes in use"] += size
            costs["peak bytes"] = max(costs["peak bytes"], costs["bytes in use"])
        self.ptr = self._data.ctypes.data if size else 0
        if size:
            host_build.device().allocated(self.ptr, size, self._device)

    def __del__(self):
        self._free(self.ptr)
        for costs in self._meters:
            costs["bytes in use"] -= self._data.size


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self._data, self._device = ptr, _bytes(ptr, size, device_id), device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset

    def copy_from_host(self, mem, size):
        counts.update(["uploads", "waits"])
        _bytes(self.ptr, size, _current.device)[:] = bytearray(ctypes.string_at(mem, size))

    def memset_async(self, value, size):
        _queue()
        _bytes(self.ptr, size, _current.device)[:] = value


def alloc(size):
    _queue()  # the pool has a list of free blocks for each stream
    return MemoryPointer(BaseMemory(size), 0)


class ndarray:
    def __init__(self, shape, dtype, memptr, strides=None):
        if np.dtype(dtype).kind not in "biufc":
            raise ValueError(f"Unsupported dtype {dtype}")
        self.data, self.shape, self.dtype, self.strides = memptr, shape, np.dtype(dtype), strides

    def _view(self):
        memory, offset = self.data.mem, self.data.ptr - self.data.mem.ptr
        if memory._device != _current.device:
            raise CUDARuntimeError("the array is on another device")
        return np.ndarray(self.shape, self.dtype, memory._data, offset, self.strides)

    def get(self):
        _queue()
        counts.update(["downloads", "waits"])
        return self._view().copy()

    def copy(self):
        return _new(self._view())

    def all(self):
        return _new(self._view().all())

    def diagonal(self, offset=0, axis1=0, axis2=1):
        return self._sharing(self._view().diagonal(offset, axis1, axis2))

    def reshape(self, *shape):
        return self._sharing(self._view().reshape(*shape, copy=False))

    def view(self, dtype=None):
        return self._sharing(self._view().view(dtype))

    def __getitem__(self, index):
        if type(index) is not slice:
            raise TypeError(f"expected a slice, got {index!r}")
        return self._sharing(self._view()[index])

    def _sharing(self, view):
        pointer = MemoryPointer(self.data.mem, view.ctypes.data - self.data.mem.ptr)
        return ndarray(view.shape, view.dtype, pointer, view.strides)

    def __bool__(self):
        return bool(self.get())

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack_device__(self):
        return 1, 0  # the CPU, where the memory really is, so that NumPy and PyTorch can take it

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """The capsule keeps the allocation alive."""
        view = self._view()
        holder = _Holder(view.__array_interface__, self)
        return np.asarray(holder).__dlpack__(max_version=max_version, copy=copy)


class _Holder:
    def __init__(self, interface, owner):
        self.__array_interface__, self._owner = interface, owner


def array(obj):
    if type(obj) is not np.ndarray:
        raise TypeError(f"expected a host array, got {type(obj)}")
    counts["uploads"] += 1
    result = ndarray(obj.shape, obj.dtype, alloc(obj.nbytes))
    result._view()[...] = obj
    return result


def _new(values):
    values = np.asarray(values)
    result = ndarray(values.shape, values.dtype, alloc(values.nbytes))
    result._view()[...] = values
    return result


def isfinite(x, /):
    return _new(np.isfinite(x._view()))


def copyto(dst, src):
    _queue()
    if (dst.shape, dst.dtype) != (src.shape, src.dtype):
        raise TypeError(f"got {src.shape} of {src.dtype} for {dst.shape} of {dst.dtype}")
    dst._view()[...] = src._view()


def _called(function, *arrays, dtypes="fd", **options):
    """What NumPy's `function` gives, in new device memory."""
    counts["library calls"] += 1
    views = [x._view() for x in arrays]
    if any(x.dtype.char not in dtypes or x.dtype != views[0].dtype or not x.size for x in views):
        raise TypeError(f"{function.__name__} does not take {views}")
    with np.errstate(all="ignore"):
        results = function(*views, **options)
    return tuple(map(_new, results)) if isinstance(results, tuple) else _new(results)


def _factored(function, a, *more, **options):
    """As in CuPy, a factorization that fails gives garbage unless `errstate` says to raise."""
    if not np.isfinite(a._view()).all():
        raise CUDARuntimeError("cuSOLVER promises nothing for a matrix that is not finite")
    if any(b.shape[:-1] != a.shape[:-1] for b in more):
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    try:
        return _called(function, a, *more, **options)
    except np.linalg.LinAlgError:
        if _current.on_linalg_error == "raise":
            raise
        return (a, *more)[-1].copy()


@contextlib.contextmanager
def errstate(*, linalg=None):
    before, _current.on_linalg_error = _current.on_linalg_error, linalg
    try:
        yield
    finally:
        _current.on_linalg_error = before


def cholesky(a):
    return _factored(np.linalg.cholesky, a)


def solve(a, b):
    return _factored(np.linalg.solve, a, b)


def inv(a):
    return _factored(np.linalg.inv, a)


def det(a):
    return _factored(np.linalg.det, a)


def slogdet(a):
    return _factored(np.linalg.slogdet, a)


def qr(a, mode="reduced"):
    return _factored(np.linalg.qr, a, mode=mode)


def eigh(a):
    return _factored(np.linalg.eigh, a)


def eigvalsh(a):
    return _factored(np.linalg.eigvalsh, a)


def svd(a, full_matrices=True, compute_uv=True):
    return _factored(np.linalg.svd, a, full_matrices=full_matrices, compute_uv=compute_uv)


def _substituted(a, b, lower):
    """cuBLAS reads one triangle, and divides by a zero on the diagonal without complaint."""
    x, size = np.zeros_like(b), a.shape[-1]
    a = np.tril(a) if lower else np.triu(a)
    for row in range(size) if lower else reversed(range(size)):
        rest = b[..., row, :] - (a[..., row, :, None] * x).sum(-2)
        x[..., row, :] = rest / a[..., row, row, None]
    return x


def solve_triangular(a, b, trans=0, lower=False):
    assert not trans
    return _factored(_substituted, a, b, lower=lower)


def _transformed(function, dtypes, a, **options):
    if a.data.ptr % (2 * np.finfo(a.dtype).dtype.itemsize):
        raise CUDARuntimeError("CUFFT_INVALID_VALUE: the data is not aligned to a complex number")
    return _called(function, a, dtypes=dtypes, **options)


def fft(a, n=None, axis=-1, norm=None):
    return _transformed(np.fft.fft, "FD", a, n=n, axis=axis, norm=norm)


def ifft(a, n=None, axis=-1, norm=None):
    return _transformed(np.fft.ifft, "FD", a, n=n, axis=axis, norm=norm)


def rfft(a, n=None, axis=-1, norm=None):
    return _transformed(np.fft.rfft, "fd", a, n=n, axis=axis, norm=norm)


def irfft(a, n=None, axis=-1, norm=None):
    real_bins = np.take(a._view(), [0] if n % 2 else [0, n // 2], axis)
    if real_bins.imag.any():
        raise CUDARuntimeError("cuFFT's result is undefined for a spectrum that is not Hermitian")
    return _transformed(np.fft.irfft, "FD", a, n=n, axis=axis, norm=norm)


def from_dlpack(array):
    view = np.from_dlpack(array)
    _bytes(view.ctypes.data, 1, _current.device)
    memory = SimpleNamespace(ptr=view.ctypes.data, owner=view)
    return ndarray(view.shape, view.dtype, MemoryPointer(memory, 0), view.strides)


def getDeviceCount():
    return DEVICES


def memcpyPeer(dst, dstDevice, src, srcDevice, size):
    counts["peer copies"] += 1
    _bytes(dst, size, dstDevice)[:] = _bytes(src, size, srcDevice)


def getVersion():
    return 0, 0  # no NVRTC's, so that the kernel cache keeps these "cubins" apart


def compile_using_nvrtc(source, options):
    assert type(options) is tuple and "--fmad=false" in options  # as host_build assumes
    return source.encode(), None


class Module:
    def load(self, cubin):
        counts["loads"] += 1
        compiled[cubin.decode()] = None
        self._library, self._device = host_build.kernel(cubin.decode()), _current.device

    def get_function(self, name):
        assert hasattr(self._library, name)
        return Function(self, name)


class Function:
    def __init__(self, module, funcname):
        library, self._device = module._library, module._device
        self._entry = ctypes.cast(library.enter, ctypes.c_void_p), library.image
        self._bytes = ctypes.c_int.in_dll(library, "argument_bytes").value

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        _queue(stream)
        (blocks,), (threads,), (words,) = grid, block, args
        if self._device != _current.device:
            raise CUDARuntimeError("the kernel was loaded on another device")
        if type(words) is not np.ndarray or words.size != 1 or words.nbytes != self._bytes:
            raise TypeError(f"the kernel takes one struct of {self._bytes} bytes, got {words!r}")
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and self._bytes <= 32764):
            raise CUDARuntimeError(f"invalid launch: {grid}, {block}, {self._bytes} bytes")
        counts["launches"] += 1
        arguments = (words.ctypes.data, self._bytes, blocks, threads, self._device)
        own = (ctypes.c_long * len(COSTS))() if _meters else None
        if failure := host_build.device().launch(*self._entry, *arguments, own):
            raise CUDARuntimeError(failure.decode())
        for costs in _meters:
            costs.update(dict(zip(COSTS, own)), launches=1)
            costs["most blocks"] = max(costs["most blocks"], blocks)


def get_cublas_handle():
    return 1000 + _current.device


_DATA_TYPES = {0: "float32", 1: "float64", 2: "float16", 14: "bfloat16"}
# The (inputs, result, arithmetic) that cuBLAS documents, of those that are of use here.
_PRODUCTS = {(0, 0, 68), (0, 0, 77), (1, 1, 70), (2, 0, 68), (14, 0, 68)}


def _matrices(address, data_type, shape, leading, stride, is_transposed=False):
    """A batch of matrices whose columns are adjacent in memory."""
    batch, rows, columns = (shape[0], shape[2], shape[1]) if is_transposed else shape
    dtype = np.dtype(_DATA_TYPES[data_type])
    if not rows <= leading < 2**31 or stride < 0 or address % dtype.itemsize:
        raise CUDARuntimeError("CUBLAS_STATUS_INVALID_VALUE")
    reach = (batch - 1) * stride + (columns - 1) * leading + rows
    memory = _bytes(address, reach * dtype.itemsize, _current.device)
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    result = np.ndarray((batch, rows, columns), dtype, memory, 0, strides)
    return result.swapaxes(1, 2) if is_transposed else result


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB,
    beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    _queue()
    if handle != get_cublas_handle() or algo != -1:
        raise CUDARuntimeError("CUBLAS_STATUS_INVALID_VALUE")
    if Atype != Btype or (Atype, Ctype, computeType) not in _PRODUCTS:
        raise CUDARuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    counts.update(["products", f"{_DATA_TYPES[Atype]} products"])
    result = _matrices(C, Ctype, (batchCount, m, n), ldc, strideC)
    a = _matrices(A, Atype, (batchCount, m, k), lda, strideA, transa)
    b = _matrices(B, Btype, (batchCount, k, n), ldb, strideB, transb)
    for costs in _meters:
        costs.update({"bytes moved": a.nbytes + b.nbytes + result.nbytes}, launches=1)
        costs["multiplications"] += result.size * k
    a, b = a.astype(result.dtype), b.astype(result.dtype)
    if computeType == 77:  # TF32 keeps 10 bits of mantissa
        a, b = (((x.view("u4") + 0x1000) & 0xFFFFE000).view("f4") for x in (a, b))
    scalar = ctypes.c_double if computeType == 70 else ctypes.c_float
    alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
    with np.errstate(all="ignore"):
        result[...] = alpha * (a @ b) + (beta * result if beta else 0)


def _cublas_version(handle):
    return 130000


def getDeviceProperties(device):
    return {"name": b"the stand-in for a GPU", "totalGlobalMem": 2**33}


def driverGetVersion():
    return 13000


def runtimeGetVersion():
    return 13000


def _namespace(*members, **more):
    return SimpleNamespace(**{member.__name__: member for member in members}, **more)


cuda = _namespace(
    *(Device, BaseMemory, UnownedMemory, MemoryPointer, Module, Function, Stream),
    *(alloc, get_cublas_handle, get_current_stream),
    driver=_namespace(ctxGetCurrent),
    runtime=_namespace(
        *(CUDARuntimeError, getDeviceCount, getDevice, setDevice, deviceSynchronize, memcpyPeer),
        *(getDeviceProperties, driverGetVersion, runtimeGetVersion),
    ),
    nvrtc=_namespace(getVersion),
    compiler=_namespace(compile_using_nvrtc),
    cublas=_namespace(
        gemmStridedBatchedEx,
        getVersion=_cublas_version,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70,
        CUBLAS_COMPUTE_32F_FAST_TF32=77,
        CUBLAS_GEMM_DEFAULT=-1,
    ),
)
# All that ruda gets to see.
cupy = type("cupy", (), {"__version__": __version__, "cuda": cuda, "ndarray": ndarray})()
cupy.array, cupy.from_dlpack = array, from_dlpack
cupy.isfinite, cupy.copyto = isfinite, copyto
cupy.linalg = _namespace(cholesky, solve, inv, det, slogdet, qr, eigh, eigvalsh, svd)
cupy.fft = _namespace(fft, ifft, rfft, irfft)
cupyx = _namespace(errstate, scipy=_namespace(linalg=_namespace(solve_triangular)))


def install(monkeypatch):
    monkeypatch.setattr(gpu, "library", lambda: cupy)
    monkeypatch.setattr(gpu, "extensions", lambda: cupyx)
