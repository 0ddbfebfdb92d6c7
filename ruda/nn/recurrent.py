"""Recurrent layers on [batch, seq, d_input].

The fields are Burn's, one pair of transforms for each gate. If they are plain `Linear` layers, a
call joins them, projects the inputs of all steps in one product, and then runs a `scan` with one
product a step. Any other layer in their place is called on each step, and so is an activation that
is not ruda's own, since a `scan` would run its Python only once.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from ..module import ForeignLayout, Module
from ..record.burn.activations import WITH_PARAMS, is_own, origin, variant_of
from ..tensor import Backend, Tensor, concat, stack, where
from ..transforms import scan
from . import checks, functional
from .activations import sigmoid, tanh
from .feed_forward import Activation
from .initializer import Initializer
from .linear import Linear

REVERSE = checks.Setting("reverse", False)
GATE_ACTIVATION = checks.Setting[Activation]("gate_activation", sigmoid)
CELL_ACTIVATION = checks.Setting[Activation]("cell_activation", tanh)
HIDDEN_ACTIVATION = checks.Setting[Activation]("hidden_activation", tanh)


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
    _activation_settings: ClassVar[tuple[checks.Setting[Activation], ...]]
    _has_cell: ClassVar[bool] = False

    reverse, hidden_activation = REVERSE, HIDDEN_ACTIVATION

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool,
        reverse: bool,
        initializer: Initializer | None,
        backend: Backend,
    ) -> None:
        REVERSE.set(self, checks.flag(type(self).__name__, "reverse", reverse))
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
        not read its input, keeps the state and gives zeros. Under `reverse` the outputs still line
        up with the inputs, and the last state is the one after the first element.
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

        if seq == 0:
            y = Tensor.zeros((batch, 0, self.d_hidden), x.backend, x.dtype)
        elif (
            _are_plain(input_transforms) and _are_plain(hidden_transforms) and self._is_traceable()
        ):
            weights = [value for x in hidden_transforms for value in (x.weight, x.bias)]
            projected, *rest = checks.operands(name, from_input(steps), *parts, *weights)
            parts, y = scan(step, rest[: len(parts)], (projected, are_real), REVERSE.of(self))
            y = y.swapaxes(0, 1)
        else:
            outputs, order = [], -1 if REVERSE.of(self) else 1
            ahead = from_input(steps) if _are_plain(input_transforms) else None
            for at in range(seq)[::order]:
                projected = from_input(steps[at]) if ahead is None else ahead[at]
                parts, y = step(parts, (projected, None if are_real is None else are_real[at]))
                outputs.append(y)
            y = stack(outputs[::order], 1)
        return y, LstmState(*parts) if self._has_cell else parts[0]

    def foreign_layout(self, layout: str) -> ForeignLayout:
        """Burn stores each activation as an enum, and refuses a file without one."""
        rename: dict[str, str] = {}
        constants: dict[str, str | None] = {}
        for setting in self._activation_settings if layout == "burn" else ():
            name, activation = setting.name, setting.of(self)
            if getattr(self, name) is not activation:  # a subclass uses the name for its own ends
                continue
            variant = variant_of(activation)
            if variant is None:  # a constant that `BurnRecorder` refuses to write
                constants[name] = f"the activation {origin(activation)[1]}"
            elif variant in WITH_PARAMS:
                rename[setting.field(self)] = f"{name}.{variant}"
            else:
                constants[f"{name}.{variant}"] = None
        return ForeignLayout(rename, constants=constants)

    def _is_traceable(self) -> bool:
        """Whether `_step` is all ruda's code. A user's may need its Python on each step."""
        activations = [setting.of(self) for setting in self._activation_settings]
        return self._step.__module__ == __name__ and all(map(is_own, activations))

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        """The next state, from both transforms of all gates, side by side."""
        raise NotImplementedError


class Rnn(_OneWay):
    """h' = hidden_activation(input_transform(x) + hidden_transform(h)), on [batch, seq, d_input].

    Args:
        d_hidden: the size of h.
        bias: whether the transforms have one.
        hidden_activation: a function or a layer, such as `nn.relu`.
        reverse: read the sequence from its end.
        initializer: for the weights. By default they are uniform within 1 / √d_hidden.
    """

    _gates = ("gate",)
    _activation_settings = (HIDDEN_ACTIVATION,)

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        hidden_activation: Activation = tanh,
        reverse: bool = False,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        super().__init__(d_input, d_hidden, bias, reverse, initializer, backend)
        name = type(self).__name__
        HIDDEN_ACTIVATION.set(self, checks.activation(name, "hidden_activation", hidden_activation))

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        return [HIDDEN_ACTIVATION.of(self)(from_input + from_hidden)]


class Lstm(_OneWay):
    """c' = σ(forget)·c + σ(input)·g(cell), h' = σ(output)·f(c'), with an `LstmState`.

    Each gate is input_transform(x) + hidden_transform(h). σ is `gate_activation`, g is
    `cell_activation` and f is `hidden_activation`. The other arguments are those of `Rnn`.
    """

    _gates, _has_cell = ("input_gate", "forget_gate", "output_gate", "cell_gate"), True
    _activation_settings = GATE_ACTIVATION, CELL_ACTIVATION, HIDDEN_ACTIVATION
    gate_activation, cell_activation = GATE_ACTIVATION, CELL_ACTIVATION

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        gate_activation: Activation = sigmoid,
        cell_activation: Activation = tanh,
        hidden_activation: Activation = tanh,
        reverse: bool = False,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        super().__init__(d_input, d_hidden, bias, reverse, initializer, backend)
        name = type(self).__name__
        GATE_ACTIVATION.set(self, checks.activation(name, "gate_activation", gate_activation))
        CELL_ACTIVATION.set(self, checks.activation(name, "cell_activation", cell_activation))
        HIDDEN_ACTIVATION.set(self, checks.activation(name, "hidden_activation", hidden_activation))

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        pairs = zip(from_input.split(4, 1), from_hidden.split(4, 1))
        input_gate, forget_gate, output_gate, candidate = (x + h for x, h in pairs)
        gate = GATE_ACTIVATION.of(self)
        cell = gate(forget_gate) * state[1] + gate(input_gate) * CELL_ACTIVATION.of(self)(candidate)
        return [gate(output_gate) * HIDDEN_ACTIVATION.of(self)(cell), cell]


class Gru(_OneWay):
    """h' = (1 - σ(update))·n + σ(update)·h.

    n = f(input_transform(x) + σ(reset)·hidden_transform(h)), with those of `new_gate`. σ is
    `gate_activation` and f is `hidden_activation`. The other arguments are those of `Rnn`.
    """

    _gates = ("update_gate", "reset_gate", "new_gate")
    _activation_settings = GATE_ACTIVATION, HIDDEN_ACTIVATION
    gate_activation = GATE_ACTIVATION

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        gate_activation: Activation = sigmoid,
        hidden_activation: Activation = tanh,
        reverse: bool = False,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        super().__init__(d_input, d_hidden, bias, reverse, initializer, backend)
        name = type(self).__name__
        GATE_ACTIVATION.set(self, checks.activation(name, "gate_activation", gate_activation))
        HIDDEN_ACTIVATION.set(self, checks.activation(name, "hidden_activation", hidden_activation))

    def _step(self, from_input: Tensor, from_hidden: Tensor, *state: Tensor) -> list[Tensor]:
        x_update, x_reset, x_new = from_input.split(3, 1)
        h_update, h_reset, h_new = from_hidden.split(3, 1)
        new = HIDDEN_ACTIVATION.of(self)(
            x_new + GATE_ACTIVATION.of(self)(x_reset + h_reset) * h_new
        )
        return [new + GATE_ACTIVATION.of(self)(x_update + h_update) * (state[0] - new)]


class _TwoWay(Module):
    _has_cell: ClassVar[bool] = False
    onward: Module
    reverse: Module  # it runs forward too, on the flipped sequence

    def forward(
        self, x: Tensor, state: Any = None, *, mask: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The outputs [batch, seq, 2·d_hidden] and the last state, of [2, batch, d_hidden].

        In both, `onward` comes before `reverse`. Where the bool `mask` of [batch, seq] is False, a
        step does not read its input, keeps the state and gives zeros.
        """
        name, has_cell = type(self).__name__, self._has_cell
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
    """Two `Rnn` layers: `onward` reads the sequence from its start, and `reverse` from its end.

    Both get the arguments of this layer.
    """

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        hidden_activation: Activation = tanh,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.onward, self.reverse = (
            Rnn(
                d_input,
                d_hidden,
                bias,
                hidden_activation=hidden_activation,
                initializer=initializer,
                backend=backend,
            )
            for _ in range(2)
        )


class BiLstm(_TwoWay):
    """Two `Lstm` layers: `onward` reads the sequence from its start, and `reverse` from its end.

    Both get the arguments of this layer.
    """

    _has_cell = True

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        gate_activation: Activation = sigmoid,
        cell_activation: Activation = tanh,
        hidden_activation: Activation = tanh,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.onward, self.reverse = (
            Lstm(
                d_input,
                d_hidden,
                bias,
                gate_activation=gate_activation,
                cell_activation=cell_activation,
                hidden_activation=hidden_activation,
                initializer=initializer,
                backend=backend,
            )
            for _ in range(2)
        )


class BiGru(_TwoWay):
    """Two `Gru` layers: `onward` reads the sequence from its start, and `reverse` from its end.

    Both get the arguments of this layer.
    """

    def __init__(
        self,
        d_input: int,
        d_hidden: int,
        bias: bool = True,
        *,
        gate_activation: Activation = sigmoid,
        hidden_activation: Activation = tanh,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.onward, self.reverse = (
            Gru(
                d_input,
                d_hidden,
                bias,
                gate_activation=gate_activation,
                hidden_activation=hidden_activation,
                initializer=initializer,
                backend=backend,
            )
            for _ in range(2)
        )
