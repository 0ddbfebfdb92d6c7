"""Terms that many rules share."""

from ...tensor import Tensor


def average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    return old * decay + new * (1 - decay)


def with_l2(grad: Tensor, param: Tensor, weight_decay: float) -> Tensor:
    return grad + param * weight_decay if weight_decay else grad
