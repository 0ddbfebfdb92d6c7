"""Layers on half precision, on NaN and on padding that is not finite, against NumPy in float64."""

from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ruda
from ruda import Tensor, nn
from ruda.optim import GradientsParams
from tests.oracles import normal
from tests.tensor.paths import every_path, outcome

compiled_or_not = pytest.mark.parametrize("compiled", [False, True])


def attention_in_numpy(q, k, v):
    """The result, and the gradients of its sum."""
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    y = weights @ v
    for_scores = weights * (v.sum(-1)[..., None, :] - y.sum(-1, keepdims=True)) * scale
    return y, for_scores @ k, for_scores.mT @ q, weights.mT @ np.ones_like(y)


@every_path
@pytest.mark.parametrize("value", [32, 2000])
def test_half_attention_whose_scores_overflow(device, path, value):
    arrays = [np.full((1, 2, 64), float(size)) for size in (32, 32, value)]
    actual = outcome(path, device, nn.attention, *arrays, dtype="float16")
    assert_array_equal(actual, attention_in_numpy(*arrays))


@every_path
@pytest.mark.parametrize(("dtype", "epsilon"), [("float16", 2.0**-11), ("bfloat16", 2.0**-8)])
def test_half_attention_is_rounded_once(device, path, dtype, epsilon):
    tensors = [Tensor(normal(2, 16, 64, seed=seed) * 3, device, dtype) for seed in range(3)]
    arrays = [x.numpy().astype("float64") for x in tensors]
    actual = outcome(path, device, nn.attention, *arrays, dtype=dtype)
    for ours, exact in zip(actual, attention_in_numpy(*arrays)):
        assert_allclose(ours, exact, rtol=epsilon, atol=1e-5 * np.abs(exact).max())


def test_a_float_mask_is_not_narrowed_to_half(device):
    q, v = (Tensor([[[[a], [b]]]], device, "float16") for a, b in ((0, 0), (1, 3)))
    assert nn.attention(q, q, v, Tensor([1e5, 1e5], device)).flatten().tolist() == [2, 2]


def with_gradients(function, layer, x, compiled):
    """The result, and the gradients of `x` and of each parameter."""

    def run(layer, x):
        x = x.require_grad()
        y = function(layer, x)
        grads = y.sin().backward()
        shares = GradientsParams.from_module(grads, layer)
        return [y.detach(), x.grad(grads), *(shares.get(p.id) for _, p in layer.named_params())]

    return [x.numpy() for x in ruda.compile(run, enabled=compiled)(layer, x)]


def assert_padding_is_not_read(function, layer, values, real, backend, compiled):
    """Results and gradients are the same, and finite, whatever stands where `real` is False."""
    expected = with_gradients(function, layer, Tensor(values, backend), compiled)
    for filling in (nan, -inf):
        x = Tensor(np.where(real[..., None], values, filling), backend)
        for actual, wanted in zip(with_gradients(function, layer, x, compiled), expected):
            assert np.isfinite(actual).all()
            assert_array_equal(actual, wanted)
    assert expected[1][real].all() and not expected[1][~real].any()


REAL = np.array([[True, False, True], [True, True, False], [False] * 3])


@compiled_or_not
@pytest.mark.parametrize("kind", [nn.Rnn, nn.Gru, nn.Lstm, nn.BiGru])
def test_a_recurrent_layer_does_not_read_a_masked_step(backend, kind, compiled):
    layer, mask = kind(2, 2, backend=backend), Tensor(REAL, backend)
    run = lambda layer, x: layer(x, mask=mask)[0]  # noqa: E731
    assert_padding_is_not_read(run, layer, normal(3, 3, 2), REAL, backend, compiled)


@compiled_or_not
@pytest.mark.parametrize("kind", ["memory", "self", "function"])
def test_attention_does_not_read_what_is_hidden(backend, kind, compiled):
    layer = nn.MultiHeadAttention(4, 2, n_kv_heads=1, backend=backend)
    query, keys = Tensor(normal(3, 2, 4), backend), Tensor(REAL[:, None, None], backend)
    both = keys & keys.swapaxes(2, 3)
    run = {
        "memory": lambda layer, x: layer(query, x, mask=keys),
        "self": lambda layer, x: layer(x, mask=both),
        "function": lambda layer, x: nn.attention(*[x[:, None]] * 3, both),
    }[kind]
    layer = nn.Relu() if kind == "function" else layer
    assert_padding_is_not_read(run, layer, normal(3, 3, 4), REAL, backend, compiled)


@compiled_or_not
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("is_layer", [False, True])
def test_causal_attention_does_not_read_left_padding(backend, is_layer, rows, compiled):
    real = np.array([[False, True, True], [False, False, True], [False] * 3])
    mask = Tensor(real[:, None, None].repeat(rows, 2), backend)

    def run(layer, x):
        if is_layer:
            return layer(x, mask=mask, causal=True)
        return nn.attention(*[x[:, None]] * 3, mask, True)

    layer = nn.MultiHeadAttention(4, 2, backend=backend) if is_layer else nn.Relu()
    assert_padding_is_not_read(run, layer, normal(3, 3, 4), real, backend, compiled)


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (2, 4), (4, 2), (1, 3), (3, 1), (2, 0)])
def test_causal_equals_its_mask_beside_any_other(device, queries, keys):
    q, k = (Tensor(normal(4, 2, seq, 2), device) for seq in (queries, keys))
    causal = np.tri(queries, keys, keys - queries, bool)
    for shape in [(), (keys,), (queries, 1), (4, 1, 1, keys), (4, 2, queries, keys)]:
        mask = np.asarray(np.random.RandomState(0).random_sample(shape) < 0.6)
        expected = nn.attention(q, k, k, Tensor(np.where(mask & causal, 0, -inf), device))
        assert_allclose(nn.attention(q, k, k, Tensor(mask, device), True), expected, atol=1e-6)


def test_smoothing_of_a_class_that_is_ruled_out(device):
    target, lowest = Tensor([0], device), Tensor([[100, -65504]], device, "float16")
    assert nn.cross_entropy(lowest, target, smoothing=0.1).item() == np.float16(65604 / 20)
    logits = Tensor([[0, -inf]], device)
    assert nn.cross_entropy(logits, target, smoothing=0.1, weights=[1, 0]).item() == 0


@compiled_or_not
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_does_not_read_an_ignored_row(backend, smoothing, compiled):
    targets = Tensor(np.where(REAL, 1, -100), backend)

    def run(_, x):
        return nn.cross_entropy(x, targets, smoothing=smoothing, ignore_index=-100)

    assert_padding_is_not_read(run, nn.Relu(), normal(3, 3, 4), REAL, backend, compiled)


@every_path
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_takes_the_gradient_of_a_pool(device, path, dtype):
    for layer, values, expected in (
        (nn.MaxPool1d(3), [1, nan, 2], [0, 1, 0]),
        (nn.MaxPool1d(3), [nan, inf, nan], [1, 0, 0]),
        (nn.MaxPool1d(2, 1, padding=1), [1, nan, 2], [1, 2, 1]),
        (nn.MaxPool2d(2), [[1, 3], [nan, 2]], [[0, 0], [1, 0]]),
        (nn.AdaptiveMaxPool1d(2), [1, nan, 2], [0, 2, 0]),
    ):
        y, grad = outcome(path, device, layer, [values], dtype=dtype)
        assert np.isnan(y).any() and grad.tolist() == [expected]


@pytest.mark.parametrize(
    ("loss", "options", "formula"),
    [
        (nn.mse_loss, {}, lambda x, t: (x - t) ** 2),
        (nn.l1_loss, {}, lambda x, t: np.abs(x - t)),
        (nn.huber_loss, {"delta": 500}, lambda x, t: np.where(x == t, 0, 500 * (x - t - 250))),
        (
            nn.binary_cross_entropy_with_logits,
            {"weights": [1e5]},
            lambda x, t: 1e5 * (np.logaddexp(0, x) - t * x),
        ),
    ],
    ids=["mse", "l1", "huber", "binary"],
)
@compiled_or_not
def test_a_half_loss_whose_mean_fits(backend, loss, options, formula, compiled):
    x, targets = np.zeros(100), np.zeros(100)
    x[0], targets[0] = (60000, -60000) if loss is nn.l1_loss else (1000, 0)
    if "weights" in options:
        x = np.where(x, 2.0, -8.0)
    tensors = [Tensor(values, backend, "float16") for values in (x, targets)]
    actual = ruda.compile(lambda x, t: loss(x, t, **options), enabled=compiled)(*tensors)
    assert formula(x, targets).max() > 65504 and actual.dtype == "float16"
    assert actual.item() == pytest.approx(formula(x, targets).mean(), rel=1e-3)


@compiled_or_not
@pytest.mark.parametrize("discarded", [1.0, nan])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_lower_length_takes_tokens_back(device, discarded, is_masked, compiled):
    layer = nn.MultiHeadAttention(4, 2, rotary=nn.RotaryEncoding(2), backend=device)
    x, mask = Tensor(normal(2, 4, 4), device), Tensor([True] * 6, device) if is_masked else None
    step = ruda.compile(
        lambda layer, x, cache: layer.forward_cached(x, cache, mask=mask), enabled=compiled
    )
    _, kept = step(layer, x[:, :2], layer.new_cache(2, 6))
    _, longer = step(layer, Tensor(normal(2, 3, 4) * discarded, device), kept)
    for length in (longer.length - 3, 2):
        y, cache = step(layer, x[:, 2:], longer._replace(length=length))
        assert_allclose(y, layer(x, causal=True)[:, 2:], atol=1e-6)
        for actual, expected in zip(cache, step(layer, x[:, 2:], kept)[1]):
            assert_array_equal(actual, expected)


def test_attention_outside_its_kernel_keeps_its_scores_wide_under_autocast(device):
    x = Tensor.full((1, 1, 2, 64), 33.0, ruda.Autocast(device, "float16"))
    y, weights = nn.attention(x, x, x, return_weights=True)
    assert (y.numpy() == 33).all() and (weights.numpy() == 0.5).all()
    assert (ruda.jvp(lambda x: nn.attention(x, x, x), (x,), (x,))[0].numpy() == 33).all()


def test_a_query_before_every_key_is_not_read_when_weights_are_returned(backend):
    q, k = Tensor([[[[np.nan], [1.0]]]], backend), Tensor([[[[1.0]]]], backend).require_grad()
    y = nn.attention(q, k, k, causal=True, return_weights=True)[0]
    assert k.grad(y.backward()).item() == 1


@pytest.mark.parametrize("loss", [nn.huber_loss, nn.smooth_l1_loss])
def test_a_smooth_loss_has_its_curvature_at_an_exact_fit(device, loss):
    slope = ruda.grad(lambda x: loss(x, x.zeros_like(), reduction="sum"))
    assert ruda.grad(lambda x: slope(x).sum())(Tensor([0, -0.5, 2], device)).tolist() == [1, 1, 0]


def test_ctc_names_ragged_targets(device):
    with pytest.raises(ValueError, match="ctc_loss: the rows of targets differ"):
        nn.ctc_loss(Tensor.zeros((4, 2, 3), device), [[1], [1, 2]], [4, 4], [1, 2])
