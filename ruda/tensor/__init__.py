"""Tensors, the op table, the `Backend` protocol and the random stream."""

from .tensor import Tensor  # isort: skip  (the other modules build on it)
from .functions import concat, maximum, minimum, stack, where
from .linalg import einsum
from .ops import Op
from .protocol import Backend
from .random import Distribution, random_state, seed, set_random_state

__all__ = [
    "Backend",
    "Distribution",
    "Op",
    "Tensor",
    "concat",
    "einsum",
    "maximum",
    "minimum",
    "random_state",
    "seed",
    "set_random_state",
    "stack",
    "where",
]
