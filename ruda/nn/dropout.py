"""`Dropout`."""

from ..module import Module
from ..tensor import Tensor
from . import checks, functional


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.number("Dropout", "p", p, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return functional.dropout(checks.floats("Dropout", x), self.p)
        return checks.tensor("Dropout", x)
