"""The random stream: its generator, its distributions and its state."""

import math

import pytest

import ruda
from ruda import Distribution, Tensor
from ruda.tensor import random

COUNT = 200_000
ALL = 0xFFFFFFFF


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers of Random123 for threefry2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((ALL, ALL), (ALL, ALL), (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_known_answers(device, key, counter, expected):
    def generator(first, second, low, high):
        return random.threefry((first, second), low, high)

    words = [Tensor([word], device, "uint32") for word in (*key, *counter)]
    for form in (generator, device._fuse(generator)):
        assert tuple(word.item() for word in form(*words)) == expected


@pytest.mark.parametrize(
    ("distribution", "dtype", "moments"),
    [  # mean, variance and kurtosis
        (Distribution.uniform(-1, 3), "float32", (1, 4 / 3, 1.8)),
        (Distribution.uniform(-1, 3), "float64", (1, 4 / 3, 1.8)),
        (Distribution.uniform(-2, 2), "int8", (-0.5, 1.25, 1.64)),
        (Distribution.normal(2, 3), "float32", (2, 9, 3)),
        (Distribution.bernoulli(0.2), "bool", (0.2, 0.16, 3.25)),
    ],
)
def test_moments(device, distribution, dtype, moments):
    drawn = Tensor.random(COUNT, distribution, device, dtype)
    assert drawn.dtype == dtype
    mean, variance, kurtosis = moments
    unit = (drawn.numpy().astype("float64") - mean) / math.sqrt(variance)
    # Each statistic lies within four of its standard errors.
    for terms, expected in (
        (unit, 0),
        (unit**2, 1),
        (unit**4, kurtosis),
        (unit[1:] * unit[:-1], 0),
    ):
        assert abs(terms.mean() - expected) < 4 * terms.std() / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_default_distribution_stays_below_one(device, dtype):
    drawn = Tensor.random(30_000, Distribution.Default, device, dtype).numpy()
    assert drawn.min() >= 0
    assert drawn.max() < 1


def draw(backend, shape=100):
    return Tensor.random(shape, Distribution.Default, backend).numpy().tobytes()


def test_a_seed_gives_the_same_bits_on_every_backend(backend):
    ruda.seed(3)
    first, second = draw(backend), draw(backend)
    ruda.seed(3)
    assert [draw(ruda.NumpyBackend(1), (10, 10)), draw(backend.inner)] == [first, second]
    ruda.seed(4)
    assert len({first, second, draw(backend)}) == 3


def test_the_state_resumes_the_stream(device):
    draw(device)
    state, expected = ruda.random_state(), draw(device)
    ruda.seed(9)
    ruda.set_random_state(state)
    assert draw(device) == expected


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_shapes_with_one_element_or_none(device, shape):
    assert Tensor.random(shape, Distribution.Default, device).numpy().shape == shape
