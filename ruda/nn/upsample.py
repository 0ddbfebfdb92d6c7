"""`Upsample`: nearest, linear and cubic resizing."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ..module import Module
from ..tensor import Tensor, dtypes, where
from . import checks, functional
from .checks import Sizes
from .cubic import cubic_weights

Mode: TypeAlias = Literal["nearest", "linear", "bilinear", "trilinear", "bicubic"]
Places: TypeAlias = Any  # an array, or in an export a tensor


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
            resize = self._nearest if self.mode == "nearest" else self._linear
        for axis, setting in zip(range(2, x.ndim), given * x.ndim):
            old = shape[axis]
            new = math.floor(setting if self.size else old * setting)
            if min(old, new) < 1:
                raise ValueError(f"Upsample: resizing shape {shape} by {given} leaves nothing")
            step = old / new if self.size else 1 / setting
            x = resize(x, axis, new, step)
        return x.astype(dtype)

    def _places(self, x: Tensor, axis: int, new: int, step: float) -> Places:
        """Where the new samples lie among the old ones."""
        if self.align_corners:
            return _counted(x, new) * (x.shape[axis] - 1) / max(new - 1, 1)
        return (_counted(x, new) + 0.5) * step - 0.5

    def _linear(self, x: Tensor, axis: int, new: int, step: float) -> Tensor:
        last = x.shape[axis] - 1
        if new == last + 1 and last:
            step = 1.0
        places = self._places(x, axis, new, step).clip(0, last)
        below = places.astype(np.int64)
        share = (places % 1).reshape(new, *[1] * (x.ndim - axis - 1))
        low, high = x.take(below, axis), x.take((below + 1).clip(0, last), axis)
        return low * Tensor(1 - share, x.backend, x.dtype) + high * Tensor(
            share, x.backend, x.dtype
        )

    def _cubic(self, x: Tensor, axis: int, new: int, step: float) -> Tensor:
        last, places = x.shape[axis] - 1, self._places(x, axis, new, step)
        below = (places // 1).astype(np.int64)
        share = (places % 1).reshape(new, *[1] * (x.ndim - axis - 1))
        terms = [
            x.take((below + offset).clip(0, last), axis) * Tensor(weights, x.backend, x.dtype)
            for offset, weights in enumerate(cubic_weights(share), -1)
        ]
        return sum(terms[1:], terms[0])

    def _nearest(self, x: Tensor, axis: int, new: int, step: float) -> Tensor:
        old = x.shape[axis]
        if self.scale_factor and all(float(factor).is_integer() for factor in self.scale_factor):
            return x.repeat(new // old, axis)
        is_exported = functional.is_being_exported(x)
        if not is_exported and new % old == 0 and (new <= 2 * old or step == old / new):
            return x.repeat(new // old, axis)
        # In float32, as in PyTorch, so that a place on a boundary falls to the same side.
        rounded = (_counted(x, new).astype(np.float32) * step).astype(np.int64).clip(0, old - 1)
        if not is_exported:
            return x.take(rounded, axis)
        count = Tensor(new, x.backend)  # the same choice, made by the exported graph
        is_repeated = (count % old == 0) & ((count <= 2 * old) | bool(self.size))
        return x.take(where(is_repeated, Tensor.arange(new, x.backend) * old // new, rounded), axis)


def _counted(x: Tensor, count: int) -> Places:
    """0 to count - 1 in float64. An export needs a tensor, since `count` may be dynamic."""
    if functional.is_being_exported(x):
        return Tensor.arange(count, x.backend, "float64")
    return np.arange(count, dtype=np.float64)


def _listed(value: object) -> Sequence[object]:
    return () if value is None else value if isinstance(value, tuple | list) else (value,)
