"""Reverse mode: `grad`, `value_and_grad` and `vjp`. Each call has a tape of its own."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import trees
from ..autodiff import Autodiff
from ..autodiff.decorator import tracked_jointly
from ..autodiff.rules import FIRST_ORDER_ONLY
from ..autodiff.tape import TapeNode, backward
from ..module import Module, Param
from ..optim import GradientsParams
from ..tensor import Backend, Op, Tensor, dispatch, dtypes, shapes
from ..tensor.composites.lookup import SPARSE_TAKE
from ..tensor.decorator import moved_to
from ..tensor.interop import is_tracked
from ..tensor.partial import Gradient
from ..tensor.protocol import Array
from ..tensor.tensor import make
from ..tensor.tracing import Pullback
from .arguments import (
    check_function,
    derivative_of,
    map_tensors,
    map_variables,
    own_copy,
    with_aux,
    with_tensors,
)
from .host import NoDerivativeError
from .level import Level, Move, Transform


class Reverse(Transform, Autodiff):
    _level: "Tape"

    def __init__(self, inner: Backend, level: Level) -> None:
        super().__init__(inner, level)
        self.tapes += 1

    def to_numpy(self, tensor: Tensor) -> Array:
        if tensor._node is not None and self._level.is_transposing:
            raise NoDerivativeError(
                "jvp: the backward of a custom_gradient reads the value of its gradient, so it "
                "gives no derivative in forward mode; write it with ruda's ops"
            )
        return super().to_numpy(tensor)

    def _needs_higher_orders(self, op: Op, values: Sequence[Any]) -> bool:
        return op in FIRST_ORDER_ONLY and op is not SPARSE_TAKE and is_tracked(values)


class Tape(Level):
    decorator = Reverse
    is_transposing = False  # whether the function is a pullback, from which `jvp` gets a tangent

    def variables(self, tree: Any, among: Any) -> Any:
        """The tree with new leaves of this tape. Numbers and arrays become tensors."""
        tree = with_tensors(self.name, tree, among)
        for leaf in trees.leaves(tree):
            if not isinstance(leaf, Tensor | Param | Module | GradientsParams):
                raise TypeError(
                    f"{self.name}: a {type(leaf).__name__} has no gradient; pass tensors, modules "
                    "or containers of them, and anything else as another argument"
                )
            if isinstance(leaf, Tensor) and not dtypes.is_float(leaf.dtype):
                raise TypeError(f"{self.name}: only floats have gradients, got {leaf.dtype}")
        return map_variables(self.name, self._leaf, tree)

    def _leaf(self, x: Tensor, _: Tensor | None) -> Tensor:
        return make(self.around(x.backend), x, x.shape, x.dtype, TapeNode(x.shape, x.dtype))

    def results(self, tree: Any) -> Any:
        """The tree without this level."""
        return map_tensors(self.name, self.without, tree)

    def gradients(self, variables: Any, by_node: dict[TapeNode, Gradient]) -> Any:
        return derivative_of(
            variables, lambda x: by_node.get(x._node) if self.has(x) else None, self.without
        )

    def carried(self, tensor: Tensor, move: Move) -> Tensor:
        moved, device = move(tensor._value), tensor.backend.base
        if tensor._node is None or not dtypes.is_float(moved.dtype):
            return moved
        node = TapeNode(moved.shape, moved.dtype, [tensor._node], [lambda g: moved_to(device, g)])
        return make(self.around(moved.backend), moved, moved.shape, moved.dtype, node)

    def derived(
        self, results: list[Tensor], inputs: Sequence[Tensor], lowered: Pullback
    ) -> list[Tensor]:
        return tracked_jointly(results, inputs, lowered)


def vjp(f: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(out, pullback)`, where `out` is `f(*args)`, and `pullback(v)` is a tuple with the gradient
    of `(out * v).sum()` for each argument.

    Arguments and results are tensors, modules, or containers of them, and `v` is like `out`. The
    pullback may be called any number of times, and under `vmap` it gives rows of the Jacobian. With
    `has_aux`, `f` returns `(out, aux)`, and the result is `(out, pullback, aux)`.
    """
    check_function("vjp", f)
    return vjp_on(Tape("vjp"), f, args, has_aux)


def vjp_on(tape: Tape, f: Callable[..., Any], args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    variables = tape.variables(args, args)
    with tape.entered():
        out, aux = with_aux("vjp", own_copy(f(*own_copy(variables))), has_aux)

    def pullback(v: Any) -> tuple[Any, ...]:
        nodes, seeds = [], []

        def note(y: Tensor, seed: Tensor | None) -> Tensor:
            if seed is not None and tape.has(y) and y._node is not None:
                nodes.append(y._node)
                seeds.append(_beside(y._value, seed))
            return y

        map_variables("vjp", note, out, v)
        root = TapeNode((), dtypes.FLOAT32, nodes, lambda _: seeds)
        grads: tuple[Any, ...] = tape.gradients(
            variables, backward(root, seeds[0], keep_tape=True) if seeds else {}
        )
        return grads

    return (tape.results(out), pullback, *([tape.results(aux)] if has_aux else []))


def _beside(y: Tensor, seed: Tensor) -> Tensor:
    lifted: Tensor = dispatch.unify("vjp", (y, seed))[1][1]
    return lifted


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    return _differentiated("value_and_grad", f, argnums, has_aux)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which returns a single float, for its argument
    at position `argnums`. For several positions it gives a tuple.

    That argument is a tensor on any backend, a module, or a container of them. A module's gradient
    is a `GradientsParams`. With `has_aux`, `f` returns `(value, aux)`, and this `(gradient, aux)`.
    """
    both = _differentiated("grad", f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def _differentiated(
    name: str, f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., tuple[Any, Any]]:
    check_function(name, f)
    given = shapes.integers(f"{name}: argnums", argnums)

    @functools.wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [at % len(args) for at in given if -len(args) <= at < len(args)]
        if len(set(positions)) < len(given):
            raise TypeError(
                f"{name}: argnums = {argnums} must be distinct positions among the {len(args)} "
                "positional arguments"
            )
        tape = Tape(name)
        variables = {at: tape.variables(args[at], args) for at in positions}
        with tape.entered():
            inputs = [
                own_copy(variables[at]) if at in variables else x for at, x in enumerate(args)
            ]
            loss, aux = with_aux(name, f(*inputs, **kwargs), has_aux)
        _check_loss(name, loss)
        value, aux = tape.without(loss), tape.results(aux)
        is_tracked_here = tape.has(loss) and loss._node is not None
        if not is_tracked_here and any(isinstance(x, Module) for x in variables.values()):
            warnings.warn(
                f"{name}: no parameter has a gradient. Does the function use the module that it is "
                "given, and is any of that trainable?",
                stacklevel=2 + (name == "grad"),
            )
        by_node = backward(loss._node, value.ones_like(), False) if is_tracked_here else {}
        grads = tape.gradients(tuple(variables.values()), by_node)
        return (value, aux) if has_aux else value, grads if np.ndim(argnums) else grads[0]

    return value_and_gradient


def _check_loss(name: str, loss: Any) -> None:
    if not isinstance(loss, Tensor):
        hint = "; to return more, use has_aux=True" if isinstance(loss, tuple | list) else ""
        raise TypeError(
            f"{name}: the function must return a tensor, got {type(loss).__name__}{hint}"
        )
    if loss.shape or not dtypes.is_float(loss.dtype):
        raise TypeError(
            f"{name}: the function must return a float of shape (), got {loss.dtype} of shape "
            f"{loss.shape}; use sum(), or vjp"
        )
