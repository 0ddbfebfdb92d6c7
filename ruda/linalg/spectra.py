"""Eigenvalues of symmetric matrices, and singular values, with their vectors.

The vectors of a repeated value are any basis of their span. Their gradient leaves out rotations
within that span, which is right for a loss that depends on the span alone. It is incomplete for
one that weighs each vector by its own value: that would need the derivative of the weights, which
a pullback is not given.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from ..tensor import Tensor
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


def _over_gap(x: Tensor, gap: Tensor, values: Tensor) -> Tensor:
    """x / gap, or 0 where the gap is no more than the rounding error of the values."""
    noise = values.detach().abs().max(-1)[..., None, None] * (_TIED_WITHIN * epsilon_of(values))
    return divided_unless(gap.detach().abs() <= noise, x, gap)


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

    At a repeated eigenvalue the gradient is finite. It is right for a loss of the values, or of the
    span of their vectors, but incomplete for a matrix function such as V·√Λ·Vᵀ.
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
    for_s = s.zeros_like() if for_s is None else for_s
    left = u[..., :size] * for_s[..., None, :]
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
    left = left + product(u, inner)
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
