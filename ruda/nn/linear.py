"""`Linear` and `Embedding`: the layers that are one matrix."""

from ..module import ForeignLayout, Module
from ..tensor import Backend, Tensor
from . import checks, functional
from .initializer import Initializer, expect_initializer, weight_and_bias


class Linear(Module):
    """y = x @ weight + bias, from [..., d_input] to [..., d_output].

    `weight` is [d_input, d_output], the transpose of PyTorch's.
    """

    def __init__(
        self,
        d_input: int,
        d_output: int,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        shape = (
            checks.count("Linear", "d_input", d_input),
            checks.count("Linear", "d_output", d_output),
        )
        self.weight, self.bias = weight_and_bias(
            "Linear", shape, d_output if bias else None, shape, initializer, backend
        )

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear("Linear", x, self.weight, self.bias)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return ForeignLayout(transpose=["weight"] if layout == "pytorch" else [])


class Embedding(Module):
    """The rows of a `weight` of [n, d], from integers of any shape to [..., d].

    An index outside [0, n) raises. The weight starts standard normal.
    """

    def __init__(
        self, n: int, d: int, *, initializer: Initializer | None = None, backend: Backend
    ) -> None:
        shape = checks.count("Embedding", "n", n), checks.count("Embedding", "d", d)
        initializer = Initializer.normal() if initializer is None else initializer
        self.weight = expect_initializer("Embedding", initializer).init(shape, backend)

    def forward(self, indices: Tensor) -> Tensor:
        return functional.embedding("Embedding", indices, self.weight.value)
