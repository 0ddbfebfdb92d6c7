"""`Unfold`: the patches of an image."""

from ..tensor import Tensor
from . import functional
from .checks import Sizes
from .windows import Padding, Windowed, window_of


class Unfold(Windowed):
    """The windows of [batch, channels, height, width], as [batch, channels·kh·kw, windows].

    Each column is what `Conv2d` with the same `kernel_size`, `stride`, `padding` and `dilation`
    multiplies by its flattened weight. The windows are in row-major order.
    """

    _rank = 2

    # By name, since PyTorch takes these three in another order here than in its convolutions.
    def __init__(
        self, kernel_size: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
    ) -> None:
        self._set_window(kernel_size, stride, padding, dilation)

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        padded = x.pad(((0, 0), (0, 0), *window_of(self).padding_for(type(self).__name__, x)))
        patches = functional.windows(padded, self.kernel_size, self.stride, self.dilation)
        return patches.transpose(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3)
