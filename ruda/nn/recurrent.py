"""Recurrent layers on [batch, seq, d_input].

The fields are Burn's, one pair of transforms for each gate. If they are plain `Linear` layers, a
call joins them, projects the inputs of all steps in one product, and then runs a `scan` with one
product a step. Any other layer in their place is called on each step.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from ..module import ForeignLayout, Module
from ..tensor import Backend, Tensor, concat, stack, where
from ..transforms import scan
from . import checks, functional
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


def _are_plain(layers: Sequence[Any]) -> bool:
    are_linear = all(type(layer) is Linear for layer in layers)
    return are_linear and len({layer.bias is None for layer in layers}) == 1


def _side_by_side(name: str, layers: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    """The function that gives the outputs of all `layers`, joined on the last axis."""
    if not _are_plain(layers):
        return lambda x: concat([layer(x) for layer in layers], -1)
    weight = concat([layer.weight.value for layer in layers], 1)
    bias = None if layers[0].bias is None else concat([layer.bias.value for layer in layers])
    return lambda x: functional.linear(name, x, weight, bias)


def _state_parts(name: str, state: Any, has_cell: bool, *shape: int | str) -> list[Tensor]:
    """The checked state as a list."""
    if has_cell and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"{name}: the state is (hidden, cell), got {type(state).__name__}")
    return [
        checks.shaped(name, x, *shape, what="a state") for x in (state if has_cell else [state])
    ]


def _check_input(name: str, x: Tensor, d_input: int, mask: Tensor | None) -> None:
    checks.shaped(name, x, "batch", "seq", d_input)
    if mask is not None and checks.shaped(name, mask, *x.shape[:2], what="a mask").dtype != bool:
        raise TypeError(f"{name}: the mask must be bool, got {mask.dtype}; use mask != 0")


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

        `state` defaults to zeros. Where the bool `mask` of [batch, seq] is False, a step does
        not read its input, keeps the state and gives zeros.
        """
        name = type(self).__name__
        _check_input(name, x, self.d_input, mask)
        self = functional.with_weights_at_hand(self)  # the ranks' sequences may differ in length
        (batch, seq, _), gates = x.shape, [getattr(self, gate) for gate in self._gates]
        if state is None:
            zeros = Tensor.zeros((batch, self.d_hidden), x.backend, x.dtype)
            parts = [zeros, zeros] if self._has_cell else [zeros]
        else:
            parts = _state_parts(name, state, self._has_cell, batch, self.d_hidden)
        first = gates[0].input_transform
        like = first.weight if type(first) is Linear else self.named_params()[0][1]
        x, _, *parts = checks.operands(name, x, like, *parts)
        if mask is not None:  # a gradient of 0 would not cancel a NaN in the padding
            x = where(mask.expand_dims(2), x, 0.0)
        input_transforms = [gate.input_transform for gate in gates]
        from_input = _side_by_side(name, input_transforms)
        hidden_transforms = [gate.hidden_transform for gate in gates]
        from_hidden = _side_by_side(name, hidden_transforms)
        steps, are_real = x.swapaxes(0, 1), None if mask is None else mask.T.expand_dims(2)

        def step(parts: list[Tensor], inputs: Any) -> tuple[list[Tensor], Tensor]:
            projected, is_real = inputs
            new = self._step(projected, from_hidden(parts[0]), *parts)
            if is_real is None:
                return new, new[0]
            kept = [where(is_real, after, before) for after, before in zip(new, parts)]
            return kept, where(is_real, new[0], 0.0)

        has_plain_step = self._step.__module__ == __name__  # a subclass's may need its Python
        if seq == 0:
            y = Tensor.zeros((batch, 0, self.d_hidden), x.backend, x.dtype)
        elif _are_plain(input_transforms) and _are_plain(hidden_transforms) and has_plain_step:
            weights = [value for x in hidden_transforms for value in (x.weight, x.bias)]
            projected, *rest = checks.operands(name, from_input(steps), *parts, *weights)
            parts, y = scan(step, rest[: len(parts)], (projected, are_real))
            y = y.swapaxes(0, 1)
        else:
            outputs = []
            inputs = from_input(steps) if _are_plain(input_transforms) else map(from_input, steps)
            for at, projected in enumerate(inputs):
                parts, y = step(parts, (projected, None if are_real is None else are_real[at]))
                outputs.append(y)
            y = stack(outputs, 1)
        return y, LstmState(*parts) if self._has_cell else parts[0]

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
        pairs = zip(from_input.split(4, 1), from_hidden.split(4, 1))
        input_gate, forget_gate, output_gate, candidate = (x + h for x, h in pairs)
        cell = sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * candidate.tanh()
        return [sigmoid(output_gate) * cell.tanh(), cell]


class Gru(_OneWay):
    """h' = (1 - σ(update))·n + σ(update)·h.

    n = tanh(input_transform(x) + σ(reset)·hidden_transform(h)), with those of `new_gate`.
    """

    _gates = ("update_gate", "reset_gate", "new_gate")

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        x_update, x_reset, x_new = from_input.split(3, 1)
        h_update, h_reset, h_new = from_hidden.split(3, 1)
        new = (x_new + sigmoid(x_reset + h_reset) * h_new).tanh()
        return [new + sigmoid(x_update + h_update) * (state[0] - new)]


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
        step does not read its input, keeps the state and gives zeros.
        """
        name, has_cell = type(self).__name__, self._kind is Lstm
        states: list[Any] = [None, None]
        d_hidden: int | str = "d_hidden"
        if isinstance(self.onward, _OneWay):  # otherwise a mapper has wrapped it
            d_hidden = self.onward.d_hidden
            _check_input(name, x, self.onward.d_input, mask)
        if state is not None:
            parts = _state_parts(name, state, has_cell, 2, x.shape[0], d_hidden)
            states = [LstmState(*pair) for pair in zip(*parts)] if has_cell else list(parts[0])
        if mask is None:  # a wrapper need not take one
            ahead, last = self.onward(x, states[0])
            back, first = self.reverse(x.flip(1), states[1])
        else:
            ahead, last = self.onward(x, states[0], mask=mask)
            back, first = self.reverse(x.flip(1), states[1], mask=mask.flip(1))
        state = LstmState(*map(stack, zip(last, first))) if has_cell else stack([last, first])
        return concat([ahead, back.flip(1)], 2), state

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
