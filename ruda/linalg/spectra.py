"""Eigenvalues of symmetric matrices, and singular values, with their vectors.

The vectors of a repeated value are any basis of their span. Their gradient leaves out rotations
within that span, which is right for a loss that depends on the span alone. A loss that weighs each
vector by its own value would need the derivative of the weights, which a pullback is not given. So
where that may be, the gradient is NaN.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from ..tensor import Tensor, concat, where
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
    transposed,
    widened,
)

# Rounding moves equal values apart by a few epsilons of the largest one.
_TIED_WITHIN = 16
_NO_CONVERGENCE = "makes the iteration fail to converge"


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _is_noise(gap: Tensor, values: Tensor) -> Tensor:
    """Whether the gap is no more than the rounding error of the values."""
    noise = values.detach().abs().max(-1)[..., None, None] * (_TIED_WITHIN * epsilon_of(values))
    return gap.detach().abs() <= noise


def _over_gap(x: Tensor, gap: Tensor, values: Tensor) -> Tensor:
    return divided_unless(_is_noise(gap, values), x, gap)


def _is_repeated(values: Tensor) -> Tensor:
    """For each value, as a row."""
    return _is_noise(values[..., None, :] - values[..., :, None], values).sum(-2, True) > 1


def _nan_if_unknown(is_repeated: Tensor, for_values: Tensor | None, for_vectors: Tensor) -> Tensor:
    """For each matrix 0, or NaN if the loss uses values and vectors, and a repeated one among them.

    The derivative is NaN for a repeated value's vector, which so gets no tangent from `jvp`.
    """
    zeros = where(is_repeated, where(is_repeated, for_vectors * 0.0, 1.0).sqrt(), 0.0)
    result = zeros.sum((-2, -1), keepdims=True)
    if for_values is None:
        return result
    is_used = (for_vectors != 0.0) | (for_values[..., None, :] != 0.0)
    return result + where((is_repeated & is_used).any((-2, -1), keepdims=True), math.nan, 0.0)


def _turning(basis: Tensor, grad: Tensor) -> Tensor:
    """The gradient for a rotation of each column of `basis` towards each other one."""
    inner = product(transposed(basis), grad)
    return (inner - transposed(inner)) * 0.5


def _eigh_pullback(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], a: Tensor, name: str
) -> list[Tensor]:
    (for_values, for_vectors), (values, vectors) = grads, results
    left = vectors.zeros_like() if for_values is None else vectors * for_values[..., None, :]
    if for_vectors is not None and a.size:
        gaps = values[..., None, :] - values[..., :, None]
        left = left + product(vectors, _over_gap(_turning(vectors, for_vectors), gaps, values))
        left = left + _nan_if_unknown(_is_repeated(values), for_values, for_vectors)
    return [product(left, transposed(vectors))]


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

    At a repeated eigenvalue the gradient is right for a loss of the values, or of the span of their
    vectors. For one of both, such as V·√Λ·Vᵀ, it is NaN.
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
    if (for_u is None and for_vh is None) or not a.size:
        return [product(left, vh[..., :size, :])]
    u, for_u = leading_columns(u, u.zeros_like() if for_u is None else for_u, size)
    for_v = transposed(vh.zeros_like() if for_vh is None else for_vh)
    v, for_v = leading_columns(transposed(vh), for_v, size)
    # Turning U and V together is undefined where two values are equal. Turning them against each
    # other is defined unless both are 0, which keeps the gradient of U·Vh right.
    of_u, of_v = _turning(u, for_u), _turning(v, for_v)
    row, column = s[..., None, :], s[..., :, None]
    inner = _over_gap(of_u + of_v, row - column, s) + _over_gap(of_u - of_v, row + column, s)
    # In a matrix that is not square, a value of 0 also belongs to the vectors beyond the others.
    is_repeated = _is_repeated(s) | (_is_noise(row, s) & (u.shape[-2] != v.shape[-2]))
    left = (
        left + product(u, inner) + _nan_if_unknown(is_repeated, for_s, concat([for_u, for_v], -2))
    )
    if u.shape[-2] > size:
        left = left + _over_gap(_outside(u, for_u), row, s)
    result = product(left, transposed(v))
    if v.shape[-2] > size:
        result = result + product(u, transposed(_over_gap(_outside(v, for_v), row, s)))
    return [result]


def _outside(basis: Tensor, x: Tensor) -> Tensor:
    """The part of `x` that is orthogonal to the columns of `basis`."""
    return x - product(basis, product(transposed(basis), x))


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
