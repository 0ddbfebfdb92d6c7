"""`on_host`: a function of NumPy arrays as an op."""

import dis
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ..tensor import Tensor, dispatch, dtypes, shapes
from ..tensor.dtypes import DType, DTypeLike
from ..tensor.library import Form, LibraryOp
from ..tensor.protocol import Array
from ..tensor.shapes import Axes, Shape
from ..tensor.tracing import CaptureError, Placeholder, current


class NoDerivativeError(TypeError):
    pass


class _Callback:
    """The user's function, with the forms that it takes and gives for one example."""

    def __init__(self, f: Callable[..., Any], inputs: Sequence[Tensor], form: Form) -> None:
        self.f, self.name = f, getattr(f, "__name__", type(f).__name__)
        self.rank, self.dtypes, (self.shape, self.dtype) = (
            inputs[0].ndim,
            [x.dtype for x in inputs],
            form,
        )
        self._variables = _closed_over(f)
        for name, value in self._variables.items():
            is_traced = isinstance(value, Tensor) and value.backend.base._is_symbolic
            if is_traced or isinstance(value, Placeholder):
                raise CaptureError(
                    f"on_host: {self.name} closes over {name}, which has no value while it is "
                    "traced; pass it among the tensors"
                )
        self._is_late = bool(current.capture or current.levels)  # it may run only after a trace

    def __call__(self, arrays: Sequence[Array]) -> Array:
        if self._is_late:
            self._check_variables()
        result = np.asarray(self.f(*(np.array(x, own) for x, own in zip(arrays, self.dtypes))))
        if result.shape != self.shape:
            raise ValueError(f"on_host: {self.name} gave shape {result.shape}, not {self.shape}")
        is_real = result.dtype.kind in "biuf" or result.dtype == self.dtype
        if not is_real or (result.dtype.kind == "f" and not dtypes.is_float(self.dtype)):
            raise TypeError(f"on_host: {self.name} gave {result.dtype}, not {self.dtype}")
        return result.astype(self.dtype, copy=False)

    def _check_variables(self) -> None:
        for name, value in _closed_over(self.f).items():
            if self._variables.get(name, value) is not value:
                raise CaptureError(
                    f"on_host: {self.name} runs only after the trace, and by then its variable "
                    f"{name} has changed, as in a loop. Bind it as a default: {name}={name}"
                )
        self._is_late = False

    def __repr__(self) -> str:
        """Two traces do the same if this text is the same. A lambda is a new object in each."""
        f, form = self.f, (self.rank, self.dtypes, self.shape, self.dtype)
        if isinstance(f, types.MethodType):
            return f"{id(f.__func__)} of {id(f.__self__)}, {form}"
        if not isinstance(f, types.FunctionType):
            return f"{id(f)}, {form}"
        held = [
            *self._variables.values(),
            *(f.__defaults__ or ()),
            *(f.__kwdefaults__ or {}).values(),
        ]
        values = [x if type(x) in (int, float, str, bool) else [id(x)] for x in held]
        return f"{id(f.__code__)} with {values}, {form}"


def _closed_over(f: object) -> dict[str, object]:
    """The variables of enclosing functions that `f` only reads."""
    if not isinstance(f, types.FunctionType) or not f.__closure__:
        return {}
    written = {x.argval for x in dis.get_instructions(f) if x.opname == "STORE_DEREF"}
    cells = zip(f.__code__.co_freevars, map(gc.get_referents, f.__closure__))
    return {name: held[0] for name, held in cells if held and name not in written}


def _batch(first: Tensor | Array, callback: _Callback) -> Shape:
    """The axes that `vmap` has put in front."""
    return first.shape[: len(first.shape) - callback.rank]


def _compute(xp: object, *arrays: Array, callback: _Callback) -> list[Array]:
    result = np.empty(*_forms(*arrays, callback=callback)[0])
    for at in np.ndindex(_batch(arrays[0], callback)):
        result[at] = callback([x[at] for x in arrays])
    return [result]


def _forms(first: Tensor | Array, *_: object, callback: _Callback) -> list[tuple[Shape, DType]]:
    return [((*_batch(first, callback), *callback.shape), dtypes.working(callback.dtype))]


def _pullback(*_: object, callback: _Callback) -> NoReturn:
    raise NoDerivativeError(
        f"on_host: {callback.name} has no derivative; give it one with custom_gradient, or "
        "detach() its inputs"
    )


ON_HOST = LibraryOp("on_host", _compute, _forms, _pullback)


def on_host(f: Callable[..., Any], shape: Axes, dtype: DTypeLike, *tensors: Tensor) -> Tensor:
    """`f` of NumPy copies of `tensors`, as a tensor of `shape` and `dtype`.

    It is an op, so `f` also runs in each call of a compiled function and in each step of a `scan`,
    unless its result is not used. Under `vmap` it runs once for each example. It has no derivative
    unless `custom_gradient` gives it one.
    """
    if not callable(f):
        raise TypeError(f"on_host: expected a function, got {type(f).__name__}")
    form = shapes.as_shape("on_host", shape), dtypes.resolve(dtype)
    inputs = [dispatch.expect_tensor("on_host", x) for x in tensors]
    wide = dispatch.unify("on_host", [x.astype(dtypes.working(x.dtype)) for x in inputs])[1]
    return dispatch.apply(ON_HOST, *wide, callback=_Callback(f, inputs, form)).astype(form[1])
