"""`Decorator`: a backend that stands around another one."""

from collections.abc import Callable, Hashable
from typing import Any

from .dispatch import map_results
from .dtypes import DType
from .ops import Op
from .protocol import Array, Backend
from .tensor import Tensor, make


class Decorator(Backend):
    """Passes everything to `inner`. A subclass overrides `apply` to add its behaviour.

    Each of its tensors holds a tensor of the inner backend. A subclass with settings also
    overrides `key` and `_with_inner`.
    """

    def __init__(self, inner: Backend) -> None:
        if not isinstance(inner, Backend):
            name = type(self).__name__
            raise TypeError(f"{name}: expected a backend such as NumpyBackend(), got {inner!r}")
        if inner._level and not self._level:
            raise TypeError(
                f"{type(self).__name__}: the backend of a tensor in {inner._level.name} takes no "
                "further decorator. Use ruda.grad for a gradient, and with_training for a mode"
            )
        self._inner, self._base, self.float_dtype = inner, inner.base, inner.float_dtype
        self.depth, self.tapes, self._keeps_views = inner.depth + 1, inner.tapes, inner._keeps_views

    @property
    def inner(self) -> Backend:
        return self._inner

    @property
    def base(self) -> Backend:
        return self._base

    @property
    def key(self) -> Hashable:
        return self._inner

    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        values = [x._value if type(x) is Tensor else x for x in inputs]
        return map_results(self._wrap, self._inner.apply(op, *values, **attrs))

    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        return self._wrap(self._inner.from_numpy(array, dtype))

    def to_numpy(self, tensor: Tensor) -> Array:
        return self._inner.to_numpy(tensor._value)

    def _wrap(self, inner: Tensor) -> Tensor:
        return make(self, inner, inner.shape, inner.dtype, inner._node)

    def _with_inner(self, inner: Backend) -> Backend:
        """This decorator around another backend."""
        return type(self)(inner)

    def _on_device(self, change: Callable[[Backend], Backend]) -> Backend:
        inner = self._inner._on_device(change)
        return self if inner is self._inner else self._with_inner(inner)

    def _dtype_for(self, op: Op, dtype: DType) -> DType:
        return self._inner._dtype_for(op, dtype)

    def _leaf(self, values: Tensor) -> Tensor:
        return self._wrap(self._inner._leaf(values))

    def _require_grad(self, tensor: Tensor) -> Tensor:
        return self._wrap(tensor._value.require_grad())

    def _backward(self, tensor: Tensor, keep_tape: bool, seed: Tensor | None) -> Any:
        return tensor._value.backward(keep_tape, gradient=None if seed is None else seed._value)

    def _lift(self, tensor: Tensor) -> Tensor | None:
        if tensor.backend == self:
            return tensor
        inner = self._inner._lift(tensor)
        return None if inner is None else self._wrap(inner)

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        return self._wrap(tensor._move(self._inner, dtype))

    def _export(self, tensor: Tensor) -> Any:
        return self._inner._export(tensor._value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner})"


def users_part(backend: Backend) -> Backend:
    """The backend under the decorators of all transforms."""
    while backend._level:
        backend = backend.inner
    return backend


def on_base(tensor: Tensor) -> Tensor:
    """The tensor under every decorator."""
    if level := tensor.backend._level:
        raise TypeError(
            f"{level.name}: its tensors cannot be stored outside of it, as an optimizer or a "
            "record would; return them, and do that after the call"
        )
    while tensor.backend.depth:
        tensor = tensor._value
    return tensor


def moved_to(device: Backend, tensor: Tensor) -> Tensor:
    """The tensor on another device, under the same decorators and in the same dtype."""
    if tensor.backend.base is device:
        return tensor
    return tensor._move(tensor.backend._on_device(lambda _: device), tensor.dtype)
