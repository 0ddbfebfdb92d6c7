"""Running extremes, medians, windows, padding and `einsum`, at the edges that the cases miss."""

from math import inf, nan

import numpy as np
import pytest

import ruda
from ruda import Tensor
from ruda import array_api as xp
from tests.oracles import assert_close, laid_out, normal


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_running_extremes_of_every_length(device, dtype):
    for length in (0, 1, 2, 3, 6, 7, 13):
        x = np.round(normal(2, length) * 2).astype(dtype)
        assert_close(ruda.cummax(laid_out(x, device), 1), np.maximum.accumulate(x, 1), 0)
        assert_close(ruda.cummin(laid_out(x.T, device)), np.minimum.accumulate(x.T), 0)


def test_nan_and_ties_in_a_running_maximum(backend):
    x = Tensor([-inf, 2, 2, 1, 1, nan, 9], backend).require_grad()
    y = ruda.cummax(x)
    assert_close(y, np.float32([-inf, 2, 2, 2, 2, nan, nan]), 0)
    assert x.grad(y.backward()).tolist() == [1, 1, 3, 0, 0, 2, 0]


@pytest.mark.parametrize("axis", [None, 1, (0, -1), ()])
def test_median_over_any_axes(device, axis):
    x = normal(2, 3, 4)
    x[0, 0, 0] = nan if axis else x[0, 0, 0]
    for keepdims in (False, True):
        expected = x if axis == () else np.median(x, axis, keepdims=keepdims)
        assert_close(ruda.median(Tensor(x, device), axis, keepdims), np.asarray(expected))


def test_median_of_integers_and_of_extreme_values(device):
    assert_close(ruda.median(Tensor([127, 126, 0, 127], device, "int8")), np.float32(126.5), 0)
    x = np.float32([[3e38, 3e38], [inf, inf], [-inf, inf], [-inf, 1]])
    assert_close(ruda.median(Tensor(x, device), 1), np.float32([3e38, inf, nan, -inf]), 0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_with_ties_and_nan(device, side):
    table = np.float32([-inf, -1, 0, 0, 0, 2, inf, nan, nan])
    values = np.float32([[-inf, -2, 0, -0.0], [1, inf, nan, 3]])
    for length in range(len(table) + 1):
        found = xp.searchsorted(Tensor(table[:length], device), Tensor(values, device), side=side)
        assert_close(found, np.searchsorted(table[:length], values, side).astype("int64"))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_wider_than_the_tensor(device, mode):
    for size in (1, 2, 3, 4):
        x = np.arange(size * 2).reshape(size, 2)
        for widths in ([(0, 9), (0, 0)], [(7, 3), (1, 2)], [(size, size - 1), (0, 1)], 0):
            assert_close(Tensor(x, device).pad(widths, mode=mode), np.pad(x, widths, mode))
    assert Tensor.ones((0, 2), device).pad([(0, 0), (1, 3)], mode=mode).shape == (0, 6)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ii->", [(3, 3)]),
        ("iii->i", [(2, 2, 2)]),
        ("ii->i", [(0, 0)]),
        ("...->...", [()]),
        ("...i->i", [(3,)]),
        ("a...a,...->...a", [(2, 0, 1, 2), (3,)]),
        ("...AB, ...Bb -> ...Ab", [(2, 1, 2, 3), (2, 3, 1)]),
    ],
)
def test_einsum(device, equation, shapes):
    arrays = [(normal(*shape) * 5).astype("int32") for shape in shapes]
    result = ruda.einsum(equation, *(Tensor(x, device) for x in arrays))
    assert_close(result, np.einsum(equation, *arrays))


@pytest.mark.slow
def test_all_of_them_compile(backend):
    def function(x):
        padded = ruda.cummax(x.pad(1, mode="reflect"), 1).rsqrt()
        y = ruda.median(ruda.unfold(padded, 2), -1) + ruda.einsum("...ii->...", x[None])
        return x.grad((y * xp.searchsorted(x[0].sort(), y)).backward())

    x = Tensor(np.abs(normal(2, 2)), backend)
    compiled = ruda.compile(lambda x: function(x.require_grad()))
    assert_close(compiled(x), function(x.require_grad()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ruda.cummax(x, 2), ValueError, "cummax: axis 2 is out of range"),
        (lambda x: ruda.median(x[:0]), ValueError, "median: shape .* has no values"),
        (lambda x: ruda.lgamma(2.0), TypeError, "lgamma: at least one argument must be a Tensor"),
        (lambda x: ruda.unfold(x, 4), ValueError, "unfold: a window of 4 does not fit"),
        (lambda x: ruda.unfold(x, 2, 0), ValueError, "unfold: step must be at least 1"),
        (lambda x: x.pad(1, mode="mirror"), ValueError, "pad: mode must be one of"),
        (lambda x: x.pad(1, 2.0, "edge"), ValueError, "pad: mode 'edge' takes no value"),
        (lambda x: x[:0].pad(1, mode="wrap"), ValueError, r"pad: axis 0 of \(0, 3\) is empty"),
        (lambda x: x[0].mT, ValueError, "mT: needs at least two axes"),
        (lambda x: ruda.einsum("ii->i", x), ValueError, "einsum: .* 'i' is both 2 and 3"),
        (lambda x: ruda.einsum("ij->ii", x), ValueError, "einsum: .* repeats a label"),
        (lambda x: ruda.einsum("...i->i", x), ValueError, "einsum: .* needs an ellipsis too"),
        (lambda x: ruda.einsum("...ijk->...", x), ValueError, "einsum: .* one label an axis"),
        (lambda x: ruda.einsum("..->..", x), ValueError, "einsum: '..->..' does not fit"),
        (lambda x: ruda.einsum("......->...", x[None]), ValueError, "einsum: .* does not fit"),
        (lambda x: ruda.einsum("...,...->...", x, x.T), ValueError, "einsum: .* not broadcast"),
    ],
)
def test_errors(device, call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones((2, 3), device))
