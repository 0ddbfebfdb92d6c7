"""`Dropout`."""

from ..module import Module
from ..tensor import Tensor, dispatch, random
from . import checks


def drop(x: Tensor, p: float) -> Tensor:
    if p == 0:
        return x
    result: Tensor = x.backend.apply(random.DROPOUT, x, *random.key_on(x.backend), p=p)[0]
    return result


class Dropout(Module):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.number("Dropout", "p", p, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return drop(checks.floats("Dropout", x), self.p)
        return dispatch.expect_tensor("Dropout", x)
