"""Functions with a backward of the user's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .. import trees
from ..tensor import Tensor, dispatch, dtypes, shapes
from ..tensor.decorator import Decorator
from ..tensor.tracing import Pullback
from .decorator import tracked_jointly
from .tape import TapeNode, taping

Result = TypeVar("Result")
_REMEDY = "pass every tensor that it uses as an argument"


def custom_gradient(function: Callable[..., tuple[Result, Any]]) -> Callable[..., Result]:
    """Give a function its own backward.

    `function` runs once, on the inner backend, and returns `(result, backward)`.
    `backward(grad)` returns one gradient, or None, for each positional tensor argument:

        @custom_gradient
        def round_straight_through(x):
            return x.round(), lambda grad: grad

    The result may be a tuple, list or dict of tensors. `grad` is then one too, with zeros for what
    was not used.
    """
    name = getattr(function, "__name__", "custom_gradient")

    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        if any(isinstance(value, Tensor) and value._node for value in options.values()):
            raise TypeError(f"{name}: pass tensors that need a gradient by position")
        at_hand = [x.backend._at_hand(x) if isinstance(x, Tensor) else x for x in args]
        backend, inputs = dispatch.unify(name, at_hand)
        is_above_tape = backend.tapes and not backend.is_autodiff and not backend._level
        if isinstance(backend, Decorator) and is_above_tape:
            inner = [value._value if isinstance(value, Tensor) else value for value in inputs]
            return trees.map_leaves(backend._wrap, wrapper(*inner, **options))
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        values = [value.inner() if isinstance(value, Tensor) else value for value in inputs]
        start = TapeNode((), backend.float_dtype).order  # later nodes have lower numbers
        result, backward = _call(name, function, values, options)
        results = [dispatch.expect_tensor(name, x) for x in trees.leaves(result)]
        if not backend.tapes:
            return result
        for x in results:
            if x.backend != backend.inner and not (x.backend._level or backend._level):
                raise ValueError(
                    f"{name}: the result is on {x.backend}, not on {backend.inner}; {_REMEDY}"
                )
        lifted = dispatch.unify(name, [*results, *tensors])[1]
        results, tensors = list(lifted[: len(results)]), list(lifted[len(results) :])
        if any(_uses_others(x, tensors, start) for x in results):
            raise ValueError(
                f"{name}: the result depends on a tracked tensor that backward cannot reach; "
                + _REMEDY
            )
        pullback = _Backward(name, backward, result, [x.shape for x in tensors])
        return trees.with_leaves(result, with_pullback(results, tensors, pullback, is_top=True))

    return wrapper


def _call(name: str, function: Callable[..., Any], args: list[Any], options: Any) -> Any:
    was_in_custom = taping.is_in_custom
    try:
        taping.is_in_custom = True
        returned = function(*args, **options)
    finally:
        taping.is_in_custom = was_in_custom
    if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name}: must return (result, backward)")
    return returned


def with_pullback(
    results: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback, is_top: bool = False
) -> list[Tensor]:
    """`results` with `pullback` as their backward on each tape. They are on the inputs' backend,
    on which `pullback` works too, unless the outermost tape `is_top`: then it works under that.

    The function has run once, so all tapes share its random draws and whatever else it saved.
    """
    backend = results[0].backend
    if backend._level:
        return backend._level.with_pullback(results, inputs, pullback)
    if not isinstance(backend, Decorator) or not backend.tapes:
        return list(results)

    def lowered(grads: list[Tensor | None]) -> list[Tensor | None]:
        shares = pullback([x if x is None else backend._wrap(x) for x in grads])
        return [x if x is None else x._value for x in shares]

    own = pullback if is_top else lowered
    inner = with_pullback([x._value for x in results], [x._value for x in inputs], own)
    wrapped = list(map(backend._wrap, inner))
    return tracked_jointly(wrapped, inputs, own) if backend.is_autodiff else wrapped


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


class _Backward:
    """The user's backward as a `Pullback`, with what it returns checked. It keeps no result."""

    def __init__(self, name: str, backward: Any, result: Any, expected: list[shapes.Shape]) -> None:
        self._name, self._backward, self._expected = name, backward, expected
        self._forms = [(x.shape, x.dtype) for x in trees.leaves(result)]
        self._outline = trees.with_leaves(result, [0] * len(self._forms))

    def __call__(self, grads: list[Tensor | None]) -> Sequence[Tensor | None]:
        name, backend = self._name, next(x for x in grads if x is not None).backend
        whole = [
            Tensor.zeros(shape, backend, dtype) if x is None and dtypes.is_float(dtype) else x
            for x, (shape, dtype) in zip(grads, self._forms)
        ]
        shares = self._backward(trees.with_leaves(self._outline, whole))
        shares = shares if isinstance(shares, tuple | list) else (shares,)
        if len(shares) != len(self._expected):
            raise ValueError(
                f"{name}: backward gave {len(shares)} gradients, not {len(self._expected)}"
            )
        for share, shape in zip(shares, self._expected):
            if share is not None:
                given = dispatch.expect_tensor(name, share).shape
                if share.backend != backend and not (share.backend._level or backend._level):
                    raise ValueError(
                        f"{name}: backward gave a gradient on {share.backend}, not on {backend}; "
                        + _REMEDY
                    )
                if shapes.broadcast(name, given, shape) != given:
                    raise ValueError(f"{name}: backward gave shape {given} for an input of {shape}")
        return shares
