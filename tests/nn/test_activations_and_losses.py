"""Kinks, extremes, half precision and errors. tests/tensor/cases_losses.py has the plain cases."""

import functools
import math
import pickle

import numpy as np
import pytest

import ruda
from ruda import Autocast, NumpyBackend, Tensor, nn
from tests.oracles import assert_close, check_against_torch, normal
from tests.recording import optional
from tests.tensor.paths import outcome

torch = optional("torch")
INF, NAN = math.inf, math.nan
# The values at -inf and inf, and then the slopes there.
LIMITS = {
    "celu": (nn.celu, [-1, INF], [0, 1]),
    "selu": (nn.selu, [-1.7580993, INF], [0, 1.050701]),
    "hard_sigmoid": (nn.hard_sigmoid, [0, 1], [0, 0]),
    "hard_swish": (nn.hard_swish, [0, INF], [0, 1]),
    "hard_shrink": (nn.hard_shrink, [-INF, INF], [1, 1]),
    "soft_shrink": (nn.soft_shrink, [-INF, INF], [1, 1]),
    "shrink": (nn.shrink, [-INF, INF], [1, 1]),
    "softsign": (nn.softsign, [-1, 1], [0, 0]),
    "thresholded_relu": (nn.thresholded_relu, [0, INF], [0, 1]),
    "softplus": (functools.partial(nn.softplus, beta=20), [0, INF], [0, 1]),
}
PAIRWISE = {
    "smooth_l1_loss": nn.smooth_l1_loss,
    "lp_loss": functools.partial(nn.lp_loss, p=3),
    "poisson_nll_loss": functools.partial(nn.poisson_nll_loss, full=True),
    "binary_cross_entropy": nn.binary_cross_entropy,
    "cosine_embedding_loss": lambda x, y: nn.cosine_embedding_loss(x, y, x[:, 0].ones_like()),
}


@pytest.mark.parametrize("path", ["small", "compiled", "nested"])
@pytest.mark.parametrize("name", LIMITS)
def test_activations_at_the_extremes(device, path, name):
    function, values, slopes = LIMITS[name]
    y, gradient = outcome(path, device, function, [-INF, INF, -3e38, 3e38, NAN])
    np.testing.assert_allclose(y[:2], values, rtol=1e-6)
    np.testing.assert_allclose(gradient[:4], slopes * 2, rtol=1e-6, atol=1e-30)
    assert np.isfinite(y[2:4]).all() and np.isnan(y[4])


@pytest.mark.parametrize(
    "name", ["hard_sigmoid", "hard_swish", "hard_shrink", "soft_shrink", "celu", "selu"]
)
def test_kinks_and_defaults_are_pytorchs(backend, name):
    def theirs(x):
        return getattr(torch.nn.functional, name.replace("_", ""))(x)

    x = np.float32([-3, -0.5, 0, 0.5, 3, 1, -2])
    check_against_torch(torch, backend, getattr(nn, name), theirs, x)


def test_quiet_softmax_neither_overflows_nor_divides_by_zero(device):
    x = [[-INF, -INF], [-200, -200], [1000, 1000], [0, -INF]]
    y, gradient = outcome("small", device, nn.quiet_softmax, x)
    assert y.tolist() == [[0, 0], [0, 0], [0.5, 0.5], [0.5, 0]]
    assert gradient.tolist() == [[0, 0], [0, 0], [0, 0], [0.25, 0]]


@pytest.mark.parametrize("name", [*LIMITS, "glu", "softmin", "quiet_softmax"])
def test_activations_round_half_precision_once_and_take_integers(device, name):
    function = LIMITS[name][0] if name in LIMITS else getattr(nn, name)
    x = Tensor([*normal(8) * 3, 6e4, -6e4], device, "float16")
    assert_close(function(x), function(x.astype("float32")).astype("float16"), 0)
    whole = Tensor([0, 1, 2, 200], device, "uint8")
    assert_close(function(whole), function(whole.astype("float32")), 0)


@pytest.mark.parametrize("name", PAIRWISE)
def test_losses_round_half_precision_once_and_stay_wide_under_autocast(device, name):
    arrays = [(np.abs(normal(3, 4, seed=seed)) / 4).astype("float16") for seed in range(2)]
    expected = PAIRWISE[name](*(Tensor(x, device) for x in arrays))
    for backend, dtype in {device: "float16", Autocast(device, "float16"): "float32"}.items():
        loss = PAIRWISE[name](*(Tensor(x, backend, "float16") for x in arrays))
        assert_close(loss, expected.astype(dtype), 0)


def test_an_activation_with_settings_is_a_layer_of_sequential(backend):
    layers = nn.Linear(2, 4, backend=backend), functools.partial(nn.celu, alpha=2), nn.glu
    model, x = nn.Sequential(*layers), Tensor(normal(3, 2), backend)
    expected = nn.glu(nn.celu(model[0](x), 2))
    assert_close(pickle.loads(pickle.dumps(model))(x), expected)
    assert_close(ruda.compile(lambda model, x: model(x).detach())(model, x), expected)


def unreduced(device, name, x, targets, path="small", **options):
    def loss(x):
        return getattr(nn, name)(x, Tensor([targets], x.backend), reduction="none", **options)

    return outcome(path, device, loss, x)


@pytest.mark.parametrize("path", ["small", "compiled"])
def test_binary_cross_entropy_at_and_beyond_the_ends(device, path):
    p, targets = [0, 1, 0, 1, 1e-30, 1e-10, 1.5, -0.5], [1, 0, 0, 1, 1, 0, 1, 0]
    losses, gradient = unreduced(device, "binary_cross_entropy", p, targets, path)
    np.testing.assert_allclose(losses, [100, 100, 0, 0, 69.07755, 1e-10, NAN, NAN], rtol=1e-6)
    np.testing.assert_allclose(gradient[:6], [-1e12, 1e12, 1, -1, -1e12, 1], rtol=1e-6)


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2])
def test_lp_loss_has_no_gradient_where_the_prediction_is_exact(device, p):
    losses, gradient = unreduced(device, "lp_loss", [2, 1], [2, 2], p=p)
    assert (losses.tolist(), gradient.tolist()) == ([0, 1], [0, -p])


def test_smooth_l1_loss_of_errors_whose_square_overflows(device):
    losses, gradient = unreduced(device, "smooth_l1_loss", [2.0**100, -INF, 0], [0, 0, 0], beta=2)
    assert (losses.tolist(), gradient[[0, 2]].tolist()) == ([2.0**100, INF, 0], [1, 0])


def test_a_count_of_zero_at_a_rate_of_zero_costs_nothing(device):
    for x, options in [(-INF, {}), (0, {"log_input": False, "epsilon": 0})]:
        losses, gradient = unreduced(device, "poisson_nll_loss", [x], [0], full=True, **options)
        assert losses == 0 and np.isfinite(gradient)


def test_cosines_of_zero_and_of_huge_vectors(device):
    def loss(a, b):
        return nn.cosine_embedding_loss(a, b, a[..., 0].ones_like(), reduction="none")

    losses, *gradients = outcome("small", device, loss, [[0, 0], [3e30, 4e30]], [[1, 0], [1e30, 0]])
    np.testing.assert_allclose(losses, [1, 0.4], rtol=1e-6)
    assert np.isfinite(gradients).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_cosine_targets_are_one_or_minus_one(device, compiled):
    function, x = (
        ruda.compile(nn.cosine_embedding_loss, enabled=compiled),
        Tensor.ones((3, 2), device),
    )
    assert function(x, x, Tensor([1, -1, -1], device)).item() == pytest.approx(2 / 3)
    with pytest.raises(IndexError, match="each target must be 1 or -1, and 2 of them are not"):
        function(x, x, Tensor([1, 0, 0], device)).item()


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("celu", lambda f, x: f(x, 0), "alpha must be a finite number other than 0"),
        ("softplus", lambda f, x: f(x, 0), "beta must be a number above 0"),
        ("soft_shrink", lambda f, x: f(x, -1), "threshold must be"),
        ("shrink", lambda f, x: f(x, 1, NAN), "bias must be"),
        ("hard_sigmoid", lambda f, x: f(x, INF), "alpha must be"),
        ("thresholded_relu", lambda f, x: f(x, NAN), "alpha must be"),
        ("glu", lambda f, x: f(x), r"axis -1 of shape \(2, 3\) must have an even size"),
        ("glu", lambda f, x: f(x, 2), "axis 2"),
        ("softmin", lambda f, x: f(x, 2), "axis 2"),
        ("quiet_softmax", lambda f, x: f(x[0, 0]), "axis -1"),
        ("lp_loss", lambda f, x: f(x, x, p=0), "p must be a number above 0"),
        ("smooth_l1_loss", lambda f, x: f(x, x, beta=-1), "beta must be"),
        ("poisson_nll_loss", lambda f, x: f(x, x[0]), "predictions of shape"),
        ("binary_cross_entropy", lambda f, x: f(x, x, weights=[1, 2]), "weights"),
        ("cosine_embedding_loss", lambda f, x: f(x, x, x), r"expected targets of shape \(2\)"),
        ("cosine_embedding_loss", lambda f, x: f(x, x[:1], x[:, 0]), "expected a second input"),
        ("cosine_embedding_loss", lambda f, x: f(x, x, x[:, 0], margin=2), "margin must be"),
    ],
)
def test_bad_arguments(name, call, message):
    with pytest.raises((ValueError, IndexError), match=f"^{name}: {message}"):
        call(getattr(nn, name), Tensor.ones((2, 3), NumpyBackend()))
