"""The element-wise functions are within a few units in the last place over the whole range."""

import math
from math import inf, nan

import numpy as np
import pytest

import ruda
from ruda import Tensor
from ruda import array_api as xp
from tests.oracles import assert_close

NAMES = "tan asin acos atan atan2 sinh cosh asinh acosh atanh hypot log2 log10"
FUNCTIONS = {name: (getattr(xp, name), getattr(np, name)) for name in NAMES.split()}
FUNCTIONS["rsqrt"] = Tensor.rsqrt, lambda x: 1 / np.sqrt(x)
DTYPES = ["float32", "float64"]


def samples(dtype, count=4000):
    """Two arrays: all pairs of special values, numbers of any exponent, and those near 0 and 1."""
    draw, limits = np.random.RandomState(0), np.finfo(dtype)
    special = [0.0, 0.5, 1, 2, 89.2, 710.2, 3e8, limits.max, limits.smallest_subnormal, inf]
    special = np.array([*special, *(-x for x in special), nan], dtype)
    bits = np.frombuffer(draw.bytes(count * limits.bits // 8), dtype)
    near = np.concatenate([draw.normal(*form, count) for form in [(0, 0.5), (0, 8), (1, 1e-3)]])
    rest = np.concatenate([bits[~np.isnan(bits)], near.astype(dtype)])
    first, second = (x.ravel() for x in np.meshgrid(special, special))
    return np.concatenate([first, rest]), np.concatenate([second, draw.permutation(rest)])


def in_one_plan(device, function, *arrays):
    tensors = [Tensor(x, device, x.dtype) for x in arrays]
    return device._fuse(lambda *xs: [function(*xs)])(*tensors)[0].numpy()


@np.errstate(all="ignore")
def assert_within(actual, exact, ulps, least=0.0):
    """Zeros, infinities and NaN are the same. Values under `least` are measured in its units."""
    rounded = exact.astype(actual.dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    assert (np.signbit(actual) == np.signbit(rounded))[rounded == 0].all()
    unit = np.spacing(np.maximum(np.abs(rounded), least).clip(max=np.finfo(actual.dtype).max / 2))
    assert (np.abs(actual - exact) / unit)[is_finite].max() <= ulps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_against_numpy_in_a_wider_dtype(device, name, dtype):
    ours, theirs = FUNCTIONS[name]
    arrays = samples(dtype)[: getattr(theirs, "nin", 1)]
    exact = theirs(*(x.astype("longdouble") for x in arrays))
    assert_within(in_one_plan(device, ours, *arrays), exact, 4)


@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_logaddexp(device, dtype):
    a, b = samples(dtype)
    exact = np.logaddexp(a.astype("longdouble"), b.astype("longdouble"))
    assert_within(in_one_plan(device, xp.logaddexp, a, b), exact, 2, least=1.0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logarithms_of_powers_are_whole(device, dtype):
    for function, base, most in [(xp.log2, 2.0, 126), (xp.log10, 10.0, 10)]:
        powers = np.arange(-most, most + 1).astype(dtype)
        x = np.array([base ** int(power) for power in powers], dtype)
        assert_close(in_one_plan(device, function, x), powers, 0)


def test_lgamma_in_float32(device):
    def exact(x):
        return inf if x <= 0 and x == np.floor(x) else math.lgamma(x)

    x = samples("float32")[0]
    x = x[(np.abs(x - 1) > 1e-5) | (x == 1)]  # where Python's own is too coarse
    assert_within(in_one_plan(device, ruda.lgamma, x), np.array(list(map(exact, x.tolist()))), 1)


def test_lgamma_in_float64(device):
    """Against factorials, Γ(½) = √π, and Taylor's series at the zeros."""
    gamma, small = np.euler_gamma, 2.0**-30
    exact = {float(n + 1): math.log(math.factorial(n)) for n in range(171)}
    for n in range(60):
        ratio = math.factorial(2 * n) / (4**n * math.factorial(n))
        exact[0.5 + n] = math.log(ratio * math.sqrt(math.pi))
        if n > 3:
            exact[0.5 - n] = math.log(math.sqrt(math.pi) / ratio)
    for z in (small, -small):
        exact[1 + z] = z * (z * math.pi**2 / 12 - gamma)
        exact[2 + z] = z * (z * (math.pi**2 / 12 - 0.5) + 1 - gamma)
    exact |= {1e-300: -math.log(1e-300), -1e-300: -math.log(1e-300), 1e300: math.lgamma(1e300)}
    exact |= {1e308: inf, inf: inf, -inf: inf, 0.0: inf, -3.0: inf, -1e300: inf, nan: nan}
    found = in_one_plan(device, ruda.lgamma, np.array(list(exact)))
    assert_within(found, np.array(list(exact.values())), 6)


def test_the_derivatives_of_lgamma(backend64):
    gamma, pi, zeta3 = np.euler_gamma, math.pi, 1.2020569031595942
    at_half = -gamma - 2 * math.log(2)
    expected = [  # at 1, ½ and -½
        [-gamma, at_half, at_half + 2],
        [pi**2 / 6, pi**2 / 2, pi**2 / 2 + 4],
        [-2 * zeta3, -14 * zeta3, 16 - 14 * zeta3],
    ]
    x = Tensor([1, 0.5, -0.5], ruda.Autodiff(ruda.Autodiff(backend64))).require_grad()
    y = ruda.lgamma(x)
    for row in expected:
        y = x.grad(y.backward())
        assert_close(y.numpy(), np.array(row), 1e-15)


def slopes(backend, function, *columns):
    leaves = [Tensor(x, backend, "float32").require_grad() for x in columns]
    grads = function(*leaves).backward()
    return np.array([x.grad(grads).numpy() for x in leaves])


@pytest.mark.parametrize(
    ("function", "columns", "expected"),
    [
        (
            xp.logaddexp,
            [[-inf, -inf, inf, 2], [-inf, 1, inf, 2]],
            [[0, 0, 0.5, 0.5], [0, 1, 0.5, 0.5]],
        ),
        (xp.atan2, [[0, 0, 1e30, 1], [0, 2, 0, inf]], [[0, 0.5, 0, 0], [0, 0, -1e-30, 0]]),
        (xp.hypot, [[0, 3e30], [0, 4e30]], [[0, 0.6], [0, 0.8]]),
        (xp.asinh, [[0, -1e30]], [[1, 1e-30]]),
        (xp.acosh, [[1, 1e30]], [[inf, 1e-30]]),
        (xp.asin, [[0, -1]], [[1, inf]]),
        (xp.sinh, [[0]], [[1]]),
        (Tensor.rsqrt, [[0, inf]], [[-inf, 0]]),
    ],
)
def test_gradients_at_the_ends(backend, function, columns, expected):
    np.testing.assert_allclose(slopes(backend, function, *columns), expected, 1e-6)


def test_half_precision_and_integers_are_computed_in_float32(backend):
    x = Tensor([0.001, 0.5, 3.0], backend, "float16").require_grad()
    for function in (xp.sinh, ruda.lgamma, lambda x: xp.atan2(x, 2)):
        assert_close(function(x), function(x.astype("float32")).astype("float16"), 0)
        assert_close(function(Tensor([1, 4], backend)), function(Tensor([1.0, 4.0], backend)), 0)
    tiny = Tensor(1e-4, backend, "float16").require_grad()  # whose slope overflows float16
    assert tiny.grad((tiny.rsqrt() * 2.0**-10).backward()).item() == pytest.approx(-488, 1e-2)


@pytest.mark.parametrize("dtype", ["float16", *DTYPES])
@np.errstate(all="ignore")
def test_nextafter_is_exact(device, dtype):
    x, towards = samples(dtype)
    limits = np.finfo(dtype)
    powers = np.ldexp(1.0, np.arange(limits.minexp - limits.nmant, limits.maxexp)).astype(dtype)
    for end in (-inf, inf):
        edges = np.concatenate([powers, -powers, np.nextafter(powers, 0)])
        x, towards = np.append(x, edges), np.append(towards, np.full_like(edges, end))
    exact = np.nextafter(x, towards)
    if dtype == "float16":  # NumPy's own gives the first of two zeros
        exact = np.where(x == towards, towards, exact)
    assert_within(in_one_plan(device, xp.nextafter, x, towards), exact, 0)
