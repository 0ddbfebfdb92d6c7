"""Known values, modes and initializers. These need no PyTorch."""

import math

import numpy as np
import pytest

import ruda
from ruda import Tensor, nn
from ruda.optim import GradientsParams, Sgd
from tests.oracles import assert_close, normal


@pytest.mark.parametrize("rows", [1, 400])
def test_layer_norm_far_from_zero(backend, rows):
    y = nn.LayerNorm(3, backend=backend)(Tensor([[10000.0, 10001, 10002]] * rows, backend))
    assert y[-1].tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


def test_activations_at_their_extremes(backend):
    x = Tensor([100.0, -90], backend).require_grad()
    assert nn.softplus(x)[0].item() == 100
    assert x.grad(nn.softplus(x).backward())[0].item() == 1
    assert 0 <= x.grad(nn.sigmoid(x).backward())[1].item() < 1e-30
    assert nn.relu(Tensor([math.nan], backend)).isnan().item()
    assert nn.softmax(Tensor([0, -math.inf], backend)).tolist() == [1, 0]


def test_dropout_scales_what_it_keeps_and_follows_the_stream(backend):
    x, layer = Tensor.ones(4000, backend).require_grad(), nn.Dropout(0.25)
    ruda.seed(1)
    y, second = layer(x), layer(x)
    assert np.unique(y).tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).mean().item() == pytest.approx(0.25, abs=0.03)
    assert_close(x.grad(y.backward()), y)
    ruda.seed(1)
    assert (layer(x) == y).all() and (second != y).any()
    assert layer.valid()(x) is x and nn.Dropout(0)(x) is x
    assert not nn.Dropout(1)(x).any()


@pytest.mark.parametrize("space", [(2,), (2, 1, 2)])
def test_channel_dropout_drops_whole_channels(backend, space):
    x, layer = Tensor.ones((40, 50, *space), backend).require_grad(), nn.ChannelDropout(0.25)
    y = layer(x)
    channels = y.numpy().reshape(40, 50, -1)
    assert (channels == channels[..., :1]).all() and (channels[0] != channels[1]).any()
    assert np.unique(channels).tolist() == pytest.approx([0, 4 / 3])
    assert (channels == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert_close(x.grad(y.backward()), y)
    assert layer.valid()(x) is x and nn.ChannelDropout(0)(x) is x
    assert not nn.ChannelDropout(1)(Tensor([[[math.nan]]], backend)).any()


def test_gaussian_noise(backend):
    x, layer = Tensor.ones(4000, backend).require_grad(), nn.GaussianNoise(0.5)
    y = layer(x)
    assert (y.numpy().mean(), y.numpy().std()) == pytest.approx((1, 0.5), abs=0.03)
    assert_close(x.grad(y.backward()), x)
    assert layer.valid()(x) is x and nn.GaussianNoise(0)(x) is x
    assert layer(Tensor([1], backend, "float16")).dtype == "float16"


@pytest.mark.parametrize("layer", [nn.ChannelDropout(), nn.GaussianNoise(1)], ids=["drop", "add"])
def test_compiled_noise_follows_the_stream(device, layer):
    x, draws = Tensor.ones((2, 6, 2), device), []
    for function in (layer, ruda.compile(lambda x: layer(x))):
        ruda.seed(1)
        draws.append(np.stack([function(x).numpy() for _ in range(3)]))
    assert_close(*draws)
    assert (draws[0][1] != draws[0][2]).any()


def test_a_model_built_without_autodiff_is_not_in_training(device):
    model = nn.Sequential(nn.BatchNorm(2, backend=device), nn.Dropout(0.9))
    x = Tensor(normal(4, 2), device)
    assert_close(model(x), x)


def statistics(layer):
    return layer.running_mean.value.tolist(), layer.running_var.value.tolist()


def test_a_frozen_batch_norm_uses_and_keeps_its_statistics(backend):
    layer, x = nn.BatchNorm(1, backend=backend).no_grad(), Tensor([[1.0], [5.0]], backend)
    assert_close(layer(x), x)
    assert layer.training and statistics(layer) == ([0], [1])


def test_a_kept_batch_norm_keeps_its_statistics_over_later_steps(backend):
    best = model = nn.BatchNorm(1, momentum=0.5, backend=backend)
    optim, x = Sgd().init(), Tensor([[1.0], [3.0]], backend)
    for _ in range(2):
        model = optim.step(0.1, model, GradientsParams.from_grads(model(x).backward(), model))
    assert statistics(best) == ([0], [1])
    assert statistics(model) == ([1.5], [1.75])


def test_sequential_takes_functions_and_can_be_indexed(backend):
    first = nn.Linear(2, 3, backend=backend)
    model, x = nn.Sequential(first, nn.relu, nn.Flatten(0)), Tensor(normal(2, 2), backend)
    assert_close(model(x), np.maximum(first(x).numpy(), 0).ravel())
    assert len(model) == 3 and model[0] is first and len(model[:-1]) == 2
    assert [path for path, _ in model.named_params()] == ["0.weight", "0.bias"]


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "is_uniform"),
    [
        (None, 0, 1 / math.sqrt(3 * 200), True),
        (nn.Initializer.uniform(1, 4), 2.5, math.sqrt(0.75), True),
        (nn.Initializer.normal(2, 0.5), 2, 0.5, False),
        (nn.Initializer.kaiming_uniform(), 0, math.sqrt(2 / 200), True),
        (nn.Initializer.kaiming_normal(3, fan_out_only=True), 0, 3 / math.sqrt(100), False),
        (nn.Initializer.xavier_uniform(2), 0, 2 * math.sqrt(2 / 300), True),
        (nn.Initializer.xavier_normal(), 0, math.sqrt(2 / 300), False),
    ],
)
def test_initializers_have_their_distributions(backend, initializer, mean, std, is_uniform):
    options = {"initializer": initializer, "backend": backend}
    for layer in (nn.Linear(200, 100, **options), nn.Conv2d(8, 4, 5, **options)):
        values = (layer.weight.value.numpy() - mean) / std
        assert abs(values.mean()) < 0.12 and abs(values.std() - 1) < 0.08
        assert (np.abs(values).max() < 1.733) == is_uniform
        assert layer.bias.value.any().item() == (initializer is None)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 2, 3)])
def test_orthogonal_and_constant_initializers(backend, shape):
    matrix = nn.Initializer.orthogonal(2).init(shape, backend).value.numpy().reshape(shape[0], -1)
    assert np.linalg.svd(matrix, compute_uv=False) == pytest.approx(2, rel=1e-5)
    assert (nn.Initializer.ones().init(shape, backend).value == 1).all()


def test_a_seed_fixes_the_weights(backend):
    weights = []
    for seed in (1, 1, 2):
        ruda.seed(seed)
        weights.append(nn.Linear(2, 2, backend=backend).weight.value.tolist())
    assert weights[0] == weights[1] != weights[2]
