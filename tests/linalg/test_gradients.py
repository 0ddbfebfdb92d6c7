"""Gradients where the textbook formulas divide by zero, and those that PyTorch does not have."""

import itertools
import math

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, Tensor, linalg
from ruda.linalg import solves
from tests.oracles import assert_close, check_derivatives, normal
from tests.tensor.cases import seeded_call
from tests.tensor.cases_linalg import with_values


@pytest.fixture
def device64(backend64):
    return backend64.inner


def gradient(function, array, backend):
    x = Tensor(array, backend).require_grad()
    return x.grad(function(x).backward()).numpy()


def projector(columns):
    return columns @ linalg.matrix_transpose(columns)


def det_by_permutations(x):
    total, size = 0.0, x.shape[-1]
    for order in itertools.permutations(range(size)):
        sign = (-1.0) ** sum(a > b for a, b in itertools.combinations(order, 2))
        total = total + math.prod((x[row, at] for row, at in enumerate(order)), start=sign)
    return total


@pytest.mark.parametrize("values", [(1, 1, 1, 1), (2, 1, 3, 0), (2, 1, 1e-13, 0), (0, 0, 0, 0)])
def test_every_derivative_of_det_at_every_rank(device64, values):
    def derivatives(function, array):
        backend = device64
        for _ in range(4):
            backend = Autodiff(backend)
        x = Tensor(array, backend).require_grad()
        y = function(x)
        for order in range(4):
            grad = x.grad(y.backward())
            yield grad.numpy()
            x, y = x.inner(), (grad * normal(4, 4, dtype="float64", seed=order)).sum()

    for array in (with_values((), 4, 4, values), np.diag(values) * 1.0):
        pairs = zip(derivatives(linalg.det, array), derivatives(det_by_permutations, array))
        for ours, expected in pairs:
            assert_close(ours, expected)


def test_small_cofactors_keep_their_digits(backend):
    cofactors = gradient(linalg.det, np.diag([1e-12, 1, 1e12]), backend)
    np.testing.assert_allclose(cofactors, np.diag([1e12, 1, 1e-12]), rtol=1e-6)


def test_a_regular_matrix_makes_no_nan_on_the_way(backend):
    def loss(x):
        return (
            linalg.slogdet(x)[1] + linalg.det(x) + (linalg.svd(x).S + linalg.eigh(x)[1]).sum() * 0
        )

    with ruda.detect_nan():
        assert_close(gradient(loss, np.eye(2), backend), 2 * np.eye(2, dtype="float32"))


def test_a_singular_matrix_has_a_determinant_and_spoils_no_other(backend):
    batch = np.float32([[[1, 2], [2, 4]], [[0, 2], [1, 0]]])
    sign, logabsdet = linalg.slogdet(Tensor(batch, backend))
    assert (sign.tolist(), logabsdet[0].item()) == ([0, -1], -math.inf)
    assert_close(linalg.det(Tensor(batch, backend)), np.float32([0, -2]))
    expected = np.float32([[[0, 0], [0, 0]], [[0, 0.5], [1, 0]]])
    assert_close(gradient(lambda x: linalg.slogdet(x)[1][1], batch, backend), expected)
    expected[0] = np.nan
    assert_close(gradient(lambda x: linalg.slogdet(x)[1], batch, backend), expected)


@pytest.mark.parametrize(
    ("values", "function"),
    [
        ((1, 1, 1, 1), lambda x: linalg.eigvalsh(x).exp().sum()),
        ((0, 0, 0, 0), lambda x: linalg.eigh(x).eigenvalues.exp().sum()),
        ((0, 0, 0, 2), lambda x: projector(linalg.eigh(x).eigenvectors[:, -1:])),
    ],
)
def test_repeated_eigenvalues(device64, values, function):
    for array in (with_values((), 4, 4, values, is_symmetric=True), np.diag(values) * 1.0):
        check_derivatives(device64, function, array, order=1)


def polar_factor(x):
    u, _, vh = linalg.svd(x, full_matrices=False)
    return u @ vh


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5)])
@pytest.mark.parametrize(
    ("values", "function"),
    [
        ((1, 1, 1), lambda x: linalg.matrix_norm(x, ord="nuc")),
        ((2, 0, 0), lambda x: (linalg.svd(x).S ** 2).sum()),
        ((2, 0, 0), lambda x: projector(linalg.svd(x).U[:, :1])),
    ],
)
def test_repeated_and_zero_singular_values(device64, shape, values, function):
    for array in (with_values((), *shape, values), np.eye(*shape) * np.resize(values, shape[1])):
        check_derivatives(device64, function, array, order=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: projector(linalg.svd(x).U[..., 2:]),
        lambda x: projector(linalg.svd(x.swapaxes(1, 2)).Vh[:, 2:].swapaxes(1, 2)),
        lambda x: projector(linalg.qr(x, mode="complete").Q[..., 2:]),
        lambda x: linalg.matmul(*linalg.qr(x, mode="complete")),
    ],
)
def test_the_columns_that_complete_a_basis(device64, function):
    check_derivatives(device64, function, with_values((2,), 4, 2))


@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5)])
def test_pinv_where_the_svd_is_not_smooth_and_where_it_drops_values(device64, shape):
    check_derivatives(device64, linalg.pinv, with_values((), *shape, (1, 1, 1)))
    truncated = with_values((), *shape, (2, 1, 0.3))
    check_derivatives(device64, lambda x: linalg.pinv(x, rtol=0.25), truncated)
    factors = normal(shape[0], 2), normal(2, shape[1], seed=1)  # of a constant rank
    check_derivatives(device64, lambda a, b: linalg.pinv(a @ b), *factors)


@pytest.mark.parametrize("order", [0.5, 1, 1.5, 2, 3, math.inf, -1, -math.inf])
def test_zeros_in_a_norm_get_no_gradient(backend, order):
    rows = np.float32([[0, 0, 0], [0, -2, 0]])
    expected = np.sign(rows) * np.float32(order > 0)
    assert_close(
        gradient(lambda x: linalg.vector_norm(x, axis=1, ord=order), rows, backend), expected
    )


@pytest.mark.parametrize(
    "name",
    ["cholesky", "solve", "inv", "det", "qr", "lu", "eigvalsh", "pinv", "matrix_power"],
)
def test_autocast_rounds_no_product_of_the_value_or_the_gradient(device, name):
    for seed in range(3):
        function, _, arrays = seeded_call(name, seed)

        def results(backend, function=function, arrays=arrays):
            leaves = [Tensor(x, backend).require_grad() for x in arrays]
            y = function(*leaves)
            grads = y.backward(gradient=normal(*y.shape))
            return [y.numpy(), *(x.grad(grads) for x in leaves)]

        for ours, exact in zip(*map(results, map(Autodiff, (Autocast(device, "float16"), device)))):
            assert_close(ours, exact)


def test_a_compiled_gradient_equals_the_eager_one(backend):
    def loss_gradient(x):
        x = x.require_grad()
        gram = projector(x) + Tensor.eye(3, x.backend)
        loss = linalg.cholesky_solve(linalg.cholesky(gram), x).sum() + linalg.det(gram).sum()
        return x.grad((loss + (polar_factor(x) * x).sum()).backward())

    compiled = ruda.compile(loss_gradient)
    for seed in range(2):
        array = normal(2, 3, 2, seed=seed)
        assert_close(compiled(Tensor(array, backend)), loss_gradient(Tensor(array, backend)))


def from_eigh(x):
    values, vectors = linalg.eigh(x)
    return (vectors * values) @ vectors.T


def from_svd(x):
    u, s, vh = linalg.svd(x, full_matrices=False)
    return (u * s) @ vh


@pytest.mark.parametrize(
    ("function", "array"),
    [
        (from_eigh, np.eye(2)),
        (from_eigh, np.diag([0.0, 0.0, 1.0])),
        (from_svd, np.eye(2)),
        (polar_factor, np.eye(2)),
        (lambda x: projector(linalg.eigh(x)[1] * linalg.eigvalsh(x)), np.eye(2)),
        (from_svd, np.eye(3, 2) * [1, 0]),
    ],
)
def test_a_derivative_that_would_lack_a_term_at_a_tie_is_nan(backend64, function, array):
    x = Tensor(array, backend64.inner)
    assert np.isnan(gradient(function, array, backend64)).all()
    assert ruda.jvp(function, (x,), (x.ones_like(),))[1].isnan().any()


def test_the_largest_value_and_its_vector_do_not_mind_a_tie_among_the_rest(device64):
    def leading(x):
        values, vectors = linalg.eigh(x)
        return projector(vectors[:, -1:]) * values[-1]

    x, direction = Tensor(np.diag([0.0, 0.0, 2.0]), device64), normal(3, 3, dtype="float64")
    check_derivatives(device64, leading, x.numpy(), order=1)
    slope = (leading(x + direction * 1e-6) - leading(x - direction * 1e-6)) / 2e-6
    assert_close(ruda.jvp(leading, (x,), (direction,))[1], slope, 1e-6)


@pytest.mark.parametrize("values_of", [linalg.eigvalsh, linalg.svdvals])
@pytest.mark.parametrize("array", [np.eye(2), np.zeros((2, 2))])
def test_a_second_derivative_at_a_tie_is_nan(backend64, values_of, array):
    slope = ruda.grad(lambda x: (values_of(x) ** 2).sum())
    assert_close(slope(Tensor(array, backend64)), 2 * array)
    assert np.isnan(gradient(lambda x: slope(x)[0, 1], array, backend64)).any()


@pytest.mark.parametrize("function", [lambda x: linalg.eigh(x)[1] ** 2, polar_factor])
def test_small_values_beside_a_large_one_are_distinct_in_float32(backend, backend64, function):
    array = np.array([[1e7, 0, 0], [0, 1, 0.3], [0, -0.5, 2]])
    narrow, wide = (gradient(lambda x: function(x)[1, 1], array, b) for b in (backend, backend64))
    assert np.abs(wide).max() > 0.01
    assert_close(narrow, wide.astype("float32"))


def test_vmap_factors_a_shared_matrix_once(device64, monkeypatch):
    seen, solve = [], solves.SOLVE.compute
    monkeypatch.setattr(
        solves.SOLVE,
        "compute",
        lambda xp, a, b, **how: seen.append(a.shape) or solve(xp, a, b, **how),
    )
    a, b = normal(2, 3, 3, dtype="float64"), normal(5, 2, 3, 4, dtype="float64")
    found = ruda.vmap(lambda b: linalg.solve(Tensor(a, device64), b))(Tensor(b, device64))
    assert_close(found, np.linalg.solve(a, b), 1e-9)
    assert seen == [(2, 3, 3)]


@pytest.mark.parametrize("seed", range(8))
def test_a_tie_far_below_the_largest_value_is_seen_in_float32(backend, seed):
    rows = normal(2, 4, dtype="float64", seed=seed)
    array, weights = rows.T @ rows + 0.01 * np.eye(4), normal(4, 4)
    for vectors in (lambda x: linalg.eigh(x)[1][:, :2], lambda x: linalg.svd(x).U[:, 2:]):
        slope = gradient(lambda x, of=vectors: projector(of(x)) * weights, array, backend)
        assert np.isnan(slope).all()


def test_many_close_values_are_no_tie_in_float32(backend, backend64):
    def root(x):
        values, vectors = linalg.eigh(x)
        return (vectors * values.sqrt()) @ vectors.T

    array = with_values((), 100, 100, np.logspace(-4, 0, 100), is_symmetric=True)
    wide = gradient(root, array.astype("float32"), backend64)
    assert_close(gradient(root, array, backend), wide.astype("float32"), 1e-3)
