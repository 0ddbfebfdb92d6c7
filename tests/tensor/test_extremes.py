"""Values and gradients at NaN, infinity, overflow and great lengths, against NumPy in float64."""

import math
import tracemalloc
from fractions import Fraction
from math import inf, nan

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ruda
from ruda import Autodiff, Tensor
from ruda.tensor.observer import Observer, observing
from tests.oracles import check_derivatives, normal
from tests.tensor.paths import every_path, outcome


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((200_000, 2), 0), ((2, 900), 1)])
def test_long_running_sums_lose_nothing(device, shape, axis, compiled):
    values = np.full(shape, 0.1, "float32")
    running = ruda.compile(lambda x: x.cumsum(axis), enabled=compiled)(Tensor(values, device))
    assert running.dtype == "float32"
    assert_allclose(running, values.cumsum(axis, "float64"), rtol=3e-7)


def test_long_sums_in_gradients_and_scatters_lose_nothing(backend):
    count, exact = 200_000, 200_000 * float(np.float32(0.1))
    x, rows = Tensor.zeros(count, backend).require_grad(), Tensor.zeros(count, backend, "int64")
    assert x.grad((x.cumsum() * 0.1).backward())[0].item() == pytest.approx(exact, rel=3e-7)
    table = Tensor.zeros(3, backend).require_grad()
    for total in (table.scatter_add(rows, 0.1), table.grad((table[rows] * 0.1).backward())):
        assert_allclose(total, [exact, 0, 0], rtol=3e-7)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "count"), [("float16", 65520), ("bfloat16", 257)])
@pytest.mark.parametrize("name", ["max", "min"])
def test_more_ties_than_half_precision_can_count(backend, name, dtype, count, compiled):
    def gradient(x):
        x = x.require_grad()
        return x.grad((getattr(x, name)() * 1024).backward())

    grad = ruda.compile(gradient, enabled=compiled)(Tensor.zeros(count, backend, dtype))
    assert_array_equal(grad.numpy(), np.full(count, 1024 / count).astype(grad.dtype))


@every_path
def test_nan_wins_the_gradient_of_an_extreme(device, path):
    for function in (lambda x: x.max(1), lambda x: x.min(1)):
        assert_array_equal(outcome(path, device, function, [1, nan, 2])[1], [0, 1, 0])
    a, b = [nan, 1, nan, 2, 1], [1, nan, nan, 1, 1]
    for function, wins in ((ruda.maximum, 1), (ruda.minimum, 0)):
        _, for_a, for_b = outcome(path, device, function, a, b)
        assert_array_equal(for_a, [1, 0, 0.5, wins, 0.5])
        assert_array_equal(for_b, 1 - for_a)
    grad = outcome(path, device, lambda x: ruda.maximum(x, 1.0), [nan, 0, 1, 2])[1]
    assert_array_equal(grad, [1, 0, 0.5, 1])


@every_path
def test_an_infinite_gradient_reaches_only_the_maximum(device, path):
    assert_array_equal(outcome(path, device, lambda x: x.max(1), [1, 2], weight=inf)[1], [0, inf])


@every_path
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("limits", [(nan, None), (None, nan), (0.0, nan), (1.5, 1.75)])
def test_clip_is_numpys_with_nan(device, path, dtype, limits):
    x = [1, 2, nan]
    for kind in (float, np.float32, lambda limit: Tensor(limit, device, dtype)):
        given = [None if limit is None else kind(limit) for limit in limits]
        y, _ = outcome(path, device, lambda x, given=given: x.clip(*given), x, dtype=dtype)
        assert_array_equal(y, np.clip(x, *limits))


def test_a_compiled_limit_may_become_nan(device):
    clipped = ruda.compile(lambda x, limit: x.clip(min=limit))
    for limit in (1.5, nan):
        assert_array_equal(clipped(Tensor([1, 2], device), limit), np.clip([1, 2], limit, None))


def exact_product(values, dtype):
    product = math.prod(map(Fraction, values))
    return float(product) if abs(product) < float(np.finfo(dtype).max) else inf


@every_path
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("float32", [0, 2, 1e30, 1e30]),
        ("float32", [1e30, 1e30, 2, 0]),
        ("float32", [1e-30, 1e30, 1e30, 1e-30]),
        ("float32", [1e-30, 1e-30, 3]),
        ("float32", [0, 1e30, 1e30, 0]),
        ("float16", [300, 300, 0.001, 0.5]),
    ],
)
def test_a_product_is_right_where_its_parts_overflow(device, path, dtype, values):
    values = np.array(values, dtype).tolist()
    y, grad = outcome(path, device, lambda x: x.prod(1), values, dtype=dtype)
    others = [exact_product(values[:at] + values[at + 1 :], dtype) for at in range(len(values))]
    close = {"rtol": float(np.finfo(dtype).eps), "atol": float(np.finfo(dtype).tiny)}
    assert_allclose(y, exact_product(values, dtype), **close)
    assert_allclose(grad, others, **close)


@pytest.mark.parametrize("path", ["small", "large", "compiled"])
@pytest.mark.parametrize("order", [1, -1])
def test_zero_beats_an_overflow_of_float64(device, path, order):
    values = [0, 2, 1e300, 1e300][::order]
    y, grad = outcome(path, device, lambda x: x.prod(1), values, dtype="float64")
    assert y == 0 and grad.tolist() == [inf, 0, 0, 0][::order]


@every_path
@pytest.mark.parametrize(
    "values", [[2, 0, inf, 1], [inf, 2, 0, 1], [0, nan, 1, 2], [2, -inf, 3, 1]]
)
def test_zero_does_not_hide_a_factor_that_is_not_finite(device, path, values):
    with np.errstate(invalid="ignore"):
        assert_array_equal(
            outcome(path, device, lambda x: x.cumprod(1), values)[0], np.cumprod(values)
        )


def test_a_product_over_several_axes_is_rounded_once(device):
    x = Tensor([[1e30, 1e-30], [1e30, 1e-30]], device)
    assert x.prod().item() == pytest.approx(1)
    values = normal(2, 3, 4)
    for axes in ((0, 2), 1, ()):
        assert_allclose(
            Tensor(values, device).prod(axes, True), values.prod(axes, keepdims=True), 1e-6
        )


@pytest.mark.parametrize("length", [1, 2, 5, 8])
def test_derivatives_of_running_products_at_zeros(make_backend, length):
    values = normal(3, length)
    values[0, length // 2] = values[1, 0] = values[1, -1] = 0
    check_derivatives(make_backend(float_dtype="float64"), lambda x: x.cumprod(1), values)


@every_path
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_logsumexp_passes_over_an_impossible_row(device, path, dtype):
    values = [[-inf, -inf], [1, -inf]]
    for axis in (1, 2):
        y, grad = outcome(
            path, device, lambda x, at=axis: x.logsumexp(at).logsumexp(1), values, dtype=dtype
        )
        assert y == 1 and grad.tolist() == [[0, 0], [1, 0]]
    y, grad = outcome(path, device, lambda x: x.logsumexp(2), values, dtype=dtype)
    assert y.tolist() == [-inf, 1] and grad.tolist() == [[0, 0], [1, 0]]


@every_path
def test_half_gradients_that_fit_although_their_parts_do_not(device, path):
    b, weight = 2.0**-9, 2.0**-10
    for function, slope in ((lambda x: 1 / x, -(b**-2)), (lambda x: x**-1.5, -1.5 * b**-2.5)):
        grad = outcome(path, device, function, [b], dtype="float16", weight=weight)[1]
        assert_allclose(grad, [weight * slope], rtol=1e-3)


def test_a_half_einsum_is_rounded_once(device):
    large, small = (Tensor([value] * 2, device, "float16") for value in (60000, 2.0**-10))
    for equation, operands in (
        ("i,i,i->", (large, large, small * small)),
        ("i,j->", (large, small)),
    ):
        exact = np.einsum(equation, *(x.numpy().astype("float64") for x in operands))
        assert_array_equal(ruda.einsum(equation, *operands).numpy(), np.float16(exact), strict=True)


NARROW = ["bool", "uint8", "int8", "int16", "int32", "float16", "bfloat16"]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (700, 130)])
def test_reductions_of_narrow_dtypes(device, dtype, shape):
    x = Tensor(np.abs(normal(*shape)) * 30 // 1, device).astype(dtype)
    values = x.numpy().astype("float64")
    is_half = "float" in dtype
    for axis in (None, *range(len(shape))):
        assert_array_equal(x.any(axis), values.any(axis), strict=True)
        assert_array_equal(x.all(axis, True), values.all(axis, keepdims=True), strict=True)
        if not is_half:
            assert_array_equal(x.sum(axis), values.sum(axis).astype("int64"), strict=True)
        if x.size:
            assert x.mean(axis).dtype == (dtype if is_half else "float32")
            mean = x.mean(axis).numpy().astype("float64")
            assert_allclose(mean, values.mean(axis), rtol=2.0**-8 if is_half else 1e-6)


@every_path
def test_the_gradient_of_a_half_mean(device, path):
    y, grad = outcome(path, device, lambda x: x.mean(1), [60000] * 4, dtype="float16")
    assert y == 60000 and grad.tolist() == [0.25] * 4


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
@pytest.mark.parametrize("name", ["any", "all", "sum", "mean", "max"])
def test_a_reduction_makes_no_wider_copy(name, dtype):
    x = Tensor(np.ones((2048, 2048), dtype), Autodiff(ruda.NumpyBackend()), dtype)
    x = x.require_grad() if dtype == "float16" else x
    sizes = []

    class Sizes(Observer):
        def op(self, backend, op, inputs, compute):
            result = compute()
            sizes.append(result.size)
            return result

    for axis in (None, 0, 1):
        getattr(x, name)(axis)  # which compiles the kernels
        tracemalloc.start()
        try:
            with observing(Sizes()):
                getattr(x, name)(axis)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < x.size // 4 and max(sizes) <= 2048
