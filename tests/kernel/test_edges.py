"""Kernels where one task, block or run ends and the next begins, against NumPy.

Small tensors are one task and one block, and so reach none of these edges. The values are small
integers, on which every order of a sum is exact.
"""

import numpy as np
import pytest

from ruda import NumpyBackend, Tensor
from ruda.tensor import ops
from ruda.tensor.dispatch import apply
from ruda.tensor.linalg import contract
from tests.oracles import assert_close


def integers(*shape):
    return np.random.default_rng(len(shape)).integers(1, 4, shape).astype("float32")


def in_one_plan(device, function, *arrays):
    tensors = [Tensor(x, device, x.dtype) for x in arrays]
    return device._fuse(lambda *xs: [function(*xs)])(*tensors)[0]


@pytest.mark.parametrize("width", [37, 211])
def test_rows_that_do_not_divide_evenly_among_tasks(device, width):
    table, values = integers(3001, width), integers(4001, width)
    rows = np.arange(4001) * 7 % 3001
    assert_close(in_one_plan(device, lambda x, at: x[at], table, rows), table[rows], 0)

    def add_rows(x, at):
        return apply(ops.ADD_ROWS, x, at, shape=table.shape)

    sums = np.zeros_like(table)
    np.add.at(sums, rows, values)
    assert_close(in_one_plan(device, add_rows, values, rows), sums, 0)


@pytest.mark.parametrize("index", [-6, 5])
def test_an_index_just_out_of_range(device, index):
    table, ends = integers(5, 3), np.array([-5, -1, 0, 4])
    assert_close(in_one_plan(device, lambda x, at: x[at], table, ends), table[ends], 0)
    with pytest.raises(IndexError, match=f"index {index} is out of range for size 5"):
        in_one_plan(device, lambda x, at: x[at], table, np.append(ends, index)).numpy()


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("abck,kn->abcn", (7, 12, 14, 6), (5, 19)),  # several blocks of rows
        ("mabc,abcn->mn", (5, 7, 12, 14), (6, 11, 13, 19)),  # and of the depth
    ],
)
def test_a_product_whose_blocks_begin_inside_axes_with_gaps(device, equation, left, right):
    a, b, inner = integers(*left), integers(*right), (slice(-1),) * 4
    result = in_one_plan(device, lambda a, b: contract(equation, a[inner], b), a, b)
    assert_close(result, np.einsum(equation, a[inner], b), 0)


@pytest.mark.parametrize("depth", [300, 5003])  # blocks of one task, and partial sums of several
def test_a_long_product_adds_its_bias_once(device, depth):
    a, b, bias = integers(7, depth), integers(depth, 19), integers(19)
    result = in_one_plan(device, lambda *xs: contract("mk,kn->mn", *xs), a, b, bias)
    assert_close(result, a @ b + bias, 0)


@pytest.mark.parametrize("in_numpy", [False, True])
def test_positions_go_on_from_one_block_to_the_next(monkeypatch, in_numpy):
    if in_numpy:
        monkeypatch.setenv("RUDA_JIT", "0")
    x = np.ones((3, 100_003), "int64")

    def function(x):
        return x + Tensor.arange(x.size, x.backend).reshape(x.shape)

    assert_close(in_one_plan(NumpyBackend(), function, x), x.cumsum().reshape(x.shape), 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_cpu_adds_float32_up_in_float64(axis):
    x = np.ones((50, 50), "float32")
    x[0], x[:, 0] = 2**24, 2**24  # to which float32 cannot add a 1
    result = in_one_plan(NumpyBackend(), lambda x: x.sum(axis), x)
    assert_close(result, x.sum(axis, "float64").astype("float32"), 0)
