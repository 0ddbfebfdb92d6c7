"""Determinants. `det` is a polynomial, and has all its derivatives at a singular matrix too."""

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from ..tensor import Tensor, concat, where
from ..tensor.dispatch import apply, apply_all, unify
from ..tensor.library import LibraryOp
from ..tensor.protocol import Array
from .failures import expect_finite
from .matrices import divided_unless, gradient_carrier, identity, product, widened
from .solves import INV
from .spectra import reduced_svd


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _det(xp: ModuleType, a: Array) -> list[Array]:
    expect_finite(xp, "det", a)
    return [xp.linalg.det(a)]


def _slogdet(xp: ModuleType, a: Array) -> list[Array]:
    expect_finite(xp, "slogdet", a)
    return [*xp.linalg.slogdet(a)]


def _slogdet_pullback(
    grads: Sequence[Tensor | None], results: Sequence[Tensor], a: Tensor
) -> list[Tensor | None]:
    if grads[1] is None:
        return [None]
    grad, is_singular = grads[1][..., None, None], results[0][..., None, None] == 0
    inverse = apply(INV, where(is_singular, identity(a), a), name="the gradient of slogdet")
    # ln 0 has no gradient. That does no harm if the loss leaves this matrix out.
    slope = where(is_singular, 0.0, inverse.mT)
    return [grad * where(is_singular & (grad != 0), math.nan, slope)]


def _gradient(a: Tensor, *directions: Tensor) -> Tensor:
    """The gradient of det's derivative along all the directions. With none, the cofactors."""
    if len(directions) >= a.shape[-1]:  # the degree of the polynomial
        return a.zeros_like()
    value = _gradient_from_svd(*(x.detach() for x in unify("det", [a, *directions])[1]))
    return apply(DET_GRADIENT, value, a, *directions)


def _gradient_pullback(
    grads: Sequence[Tensor],
    results: Sequence[Tensor],
    value: Tensor,
    a: Tensor,
    *directions: Tensor,
) -> list[Tensor | None]:
    """Derivatives along several directions are linear in each, and their order does not matter."""
    others = [directions[:at] + directions[at + 1 :] for at in range(len(directions))]
    return [None, *(_gradient(a, *kept, grads[0]) for kept in (directions, *others))]


def _gradient_from_svd(a: Tensor, *directions: Tensor) -> Tensor:
    """In the bases of its SVD, `a` is diagonal, and the result is det(a)·W·a⁻¹ transposed, where W
    is `_adjugate_derivative` of the directions times a⁻¹.

    That cannot be evaluated near a singular matrix. But a derivative of order k divides by at most
    k singular values, and is affine in each. So the k smallest are replaced by plus and minus the
    next one, in every combination, and the results are interpolated. The k factors of that value in
    the determinant cancel against its k divisions, which leaves only ratios of at most 1.
    """
    u, s, vh = reduced_svd("the gradient of det", a)
    order = len(directions) + 1
    large, small = s[..., :-order], s[..., -order:]
    unit = large[..., -1:] if large.shape[-1] else s[..., :1].zeros_like()
    places, ratios = divided_unless(unit == 0, small, unit), divided_unless(large == 0, unit, large)
    rotated = [product(u.mT, x, vh.mT) for x in directions]
    terms = []
    for signs in itertools.product((1.0, -1.0), repeat=order):
        inverse = concat([ratios, Tensor(signs, s.backend, s.dtype).broadcast_to(small.shape)], -1)
        steps = [inverse[..., None] * x for x in rotated]
        terms.append(_adjugate_derivative(identity(a), steps) * inverse[..., None, :])
    for at in reversed(range(order)):  # neighbours differ in the sign of this value
        pairs, place = zip(terms[::2], terms[1::2]), places[..., at, None, None]
        terms = [((plus + minus) * place + (plus - minus)) * 0.5 for plus, minus in pairs]
    scale = apply(DET, product(u, vh)).sign() * large.prod(-1)
    return product(u, terms[0].mT, vh) * scale[..., None, None]


def _adjugate_derivative(eye: Tensor, directions: list[Tensor]) -> Tensor:
    """The derivative of the adjugate at the identity, by Faddeev and LeVerrier's recurrence."""
    if not directions:
        return eye
    terms = [
        product(x, _adjugate_derivative(eye, directions[:at] + directions[at + 1 :]))
        for at, x in enumerate(directions)
    ]
    return eye * (terms[0] * eye).sum((-2, -1), keepdims=True) - sum(terms[1:], terms[0])


DET_GRADIENT = gradient_carrier("det_gradient", _gradient_pullback)
DET = LibraryOp(
    "det",
    _det,
    lambda a: [(a.shape[:-2], a.dtype)],
    lambda grads, results, a: [grads[0][..., None, None] * _gradient(a)],
    runs_on_gpu=True,
)
SLOGDET = LibraryOp(
    "slogdet",
    _slogdet,
    lambda a: [(a.shape[:-2], a.dtype)] * 2,
    _slogdet_pullback,
    runs_on_gpu=True,
)


def det(x: Tensor, /) -> Tensor:
    """The determinant of each square matrix. For a large one it overflows where `slogdet` does not.

    Its gradient is right at a singular matrix too, and costs an SVD.
    """
    a, dtype = widened("det", x, square=True)
    return apply(DET, a).astype(dtype)


def slogdet(x: Tensor, /) -> SlogdetResult:
    """(sign, logabsdet), with det = sign·exp(logabsdet).

    A singular matrix gives (0, -inf). Its gradient is NaN, or 0 if the loss leaves it out.
    """
    a, dtype = widened("slogdet", x, square=True)
    return SlogdetResult(*(y.astype(dtype) for y in apply_all(SLOGDET, a)))
