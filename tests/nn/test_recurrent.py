import numpy as np
import pytest

from ruda import Module, Tensor, nn
from ruda.module import ModuleMapper
from tests.nn.helpers import check_layer
from tests.oracles import normal
from tests.recording import optional

torch = optional("torch")
GATES = {
    "Rnn": ["gate"],
    "Lstm": ["input_gate", "forget_gate", "cell_gate", "output_gate"],
    "Gru": ["reset_gate", "update_gate", "new_gate"],
}


def check_recurrent(backend, kind, is_two_way, x, size, bias, has_state, lengths=None):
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

    layer = getattr(nn, "Bi" * is_two_way + kind)(d_input, size, bias, backend=backend)
    options = {"bias": bias, "batch_first": True, "bidirectional": is_two_way}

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
