"""The layers that add noise in training."""

from ..module import Module
from ..tensor import Distribution, Tensor, where
from . import checks, functional


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.number("Dropout", "p", p, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return functional.dropout(checks.floats("Dropout", x), self.p)
        return checks.tensor("Dropout", x)


class ChannelDropout(Module):
    """`Dropout` of whole channels of [batch, channels, *space], for any number of axes of space.

    In training, each channel of each sample is zeroed with probability `p`, and the others are
    scaled by 1 / (1 - p).
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.number("ChannelDropout", "p", p, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        if checks.tensor("ChannelDropout", x).ndim < 3:
            raise checks.shape_error("ChannelDropout", x, "batch", "channels", "length", ...)
        if not self.training or self.p == 0:
            return x
        x, shape = checks.floats("ChannelDropout", x), x.shape[:2] + (1,) * (x.ndim - 2)
        is_dropped = Tensor.random(shape, Distribution.bernoulli(self.p), x.backend, "bool")
        return where(is_dropped, 0.0, x * (1 / (1 - self.p) if self.p < 1 else 0.0))


class GaussianNoise(Module):
    """In training, adds normal noise with the standard deviation `std` to each element."""

    def __init__(self, std: float) -> None:
        self.std = checks.number("GaussianNoise", "std", std)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.std == 0:
            return checks.tensor("GaussianNoise", x)
        x = checks.floats("GaussianNoise", x)
        return x + Tensor.random(x.shape, Distribution.normal(0, self.std), x.backend, x.dtype)
