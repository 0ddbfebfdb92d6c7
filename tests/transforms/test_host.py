"""`on_host`, and `custom_gradient` with several results."""

import numpy as np
import pytest

import ruda
from ruda import CaptureError, Tensor, on_host
from tests.oracles import assert_close, check_derivatives, normal
from tests.tensor.paths import every_path, outcome


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int16", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_the_function_gets_copies_in_their_own_dtype(backend, shape, dtype, compiled):
    seen, array = [], np.asarray(normal(*shape) * 3).astype(dtype)

    def keep(x, count):
        seen.append(x.copy())
        x[...] = 0
        return seen[-1]

    def f(x):
        return on_host(keep, x.T.shape, dtype, x.T, Tensor(2, backend)).T, x

    step = ruda.compile(f, enabled=compiled)
    for _ in range(3):
        for result in step(Tensor(array, backend, dtype)):
            assert_close(result, array)
    if array.size:  # a plan need not compute an empty result
        assert len(seen) == 3
        assert_close(seen[0], array.T)


def test_it_runs_for_each_example_and_each_step(device):
    x = Tensor(normal(2, 3, 5), device)

    def median(row):
        return on_host(np.median, (), "float32", row * 2)

    expected = np.median(x.numpy() * 2, -1)
    assert_close(ruda.vmap(ruda.vmap(median))(x), expected)
    assert_close(ruda.scan(lambda _, rows: (None, ruda.vmap(median)(rows)), None, x)[1], expected)


def test_a_compiled_function_follows_what_the_callback_closes_over(device):
    settings, x = {"factor": 2}, Tensor.ones(2, device)

    @ruda.compile
    def scaled(x):
        factor = settings["factor"]
        return on_host(lambda x: x * factor, 2, "float32", x)

    for settings["factor"] in (2, 2, 2, 2, 3, 3, 2):
        assert scaled(x).tolist() == [settings["factor"]] * 2
    assert scaled.traces == 2

    @ruda.compile
    def looped(x):
        for k in (2, 3):
            x = on_host(lambda x: x * k, 2, "float32", x)  # noqa: B023
        return x

    with pytest.raises(CaptureError, match="its variable k has changed"):
        looped(x)
    with pytest.raises(CaptureError, match="closes over scale, which has no value"):
        ruda.compile(lambda x, scale: on_host(lambda x: x * scale, 2, "float32", x))(x, 0.5)


def test_a_wrong_result_is_refused(device):
    x = Tensor.ones(2, device)
    with pytest.raises(ValueError, match=r"sum gave shape \(\), not \(2,\)"):
        on_host(np.sum, 2, "float32", x)
    with pytest.raises(TypeError, match="sin gave float32, not int64"):
        on_host(np.sin, 2, "int64", x)
    with pytest.raises(TypeError, match="gave object"):
        on_host(lambda x: None, (), "float32", x)
    with pytest.raises(TypeError, match="at least one argument must be a Tensor"):
        on_host(np.ones, (), "float32")


@ruda.custom_gradient
def polar(radius, angle):
    cosine, sine = angle.cos(), angle.sin()

    def backward(grads):
        (for_x, for_y), for_sign = grads["point"], grads["sign"]
        assert for_sign is None
        return for_x * cosine + for_y * sine, radius * (for_y * cosine - for_x * sine)

    return {"point": (radius * cosine, radius * sine), "sign": sine > 0}, backward


@every_path
def test_a_result_that_is_not_used_gets_zeros(device, path):
    radius, angle = normal(3), normal(3, seed=1)
    results = outcome(path, device, lambda *xs: polar(*xs)["point"][1], radius, angle)
    expected = [radius * np.sin(angle), np.sin(angle), radius * np.cos(angle)]
    np.testing.assert_allclose(results, expected, atol=1e-6)


def test_several_results_have_second_derivatives_and_tangents(backend64):
    def product(radius, angle):
        x, y = polar(radius, angle)["point"]
        return x * y

    check_derivatives(backend64.inner, product, normal(2, 3), normal(3))
    radius, angle = Tensor(normal(2, 3), backend64), Tensor(normal(2, 3, seed=1), backend64)
    tangent = ruda.jvp(ruda.vmap(product), (radius, angle), (None, angle.ones_like()))[1]
    assert_close(tangent, (radius**2 * (angle * 2).cos()).numpy())
