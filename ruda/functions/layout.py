"""Functions that repeat or move elements: windows, tiles, rolls, and padding from the tensor."""

from collections.abc import Sequence

from ..settings import COUNT, check_value
from ..tensor import Tensor, concat, dispatch, shapes
from ..tensor.functions import windows
from ..tensor.shapes import Axes


def unfold(x: Tensor, size: int, step: int = 1, *, axis: int = -1) -> Tensor:
    """A view of the windows of `size` elements along `axis`, one at every `step`.

    That axis then counts the windows, and a new last axis runs through each.
    """
    axis = shapes.axis_of("unfold", axis, dispatch.expect_tensor("unfold", x).shape)
    check_value("unfold", "size", size, COUNT, TypeError)
    check_value("unfold", "step", step, COUNT, TypeError)
    if size > x.shape[axis]:
        raise ValueError(f"unfold: a window of {size} does not fit axis {axis} of shape {x.shape}")
    return windows(x.moveaxis(axis, -1), (int(size),), (int(step),), (1,)).moveaxis(-2, axis)


def tile(x: Tensor, repetitions: Axes) -> Tensor:
    """The whole tensor repeated along each of the last axes, or along new first ones."""
    counts = shapes.as_shape("tile", repetitions)
    rank = max(dispatch.expect_tensor("tile", x).ndim, len(counts))
    pairs = list(zip(((1,) * rank + counts)[len(counts) :], ((1,) * rank + x.shape)[x.ndim :]))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    repeated = spaced.broadcast_to([n for pair in pairs for n in pair])
    return repeated.reshape([count * size for count, size in pairs])


def roll(x: Tensor, shift: Axes, axis: Axes) -> Tensor:
    """The elements moved on along each axis, with those at the end coming back to the start."""
    shape = dispatch.expect_tensor("roll", x).shape
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(shape)
    shifts, axes = shapes.integers("roll", shift), shapes.integers("roll", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shifts {shift} do not fit axes {axis}")
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for steps, at in zip((shifts * count)[:count], axes * count):
        at = shapes.axis_of("roll", at, shape)
        if cut := -steps % max(shape[at], 1):
            x = concat(x.split([cut], at)[::-1], at)
    return x


def extended(x: Tensor, pairs: Sequence[Sequence[int]], mode: str) -> Tensor:
    """Padded with its own elements, by a checked (before, after) for each axis."""
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            if not x.shape[axis]:
                raise ValueError(
                    f"pad: axis {axis} of {x.shape} is empty, and has nothing to {mode}"
                )
            if x.backend._keeps_views:  # an export needs the same ops for a short axis too
                x = x.take(_sources(x, x.shape[axis], before, after, mode), axis)
                continue
            rows = x.moveaxis(axis, 0)
            ends = _beyond(rows[::-1], before, mode)[::-1], _beyond(rows, after, mode)
            first, last = (end.moveaxis(0, axis) for end in ends)
            x = concat([first, x, last], axis)
    return x


def _sources(like: Tensor, size: int, before: int, after: int, mode: str) -> Tensor:
    """For each place of the padded axis, the one whose element it has."""
    places = Tensor.arange(before + size + after, like.backend) - before
    if mode != "reflect":
        return places.clip(0, size - 1) if mode == "edge" else places % size
    return size - 1 - (places % max(2 * size - 2, 1) - (size - 1)).abs()


def _beyond(x: Tensor, width: int, mode: str) -> Tensor:
    """The `width` rows that follow the last."""
    if mode == "edge" or len(x) == 1:
        return x[-1:].broadcast_to(width, *x.shape[1:])
    period = x
    if mode == "reflect":
        period = x[-2::-1] if width < len(x) else concat([x[-2::-1], x[1:]])
    if width > len(period):
        period = tile(period, (-(-width // len(period)), *[1] * (x.ndim - 1)))
    return period[:width]
