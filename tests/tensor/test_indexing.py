"""Indexing follows NumPy's rules, and its gradient adds up where elements repeat."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ruda
from ruda import Tensor
from tests.oracles import LAYOUTS, assert_close, laid_out, normal


def check(backend, x, key, layout="contiguous"):
    leaf = laid_out(x, backend, layout).require_grad()
    picked = leaf[key]
    assert_close(picked, x[key], 0)
    weights, expected = normal(*picked.shape, seed=1), np.zeros(x.size, x.dtype)
    np.add.at(expected, np.arange(x.size).reshape(x.shape)[key], weights)
    assert_close(leaf.grad((picked * weights).backward()), expected.reshape(x.shape))


@settings(max_examples=settings().max_examples * 10)
@given(data=st.data(), layout=st.sampled_from(LAYOUTS))
def test_basic_indices(make_backend, data, layout):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    check(ruda.Autodiff(make_backend()), normal(*shape), key, layout)


@settings(max_examples=settings().max_examples * 10)
@given(data=st.data(), layout=st.sampled_from(LAYOUTS))
def test_arrays_among_slices_integers_and_new_axes(make_backend, data, layout):
    shape, key = data.draw(arrays.array_shapes(max_dims=4, max_side=4)), []
    for size in shape:
        place = st.integers(-size, size - 1)
        places = arrays.arrays("int64", st.sampled_from([(), (1,), (3,), (2, 1)]), elements=place)
        key += [*[None] * data.draw(st.booleans()), data.draw(places | place | st.slices(size))]
    if data.draw(st.booleans()):
        key.insert(data.draw(st.integers(0, len(key))), ...)
    check(ruda.Autodiff(make_backend()), normal(*shape), tuple(key), layout)


@pytest.mark.parametrize(
    "key",
    [
        normal(2, 3, 4) > 0,
        normal(2, 3) > 0,
        np.zeros(2, bool),
        (..., normal(3, 4) > 0),
        (0, None, [True, False, True]),
        ([True, True], slice(None), [0, 3]),
        [],
        (slice(None), []),
        (np.int8(-1), range(2)),
    ],
)
def test_masks_and_lists(backend, key):
    check(backend, normal(2, 3, 4), key)


@pytest.mark.parametrize("rows", [5, 40_000])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_indices_of_any_integer_dtype_are_checked(backend, dtype, rows):
    table = Tensor(normal(5, 2), backend)
    indices = np.arange(rows).astype("int64") % 5
    assert_close(table[Tensor(indices, backend, dtype)], normal(5, 2)[indices], 0)
    indices[-1] = 5
    with pytest.raises(IndexError, match="index 5 is out of range for size 5"):
        table[Tensor(indices, backend, dtype)].numpy()


def test_a_mask_may_be_a_tensor(backend):
    x = Tensor([1.0, -2.0, 3.0], backend)
    assert x[x > 0].tolist() == [1, 3]


def test_gather_broadcasts_like_take_along_axis(backend):
    x, indices = normal(3, 4), np.array([[-1, 0]])
    assert_close(Tensor(x, backend).gather(indices, 1), np.take_along_axis(x, indices, 1), 0)
    added = Tensor.zeros((2, 3), backend).scatter_add([[2, 2]], 1.5)
    assert added.tolist() == [[0, 0, 3], [0, 0, 3]]
