"""`x.at[index]` has the values of NumPy's assignment and `ufunc.at`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ruda
from ruda import Autodiff, Tensor
from tests.oracles import LAYOUTS, assert_close, check_derivatives, laid_out, normal
from tests.tensor.test_ops import Spy

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
METHODS = ["set", *UFUNCS]


def expected(x, key, method, value):
    places, result = np.arange(x.size).reshape(x.shape)[key], x.flatten()
    places, values = np.ravel(places), np.broadcast_to(value, np.shape(places)).ravel()
    if method == "set":
        for place, one in zip(places, values):
            result[place] = one
    else:
        with np.errstate(all="ignore"):
            UFUNCS[method].at(result, places, values.astype(x.dtype))
    return result.reshape(x.shape)


def check(device, x, key, method, value, layout="contiguous"):
    update = laid_out(x, device, layout).at[key]
    result = getattr(update, method)(laid_out(value, device, layout))
    assert_close(result, expected(x, key, method, value))


@st.composite
def indices(draw, shape):
    if draw(st.integers(0, 3)) == 0:
        return draw(arrays.basic_indices(shape, allow_newaxis=True))
    key = []
    for size in shape:
        place = st.integers(-size, size - 1)
        places = arrays.arrays("int64", st.sampled_from([(), (1,), (3,), (2, 1)]), elements=place)
        key += [*[None] * draw(st.booleans()), draw(places | place | st.slices(size))]
    if draw(st.booleans()):
        key.insert(draw(st.integers(0, len(key))), ...)
    return tuple(key)


@settings(max_examples=settings().max_examples * 6)
@given(data=st.data(), method=st.sampled_from(METHODS), layout=st.sampled_from(LAYOUTS))
def test_any_index_and_any_value_that_broadcasts(make_backend, data, method, layout):
    x = normal(*data.draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=4)))
    key = data.draw(indices(x.shape))
    shape = np.shape(x[key])[data.draw(st.integers(0, 2)) :]
    value = normal(*(data.draw(st.sampled_from([size, 1])) for size in shape), seed=1)
    check(make_backend(), x, key, method, value, layout)


MASKS = [
    (normal(2, 3, 4) > 0,),
    (normal(2, 3) > 0,),
    (np.zeros(2, bool),),
    (np.array(True),),
    (..., normal(3, 4) > 0),
    (slice(None, None, -1), np.array([True, False, True])),
    (0, None, np.array([True, False, True])),
    (1, slice(1, None), normal(4) > 0),
    (np.array([True, True]), slice(None), [0, 3]),
]


@pytest.mark.parametrize("key", MASKS)
def test_masks_on_the_host_and_as_tensors(device, key):
    x = normal(2, 3, 4)
    on_device = tuple(Tensor(k, device) if isinstance(k, np.ndarray) else k for k in key)
    assert_close(Tensor(x, device)[on_device], x[key], 0)
    for method in METHODS:
        for shape in [(), x[key].shape, x[key].shape[-1:]]:
            value = normal(*shape, seed=1)
            check(device, x, key, method, value)
            result = getattr(Tensor(x, device).at[on_device], method)(value)
            assert_close(result, expected(x, key, method, value))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_the_dtype_stays(device, dtype):
    x, value = np.array([0, 1, 2, 0]).astype(dtype), np.array([3, 0, 2, 1, 1]).astype(dtype)
    for method in METHODS:
        check(device, x, [1, 1, 0, 2, 1], method, value)
        check(device, x, slice(1, 3), method, value[:2])
        check(device, x, [], method, value[:0])


def test_a_wider_value_takes_the_dtype_of_the_tensor(device):
    half = Tensor([2048.0, 0.0], device, "float16").at[[0, 0]].add(Tensor([1.0, 1.0], device))
    assert_close(half, np.float16([2050, 0]), 0)
    assert Tensor.zeros(1, device, "float64").at[0].set([0.1]).item() == 0.1


@pytest.mark.parametrize("method", METHODS)
def test_an_outside_backend_has_the_same_values_and_gradients(device, method):
    x, rows = np.float32([1, 0, 2, -math.inf, 5]), [0, 0, 2, 1, 0, 2, 2, 3]
    values, results = np.float32([1, 1, 0, math.nan, 1, 3, 0, -1]), []
    for backend in Autodiff(device), Autodiff(Spy(device)):
        leaves = [Tensor(a, backend).require_grad() for a in (x, values)]
        y = getattr(leaves[0].at[rows], method)(leaves[1])
        assert_close(y, expected(x, rows, method, values))
        grads = y.backward()
        results.append([leaf.grad(grads).numpy() for leaf in leaves])
    for ours, theirs in zip(*results):
        assert_close(ours, theirs)


def gradients(backend, method, x, key, values):
    leaves = [Tensor(a, backend, "float32").require_grad() for a in (x, values)]
    grads = getattr(leaves[0].at[key], method)(leaves[1]).backward()
    return [leaf.grad(grads).tolist() for leaf in leaves]


def test_only_the_last_value_of_set_gets_the_gradient(backend):
    assert gradients(backend, "set", [1, 2, 3], [0, 2, 0], [7, 8, 9]) == [[0, 1, 0], [0, 1, 1]]
    assert gradients(backend, "set", [1, 2], [], []) == [[1, 1], []]


@pytest.mark.parametrize("has_rule", [True, False])
def test_equal_values_share_the_gradient(backend, monkeypatch, has_rule):
    if not has_rule:
        monkeypatch.delitem(ruda.autodiff.rules.RULES, ruda.functions.segments.EXTREME_ROWS)
    shares = gradients(backend, "max", [2, 0, 5], [0, 0, 0, 0, 1, 1], [2, 2, 1, 2, 3, 3])
    assert shares == [[0.25, 0, 1], [0.25, 0.25, 0, 0.25, 0.5, 0.5]]


def test_products_with_zeros(backend64):
    x, rows, values = [2, 3, 0, math.inf], [0, 1, 0, 1, 2, 1], [0, 0, 5, 0, 4, 7]
    found = gradients(backend64, "multiply", x, rows, values)
    assert found == [[0, 0, 4, 1], [10, 0, 0, 0, 0, 0]]
    arrays = np.float64(x[:3]), np.float64(values)
    check_derivatives(backend64.inner, lambda x, v: x.at[rows].multiply(v), *arrays)


def test_what_a_mask_leaves_out_reaches_no_gradient(backend):
    mask = Tensor([True, False, False], backend)
    assert gradients(backend, "multiply", [3, math.inf, math.nan], mask, 2) == [[2, 1, 1], 3]


def test_compiled_with_a_mask_and_a_scalar(backend):
    def function(x, rows, scale):
        x = x.at[x < 0].set(scale).at[:, x[0] > 1].add(1.0).at[1:].multiply(2)
        return x.at[rows].max(0.5).at[rows, 0].set(x[rows, 1]).at[rows].multiply(scale)

    compiled = ruda.compile(function)
    for seed, rows in enumerate([[0, 0], [2, 1], [1, -1]]):
        arguments = Tensor(normal(3, 4, seed=seed), backend), Tensor(rows, backend), seed + 0.25
        assert_close(compiled(*arguments), function(*arguments))


@pytest.mark.parametrize("width", [1, 37])
def test_many_rows_that_do_not_divide_evenly_among_tasks(device, width):
    height = 100_003 // width
    x, rows = normal(height, width), np.arange(2 * height) ** 2 % height
    for method in ("set", "max", "min"):
        check(device, x, rows, method, normal(len(rows), width, seed=1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.at[2].set(0), IndexError, "index 2 is out of range for size 2"),
        (lambda x: x.at[[2]].max(0).numpy(), IndexError, "at.max: index 2 is out of range"),
        (lambda x: x.at[0].add([1, 2]), ValueError, r"at.add: a value of shape \(2,\) does not"),
        (lambda x: x.at[0].set(x), ValueError, r"at.set: a value of shape \(2, 3\) does not"),
        (lambda x: x.at[0].set(0.5), TypeError, "at.set: a tensor of int8 cannot hold floats"),
        (lambda x: x.at[0].set(300), OverflowError, "at.set: 300 does not fit int8"),
        (lambda x: (x > 0).at[0].add(2), TypeError, "at.add: a tensor of bool cannot hold int"),
        (lambda x: x.at[0].min("a"), TypeError, "at.min: expected a Tensor"),
        (lambda x: x.__setitem__(0, 1), TypeError, r"x.at\[index\].set\(value\)"),
        (lambda x: x.at.__setitem__(0, 1), TypeError, r"x.at\[index\].set\(value\)"),
    ],
)
def test_errors(device, call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor.ones((2, 3), device, "int8"))


def test_a_value_is_narrowed_only_as_part_of_the_result(device):
    halves = Tensor([2.0**-10, 2.0**14, -60000.0], device, "float16")
    assert halves.at[0].multiply(2.0**17)[0].item() == 2**7
    assert halves.at[[1]].multiply([2.0**-28])[1].item() == 2**-14
    assert halves.at[2].add(7e4)[2].item() == 1e4
    small = Tensor([5, 5], device, "uint8")
    assert small.at[[0]].max(Tensor([-1], device)).tolist() == [5, 5]
    with pytest.raises(OverflowError, match="300 does not fit uint8"):
        small.at[[0]].set([300])


def test_large_integers_stay_apart_beside_floats(device):
    times = Tensor([1700000000, 1700000010, 1700000020], device)
    assert ruda.array_api.searchsorted(times, 1700000015.0).item() == 2
    assert not ruda.array_api.isin(Tensor([2**24 + 1], device), Tensor([2.0**24], device)).item()
