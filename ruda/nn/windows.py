"""`Window`: the geometry that convolutions, pools and `Unfold` share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from ..module import Module
from ..tensor import Tensor
from ..tensor.shapes import Shape
from . import checks
from .checks import Sizes

Ends: TypeAlias = tuple[int, int]  # the padding before and after one axis
Padding: TypeAlias = int | str | Sequence[int | str | Sequence[int]]

SPACE = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class Window(NamedTuple):
    """One entry for each axis of space. A padding stays "same" if it depends on the input."""

    size: Shape
    stride: Shape
    padding: tuple[Ends | Literal["same"], ...]
    dilation: Shape

    def reaches(self) -> list[int]:
        """The distance from a window's first element to its last."""
        return [gap * (size - 1) for gap, size in zip(self.dilation, self.size)]

    def padding_for(self, name: str, x: Tensor, ceil_mode: bool = False) -> tuple[Ends, ...]:
        """The padding of [batch, channels, *space], which must have room for a window.

        With `ceil_mode` it also completes a last window that starts before the input's end.
        """
        padding, has_room = [], True
        axes = zip(x.shape[2:], self.stride, self.padding, self.reaches())
        for length, step, ends, reach in axes:
            before, after = _halves(reach - (length - 1) % step) if ends == "same" else ends
            if ceil_mode:
                last_start = -(-(before + length + after - reach - 1) // step) * step
                if 0 <= last_start < before + length:
                    after = last_start + reach + 1 - before - length
            padding.append((before, after))
            has_room = has_room and length > 0 and before + length + after > reach
        if not has_room:
            padded = tuple(length + sum(ends) for length, ends in zip(x.shape[2:], padding))
            raise ValueError(
                f"{name}: an input of shape {x.shape}, padded to {padded}, is too "
                f"small for a kernel of shape {self.size} with dilation {self.dilation}"
            )
        return tuple(padding)


def checked_window(
    name: str, rank: int, size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes
) -> Window:
    """The window that a user's settings describe."""
    size = checks.per_axis(name, "kernel_size", size, rank)
    stride = checks.per_axis(name, "stride", stride, rank)
    dilation = checks.per_axis(name, "dilation", dilation, rank)
    sides: list[Ends | Literal["same"]] = []
    for ends, k, step, gap in zip(_checked_padding(name, padding, rank), size, stride, dilation):
        if not isinstance(ends, str):
            sides.append(ends)
        elif ends == "causal":
            sides.append((gap * (k - 1), 0))
        else:
            sides.append(_halves(gap * (k - 1)) if step == 1 else "same")
    return Window(size, stride, tuple(sides), dilation)


def transposed_padding(
    name: str, window: Window, padding: Padding, padding_out: Sizes
) -> tuple[tuple[Ends, ...], Shape]:
    """What a transposed convolution cuts from the ends of each axis, and what it adds to the last.

    "same" and "causal" make an axis `stride` times as long. "causal" cuts only from the end, so
    that no output depends on a later input.
    """
    rank = len(window.size)
    extras = list(checks.per_axis(name, "padding_out", padding_out, rank, least=0))
    if any(extra >= step for extra, step in zip(extras, window.stride)):
        stride = window.stride if len(set(window.stride)) > 1 else window.stride[0]
        raise ValueError(f"{name}: padding_out {padding_out} must be below the stride {stride}")
    cuts = []
    axes = zip(_checked_padding(name, padding, rank), window.stride, window.reaches())
    for axis, (ends, step, reach) in enumerate(axes):
        if not isinstance(ends, str):
            cuts.append(ends)
            continue
        if extras[axis]:
            raise ValueError(f'{name}: padding "{ends}" fixes the size, so padding_out must be 0')
        overlap = reach + 1 - step
        cuts.append((0, max(overlap, 0)) if ends == "causal" else _halves(overlap))
        extras[axis] = max(-overlap, 0)
    return tuple(cuts), tuple(extras)


def _halves(total: int) -> Ends:
    """Of an odd total, the end gets more."""
    return (total // 2, total - total // 2) if total > 0 else (0, 0)


def _checked_padding(name: str, padding: Padding, rank: int) -> list[Ends | str]:
    """For each axis a pair, "same" or "causal"."""
    entries: Sequence[Any] = padding if isinstance(padding, tuple | list) else (padding,) * rank
    if rank == 1 and len(entries) == 2:  # the only axis needs no list around its pair
        entries = [entries]
    if len(entries) != rank:
        raise ValueError(
            f"{name}: padding must be one integer or word, or have an integer, a word or a pair "
            f"(before, after) for each of {rank} axes, got {padding}"
        )
    checked: list[Ends | str] = []
    for entry in entries:
        if isinstance(entry, str):
            word = checks.choice(name, "padding", entry, "same", "valid", "causal")
            checked.append((0, 0) if word == "valid" else word)
        else:
            before, after = checks.per_axis(name, "padding", entry, 2, least=0)
            checked.append((before, after))
    return checked


class Windowed(Module):
    """A layer that slides a window over the last `_rank` axes of [batch, channels, *space]."""

    _rank: ClassVar[int]

    def _set_window(self, size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> None:
        window = checked_window(type(self).__name__, self._rank, size, stride, padding, dilation)
        self.kernel_size, self.stride = window.size, window.stride
        self.dilation, self.padding = window.dilation, window.padding

    def _check_input(self, x: Tensor) -> None:
        checks.shaped(type(self).__name__, x, "batch", "channels", *SPACE[self._rank])


def window_of(layer: Windowed) -> Window:
    return Window(layer.kernel_size, layer.stride, layer.padding, layer.dilation)
