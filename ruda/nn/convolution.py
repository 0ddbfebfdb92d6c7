"""Convolutions and their transposes, over [batch, channels, *space]."""

import math

from ..module import ForeignLayout
from ..tensor import Backend, Tensor
from . import checks, functional
from .checks import Sizes
from .functional import Geometry
from .initializer import Initializer, weight_and_bias
from .windows import Windowed


class _Filters(Windowed):
    def _set_filters(
        self,
        channels: dict[str, int],
        groups: int,
        bias_size: int | None,
        initializer: Initializer | None,
        backend: Backend,
    ) -> None:
        """`channels` has the weight's first two axes, before grouping."""
        name, area = type(self).__name__, math.prod(self.kernel_size)
        self.groups = checks.count(name, "groups", groups)
        for setting, size in channels.items():
            checks.divides(name, "groups", groups, setting, checks.count(name, setting, size))
        first, second = channels.values()
        shape = (first, second // groups, *self.kernel_size)
        fans = shape[1] * area, first * area
        self.weight, self.bias = weight_and_bias(name, shape, bias_size, fans, initializer, backend)

    def _geometry(self) -> Geometry:
        return Geometry(self.stride, self.padding, self.dilation, self.groups)

    def _burn_lists(self, layout: str, *more: str) -> ForeignLayout:
        if layout != "burn" or self._rank == 1:
            return ForeignLayout()
        fields = ("stride", "kernel_size", "dilation", *more)
        return ForeignLayout(constants={field: [None] * self._rank for field in fields})


class _Conv(_Filters):
    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self._set_window(kernel_size, stride, padding, dilation)
        channels = {"c_out": c_out, "c_in": c_in}
        self._set_filters(channels, groups, c_out if bias else None, initializer, backend)

    def forward(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        x, weight, bias = checks.operands(name, x, self.weight, self.bias, is_product=True)
        self._check_input(x, weight.shape[1] * self.groups)
        self._check_room(x)
        return functional.conv(x, weight, bias, self._geometry())

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return self._burn_lists(layout)


class Conv1d(_Conv):
    """Cross-correlation of [batch, c_in, length] with a `weight` of [c_out, c_in / groups, k].

    `padding` is the number of zeros on each side, "same" or "valid".
    """

    _rank = 1


class Conv2d(_Conv):
    """Cross-correlation of [batch, c_in, height, width] with [c_out, c_in / groups, kh, kw].

    Sizes are one integer or a pair. `padding` is the zeros on each side, "same" or "valid".
    """

    _rank = 2


class _ConvTranspose(_Filters):
    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        padding_out: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        name = type(self).__name__
        self._set_window(kernel_size, stride, padding, dilation)
        self.padding_out = checks.per_axis(name, "padding_out", padding_out, self._rank, least=0)
        if any(extra >= step for extra, step in zip(self.padding_out, self.stride)):
            raise ValueError(f"{name}: padding_out {padding_out} must be below the stride {stride}")
        channels = {"c_in": c_in, "c_out": c_out}
        self._set_filters(channels, groups, c_out if bias else None, initializer, backend)

    def forward(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        x, weight, bias = checks.operands(name, x, self.weight, self.bias, is_product=True)
        self._check_input(x, weight.shape[0])
        axes = zip(x.shape[2:], self.stride, self._reaches(), self.padding, self.padding_out)
        space = [(n - 1) * step + reach + 1 - sum(ends) + out for n, step, reach, ends, out in axes]
        shape = (x.shape[0], weight.shape[1] * self.groups, *space)
        if min(*space, *x.shape[2:]) < 1:
            raise ValueError(f"{name}: an input of shape {x.shape} is too small: it gives {shape}")
        y = functional.conv_transpose(x, weight, shape, self._geometry())
        return y if bias is None else y + bias.reshape(bias.shape + (1,) * self._rank)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return self._burn_lists(layout, "padding", "padding_out", "channels")


class ConvTranspose1d(_ConvTranspose):
    """The adjoint of `Conv1d`, with a `weight` of [c_in, c_out / groups, k].

    The output length is (length - 1)·stride + dilation·(k - 1) + 1 - 2·padding + padding_out.
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`, with a `weight` of [c_in, c_out / groups, kh, kw].

    Each axis grows as in `ConvTranspose1d`.
    """

    _rank = 2
