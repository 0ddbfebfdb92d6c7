"""Attention, positions, caches and transformers."""

import math
import re

import numpy as np
import pytest

import ruda
from ruda import Autocast, Tensor, concat, nn
from tests.nn.helpers import TOLERANCE, check_layer, scrambled
from tests.oracles import assert_close, check_against_torch, normal
from tests.recording import optional

torch = optional("torch")


def test_attention(backend, draw):
    shared, queries, keys, dim, dim_v = draw.integers(1, 4, 5)
    heads, causal, scale = shared * draw.integer(1, 2), draw.flag(), draw.pick(None, 0.3)
    mask = draw.pick(np.ones(1, bool), draw.mask(2, 1, queries, keys), normal(queries, keys))

    def theirs(q, k, v, mask):
        seen = torch.ones(queries, keys, dtype=bool).tril(keys - queries if causal else keys)
        mask = mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -math.inf)
        function = torch.nn.functional.scaled_dot_product_attention
        return function(q, k, v, mask, scale=scale, enable_gqa=True)

    def ours(*inputs):
        return nn.attention(*inputs, causal, scale=scale)

    q, k = normal(2, heads, queries, dim), normal(2, shared, keys, dim, seed=1)
    v = normal(2, shared, keys, dim_v, seed=2)
    check_against_torch(torch, backend, ours, theirs, q, k, v, mask, tolerance=TOLERANCE)


@pytest.mark.parametrize("mask", [[[True], [False]], [[0.0], [-math.inf]]])
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(backend, mask):
    inputs = [Tensor(normal(1, 1, 2, 3, seed=at), backend).require_grad() for at in range(3)]
    y = nn.attention(*inputs, Tensor(mask, backend))
    assert y[0, 0, 1].tolist() == [0, 0, 0] and y[0, 0, 0].all()
    grads = y.backward()
    assert all(x.grad(grads).isfinite().all() for x in inputs)


def test_dropout_acts_on_the_weights(backend):
    zeros, one_hot = Tensor.zeros((1, 1, 8, 8), backend), Tensor.eye(8, backend)[None, None]
    assert set(nn.attention(zeros, zeros, one_hot, dropout=0.5).numpy().flat) == {0, 0.25}
    layer, x = nn.MultiHeadAttention(4, 2, 0.5, backend=backend), Tensor(normal(1, 4, 4), backend)
    assert (layer(x) != layer(x)).any()
    assert (layer.valid()(x) == layer.with_training(False)(x)).all()


def packed(arrays):
    """Our names as those of PyTorch's attention and transformer layers."""
    names = {
        "mha": "self_attn",
        "cross_attn": "multihead_attn",
        "output": "out_proj",
        "norm_": "norm",
    }
    names |= {"pwff.linear_inner": "linear1", "pwff.linear_outer": "linear2"}
    result = {}
    for name, array in arrays.items():
        if "query" in name:
            array = np.concatenate(
                [arrays[name.replace("query", x)] for x in ("query", "key", "value")]
            )
        if not re.search("key|value", name):
            name = re.sub("|".join(names), lambda match: names[match[0]], name)
            result[name.replace("query.", "in_proj_")] = array
    return result


def test_multi_head_attention(backend, draw):
    heads, dim, queries, keys = draw.integers(1, 3, 4)
    d, bias, mask = heads * dim, draw.flag(), draw.mask(queries, keys) | (np.arange(keys) == 0)
    check_layer(
        torch,
        backend,
        nn.MultiHeadAttention(d, heads, bias=bias, backend=backend),
        lambda: torch.nn.MultiheadAttention(d, heads, bias=bias, batch_first=True),
        *(normal(2, length, d, seed=at) for at, length in enumerate([queries, keys, keys])),
        mask,
        ours=lambda layer, q, k, v, mask: layer(q, k, v, mask=mask),
        theirs=lambda peer, q, k, v, mask: peer(q, k, v, attn_mask=~mask)[0],
        pack=packed,
    )


def later_tokens(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=bool).triu(1)


def check_encoder(backend, x, heads, norm_first, causal, activation, scale=0.5):
    d, options = x.shape[-1], {"norm_first": norm_first, "dropout": 0.0}

    def peer():
        layer = torch.nn.TransformerEncoderLayer(
            d, heads, d, activation=activation, batch_first=True, **options
        )
        return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    check_layer(
        torch,
        backend,
        nn.TransformerEncoder(
            d, d, heads, 2, activation=getattr(nn, activation), backend=backend, **options
        ),
        peer,
        x,
        ours=lambda layer, x: layer(x, causal=causal),
        theirs=lambda peer, x: peer(x, later_tokens(x) if causal else None),
        pack=packed,
        scale=scale,
    )


def test_encoder(backend, draw):
    x, activation = normal(2, draw.integer(1, 4), 6), draw.pick("relu", "gelu")
    check_encoder(backend, x, draw.integer(1, 3), draw.flag(), draw.flag(), activation)


def test_encoder_in_fused_kernels(backend):
    check_encoder(backend, normal(2, 18, 32), 2, True, True, "gelu", scale=0.2)


def test_decoder(backend, draw):
    heads, seq, length = draw.integers(1, 3, 3)
    options = {"norm_first": draw.flag(), "dropout": 0.0}

    def peer():
        layer = torch.nn.TransformerDecoderLayer(
            6, heads, 5, activation="gelu", batch_first=True, **options
        )
        return torch.nn.TransformerDecoder(layer, 2)

    def theirs(peer, x, memory, real):
        return peer(x, memory, later_tokens(x), memory_key_padding_mask=~real)

    check_layer(
        torch,
        backend,
        nn.TransformerDecoder(6, 5, heads, 2, backend=backend, **options),
        peer,
        normal(2, seq, 6),
        normal(2, length, 6, seed=1),
        draw.mask(2, length) | (np.arange(length) == 0),
        ours=lambda layer, x, memory, real: layer(x, memory, memory_mask=real[:, None, None]),
        theirs=theirs,
        pack=packed,
    )


def test_swiglu(backend, draw):
    settings = *draw.integers(1, 5, 2), draw.flag()

    def peer():
        names = "linear_inner", "linear_outer"
        return torch.nn.ModuleDict({name: torch.nn.Linear(*settings) for name in names})

    def theirs(peer, x):
        return torch.nn.functional.silu(peer.linear_inner(x)) * peer.linear_outer(x)

    layer, x = nn.SwiGlu(*settings, backend=backend), normal(2, 3, settings[0])
    check_layer(torch, backend, layer, peer, x, theirs=theirs)


def test_rotary_encoding_is_a_complex_rotation(backend, draw):
    half, seq, start = draw.integers(1, 4, 3)
    theta, interleaved = draw.pick(100, 10_000), draw.flag()

    def theirs(x):
        angles = torch.arange(start, start + seq)[:, None] * theta ** -(torch.arange(half) / half)
        pairs = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
        turned = torch.view_as_real(torch.complex(*pairs) * torch.exp(1j * angles))
        return (turned if interleaved else turned.mT).flatten(-2)

    layer = nn.RotaryEncoding(2 * half, theta, interleaved)
    check_against_torch(torch, backend, lambda x: layer(x, start), theirs, normal(2, seq, 2 * half))


@pytest.mark.parametrize("d", [4, 5])
def test_sinusoidal_positions(backend, d):
    waves = [
        [(math.cos if at % 2 else math.sin)(place / 10_000 ** (at // 2 * 2 / d)) for at in range(d)]
        for place in (7, 8, 9)
    ]
    x = normal(2, 3, d)
    assert_close(nn.PositionalEncoding(d)(Tensor(x, backend), 7), x + np.float32(waves))


def in_pieces(layer, x, cache, **masks):
    pieces = []
    for piece in x.split([2, 3], 1):
        y, cache = layer.forward_cached(piece, cache, **masks)
        pieces.append(y)
    return concat(pieces, 1)


def test_a_cache_gives_what_the_whole_sequence_does(backend, draw):
    rotary, x = draw.pick(None, nn.RotaryEncoding(4)), Tensor(normal(2, 5, 8), backend)
    mask = Tensor(draw.pick(draw.mask(2, 1, 1, 6), normal(2, 1, 1, 6)), backend)
    options = {"dropout": 0, "rotary": rotary, "backend": backend}
    attention = nn.MultiHeadAttention(8, 2, n_kv_heads=draw.integer(1, 2), **options)
    for layer in map(scrambled, [attention, nn.TransformerEncoder(8, 4, 2, 2, **options)]):
        cache, whole = layer.new_cache(2, 6), layer(x, mask=mask[..., :5], causal=True)
        for _ in range(2):  # a cache is a value, so it can start a second continuation
            assert_close(in_pieces(layer, x, cache, mask=mask), whole)
    assert_close(attention(x[:, 3:], x, causal=True), attention(x, causal=True)[:, 3:])
    decoder, memory = scrambled(nn.TransformerDecoder(8, 4, 2, 2, **options)), x[:, :3] * 2
    real = {"memory_mask": Tensor([True, False, True], backend)}
    cached = in_pieces(decoder, x, decoder.new_cache(memory, 5), **real)
    assert_close(cached, decoder(x, memory, **real))


def test_rotary_attention_turns_queries_and_keys(backend):
    rotary, x = nn.RotaryEncoding(2), Tensor(normal(2, 3, 4), backend)
    layer = scrambled(nn.MultiHeadAttention(4, 2, rotary=rotary, backend=backend))
    q, k, v = (
        f(x).reshape(2, 3, 2, 2).swapaxes(1, 2) for f in (layer.query, layer.key, layer.value)
    )
    mixed = nn.attention(rotary(q), rotary(k), v)
    assert_close(layer(x), layer.output(mixed.swapaxes(1, 2).flatten(2)))


def test_a_full_cache_raises(backend):
    layer = nn.MultiHeadAttention(4, 2, backend=backend)
    with pytest.raises(IndexError, match="the cache is full"):
        in_pieces(layer, Tensor(normal(1, 5, 4), backend), layer.new_cache(1, 4)).numpy()


def test_the_weights_give_the_output_that_comes_without_them(backend, draw):
    shared, group, queries, keys = draw.integers(1, 2, 4)
    masks = draw.mask(1, 1, 1, keys), draw.mask(1, 1, queries, keys), normal(queries, keys)
    mask = draw.pick(None, *(Tensor(mask, backend) for mask in masks))
    options = {"causal": draw.flag(), "dropout": draw.pick(0.0, 0.4, 0.4)}
    q = Tensor(normal(1, shared * group, queries, 2), backend).require_grad()
    k, v = (Tensor(normal(1, shared, keys, 2, seed=at), backend).require_grad() for at in (1, 2))
    ruda.seed(1)
    y, weights = nn.attention(q, k, v, mask, **options, return_weights=True)
    ruda.seed(1)
    plain = nn.attention(q, k, v, mask, **options)
    assert_close(y, plain)
    assert_close(y, weights @ v.repeat(group, 1))
    grads, expected = y.sin().backward(), plain.sin().backward()
    for x in (q, k, v):
        assert_close(x.grad(grads), x.grad(expected))


@pytest.mark.parametrize("rows", [1, 3])
def test_the_weights_do_not_read_left_padding(backend, rows):
    values = normal(1, 1, 3, 2)
    values[:, :, 0] = math.nan
    x, mask = Tensor(values, backend).require_grad(), Tensor([[False, True, True]] * rows, backend)
    y, weights = nn.attention(x, x, x, mask, causal=True, return_weights=True)
    assert weights[0, 0, :2].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert x.grad((y.sum() + (weights**2).sum()).backward()).isfinite().all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 2, 2), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_weights_of_nothing(backend, batch, queries, keys, causal):
    q, k = (Tensor.ones((batch, 2, n, 3), backend) for n in (queries, keys))
    y, weights = nn.attention(q, k, k, causal=causal, return_weights=True)
    assert (y.shape, weights.shape) == (q.shape, (batch, 2, queries, keys)) and not y.any()


def test_the_weights_in_half_precision(device):
    large = Tensor.full((1, 1, 2, 2), 300, device, "float16")  # its scores overflow float16
    mixed = Tensor.ones((1, 1, 2, 2), Autocast(device).with_autodiff())
    for x, dtype in ((large, "float16"), (mixed, "bfloat16")):
        y, weights = nn.attention(x, x, x, return_weights=True)
        assert y.dtype == weights.dtype == dtype and (weights == 0.5).all() and (y == x).all()


def test_attention_to_a_context_of_another_width(backend, draw):
    heads, dim, queries, keys = draw.integers(1, 2, 4)
    d, width, mask = heads * dim, 5, draw.mask(queries, keys) | (np.arange(keys) == 0)

    def pack(arrays):
        parts = "query", "key", "value"
        result = {f"{part[0]}_proj_weight": arrays[f"{part}.weight"] for part in parts}
        result["in_proj_bias"] = np.concatenate([arrays[f"{part}.bias"] for part in parts])
        return result | {f"out_proj.{x}": arrays[f"output.{x}"] for x in ("weight", "bias")}

    check_layer(
        torch,
        backend,
        nn.MultiHeadAttention(d, heads, d_context=width, backend=backend),
        lambda: torch.nn.MultiheadAttention(d, heads, kdim=width, vdim=width, batch_first=True),
        normal(2, queries, d),
        normal(2, keys, width),
        mask,
        ours=lambda layer, x, context, mask: layer(x, context, mask=mask, return_weights=True),
        theirs=lambda peer, x, c, mask: peer(x, c, c, attn_mask=~mask, average_attn_weights=False),
        pack=pack,
    )


def test_heads_of_any_size(backend):
    layer = scrambled(nn.MultiHeadAttention(3, 2, n_kv_heads=1, d_head=2, backend=backend))
    x = Tensor(normal(1, 5, 3), backend)
    q, k, v = (
        f(x).reshape(1, 5, -1, 2).swapaxes(1, 2) for f in (layer.query, layer.key, layer.value)
    )
    expected = layer.output(nn.attention(q, k, v, causal=True).swapaxes(1, 2).flatten(2))
    assert (q.shape[1], k.shape[1], expected.shape) == (2, 1, x.shape)
    assert_close(layer(x, causal=True), expected)
    assert_close(in_pieces(layer, x, layer.new_cache(1, 5)), expected)


def test_a_decoder_with_a_memory_of_another_width(backend):
    narrow = scrambled(nn.TransformerDecoder(4, 4, 2, 1, 0.0, d_context=3, backend=backend))
    x, memory = Tensor(normal(1, 5, 4), backend), Tensor(normal(1, 2, 3), backend)
    tree = narrow.into_record().to_tree()
    for name in ("key", "value"):  # a fourth feature that is ignored
        entry = tree["params"][f"layers.0.cross_attn.{name}.weight"]
        entry["value"] = np.pad(entry["value"], ((0, 1), (0, 0)))
    wide = nn.TransformerDecoder(4, 4, 2, 1, 0.0, backend=backend).load_record(tree)
    expected = wide(x, memory.pad(((0, 0), (0, 0), (0, 1)), 7))
    assert_close(narrow(x, memory), expected)
    assert_close(in_pieces(narrow, x, narrow.new_cache(memory, 5)), expected)
    with pytest.raises(ValueError, match=r"^TransformerDecoder: .*memory of shape \(1, seq, 3\)"):
        narrow(x, x)
    with pytest.raises(ValueError, match=r"^MultiHeadAttention: .* cannot attend to itself"):
        narrow.layers[0].cross_attn(x)
