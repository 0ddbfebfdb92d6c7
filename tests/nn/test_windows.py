"""Three axes of space, uneven padding, `ceil_mode`, indices and resizing."""

import functools
import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, Tensor, nn
from ruda.record import BurnRecorder, SafetensorsRecorder
from tests.nn.helpers import check_layer, scrambled
from tests.oracles import assert_close, check_derivatives, normal
from tests.recording import optional
from tests.tensor.cases_layers import draw_window, padded

torch = optional("torch")


@pytest.fixture
def check(backend):
    return functools.partial(check_layer, torch, backend)


def with_float_indices(layer, x):
    y, indices = layer(x)
    assert str(indices.dtype).endswith("int64")
    return y, indices.astype("float32") if isinstance(x, Tensor) else indices.float()


INDICES = {"ours": with_float_indices, "theirs": with_float_indices}


@pytest.mark.parametrize("kind", ["Conv3d", "ConvTranspose3d"])
def test_a_convolution_of_a_volume(backend, check, draw, kind):
    groups, kernel, stride = draw.integer(1, 2), draw.integers(1, 2, 3), draw.integers(1, 2, 3)
    settings = [groups, 2, kernel, stride, (draw.integer(0, 1), 0, 0)]
    if "Transpose" in kind:
        settings.append(tuple(draw.integer(0, step - 1) for step in stride))
    options = {"dilation": (draw.integer(1, 2), 1, 1), "groups": groups, "bias": draw.flag()}
    layer, x = getattr(nn, kind)(*settings, **options, backend=backend), normal(1, groups, 3, 2, 2)
    check(layer, lambda: getattr(torch.nn, kind)(*settings, **options), x)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_layer_equals_its_function(backend, draw, kind):
    rank = draw.integer(1, 3)
    (size, stride, padding, dilation), space = draw_window(draw, rank)
    if kind == "ConvTranspose":
        padding = [draw.pick("same", "causal", "valid") for _ in size]
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    layer = getattr(nn, f"{kind}{rank}d")(1, 1, size, **options, backend=backend)
    function = getattr(nn, f"{'conv' if kind == 'Conv' else 'conv_transpose'}{rank}d")
    x = Tensor(normal(1, 1, *space), backend)
    np.testing.assert_array_equal(layer(x), function(x, layer.weight, layer.bias, **options))


@pytest.mark.parametrize("padding", ["same", "causal"])
def test_the_length_follows_the_stride(device, padding):
    for n, k, stride, dilation in itertools.product(range(1, 6), (1, 2, 3), (1, 2, 3), (1, 2)):
        x, weight = Tensor.ones((1, 1, n), device), Tensor.ones((1, 1, k), device)
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        assert nn.conv1d(x, weight, **options).shape[2] == math.ceil(n / stride)
        assert nn.MaxPool1d(k, **options)(x).shape[2] == math.ceil(n / stride)
        assert nn.conv_transpose1d(x, weight, **options).shape[2] == n * stride


def test_a_transposed_same_is_the_adjoint_of_same(backend, draw):
    k, stride, dilation = draw.integers(1, 3, 3)
    options = {"stride": stride, "padding": "same", "dilation": dilation}
    x = Tensor.zeros((1, 1, 3 * stride), backend).require_grad()
    weight, y = Tensor(normal(2, 1, k), backend), Tensor(normal(1, 2, 3), backend)
    expected = x.grad(nn.conv1d(x, weight, **options).backward(gradient=y))
    assert_close(nn.conv_transpose1d(y, weight, **options), expected)


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_causal_reads_nothing_later(device, stride):
    x, weight = Tensor([[[1, 1, 1, 1, math.nan, 1]]], device), Tensor.ones((1, 1, 3), device)
    for function, first in ((nn.conv1d, 4 // stride), (nn.conv_transpose1d, 4 * stride)):
        assert function(x, weight, None, stride, "causal").isnan().argmax().item() == first


def test_one_axis_takes_a_bare_pair(device):
    x, weight = Tensor([[[1.0, 2.0]]], device), Tensor.ones((1, 1, 1), device)
    for padding in ((2, 1), [(2, 1)]):
        assert nn.conv1d(x, weight, padding=padding).tolist() == [[[0, 0, 1, 2, 0]]]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_ceil_mode_and_indices(check, draw, kind, rank):
    size, stride = draw.integers(1, 3, rank), draw.integers(1, 3, rank)
    settings = size, stride, tuple(draw.integer(0, k // 2) for k in size)
    options = {"return_indices": True} if kind == "Max" else {"count_include_pad": draw.flag()}
    options["ceil_mode"] = draw.pick(True, True, False)
    x = normal(1, 1 + (rank == 1), *(k + draw.integer(0, 4 - rank) for k in size)).round() - 2
    name = f"{kind}Pool{rank}d"
    check(
        getattr(nn, name)(*settings, **options),
        lambda: getattr(torch.nn, name)(*settings, **options),
        x,
        **INDICES if kind == "Max" else {},
    )


def test_ceil_mode_takes_an_input_smaller_than_the_kernel(device):
    x = Tensor([[[2.0, 4.0]]], device)
    assert nn.AvgPool1d(3, ceil_mode=True)(x).tolist() == [[[3]]]
    with pytest.raises(ValueError, match=r"^AvgPool1d: .* too small"):
        nn.AvgPool1d(3, 1, ceil_mode=True)(x)


def test_pools_with_uneven_padding(check, draw):
    rank = draw.integer(1, 2)
    (size, stride, padding, _), space = draw_window(draw, rank)
    window, x = (size, stride, padding, (1,) * rank), normal(1, 1, *space)

    def peer(kind):
        return lambda: getattr(torch.nn, f"{kind}Pool{rank}d")(size, stride)

    def maxima(pool, x):
        return pool(padded(torch, x, *window, -math.inf))

    def means(pool, x):
        return pool(padded(torch, x, *window)) / pool(padded(torch, torch.ones_like(x), *window))

    check(getattr(nn, f"MaxPool{rank}d")(*window), peer("Max"), x, theirs=maxima)
    check(getattr(nn, f"AvgPool{rank}d")(*window[:3], False), peer("Avg"), x, theirs=means)


def test_an_index_points_at_its_maximum(device, draw):
    rank = draw.integer(1, 3)
    window, space = draw_window(draw, rank)
    kind, x = getattr(nn, f"MaxPool{rank}d"), Tensor(normal(1, 2, *space), device)
    y, indices = kind(*window, return_indices=True)(x)
    np.testing.assert_array_equal(y, kind(*window)(x))
    is_real = y.flatten(2).numpy() > -math.inf  # a dilated window may skip the whole input
    found = x.flatten(2).gather(indices.flatten(2), 2)
    np.testing.assert_array_equal(found.numpy()[is_real], y.flatten(2).numpy()[is_real])


def test_the_padding_never_gets_an_index(device):
    x = Tensor.full((1, 1, 3, 3), -math.inf, device)
    _, indices = nn.MaxPool2d(2, 1, 1, 2, return_indices=True)(x)
    assert indices.tolist() == [[[[4, 3, 4], [1, 0, 1], [4, 3, 4]]]]


@pytest.mark.parametrize("name", ["AvgPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d"])
def test_adaptive_pools(check, draw, name):
    rank, name = int(name[-2]), f"Adaptive{name}"
    size = draw.pick(1, draw.integers(1, 3, rank), draw.integers(1, 3, rank))
    x = normal(1, 2, *draw.integers(1, 6 - rank, rank)).round()
    options, hooks = ({"return_indices": True}, INDICES) if "Max" in name else ({}, {})
    layer = getattr(nn, name)(size, **options)
    check(layer, lambda: getattr(torch.nn, name)(size, **options), x, **hooks)


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("trilinear", 3), ("bicubic", 2)])
def test_resizing(check, draw, mode, rank):
    corners, x = draw.flag(), normal(1, 1, *draw.integers(2, 6 - rank, rank))
    for target in [(draw.integers(1, 6 - rank, rank), None), (None, draw.pick(1.5, 0.6, 1.1))]:
        settings = *target, mode, corners
        check(nn.Upsample(*settings), lambda settings=settings: torch.nn.Upsample(*settings), x)


def test_local_response_norm(check, draw):
    settings = draw.integer(1, 5), draw.pick(1e-4, 2.0), draw.pick(0.75, 0.5), draw.pick(1.0, 2.0)
    x = normal(1, draw.integer(1, 4), *draw.integers(1, 2, draw.integer(1, 3)))
    check(nn.LocalResponseNorm(*settings), lambda: torch.nn.LocalResponseNorm(*settings), x)


def test_local_response_norm_of_half_precision(device):
    layer, x = nn.LocalResponseNorm(3), np.float16([[[300], [-400]]])
    assert_close(layer(Tensor(x, device, "float16")), layer(Tensor(x, device)).astype("float16"))
    assert layer(Tensor(x, Autocast(device), "bfloat16")).dtype == "float32"


WITHOUT_WEIGHTS = {
    "max": nn.MaxPool2d(2, 2, "causal", ceil_mode=True),
    "indices": lambda x: math.prod(nn.MaxPool2d(2, padding="same", return_indices=True)(x)),
    "adaptive": lambda x: math.prod(nn.AdaptiveMaxPool2d(2, return_indices=True)(x)),
    "avg": nn.AvgPool2d(2, 2, (1, 0), ceil_mode=True),
    "volume": lambda x: nn.AdaptiveAvgPool3d(2)(nn.AdaptiveMaxPool3d((1, 3, 2))(x[:, None])),
    "unfold": nn.Unfold(2, stride=2, padding="same"),
    "bicubic": nn.Upsample((2, 4), mode="bicubic"),
    "norm": nn.LocalResponseNorm(2, 1.0),
}


@pytest.mark.parametrize("name", WITHOUT_WEIGHTS)
def test_against_finite_differences(backend64, name):
    check_derivatives(backend64.inner, WITHOUT_WEIGHTS[name], normal(1, 2, 3, 3))


@pytest.mark.parametrize("name", WITHOUT_WEIGHTS)
def test_vmap_equals_a_loop(device, name):
    layer, batches = WITHOUT_WEIGHTS[name], Tensor(normal(2, 1, 1, 3, 3), device)
    assert_close(ruda.vmap(layer)(batches), ruda.stack([layer(x) for x in batches]))


@pytest.mark.parametrize("name", WITHOUT_WEIGHTS)
def test_an_empty_batch(backend, name):
    x = Tensor.zeros((0, 2, 3, 3), backend).require_grad()
    y = WITHOUT_WEIGHTS[name](x)
    assert len(y) == 0 and x.grad(y.backward()).shape == x.shape


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT_WEIGHTS)
def test_compiled_equals_eager(backend, name):
    def both(x):
        x = x.require_grad()
        y = WITHOUT_WEIGHTS[name](x)
        return y.inner(), x.grad(y.sin().backward())

    compiled = ruda.compile(both)
    for at, shape in enumerate([(2, 3, 9, 8), (2, 3, 9, 8), (2, 3, 8, 11)]):
        x = Tensor(normal(*shape, seed=at), backend)
        for pair in zip(compiled(x), both(x)):
            assert_close(*pair)


def volume_network(home, **options):
    return home.Sequential(
        home.Conv3d(3, 8, 3, padding=1, **options),
        home.MaxPool3d(3, 2, 1, ceil_mode=True),
        home.ConvTranspose3d(8, 8, 3, 2, groups=8, **options),
        home.LocalResponseNorm(3, 0.1),
        home.Conv3d(8, 16, (2, 3, 1), (2, 1, 2), groups=8, **options),
        home.AvgPool3d(2, ceil_mode=True),
        home.ConvTranspose3d(16, 5, 2, (1, 2, 3), **options),
        home.Upsample(size=(3, 7, 5), mode="trilinear"),
        home.AdaptiveAvgPool3d(2),
    )


@pytest.mark.slow
def test_volumes_large_enough_for_fused_kernels(torch, backend):
    network, x = volume_network(nn, backend=backend), normal(2, 3, 6, 7, 8)
    check_layer(torch, backend, network, volume_network(torch.nn), x)


@pytest.mark.slow
def test_compiled_volumes(backend):
    def gradients(network, x):
        grads = network(x).sin().backward()
        return [param.value.grad(grads) for _, param in network.named_params()]

    inputs = volume_network(nn, backend=backend), Tensor(normal(2, 3, 6, 7, 8), backend)
    for pair in zip(ruda.compile(gradients)(*inputs), gradients(*inputs)):
        assert_close(*pair)


def test_the_functions_run_narrow_under_autocast(device):
    backend = Autodiff(Autocast(device))
    x, weight = (Tensor(normal(1, 1, 2, 2, 2), backend).require_grad() for _ in range(2))
    bias = Tensor([1.0], backend)
    for y in (
        nn.conv3d(x, weight, bias),
        nn.conv_transpose3d(x, weight, bias),
        nn.linear(x, weight[0, 0, 0]),
    ):
        assert (y.dtype, weight.grad(y.backward()).dtype) == ("bfloat16", "float32")


@pytest.mark.parametrize("kind", [nn.Conv3d, nn.ConvTranspose3d])
@pytest.mark.parametrize("recorder", [BurnRecorder(), SafetensorsRecorder(layout="pytorch")])
def test_files_of_other_frameworks(backend, tmp_path, kind, recorder):
    build = functools.partial(kind, 1, 2, (1, 2, 3), backend=backend)
    layer, path = scrambled(build()), tmp_path / "layer"
    layer.save_file(path, recorder)
    np.testing.assert_equal(dict(build().load_file(path).into_record()), dict(layer.into_record()))
    lists = layer.into_record().to_foreign_tree("burn")["constants"]
    assert lists["stride"] == [None] * 3
    assert lists.get("channels") == (None if kind is nn.Conv3d else [None] * 2)


def test_a_subclass_keeps_fields_named_like_later_settings(device):
    class Own(nn.MaxPool1d):
        def __init__(self):
            self.ceil_mode = self.return_indices = "mine"
            super().__init__(2)

    assert Own()(Tensor([[[1.0, 2.0, 3.0]]], device)).tolist() == [[[2]]]
    assert Own().ceil_mode == "mine" and nn.MaxPool1d(2, ceil_mode=True).ceil_mode is True


@pytest.mark.parametrize(
    "first", ["import ruda.nn.linear", "from ruda.nn.linear import Linear", "layer = load()"]
)
def test_linear_is_a_function_and_the_file_that_pickles_name(first):
    saved = pickle.dumps(nn.Linear(1, 1, backend=ruda.NumpyBackend()))
    assert b"ruda.nn.linear" in saved
    program = (
        f"import pickle; load = lambda: pickle.loads({saved!r}); {first}\n"
        "from ruda import nn; import ruda.nn.linear; from ruda.nn.linear import Linear\n"
        "assert callable(nn.linear) and type(pickle.loads(pickle.dumps(load()))) is Linear"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
