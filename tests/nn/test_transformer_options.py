"""What current transformers need: their layers, padding, positions, and changes to a cache."""

import numpy as np
import pytest

import ruda
from ruda import Tensor, nn
from tests.nn.helpers import scrambled
from tests.oracles import assert_close, normal, recorded
from tests.recording import optional

transformers = optional("transformers")
CURRENT = {"n_kv_heads": 1, "d_head": 6, "bias": False, "norm": "rms", "gated": True}
CONTEXT = {"original_max_position_embeddings": 64}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **CONTEXT,
    },
    {"rope_type": "yarn", "factor": 4.0, **CONTEXT},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "truncate": False,
        "beta_fast": 4.0,
        "attention_factor": 1.5,
        **CONTEXT,
    },
]
THEIR_NAMES = {
    "mha.query.weight": "self_attn.q_proj",
    "mha.key.weight": "self_attn.k_proj",
    "mha.value.weight": "self_attn.v_proj",
    "mha.output.weight": "self_attn.o_proj",
    "pwff.linear_gate.weight": "mlp.gate_proj",
    "pwff.linear_inner.weight": "mlp.up_proj",
    "pwff.linear_outer.weight": "mlp.down_proj",
    "norm_1.gamma": "input_layernorm",
    "norm_2.gamma": "post_attention_layernorm",
}


def encoder(backend, kind=nn.TransformerEncoder):
    rotary = nn.RotaryEncoding(6)
    return scrambled(kind(8, 12, 2, 2, 0, True, rotary=rotary, backend=backend, **CURRENT))


@pytest.mark.parametrize("at", range(len(SCALINGS)))
def test_a_llama_layer_against_transformers(device, at):
    rope = {"rope_theta": 500.0, **SCALINGS[at]}
    rotary = nn.RotaryEncoding(16, 500, interleaved=False, scaling=rope)
    options = CURRENT | {"n_kv_heads": 2, "d_head": 16, "activation": nn.silu, "rotary": rotary}
    ours = scrambled(nn.TransformerEncoder(8, 12, 4, 1, 0, True, backend=device, **options))
    x, positions = normal(2, 5, 8), np.array([[0, 1, 2, 3, 4], [7, 30, 31, 90, 200]])
    real = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]])

    def ask():
        import torch

        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "vocab_size": 3}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        settings = {"rms_norm_eps": 1e-5, "rope_parameters": rope, "max_position_embeddings": 256}
        peer = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads, **settings))
        record, peer.norm = ours.layers[0].into_record(), torch.nn.Identity()
        state = {
            f"{name}.weight": torch.tensor(record[path].T) for path, name in THEIR_NAMES.items()
        }
        peer.layers[0].load_state_dict(state)
        inputs = {"inputs_embeds": x, "position_ids": positions, "attention_mask": real}
        return [peer(**{name: torch.tensor(y) for name, y in inputs.items()})[0].detach().numpy()]

    options = {"positions": Tensor(positions, device), "padding_mask": Tensor(real, device)}
    (expected,) = recorded(transformers, ask, 1e-4)
    assert_close(ours(Tensor(x, device), causal=True, **options), expected, 1e-4)


def test_scaling_by_a_function_and_under_its_older_key(device):
    x = Tensor(normal(3, 4), device)
    expected = nn.RotaryEncoding(4)(x, positions=Tensor([0.0, 0.5, 1.0], device))
    for scaling in (lambda rates: rates / 2, {"type": "linear", "factor": 2}):
        assert_close(nn.RotaryEncoding(4, scaling=scaling)(x), expected)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"rope_type": "dynamic", "factor": 2}, "rope_type.*'yarn'.*got 'dynamic'"),
        ({"rope_type": "linear"}, "needs 'factor'"),
        ({"rope_type": "linear", "factor": 0}, "factor must be"),
        ({"rope_type": "default", "partial_rotary_factor": 0.5}, "does not take.*partial_rotary"),
        ({"rope_type": "default", "rope_theta": 5e5}, "but theta is 10000"),
        (lambda rates: rates[:1], "must give 2 finite numbers"),
        (2.0, "a function, or a dict"),
    ],
)
def test_scaling_that_cannot_be_followed_is_refused(scaling, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.RotaryEncoding(4, scaling=scaling)


@pytest.mark.parametrize("layer", [nn.RotaryEncoding(4), nn.PositionalEncoding(4)], ids=type)
@pytest.mark.parametrize("shape", [(2, 2, 4), (2, 2, 2, 4)])
def test_each_row_has_its_own_positions(device, layer, shape):
    x = Tensor(normal(*shape), device)
    y = layer(x, 1, positions=Tensor([[0, 1], [5, 6]], device))
    assert_close(y, ruda.stack([layer(x[0], 1), layer(x[1], 6)]))
    with pytest.raises(ValueError, match=r"positions of shape \(2, 2\), got \(2, 3\)"):
        layer(x, positions=Tensor.zeros((2, 3), device))


def test_positions_without_a_rotary_encoding_are_refused(device):
    layer = nn.TransformerEncoder(4, 4, 2, 1, backend=device)
    with pytest.raises(ValueError, match="no `rotary`"):
        layer(Tensor.ones((1, 2, 4), device), positions=Tensor([[0, 1]], device))


@pytest.mark.parametrize(
    "mask", [None, np.tri(3, dtype=bool), np.tri(3, dtype="float32")], ids=["no", "bool", "float"]
)
def test_padding_of_a_batch_as_long_as_its_sequences(device, mask):
    model, x, lengths = encoder(device), Tensor(normal(3, 3, 8), device), [1, 3, 2]
    real, mask = (
        Tensor(np.arange(3) < np.c_[lengths], device),
        mask is not None and Tensor(mask, device),
    )
    y = model(x, padding_mask=real, mask=None if mask is False else mask)
    for row, n in enumerate(lengths):
        alone = model(x[row : row + 1, :n], mask=None if mask is False else mask[:n, :n])
        assert_close(y[row : row + 1, :n], alone)


def test_a_padding_mask_has_one_form(device):
    model, x = encoder(device), Tensor(normal(2, 3, 8), device)
    with pytest.raises(ValueError, match=r"a padding mask of shape \(2, 3\), got \(3, 3\)"):
        model(x, padding_mask=Tensor.ones((3, 3), device, bool))
    with pytest.raises(TypeError, match="True or 1 for a real element"):
        model(x, padding_mask=Tensor.zeros((2, 3), device))
    for other in (-10000, 2):
        with pytest.raises(IndexError, match=f"holds 0 and 1, got {other}"):
            model(x, padding_mask=Tensor([[0, 0, other]] * 2, device)).numpy()


def test_packed_texts_do_not_see_each_other(device):
    model, x = encoder(device), Tensor(normal(2, 5, 8), device)
    text, positions = Tensor([[1, 1, 2, 2, 2]] * 2, device), Tensor([[0, 1, 0, 1, 2]], device)
    y = model(
        x, mask=text[:, None, :, None] == text[:, None, None], causal=True, positions=positions
    )
    assert_close(y, ruda.concat([model(part, causal=True) for part in (x[:, :2], x[:, 2:])], 1))


def test_a_decoder_with_padding_on_both_sides(device):
    model = encoder(device, nn.TransformerDecoder)
    x, memory = Tensor(normal(2, 3, 8), device), Tensor(normal(2, 4, 8), device)
    options = {
        "padding_mask": Tensor([[1, 1, 1], [0, 1, 1]], device),
        "memory_padding_mask": Tensor([[1, 1, 1, 1], [1, 1, 0, 0]], device),
        "positions": Tensor([[0, 1, 2], [0, 0, 1]], device),
    }
    y = model(x, memory, **options)
    assert_close(y[1:, 1:], model(x[1:, 1:], memory[1:, :2]))
    assert_close(model.forward_cached(x, model.new_cache(memory, 3), **options)[0], y)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [nn.TransformerEncoder, nn.TransformerDecoder])
def test_a_cache_is_truncated_and_reordered(device, kind, compiled):
    model, x = encoder(device, kind), Tensor(normal(2, 5, 8), device)
    memory, rows = [Tensor(normal(2, 3, 8), device)] * (kind is nn.TransformerDecoder), [1, 1, 0]
    _, cache = model.forward_cached(x.flip(1), model.new_cache(*memory or [2], 6))
    _, cache = model.forward_cached(x[:, :4], nn.truncate_cache(cache, 0))

    def change(cache, rows, length):
        return nn.reorder_cache(nn.truncate_cache(cache, length), rows)

    changed = ruda.compile(change, enabled=compiled)(cache, Tensor(rows, device), Tensor(2, device))
    expected = model(x[rows], *(y[rows] for y in memory), causal=True)
    assert_close(model.forward_cached(x[rows, 2:], changed)[0], expected[:, 2:])
    last = model.forward_cached(x[:, 4:], cache)[0]
    assert_close(last, model(x, *memory, causal=True)[:, 4:])


def test_mistakes_with_a_cache_are_refused(device):
    model = encoder(device)
    _, cache = model.forward_cached(Tensor(normal(2, 2, 8), device), model.new_cache(2, 6))
    for length in (3, Tensor(-1, device)):
        with pytest.raises(IndexError, match="from 0 to that of the cache"):
            nn.truncate_cache(cache, length)[0].length.item()
    with pytest.raises(IndexError, match="reorder_cache: index 2"):
        nn.reorder_cache(cache, [0, 2])[0].keys.numpy()
    with pytest.raises(TypeError, match="expected a cache"):
        nn.truncate_cache(model, 1)
    with pytest.raises(ValueError, match="expected a cache"):
        nn.reorder_cache(None, [0])
