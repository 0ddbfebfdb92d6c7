"""Convolution and its two gradients, as contractions with a view of sliding windows.

x is [batch, channels, *space] and the weight is [out, channels / groups, *kernel]. `padding` is
one (before, after) pair for each axis of space. Results keep their channels adjacent in memory,
which is what the contraction and the ops after it vectorize over.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .. import ops
from ..dtypes import working
from ..functions import assemble, in_c_order, windows, zero_padded
from ..linalg import contract
from ..ops import composite
from ..shapes import Shape, lengths, span, whole
from ..tensor import Tensor

NARROW, MANY_GROUPS = 4, 8  # so many groups of so few channels lie side by side in memory
MOST_PHASES = 16


class Geometry(NamedTuple):
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape
    groups: int = 1


def _grouped(x: Tensor, axis: int, groups: int) -> Tensor:
    return x._reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _padded(x: Tensor, padding: tuple[tuple[int, int], ...], groups: int, results: int) -> Tensor:
    """[batch, groups, channels, *space], for a contraction with so many `results` in each group."""
    x = _grouped(zero_padded(x, ((0, 0), (0, 0), *padding)), 1, groups)
    if results > NARROW or groups < MANY_GROUPS:
        return x
    # One group would leave most of a vector idle, so vectors run across the groups.
    return in_c_order(x.transpose(0, *range(3, x.ndim), 2, 1)).transpose(
        0, -1, -2, *range(1, x.ndim - 2)
    )


def _patches(x: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    """The windows of `x` for a weight of `shape`."""
    padded = _padded(x, geometry.padding, geometry.groups, shape[0] // geometry.groups)
    return windows(padded, shape[2:], geometry.stride, geometry.dilation)


def _channels_first(x: Tensor) -> Tensor:
    """[batch, ..., groups, channels] as a view [batch, groups·channels, ...]."""
    return x.flatten(-2).moveaxis(-1, 1)


def _labels(geometry: Geometry) -> tuple[str, str]:
    """The labels of the output positions and of the places in the kernel."""
    return "xyz"[: len(geometry.stride)], "ijk"[: len(geometry.stride)]


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    space, kernel = _labels(geometry)
    patches, filters = _patches(x, weight.shape, geometry), _grouped(weight, 0, geometry.groups)
    bias = None if bias is None else bias._reshape(filters.shape[:2])
    y = contract(f"ngc{space}{kernel},goc{kernel}->n{space}go", patches, filters, bias)
    return _channels_first(y)


def _convolution_weight_backward(
    grad: Tensor, x: Tensor, shape: Shape, geometry: Geometry
) -> Tensor:
    space, kernel = _labels(geometry)
    patches, grad = _patches(x, shape, geometry), _grouped(grad, 1, geometry.groups)
    operands, outputs = f"ngc{space}{kernel},ngo{space}", grad.shape[2]
    # The result gets the weight's own memory order, so that the optimizer can reuse the buffer.
    # Either the patches or the result must be rearranged for that, and it is the smaller.
    if outputs > NARROW and grad.shape[0] * math.prod(grad.shape[3:]) <= 4 * outputs:
        return contract(f"{operands}->goc{kernel}", patches, grad)._reshape(shape)
    result = contract(f"{operands}->{kernel}cgo", patches, grad)
    return in_c_order(result.transpose(-2, -1, -3, *range(len(kernel))))._reshape(shape)


class _Phase(NamedTuple):
    """Along one axis, the input's `positions` that the same `taps` of the kernel reach.

    The first of them meets the last tap at the output `first`, and each earlier tap `gap` later.
    """

    positions: range
    taps: range
    first: int
    gap: int

    @property
    def outputs(self) -> range:
        (count,) = lengths((self.positions,))
        return span(self.first, self.first + count + self.gap * (len(self.taps) - 1))


def _phases(length: int, size: int, stride: int, before: int, dilation: int) -> Iterator[_Phase]:
    shared = math.gcd(stride, dilation)
    for tap in range(min(stride // shared, size)):
        taps, start = range(tap, size, stride // shared), (tap * dilation - before) % stride
        if start < length:
            first = (start + before - taps[-1] * dilation) // stride
            yield _Phase(span(start, length, stride), taps, first, dilation // shared)


def _convolution_input_backward(
    grad: Tensor, weight: Tensor, shape: Shape, geometry: Geometry
) -> Tensor:
    """The gradient for an input of `shape`, which is also the transposed convolution.

    Each phase of the stride is a convolution of `grad` with some taps of the mirrored kernel.
    """
    space, kernel = _labels(geometry)
    stride, padding, dilation, groups = geometry
    size, filters = weight.shape[2:], _grouped(weight, 0, groups)
    axes = [
        list(_phases(*axis))
        for axis in zip(shape[2:], size, stride, (x for x, _ in padding), dilation)
    ]
    are_apart = all(gap * (k - 1) < step for k, step, gap in zip(size, stride, dilation))
    most = 1 if are_apart and weight.shape[1] > NARROW else MOST_PHASES  # folding then only moves
    if not 0 < math.prod(map(len, axes)) <= most:
        return _by_folding(grad, filters, shape, geometry)
    margins = tuple(
        (max(0, *(-x.first for x in phases)), max(0, *(x.outputs.stop - length for x in phases)))
        for phases, length in zip(axes, grad.shape[2:])
    )
    padded, parts, regions = _padded(grad, margins, groups, weight.shape[1]), [], []
    for phase in itertools.product(*axes):
        outputs = (
            span(x.outputs.start + at, x.outputs.stop + at) for x, (at, _) in zip(phase, margins)
        )
        taps = filters._slice((*whole(filters.shape[:3]), *(x.taps[::-1] for x in phase)))
        reached = padded._slice((*whole(padded.shape[:3]), *outputs))
        patches = windows(reached, taps.shape[3:], (1,) * len(size), tuple(x.gap for x in phase))
        parts.append(
            _channels_first(contract(f"ngo{space}{kernel},goc{kernel}->n{space}gc", patches, taps))
        )
        regions.append((*whole(shape[:2]), *(x.positions for x in phase)))
    return parts[0] if parts[0].shape == shape else assemble(parts, regions, shape)


def _by_folding(grad: Tensor, filters: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    """The same, as the gradient of every window, added into its place."""
    space, kernel = _labels(geometry)
    stride, padding, dilation, groups = geometry
    equation, size = f"ngo{space},goc{kernel}->n{space}{kernel}gc", filters.shape[3:]
    wide = working(grad.dtype)  # so that half precision is rounded after the windows are added
    grouped = _grouped(grad, 1, groups).astype(wide)
    patches = _channels_first(contract(equation, grouped, filters.astype(wide)))
    padded = (*shape[:2], *(length + sum(ends) for length, ends in zip(shape[2:], padding)))
    result = patches._apply(ops.FOLD, shape=padded, size=size, stride=stride, dilation=dilation)
    inside = (span(ends[0], ends[0] + length) for length, ends in zip(shape[2:], padding))
    return result._slice((*whole(shape[:2]), *inside)).astype(grad.dtype)


CONVOLUTION = composite(_convolution)
CONVOLUTION_WEIGHT_BACKWARD = composite(_convolution_weight_backward)
CONVOLUTION_INPUT_BACKWARD = composite(_convolution_input_backward)
