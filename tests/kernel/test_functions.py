"""The float32 functions of the CPU kernels, against float64."""

import math

import numpy as np
import pytest

from ruda import NumpyBackend, Tensor

# Units in the last place.
LIMITS = {"exp": 1.5, "log": 1.5, "tanh": 1.5, "erf": 6}
EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
SPECIAL = [0.0, -0.0, 1, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 3.4e38, 88.72, 88.73, -103.9]


def in_kernel(name, x):
    device = NumpyBackend()
    return device._fuse(lambda x: [getattr(x, name)()])(Tensor(x, device))[0].numpy()


@np.errstate(all="ignore")
def worst_error(name, x):
    actual, exact = in_kernel(name, x), EXACT[name](x.astype("float64"))
    rounded = exact.astype("float32")
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(rounded[finite]))
    return (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[finite].max()


@pytest.mark.parametrize("step", [8191, pytest.param(251, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LIMITS)
def test_error_over_all_floats(kernels, name, step):
    spread = np.arange(0, 2**32, step).astype("uint32").view("float32")
    worst = worst_error(name, np.concatenate([spread, np.float32(SPECIAL)]))
    print(f"{name}: {worst:.2f} ulps")
    assert worst <= LIMITS[name]


def test_results_that_must_be_exact():
    assert in_kernel("exp", [0.0, -math.inf]).tolist() == [1, 0]
    assert in_kernel("log", [1.0, 0.0]).tolist() == [0, -math.inf]
    for name in ("tanh", "erf"):
        assert in_kernel(name, [0.0, 20.0, -math.inf]).tolist() == [0, 1, -1]
