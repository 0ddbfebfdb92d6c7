"""Factorizations with a triangular factor: Cholesky, QR and LU."""

from collections.abc import Sequence
from types import ModuleType
from typing import Literal, NamedTuple

from ..settings import check_value
from ..tensor import Tensor, concat
from ..tensor.dispatch import apply, apply_all
from ..tensor.dtypes import INT64
from ..tensor.library import Form, LibraryOp
from ..tensor.protocol import Array
from .elimination import packed_lu
from .failures import expect_finite, guarded
from .matrices import identity, leading_columns, product, symmetric_part, widened
from .solves import solve_left, solve_right


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class LUResult(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


def _cholesky_pullback(
    grads: Sequence[Tensor], results: Sequence[Tensor], a: Tensor
) -> list[Tensor]:
    """L⁻ᵀ·Φ(Lᵀ·g)·L⁻¹, where Φ takes the lower triangle and halves the diagonal."""
    (lower,), name = results, "cholesky"
    inner = product(lower.mT, grads[0].tril())
    inner = (inner.tril() + inner.tril(-1)) * 0.5
    return [solve_right(name, solve_left(name, lower.mT, inner, "upper"), lower, "lower")]


CHOLESKY = LibraryOp(
    "cholesky",
    lambda xp, a: [guarded(xp, "cholesky", "is not positive definite", xp.linalg.cholesky, a)],
    lambda a: [(a.shape, a.dtype)],
    _cholesky_pullback,
    runs_on_gpu=True,
)


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L with x = L·Lᵀ, or with `upper` its transpose.

    Each matrix is symmetric and positive definite. Precisely, (x + xᵀ)/2 is factored.
    """
    a, dtype = widened("cholesky", x, square=True)
    lower = apply(CHOLESKY, symmetric_part(a)).astype(dtype)
    return lower.mT if upper else lower


def _qr(xp: ModuleType, a: Array, mode: str) -> list[Array]:
    expect_finite(xp, "qr", a)
    return [*xp.linalg.qr(a, mode)]


def _qr_forms(a: Tensor, mode: str) -> list[Form]:
    *batch, height, width = a.shape
    inner = height if mode == "complete" else min(height, width)
    return [((*batch, height, inner), a.dtype), ((*batch, inner, width), a.dtype)]


def _qr_pullback(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], a: Tensor, mode: str
) -> list[Tensor]:
    for_q, for_r = (y.zeros_like() if g is None else g for g, y in zip(grads, results))
    size = min(a.shape[-2:])
    q, for_q = leading_columns(results[0], for_q, size)
    r, for_r = results[1][..., :size, :size], for_r[..., :size, :].triu()
    # The first columns of a wide matrix decide Q. The rest of R is Qᵀ times the other columns.
    for_r, for_rest = for_r[..., :size], for_r[..., size:]
    is_wide = a.shape[-1] > size
    if is_wide:
        for_q = for_q + product(a[..., size:], for_rest.mT)
    inner = product(r, for_r.mT) - product(for_q.mT, q)
    mirrored = inner.tril() + inner.tril(-1).mT
    first = solve_right("the gradient of qr", for_q + product(q, mirrored), r.mT, "lower")
    return [concat([first, product(q, for_rest)], -1) if is_wide else first]


QR = LibraryOp("qr", _qr, _qr_forms, _qr_pullback, runs_on_gpu=True)


def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """(Q, R) with x = Q·R, where Q has orthonormal columns and R is upper triangular.

    For x of shape [..., m, n] and k = min(m, n), Q is [..., m, k] and R is [..., k, n]. In the mode
    "complete", k is m. There is a gradient if the first min(m, n) columns of x are independent.
    """
    a, dtype = widened("qr", x)
    check_value("qr", "mode", mode, ("reduced", "complete"))
    return QRResult(*(y.astype(dtype) for y in apply_all(QR, a, mode=mode)))


def _lu(xp: ModuleType, a: Array) -> Sequence[Array]:
    expect_finite(xp, "lu", a)
    return packed_lu(a)


def _unpacked(packed: Tensor) -> tuple[Tensor, Tensor]:
    size = min(packed.shape[-2:])
    columns = packed[..., :size]
    return columns.tril(-1) + identity(columns), packed[..., :size, :].triu()


def _lu_pullback(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], a: Tensor
) -> list[Tensor | None]:
    """The leading square decides the pivots. The rest of U is L⁻¹ times the other columns, and the
    rest of L is the other rows times U⁻¹."""
    (grad, _), (packed, rows), name = grads, results, "the gradient of lu"
    if grad is None:
        return [None]
    size = min(a.shape[-2:])
    lower_t, upper_t = (x.mT for x in _unpacked(packed[..., :size, :size]))
    for_lower = for_upper = grad[..., :size, :size]
    rest, axis = [], -1 if a.shape[-1] > size else -2
    if a.shape[-1] > size:
        rest = [solve_left(name, lower_t, grad[..., size:], "upper")]
        for_lower = for_lower - product(rest[0], packed[..., size:].mT)
    elif a.shape[-2] > size:
        rest = [solve_right(name, grad[..., size:, :], upper_t, "lower")]
        for_upper = for_upper - product(packed[..., size:, :].mT, rest[0])
    inner = (
        product(lower_t, for_lower.tril(-1)).tril(-1) + product(for_upper.triu(), upper_t).triu()
    )
    square = solve_right(name, solve_left(name, lower_t, inner, "upper"), upper_t, "lower")
    return [
        concat([square, *rest], axis).gather(rows.argsort()[..., None].broadcast_to(a.shape), -2)
    ]


# CuPy's LU takes no batch, and warns of a singular matrix. So this one runs on the host.
LU = LibraryOp("lu", _lu, lambda a: [(a.shape, a.dtype), (a.shape[:-1], INT64)], _lu_pullback)


def lu(x: Tensor, /) -> LUResult:
    """(P, L, U) with x = P·L·U, by Gaussian elimination with partial pivoting.

    For x of shape [..., m, n] and k = min(m, n), P is a permutation [..., m, m], L is lower
    triangular [..., m, k] with ones on its diagonal, and U is upper triangular [..., k, n].
    A singular matrix has these factors too, but no gradient.
    """
    a, dtype = widened("lu", x)
    packed, rows = apply_all(LU, a)
    permutation = Tensor.arange(a.shape[-2], a.backend)[:, None] == rows[..., None, :]
    return LUResult(*(y.astype(dtype) for y in (permutation, *_unpacked(packed))))
