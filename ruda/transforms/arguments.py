"""The tensors in the arguments and results of a transform: in containers, modules and gradients.

The derivative of a tree is a tree of the same containers. In it a `GradientsParams` stands for a
module, a tensor for a `Param`, and None for what holds no tensor.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import trees
from ..module import Module, Param, ParamId, RunningState
from ..module.param import linked
from ..module.recompute import Change
from ..module.visitors import params_of
from ..module.walker import flatten
from ..optim import GradientsParams
from ..tensor import Backend, Tensor, dispatch, dtypes
from ..tensor.decorator import on_base, users_part
from ..tensor.partial import Gradient, map_held, whole
from ..tensor.tracing import Placeholder, current

NUMERIC = (np.ndarray, np.generic, int, float, Placeholder)


def check_function(name: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{name}: expected a function, got {type(f).__name__}")


def with_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{name}: with has_aux the function must return a pair (value, aux)")
    return result[0], result[1]


def tensors_in(tree: Any) -> Iterator[Tensor]:
    for leaf in trees.leaves(tree):
        if isinstance(leaf, GradientsParams):
            yield from (grad for _, grad in leaf.items())
        for part in flatten(leaf)[1] if isinstance(leaf, Module) else [leaf]:
            if isinstance(part, Tensor | Param | RunningState):
                yield part if isinstance(part, Tensor) else part.value


def backend_of(name: str, tree: Any) -> Backend:
    """Where numbers and arrays go: to the backend of the first tensor."""
    for tensor in tensors_in(tree):
        return users_part(tensor.backend._at_hand(tensor).backend)
    raise TypeError(f"{name}: no argument is or holds a tensor; use Tensor(data, backend)")


def with_tensors(name: str, tree: Any, among: Any) -> Any:
    """With its numbers and arrays as tensors, beside the first tensor `among` the arguments."""
    return trees.map_leaves(
        lambda x: Tensor(x, backend_of(name, among)) if isinstance(x, NUMERIC) else x, tree
    )


def map_tensors(
    name: str,
    change: Change,
    tree: Any,
    on_state: Callable[[RunningState], RunningState] | None = None,
) -> Any:
    """The tree with each tensor changed. Running state stays shared, unless `on_state` is given."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(at_hand(leaf))
        if isinstance(leaf, Param):
            return _with_value(name, leaf, change)
        if isinstance(leaf, RunningState):
            return on_state(leaf) if on_state else leaf
        if isinstance(leaf, GradientsParams):
            return leaf._derived({id: _for_optimizer(change(x)) for id, x in leaf.items()})
        if isinstance(leaf, Module):
            layout, leaves = flatten(leaf)
            return layout.build(list(map(mapped, leaves)))
        _check_holds_no_tensor(name, leaf)
        return leaf

    return trees.map_leaves(mapped, tree)


def own_copy(tree: Any) -> Any:
    """The same tensors in new containers and `GradientsParams`, for code that may change those."""
    return trees.map_leaves(lambda x: copy.copy(x) if isinstance(x, GradientsParams) else x, tree)


def _check_holds_no_tensor(name: str, leaf: Any) -> None:
    if any(isinstance(x, Tensor) for x in trees.nodes(getattr(leaf, "__dict__", None))):
        raise TypeError(
            f"{name}: cannot reach the tensors in a {type(leaf).__name__}; use a tuple, list, "
            "dict, dataclass or module"
        )


def at_hand(tensor: Tensor) -> Tensor:
    """Gathered if it is sharded, and in the trace if there is one."""
    tensor = tensor.backend._at_hand(tensor)
    return current.capture.adopt(tensor) if current.capture else tensor


def _with_value(name: str, param: Param, change: Change) -> Param:
    if param._mapper.cut is not None:
        raise ValueError(
            f"{name}: a sharded model's parameters are in pieces. Let the function close over the "
            "model, and use backward() for its gradients"
        )
    value = change(at_hand(param.value))
    if value is param.value:
        return param
    return linked(param.id, value, param._mapper)


def map_variables(
    name: str, change: Callable[[Tensor, Tensor | None], Tensor], tree: Any, derivative: Any = None
) -> Any:
    """The tree with `change(tensor, its derivative)` for each tensor that can have a derivative.

    Of a module those are the trainable parameters.
    """
    if (items := trees.children(tree)) is not None:
        others = dict.fromkeys(items) if derivative is None else trees.children(derivative)
        if others is None or others.keys() != items.keys():
            raise TypeError(
                f"{name}: a {_outline(derivative)} cannot be the derivative of a {_outline(tree)}"
            )
        parts = [map_variables(name, change, x, others[key]) for key, x in items.items()]
        return trees.rebuild(tree, parts)

    def changed(x: Tensor, own: Any) -> Tensor:
        return change(x, _fitted(name, x, own)) if dtypes.is_float(x.dtype) else x

    def of_param(param: Param, own: Any) -> Param:
        return _with_value(name, param, lambda x: changed(x, own)) if param.is_trainable else param

    if isinstance(tree, Tensor):
        return changed(at_hand(tree), derivative)
    if isinstance(tree, Param):
        return of_param(tree, derivative)
    if isinstance(tree, GradientsParams):
        by_id = _by_id(name, derivative, set(tree))
        return tree._derived({id: changed(at_hand(x), by_id.get(id)) for id, x in tree.items()})
    if isinstance(tree, Module):
        by_id = _by_id(name, derivative, {param.id for param in params_of(tree)})
        layout, leaves = flatten(tree)
        return layout.build(
            [of_param(x, by_id.get(x.id)) if type(x) is Param else x for x in leaves]
        )
    if derivative is not None:
        _check_holds_no_tensor(name, tree)
    return tree


def _outline(tree: Any) -> str:
    items = trees.children(tree)
    return type(tree).__name__ + ("" if items is None else f" with the keys {list(items)}")


def _by_id(name: str, derivative: Any, ids: set[ParamId]) -> Mapping[ParamId, Any]:
    if derivative is None:
        return {}
    if not isinstance(derivative, GradientsParams | Mapping):
        raise TypeError(
            f"{name}: the derivative of a module is a GradientsParams, or a dict from ParamId to "
            f"tensor, got {type(derivative).__name__}"
        )
    by_id = dict(derivative.items())
    if unknown := by_id.keys() - ids:
        raise ValueError(f"{name}: the module has no parameter with the id {unknown.pop()!r}")
    return by_id


def _fitted(name: str, tensor: Tensor, derivative: Any) -> Tensor | None:
    """`derivative` as a tensor with the shape and dtype of `tensor`."""
    if derivative is None:
        return None
    if isinstance(derivative, NUMERIC):
        derivative = Tensor(derivative, tensor.backend.base, tensor.dtype)
    derivative = at_hand(dispatch.expect_tensor(name, derivative))
    if derivative.shape != tensor.shape:
        raise ValueError(
            f"{name}: a tensor of shape {tensor.shape} got a derivative of shape {derivative.shape}"
        )
    result: Tensor = derivative.astype(tensor.dtype)
    return result


def derivative_of(tree: Any, find: Callable[[Tensor], Gradient | None], strip: Change) -> Any:
    """The tree of what `find` gives for each tensor. Where it gives None there are zeros, except
    that a `GradientsParams` has no entry. `strip` takes a tensor out of the transform."""

    def found(x: Tensor) -> Gradient | None:
        grad = find(x)
        if grad is None or not (isinstance(grad, Tensor) or grad.backend._level):
            return grad
        lifted: Tensor = dispatch.unify("gradient", (whole(grad), strip(x)))[1][0]
        return lifted

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor | Param):
            x = leaf if isinstance(leaf, Tensor) else leaf.value
            return strip(x).zeros_like() if (grad := found(x)) is None else whole(grad)
        if isinstance(leaf, Module):
            pairs = [(param.id, param.value) for param in params_of(leaf)]
        elif isinstance(leaf, GradientsParams):
            pairs = leaf.items()
        else:
            return None
        grads = [(id, found(x)) for id, x in pairs]
        return GradientsParams._of({id: _for_optimizer(x) for id, x in grads if x is not None})

    return trees.map_leaves(of_leaf, tree)


def _for_optimizer(grad: Gradient) -> Gradient:
    """On the device, unless a derivative or a batch axis would be lost."""
    if grad.backend._level or grad.backend.tapes:
        return grad
    return map_held(on_base, grad)
