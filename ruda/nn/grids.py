"""Sampling an image or a volume at given points, and the points of an affine map."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..tensor import Tensor, stack, where
from ..tensor.dtypes import INT64, working
from . import checks
from .cubic import cubic_weights

_REACH = 3.0  # from this many pixels outside, all that an interpolation reads is padding


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """The values of `x` at the points of `grid`, as [batch, channels, *points].

    Both have gradients. A point with a NaN gives NaN.

    Args:
        x: [batch, channels, *space], with any number of axes of space.
        grid: [batch, *points, axes of space]. A point lists its coordinates from the last axis to
            the first, so as (x, y) or (x, y, z). Each runs from -1 to 1 across `x`.
        mode: "bilinear" and "bicubic" are linear and cubic along every axis of space. "nearest"
            takes the even pixel at a tie.
        padding_mode: what lies outside: zeros, the nearest border, or mirror images of `x`.
        align_corners: whether -1 and 1 are the centers of the outer pixels, or their outer edges.
    """
    name = "grid_sample"
    checks.choice(name, "mode", mode, "bilinear", "nearest", "bicubic")
    padding = checks.choice(name, "padding_mode", padding_mode, "zeros", "border", "reflection")
    is_aligned = checks.flag(name, "align_corners", align_corners)
    x, grid = checks.operands(name, x, checks.floats(name, grid))
    if x.ndim < 3 or 0 in x.shape[2:]:
        raise ValueError(f"{name}: expected [batch, channels, *space] with pixels, got {x.shape}")
    (batch, channels, *space), dtype = x.shape, x.dtype
    if grid.ndim < 2 or (grid.shape[0], grid.shape[-1]) != (batch, len(space)):
        raise checks.shape_error(name, grid, batch, ..., len(space), what="a grid")
    points = grid.shape[1:-1]
    grid = grid.astype(working(dtype)).reshape(batch, math.prod(points), len(space))

    # These are [neighbours, batch, points]. Each axis multiplies the number of neighbours.
    rows = Tensor.arange(batch, x.backend).reshape(1, batch, 1)
    weights, is_inside = Tensor.ones((1, 1, 1), x.backend, grid.dtype), rows >= 0
    for at, size in enumerate(space):
        pixels, shares = _Axis(size, padding, is_aligned).neighbours(grid[..., -1 - at], mode)
        is_within = (pixels >= 0.0) & (pixels < size)
        indices = where(is_within, pixels, 0.0).astype(INT64)
        rows = (rows[:, None] * size + indices).flatten(0, 1)
        weights = (weights[:, None] * shares).flatten(0, 1)
        is_inside = (is_inside[:, None] & is_within).flatten(0, 1)

    # All padding reads one more row of zeros. A weight of 0 would not hide a pixel that is NaN.
    table = x.moveaxis(1, -1).flatten(0, -2).astype(grid.dtype).pad([(0, 1), (0, 0)])
    values = table[where(is_inside, rows, len(table) - 1)]
    result: Tensor = (values * weights[..., None]).sum(0).astype(dtype)
    return result.reshape(batch, *points, channels).moveaxis(-1, 1)


class _Axis(NamedTuple):
    """One axis of space. Places along it are in pixels, with the first one's center at 0."""

    size: int
    padding: str
    is_aligned: bool

    def neighbours(self, coordinates: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        """The places of the pixels that make up each point, and their weights, on a new axis 0."""
        start, extent = self._bounds()
        places = (coordinates + 1.0) * (extent / 2) + start
        if self.padding != "reflection":  # which also makes infinite places finite
            places = places.clip(-_REACH, self.size - 1 + _REACH)
        if mode != "bicubic":
            places = self._folded(places)
        if mode == "nearest":
            return places.detach().round()[None], where(places.isnan(), places, 1.0)[None]
        below = places.detach().floor()
        t = places - below
        if mode == "bilinear":
            return stack([below, below + 1.0]), stack([1.0 - t, t])
        pixels = self._folded(stack([below + offset for offset in (-1.0, 0.0, 1.0, 2.0)]))
        return pixels, stack(cubic_weights(t))

    def _bounds(self) -> tuple[float, float]:
        """The place of the coordinate -1, and the distance from there to 1."""
        return (0.0, self.size - 1.0) if self.is_aligned else (-0.5, float(self.size))

    def _folded(self, places: Tensor) -> Tensor:
        """With those outside moved to the place that the padding copies."""
        if self.padding == "zeros":
            return places
        start, extent = self._bounds()
        if self.padding == "reflection" and extent:
            offsets = places - start
            mirror = (offsets.detach() / (2 * extent)).round() * (2 * extent)
            places = (offsets - mirror).abs() + start
        last = self.size - 1.0  # unlike with `clip`, a place on the border has no gradient
        return where(places <= 0.0, 0.0, where(places >= last, last, places))


def affine_grid(transform: Tensor, shape: Sequence[int], align_corners: bool = False) -> Tensor:
    """The `grid` of [batch, *space, axes of space] with which `grid_sample` applies affine maps.

    Args:
        transform: [batch, 2, 3] for images, and [batch, 3, 4] for volumes. It maps the point
            (x, y, 1) or (x, y, z, 1) of the output to the point of the input that is read there.
        shape: that of the output of `grid_sample`, [batch, channels, *space].
        align_corners: as for `grid_sample`, which needs the same.
    """
    name = "affine_grid"
    is_aligned = checks.flag(name, "align_corners", align_corners)
    if not isinstance(shape, tuple | list) or len(shape) < 3:
        raise ValueError(f"{name}: shape must be (batch, channels, *space), got {shape!r}")
    batch, _, *space = checks.per_axis(name, "shape", shape, len(shape), least=0)
    rank, transform = len(space), checks.floats(name, transform)
    dtype = checks.shaped(name, transform, batch, rank, rank + 1, what="a transform").dtype
    # Not a product, which `Autocast` would round to half precision.
    columns = transform.astype(working(dtype)).reshape(batch, *[1] * rank, rank, rank + 1)
    grid = columns[..., -1]
    for at, size in enumerate(space):
        extent = max(size - 1, 1) if is_aligned else size
        steps = Tensor.arange(range(1 - size, size, 2), grid.backend, grid.dtype)
        grid = grid + (steps / extent).reshape(size, *[1] * (rank - at)) * columns[..., -2 - at]
    return grid.astype(dtype)
