"""Convolutions and their transposes over [batch, channels, *space], as functions and as layers."""

import math

from ..module import ForeignLayout, Param
from ..tensor import Backend, Tensor
from ..tensor.shapes import Shape
from . import checks, functional
from .checks import Sizes
from .functional import Geometry
from .initializer import Initializer, weight_and_bias
from .windows import SPACE, Padding, Window, Windowed, checked_window, transposed_padding, window_of


def conv1d(
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`Conv1d` of [batch, c_in, length], with a `weight` of [c_out, c_in / groups, k]."""
    return _conv(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`Conv2d` of [batch, c_in, h, w], with a `weight` of [c_out, c_in / groups, kh, kw]."""
    return _conv(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`Conv3d` of [batch, c_in, d, h, w], with a `weight` of [c_out, c_in / groups, kd, kh, kw]."""
    return _conv(3, x, weight, bias, stride, padding, dilation, groups)


# PyTorch's functions take `groups` before `dilation`, and ruda's layers after it, so these three
# take both by name.


def conv_transpose1d(
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    padding_out: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`ConvTranspose1d` of `x`, with a `weight` of [c_in, c_out / groups, k]."""
    return _conv_transpose(1, x, weight, bias, stride, padding, padding_out, dilation, groups)


def conv_transpose2d(
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    padding_out: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`ConvTranspose2d` of `x`, with a `weight` of [c_in, c_out / groups, kh, kw]."""
    return _conv_transpose(2, x, weight, bias, stride, padding, padding_out, dilation, groups)


def conv_transpose3d(
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    padding_out: Sizes = 0,
    *,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`ConvTranspose3d` of `x`, with a `weight` of [c_in, c_out / groups, kd, kh, kw]."""
    return _conv_transpose(3, x, weight, bias, stride, padding, padding_out, dilation, groups)


def _conv(
    rank: int,
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name = f"conv{rank}d"
    x, filters, shift = checks.operands(name, x, weight, bias, is_product=True)
    groups = _checked_groups(name, rank, filters, groups, "c_out", "c_in")
    if shift is not None:
        checks.shaped(name, shift, len(filters), what="a bias")
    window = checked_window(name, rank, filters.shape[2:], stride, padding, dilation)
    return _correlated(name, x, filters, shift, window, groups)


def _conv_transpose(
    rank: int,
    x: Tensor,
    weight: Param | Tensor,
    bias: Param | Tensor | None,
    stride: Sizes,
    padding: Padding,
    padding_out: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name = f"conv_transpose{rank}d"
    x, filters, shift = checks.operands(name, x, weight, bias, is_product=True)
    groups = _checked_groups(name, rank, filters, groups, "c_in", "c_out")
    if shift is not None:
        checks.shaped(name, shift, filters.shape[1] * groups, what="a bias")
    window = checked_window(name, rank, filters.shape[2:], stride, 0, dilation)
    cuts, extras = transposed_padding(name, window, padding, padding_out)
    geometry = Geometry(window.stride, cuts, window.dilation, groups)
    return _spread(name, x, filters, shift, geometry, extras)


def _checked_groups(
    name: str, rank: int, weight: Tensor, groups: int, first: str, second: str
) -> int:
    """`groups`, if the weight is [first, second / groups, *kernel] for it."""
    axes = first, f"{second} / groups", *SPACE[rank]
    if 0 in checks.shaped(name, weight, *axes, what="a weight").shape:
        raise ValueError(f"{name}: the weight is empty, with shape {weight.shape}")
    checks.divides(name, "groups", checks.count(name, "groups", groups), first, len(weight))
    return int(groups)


def _correlated(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    checks.shaped(name, x, "batch", weight.shape[1] * groups, *SPACE[len(window.size)])
    geometry = Geometry(window.stride, window.padding_for(name, x), window.dilation, groups)
    return functional.conv(x, weight, bias, geometry)


def _spread(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, extras: Shape
) -> Tensor:
    """The transposed convolution, with each axis longer by one of the `extras`."""
    stride, padding, dilation, groups = geometry
    checks.shaped(name, x, "batch", weight.shape[0], *SPACE[len(stride)])
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, extras)
    space = [
        (length - 1) * step + gap * (k - 1) + 1 - sum(ends) + extra
        for length, k, step, ends, gap, extra in axes
    ]
    shape = (x.shape[0], weight.shape[1] * groups, *space)
    if min(*space, *x.shape[2:]) < 1:
        raise ValueError(f"{name}: an input of shape {x.shape} is too small: it gives {shape}")
    y = functional.conv_transpose(x, weight, shape, geometry)
    return y if bias is None else y + bias.reshape(bias.shape + (1,) * len(stride))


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

    def _burn_lists(self, *more: str) -> dict[str, list[None]]:
        """Burn stores a list of nil for each setting that is an array."""
        fields = ("stride", "kernel_size", "dilation", *more) if self._rank > 1 else ()
        return {field: [None] * self._rank for field in fields}


class _Conv(_Filters):
    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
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
        return _correlated(name, x, weight, bias, window_of(self), self.groups)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return ForeignLayout(constants=self._burn_lists() if layout == "burn" else {})


class Conv1d(_Conv):
    """Cross-correlation of [batch, c_in, length] with a `weight` of [c_out, c_in / groups, k].

    y[o, t] = bias[o] + Σ weight[o, c, j] · padded[c, t·stride + j·dilation], over the places j of
    the kernel and the channels c of o's group.

    Args:
        kernel_size: k.
        padding: the number of zeros on each side, a pair (before, after), "valid" for none, "same"
            or "causal". The last two give ⌈length / stride⌉ outputs. "same" centres the windows,
            and "causal" pads only the start, so that y[t] reads nothing after x[t·stride].
        groups: splits the channels of input and output into so many separate convolutions.
        bias: whether there is a `bias` of [c_out].
        initializer: for the weight. By default it is uniform within 1 / √fan_in.
    """

    _rank = 1


class Conv2d(_Conv):
    """Cross-correlation of [batch, c_in, height, width] with [c_out, c_in / groups, kh, kw].

    `kernel_size`, `stride`, `padding` and `dilation` are as in `Conv1d`: one value for both axes,
    or one for each. So a `padding` of (1, 2) is even, and one of ((1, 2), 0) pads only the height.
    """

    _rank = 2


class Conv3d(_Conv):
    """Cross-correlation of [batch, c_in, d, h, w] with [c_out, c_in / groups, kd, kh, kw].

    `kernel_size`, `stride`, `padding` and `dilation` are as in `Conv1d`: one value for all axes, or
    one for each, such as a `padding` of ("causal", "same", "same") for a video.
    """

    _rank = 3


class _ConvTranspose(_Filters):
    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        padding_out: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self._set_window(kernel_size, stride, 0, dilation)
        self.padding: tuple[tuple[int, int], ...]
        self.padding, self.padding_out = transposed_padding(
            type(self).__name__, window_of(self), padding, padding_out
        )
        channels = {"c_in": c_in, "c_out": c_out}
        self._set_filters(channels, groups, c_out if bias else None, initializer, backend)

    def forward(self, x: Tensor) -> Tensor:
        name = type(self).__name__
        x, weight, bias = checks.operands(name, x, self.weight, self.bias, is_product=True)
        geometry = Geometry(self.stride, self.padding, self.dilation, self.groups)
        return _spread(name, x, weight, bias, geometry, self.padding_out)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        lists = self._burn_lists("padding", "padding_out") | {"channels": [None, None]}
        return ForeignLayout(constants=lists if layout == "burn" else {})


class ConvTranspose1d(_ConvTranspose):
    """The adjoint of `Conv1d`, with a `weight` of [c_in, c_out / groups, k].

    The output length is (length - 1)·stride + dilation·(k - 1) + 1 - before - after + padding_out.

    Args:
        padding: what is cut from each end of the output, or a pair (before, after). "same" and
            "causal" give length·stride outputs. "causal" cuts only from the end, so that y[t]
            reads nothing after x[t // stride].
        padding_out: lengthens the output at its end, by less than the stride.

    The other arguments are those of `Conv1d`.
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`, with a `weight` of [c_in, c_out / groups, kh, kw].

    Each axis grows as in `ConvTranspose1d`, whose settings it takes for both axes or for each.
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """The adjoint of `Conv3d`, with a `weight` of [c_in, c_out / groups, kd, kh, kw].

    Each axis grows as in `ConvTranspose1d`, whose settings it takes for all axes or for each.
    """

    _rank = 3
