"""`vmap`: a function of one example, for a batch of them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from .. import trees
from ..module import RunningState
from ..tensor import Tensor, shapes
from .arguments import at_hand, check_function, map_tensors, tensors_in, with_tensors
from .batching import Batch, is_batched


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that gives `f` of each example, stacked. It runs `f` once, on the whole batch.

    Args:
        f: takes and returns tensors, modules, `GradientsParams` or containers of them.
        in_axes: the axis that holds the examples, or None for an argument that they all share. A
            tuple has one for each positional argument, and may follow it into its containers.
            Keyword arguments have their examples on axis 0.
        out_axes: the same for the result. None is for what does not differ between examples.

    Each example draws random numbers of its own.
    """
    check_function("vmap", f)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        given = (args, kwargs)
        given = _along("in_axes", (in_axes, 0), given, lambda x, _: with_tensors("vmap", x, given))
        batch, states = Batch(_size(given, (in_axes, 0))), []

        def example(tree: Any, axis: int) -> Any:
            def one(x: Tensor) -> Tensor:
                return batch.batched(at_hand(x).moveaxis(axis, 0))

            def own(state: RunningState) -> RunningState:
                states.append((state, copy := state.map(one), axis))
                return copy

            return map_tensors("vmap", one, tree, own)

        def all_examples(tree: Any, axis: int) -> Any:
            def stacked(x: Tensor) -> Tensor:
                shapes.axis_of("vmap: out_axes", axis, x.shape, extra=1)
                result: Tensor = batch.stacked(x).moveaxis(0, axis)
                return result

            tree = with_tensors("vmap", tree, given)
            return map_tensors("vmap", stacked, tree, lambda state: state.map(stacked))

        args, kwargs = _along("in_axes", (in_axes, 0), given, example)
        with batch.entered():
            result = f(*args, **kwargs)
        for state, copy, axis in states:
            if copy._pending is not None:
                state.update(all_examples(copy._pending, axis))
        shared = functools.partial(map_tensors, "vmap", functools.partial(_shared, batch))
        return _along("out_axes", out_axes, result, all_examples, shared)

    return mapped


def _along(
    what: str,
    axes: Any,
    tree: Any,
    change: Callable[[Any, int], Any],
    otherwise: Callable[[Any], Any] = lambda x: x,
) -> Any:
    """The tree with each part changed that `axes` gives an axis for, and `otherwise` for None."""
    if axes is None:
        return otherwise(tree)
    if (own := trees.children(axes)) is None:
        if isinstance(axes, bool) or not hasattr(axes, "__index__"):
            raise TypeError(f"vmap: {what} holds integers and None, got {axes!r}")
        return change(tree, operator.index(axes))
    items = trees.children(tree)
    if items is None or items.keys() != own.keys():
        found = f"a {type(tree).__name__}" if items is None else f"the items {list(items)}"
        raise ValueError(f"vmap: {what} has the items {list(own)} in {axes}, for {found}")
    return trees.rebuild(
        tree, [_along(what, own[key], x, change, otherwise) for key, x in items.items()]
    )


def _size(arguments: Any, axes: Any) -> int:
    found: list[tuple[int, tuple[int, ...]]] = []

    def note(tree: Any, axis: int) -> Any:
        for x in tensors_in(tree):
            if not -x.ndim <= axis < x.ndim:
                raise ValueError(
                    f"vmap: a tensor of shape {x.shape} has no axis {axis}; for an argument that "
                    "all examples share, put None in in_axes"
                )
            found.append((x.shape[axis], x.shape))
        return tree

    _along("in_axes", axes, arguments, note)
    if not found:
        raise ValueError("vmap: no tensor has an axis of examples; in_axes needs at least one")
    for size, shape in found:
        if size != found[0][0]:
            raise ValueError(
                f"vmap: shape {found[0][1]} has {found[0][0]} examples, but shape {shape} has "
                f"{size}; for an argument that all share, such as a model, put None in in_axes"
            )
    return found[0][0]


def _shared(batch: Batch, x: Tensor) -> Tensor:
    if batch.has(x) and is_batched(x):
        raise ValueError(
            f"vmap: out_axes is None for a result of shape {x.shape} that differs between examples"
        )
    return batch.without(x)
