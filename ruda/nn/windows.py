"""`Windowed`: the geometry that convolutions and pools share."""

from typing import ClassVar

from ..module import Module
from ..tensor import Tensor, shapes
from . import checks
from .checks import Sizes

SPACE = {1: ("length",), 2: ("height", "width")}


class Windowed(Module):
    """A layer that slides a window over the last `_rank` axes of [batch, channels, *space]."""

    _rank: ClassVar[int]

    def _set_window(
        self, kernel_size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes
    ) -> None:
        name, rank = type(self).__name__, self._rank
        self.kernel_size = checks.per_axis(name, "kernel_size", kernel_size, rank)
        self.stride = checks.per_axis(name, "stride", stride, rank)
        self.dilation = checks.per_axis(name, "dilation", dilation, rank)
        if not isinstance(padding, str):
            sides = checks.per_axis(name, "padding", padding, rank, least=0)
            self.padding = tuple((side, side) for side in sides)
        elif checks.choice(name, "padding", padding, "same", "valid") == "valid":
            self.padding = ((0, 0),) * rank
        elif set(self.stride) != {1}:
            raise ValueError(f'{name}: padding "same" needs stride 1, got {self.stride}')
        else:
            self.padding = tuple((reach // 2, reach - reach // 2) for reach in self._reaches())

    def _reaches(self) -> list[int]:
        """The distance from a window's first element to its last."""
        return [gap * (size - 1) for gap, size in zip(self.dilation, self.kernel_size)]

    def _check_input(self, x: Tensor, channels: int | str) -> None:
        checks.shaped(type(self).__name__, x, "batch", channels, *SPACE[self._rank])

    def _check_room(self, x: Tensor) -> None:
        padded = tuple([size + sum(ends) for size, ends in zip(x.shape[2:], self.padding)])
        positions = shapes.windowed(padded, self.kernel_size, self.stride, self.dilation)
        if min(positions + x.shape[2:]) < 1:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {x.shape}, padded to {padded}, is too "
                f"small for a kernel of shape {self.kernel_size} with dilation {self.dilation}"
            )
