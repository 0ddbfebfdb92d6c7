"""Eigenvalues of symmetric matrices, and singular values, with their vectors.

The vectors of a repeated value are any basis of their span, and have no derivative. A loss of them
may have one, but it then takes the derivative of their weights, which a pullback is not given. So
the gradient is NaN if such a vector is used, and is right if only the others are.
"""

import functools
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from ..tensor import Tensor, concat, maximum, where
from ..tensor.dispatch import apply, apply_all
from ..tensor.library import Form, LibraryOp
from ..tensor.protocol import Array
from .failures import guarded
from .matrices import (
    divided_unless,
    epsilon_of,
    leading_columns,
    product,
    symmetric_part,
    widened,
)

# Rounding moves a value by so many epsilons of the elements that it comes from, and LAPACK by so
# many of float64's epsilons of the largest value.
_OWN_EPSILONS, _LAPACK_EPSILONS = 2, 8
_NO_CONVERGENCE = "makes the iteration fail to converge"


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _noise(a: Tensor, u: Tensor, values: Tensor, v: Tensor) -> Tensor:
    """How far rounding may have moved each value uᵀ·a·v, as a row. A small value is exact if it
    comes from small elements, and is not if it comes from large ones that cancel."""
    a, u, v, sizes = a.detach(), u.detach(), v.detach(), values.detach().abs()[..., None, :]
    peak = sizes.max(-1, keepdims=True)
    squares = product(divided_unless(peak == 0.0, a, peak) ** 2, v * v) * (u * u)
    own = maximum(sizes, squares.sum(-2, keepdims=True).sqrt() * peak)
    lapack = peak * (_LAPACK_EPSILONS * sys.float_info.epsilon)
    return own * (_OWN_EPSILONS * epsilon_of(values)) + lapack


def _is_zero(gap: Tensor, noise: Tensor) -> Tensor:
    """For the sum or difference of each two values, or for a row of the values themselves."""
    return gap.abs() <= (noise + noise.mT if gap.shape[-2] > 1 else noise)


def _over_gap(x: Tensor, gap: Tensor, noise: Tensor) -> Tensor:
    return divided_unless(_is_zero(gap, noise), x, gap)


def _is_repeated(gaps: Tensor, noise: Tensor) -> Tensor:
    """For each value, as a row."""
    return _is_zero(gaps, noise).sum(-2, keepdims=True) > 1


def _nan_if_unknown(
    is_repeated: Tensor, values: Tensor, for_values: Tensor | None, for_vectors: Tensor | None
) -> Tensor:
    """For each matrix 0, or NaN if the loss may depend on the vector of a repeated value.

    Its own derivative is NaN there, for second derivatives and for the tangents of those vectors.
    """

    def zero(x: Tensor) -> Tensor:
        roots = where(is_repeated, x * 0.0, 1.0).sqrt()
        return where(is_repeated, roots, 0.0).sum((-2, -1), keepdims=True)

    if for_vectors is None:
        return zero(values[..., None, :])
    is_used = for_vectors != 0.0
    if for_values is not None:  # a value of 0 hides its vector in V·Λ·Vᵀ
        is_used = is_used | (for_values[..., None, :] != 0.0)
    is_unknown = (is_repeated & is_used).any((-2, -1), keepdims=True)
    return where(is_unknown, math.nan, zero(values[..., None, :]) + zero(for_vectors))


def _turning(basis: Tensor, grad: Tensor) -> Tensor:
    """The gradient for a rotation of each column of `basis` towards each other one."""
    inner = product(basis.mT, grad)
    return (inner - inner.mT) * 0.5


def _eigh_pullback(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], a: Tensor, name: str
) -> list[Tensor]:
    (for_values, for_vectors), (values, vectors) = grads, results
    left = vectors.zeros_like() if for_values is None else vectors * for_values[..., None, :]
    if not a.size:
        return [left]
    gaps, noise = values[..., None, :] - values[..., :, None], _noise(a, vectors, values, vectors)
    left = left + _nan_if_unknown(_is_repeated(gaps, noise), values, for_values, for_vectors)
    if for_vectors is not None:
        left = left + product(vectors, _over_gap(_turning(vectors, for_vectors), gaps, noise))
    return [product(left, vectors.mT)]


EIGH = LibraryOp(
    "eigh",
    lambda xp, a, name: guarded(xp, name, _NO_CONVERGENCE, xp.linalg.eigh, a),
    lambda a, name: [(a.shape[:-1], a.dtype), (a.shape, a.dtype)],
    _eigh_pullback,
    runs_on_gpu=True,
)
EIGVALSH = LibraryOp(
    "eigvalsh",
    lambda xp, a, name: [guarded(xp, name, _NO_CONVERGENCE, xp.linalg.eigvalsh, a)],
    lambda a, name: [(a.shape[:-1], a.dtype)],
    lambda grads, _, a, name: _eigh_pullback(
        [*grads, None], apply_all(EIGH, a, name=name), a, name
    ),
    runs_on_gpu=True,
)


def eigh(x: Tensor, /) -> EighResult:
    """The eigenvalues [..., n] of symmetric matrices in rising order, and their eigenvectors as the
    columns of [..., n, n]. Precisely, they are those of (x + xᵀ)/2. A vector may have either sign.

    The gradient is NaN if the loss uses a vector of a repeated eigenvalue.
    """
    a, dtype = widened("eigh", x, square=True)
    return EighResult(*(y.astype(dtype) for y in apply_all(EIGH, symmetric_part(a), name="eigh")))


def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues of `eigh` alone, which take less time."""
    a, dtype = widened("eigvalsh", x, square=True)
    return apply(EIGVALSH, symmetric_part(a), name="eigvalsh").astype(dtype)


def _svd(xp: ModuleType, a: Array, name: str, is_full: bool) -> list[Array]:
    function = functools.partial(xp.linalg.svd, full_matrices=is_full)
    return [*guarded(xp, name, _NO_CONVERGENCE, function, a)]


def _svdvals(xp: ModuleType, a: Array, name: str) -> list[Array]:
    function = functools.partial(xp.linalg.svd, compute_uv=False)
    return [guarded(xp, name, _NO_CONVERGENCE, function, a)]


def _svd_forms(a: Tensor, name: str, is_full: bool) -> list[Form]:
    *batch, height, width = a.shape
    size = min(height, width)
    tails = [(height, height if is_full else size), (size,), (width if is_full else size, width)]
    return [((*batch, *tail), a.dtype) for tail in tails]


def _svd_pullback(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], a: Tensor, **attrs: object
) -> list[Tensor]:
    (for_u, for_s, for_vh), (u, s, vh) = grads, results
    size = s.shape[-1]
    left = u[..., :size] * (s.zeros_like() if for_s is None else for_s)[..., None, :]
    if not a.size:
        return [product(left, vh[..., :size, :])]
    # In a matrix that is not square, a value of 0 also belongs to the vectors beyond the others.
    row, column = s[..., None, :], s[..., :, None]
    noise = _noise(a, u[..., :size], s, vh[..., :size, :].mT)
    is_repeated = _is_repeated(row - column, noise)
    is_repeated = is_repeated | (_is_zero(row, noise) & (a.shape[-2] != a.shape[-1]))
    if for_u is None and for_vh is None:
        return [product(left + _nan_if_unknown(is_repeated, s, for_s, None), vh[..., :size, :])]
    u, for_u = leading_columns(u, u.zeros_like() if for_u is None else for_u, size)
    for_v = (vh.zeros_like() if for_vh is None else for_vh).mT
    v, for_v = leading_columns(vh.mT, for_v, size)
    left = left + _nan_if_unknown(is_repeated, s, for_s, concat([for_u, for_v], -2))
    of_u, of_v = _turning(u, for_u), _turning(v, for_v)
    inner = _over_gap(of_u + of_v, row - column, noise) + _over_gap(
        of_u - of_v, row + column, noise
    )
    left = left + product(u, inner)
    if u.shape[-2] > size:
        left = left + _over_gap(_outside(u, for_u), row, noise)
    result = product(left, v.mT)
    if v.shape[-2] > size:
        result = result + product(u, _over_gap(_outside(v, for_v), row, noise).mT)
    return [result]


def _outside(basis: Tensor, x: Tensor) -> Tensor:
    """The part of `x` that is orthogonal to the columns of `basis`."""
    return x - product(basis, product(basis.mT, x))


def reduced_svd(name: str, a: Tensor) -> SVDResult:
    return SVDResult(*apply_all(SVD, a, name=name, is_full=False))


SVD = LibraryOp("svd", _svd, _svd_forms, _svd_pullback, runs_on_gpu=True)
SVDVALS = LibraryOp(
    "svdvals",
    _svdvals,
    lambda a, name: [_svd_forms(a, name, False)[1]],
    lambda grads, _, a, name: _svd_pullback([None, *grads, None], reduced_svd(name, a), a),
    runs_on_gpu=True,
)


def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    """(U, S, Vh) with x = U·diag(S)·Vh, and the singular values S in falling order.

    For x of shape [..., m, n] and k = min(m, n), U is [..., m, k], S is [..., k] and Vh is
    [..., k, n]. With `full_matrices`, U and Vh are completed to square orthogonal matrices.
    A column of U and its row of Vh may both have the other sign. Repeated values limit the gradient
    as in `eigh`.
    """
    a, dtype = widened("svd", x)
    factors = apply_all(SVD, a, name="svd", is_full=bool(full_matrices))
    return SVDResult(*(y.astype(dtype) for y in factors))


def svdvals(x: Tensor, /) -> Tensor:
    """The singular values of `svd` alone, which take less time."""
    a, dtype = widened("svdvals", x)
    return apply(SVDVALS, a, name="svdvals").astype(dtype)
