"""Bad matrices and bad arguments get an error that starts with the function's name."""

import functools

import numpy as np
import pytest

import ruda
from ruda import Tensor, linalg
from ruda.linalg import LinAlgError
from tests.oracles import assert_close

SINGULAR, INDEFINITE = [[1.0, 2.0], [2.0, 4.0]], [[1.0, 2.0], [2.0, 1.0]]
OF_ONE = ("cholesky", "inv", "det", "slogdet", "qr", "lu", "eigh", "eigvalsh", "svd", "svdvals")
CALLS = {name: getattr(linalg, name) for name in (*OF_ONE, "pinv", "matrix_rank")} | {
    "solve": lambda a: linalg.solve(a, Tensor.ones(2, a.backend)),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a.ones_like(), upper=True),
    "cholesky_solve": lambda a: linalg.cholesky_solve(a, a.ones_like()),
    "matrix_power": lambda a: linalg.matrix_power(a, -2),
    "matrix_norm": functools.partial(linalg.matrix_norm, ord="nuc"),
}


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """The two report failures in different ways, so both run by default."""
    return ruda.NumpyBackend() if request.param == "cpu" else request.getfixturevalue("make_gpu")()


def batch_with(matrix):
    """Identities, except at [1, 0] and at a later place."""
    batch = np.tile(np.eye(2, dtype="float32"), (2, 3, 1, 1))
    batch[1, 0] = batch[1, 2] = matrix
    return batch


@pytest.mark.parametrize(
    ("name", "matrix", "problem"),
    [
        ("cholesky", INDEFINITE, "is not positive definite"),
        ("cholesky", SINGULAR, "is not positive definite"),
        *((name, SINGULAR, "is singular") for name in ("inv", "solve", "matrix_power")),
        ("solve_triangular", [[1, 2], [3, 0]], "is singular"),
        ("cholesky_solve", [[0, 2], [3, 1]], "is singular"),
        *((name, [[1, 0], [0, np.nan]], "has NaN or infinite values") for name in CALLS),
        ("svd", [[1, 0], [-np.inf, 1]], "has NaN or infinite values"),
    ],
)
def test_the_error_names_the_function_and_the_matrix(device, name, matrix, problem):
    with pytest.raises(LinAlgError, match=f"^{name}: the matrix {problem}"):
        CALLS[name](Tensor(matrix, device, "float32"))
    compiled = ruda.compile(CALLS[name])
    compiled(Tensor(batch_with(np.eye(2)), device))
    for function in (CALLS[name], compiled):
        with pytest.raises(LinAlgError, match=rf"^{name}: matrix \[1, 0\] of the batch {problem}"):
            function(Tensor(batch_with(matrix), device))


def test_the_place_is_one_in_the_batch_of_matrices_and_not_of_right_hand_sides(device):
    a = Tensor(batch_with(SINGULAR)[:, :1], device)
    with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[1, 0\] of"):
        linalg.solve(a, Tensor.ones((5, 2, 4, 2, 1), device))


def test_what_is_not_factored_may_be_anything(device):
    a = Tensor([[2.0, 1.0], [np.nan, 4.0]], device)
    assert linalg.solve_triangular(a, Tensor([3.0, 4.0], device), upper=True).tolist() == [1, 1]
    # As an overflowed gradient under a loss scale is.
    x = linalg.solve(Tensor.eye(2, device), Tensor([[np.inf, 1.0], [np.nan, 2.0]], device))
    assert_close(x[:, 1], np.float32([1, 2]))
    assert not x[:, 0].isfinite().any()


@pytest.mark.parametrize("name", ["qr", "lu"])
def test_factors_of_a_singular_matrix_have_values_but_no_gradient(device, name):
    x = Tensor([[0.0, 1.0], [0.0, 2.0]], ruda.Autodiff(device)).require_grad()
    restored = functools.reduce(linalg.matmul, CALLS[name](x))
    assert_close(restored.detach(), x.numpy())
    with pytest.raises(LinAlgError, match=f"^the gradient of {name}: the matrix is singular"):
        restored.backward()


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        *((name, [(3,)], {}, "at least two axes") for name in (*OF_ONE, "trace", "diagonal")),
        *((name, [(2, 3)], {}, "square") for name in ("cholesky", "inv", "det", "eigh")),
        ("solve", [(2, 2), (3,)], {}, "right-hand side"),
        ("solve", [(2, 2), ()], {}, "right-hand side"),
        ("solve", [(2, 2, 2), (3, 2, 1)], {}, "do not broadcast"),
        ("qr", [(2, 2)], {"mode": "r"}, "mode must be one of"),
        ("matrix_norm", [(2, 2)], {"ord": 3}, "ord must be one of"),
        ("vector_norm", [(2,)], {"ord": "fro"}, "ord must be a number"),
        ("vector_norm", [(2,)], {"axis": 1}, "out of range"),
        ("pinv", [(2, 2)], {"rtol": -1.0}, "rtol must be"),
        ("cross", [(2,), (2,)], {}, "size 3"),
        ("vecdot", [(2, 1), (2, 3)], {}, "differ along axis -1"),
        ("vecdot", [(2, 3), (3,)], {"axis": 0}, "differ along"),
        ("cosine_similarity", [(2, 3), (3, 3)], {}, "do not broadcast"),
        ("matvec", [(2, 3), (2,)], {}, "do not match"),
        ("outer", [(), (2,)], {}, "needs vectors"),
        ("tensordot", [(2, 3), (3, 2)], {}, "do not pair"),
        ("tensordot", [(2,), (2,)], {"axes": 2}, "do not pair"),
        ("tensordot", [(2, 2), (2, 2)], {"axes": ([0, 0], [0, 1])}, "repeat"),
    ],
)
def test_bad_arguments(name, shapes, options, message):
    tensors = [Tensor.ones(shape, ruda.NumpyBackend()) for shape in shapes]
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        getattr(linalg, name)(*tensors, **options)


@pytest.mark.parametrize("name", OF_ONE)
def test_an_array_is_no_tensor(name):
    with pytest.raises(TypeError, match=f"^{name}: expected a Tensor"):
        getattr(linalg, name)(np.eye(2))
