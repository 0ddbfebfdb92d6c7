"""The logarithm of the gamma function, and its derivatives.

All are computed in float64, so that float32 keeps its digits near their zeros too.
"""

import math
from typing import TypeVar

import numpy as np

from ..tensor import Op, Tensor, where
from ..tensor.dispatch import apply
from ..tensor.dtypes import FLOAT64
from .elementwise import apply_to_floats, fused, polynomial

Real = TypeVar("Real", float, Tensor)

# B₂, B₄ and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_BERNOULLI_AT = {2 * at: number for at, number in enumerate(_BERNOULLI, 1)}
_FAR = 10  # from where a series in these numbers has 16 digits


def lgamma(x: Tensor) -> Tensor:
    """ln |Γ(x)|, which is inf at 0 and at the negative integers. It has all derivatives."""
    return apply_to_floats(LGAMMA, x)


def _power(x: Real, exponent: int) -> Real:
    return math.prod([x] * (exponent - 1), start=x)


def _zeta(s: int, x: Real) -> Real:
    """Σ 1 / (x + k)ˢ over k ≥ 0, with the far terms from the Euler-Maclaurin formula.

    For s = 1 it lacks the integral of those terms, which diverges.
    """
    count = _FAR + s
    step: Real = 1.0 / (x + float(count))
    total = step * 0.0
    for j, number in reversed(_BERNOULLI_AT.items()):
        total = (total + number * math.comb(s + j - 2, j - 1) / j) * (step * step)
    total = total + step * 0.5
    if s > 1:
        total = (total + 1 / (s - 1)) * _power(step, s - 1)
    for k in reversed(range(count)):
        total = total + _power(1.0 / (x + float(k)), s)
    return total


# Taylor's series of ln Γ(2 + z) / z, and Stirling's in 1 / x².
_NEAR_TWO = [1 - np.euler_gamma, *((-1) ** k * _zeta(k, 2.0) / k for k in range(2, 29))]
_STIRLING = [number / (j * (j - 1)) for j, number in _BERNOULLI_AT.items()]


def _lgamma(given: Tensor) -> Tensor:
    wide = given.astype(FLOAT64)
    is_reflected = wide < -0.5
    x = where(is_reflected, -wide, wide)
    whole, is_far = x.round(), x >= _FAR
    z = x - whole
    # Γ(x + 1) = x·Γ(x) leads from x to 2 + z, so the zeros at 1 and 2 lose no digits.
    product = where(whole < 1.0, (x * (x + 1.0)).abs(), where(whole < 2.0, x, 1.0))
    for k in range(2, _FAR):
        product = where(whole > k, product * (z + k), product)
    logarithm = where(is_far, x, product).log()
    near = z * polynomial(z, _NEAR_TWO) + where(whole < 2.0, -logarithm, logarithm)
    rest = polynomial(1.0 / (x * x), _STIRLING) / x + (math.log(math.tau) - 1) / 2
    result = where(is_far, (x - 0.5) * (logarithm - 1.0) + rest, near)
    # Γ(-x)·Γ(x) = -π / (x·sin πx)
    reflected = -(x * (z * math.pi).sin() / math.pi).abs().log() - result
    is_infinite = wide.isinf() | (is_reflected & (z == 0.0))
    return where(is_infinite, math.inf, where(is_reflected, reflected, result)).astype(given.dtype)


def _polygamma(given: Tensor, order: int) -> Tensor:
    """The derivative of ln Γ of order `order` + 1."""
    wide, sign = given.astype(FLOAT64), (-1.0) ** order
    x = where(wide < 0.0, 1.0 - wide, wide)
    result = _zeta(order + 1, x) * (-sign * math.factorial(order))
    if order == 0:
        result = result + (x + float(_FAR + 1)).log()
    # ψ(x) = ψ(1 - x) - π·cot πx, and each derivative of cot is a polynomial in cot.
    terms = np.array([0.0, math.pi])
    for _ in range(order):
        terms = np.convolve(terms[1:] * np.arange(1, len(terms)), [-math.pi, 0.0, -math.pi])
    z = wide - wide.round()
    # The cosine as a sine, which is exactly 0 halfway between two poles.
    cotangent = ((0.5 - z.abs()) * math.pi).sin() / (z * math.pi).sin()
    reflected = result * sign - polynomial(cotangent, terms.tolist())
    if order % 2 == 0:  # the two sides of a pole disagree
        reflected = where(z == 0.0, math.nan, reflected)
    return where(wide < 0.0, reflected, result).astype(given.dtype)


POLYGAMMA: Op = fused(_polygamma, lambda y, x, order: apply(POLYGAMMA, x, order=order + 1))
LGAMMA = fused(_lgamma, lambda y, x: apply(POLYGAMMA, x, order=0))
