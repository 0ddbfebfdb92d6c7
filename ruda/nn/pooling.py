"""Pooling over [batch, channels, *space]."""

import math
from collections.abc import Iterator
from typing import ClassVar

from ..module import Module
from ..tensor import Tensor, concat
from ..tensor.shapes import Shape
from . import checks, functional
from .checks import Sizes
from .windows import SPACE, Windowed


class _Pool(Windowed):
    def _set_pool(self, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes) -> None:
        self._set_window(size, size if stride is None else stride, padding, dilation)
        if any(ends[0] > length // 2 for ends, length in zip(self.padding, self.kernel_size)):
            raise ValueError(
                f"{type(self).__name__}: padding {padding} is more than half the kernel {size}"
            )

    def _padded(self, x: Tensor, value: float) -> Tensor:
        x = checks.floats(type(self).__name__, x)
        self._check_input(x, "channels")
        self._check_room(x)
        return x.pad(((0, 0), (0, 0), *self.padding), value) if any(map(any, self.padding)) else x


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
    ) -> None:
        self._set_pool(kernel_size, stride, padding, dilation)

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool(
            self._padded(x, -math.inf), self.kernel_size, self.stride, self.dilation
        )


class MaxPool1d(_MaxPool):
    """The maximum of each window of [batch, channels, length]. `stride` defaults to its size."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window of [batch, channels, height, width].

    `stride` defaults to the kernel size. Of equal values, the first gets the gradient.
    """

    _rank = 2


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        count_include_pad: bool = True,
    ) -> None:
        self._set_pool(kernel_size, stride, padding, 1)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.dilation
        means = functional.avg_pool(self._padded(x, 0), *window)
        if self.count_include_pad:
            return means
        ones = Tensor.ones((1, 1, *x.shape[2:]), x.backend, means.dtype)
        return means / functional.avg_pool(self._padded(ones, 0), *window)


class AvgPool1d(_AvgPool):
    """The mean of each window of [batch, channels, length]. `stride` defaults to its size."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of [batch, channels, height, width].

    `stride` defaults to the kernel size. Padding counts as zeros if `count_include_pad`.
    """

    _rank = 2


class _AdaptivePool(Module):
    _rank: ClassVar[int]
    _takes_maximum: ClassVar[bool]

    def __init__(self, output_size: Sizes) -> None:
        name = type(self).__name__
        self.output_size = checks.per_axis(name, "output_size", output_size, self._rank)

    def forward(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        x = checks.shaped(name, checks.floats(name, x), "batch", "channels", *SPACE[self._rank])
        space = x.shape[2:]
        if 0 in space:
            raise ValueError(f"{name}: shape {x.shape} has nothing to pool to {self.output_size}")
        if not self._takes_maximum and set(self.output_size) == {1}:
            return x.mean(range(2, x.ndim), keepdims=True)
        if all(length % count == 0 for length, count in zip(space, self.output_size)):
            return self._tiles(x, tuple(n // count for n, count in zip(space, self.output_size)))
        # The last axis goes first, so that the first of equal maxima is that of the whole window.
        for axis in reversed(range(2, x.ndim)):
            x = concat(self._bins(x, axis), axis)
        return x

    def _bins(self, x: Tensor, axis: int) -> Iterator[Tensor]:
        length, count = x.shape[axis], self.output_size[axis - 2]
        for at in range(count):
            inside = slice(at * length // count, -(-(at + 1) * length // count))
            part = x[(slice(None),) * axis + (inside,)]
            size = (part.shape[axis] if other == axis else 1 for other in range(2, x.ndim))
            yield self._tiles(part, tuple(size))

    def _tiles(self, x: Tensor, size: Shape) -> Tensor:
        return (functional.max_pool if self._takes_maximum else functional.avg_pool)(
            x, size, size, (1,) * len(size)
        )


class AdaptiveAvgPool1d(_AdaptivePool):
    """Means of [batch, channels, n] in m bins, with bin i from ⌊i·n / m⌋ up to ⌈(i + 1)·n / m⌉."""

    _rank, _takes_maximum = 1, False


class AdaptiveAvgPool2d(_AdaptivePool):
    """Means of [batch, channels, height, width] in a grid of `output_size` bins."""

    _rank, _takes_maximum = 2, False


class AdaptiveMaxPool1d(_AdaptivePool):
    """Maxima of [batch, channels, length] in the bins of `AdaptiveAvgPool1d`."""

    _rank, _takes_maximum = 1, True


class AdaptiveMaxPool2d(_AdaptivePool):
    """Maxima of [batch, channels, height, width] in a grid of `output_size` bins."""

    _rank, _takes_maximum = 2, True
