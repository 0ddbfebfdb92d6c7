"""Recurrent layers on [batch, seq, d_input].

The fields are Burn's, one pair of transforms for each gate. A call joins them, projects the
inputs of all steps in one product, and then makes one product a step.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from ..module import ForeignLayout, Module
from ..tensor import Backend, Tensor, concat, dtypes, stack, where
from ..tensor.linalg import contract
from . import checks
from .activations import sigmoid
from .initializer import Initializer
from .linear import Linear


class LstmState(NamedTuple):
    """The two parts of an LSTM's state, in PyTorch's order."""

    hidden: Tensor
    cell: Tensor


class _Gate(Module):
    def __init__(self, input_transform: Linear, hidden_transform: Linear) -> None:
        self.input_transform, self.hidden_transform = input_transform, hidden_transform


def _joined(transforms: Sequence[Linear]) -> tuple[Tensor, Tensor | None]:
    weight = concat([layer._matrix() for layer in transforms], 1)
    biases = [layer.bias.value for layer in transforms if layer.bias is not None]
    return weight, concat(biases) if biases else None


class _OneWay(Module):
    _gates: ClassVar[tuple[str, ...]]
    _has_cell: ClassVar[bool] = False

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.d_input = checks.count(type(self).__name__, "d_input", d_input)
        self.d_hidden = checks.count(type(self).__name__, "d_hidden", d_hidden)
        spread = Initializer.uniform(-(d_hidden**-0.5), d_hidden**-0.5)

        def transform(size: int) -> Linear:
            layer = Linear(size, d_hidden, bias, initializer=initializer or spread, backend=backend)
            is_drawn = bias and initializer is None
            return layer.replace(bias=spread.init(d_hidden, backend)) if is_drawn else layer

        for gate in self._gates:
            setattr(self, gate, _Gate(transform(d_input), transform(d_hidden)))

    def forward(
        self, x: Tensor, state: Any = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The outputs [batch, seq, d_hidden] and the last state, of [batch, d_hidden].

        `state` defaults to zeros. Where the bool `mask` of [batch, seq] is False, a step keeps
        the state and gives zeros.
        """
        name = type(self).__name__
        y, last = self._scan(name, x, self._parts(name, x, state), mask, is_reversed=False)
        return y, self._packed(last)

    def _parts(self, name: str, x: Tensor, state: Any, *lead: int) -> list[Tensor]:
        """The checked state as a list."""
        batch = checks.shaped(name, x, "batch", "seq", self.d_input).shape[0]
        shape = (*lead, batch, self.d_hidden)
        if state is None:
            zeros = Tensor.zeros(shape, x.backend, x.dtype)
            return [zeros, zeros] if self._has_cell else [zeros]
        if self._has_cell and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"{name}: the state is (hidden, cell), got {type(state).__name__}")
        parts = state if self._has_cell else [state]
        return [checks.shaped(name, part, *shape, what="a state") for part in parts]

    def _packed(self, parts: Sequence[Tensor]) -> Any:
        return LstmState(*parts) if self._has_cell else parts[0]

    def _scan(
        self, name: str, x: Tensor, state: list[Tensor], mask: Tensor | None, is_reversed: bool
    ) -> tuple[Tensor, list[Tensor]]:
        batch, seq = x.shape[:2]
        if mask is not None:
            checks.shaped(name, mask, batch, seq, what="a mask")
            if mask.dtype != dtypes.BOOL:
                raise TypeError(f"{name}: the mask must be bool, got {mask.dtype}; use mask != 0")
        gates = [getattr(self, gate) for gate in self._gates]
        x, w_input, b_input, weight, bias, *state = checks.operands(
            name,
            x,
            *_joined([gate.input_transform for gate in gates]),
            *_joined([gate.hidden_transform for gate in gates]),
            *state,
        )
        inputs, outputs = contract("bsk,kn->sbn", x, w_input, b_input), {}
        for at in reversed(range(seq)) if is_reversed else range(seq):
            new = self._step(inputs[at], contract("bk,kn->bn", state[0], weight, bias), *state)
            outputs[at] = new[0]
            if mask is not None:
                is_real = mask._narrow(1, at, at + 1)
                outputs[at] = where(is_real, new[0], 0.0)
                new = [where(is_real, after, before) for after, before in zip(new, state)]
            state = new
        if not seq:
            return Tensor.zeros((batch, 0, self.d_hidden), x.backend, x.dtype), state
        return stack([outputs[at] for at in range(seq)], 1), state

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        """The next state, from both transforms of all gates, side by side."""
        raise NotImplementedError


class Rnn(_OneWay):
    """h' = tanh(input_transform(x) + hidden_transform(h))"""

    _gates = ("gate",)

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        return [(from_input + from_hidden).tanh()]


class Lstm(_OneWay):
    """c' = σ(forget)·c + σ(input)·tanh(cell), h' = σ(output)·tanh(c'), with an `LstmState`.

    Each gate is input_transform(x) + hidden_transform(h).
    """

    _gates, _has_cell = ("input_gate", "forget_gate", "output_gate", "cell_gate"), True

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        gates, candidate = (from_input + from_hidden).split([3 * self.d_hidden], 1)
        admit, keep, emit = sigmoid(gates).split(3, 1)
        cell = keep * state[1] + admit * candidate.tanh()
        return [emit * cell.tanh(), cell]


class Gru(_OneWay):
    """h' = (1 - σ(update))·n + σ(update)·h.

    n = tanh(input_transform(x) + σ(reset)·hidden_transform(h)), with those of `new_gate`.
    """

    _gates = ("update_gate", "reset_gate", "new_gate")

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        x_gates, x_new = from_input.split([2 * self.d_hidden], 1)
        h_gates, h_new = from_hidden.split([2 * self.d_hidden], 1)
        update, reset = sigmoid(x_gates + h_gates).split(2, 1)
        new = (x_new + reset * h_new).tanh()
        return [new + update * (state[0] - new)]


class _TwoWay(Module):
    _kind: ClassVar[type[_OneWay]]

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.onward, self.reverse = (
            self._kind(d_input, d_hidden, bias, initializer=initializer, backend=backend)
            for _ in range(2)
        )

    def forward(
        self, x: Tensor, state: Any = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The outputs [batch, seq, 2·d_hidden] and the last state, of [2, batch, d_hidden].

        In both, `onward` comes before `reverse`. Where the bool `mask` of [batch, seq] is False, a
        step keeps the state and gives zeros.
        """
        name = type(self).__name__
        parts = self.onward._parts(name, x, state, 2)
        ahead, last = self.onward._scan(name, x, [p[0] for p in parts], mask, is_reversed=False)
        back, first = self.reverse._scan(name, x, [p[1] for p in parts], mask, is_reversed=True)
        return concat([ahead, back], 2), self.onward._packed(list(map(stack, zip(last, first))))

    def foreign_layout(self, layout: str) -> ForeignLayout:
        return ForeignLayout({"onward": "forward"} if layout == "burn" else {})


class BiRnn(_TwoWay):
    """Two `Rnn` layers: `onward` reads the sequence from its start, and `reverse` from its end."""

    _kind = Rnn


class BiLstm(_TwoWay):
    """Two `Lstm` layers: `onward` reads the sequence from its start, and `reverse` from its end."""

    _kind = Lstm


class BiGru(_TwoWay):
    """Two `Gru` layers: `onward` reads the sequence from its start, and `reverse` from its end."""

    _kind = Gru
