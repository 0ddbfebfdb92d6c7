"""The standard's functions that move, join and pick elements."""

from collections.abc import Sequence

import numpy as np

from .. import tensor
from ..functions import layout
from ..tensor import Tensor, indexing, shapes
from ..tensor.dispatch import expect_tensor
from ..tensor.shapes import Axes, Shape

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip",
    "moveaxis", "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "take",
    "take_along_axis", "tile", "unstack",
]  # fmt: skip


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to which all of these broadcast."""
    name = "broadcast_shapes"
    return tensor.shapes.broadcast(name, *(tensor.shapes.as_shape(name, x) for x in shapes))


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """The tensors, broadcast to one shape."""
    name = "broadcast_arrays"
    shape = shapes.broadcast(name, *(expect_tensor(name, x).shape for x in arrays))
    return tuple(x.broadcast_to(shape) for x in arrays)


def broadcast_to(x: Tensor, /, shape: Shape) -> Tensor:
    """`x` repeated to `shape`, without a copy."""
    return expect_tensor("broadcast_to", x).broadcast_to(shape)


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have, or flattened and joined."""
    if axis is None:
        return tensor.concat([expect_tensor("concat", x).flatten() for x in arrays])
    return tensor.concat(arrays, axis)


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return tensor.stack(arrays, axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, without that axis."""
    axis = shapes.axis_of("unstack", axis, expect_tensor("unstack", x).shape)
    return tuple(x.moveaxis(axis, 0))


def expand_dims(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    """With axes of size 1 at these places of the result."""
    axes, shape = shapes.integers("expand_dims", axis), expect_tensor("expand_dims", x).shape
    rank = len(shape) + len(axes)
    if not all(-rank <= at < rank for at in axes):
        raise IndexError(f"expand_dims: axis {axis} is out of range for shape {shape}")
    for at in shapes.axes_of("expand_dims", axes, (1,) * rank):
        x = x.expand_dims(at)
    return x


def squeeze(x: Tensor, /, axis: int | Sequence[int]) -> Tensor:
    """Without these axes, which have size 1."""
    return expect_tensor("squeeze", x).squeeze(axis)


def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """The elements in reverse order along the given axes, or along all."""
    return expect_tensor("flip", x).flip(axis)


def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """Some axes moved to other places. The others keep their order."""
    shape = expect_tensor("moveaxis", x).shape
    sources, places = (shapes.integers("moveaxis", axes) for axes in (source, destination))
    if len({len(shapes.axes_of("moveaxis", axes, shape)) for axes in (sources, places)}) > 1:
        raise ValueError(f"moveaxis: axes {source} and places {destination} differ in number")
    moved = {place % x.ndim: axis % x.ndim for axis, place in zip(sources, places)}
    rest = (axis for axis in range(x.ndim) if axis not in moved.values())
    return x.transpose([moved[at] if at in moved else next(rest) for at in range(x.ndim)])


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """The axes in the given order."""
    if len(shapes.axes_of("permute_dims", axes, expect_tensor("permute_dims", x).shape)) != x.ndim:
        raise ValueError(f"permute_dims: axes {axes} do not list every axis of shape {x.shape}")
    return x.transpose(axes)


def reshape(x: Tensor, /, shape: Shape, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape. `copy` changes nothing, since tensors never change."""
    return expect_tensor("reshape", x).reshape(shape)


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each element along `axis` several times. A tensor of counts is read on the host."""
    if not isinstance(repeats, Tensor):
        return expect_tensor("repeat", x).repeat(repeats, axis)
    x, axis = expect_tensor("repeat", x)._along("repeat", axis)
    counts, size = indexing.as_indices("repeat", repeats, x).numpy().astype("int64"), x.shape[axis]
    if counts.shape not in ((), (1,), (size,)) or (counts < 0).any():
        raise ValueError(f"repeat: needs one count of at least 0, or {size} of them, got {counts}")
    return x.take(np.arange(size).repeat(counts), axis)


def roll(x: Tensor, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """The elements moved on by `shift`, with those at the end coming back to the start."""
    return layout.roll(x, shift, axis)


def tile(x: Tensor, repetitions: Sequence[int], /) -> Tensor:
    """The whole tensor repeated along each of the last axes, or along new first ones."""
    return layout.tile(x, repetitions)


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices at `indices` along `axis`."""
    axis = only_axis("take", x, axis)
    return x.take(indexing.as_indices("take", indices, x), axis)


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """out[i, j] = x[i, indices[i, j]] for axis 1."""
    return expect_tensor("take_along_axis", x).gather(indices, axis)


def only_axis(name: str, x: Tensor, axis: int | None) -> int:
    """`axis`, which may be left out only for a vector."""
    if expect_tensor(name, x).ndim != 1 and axis is None:
        raise ValueError(f"{name}: a tensor of shape {x.shape} needs an axis")
    return shapes.axis_of(name, axis or 0, x.shape)
