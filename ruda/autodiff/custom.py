"""Functions with a backward of the user's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..tensor import Backend, Tensor, dispatch, dtypes, shapes
from ..tensor.decorator import Decorator
from ..tensor.tensor import make
from .decorator import Autodiff, is_only_tracked_inside
from .tape import MixedTapeNode, TapeNode

_Pullback: TypeAlias = Callable[[Tensor], Sequence[Tensor | None]]


def custom_gradient(function: Callable[..., tuple[Tensor, Any]]) -> Callable[..., Tensor]:
    """Give a function its own backward.

    `function` runs once, on the inner backend, and returns `(result, backward)`.
    `backward(grad)` returns one gradient, or None, for each positional tensor argument:

        @custom_gradient
        def round_straight_through(x):
            return x.round(), lambda grad: grad
    """
    name = getattr(function, "__name__", "custom_gradient")

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Tensor:
        if any(isinstance(value, Tensor) and value._node for value in options.values()):
            raise TypeError(f"{name}: pass tensors that need a gradient by position")
        at_hand = [x.backend._at_hand(x) if isinstance(x, Tensor) else x for x in args]
        backend, inputs = dispatch.unify(name, at_hand)
        if isinstance(backend, Decorator) and backend.tapes and not backend.is_autodiff:
            inner = [value._value if isinstance(value, Tensor) else value for value in inputs]
            return backend._wrap(wrapper(*inner, **options))  # the tape is further in
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        values = [value.inner() if isinstance(value, Tensor) else value for value in inputs]
        start = TapeNode((), backend.float_dtype).order  # later nodes have lower numbers
        returned = function(*values, **options)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{name}: must return (result, backward)")
        result, pullback = dispatch.expect_tensor(name, returned[0]), returned[1]
        if not isinstance(backend, Autodiff):
            return result
        if result.backend != backend.inner:
            raise ValueError(
                f"{name}: the result is on {result.backend}, not on {backend.inner}; "
                "pass every tensor that it uses as an argument"
            )
        if result.backend.tapes and _uses_others(result, [x._value for x in tensors], start):
            raise ValueError(
                f"{name}: the result depends on a tracked tensor that backward cannot reach; "
                "pass every tensor that it uses as an argument"
            )
        checked = functools.partial(_checked, name, pullback, [x.shape for x in tensors])
        return _on_every_tape(backend, result, tensors, checked)

    return wrapper


def _on_every_tape(
    backend: Backend, result: Tensor, inputs: list[Tensor], pullback: _Pullback
) -> Tensor:
    """`result`, which is on the inner backend, with `pullback` as its backward on each tape.

    The function has run once, so all tapes share its random draws and whatever else it saved.
    """
    inner = backend.inner
    if isinstance(inner, Decorator) and inner.tapes:

        def lowered(grad: Tensor) -> list[Tensor | None]:
            return [None if x is None else x._value for x in pullback(inner._wrap(grad))]

        result = _on_every_tape(inner, result._value, [x._value for x in inputs], lowered)
    node, parents = result._node, [x._node for x in inputs]
    if backend.is_autodiff:
        kind = MixedTapeNode if any(map(is_only_tracked_inside, inputs)) else TapeNode
        is_tracked = any(parents) and dtypes.is_float(result.dtype)
        node = kind(result.shape, result.dtype, parents, pullback) if is_tracked else None
    return make(backend, result, result.shape, result.dtype, node)


def _uses_others(result: Tensor, inputs: list[Tensor], start: int) -> bool:
    """Whether a tape leads from `result` to a node from before `start` that is not an input's."""
    seen, queue = {None, *(x._node for x in inputs)}, [result._node]
    for node in queue:
        if node not in seen:
            if node.order > start:
                return True
            seen.add(node)
            queue += node.parents or ()
    inner = [x._value for x in inputs]
    return result.backend.inner.tapes > 0 and _uses_others(result._value, inner, start)


def _checked(name: str, pullback: Any, expected: list[shapes.Shape], grad: Tensor) -> Any:
    shares = pullback(grad)
    shares = shares if isinstance(shares, tuple | list) else (shares,)
    if len(shares) != len(expected):
        raise ValueError(f"{name}: backward gave {len(shares)} gradients, not {len(expected)}")
    for share, shape in zip(shares, expected):
        if share is not None:
            given = dispatch.expect_tensor(name, share).shape
            if share.backend != grad.backend:
                raise ValueError(
                    f"{name}: backward gave a gradient on {share.backend}, not on {grad.backend}; "
                    "pass every tensor that it uses as an argument"
                )
            if shapes.broadcast(name, given, shape) != given:
                raise ValueError(f"{name}: backward gave shape {given} for an input of {shape}")
    return shares
