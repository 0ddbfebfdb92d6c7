"""`Linear` and `Embedding`: the layers that are one matrix."""

from ..module import ForeignLayout, Module
from ..tensor import Backend, Tensor, dispatch, indexing, linalg, ops
from . import checks
from .initializer import Initializer, expect_initializer, weight_and_bias


def project(name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight + bias over the last axis, for operands of one dtype."""
    if x.shape[-1:] != weight.shape[:1]:
        error = checks.misfit(name, x, ..., weight.shape[0])
        raise ValueError(f"{error}; the weight has shape {weight.shape}")
    batch = linalg.leading(len(x.shape) - 1)
    return linalg.contract(f"{batch}k,kn->{batch}n", x, weight, bias)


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
        return project("Linear", *checks.operands("Linear", x, self.weight, self.bias))

    def _matrix(self) -> Tensor:
        """The weight in effect, for layers that join several into one product."""
        return self.weight.value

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
        weight, indices = self.weight.value, dispatch.expect_tensor("Embedding", indices)
        indices = indexing.as_indices("Embedding", indices, weight)
        rows = indexing.checked("Embedding", indices, weight.shape[0], wrap=False)
        backend, inputs = dispatch.unify("Embedding", (weight, rows))
        result: Tensor = backend.apply(ops.TAKE, *inputs)
        return result
