"""What the functions share: checks of their arguments, and small steps on batches of matrices."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..tensor import Tensor, dispatch, ops, shapes, where
from ..tensor.dtypes import FLOAT64, DType
from ..tensor.library import LibraryOp


def expect_matrices(name: str, x: Tensor, square: bool = False) -> Tensor:
    if dispatch.expect_tensor(name, x).ndim < 2:
        raise ValueError(f"{name}: needs at least two axes, got shape {x.shape}")
    if square and x.shape[-1] != x.shape[-2]:
        raise ValueError(f"{name}: needs square matrices, got shape {x.shape}")
    return x


def widened(name: str, x: Tensor, square: bool = False) -> tuple[Tensor, DType]:
    """The matrices in float32 or float64, and the dtype of the result."""
    return expect_matrices(name, x, square)._precise()


def one_dtype(name: str, x1: Tensor, x2: Tensor) -> list[Tensor]:
    return dispatch.promoted(name, [dispatch.expect_tensor(name, x) for x in (x1, x2)])


def paired_vectors(name: str, x1: Tensor, x2: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Both in one dtype, with `axis` last. The other axes broadcast, and it does not."""
    a, b = one_dtype(name, x1, x2)
    shape = shapes.broadcast(name, a.shape, b.shape)
    axis = shapes.axis_of(name, axis, shape) - len(shape)
    if min(a.ndim, b.ndim) < -axis or a.shape[axis] != b.shape[axis]:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} differ along axis {axis}")
    return a.moveaxis(axis, -1), b.moveaxis(axis, -1)


def symmetric_part(x: Tensor) -> Tensor:
    return x * 0.5 + x.mT * 0.5


def identity(like: Tensor) -> Tensor:
    """One identity matrix with as many rows and columns as those of `like`."""
    rows, columns = (Tensor.arange(size, like.backend) for size in like.shape[-2:])
    return (rows[:, None] == columns).astype(like.dtype)


def product(*factors: Tensor) -> Tensor:
    """The matrix product from left to right, which `Autocast` does not narrow.

    A gradient of a factorization is a small difference of large products. In half precision it
    would have no correct digit. float64 is the dtype that `Autocast` leaves alone.
    """
    factors = tuple(dispatch.promoted("matmul", factors))
    dtype = factors[0].dtype
    if factors[0].backend._dtype_for(ops.CONTRACT, dtype) != dtype:
        factors = tuple(x.astype(FLOAT64) for x in factors)
    return functools.reduce(Tensor.__matmul__, factors).astype(dtype)


def dot_products(a: Tensor, b: Tensor) -> Tensor:
    """Along the last axis. A matrix product is slower, but does not store the terms."""
    if math.prod(shapes.broadcast("vecdot", a.shape, b.shape)) <= max(a.size, b.size):
        return (a * b).sum(-1)
    return product(a[..., None, :], b[..., None])[..., 0, 0]


def leading_columns(basis: Tensor, grad: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first columns of an orthogonal basis, and their gradient with that of the others in it.

    The others only complete the basis. They are taken to turn no more than they must in order to
    stay orthogonal to the first, which is right for a loss that depends only on their span.
    """
    if basis.shape[-1] == count:
        return basis, grad
    first, others = basis[..., :count], basis[..., count:]
    return first, grad[..., :count] - product(others, product(grad[..., count:].mT, first))


def epsilon_of(x: Tensor) -> float:
    return float(np.finfo(x.dtype).eps)


def divided_unless(is_left_out: Tensor, x: Tensor | float, divisor: Tensor) -> Tensor:
    """x / divisor, or 0. What is left out adds no NaN to a gradient."""
    return where(is_left_out, 0.0, x / where(is_left_out, 1.0, divisor))


def gradient_carrier(name: str, pullback: Callable[..., Sequence[Tensor | None]]) -> LibraryOp:
    """An op that returns its first input, which was computed from detached copies of the others.

    It is for a function that is smooth where the SVD, from which it is computed, is not.
    """
    return LibraryOp(
        name,
        lambda xp, value, *inputs: [value],
        lambda value, *inputs: [(value.shape, value.dtype)],
        pullback,
        runs_on_gpu=True,
    )
