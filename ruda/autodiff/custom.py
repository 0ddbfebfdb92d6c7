"""Functions with a backward of the user's own."""

import functools
from collections.abc import Callable
from typing import Any

from ..tensor import Tensor, dispatch, dtypes, shapes
from ..tensor.decorator import Decorator
from .decorator import Autodiff
from .tape import TapeNode


def custom_gradient(function: Callable[..., tuple[Tensor, Any]]) -> Callable[..., Tensor]:
    """Give a function its own backward.

    `function` runs on the inner backend and returns `(result, backward)`. `backward(grad)`
    returns one gradient, or None, for each positional tensor argument:

        @custom_gradient
        def round_straight_through(x):
            return x.round(), lambda grad: grad
    """
    name = getattr(function, "__name__", "custom_gradient")

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Tensor:
        if any(isinstance(value, Tensor) and value._node for value in options.values()):
            raise TypeError(f"{name}: pass tensors that need a gradient by position")
        backend, inputs = dispatch.unify(name, args)
        if isinstance(backend, Decorator) and backend.tapes and not backend.is_autodiff:
            inner = [value._value if isinstance(value, Tensor) else value for value in inputs]
            return backend._wrap(wrapper(*inner, **options))  # the tape is further in
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        values = [value.inner() if isinstance(value, Tensor) else value for value in inputs]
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
        if backend.inner.tapes:  # the inner tape must use this backward too
            result = wrapper(*values, **options)
        parents, expected = [x._node for x in tensors], [x.shape for x in tensors]
        if not any(parents) or not dtypes.is_float(result.dtype):
            return backend._wrap(result)
        checked = functools.partial(_checked, name, pullback, expected)
        return backend._wrap(result, TapeNode(result.shape, result.dtype, parents, checked))

    return wrapper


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
