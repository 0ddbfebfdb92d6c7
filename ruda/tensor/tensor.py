"""`Tensor`: an immutable array on a backend."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType, NoneType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..memory import with_room
from . import dispatch, dtypes, interop, ops, shapes, sizes
from .dtypes import INT64, DType, DTypeLike
from .observer import thread
from .ops import Op
from .protocol import Array, Backend
from .shapes import Axes, Shape
from .tracing import CaptureError, LoopScope, Placeholder, current

if TYPE_CHECKING:
    from ..functions.updates import At
    from .dispatch import Operand
    from .random import Distribution

_Comparison: TypeAlias = "Callable[[Tensor, Operand], Tensor]"


def _unary(op: Op, summary: str) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return dispatch.unary(op, self)

    method.__doc__, method.__qualname__ = summary, f"Tensor.{op.name}"  # by which it is pickled
    return method


def _binary(op: Op) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: dispatch.binary(op, self, other)


def _swapped(op: Op) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: dispatch.binary(op, other, self)


class Tensor:
    """An immutable array on a backend. Operations are spelled as in NumPy.

    `Tensor(data, backend)` copies `data`. Float data takes the backend's float dtype unless
    `dtype` is given. The copy is on no tape.
    """

    # `_value` belongs to the backend: an array on a device, the inner tensor under a decorator.
    __slots__ = ("_node", "_value", "backend", "dtype", "shape")
    backend: Backend
    shape: Shape
    dtype: DType
    _value: Any
    _node: Any

    __array_priority__ = 1000  # `array + tensor` is the tensor's job

    def __new__(cls, data: Any, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        backend = dispatch.place("Tensor", backend)
        if type(data) is np.ndarray and dtype is None and data.dtype.kind in "fi":  # a batch
            own = dtypes.resolve(data.dtype)
            return backend.from_numpy(data, backend.float_dtype if own.kind == "f" else own)
        if isinstance(data, Placeholder):
            return Tensor.full((), data, backend, dtype)  # type: ignore[arg-type]
        source = data if isinstance(data, Tensor) else _as_array(data)
        if dtype is not None:
            dtype = dtypes.resolve(dtype)
            if source is not data and dtypes.is_integer(dtype) and source.size:
                for end in (source.min(), source.max()):  # only arrays wrap around, as in NumPy
                    dispatch.number("Tensor", end.item(), dtype)
        elif dtypes.is_float(dtype := dtypes.resolve(source.dtype)):
            dtype = backend.float_dtype
        is_taping = backend.tapes or current.levels
        if is_taping and dtypes.is_float(dtype) and interop.is_tracked(data):
            interop.warn_gradient_stops("Tensor(data)", "use ruda.stack, astype or to_device")
        if isinstance(source, Tensor):
            return source.detach()._move(backend, dtype)
        return backend.from_numpy(source, dtype)

    # Creation

    @staticmethod
    def full(shape: Axes, value: float, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        """A tensor filled with `value`, of the backend's float dtype unless `dtype` is given."""
        backend = dispatch.place("full", backend)
        dtype = backend.float_dtype if dtype is None else dtypes.resolve(dtype)
        if type(value) not in (int, float) and backend.tapes and interop.is_tracked(value):
            interop.warn_gradient_stops("full", "use value.broadcast_to(shape)")
        value, shape = dispatch.number("full", value, dtype), shapes.as_shape("full", shape)
        return dispatch.create(backend, ops.FULL, value, shape=shape, dtype=dtype)

    @staticmethod
    def zeros(shape: Axes, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        """A tensor of zeros."""
        return Tensor.full(shape, 0, backend, dtype)

    @staticmethod
    def ones(shape: Axes, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        """A tensor of ones."""
        return Tensor.full(shape, 1, backend, dtype)

    @staticmethod
    def arange(stop: int | range, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        """The integers below `stop`, or those of a `range`; int64 unless `dtype` is given."""
        span = stop if isinstance(stop, range) else range(*shapes.integers("arange", [stop]))
        result = dispatch.create(dispatch.place("arange", backend), ops.ARANGE, size=len(span))
        if (span.start, span.step) != (0, 1):
            result = result * span.step + span.start
        return result if dtype is None else result.astype(dtype)

    @staticmethod
    def linspace(
        start: float, stop: float, count: int, backend: Backend, dtype: DTypeLike = None
    ) -> Tensor:
        """`count` evenly spaced values from `start` to `stop`, both included."""
        if interop.is_tracked((start, stop)):
            interop.warn_gradient_stops("linspace", "scale and shift linspace(0, 1, count)")
            start, stop = float(start), float(stop)
        return Tensor(
            np.linspace(start, stop, shapes.as_shape("linspace", [count])[0]), backend, dtype
        )

    @staticmethod
    def eye(size: int, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        """The identity matrix."""
        index = Tensor.arange(shapes.as_shape("eye", [size])[0], backend)
        return (index[:, None] == index).astype(backend.float_dtype if dtype is None else dtype)

    @staticmethod
    def random(
        shape: Axes, distribution: Distribution, backend: Backend, dtype: DTypeLike = None
    ) -> Tensor:
        """A draw from the random stream, such as `Distribution.normal(0, 1)`."""
        return random.draw(shape, distribution, backend, dtype)

    def full_like(self, value: float) -> Tensor:
        """A tensor of this shape, dtype and backend, filled with `value`."""
        return Tensor.full(self.shape, value, self.backend, self.dtype)

    def zeros_like(self) -> Tensor:
        """Zeros of this shape, dtype and backend."""
        return self.full_like(0)

    def ones_like(self) -> Tensor:
        """Ones of this shape, dtype and backend."""
        return self.full_like(1)

    @staticmethod
    def from_primitive(backend: Backend, value: Any, shape: Shape, dtype: DTypeLike) -> Tensor:
        """For those who write a backend: a tensor that holds the backend's own `value`."""
        return make(backend, value, tuple(shape), dtypes.resolve(dtype))

    def into_primitive(self) -> Any:
        """For those who write a backend: the value that it gave to `from_primitive`."""
        return self._value

    # Reading and moving

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def device(self) -> Backend:
        """The backend, under the array API standard's name for it."""
        return self.backend

    def numpy(self) -> Array:
        """The values as a read-only array that never changes."""
        array = self.backend.to_numpy(self).view()
        array.flags.writeable = False
        return array

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"item: a tensor of shape {self.shape} is not a single value")
        return self.backend.to_numpy(self).item()

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self.backend.to_numpy(self).tolist()

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The values converted to `dtype`."""
        if dtype is self.dtype or (dtype := dtypes.resolve(dtype)) == self.dtype:
            return self
        return self._apply(ops.CAST, dtype=dtype)

    def to_device(self, backend: Backend, *, stream: None = None) -> Tensor:
        """The tensor on another backend. Gradients flow back across the move.

        A tensor of its own backend's float dtype takes that of the new backend. `stream` is the
        array API standard's argument, and must be None.
        """
        if stream is not None:
            raise ValueError("to_device: a backend chooses its own stream; leave that argument out")
        backend = dispatch.place("to_device", backend)
        if isinstance(scope := current.capture, LoopScope):
            backend = scope.destination(self, backend)
        follows = self.dtype == self.backend.float_dtype
        return self._move(backend, backend.float_dtype if follows else self.dtype)

    def _move(self, backend: Backend, dtype: DType) -> Tensor:
        lifted = backend._lift(self)
        if lifted is not None:
            return lifted.astype(dtype)
        # Only a tape that the other backend has too can carry a gradient across.
        own = self.backend
        if level := own._level or backend._level:
            return level.moved(self, backend, dtype)
        if own.depth and not (own.is_autodiff and own.tapes <= backend.tapes):
            inner: Tensor = self._value
            return inner._move(backend, dtype)
        return backend._receive(self, dtype)

    def _apply(self, op: Op, **attrs: Any) -> Tensor:
        apply = dispatch.apply if thread.observers else self.backend.apply
        return apply(op, self, **attrs)

    # Autodiff

    def require_grad(self) -> Tensor:
        """A tensor whose gradient `backward` reports. It also works on a computed tensor."""
        return self.backend._require_grad(self)

    @property
    def is_require_grad(self) -> bool:
        """Whether `backward` reports this tensor's gradient."""
        return self._node is not None and self._node.is_reported

    def detach(self) -> Tensor:
        """The same values, cut from the tape."""
        if not self.backend.tapes:
            return self
        if self.backend._level:
            return self.backend._level.detached(self)
        return make(self.backend, self._value.detach(), self.shape, self.dtype)

    def inner(self) -> Tensor:
        """The same values on the inner backend."""
        if not self.backend.is_autodiff:
            return self.backend._level.inner(self) if self.backend._level else self
        result: Tensor = self._value
        return result

    @staticmethod
    def from_inner(tensor: Tensor) -> Tensor:
        """The same values on `Autodiff(tensor.backend)`."""
        backend = dispatch.expect_tensor("from_inner", tensor).backend.with_autodiff()
        return make(backend, tensor, tensor.shape, tensor.dtype)

    def backward(self, keep_tape: bool = False, *, gradient: Operand | None = None) -> Any:
        """The `Gradients` of this tensor's sum, or with a `gradient` of its shape those of
        `(self * gradient).sum()`, in which `gradient` is a constant.

        This tensor then lets go of its tape; pass `keep_tape=True` to differentiate through it
        again. Other tensors keep theirs.
        """
        if not isinstance(keep_tape, (int, np.bool_, np.integer, NoneType)):
            raise TypeError(
                f"backward: keep_tape is True or False, got a {type(keep_tape).__name__}; to "
                "weight the elements of the result, write backward(gradient=...)"
            )
        seed = None if gradient is None else self._seed(gradient)
        return self.backend._backward(self, keep_tape, seed)

    def _seed(self, gradient: Operand) -> Tensor:
        """`gradient` on this tensor's backend and in its dtype."""
        if not isinstance(gradient, Tensor):
            gradient = Tensor(gradient, self.backend.base, self.dtype)
        if gradient.shape != self.shape:
            raise ValueError(
                f"backward: the tensor has shape {self.shape}, but gradient has {gradient.shape}"
            )
        lifted: Tensor = dispatch.unify("backward", (self, gradient))[1][1]
        if lifted.backend._level:
            raise lifted.backend._no_tape("backward")
        while lifted.backend.depth > self.backend.depth:
            lifted = lifted._value
        return lifted.astype(self.dtype)

    def grad(self, gradients: Any) -> Tensor | None:
        """This tensor's gradient on the inner backend, or None if it has none."""
        if not hasattr(gradients, "_by_node"):
            raise TypeError(
                f"grad: expected what backward() returned, got {type(gradients).__name__}"
            )
        result: Tensor | None = gradients.get(self)
        return result

    # Element-wise

    __add__, __radd__ = _binary(ops.ADD), _swapped(ops.ADD)
    __sub__, __rsub__ = _binary(ops.SUBTRACT), _swapped(ops.SUBTRACT)
    __mul__, __rmul__ = _binary(ops.MULTIPLY), _binary(ops.MULTIPLY)
    __truediv__, __rtruediv__ = _binary(ops.DIVIDE), _swapped(ops.DIVIDE)
    __floordiv__, __rfloordiv__ = _binary(ops.FLOOR_DIVIDE), _swapped(ops.FLOOR_DIVIDE)
    __mod__, __rmod__ = _binary(ops.REMAINDER), _swapped(ops.REMAINDER)
    __and__, __rand__ = _binary(ops.AND), _swapped(ops.AND)
    __or__, __ror__ = _binary(ops.OR), _swapped(ops.OR)
    __xor__, __rxor__ = _binary(ops.XOR), _swapped(ops.XOR)
    __lshift__, __rlshift__ = _binary(ops.LEFT_SHIFT), _swapped(ops.LEFT_SHIFT)
    __rshift__, __rrshift__ = _binary(ops.RIGHT_SHIFT), _swapped(ops.RIGHT_SHIFT)
    __lt__, __gt__ = _binary(ops.LESS), _swapped(ops.LESS)
    __le__, __ge__ = _binary(ops.LESS_EQUAL), _swapped(ops.LESS_EQUAL)
    __rpow__ = _swapped(ops.POWER)
    __neg__ = _unary(ops.NEGATIVE, "-x")
    __invert__ = _unary(ops.INVERT, "Logical or bitwise not.")
    __abs__ = abs = _unary(ops.ABS, "|x|")
    sign = _unary(ops.SIGN, "-1, 0 or 1.")
    sqrt = _unary(ops.SQRT, "√x")
    exp = _unary(ops.EXP, "eˣ")
    expm1 = _unary(ops.EXPM1, "eˣ - 1, exact near 0.")
    log = _unary(ops.LOG, "ln x")
    log1p = _unary(ops.LOG1P, "ln(1 + x), exact near 0.")
    sin = _unary(ops.SIN, "sin x")
    cos = _unary(ops.COS, "cos x")
    tanh = _unary(ops.TANH, "tanh x")
    erf = _unary(ops.ERF, "The error function.")

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else dispatch.binary(ops.EQUAL, self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else dispatch.binary(ops.NOT_EQUAL, self, other)

    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return self

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __pow__(self, exponent: Operand) -> Tensor:
        if isinstance(exponent, int | float):
            if not dtypes.is_float(self.dtype):
                if isinstance(exponent, int) and exponent < 0:
                    raise ValueError(f"power: {self.dtype} has no power {exponent}; use a float")
            elif exponent in (2, 3):
                return self * self if exponent == 2 else self * self * self
            elif exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else 1 / self.sqrt()
        return dispatch.binary(ops.POWER, self, exponent)

    def __matmul__(self, other: Operand) -> Tensor:
        return linalg.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return linalg.matmul(other, self)

    def rsqrt(self) -> Tensor:
        """1 / √x"""
        from ..functions.elementary import RSQRT  # which builds on this package

        return dispatch.apply(RSQRT, *dispatch.promoted("rsqrt", (self,), floating=True))

    def floor(self) -> Tensor:
        """Rounded down."""
        return self._apply(ops.FLOOR) if dtypes.is_float(self.dtype) else self

    def ceil(self) -> Tensor:
        """Rounded up."""
        return self._apply(ops.CEIL) if dtypes.is_float(self.dtype) else self

    def round(self) -> Tensor:
        """Rounded to the nearest integer, halves to even."""
        return self._apply(ops.RINT) if dtypes.is_float(self.dtype) else self

    def isnan(self) -> Tensor:
        """True where the value is NaN."""
        return self != self

    def isinf(self) -> Tensor:
        """True where the value is infinite."""
        return self.abs() == math.inf if dtypes.is_float(self.dtype) else self.isnan()

    def isfinite(self) -> Tensor:
        """True where the value is neither NaN nor infinite."""
        return self.abs() < math.inf

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """The values limited to [min, max]. NaN stays NaN, and a limit of NaN gives NaN."""
        result = self if min is None else self._limited(min, Tensor.__lt__, Tensor.__ge__)
        return result if max is None else result._limited(max, Tensor.__gt__, Tensor.__le__)

    def _limited(self, limit: Operand, is_beyond: _Comparison, is_within: _Comparison) -> Tensor:
        if type(limit) in (int, float) and limit == limit:  # which saves two ops
            return functions.where(is_beyond(self, limit), limit, self)
        return functions.where(is_within(self, limit) | self.isnan(), self, limit)

    # Reductions

    def _reduce(self, op: Op, axis: Axes, keepdims: bool) -> Tensor:
        axes = shapes.axes_of(op.name, axis, self.shape)
        if op is not ops.SUM and 0 in self.shape and any(self.shape[at] == 0 for at in axes):
            raise ValueError(f"{op.name}: shape {self.shape} has no values along axes {axes}")
        if not axes:
            return self.astype(self.backend._dtype_for(op, self.dtype))
        result = self._apply(op, axes=axes)
        return result if keepdims else result._reshape(shapes.without(self.shape, axes))

    def _reduce_widened(
        self, name: str, op: Op, axis: Axes, keepdims: bool, **attrs: DType | bool
    ) -> Tensor:
        axes = shapes.axes_of(name, axis, self.shape)
        result = self._apply(op, axes=axes, **attrs)
        return result if keepdims else result._reshape(shapes.without(self.shape, axes))

    def _is_countable(self) -> bool:
        return self.dtype.kind in "fV" or self.dtype.itemsize == 8

    def _countable(self) -> Tensor:
        return self if self._is_countable() else self.astype(INT64)

    def _statistic_dtype(self) -> DType:
        dtype = self.dtype if dtypes.is_float(self.dtype) else self.backend.float_dtype
        return self.backend._sum_dtype(dtype)

    def _precise(self) -> tuple[Tensor, DType]:
        """Values in which statistics do not overflow, and the dtype of the result."""
        dtype = self._statistic_dtype()
        return self.astype(dtypes.working(dtype)), dtype

    def _count(self, name: str, axis: Axes) -> int:
        return math.prod([self.shape[at] for at in shapes.axes_of(name, axis, self.shape)])

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The sum. Integers and booleans add up in 64 bits."""
        if self._is_countable():
            return self._reduce(ops.SUM, axis, keepdims)
        op = composites.reductions.SUM_AS
        return self._reduce_widened("sum", op, axis, keepdims, dtype=INT64, is_mean=False)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest value. Equal values share the gradient."""
        return self._reduce(ops.MAX, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The smallest value. Equal values share the gradient."""
        return self._reduce(ops.MIN, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The arithmetic mean."""
        if self.dtype.kind == "f" and self.dtype.itemsize > 2:
            count = sizes.as_float(self._count("mean", axis))
            return self.sum(axis, keepdims) / count
        op, dtype = composites.reductions.SUM_AS, self._statistic_dtype()
        return self._reduce_widened("mean", op, axis, keepdims, dtype=dtype, is_mean=True)

    def var(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The variance, divided by n - ddof."""
        x, dtype = self._precise()
        count = max(self._count("var", axis) - ddof, 0)
        return (((x - x.mean(axis, True)) ** 2).sum(axis, keepdims) / count).astype(dtype)

    def std(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        """The standard deviation. Its gradient is 0 where it is 0."""
        x, dtype = self._precise()
        count = max(self._count("std", axis) - ddof, 0)
        return ((x - x.mean(axis, True)).norm(axis, keepdims) / math.sqrt(count)).astype(dtype)

    def norm(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The Euclidean norm. It does not overflow, and its gradient at 0 is 0."""
        x, dtype = self._precise()
        if self._count("norm", axis) == 0:
            return x.sum(axis, keepdims).astype(dtype)
        peak = functions.finite_peak(x.abs(), axis, 1.0)
        peak = functions.where(peak == 0, 1.0, peak)
        squares = ((x / peak) ** 2).sum(axis, keepdims)
        root = functions.where(
            squares == 0, 0.0, functions.where(squares == 0, 1.0, squares).sqrt()
        )
        return (root * peak._reshape(root.shape)).astype(dtype)

    def logsumexp(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """ln Σ eˣ, without overflow. Where it is -inf, its gradient is 0."""
        x, dtype = self._precise()
        if self._count("logsumexp", axis) == 0:
            return (x.sum(axis, keepdims) - math.inf).astype(dtype)
        peak = functions.finite_peak(x, axis, 0.0)
        total = (x - peak).exp().sum(axis, keepdims)
        logs = functions.where(total == 0, 1.0, total).log() + peak._reshape(total.shape)
        return functions.where(total == 0, -math.inf, logs).astype(dtype)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The product."""
        axes = shapes.axes_of("prod", axis, self.shape)
        kept, count = shapes.without(self.shape, axes), self._count("prod", axes)
        # All axes at once, so that the product of a part is not rounded to infinity.
        order = [*(at for at in range(self.ndim) if at not in axes), *axes]
        rows = self.transpose(order)._reshape((*kept, count))
        result = rows.cumprod(-1)[..., -1] if count else rows.sum(-1) + 1
        return result._reshape(shapes.reduced(self.shape, axes)) if keepdims else result

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether any value is true."""
        op = composites.reductions.ANY
        return self.detach()._reduce_widened("any", op, axis, keepdims, truth=True)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Whether every value is true."""
        op = composites.reductions.ANY
        return ~self.detach()._reduce_widened("all", op, axis, keepdims, truth=False)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The index of the first largest value; in the flattened tensor if `axis` is None."""
        return self.detach()._first_largest("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        """The index of the first smallest value."""
        reversed_order = -self.detach() if dtypes.is_float(self.dtype) else ~self
        return reversed_order._first_largest("argmin", axis, keepdims)

    def _first_largest(self, name: str, axis: int | None, keepdims: bool) -> Tensor:
        x, at = self._along(name, axis)
        if x.shape[at] == 0:
            raise ValueError(f"{name}: shape {self.shape} has no values along axis {axis}")
        drop = shapes.reduced if keepdims else shapes.without
        shape = drop(self.shape, shapes.axes_of(name, axis, self.shape))
        return x._apply(ops.ARGMAX, axis=at)._reshape(shape)

    def _along(self, name: str, axis: int | None) -> tuple[Tensor, int]:
        if axis is None:
            return self._reshape((self.size,)), 0
        return self, shapes.axis_of(name, axis, self.shape)

    def cumsum(self, axis: int | None = None) -> Tensor:
        """Running sums; of the flattened tensor if `axis` is None."""
        x, axis = self._countable()._along("cumsum", axis)
        return x._apply(ops.CUMSUM, axis=axis)

    def cumprod(self, axis: int | None = None) -> Tensor:
        """Running products; of the flattened tensor if `axis` is None."""
        x, axis = self._countable()._along("cumprod", axis)
        return x._apply(composites.reductions.CUMPROD, axis=axis)

    # Order

    def argsort(self, axis: int = -1, descending: bool = False) -> Tensor:
        """The indices that sort along `axis`. The sort is stable, and NaN counts as largest."""
        x, axis = self.detach()._along("argsort", axis)
        if not descending:
            return x._apply(ops.ARGSORT, axis=axis)
        return (x.shape[axis] - 1 - x.flip(axis).argsort(axis)).flip(axis)

    def sort(self, axis: int = -1, descending: bool = False) -> Tensor:
        """The values in order along `axis`."""
        x, axis = self._along("sort", axis)
        return x.gather(x.argsort(axis, descending), axis)

    def topk(self, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
        """The `k` largest or smallest values along `axis`, in order, and their indices."""
        axis, (k,) = shapes.axis_of("topk", axis, self.shape), shapes.integers("topk", [k])
        if not 0 <= k <= self.shape[axis]:
            raise ValueError(f"topk: k = {k} is out of range for axis {axis} of {self.shape}")
        op = composites.reductions.TOP_PLACES
        indices = self.detach()._apply(op, k=k, axis=axis, largest=bool(largest))
        return self.gather(indices, axis), indices

    # Shape

    def _reshape(self, shape: Shape) -> Tensor:
        if shape == self.shape and not self.backend._keeps_views:
            return self
        return self._apply(ops.RESHAPE, shape=shape)

    def _broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape and not self.backend._keeps_views:
            return self
        return self._apply(ops.BROADCAST, shape=shape)

    def _slice(self, region: shapes.Region) -> Tensor:
        if region == shapes.whole(self.shape) and not self.backend._keeps_views:
            return self
        return self._apply(ops.SLICE, region=region)

    def _narrow(self, axis: int, start: int | None, stop: int | None) -> Tensor:
        positions = range(self.shape[axis])[start:stop]
        return self._slice(shapes.region_along(self.shape, axis, positions))

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in another shape. One size may be -1."""
        return self._reshape(shapes.reshaped(self.shape, shapes.integers("reshape", shape)))

    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        """The axes from `start` to `end`, both included, merged into one."""
        shape = self.shape or (1,)
        first, last = (shapes.axis_of("flatten", axis, shape) for axis in (start, end))
        if first > last:
            raise ValueError(f"flatten: axis {start} comes after axis {end} in shape {shape}")
        merged = math.prod(shape[first : last + 1])
        return self._reshape((*shape[:first], merged, *shape[last + 1 :]))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """The axes in the given order, or reversed. To exchange two, use `swapaxes`."""
        given = shapes.integers("transpose", axes) or range(self.ndim)[::-1]
        order = tuple([shapes.axis_of("transpose", axis, self.shape) for axis in given])
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(
                f"transpose: axes {given} do not list every axis of shape {self.shape} once; "
                "to exchange two axes use swapaxes"
            )
        return self if list(order) == sorted(order) else self._apply(ops.TRANSPOSE, axes=order)

    @property
    def T(self) -> Tensor:
        """The axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """The last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT: needs at least two axes, got shape {self.shape}")
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> Tensor:
        """Two axes exchanged."""
        first = shapes.axis_of("swapaxes", first, self.shape)
        second = shapes.axis_of("swapaxes", second, self.shape)
        order = list(range(self.ndim))
        order[first], order[second] = second, first
        return self if first == second else self._apply(ops.TRANSPOSE, axes=tuple(order))

    def moveaxis(self, source: int, destination: int) -> Tensor:
        """One axis moved to another place."""
        order = list(range(self.ndim))
        moved = order.pop(shapes.axis_of("moveaxis", source, self.shape))
        order.insert(shapes.axis_of("moveaxis", destination, self.shape), moved)
        return self.transpose(order)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Without the given axes of size 1, or without all of them."""
        ones = tuple(at for at, size in enumerate(self.shape) if size == 1)
        axes = ones if axis is None else shapes.axes_of("squeeze", axis, self.shape)
        if not set(axes) <= set(ones):
            raise ValueError(f"squeeze: axis {axis} of shape {self.shape} does not have size 1")
        return self._reshape(shapes.without(self.shape, axes))

    def expand_dims(self, axis: int) -> Tensor:
        """With a new axis of size 1."""
        axis = shapes.axis_of("expand_dims", axis, self.shape, extra=1)
        return self._reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def broadcast_to(self, *shape: int | Sequence[int]) -> Tensor:
        """The tensor repeated to `shape`, without a copy."""
        target = shapes.as_shape("broadcast_to", shape)
        if shapes.broadcast("broadcast_to", self.shape, target) != target:
            raise ValueError(f"broadcast_to: shape {self.shape} does not broadcast to {target}")
        return self._broadcast(target)

    def flip(self, axis: Axes = None) -> Tensor:
        """The elements in reverse order along the given axes, or along all."""
        axes = shapes.axes_of("flip", axis, self.shape)
        steps = [-1 if at in axes else 1 for at in range(self.ndim)]
        return self._slice(tuple(range(size)[::step] for size, step in zip(self.shape, steps)))

    def repeat(self, repeats: int, axis: int | None = None) -> Tensor:
        """Each element `repeats` times along `axis`."""
        x, axis = self._along("repeat", axis)
        shape = (*x.shape[: axis + 1], *shapes.as_shape("repeat", [repeats]), *x.shape[axis + 1 :])
        return x.expand_dims(axis + 1).broadcast_to(shape).flatten(axis, axis + 1)

    def split(self, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        """Equal parts, or the parts between the given indices, as `numpy.split` gives."""
        axis = shapes.axis_of("split", axis, self.shape)
        size, cuts = self.shape[axis], shapes.integers("split", sections)
        if np.ndim(sections) == 0:
            if cuts[0] < 1 or size % cuts[0]:
                raise ValueError(
                    f"split: axis {axis} of {self.shape} has no {sections} equal parts"
                )
            cuts = tuple(size // cuts[0] * part for part in range(1, cuts[0]))
        return [self._narrow(axis, *ends) for ends in zip((0, *cuts), (*cuts, size))]

    def pad(self, widths: Any, value: float = 0, mode: str = "constant") -> Tensor:
        """Padded with `value`, or as in NumPy by the `mode` "reflect", "edge" or "wrap".

        `widths` is n, (before, after), or one such pair for each axis.
        """
        return functions.pad(self, widths, value, mode)

    def tril(self, k: int = 0) -> Tensor:
        """The last two axes with zeros above diagonal `k`."""
        return functions.where(self._diagonals("tril") <= k, self, False)

    def triu(self, k: int = 0) -> Tensor:
        """The last two axes with zeros below diagonal `k`."""
        return functions.where(self._diagonals("triu") >= k, self, False)

    def _diagonals(self, name: str) -> Tensor:
        if self.ndim < 2:
            raise ValueError(f"{name}: needs at least two axes, got shape {self.shape}")
        rows, columns = (Tensor.arange(size, self.backend) for size in self.shape[-2:])
        return columns - rows[:, None]

    # Indexing

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.index(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise TypeError("a Tensor is immutable; write x = x.at[index].set(value)")

    @property
    def at(self) -> At:
        """For changed copies: `x.at[index].set(value)`, `.add`, `.multiply`, `.min` and `.max`."""
        from ..functions.updates import At  # which builds on this package

        return At(self)

    def take(self, indices: Any, axis: int = 0) -> Tensor:
        """The slices at `indices` along `axis`."""
        return self[(slice(None),) * shapes.axis_of("take", axis, self.shape) + (indices,)]

    def gather(self, indices: Any, axis: int = -1) -> Tensor:
        """out[i, j] = self[i, indices[i, j]] for axis 1, as `numpy.take_along_axis` gives."""
        return indexing.gather(self, indices, axis)

    def scatter_add(self, indices: Any, values: Operand, axis: int = -1) -> Tensor:
        """A copy with out[i, indices[i, j]] += values[i, j] for axis 1. Repeats add up."""
        return indexing.scatter_add(self, indices, values, axis)

    # Python and array protocols

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Operand | None) -> bool:
        return value is not None and bool((self == value).any())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one bool; use any() or all()")
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.shape or not dtypes.is_integer(self.dtype):
            raise TypeError(
                f"a {self.dtype} tensor of shape {self.shape} is not an integer; only one of "
                "shape () and an integer dtype is"
            )
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> float:
        result: float = round(self.item(), ndigits)
        return result

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        if self.backend._level:
            return f"{self.backend._level.name} of {self._value!r}"
        try:
            values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(", precision=4)
        except CaptureError:
            if current.capture is not None:
                return current.capture.text_for(self)
            values = "<traced>"
        tracked = ", tracked" if self._node is not None else ""
        return f"Tensor({values}, shape={self.shape}, {self.dtype}, {self.backend}{tracked})"

    @with_room
    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Collection[type],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> object:
        if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
            return NotImplemented  # it is the other library's call
        return interop.call_function(function, args, kwargs)

    @property
    def __array_wrap__(self) -> Callable[..., object]:
        return interop.wrapper_for(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"):
            raise ValueError(f"__array_namespace__: there is no version {api_version!r} in ruda")
        return importlib.import_module("ruda.array_api")

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        array = interop.exported(self, copy is False, options.get("dl_device"))
        return array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.backend._export(self).__dlpack_device__()

    @staticmethod
    def from_dlpack(source: Any, backend: Backend, dtype: DTypeLike = None) -> Tensor:
        """A copy of another library's array."""
        device = dispatch.place("from_dlpack", backend).base
        is_own = isinstance(source, Tensor)
        return Tensor(source.detach() if is_own else device._read_dlpack(source), backend, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.numpy(), self.backend, self.dtype)

    def __copy__(self) -> Tensor:
        return self

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self


_new = object.__new__


def make(backend: Backend, value: Any, shape: Shape, dtype: DType, node: Any = None) -> Tensor:
    """A tensor around a backend's own value, without a copy."""
    tensor = _new(Tensor)
    tensor.backend = backend
    tensor._value = value
    tensor.shape = shape
    tensor.dtype = dtype
    tensor._node = node
    return tensor


@with_room
def _as_array(data: Any) -> Array:
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"Tensor: the data is not a rectangular array: {error}") from None
    if array.dtype.kind in "OSUc":
        raise TypeError(
            f"Tensor: expected real numbers, got {type(data).__name__} of {array.dtype}"
        )
    return array


# These build on Tensor, and its methods call them.
from . import composites, functions, indexing, linalg, random  # noqa: E402
