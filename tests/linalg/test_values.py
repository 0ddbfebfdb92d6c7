"""Sizes, dtypes and values that the table of cases does not draw."""

import math

import numpy as np
import pytest

import ruda
from ruda import Tensor, linalg
from ruda.linalg import elimination
from tests.oracles import assert_close, normal
from tests.tensor.cases_linalg import with_values

CPU = ruda.NumpyBackend(float_dtype="float64")


@pytest.mark.parametrize("lower", [False, True])
def test_a_large_triangle_reaches_lapack_in_small_blocks(lower, monkeypatch):
    sizes, solve = [], np.linalg.solve
    monkeypatch.setattr(np.linalg, "solve", lambda a, b: sizes.append(a.shape[-1]) or solve(a, b))
    a = normal(2, 131, 131, dtype="float64") / 20 + np.eye(131)
    a, b = np.tril(a) if lower else np.triu(a), normal(2, 131, 3, dtype="float64")
    assert_close(a @ elimination.substituted(a, b, lower), b)
    assert sum(sizes) == 131 and max(sizes) <= 32


@pytest.mark.parametrize("shape", [(2, 75, 75), (90, 41), (41, 90)])
def test_lu_of_large_matrices_some_of_whose_columns_are_zero(shape):
    a = normal(*shape, dtype="float64")
    a[..., [0, 20]] = 0
    packed, rows = elimination.packed_lu(a)
    size = min(shape[-2:])
    lower = np.tril(packed[..., :size], -1) + np.eye(shape[-2], size)
    assert_close(lower @ np.triu(packed[..., :size, :]), np.take_along_axis(a, rows[..., None], -2))
    assert np.abs(lower).max() == 1


def test_a_matrix_that_many_systems_share_is_factored_once(monkeypatch):
    seen, solve = [], np.linalg.solve
    monkeypatch.setattr(np.linalg, "solve", lambda a, b: seen.append(a.shape) or solve(a, b))
    a, b = with_values((2, 1), 2, 2), normal(3, 1, 2, 2, 1, dtype="float64")
    assert_close(linalg.solve(Tensor(a, CPU), Tensor(b, CPU)), solve(a, b))
    assert seen == [(2, 1, 2, 2)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int32"])
@pytest.mark.parametrize(
    "name",
    ["cholesky", "inv", "det", "slogdet", "qr", "lu", "eigh", "svd", "pinv", "vector_norm"],
)
def test_half_precision_and_integers_are_computed_in_float32(device, name, dtype):
    x, function = Tensor([[400, 3], [3, 2]], device, dtype), getattr(linalg, name)
    results = [y if isinstance(y, tuple) else [y] for y in map(function, (x, x.astype("float32")))]
    for ours, wide in zip(*results):
        assert_close(ours, wide.astype("float32" if dtype == "int32" else dtype), 0)


def test_products_of_integers_are_exact_integers(device):
    array = np.int32([[1, 1], [1, 0]])
    x = Tensor(array, device)
    assert_close(linalg.matrix_power(x, 45), np.linalg.matrix_power(array, 45))
    assert_close(linalg.matrix_power(x, 0), np.eye(2, dtype="int32"))
    assert_close(linalg.matrix_power(x, -1), np.float32([[0, 1], [1, -1]]))
    assert_close(linalg.vecdot(x, x), np.int32([2, 1]))
    assert_close(linalg.tensordot(x, x), np.int32(3))
    assert_close(linalg.trace(x), np.int64(1))
    assert_close(linalg.trace(x, dtype="int8"), np.int8(1))


def test_the_results_have_the_standards_fields():
    x = Tensor.eye(2, CPU)
    fields = [
        function(x)._fields for function in (linalg.eigh, linalg.qr, linalg.slogdet, linalg.svd)
    ]
    assert fields == [
        ("eigenvalues", "eigenvectors"),
        ("Q", "R"),
        ("sign", "logabsdet"),
        ("U", "S", "Vh"),
    ]


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (0, 3, 2)])
def test_complete_factors_of_empty_matrices(device, shape):
    array = np.zeros(shape, "float32")
    ours = (*linalg.svd(Tensor(array, device)), *linalg.qr(Tensor(array, device), mode="complete"))
    for result, expected in zip(ours, (*np.linalg.svd(array), *np.linalg.qr(array, "complete"))):
        assert_close(result, expected)


@pytest.mark.parametrize("order", [0, 0.5, 1, 2, 7, math.inf, -1, -7, -math.inf])
def test_norms_of_extreme_values(device, order):
    rows = np.float32(
        [[3e30, 4e30], [3e-30, 4e-30], [0, 1], [np.inf, 2], [np.inf] * 2, [np.nan, 1]]
    )
    with np.errstate(all="ignore"):
        expected = np.linalg.vector_norm(rows.astype("float64"), axis=1, ord=order)
    ours = linalg.vector_norm(Tensor(rows, device), axis=1, ord=order)
    np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-5)
    empty = linalg.vector_norm(Tensor.zeros(0, device), ord=order)
    assert empty.item() == (math.inf if order < 0 else 0)


def test_the_rank_with_a_tolerance_for_each_matrix(device):
    x = Tensor(with_values((3,), 3, 3, (1, 0.1, 0)), device)
    assert linalg.matrix_rank(x).tolist() == [2, 2, 2]
    assert linalg.matrix_rank(x, rtol=Tensor([0.01, 0.5, 2], device)).tolist() == [2, 1, 0]
    assert ruda.compile(linalg.matrix_rank)(x, rtol=0.5).tolist() == [1, 1, 1]
    assert linalg.matrix_rank(x * 0).tolist() == [0, 0, 0]
    assert not linalg.pinv(x * 0).any()


def test_a_zero_vector_stays_zero_when_it_is_normalized(device):
    x = Tensor([[0, 0], [3e4, 4e4]], device, "float16")
    assert_close(linalg.vector_normalize(x), np.float16([[0, 0], [0.6, 0.8]]))
    assert_close(linalg.cosine_similarity(x, x[1]), np.float16([0, 1]))
