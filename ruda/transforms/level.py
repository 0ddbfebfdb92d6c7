"""What all transforms share: each call is a level, which is a decorator around the user's backend.

A tensor has only the levels that it depends on. When tensors with different ones meet in an op, it
runs under all of them, in the order in which they were entered. So a function may close over any
tensor, and the derivatives of nested calls are never confused.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NoReturn

from ..autodiff.custom import with_pullback
from ..tensor import Backend, Tensor, dispatch, tracing
from ..tensor.decorator import Decorator, users_part
from ..tensor.dtypes import DType
from ..tensor.functions import sum_to
from ..tensor.shapes import Shape
from ..tensor.tensor import make
from ..tensor.tracing import Pullback

Move = Callable[[Tensor], Tensor]


class Transform(Decorator):
    """The decorator of one level. A tensor of the inner backend is lifted to it as a constant."""

    _level: Level

    def __init__(self, inner: Backend, level: Level) -> None:
        self._level = level
        Decorator.__init__(self, inner)

    @property
    def key(self) -> Hashable:
        return self._level, self._inner

    def __repr__(self) -> str:
        return f"{self._level.name} on {self._inner}"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._level.name}: its tensors cannot be pickled; return them first")

    def _with_inner(self, inner: Backend) -> Backend:
        return self._level.around(inner)

    def _lift(self, tensor: Tensor) -> Tensor | None:
        if tensor.backend is self:
            return tensor
        if tensor.backend._level is not self._level:
            return super()._lift(tensor)
        inner = self._inner._lift(tensor._value)
        return None if inner is None else self._level.rewrapped(tensor, inner)

    def _require_grad(self, tensor: Tensor) -> NoReturn:
        raise self._no_tape("require_grad")

    def _backward(self, tensor: Tensor, keep_tape: bool, seed: Tensor | None) -> NoReturn:
        raise self._no_tape("backward")

    def _no_tape(self, name: str) -> TypeError:
        return TypeError(
            f"{name} cannot be used on a tensor in {self._level.name}; use ruda.grad or ruda.vjp "
            "there, or call it on the result"
        )


class Level(ABC):
    """Implements `tracing.Level`."""

    decorator: ClassVar[type[Transform]]
    is_loop = False  # whether the function is the step of a `scan`, and runs once for all steps

    def __init__(self, name: str) -> None:
        self.name = name
        self._backends: dict[Backend, Transform] = {}

    def around(self, inner: Backend) -> Transform:
        if (backend := self._backends.get(inner)) is None:
            backend = self._backends[inner] = self.decorator(inner, self)
        return backend

    def entered(self) -> contextlib.AbstractContextManager[None]:
        """Within this block it is the innermost call, and so the outermost decorator."""
        return tracing.at_levels((*tracing.current.levels, self))

    def has(self, tensor: Tensor) -> bool:
        return tensor.backend._level is self

    def without(self, tensor: Tensor) -> Tensor:
        """The tensor under this level's decorator, if it has that."""
        inner: Tensor = tensor._value if self.has(tensor) else tensor
        return inner

    def rewrapped(self, tensor: Tensor, inner: Tensor) -> Tensor:
        """`tensor` with the same inner values on another backend."""
        return make(self.around(inner.backend), inner, tensor.shape, tensor.dtype, tensor._node)

    def joined(self, name: str, backends: Sequence[Backend]) -> Backend:
        """The backend to which tensors of all these can be lifted."""
        levels, users = set[tracing.Level](), []
        for backend in backends:
            while backend._level:
                levels.add(backend._level)
                backend = backend.inner
            users.append(backend)
        order = [x for x in dict.fromkeys(reversed(tracing.current.levels)) if x in levels]
        if len(order) < len(levels):
            raise ValueError(
                f"{name}: a tensor from a call of {levels.difference(order).pop().name} is used "
                "after that call, or in another thread; return it from the function instead"
            )
        backend = max(users, key=lambda x: x.depth)
        for level in reversed(order):
            assert isinstance(level, Level)
            backend = level.around(backend)
        return backend

    def moved(self, tensor: Tensor, backend: Backend, dtype: DType) -> Tensor:
        """`tensor` on the user's part of `backend`. It keeps the levels that it depends on."""
        result = _onto(tensor, users_part(backend), dtype)
        lifted = self.joined("to_device", [result.backend, backend])._lift(result)
        assert lifted is not None
        return lifted

    @abstractmethod
    def carried(self, tensor: Tensor, move: Move) -> Tensor:
        """`tensor` with its inner tensor moved. A constant comes back without this level."""

    def detached(self, tensor: Tensor) -> Tensor:
        return make(tensor.backend, tensor._value.detach(), tensor.shape, tensor.dtype)

    def inner(self, tensor: Tensor) -> Tensor:
        """`tensor` without the outermost decorator that takes derivatives."""
        return self.without(tensor)

    def key(self, outside: Callable[[], list[Tensor]], shape: Shape) -> list[Tensor]:
        """The two words of random keys of `shape`. `outside` draws them outside this call."""
        return outside()

    def note_effect(self) -> None:  # noqa: B027
        """The function is about to change state, such as running statistics or a schedule."""

    def with_pullback(
        self, results: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback
    ) -> list[Tensor]:
        """This level's part of `autodiff.custom.with_pullback`."""
        lowered = self.lowered(pullback, results, inputs)
        inner = with_pullback([x._value for x in results], [x._value for x in inputs], lowered)
        return self.derived(list(map(self.rewrapped, results, inner)), inputs, lowered)

    def lowered(
        self, pullback: Pullback, results: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Pullback:
        """The same pullback on tensors under this level."""
        shapes = [x.shape for x in inputs]

        def lowered(grads: list[Tensor | None]) -> list[Tensor | None]:
            given = [x if x is None else self.around(x.backend)._wrap(x) for x in grads]
            return [x if x is None else x._value for x in self.pulled(pullback, given, shapes)]

        return lowered

    def pulled(
        self, pullback: Pullback, grads: list[Tensor | None], shapes: Sequence[Shape]
    ) -> list[Tensor | None]:
        """What `pullback` gives, in `shapes` and with at least the decorators of `grads`.

        It may use tensors that it saved at this level, so the level is entered again.
        """
        with self.entered():
            given = [x for x in grads if x is not None]
            shares = dispatch.unify("backward", [*pullback(grads), *given])[1]
            return [x if x is None else sum_to(x, shape) for x, shape in zip(shares, shapes)]

    def derived(
        self, results: list[Tensor], inputs: Sequence[Tensor], lowered: Pullback
    ) -> list[Tensor]:
        """`results` with the derivative at this level that the `lowered` pullback defines."""
        return results


def _onto(tensor: Tensor, backend: Backend, dtype: DType) -> Tensor:
    if not isinstance(tensor.backend, Transform):
        return tensor._move(backend, dtype)
    return tensor.backend._level.carried(tensor, lambda x: _onto(x, backend, dtype))
