"""The standard's ways to make a tensor. Without a `device` it is on the CPU."""

import math

import numpy as np

from ..settings import check_value
from ..tensor import Backend, Tensor, dtypes, shapes, stack
from ..tensor.dispatch import expect_tensor
from ..tensor.dtypes import BOOL, INT64, DTypeLike
from ..tensor.shapes import Axes
from .datatypes import backend_for
from .manipulation import broadcast_arrays

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like",
    "linspace", "meshgrid", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def astype(
    x: Tensor, dtype: DTypeLike, /, *, copy: bool = True, device: Backend | None = None
) -> Tensor:
    """`x` in another dtype, and perhaps on another backend. Gradients flow back."""
    backend = backend_for("astype", device, expect_tensor("astype", x))
    if backend.float_dtype == x.backend.float_dtype:
        return x.to_device(backend).astype(dtype)
    return x._move(backend, dtypes.resolve(dtype))  # without a stop at that backend's float dtype


def asarray(
    obj: object,
    /,
    *,
    dtype: DTypeLike = None,
    device: Backend | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor of `obj`. Python floats take the backend's float dtype, and arrays keep theirs."""
    if isinstance(obj, Tensor):
        result = astype(obj, obj.dtype if dtype is None else dtype, device=device)
        if copy is False and (result.dtype, result.backend.base) != (obj.dtype, obj.backend.base):
            raise ValueError("asarray: another dtype or device needs a copy; leave out copy=False")
        return result
    if copy is False:
        raise ValueError("asarray: a tensor holds its own copy of the data; leave out copy=False")
    if isinstance(obj, list | tuple):
        if (inside := _first_tensor(obj)) is not None:  # whose gradient must not be lost
            backend = backend_for("asarray", device, inside)
            return stack([asarray(x, dtype=dtype, device=backend) for x in obj])
    elif dtype is None and (hasattr(obj, "dtype") or isinstance(obj, memoryview)):
        dtype = np.asarray(obj).dtype
    return Tensor(obj, backend_for("asarray", device), dtype)


def _first_tensor(value: object) -> Tensor | None:
    if isinstance(value, list | tuple):
        return next((x for x in map(_first_tensor, value) if x is not None), None)
    return value if isinstance(value, Tensor) else None


def from_dlpack(x: object, /, *, device: Backend | None = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, in its dtype."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise BufferError("from_dlpack: a tensor holds its own copy; leave out copy=False")
    backend = backend_for("from_dlpack", device)
    values = backend.base._read_dlpack(x)
    return Tensor(values, backend, values.dtype)


def full(
    shape: Axes, fill_value: float, *, dtype: DTypeLike = None, device: Backend | None = None
) -> Tensor:
    """A tensor filled with one value, whose Python type decides the dtype unless that is given."""
    if dtype is None and isinstance(fill_value, int | np.integer | np.bool_):
        dtype = BOOL if isinstance(fill_value, bool | np.bool_) else INT64
    return Tensor.full(shape, fill_value, backend_for("full", device), dtype)


def zeros(shape: Axes, *, dtype: DTypeLike = None, device: Backend | None = None) -> Tensor:
    """A tensor of zeros."""
    return Tensor.zeros(shape, backend_for("zeros", device), dtype)


def ones(shape: Axes, *, dtype: DTypeLike = None, device: Backend | None = None) -> Tensor:
    """A tensor of ones."""
    return Tensor.ones(shape, backend_for("ones", device), dtype)


def full_like(
    x: Tensor, /, fill_value: float, *, dtype: DTypeLike = None, device: Backend | None = None
) -> Tensor:
    """A tensor like `x`, filled with one value."""
    backend = backend_for("full_like", device, expect_tensor("full_like", x))
    return Tensor.full(x.shape, fill_value, backend, x.dtype if dtype is None else dtype)


def zeros_like(x: Tensor, /, *, dtype: DTypeLike = None, device: Backend | None = None) -> Tensor:
    """Zeros like `x`."""
    return full_like(expect_tensor("zeros_like", x), 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: DTypeLike = None, device: Backend | None = None) -> Tensor:
    """Ones like `x`."""
    return full_like(expect_tensor("ones_like", x), 1, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like  # nothing could write to it later


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike = None,
    device: Backend | None = None,
) -> Tensor:
    """The values from `start` up to `stop`, or from 0 up to `start`, that are `step` apart."""
    backend, ends = backend_for("arange", device), (0, start) if stop is None else (start, stop)
    if step == 0 or not all(map(math.isfinite, (*ends, step))):
        raise ValueError(
            f"arange: needs finite ends and a step other than 0, got {ends} and {step}"
        )
    if all(isinstance(x, int | np.integer) for x in (*ends, step)):
        return Tensor.arange(range(*shapes.integers("arange", (*ends, step))), backend, dtype)
    return Tensor(np.arange(ends[0], ends[1], step), backend, dtype)


def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: DTypeLike = None,
    device: Backend | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which is the last if `endpoint`."""
    backend, (count,) = backend_for("linspace", device), shapes.as_shape("linspace", [num])
    return Tensor.linspace(start, stop, count if endpoint else count + 1, backend, dtype)[:count]


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike = None,
    device: Backend | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k`."""
    shape = shapes.as_shape("eye", [n_rows, n_rows if n_cols is None else n_cols])
    return ones(shape, dtype=dtype, device=backend_for("eye", device)).tril(k).triu(k)


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """The last two axes with zeros above diagonal `k`."""
    return expect_tensor("tril", x).tril(k)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """The last two axes with zeros below diagonal `k`."""
    return expect_tensor("triu", x).triu(k)


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector along its own axis of one grid. With "xy" the first two axes are exchanged."""
    check_value("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        expect_tensor("meshgrid", x).reshape(x.size, *[1] * (len(arrays) - 1 - axis))
        for x, axis in zip(arrays, axes)
    ]
    return broadcast_arrays(*lines)
