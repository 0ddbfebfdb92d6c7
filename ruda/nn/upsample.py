"""`Upsample`: nearest, linear and cubic resizing."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from ..module import Module
from ..tensor import Tensor, dtypes
from . import checks
from .checks import Sizes
from .cubic import cubic_weights

Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"]


class Upsample(Module):
    """Resizes the space of [batch, channels, *space] to `size`, or by `scale_factor`.

    Either is one number, or one for each axis. Every `mode` works on any number of axes, one after
    the other, so "linear", "bilinear" and "trilinear" are the same. "bicubic" weighs four samples
    by Keys's kernel with a = -0.75, and may overshoot them. With `align_corners` the first and last
    samples keep their places; otherwise the outer edges do.
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: Mode = "nearest",
        align_corners: bool = False,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"Upsample: give size or scale_factor, got {size} and {scale_factor}")
        self.mode = checks.choice("Upsample", "mode", mode, *get_args(Mode))
        if align_corners and mode == "nearest":
            raise ValueError("Upsample: align_corners needs a linear or cubic mode")
        self.align_corners = align_corners
        self.size = tuple(checks.count("Upsample", "size", n) for n in _listed(size))
        self.scale_factor = tuple(
            checks.number("Upsample", "scale_factor", factor) for factor in _listed(scale_factor)
        )

    def forward(self, x: Tensor) -> Tensor:
        x, given = checks.floats("Upsample", x), self.size or self.scale_factor
        shape, dtype = x.shape, x.dtype
        if x.ndim < 3 or len(given) not in (1, x.ndim - 2):
            raise checks.shape_error("Upsample", x, "batch", "channels", *["length"] * len(given))
        if self.mode == "bicubic":  # its terms cancel, so half precision is rounded only once
            x, resize = x.astype(dtypes.working(dtype)), self._cubic
        else:
            resize = _nearest if self.mode == "nearest" else self._linear
        for axis, setting in zip(range(2, x.ndim), given * x.ndim):
            old = shape[axis]
            new = math.floor(setting if self.size else old * setting)
            if min(old, new) < 1:
                raise ValueError(f"Upsample: resizing shape {shape} by {given} leaves nothing")
            step = old / new if self.size else 1 / setting
            x = resize(x, axis, new, step)
        return x.astype(dtype)

    def _linear(self, x: Tensor, axis: int, new: int, step: float) -> Tensor:
        last = x.shape[axis] - 1
        places = ((np.arange(new) + 0.5) * step - 0.5).clip(0, last)
        if self.align_corners or new == last + 1:
            places = np.linspace(0, last, new)
        below = places.astype(np.int64)
        share = (places - below).reshape(new, *[1] * (x.ndim - axis - 1))
        low, high = x.take(below, axis), x.take(np.minimum(below + 1, last), axis)
        return low * Tensor(1 - share, x.backend, x.dtype) + high * Tensor(
            share, x.backend, x.dtype
        )

    def _cubic(self, x: Tensor, axis: int, new: int, step: float) -> Tensor:
        last = x.shape[axis] - 1
        places = (np.arange(new) + 0.5) * step - 0.5
        if self.align_corners:
            places = np.linspace(0, last, new)
        below, shape = np.floor(places).astype(np.int64), (new, *[1] * (x.ndim - axis - 1))
        terms = [
            x.take((below + offset).clip(0, last), axis) * Tensor(weights, x.backend, x.dtype)
            for offset, weights in enumerate(cubic_weights((places - below).reshape(shape)), -1)
        ]
        return sum(terms[1:], terms[0])


def _listed(value: object) -> Sequence[object]:
    return () if value is None else value if isinstance(value, tuple | list) else (value,)


def _nearest(x: Tensor, axis: int, new: int, step: float) -> Tensor:
    old = x.shape[axis]
    if new % old == 0 and (new <= 2 * old or step == old / new):
        return x.repeat(new // old, axis)
    # In float32, as in PyTorch, so that a place on a boundary falls to the same side.
    places = np.arange(new, dtype=np.float32) * np.float32(step)
    return x.take(np.minimum(places.astype(np.int64), old - 1), axis)
