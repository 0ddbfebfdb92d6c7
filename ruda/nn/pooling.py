"""Pooling over [batch, channels, *space]."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from ..module import Module
from ..tensor import Tensor, concat, where
from ..tensor.shapes import Shape
from . import checks, functional
from .checks import Sizes
from .windows import SPACE, Ends, Padding, Window, Windowed, window_of

CEIL_MODE = checks.Setting("ceil_mode", False)
RETURN_INDICES = checks.Setting("return_indices", False)


def _padded(x: Tensor, padding: Sequence[Ends], value: float) -> Tensor:
    return x.pad(((0, 0), (0, 0), *padding), value)


def _maxima_and_indices(
    x: Tensor, window: Window, padding: Sequence[Ends]
) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and where it lies in the flattened space of `x`."""
    size, stride, _, dilation = window
    y, places = functional.max_pool_with_places(
        _padded(x, padding, -math.inf), size, stride, dilation
    )
    terms = []
    for axis, length in enumerate(x.shape[2:]):
        starts = Tensor.arange(y.shape[2 + axis], y.backend) * stride[axis] - padding[axis][0]
        taps = places // math.prod(size[axis + 1 :]) % size[axis]
        at = starts.reshape(-1, *[1] * (len(size) - axis - 1)) + taps * dilation[axis]
        if padding[axis][0]:  # it wins a window of -inf, whose first real element is meant
            at = where(at < 0, at % dilation[axis], at).clip(max=length - 1)
        terms.append(at * math.prod(x.shape[3 + axis :]))
    return y, sum(terms[1:], terms[0])


class _Pool(Windowed):
    ceil_mode = CEIL_MODE

    def _set_pool(
        self, size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil_mode: bool
    ) -> None:
        name = type(self).__name__
        self._set_window(size, size if stride is None else stride, padding, dilation)
        CEIL_MODE.set(self, checks.flag(name, "ceil_mode", ceil_mode))
        for ends, reach in zip(self.padding, window_of(self).reaches()):
            if ends != "same" and (sum(ends) > reach + 1 or max(ends) > reach):
                raise ValueError(
                    f"{name}: padding {padding} is more than half the kernel {size} on each "
                    "side, or all of it on one"
                )

    def _checked(self, x: Tensor) -> tuple[Tensor, tuple[Ends, ...]]:
        """The input as floats, and its padding."""
        name = type(self).__name__
        x = checks.floats(name, x)
        self._check_input(x)
        return x, window_of(self).padding_for(name, x, CEIL_MODE.of(self))

    def _may_pad(self) -> bool:
        """By the settings alone, so that an export finds the same ops for every size."""
        return CEIL_MODE.of(self) or any(ends != (0, 0) for ends in self.padding)


class _MaxPool(_Pool):
    return_indices = RETURN_INDICES

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        self._set_pool(kernel_size, stride, padding, dilation, ceil_mode)
        RETURN_INDICES.set(self, checks.flag(type(self).__name__, "return_indices", return_indices))

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        x, padding = self._checked(x)
        if RETURN_INDICES.of(self):
            return _maxima_and_indices(x, window_of(self), padding)
        padded = _padded(x, padding, -math.inf) if self._may_pad() else x
        return functional.max_pool(padded, self.kernel_size, self.stride, self.dilation)


class MaxPool1d(_MaxPool):
    """The maximum of each window of [batch, channels, length].

    Of equal values, the first gets the gradient.

    Args:
        kernel_size: the number of elements in a window, which lie `dilation` apart.
        stride: the distance between windows. It defaults to `kernel_size`.
        padding: as in `Conv1d`, but with -inf.
        ceil_mode: keep a last window that runs past the padding, if it starts within the input.
        return_indices: give a pair: the maxima, and their positions in the input as int64.
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """The maximum of each window of [batch, channels, height, width].

    It takes the settings of `MaxPool1d`, with sizes for both axes or for each. An index counts
    through the flattened plane: row·width + column.
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window of [batch, channels, depth, height, width].

    It takes the settings of `MaxPool1d`, with sizes for all axes or for each. An index counts
    through the flattened volume.
    """

    _rank = 3


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._set_pool(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        x, padding = self._checked(x)
        window = self.kernel_size, self.stride, self.dilation
        if not self._may_pad():
            return functional.avg_pool(x, *window)
        means = functional.avg_pool(_padded(x, padding, 0), *window)
        uncounted = self._uncounted(padding)
        if not uncounted:
            return means
        axes = zip(x.shape[2:], padding, uncounted)
        counted = [length + sum(ends) - sum(left_out) for length, ends, left_out in axes]
        ones = Tensor.ones((1, 1, *counted), x.backend, means.dtype)
        return means / functional.avg_pool(_padded(ones, uncounted, 0), *window)

    def _uncounted(self, padding: Sequence[Ends]) -> Sequence[Ends]:
        """The part of the padding that the divisor leaves out."""
        if not self.count_include_pad:
            return padding
        if not CEIL_MODE.of(self):
            return ()
        # What `ceil_mode` adds never counts. It adds nothing to "same", whose last window fits.
        return [
            (0, 0 if ends == "same" else after - ends[1])
            for ends, (_, after) in zip(self.padding, padding)
        ]


class AvgPool1d(_AvgPool):
    """The mean of each window of [batch, channels, length].

    Args:
        kernel_size: the number of elements in a window.
        stride: the distance between windows. It defaults to `kernel_size`.
        padding: as in `Conv1d`.
        count_include_pad: whether the padding counts as zeros, or is left out of the mean.
        ceil_mode: keep a last window that runs past the padding, if it starts within the input.
            The part of it beyond the padding never counts.
    """

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of [batch, channels, height, width].

    It takes the settings of `AvgPool1d`, with sizes for both axes or for each.
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of [batch, channels, depth, height, width].

    It takes the settings of `AvgPool1d`, with sizes for all axes or for each.
    """

    _rank = 3


class _AdaptivePool(Module):
    _rank: ClassVar[int]

    def __init__(self, output_size: Sizes) -> None:
        name = type(self).__name__
        self.output_size = checks.per_axis(name, "output_size", output_size, self._rank)

    def _checked(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        x = checks.shaped(name, checks.floats(name, x), "batch", "channels", *SPACE[self._rank])
        if 0 in x.shape[2:]:
            raise ValueError(f"{name}: shape {x.shape} has nothing to pool to {self.output_size}")
        return x

    def _tile_size(self, x: Tensor) -> Shape | None:
        """The size of the bins, if they are all alike and do not overlap."""
        axes = list(zip(x.shape[2:], self.output_size))
        if any(length % count for length, count in axes):
            return None
        return tuple(length // count for length, count in axes)

    def _bins(self, x: Tensor, axis: int) -> Iterator[tuple[tuple[slice, ...], Shape]]:
        """The index of each bin along one axis, and the size of a window that spans it."""
        length, count = x.shape[axis], self.output_size[axis - 2]
        for at in range(count):
            start, stop = at * length // count, -(-(at + 1) * length // count)
            size = (stop - start if other == axis else 1 for other in range(2, x.ndim))
            yield (*[slice(None)] * axis, slice(start, stop)), tuple(size)

    def _pooled(self, x: Tensor, pool: Callable[[Tensor, Shape, Shape, Shape], Tensor]) -> Tensor:
        ones = (1,) * self._rank
        if size := self._tile_size(x):
            return pool(x, size, size, ones)
        # The last axis goes first, so that the first of equal maxima is that of the whole window.
        for axis in reversed(range(2, x.ndim)):
            bins = self._bins(x, axis)
            x = concat([pool(x[inside], size, size, ones) for inside, size in bins], axis)
        return x


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        if set(self.output_size) == {1}:
            return x.mean(range(2, x.ndim), keepdims=True)
        return self._pooled(x, functional.avg_pool)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Means of [batch, channels, n] in m bins, with bin i from ⌊i·n / m⌋ up to ⌈(i + 1)·n / m⌉.

    m is `output_size`.
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means of [batch, channels, height, width] in a grid of `output_size` bins."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Means of [batch, channels, depth, height, width] in a grid of `output_size` bins."""

    _rank = 3


class _AdaptiveMaxPool(_AdaptivePool):
    return_indices = RETURN_INDICES

    def __init__(self, output_size: Sizes, *, return_indices: bool = False) -> None:
        super().__init__(output_size)
        RETURN_INDICES.set(self, checks.flag(type(self).__name__, "return_indices", return_indices))

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        x = self._checked(x)
        if RETURN_INDICES.of(self):
            return self._with_indices(x)
        return self._pooled(x, functional.max_pool)

    def _with_indices(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones, no_padding = (1,) * self._rank, ((0, 0),) * self._rank
        if size := self._tile_size(x):
            return _maxima_and_indices(x, Window(size, size, no_padding, ones), no_padding)
        indices = Tensor.arange(math.prod(x.shape[2:]), x.backend).reshape(x.shape[2:])
        indices = indices.broadcast_to(x.shape)
        for axis in reversed(range(2, x.ndim)):
            maxima, winners = [], []
            for inside, size in self._bins(x, axis):
                peaks, places = functional.max_pool_with_places(x[inside], size, size, ones)
                maxima.append(peaks)
                winners.append(places + inside[axis].start)
            x, indices = concat(maxima, axis), indices.gather(concat(winners, axis), axis)
        return x, indices


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima of [batch, channels, length] in the `output_size` bins of `AdaptiveAvgPool1d`.

    For `return_indices` see `MaxPool1d`.
    """

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima of [batch, channels, height, width] in a grid of `output_size` bins.

    For `return_indices` see `MaxPool2d`.
    """

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Maxima of [batch, channels, depth, height, width] in a grid of `output_size` bins.

    For `return_indices` see `MaxPool3d`.
    """

    _rank = 3
