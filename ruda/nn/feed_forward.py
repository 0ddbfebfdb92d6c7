"""The feed-forward blocks of transformers."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from ..module import Module
from ..tensor import Backend, Tensor
from . import checks
from .activations import gelu, silu
from .dropout import Dropout
from .initializer import Initializer
from .linear import Linear

Activation: TypeAlias = Callable[[Tensor], Tensor]


class PositionWiseFeedForward(Module):
    """linear_outer(dropout(activation(linear_inner(x)))), on [..., d_model] through d_ff."""

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        dropout: float = 0.0,
        *,
        activation: Activation = gelu,
        bias: bool = True,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        name = "PositionWiseFeedForward"
        self.d_model = checks.count(name, "d_model", d_model)
        d_ff = checks.count(name, "d_ff", d_ff)
        if not callable(activation):
            raise TypeError(f"{name}: activation must be, say, nn.relu, got {activation!r}")
        self.dropout, self.activation = Dropout(dropout), activation
        linear = functools.partial(Linear, bias=bias, initializer=initializer, backend=backend)
        self.linear_inner, self.linear_outer = linear(d_model, d_ff), linear(d_ff, d_model)

    def forward(self, x: Tensor) -> Tensor:
        checks.last_axis("PositionWiseFeedForward", x, self.d_model)
        y: Tensor = self.linear_outer(self.dropout(self.activation(self.linear_inner(x))))
        return y


class GatedFeedForward(Module):
    """linear_outer(dropout(activation(linear_gate(x)) · linear_inner(x))), on [..., d_model]
    through d_ff (Shazeer, 2020). With `silu` it is Llama's block, and with `gelu` Gemma's.
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        dropout: float = 0.0,
        *,
        activation: Activation = silu,
        bias: bool = False,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        name = "GatedFeedForward"
        self.d_model = checks.count(name, "d_model", d_model)
        d_ff = checks.count(name, "d_ff", d_ff)
        self.activation = checks.activation(name, "activation", activation)
        self.dropout = Dropout(dropout)
        linear = functools.partial(Linear, bias=bias, initializer=initializer, backend=backend)
        self.linear_gate, self.linear_inner = linear(d_model, d_ff), linear(d_model, d_ff)
        self.linear_outer = linear(d_ff, d_model)

    def forward(self, x: Tensor) -> Tensor:
        checks.last_axis("GatedFeedForward", x, self.d_model)
        gated = self.activation(self.linear_gate(x)) * self.linear_inner(x)
        y: Tensor = self.linear_outer(self.dropout(gated))
        return y


class SwiGlu(Module):
    """silu(linear_inner(x)) · linear_outer(x), from [..., d_input] to [..., d_output]."""

    def __init__(
        self,
        d_input: int,
        d_output: int,
        bias: bool = False,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.d_input = checks.count("SwiGlu", "d_input", d_input)
        d_output = checks.count("SwiGlu", "d_output", d_output)
        linear = functools.partial(Linear, d_input, d_output, bias, initializer=initializer)
        self.linear_inner, self.linear_outer = linear(backend=backend), linear(backend=backend)

    def forward(self, x: Tensor) -> Tensor:
        checks.last_axis("SwiGlu", x, self.d_input)
        y: Tensor = silu(self.linear_inner(x)) * self.linear_outer(x)
        return y
