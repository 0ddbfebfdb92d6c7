"""The stand-ins that a function sees while it is traced: tensors on `Trace`, and `Scalar`s."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from ..tensor import Backend, Op, Tensor, dispatch
from ..tensor.dtypes import DType
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from ..tensor.tracing import CaptureError, Placeholder
from .script import Name, Script

ESCAPED = (
    "a traced value was kept outside the compiled function, say in a list or an attribute. "
    "A replay would not store it again: return it instead"
)


class Symbols:
    """All the stand-ins of one trace. They are watched so that none outlives it."""

    def __init__(self) -> None:
        self._script: Script | None = Script()
        self.alive: weakref.WeakValueDictionary[int, Symbol] = weakref.WeakValueDictionary()

    @property
    def script(self) -> Script:
        if self._script is None:
            raise CaptureError(ESCAPED)
        return self._script

    def close(self) -> None:
        self._script = None


class Symbol:
    __slots__ = ("__weakref__", "name", "symbols")

    def __init__(self, symbols: Symbols, name: Name) -> None:
        self.symbols, self.name = symbols, name
        symbols.alive[id(self)] = self


def _arithmetic(template: str) -> Callable[..., Any]:
    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | int | float) for other in others):
            return NotImplemented
        script = self.symbols.script
        names = [x.name if isinstance(x, Scalar) else script.constant(float(x)) for x in others]
        return Scalar(self.symbols, script.assign(template.format(self.name, *names)))

    return method


def _unreadable(self: Any, other: Any = None) -> Any:
    if isinstance(other, Tensor):
        return NotImplemented
    raise CaptureError(
        "a float argument is an input of the plan, so its value cannot be read or compared while "
        "tracing. Use arithmetic and tensor ops on it, or work it out before the call"
    )


class Scalar(Symbol, Placeholder):
    """A Python float. Arithmetic on it is done again, in Python, by each replay."""

    __slots__ = ()
    __add__, __radd__ = _arithmetic("{0} + {1}"), _arithmetic("{1} + {0}")
    __sub__, __rsub__ = _arithmetic("{0} - {1}"), _arithmetic("{1} - {0}")
    __mul__, __rmul__ = _arithmetic("{0} * {1}"), _arithmetic("{1} * {0}")
    __truediv__, __rtruediv__ = _arithmetic("{0} / {1}"), _arithmetic("{1} / {0}")
    __pow__, __rpow__ = _arithmetic("float({0} ** {1})"), _arithmetic("float({1} ** {0})")
    __neg__, __abs__ = _arithmetic("-{0}"), _arithmetic("abs({0})")
    __bool__ = __float__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = _unreadable

    def __repr__(self) -> str:
        return "<traced float>"


class Trace(Backend):
    """The decorator that notes ops instead of running them. It sits under `Autodiff`, so the
    backward pass is noted as ordinary ops too."""

    def __init__(self, device: Backend, symbols: Symbols) -> None:
        self.device, self.symbols, self.float_dtype = device, symbols, device.float_dtype

    @property
    def key(self) -> Hashable:
        return self.device, id(self.symbols)

    def __repr__(self) -> str:
        return f"Trace({self.device})"

    def tensor(self, name: Name, shape: Shape, dtype: DType) -> Tensor:
        return make(self, Symbol(self.symbols, name), shape, dtype)

    def constant(self, tensor: Tensor) -> Tensor:
        script = self.symbols.script
        return self.tensor(script.assign(script.constant(tensor)), tensor.shape, tensor.dtype)

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if dispatch.needs_widening(op, inputs):
            return dispatch.widened(self.apply, op, inputs, attrs)
        if op.infer is None:
            assert op.decompose is not None
            return op.decompose(*inputs, **attrs)
        values = [self._operand(value) for value in inputs]
        name = self.symbols.script.record(self.device, op, values, attrs)
        return self.tensor(name, *op.infer(*inputs, **attrs))

    def _operand(self, value: Any) -> Any:
        if type(value) is Tensor:
            value = (value if isinstance(value.backend, Trace) else self.constant(value))._value
        return value.name if isinstance(value, Symbol) else value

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
        script = self.symbols.script
        script.close_segment()
        move, to = script.constant(self.device._receive), script.constant(dtype)
        call = f"{move}({tensor._value.name}, {to})"
        return self.tensor(script.assign(call), tensor.shape, dtype)
