"""Dense, convolutional, pooling and norm layers against PyTorch."""

import functools

import numpy as np
import pytest

from ruda import Tensor, nn
from tests.nn.helpers import check_layer
from tests.oracles import assert_close, check_against_torch, normal
from tests.recording import optional

torch = optional("torch")


@pytest.fixture
def check(backend):
    return functools.partial(check_layer, torch, backend)


def test_linear(backend, check, draw):
    settings = *draw.integers(1, 6, 2), draw.flag()
    x = normal(*draw.integers(1, 4, draw.integer(0, 3)), settings[0])
    check(nn.Linear(*settings, backend=backend), lambda: torch.nn.Linear(*settings), x)


def test_embedding(backend, check, draw):
    n, d = draw.integers(1, 6, 2)
    indices = draw.indices(n, draw.integers(1, 4, draw.integer(0, 3)))
    check(nn.Embedding(n, d, backend=backend), lambda: torch.nn.Embedding(n, d), indices)


@pytest.mark.parametrize("kind", ["Conv1d", "Conv2d", "ConvTranspose1d", "ConvTranspose2d"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution(backend, check, draw, kind):
    rank, groups = int(kind[-2]), draw.integer(1, 2)
    channels = [groups * size for size in draw.integers(1, 2, 2)]
    kernel, stride, padding = (draw.integers(low, low + 1, rank) for low in (2, 1, 0))
    geometry = [kernel, stride, padding]
    if "Transpose" in kind:
        geometry.append(tuple(draw.integer(0, step - 1) for step in stride))
    elif draw.flag():
        geometry = [kernel, 1, draw.pick("same", "valid")]
    options = {"dilation": draw.integers(1, 2, rank), "groups": groups, "bias": draw.flag()}
    layer = getattr(nn, kind)(*channels, *geometry, **options, backend=backend)
    x = normal(1, channels[0], *draw.integers(*(2, 3) if "Transpose" in kind else (5, 5), rank))
    check(layer, lambda: getattr(torch.nn, kind)(*channels, *geometry, **options), x)


@pytest.mark.parametrize("kind", ["MaxPool1d", "MaxPool2d", "AvgPool1d", "AvgPool2d"])
def test_pool(check, draw, kind):
    rank = int(kind[-2])
    kernel = draw.integers(1, 3, rank)
    padding = tuple(draw.integer(0, size // 2) for size in kernel)
    geometry = kernel, draw.pick(None, draw.integers(1, 3, rank)), padding
    options = (
        {"dilation": draw.integer(1, 2)} if "Max" in kind else {"count_include_pad": draw.flag()}
    )
    x = normal(1, 2, *draw.integers(5, 7, rank)).round() - 2  # with ties, and below the padding's 0
    layer = getattr(nn, kind)(*geometry, **options)
    check(layer, lambda: getattr(torch.nn, kind)(*geometry, **options), x)


@pytest.mark.parametrize("kind", ["AvgPool1d", "AvgPool2d", "MaxPool1d", "MaxPool2d"])
def test_adaptive_pool(check, draw, kind):
    rank = int(kind[-2])
    size = draw.pick(1, 2, draw.integers(1, 5, rank), draw.integers(1, 5, rank))
    x = normal(2, 2, *draw.integers(2, 8, rank)).round()
    name = f"Adaptive{kind}"
    check(getattr(nn, name)(size), lambda: getattr(torch.nn, name)(size), x)


@pytest.mark.parametrize(
    "mode", [("nearest", None), ("bilinear", False), ("bilinear", True)], ids=str
)
def test_upsample(check, draw, mode):
    factor = draw.pick(2, 3, 1.5, 0.6, 1.1, (2.1, 1))
    for target in [(draw.integers(1, 9, 2), None), (None, factor)]:
        x = normal(1, 2, *draw.integers(2, 6, 2))
        check(
            nn.Upsample(*target, *mode), lambda target=target: torch.nn.Upsample(*target, *mode), x
        )


def test_norms_of_the_last_axis(backend, check, draw):
    d, epsilon, bias = draw.integer(3, 8), draw.pick(1e-5, 0.1), draw.flag()
    x = normal(*draw.integers(1, 4, draw.integer(0, 3)), d) + 1
    layer = nn.LayerNorm(d, epsilon, bias, backend=backend)
    check(layer, lambda: torch.nn.LayerNorm(d, epsilon, bias=bias), x)
    check(nn.RmsNorm(d, epsilon, backend=backend), lambda: torch.nn.RMSNorm(d, epsilon), x)


def test_norms_of_groups(backend, check, draw):
    groups, rank = draw.integer(1, 3), draw.integer(1, 2)
    c, epsilon, affine = groups * draw.integer(1, 3), draw.pick(1e-5, 0.1), draw.flag()
    x, settings = normal(2, c, *draw.integers(3, 5, rank)) + 1, (groups, c, epsilon, affine)
    check(nn.GroupNorm(*settings, backend=backend), lambda: torch.nn.GroupNorm(*settings), x)
    layer = nn.InstanceNorm(c, epsilon, affine, backend=backend)
    check(layer, lambda: getattr(torch.nn, f"InstanceNorm{rank}d")(c, epsilon, affine=affine), x)


def check_batch_norm(backend, check, x, *settings):
    def peer():
        return (torch.nn.BatchNorm2d if x.ndim == 4 else torch.nn.BatchNorm1d)(
            x.shape[1], *settings
        )

    def ours(layer, x):
        return layer(x), layer.running_mean.value, layer.running_var.value

    def theirs(peer, x):
        return peer(x), peer.running_mean, peer.running_var

    layer = nn.BatchNorm(x.shape[1], *settings, backend=backend)
    layer = check(layer, peer, x, ours=ours, theirs=theirs)
    check(layer.with_training(False), lambda: peer().eval(), x * 2)


def test_batch_norm(backend, check, draw):
    x = normal(draw.integer(3, 5), *draw.integers(1, 4, draw.integer(1, 3))) + 1
    check_batch_norm(backend, check, x, draw.pick(1e-5, 0.1), draw.pick(0.1, 0.7))


def test_prelu(backend, check, draw):
    x = normal(2, 3, *draw.integers(1, 4, draw.integer(0, 2)))
    size = draw.pick(1, 3)
    check(nn.PRelu(size, backend=backend), lambda: torch.nn.PReLU(size), x)


ACTIVATIONS = {
    "relu": (), "leaky_relu": (0.2,), "elu": (0.5,), "gelu": (), "sigmoid": (), "log_sigmoid": (),
    "tanh": (), "silu": (), "softplus": (), "mish": (), "softmax": (0,), "log_softmax": (-1,),
}  # fmt: skip


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(backend, name):
    x = np.concatenate([normal(3, 4) * 3, np.float32([[-100, 0, 30, 100]])])

    def theirs(x):
        function = getattr(torch.nn.functional, name.replace("log_sig", "logsig"))
        return function(x, *ACTIVATIONS[name])

    check_against_torch(
        torch, backend, lambda x: getattr(nn, name)(x, *ACTIVATIONS[name]), theirs, x
    )


def test_a_network_large_enough_for_fused_kernels(backend, check):
    def network(home, relu, gelu, **options):
        return home.Sequential(
            home.Conv2d(4, 8, 3, padding=1, **options),
            relu,
            home.MaxPool2d(3, 2, 1),
            home.ConvTranspose2d(8, 4, 3, 2, **options),
            home.GroupNorm(2, 4, **options),
            home.AvgPool2d(2),
            home.Upsample(size=(8, 16), mode="bilinear"),
            home.Flatten(2),
            gelu,  # before the norm, or the earlier biases' gradients would be pure rounding
            home.LayerNorm(128, **options),
            home.Linear(128, 5, **options),
        )

    ours = network(nn, nn.Relu(), nn.Gelu(approximate=True), backend=backend)
    x = normal(4, 4, 12, 12)
    check(ours, lambda: network(torch.nn, torch.nn.ReLU(), torch.nn.GELU("tanh")), x)


def test_other_layers_large_enough_for_fused_kernels(backend, check):
    check_batch_norm(backend, check, normal(4, 8, 6, 6) + 1)
    check(nn.RmsNorm(32, backend=backend), lambda: torch.nn.RMSNorm(32, 1e-5), normal(36, 32))
    check(
        nn.Embedding(40, 32, backend=backend),
        lambda: torch.nn.Embedding(40, 32),
        np.arange(50) % 37,
    )
    settings = 8, 8, 3, 2, 1, 2, 2
    check(
        nn.Conv1d(*settings, backend=backend), lambda: torch.nn.Conv1d(*settings), normal(4, 8, 40)
    )


def test_inputs_of_other_dtypes_and_of_the_inner_backend_are_promoted(backend):
    layer, x = nn.Linear(2, 3, backend=backend), np.array([[1, 2]])
    expected = layer(Tensor(x, backend, "float32"))
    for dtype in ("int32", "float16"):
        assert_close(layer(Tensor(x, backend.inner, dtype)), expected)
    assert layer(Tensor(x, backend, "float64")).dtype == "float64"


def test_half_precision_stays_half(make_backend):
    backend = make_backend(float_dtype="float16").with_autodiff()
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3, backend=backend),
        nn.BatchNorm(4, backend=backend),
        nn.AvgPool1d(2, padding=1, count_include_pad=False),
        nn.Upsample(4, mode="bilinear"),
        nn.PositionalEncoding(4),
        nn.TransformerEncoder(4, 4, 2, 1, rotary=nn.RotaryEncoding(2), backend=backend),
        nn.BiGru(4, 2, backend=backend),
    )
    x, targets = Tensor(normal(2, 2, 8), backend), Tensor(np.ones((2, 4), int), backend)
    for mode in (True, False):
        loss = nn.cross_entropy(model.with_training(mode)(x)[0], targets, ignore_index=0)
        grads = loss.backward()
        for value in [loss, *(param.value.grad(grads) for _, param in model.named_params())]:
            assert value.dtype == "float16" and value.isfinite().all()


def test_an_empty_batch_gives_an_empty_result(backend):
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3, backend=backend),
        nn.MaxPool2d(2),
        nn.GroupNorm(1, 2, backend=backend),
        nn.Flatten(2),
        nn.TransformerEncoder(4, 4, 2, 1, backend=backend),
        nn.Lstm(4, 3, backend=backend),
    )
    assert model(Tensor.zeros((0, 1, 6, 6), backend))[0].shape == (0, 2, 3)
