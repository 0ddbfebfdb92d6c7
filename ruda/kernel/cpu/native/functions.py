"""The element-wise ops on vectors.

In float32, exp, log, tanh and erf are minimax fits, because the C library's are not vectorized.
No fast-math flag is ever set, so infinities and NaN behave.
"""

import math
import operator
from collections.abc import Callable, Sequence

from .vectors import Vector

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

_EXP = (0.00138145597, 0.00836873558, 0.0416683899, 0.166665205, 0.499999934, 1, 1)
_EXP2 = (0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978, 1)
_TANH = (-0.00570498742, 0.0206390876, -0.0537397152, 0.133314422, -0.333332819)
_LOG = (-0.0763449302, 0.127615756, -0.131601831, 0.142017582, -0.166233573, 0.200012269)
_LOG_LOW_ORDER = (-0.25000821, 0.333333317, -0.5)
_ERF_ABOVE = (2.05008725e-06, 0.000284883506, 0.00376563922, 0.0527487928, 0.190406948, 1.12837915)
_ERF_BELOW = (3.80917555e-05, 0.00116254143, 0.014969261, 0.114109316, 0.502076505, 1)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.lift(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.fma(x, coefficient)
    return result


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = (x < low).choose(low, x)
    return (x > high).choose(high, x)


def _exp(x: Vector) -> Vector:
    """2ⁿ·eʳ with |r| ≤ ln(2)/2."""
    vanishes = x < -104  # answered apart, since many CPUs are slow to underflow
    x = vanishes.choose(0, (x > 89).choose(89, x))
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    result = _polynomial(n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x)), _EXP)
    exponent = shifted.bits_as("int32") - x.lift(_ROUNDER).bits_as("int32")
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # 2ⁿ itself may not fit a float
        result = result * ((part + 127) << 23).bits_as("float32")
    return vanishes.choose(0, result)


def exp_of_negative(x: Vector) -> Vector:
    """For x ≤ 0, in fewer steps: 2ⁿ·2ʳ. In float32 the error is up to 2e-7 + 2e-8·|x| of the
    result, which is 0 below the normal numbers."""
    if x.dtype != "float32":
        return x.by_lane("exp")
    x = (x.lift(-88) > x).choose(-88, x)  # where n is -127, whose bits below are those of 0
    shifted = x.fma(1 / math.log(2), _ROUNDER + 127)
    rest = x.fma(1 / math.log(2), x.lift(_ROUNDER + 127) - shifted)
    return _polynomial(rest, _EXP2) * (shifted.bits_as("int32") << 23).bits_as("float32")


def _log(x: Vector) -> Vector:
    """n·ln(2) + ln(1 + f) with 1 + f between √½ and √2."""
    subnormal = x < 2.0**-126
    bits = subnormal.choose(x * 2.0**23, x).bits_as("int32")
    exponent = (bits - x.lift(math.sqrt(0.5)).bits_as("int32")) >> 23
    f = (bits - (exponent << 23)).bits_as("float32") - 1
    n = subnormal.choose(exponent - 23, exponent).cast("float32")
    small = (f * f).fma(_polynomial(f, _LOG + _LOG_LOW_ORDER), n * _LN2_LOW)
    result = (x < math.inf).choose(n.fma(_LN2_HIGH, small + f), x)
    return (x < 0).choose(math.nan, x.equal(0).choose(-math.inf, result))


def _tanh(x: Vector) -> Vector:
    size = x.builtin("fabs")
    near_zero = (size * size * size).fma(_polynomial(size * size, _TANH), size)
    far = x.lift(1) - x.lift(2) / (_exp(_clamp(size, 0, 10) * 2) + 1)
    return (size < 0.625).choose(near_zero, far).builtin("copysign", x)


def _erf(x: Vector) -> Vector:
    size = x.builtin("fabs")
    ratio = size * _polynomial(x * x, _ERF_ABOVE) / _polynomial(x * x, _ERF_BELOW)
    return (size > 3.92).choose(1, (ratio > 1).choose(1, ratio)).builtin("copysign", x)


def _from_library(
    name: str, fit: Callable[[Vector], Vector] | None = None
) -> Callable[..., Vector]:
    return lambda x, *rest: fit(x) if fit and x.dtype == "float32" else x.by_lane(name, *rest)


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "negative": operator.neg,
    "abs": lambda x: x.builtin("fabs") if x.is_float else (x < 0).choose(-x, x),
    "sign": lambda x: (x > 0).choose(1, (x < 0).choose(-1, x)),
    "invert": lambda x: x ^ -1,
    **{name: operator.methodcaller("builtin", name) for name in ("floor", "ceil", "rint", "sqrt")},
    **{name: _from_library(name) for name in ("expm1", "log1p", "sin", "cos")},
    "exp": _from_library("exp", _exp),
    "log": _from_library("log", _log),
    "tanh": _from_library("tanh", _tanh),
    "erf": _from_library("erf", _erf),
    "power": _from_library("pow"),
    "add": lambda a, b: a | b if a.dtype == "bool" else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": lambda a, b: ((a > b) | a.not_equal(a)).choose(a, b),
    "minimum": lambda a, b: ((a < b) | a.not_equal(a)).choose(a, b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "equal": Vector.equal,
    "not_equal": Vector.not_equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": Vector.choose,
}
