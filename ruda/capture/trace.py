"""The stand-ins that a function sees while it is traced: tensors on `Trace`, and `Scalar`s."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from ..kernel.forms import Like, results_like
from ..tensor import Backend, Op, Tensor
from ..tensor.dispatch import map_results
from ..tensor.dtypes import DType
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError, Placeholder
from .script import OpCall, Script, Variable

ESCAPED = (
    "a traced value was kept outside the compiled function, in a way that a replay cannot repeat. "
    "Return it instead, alone or in a tuple, list, dict or dataclass, and keep it after the call"
)


class Symbols:
    """All the stand-ins of one trace. They are watched so that none outlives it."""

    def __init__(self) -> None:
        self._script: Script | None = Script()
        # These have no callbacks, since an interrupt in a callback is lost.
        self.references: list[weakref.ref[Symbol]] = []
        self.shown: dict[str, object] = {}  # the stand-ins that were turned into text, by that text
        self.forms: dict[Variable, tuple[Backend, Shape, DType]] = {}  # of each tensor

    @property
    def is_any_alive(self) -> bool:
        return any(reference() is not None for reference in self.references)

    @property
    def is_open(self) -> bool:
        return self._script is not None

    def text_for(self, value: object, what: str) -> str:
        """What stands for the `repr` of a stand-in. A replay puts the real one in its place."""
        text = f"<traced {what} #{len(self.shown)}>"
        if self.is_open:
            self.shown[text] = value
        return text

    @property
    def script(self) -> Script:
        if self._script is None:
            raise CaptureError(ESCAPED)
        return self._script

    def close(self) -> None:
        self._script, self.shown = None, {}


class Symbol:
    __slots__ = ("__weakref__", "symbols", "variable")

    def __init__(self, symbols: Symbols, variable: Variable) -> None:
        self.symbols, self.variable = symbols, variable
        symbols.references.append(weakref.ref(self))


def _arithmetic(function: Callable[..., float], is_swapped: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | int | float) for other in others):
            return NotImplemented
        operands = [x.variable if isinstance(x, Scalar) else float(x) for x in (self, *others)]
        operands = operands[::-1] if is_swapped else operands
        return Scalar(self.symbols, self.symbols.script.call(function, *operands))

    return method


def _power(base: float, exponent: float) -> float:
    return float(base**exponent)


def _of_floats(ufunc: np.ufunc, *operands: float) -> float:
    return float(ufunc(*operands))


def _unreadable(self: Any, other: Any = None) -> Any:
    if isinstance(other, Tensor):
        return NotImplemented
    raise CaptureError(
        "a float argument is an input of the plan, so its value cannot be read or compared while "
        "tracing. Use arithmetic and tensor ops on it, or work it out before the call"
    )


def _is_asked_by_user() -> bool:
    """To users' code a stand-in passes for what it stands for. ruda's own must tell them apart."""
    frame = sys._getframe(1)
    hooks = ("__eq__", "__class__", "__instancecheck__", "__getattr__")
    while frame.f_back and frame.f_code.co_name in hooks:
        frame = frame.f_back
    return not str(frame.f_globals.get("__name__")).startswith("ruda.")


class _LikeFloat(type):
    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is float and _is_asked_by_user())

    def __hash__(cls) -> int:
        return hash(float)


class Scalar(Symbol, Placeholder, metaclass=_LikeFloat):
    """A Python float. Arithmetic on it is done again, in Python, by each replay."""

    __slots__ = ()
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __pow__, __rpow__ = _arithmetic(_power), _arithmetic(_power, True)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv), _arithmetic(operator.mod)
    __rfloordiv__, __rmod__ = _arithmetic(operator.floordiv, True), _arithmetic(operator.mod, True)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__ = _arithmetic(abs)
    __bool__ = __float__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = _unreadable
    __hash__ = __round__ = __trunc__ = is_integer = _unreadable

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy's functions from floats to a float are arithmetic too."""
        gives_float = "d" * len(inputs) + "->d" in ufunc.types and method == "__call__"
        if options or not gives_float or any(type(x) is not Scalar and np.ndim(x) for x in inputs):
            return _unreadable(self)
        operands = [x.variable if type(x) is Scalar else float(x) for x in inputs]
        return Scalar(self.symbols, self.symbols.script.call(_of_floats, ufunc, *operands))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if _is_asked_by_user() else Scalar

    def __format__(self, form: str) -> str:
        return _unreadable(self) if form else repr(self)

    def __repr__(self) -> str:
        return self.symbols.text_for(self, "float")


class Trace(Backend):
    """Stands for a device, and notes ops instead of running them. Composites stay whole, for the
    device to take or decompose. It sits under `Autodiff`, so the backward pass is noted too."""

    _is_symbolic = True

    def __init__(self, device: Backend, symbols: Symbols) -> None:
        self.device, self.symbols, self.float_dtype = device, symbols, device.float_dtype

    @property
    def key(self) -> Hashable:
        return self.device, id(self.symbols)

    def __eq__(self, other: object) -> bool:
        if type(other) is Trace:
            return self.key == other.key
        return self.symbols.is_open and self.device == other and _is_asked_by_user()

    def __hash__(self) -> int:
        return hash(self.device)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.device) if _is_asked_by_user() else Trace

    def __getattr__(self, name: str) -> NoReturn:
        device = vars(self).get("device")
        if not name.startswith("_") and hasattr(device, name) and _is_asked_by_user():
            raise CaptureError(
                "a tensor's backend is a stand-in while its function is traced, and has no "
                f"{name}. Read that from the backend that you made, or before the call"
            )
        raise AttributeError(f"'Trace' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"Trace({self.device})"

    def tensor(self, variable: Variable, shape: Shape, dtype: DType) -> Tensor:
        self.symbols.forms[variable] = self.device, shape, dtype
        return make(self, Symbol(self.symbols, variable), shape, dtype)

    def constant(self, tensor: Tensor) -> Tensor:
        return self.tensor(self.symbols.script.call(constant, tensor), tensor.shape, tensor.dtype)

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        script, operands = self.symbols.script, [self._operand(value) for value in inputs]
        like = results_like(op, self.float_dtype, inputs, attrs)
        variables: list[Variable] = []

        def result(like: Like) -> Tensor:
            variables.append(script.variable())
            return self.tensor(variables[-1], like.shape, like.dtype)

        results = map_results(result, like)
        script.apply(self.device, OpCall(variables, op, operands, attrs))
        return results

    def _operand(self, value: Any) -> Any:
        if type(value) is Tensor:
            value = (value if isinstance(value.backend, Trace) else self.constant(value))._value
        return value.variable if isinstance(value, Symbol) else value

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        return self.constant(self.device.from_numpy(array, dtype))

    def to_numpy(self, tensor: Tensor) -> NoReturn:
        raise CaptureError(
            "a tensor has no value while its function is traced. Return it and read it outside, "
            "or choose with where() instead of if or a boolean index"
            if self.symbols.script
            else ESCAPED
        )

    def _lift(self, tensor: Tensor) -> Tensor | None:
        return self.constant(tensor) if tensor.backend == self.device else super()._lift(tensor)

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        if not isinstance(tensor.backend, Trace):
            return self.constant(self.device._receive(tensor, dtype))
        if tensor.backend == self:
            return tensor.astype(dtype)
        moved = self.symbols.script.call(self.device._receive, tensor._value.variable, dtype)
        return self.tensor(moved, tensor.shape, dtype)


def is_proxy(value: Any) -> bool:
    """Whether it is a stand-in, or text that was made from one."""
    if type(value) is str:
        return "<traced " in value
    value = value.backend if type(value) is Tensor else value
    return type(value) is Scalar or (issubclass(type(value), Backend) and value.base._is_symbolic)


def constant(tensor: Tensor) -> Tensor:
    """The step that makes a tensor an input of a plan."""
    return tensor
