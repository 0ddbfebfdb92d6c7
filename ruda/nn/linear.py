"""`linear`, and the layers that are one matrix: `Linear` and `Embedding`."""

from ..module import ForeignLayout, Module, Param
from ..module.param import map_lazily
from ..tensor import Backend, Tensor, where
from . import checks, functional
from .initializer import Initializer, expect_initializer, weight_and_bias
from .quantized_weight import QuantizedWeight

SPARSE = checks.Setting("sparse", False)
PADDING_IDX = checks.Setting[int | None]("padding_idx", None)


def linear(x: Tensor, weight: checks.Weight, bias: Param | Tensor | None = None) -> Tensor:
    """x @ weight + bias, from [..., d_input] to [..., d_output], as in `Linear`.

    `weight` is [d_input, d_output], the transpose of PyTorch's, and `bias` is [d_output].
    """
    if isinstance(weight, QuantizedWeight):  # which `operands` would expand
        matrix, (x, shift) = weight, checks.operands("linear", x, bias, is_product=True)
    else:
        x, matrix, shift = checks.operands("linear", x, weight, bias, is_product=True)
        checks.shaped("linear", matrix, "d_input", "d_output", what="a weight")
    if shift is not None:
        checks.shaped("linear", shift, matrix.shape[1], what="a bias")
    return functional.linear("linear", x, matrix, shift)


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

    Args:
        sparse: give a gradient of only the rows that were looked up. An element-wise rule then
            leaves all other rows, and their state, as they are.
        padding_idx: a row that starts at zero and gets no gradient. It may count from the end.
    """

    sparse, padding_idx = SPARSE, PADDING_IDX

    def __init__(
        self,
        n: int,
        d: int,
        *,
        sparse: bool = False,
        padding_idx: int | None = None,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        shape = checks.count("Embedding", "n", n), checks.count("Embedding", "d", d)
        SPARSE.set(self, checks.flag("Embedding", "sparse", sparse))
        row = checks.optional_index("Embedding", "padding_idx", padding_idx, shape[0])
        PADDING_IDX.set(self, row)
        initializer = Initializer.normal() if initializer is None else initializer
        self.weight = expect_initializer("Embedding", initializer).init(shape, backend)
        if row is not None:
            is_padding = Tensor.arange(shape[0], backend)[:, None] == row
            self.weight = map_lazily(self.weight, lambda weight: where(is_padding, 0.0, weight))

    def forward(self, indices: Tensor) -> Tensor:
        return self._looked_up(self.weight, indices, SPARSE.of(self))

    def project(self, x: Tensor) -> Tensor:
        """x @ weight.T, from [..., d] to [..., n]: a head that is tied to the tokens."""
        return functional.linear_transposed("Embedding.project", x, self.weight)

    def _looked_up(self, table: Param | QuantizedWeight, indices: Tensor, sparse: bool) -> Tensor:
        weight = table if isinstance(table, QuantizedWeight) else table.value
        row = PADDING_IDX.of(self)
        if row is not None:  # which `replace` may have set
            row = checks.optional_index("Embedding", "padding_idx", row, weight.shape[0])
        return functional.embedding("Embedding", indices, weight, sparse, row)
