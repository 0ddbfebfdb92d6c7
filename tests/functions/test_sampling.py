"""Random choices have the right frequencies, and `one_hot` the right places."""

import itertools
import statistics
from math import erfc, inf, nan

import numpy as np
import pytest

import ruda
from ruda import Distribution, Tensor, nn
from ruda.functions.normal import NORMAL_QUANTILE
from ruda.tensor.dispatch import apply
from tests.oracles import assert_close


def assert_frequencies(draws, probabilities):
    """Within five standard deviations, and so exactly where a probability is 0."""
    p = np.array(probabilities)
    found = np.bincount(draws, minlength=len(p)) / len(draws)
    assert (np.abs(found - p) <= 5 * np.sqrt(p * (1 - p) / len(draws))).all(), found


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_categorical_follows_the_softmax(backend, dtype):
    weights = np.exp([-inf, 0, 2, -inf, 1, -inf])
    rows = [[-inf, 1000, 1002, -inf, 1001, -inf], [0, inf, 0, 0, 0, inf]]
    logits = Tensor(rows, backend, dtype).require_grad()
    draws = ruda.categorical(logits.broadcast_to(20_000, 2, 6))
    assert (draws.shape, draws.dtype) == ((20_000, 2), "int64")
    assert_frequencies(draws.numpy()[:, 0], weights / weights.sum())
    assert_frequencies(draws.numpy()[:, 1], [0, 0.5, 0, 0, 0, 0.5])


def test_categorical_of_one_row_and_of_none(device):
    assert ruda.categorical(Tensor([-inf, 3.0], device)).tolist() == 1
    assert ruda.categorical(Tensor.zeros((0, 3), device)).shape == (0,)


@pytest.mark.parametrize("row", [[-inf] * 2, [0, nan]])
def test_a_row_without_probabilities_raises(device, row):
    for function in (ruda.categorical, ruda.compile(ruda.categorical)):
        with pytest.raises(IndexError, match="categorical: a row has a NaN or only -inf"):
            function(Tensor([[0.0, 0.0], row], device)).numpy()


def test_compiled_draws_are_the_eager_ones(backend):
    def function(x):
        return ruda.one_hot(ruda.categorical(x), 3) + ruda.permutation(x)

    x, results = Tensor(np.arange(24.0).reshape(8, 3) / 9, backend), []
    for run in (function, ruda.compile(function)):
        ruda.seed(1)
        results.append([run(x).tolist() for _ in range(3)])
    assert results[0] == results[1]
    assert results[0][0] != results[0][1]


def test_every_permutation_is_as_likely(device):
    orders = list(itertools.permutations(range(3)))
    draws = [orders.index(tuple(ruda.permutation(3, device).tolist())) for _ in range(600)]
    assert_frequencies(draws, [1 / 6] * 6)
    assert ruda.permutation(0, device).tolist() == []


def test_a_tensor_is_shuffled_along_one_axis(device):
    x = np.arange(20).reshape(2, 10)
    shuffled = ruda.permutation(Tensor(x, device), axis=-1).numpy()
    assert sorted(shuffled[0]) == list(range(10)) != list(shuffled[0])
    assert_close(shuffled, x[:, shuffled[0]])


@pytest.mark.parametrize(
    ("lower", "upper"), [(-2, 2), (0, inf), (-inf, inf), (-1, 1e-3), (7, 9), (-inf, -30)]
)
def test_the_truncated_normal_has_the_right_quantiles(device, lower, upper):
    distribution = Distribution.truncated_normal(3, 0.5, lower, upper)
    draws = np.sort((Tensor.random(10_000, distribution, device, "float64").numpy() - 3) / 0.5)
    assert lower <= draws[0] < draws[-1] <= upper
    tail = np.vectorize(lambda x: erfc((x if lower > 0 else -x) / 2**0.5))
    shares = (tail(draws) - tail(lower)) / (tail(upper) - tail(lower))
    assert np.abs(shares - np.arange(10_000) / 10_000).max() < 0.02  # Kolmogorov's test at 0.1 %


def test_normal_quantiles_far_into_the_tails(device):
    p = np.concatenate([10.0 ** -np.arange(1, 300, 3), np.arange(1, 100) / 100, [1 - 2**-53]])
    expected = list(map(statistics.NormalDist().inv_cdf, p))
    np.testing.assert_allclose(apply(NORMAL_QUANTILE, Tensor(p, device, p.dtype)), expected, 2e-15)


def test_the_truncated_normal_as_an_initializer_and_compiled(backend):
    def draw(x):
        return Tensor.random(x.shape, Distribution.truncated_normal(std=0.02), x.backend)

    weight = nn.Initializer.truncated_normal(std=0.02).init((100, 100), backend).value
    assert weight.dtype == "float32"
    assert 0.039 < weight.abs().max().item() <= 0.04
    ruda.seed(0)
    assert_close(ruda.compile(draw)(weight), weight)


def test_one_hot(device):
    indices = Tensor([[2, -1], [0, 3]], device, "int8")
    hot = np.float32([[[0, 0, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 0]]])
    assert_close(ruda.one_hot(indices, 3), hot, 0)
    assert_close(ruda.one_hot(indices, 3, "bool", axis=1), hot.swapaxes(1, 2) > 0)
    assert ruda.one_hot(indices, 300).sum().item() == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ruda.categorical(x[0]), ValueError, "categorical: logits of shape"),
        (lambda x: ruda.categorical(x > 0), TypeError, "categorical: logits must be floats"),
        (lambda x: ruda.one_hot(x, 3), TypeError, "one_hot: indices must be integers"),
        (lambda x: ruda.one_hot(x.argsort(), -1), ValueError, "one_hot: num_classes must be"),
        (lambda x: Distribution.truncated_normal(0, 1, 2, 2), ValueError, "lower < upper"),
        (lambda x: nn.Initializer.truncated_normal(0, 1, 40, inf), ValueError, "deviations out"),
        (
            lambda x: Tensor.random(1, Distribution.truncated_normal(), x.backend, "int32"),
            TypeError,
            "random: a truncated_normal distribution cannot be drawn as int32",
        ),
        (lambda x: ruda.permutation(3), TypeError, "permutation: a count needs a backend"),
        (lambda x: ruda.permutation(x, 0), TypeError, "permutation: a tensor stays"),
        (lambda x: ruda.permutation(x[0]), ValueError, "permutation: axis 0 is out of range"),
    ],
)
def test_errors(device, call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones(3, device))
