"""Linear systems, and inverses.

The ops here and in the other files take the attribute `name`, with which their errors start.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Literal

import numpy as np

from ..kernel.cuda import gpu
from ..tensor import Tensor, dtypes, shapes, where
from ..tensor.dispatch import apply
from ..tensor.library import LibraryOp
from ..tensor.protocol import Array
from .elimination import substituted
from .failures import guarded
from .matrices import expect_matrices, identity, one_dtype, product, widened

# A triangular matrix has zeros in its other triangle.
Structure = Literal["general", "lower", "upper"]
_TRANSPOSED: dict[Structure, Structure] = {"general": "general", "lower": "upper", "upper": "lower"}


def _solve(xp: ModuleType, a: Array, b: Array, name: str, structure: Structure) -> list[Array]:
    def triangular(a: Array, b: Array) -> Array:
        if not a.diagonal(0, -2, -1).all():
            raise np.linalg.LinAlgError
        routine = substituted if xp is np else gpu.extensions().scipy.linalg.solve_triangular
        return routine(a, b, lower=structure == "lower")

    function = xp.linalg.solve if structure == "general" else triangular
    return [guarded(xp, name, "is singular", function, a, b)]


def _solve_pullback(
    grads: Sequence[Tensor],
    results: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    name: str,
    structure: Structure,
) -> list[Tensor]:
    for_b = solve_left(name, a.mT, grads[0], _TRANSPOSED[structure])
    return [product(-for_b, results[0].mT), for_b]


def _inv_pullback(
    grads: Sequence[Tensor], results: Sequence[Tensor], a: Tensor, name: str
) -> list[Tensor]:
    return [-product(results[0].mT, grads[0], results[0].mT)]


SOLVE = LibraryOp(
    "solve", _solve, lambda a, b, **_: [(b.shape, b.dtype)], _solve_pullback, runs_on_gpu=True
)
INV = LibraryOp(
    "inv",
    lambda xp, a, name: [guarded(xp, name, "is singular", xp.linalg.inv, a)],
    lambda a, name: [(a.shape, a.dtype)],
    _inv_pullback,
    runs_on_gpu=True,
)


def solve_left(name: str, a: Tensor, b: Tensor, structure: Structure) -> Tensor:
    """a⁻¹·b, for matrices with the same batch and dtype."""
    return apply(SOLVE, a, b, name=name, structure=structure)


def solve_right(name: str, b: Tensor, a: Tensor, structure: Structure) -> Tensor:
    """b·a⁻¹"""
    return solve_left(name, a.mT, b.mT, _TRANSPOSED[structure]).mT


def _solution(
    name: str, x1: Tensor, x2: Tensor, solver: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """What `solver` gives for checked and widened matrices with one batch.

    The right-hand sides that share a matrix become its columns, so that it is factored once.
    """
    x1, x2 = one_dtype(name, x1, x2)
    (a, dtype), (b, _) = widened(name, x1, square=True), x2._precise()
    b = b[:, None] if b.ndim == 1 else b
    if b.ndim == 0 or b.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"{name}: matrices of shape {a.shape} need a right-hand side of shape "
            f"({a.shape[-1]},) or (..., {a.shape[-1]}, k), got {x2.shape}"
        )
    batch = shapes.broadcast(name, a.shape[:-2], b.shape[:-2])
    own, rank = (1,) * (b.ndim - a.ndim) + a.shape[:-2], len(batch)
    shared = tuple(axis for axis in range(rank) if own[axis] != batch[axis])
    order = [*(axis for axis in range(rank + 1) if axis not in shared), *shared, rank + 1]
    moved = b.broadcast_to(*batch, *b.shape[-2:]).transpose(order)
    columns = b.shape[-1] * math.prod(batch[axis] for axis in shared)
    x = solver(a, moved.reshape(*a.shape[:-1], columns)).reshape(moved.shape)
    x = x.transpose([order.index(axis) for axis in range(rank + 2)]).astype(dtype)
    return x[..., 0] if x2.ndim == 1 else x


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The x of `x1 @ x = x2`, for `x1` of shape [..., n, n].

    `x2` is one vector [n], or matrices [..., n, k] whose batch broadcasts with that of `x1`.
    """
    return _solution("solve", x1, x2, functools.partial(solve_left, "solve", structure="general"))


def solve_triangular(
    x1: Tensor, x2: Tensor, /, *, upper: bool, unit_diagonal: bool = False
) -> Tensor:
    """`solve` by substitution, which reads only the upper or the lower triangle of `x1`.

    With `unit_diagonal`, the diagonal is taken to be all ones.
    """

    def solver(a: Tensor, b: Tensor) -> Tensor:
        a = a.triu() if upper else a.tril()
        a = where(identity(a) == 1, 1.0, a) if unit_diagonal else a
        return solve_left("solve_triangular", a, b, "upper" if upper else "lower")

    return _solution("solve_triangular", x1, x2, solver)


def cholesky_solve(x1: Tensor, x2: Tensor, /, *, upper: bool = False) -> Tensor:
    """`solve(a, x2)`, where `x1` is `cholesky(a, upper=upper)`."""

    def solver(factor: Tensor, b: Tensor) -> Tensor:
        lower = (factor.mT if upper else factor).tril()
        halfway = solve_left("cholesky_solve", lower, b, "lower")
        return solve_left("cholesky_solve", lower.mT, halfway, "upper")

    return _solution("cholesky_solve", x1, x2, solver)


def inv(x: Tensor, /) -> Tensor:
    """The inverse of each square matrix. To multiply by it, `solve` is faster and more exact."""
    a, dtype = widened("inv", x, square=True)
    return apply(INV, a, name="inv").astype(dtype)


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Each square matrix multiplied by itself `n` times, or its inverse `-n` times.

    Integers stay integers unless `n` is negative.
    """
    name, (n,) = "matrix_power", shapes.integers("matrix_power", [n])
    stays_integer = dtypes.is_integer(expect_matrices(name, x, square=True).dtype) and n >= 0
    base, dtype = (x, x.dtype) if stays_integer else x._precise()
    if n == 0:
        return identity(base).astype(dtype).broadcast_to(x.shape)
    base = result = apply(INV, base, name=name) if n < 0 else base
    for bit in f"{abs(n):b}"[1:]:
        result = product(result, result, base) if bit == "1" else product(result, result)
    return result.astype(dtype)
