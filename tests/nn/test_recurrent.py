import functools
import pickle

import numpy as np
import pytest

import ruda
from ruda import Module, Tensor, nn
from ruda.module import ModuleMapper
from tests.nn.helpers import check_layer, flat, scrambled
from tests.oracles import assert_close, check_derivatives, normal
from tests.recording import optional

torch = optional("torch")
GATES = {
    "Rnn": ["gate"],
    "Lstm": ["input_gate", "forget_gate", "cell_gate", "output_gate"],
    "Gru": ["reset_gate", "update_gate", "new_gate"],
}


def check_recurrent(backend, kind, is_two_way, x, size, bias, has_state, lengths=None, relu=False):
    ways = {"onward.": "", "reverse.": "_reverse"} if is_two_way else {"": ""}
    lead, (batch, seq, d_input) = (2,) * is_two_way, x.shape
    count = (1 + (kind == "Lstm")) * has_state
    parts = [normal(*lead, batch, size, seed=at) for at in range(count)]

    def pack(arrays):
        return {
            f"{field}_{side[0]}h_l0{suffix}": np.concatenate(
                [arrays[f"{way}{gate}.{side}_transform.{field}"] for gate in GATES[kind]]
            )
            for way, suffix in ways.items()
            for side in ("input", "hidden")
            for field in ("weight", "bias")[: 1 + bias]
        }

    def state_of(parts):
        return None if not parts else tuple(parts) if kind == "Lstm" else parts[0]

    def ours(layer, x, *parts):
        mask = lengths and Tensor(np.arange(seq) < np.array(lengths)[:, None], backend)
        return layer(x, state_of(parts), mask=mask)

    def theirs(peer, x, *parts):
        tools = torch.nn.utils.rnn
        x = tools.pack_padded_sequence(x, lengths, True, False) if lengths else x
        y, last = peer(x, state_of([part.reshape(-1, batch, size) for part in parts]))
        y = tools.pad_packed_sequence(y, True, total_length=seq)[0] if lengths else y
        return y, *(part.squeeze(0) for part in (last if kind == "Lstm" else [last]))

    own, options = ({"hidden_activation": nn.relu}, {"nonlinearity": "relu"}) if relu else ({}, {})
    layer = getattr(nn, "Bi" * is_two_way + kind)(d_input, size, bias, **own, backend=backend)
    options |= {"bias": bias, "batch_first": True, "bidirectional": is_two_way}

    def peer():
        return getattr(torch.nn, kind.upper())(d_input, size, **options)

    hooks = {"ours": ours, "theirs": theirs, "pack": pack, "scale": size**-0.5}
    check_layer(torch, backend, layer, peer, x, *parts, **hooks)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("is_two_way", [False, True])
def test_recurrent(backend, draw, kind, is_two_way):
    batch, seq, d_input, size = draw.integers(1, 4, 4)
    lengths, x = draw.pick(None, draw.integers(1, seq, batch)), normal(batch, seq, d_input)
    check_recurrent(backend, kind, is_two_way, x, size, draw.flag(), draw.flag(), lengths)


def test_lstm_in_fused_kernels(backend):
    check_recurrent(backend, "Lstm", False, normal(16, 3, 32), 32, True, True)


def test_an_empty_sequence_keeps_the_state(backend):
    state = Tensor(normal(2, 3), backend)
    y, last = nn.Gru(4, 3, backend=backend)(Tensor.zeros((2, 0, 4), backend), state)
    assert y.shape == (2, 0, 3) and (last == state).all()


class Doubled(nn.Linear):
    def __init__(self, layer):
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x):
        return super().forward(x) * 2


class Twice(Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        assert x.ndim == 2
        return self.layer(x) * 2


@pytest.mark.parametrize("kind", ["Rnn", "Lstm", "Gru", "BiLstm", "BiGru"])
@pytest.mark.parametrize("swap", [Doubled, Twice])
@pytest.mark.parametrize("which", ["input_transform", "hidden_transform", "transform"])
def test_a_gates_layer_that_a_mapper_swapped_is_called(backend, kind, swap, which):
    def mapped(change):
        class Swap(ModuleMapper):
            def map_module(self, path, module):
                return change(module) if path.endswith(which) else module

        return layer.map(Swap())

    def doubled_weights(x):
        return x.replace(weight=x.weight.map(lambda w: w * 2), bias=x.bias.map(lambda b: b * 2))

    layer, x = getattr(nn, kind)(3, 2, backend=backend), Tensor(normal(2, 4, 3), backend)
    mask = Tensor([[True] * 4, [True, True, False, False]], backend)
    got, wanted = (mapped(change)(x, mask=mask)[0] for change in (swap, doubled_weights))
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert not np.allclose(got, layer(x, mask=mask)[0], atol=1e-2)


def test_a_subclass_runs_its_own_step_for_each_element(backend):
    states = []

    class Recording(nn.Gru):
        def _step(self, *inputs):
            states.append(super()._step(*inputs))
            return states[-1]

    y, _ = Recording(2, 3, backend=backend)(Tensor.ones((1, 4, 2), backend))
    assert [hidden.tolist()[0] for (hidden,) in states] == y.tolist()[0]


@pytest.mark.parametrize("is_two_way", [False, True])
def test_an_rnn_with_relu(backend, is_two_way):
    check_recurrent(backend, "Rnn", is_two_way, normal(2, 3, 2), 3, True, True, (3, 2), relu=True)


ACTIVATIONS = {
    "Rnn": {"hidden_activation": functools.partial(nn.leaky_relu, negative_slope=0.3)},
    "Lstm": {
        "gate_activation": nn.tanh,
        "cell_activation": Tensor.sin,
        "hidden_activation": nn.Gelu(),
    },
    "Gru": {"gate_activation": Tensor.cos, "hidden_activation": nn.elu},
}


class Users(Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def by_formula(kind, layer, x, mask, order):
    """The outputs and the last state of one direction, a gate and a step at a time."""
    g, c, f = (ACTIVATIONS[kind].get(f"{x}_activation") for x in ("gate", "cell", "hidden"))
    h = cell = Tensor.zeros((len(x), layer.d_hidden), x.backend)
    outputs = {}
    for at in range(x.shape[1])[::order]:
        gates, is_real = [getattr(layer, name) for name in GATES[kind]], mask[:, at, None]
        pairs = [(gate.input_transform(x[:, at]), gate.hidden_transform(h)) for gate in gates]
        sums = [a + b for a, b in pairs]
        if kind == "Lstm":
            cell = ruda.where(is_real, g(sums[1]) * cell + g(sums[0]) * c(sums[2]), cell)
            new = g(sums[3]) * f(cell)
        elif kind == "Gru":
            new = (1 - g(sums[1])) * f(pairs[2][0] + g(sums[0]) * pairs[2][1]) + g(sums[1]) * h
        else:
            new = f(sums[0])
        h, outputs[at] = ruda.where(is_real, new, h), ruda.where(is_real, new, 0.0)
    return ruda.stack([outputs[at] for at in sorted(outputs)], 1), h


def assert_same_with_gradients(layer, x, actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    grads, wanted = (sum(y.sin().sum() for y in side).backward() for side in (actual, expected))
    for leaf in [x, *(param.value for _, param in layer.named_params())]:
        assert_close(leaf.grad(grads), leaf.grad(wanted))


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("way", ["onward", "reverse", "both"])
@pytest.mark.parametrize("is_own", [True, False], ids=["scan", "loop"])
def test_activations_and_reversal(backend, kind, way, is_own):
    options = {key: f if is_own else Users(f) for key, f in ACTIVATIONS[kind].items()}
    x = Tensor(normal(2, 3, 2), backend).require_grad()
    mask = Tensor([[True, False, True], [True, True, False]], backend)
    if way == "both":
        layer = scrambled(getattr(nn, f"Bi{kind}")(2, 1, **options, backend=backend))
        ahead, last = by_formula(kind, layer.onward, x, mask, 1)
        back, first = by_formula(kind, layer.reverse, x, mask, -1)
        expected = ruda.concat([ahead, back], 2), ruda.stack([last, first])
    else:
        reverse = way == "reverse"
        layer = scrambled(getattr(nn, kind)(2, 2, **options, reverse=reverse, backend=backend))
        expected = by_formula(kind, layer, x, mask, -1 if reverse else 1)
    assert_same_with_gradients(layer, x, flat(layer(x, mask=mask))[:2], expected)


def test_only_a_users_activation_is_called_on_each_step(backend, monkeypatch):
    seen, scans, scan = [], [], nn.recurrent.scan
    monkeypatch.setattr(nn.recurrent, "scan", lambda *args: scans.append(1) or scan(*args))
    x = Tensor(normal(1, 4, 1), backend)
    y, _ = nn.Rnn(1, 1, hidden_activation=lambda h: seen.append(h.item()) or h, backend=backend)(x)
    assert seen == y.flatten().tolist() and not scans
    for kind, options in ACTIVATIONS.items():
        getattr(nn, kind)(1, 1, **options, backend=backend)(x)
    assert len(scans) == 3


def test_an_activation_with_a_parameter_is_trained_and_saved(backend):
    def build():
        return nn.Rnn(2, 2, hidden_activation=nn.PRelu(backend=backend), backend=backend)

    layer, x = scrambled(build()), Tensor(normal(2, 3, 2), backend).require_grad()
    h = Tensor.zeros((2, 2), backend)
    for step in x.swapaxes(0, 1):
        h = layer.hidden_activation(
            layer.gate.input_transform(step) + layer.gate.hidden_transform(h)
        )
    assert_same_with_gradients(layer, x, [layer(x)[1]], [h])
    assert_close(build().load_record(layer.into_record())(x)[1], h)


def test_a_reversed_layer_pickled_compiled_and_to_second_order(backend64):
    layer = nn.Lstm(2, 1, cell_activation=nn.silu, reverse=True, backend=backend64).valid()
    x = Tensor(normal(1, 3, 2), backend64.inner)
    compiled = ruda.compile(lambda layer, x: layer(x)[0])
    assert_close(compiled(pickle.loads(pickle.dumps(layer)), x), layer(x)[0])
    check_derivatives(backend64.inner, lambda x: layer(x)[0], x.numpy())


def test_a_subclass_keeps_fields_named_like_later_settings(backend):
    class Own(nn.Gru):
        def __init__(self):
            self.reverse, self.hidden_activation = True, nn.relu
            super().__init__(1, 2, backend=backend)

    own, x = Own(), Tensor(normal(1, 3, 1), backend)
    plain = nn.Gru(1, 2, backend=backend).load_record(own.into_record())
    assert (own.reverse, plain.reverse) == (True, False) and plain.hidden_activation is nn.tanh
    assert_close(own(x)[0], plain(x)[0])
