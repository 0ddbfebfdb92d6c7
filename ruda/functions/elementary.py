"""Trigonometric, hyperbolic and logarithmic functions, from the primitives.

Each avoids cancellation and early overflow, and so is within a few units in the last place.
"""

import math

from ..tensor import Op, Tensor, maximum, minimum, where
from ..tensor.composites.activations import SIGMOID
from ..tensor.dispatch import apply
from ..tensor.dtypes import FLOAT64
from .elementwise import fused, is_negative, polynomial, with_sign_of

_LN2, _LN10 = math.log(2), math.log(10)
_HUGE = 2.0**28  # beside whose square 1 is lost, in float64 too
_NEAR_OVERFLOW = 80.0  # of exp in float32


def _tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle is brought within π/8 of 0, where Taylor's series is short."""
    rise, run = y.abs(), x.abs()
    ratio = where(rise == run, run.sign(), minimum(rise, run) / maximum(rise, run))
    is_turned = ratio > math.tan(math.pi / 8)
    z = where(is_turned, (ratio - 1.0) / (ratio + 1.0), ratio)
    terms = [(-1) ** k / (2 * k + 1) for k in range(1, 21 if z.dtype == FLOAT64 else 9)]
    angle = z + z * (z * z * polynomial(z * z, terms))
    angle = where(is_turned, angle + math.pi / 4, angle)
    angle = where(rise > run, math.pi / 2 - angle, angle)
    return with_sign_of(y, where(is_negative(x), math.pi - angle, angle))


def _atan(x: Tensor) -> Tensor:
    return _atan2(x, x.ones_like())


def _other_leg(x: Tensor) -> Tensor:
    """√(1 - x²)"""
    return ((1.0 - x) * (1.0 + x)).sqrt()


def _asin(x: Tensor) -> Tensor:
    return _atan2(x, _other_leg(x))


def _acos(x: Tensor) -> Tensor:
    return _atan2(_other_leg(x), x)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    short, long = minimum(a.abs(), b.abs()), maximum(a.abs(), b.abs())
    ratio = where(long == 0.0, 0.0, short / long)
    return where(a.isinf() | b.isinf(), math.inf, long * (ratio * ratio + 1.0).sqrt())


def _over(x: Tensor, length: Tensor) -> Tensor:
    """x / length. As for `norm`, the gradient is 0 at the origin."""
    return x / where(length == 0.0, 1.0, length)


def _over_square(x: Tensor, other: Tensor) -> Tensor:
    """x / (x² + other²), whose squares might overflow."""
    length = apply(HYPOT, x, other)
    return where(length.isinf(), 0.0, _over(_over(x, length), length))


def _half_exponentials(size: Tensor, sign: float) -> Tensor:
    """(eˣ ± e⁻ˣ) / 2 for x ≥ 0. It is finite a little further than eˣ."""
    is_large = size > _NEAR_OVERFLOW
    power = where(is_large, size * 0.5, size).exp()
    return where(is_large, power * 0.5 * power, (power + sign / power) * 0.5)


def _sinh(x: Tensor) -> Tensor:
    terms = [1 / math.factorial(2 * k + 1) for k in range(1, 10 if x.dtype == FLOAT64 else 6)]
    near_zero, far = x + x * (x * x * polynomial(x * x, terms)), _half_exponentials(x.abs(), -1.0)
    return where(x.abs() < 1.0, near_zero, with_sign_of(x, far))


def _cosh(x: Tensor) -> Tensor:
    return _half_exponentials(x.abs(), 1.0)


def _log_of_sum(x: Tensor, excess: Tensor) -> Tensor:
    """ln(x + √(x² ± 1)), given how far that sum exceeds 1 unless x is huge."""
    logarithm = where(x > _HUGE, x - 1.0, excess).log1p()
    return where(x > _HUGE, logarithm + _LN2, logarithm)


def _asinh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    return with_sign_of(x, _log_of_sum(size, size + square / ((square + 1.0).sqrt() + 1.0)))


def _acosh(x: Tensor) -> Tensor:
    excess = x - 1.0
    return where(x < 1.0, math.nan, _log_of_sum(x, excess + (excess * (x + 1.0)).sqrt()))


def _atanh(x: Tensor) -> Tensor:
    size = x.abs()
    return with_sign_of(x, (size * 2.0 / (1.0 - size)).log1p() * 0.5)


def _logarithm(x: Tensor, base: float) -> Tensor:
    """Exact at the powers of the base, so that it can be rounded up or down."""
    result = x.log() / math.log(base)
    nearest = result.round()
    # Among the smallest numbers, a power is rounded too coarsely to tell.
    return where((base**nearest == x) & ((result - nearest).abs() < 1e-4), nearest, result)


def _log2(x: Tensor) -> Tensor:
    return _logarithm(x, 2.0)


def _log10(x: Tensor) -> Tensor:
    return _logarithm(x, 10.0)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """a - b, which is 0 between equal infinities."""
    return where((a == b) & a.isinf(), 0.0, a - b)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return maximum(a, b) + (-_gap(a, b).abs()).exp().log1p()


def _share(y: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """As for `logsumexp`, the gradient is 0 where the result is -inf."""
    return where(y == -math.inf, 0.0, apply(SIGMOID, _gap(own, other)))


def _rsqrt(x: Tensor) -> Tensor:
    return 1.0 / x.sqrt()


TAN = fused(_tan, lambda y, x: y * y + 1.0)
ASIN = fused(_asin, lambda y, x: 1.0 / _other_leg(x))
ACOS = fused(_acos, lambda y, x: -1.0 / _other_leg(x))
ATAN = fused(_atan, lambda y, x: 1.0 / (x * x + 1.0))
ATAN2 = fused(_atan2, lambda _, y, x: _over_square(x, y), lambda _, y, x: -_over_square(y, x))
HYPOT = fused(_hypot, lambda y, a, b: _over(a, y), lambda y, a, b: _over(b, y))
SINH = fused(_sinh, lambda y, x: apply(COSH, x))
COSH: Op = fused(_cosh, lambda y, x: apply(SINH, x))
ASINH = fused(_asinh, lambda y, x: 1.0 / apply(HYPOT, x, x.ones_like()))
ACOSH = fused(_acosh, lambda y, x: 1.0 / ((x - 1.0).sqrt() * (x + 1.0).sqrt()))
ATANH = fused(_atanh, lambda y, x: 1.0 / ((1.0 - x) * (1.0 + x)))
LOG2 = fused(_log2, lambda y, x: (1 / _LN2) / x)
LOG10 = fused(_log10, lambda y, x: (1 / _LN10) / x)
LOGADDEXP = fused(_logaddexp, _share, lambda y, a, b: _share(y, b, a))
RSQRT = fused(_rsqrt, lambda y, x: y * -0.5 / x)
