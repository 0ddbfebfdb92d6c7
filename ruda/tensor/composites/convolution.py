"""Convolution and its two gradients, as contractions with a view of sliding windows.

x is [batch, channels, *space] and the weight is [out, channels / groups, *kernel]. `padding` is
one (before, after) pair for each axis of space. Results keep their channels adjacent in memory,
which is what the contraction and the ops after it vectorize over.
"""

from typing import NamedTuple

from .. import ops
from ..functions import windows
from ..linalg import contract
from ..ops import composite
from ..shapes import Shape
from ..tensor import Tensor


class Geometry(NamedTuple):
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int = 1


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    return x._reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _patches(x: Tensor, kernel: Shape, geometry: Geometry) -> Tensor:
    padded = _grouped(x.pad(((0, 0), (0, 0), *geometry.padding)), 1, geometry.groups)
    return windows(padded, kernel, geometry.stride, geometry.dilation)


def _channels_first(x: Tensor) -> Tensor:
    """[batch, ..., groups, channels] as a view [batch, groups·channels, ...]."""
    return x.flatten(-2).moveaxis(-1, 1)


def _labels(geometry: Geometry) -> tuple[str, str]:
    """The labels of the output positions and of the places in the kernel."""
    return "xyz"[: len(geometry.stride)], "ijk"[: len(geometry.stride)]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    space, kernel = _labels(geometry)
    patches = _patches(x, weight.shape[2:], geometry)
    filters = _grouped(weight, 0, geometry.groups)
    bias = None if bias is None else bias._reshape(filters.shape[:2])
    y = contract(f"ngc{space}{kernel},goc{kernel}->n{space}go", patches, filters, bias)
    return _channels_first(y)


def _convolution_weight_backward(
    grad: Tensor, x: Tensor, shape: Shape, geometry: Geometry
) -> Tensor:
    space, kernel = _labels(geometry)
    patches, grad = _patches(x, shape[2:], geometry), _grouped(grad, 1, geometry.groups)
    result = contract(f"ngc{space}{kernel},ngo{space}->{kernel}cgo", patches, grad).flatten(-2)
    # Flattening gives the weight's own memory order, so that the optimizer can reuse the buffer.
    return result.transpose(-1, -2, *range(len(kernel))).flatten()._reshape(shape)


def _convolution_input_backward(
    grad: Tensor, weight: Tensor, shape: Shape, geometry: Geometry
) -> Tensor:
    """The gradient for an input of `shape`, which is also the transposed convolution."""
    space, kernel = _labels(geometry)
    stride, padding, dilation, groups = geometry
    size, filters = weight.shape[2:], _grouped(weight, 0, groups)
    reaches = [gap * (length - 1) for gap, length in zip(dilation, size)]
    margins = tuple((reach - ends[0], reach - ends[1]) for reach, ends in zip(reaches, padding))
    if set(stride) == {1} and min(map(min, margins)) >= 0:
        # One contraction with the mirrored kernel, which needs no buffer of patches.
        patches = _patches(grad, size, Geometry(stride, margins, dilation, groups))
        mirrored = filters.flip(range(3, filters.ndim))
        result = contract(f"ngo{space}{kernel},goc{kernel}->n{space}gc", patches, mirrored)
        return _channels_first(result)
    grad = _grouped(grad, 1, groups)
    patches = _channels_first(
        contract(f"ngo{space},goc{kernel}->n{space}{kernel}gc", grad, filters)
    )
    padded = (*shape[:2], *(length + sum(ends) for length, ends in zip(shape[2:], padding)))
    result = patches._apply(ops.FOLD, shape=padded, size=size, stride=stride, dilation=dilation)
    inside = (range(ends[0], ends[0] + length) for length, ends in zip(shape[2:], padding))
    return result._slice((*map(range, shape[:2]), *inside))


CONVOLUTION = composite(_convolution)
CONVOLUTION_WEIGHT_BACKWARD = composite(_convolution_weight_backward)
CONVOLUTION_INPUT_BACKWARD = composite(_convolution_input_backward)
