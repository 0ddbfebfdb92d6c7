"""The standard's element-wise functions. One of two operands may be a Python number."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..functions import elementary
from ..functions.elementwise import apply_to_floats, as_tensors, is_negative, with_sign_of
from ..tensor import Op, Tensor, dispatch, dtypes, ops, shapes, where
from ..tensor.dispatch import Operand
from ..tensor.dtypes import BOOL
from .datatypes import finfo

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "exp", "expm1", "floor",
    "floor_divide", "greater", "greater_equal", "hypot", "isfinite", "isinf", "isnan", "less",
    "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "nextafter",
    "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "sign", "signbit",
    "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
]  # fmt: skip


def _unary(
    name: str, summary: str, how: Callable[[Tensor], Tensor] | Op
) -> Callable[[Tensor], Tensor]:
    def function(x: Tensor, /) -> Tensor:
        x = dispatch.expect_tensor(name, x)
        return apply_to_floats(how, x) if isinstance(how, Op) else how(x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _binary(
    name: str, summary: str, how: Callable[[Tensor, Tensor], Tensor] | Op
) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        if not isinstance(how, Op):
            a, b = as_tensors(name, x1, x2)
            shapes.broadcast(name, a.shape, b.shape)
            return how(a, b)
        return apply_to_floats(how, x1, x2) if how.decompose else dispatch.binary(how, x1, x2)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _logical(op: Op) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: dispatch.binary(op, a.astype(BOOL), b.astype(BOOL))


def _trunc(x: Tensor) -> Tensor:
    return where(x < 0.0, x.ceil(), x.floor()) if dtypes.is_float(x.dtype) else x


def _nextafter(x: Tensor, towards: Tensor) -> Tensor:
    """A step of a little over half a unit in the last place rounds to the neighbour (Rump et al.,
    2009). Small values are scaled up meanwhile, so that the step does not underflow."""
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"nextafter: not defined for {x.dtype}; convert with astype")
    info, size = finfo(x), x.detach().abs()
    direction = where(towards > x, x.ones_like(), -1.0)
    scale = where(size < 1.0, 2 / info.eps, x.ones_like())
    step = size * scale * (info.eps / 2 * (1 + info.eps))
    among_smallest = x + direction * (info.smallest_normal * info.eps)
    moved = (x * scale + direction * step) / scale
    moved = where(size < 2 * info.smallest_normal, among_smallest, moved)
    moved = where(size == math.inf, direction * -info.max, moved)
    moved = where(moved == 0.0, with_sign_of(x, moved), moved)
    return where((x == towards) | towards.isnan(), towards, moved)


def clip(x: Tensor, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """The values limited to [min, max], in the dtype of `x`."""
    return dispatch.expect_tensor("clip", x).clip(min, max).astype(x.dtype)


abs = _unary("abs", "|x|", Tensor.abs)
acos = _unary("acos", "The inverse cosine.", elementary.ACOS)
acosh = _unary("acosh", "The inverse hyperbolic cosine.", elementary.ACOSH)
asin = _unary("asin", "The inverse sine.", elementary.ASIN)
asinh = _unary("asinh", "The inverse hyperbolic sine.", elementary.ASINH)
atan = _unary("atan", "The inverse tangent.", elementary.ATAN)
atanh = _unary("atanh", "The inverse hyperbolic tangent.", elementary.ATANH)
bitwise_invert = _unary("bitwise_invert", "~x", Tensor.__invert__)
ceil = _unary("ceil", "Rounded up.", Tensor.ceil)
conj = _unary("conj", "x itself, which is real.", Tensor.__pos__)
cos = _unary("cos", "cos x", Tensor.cos)
cosh = _unary("cosh", "cosh x", elementary.COSH)
exp = _unary("exp", "eˣ", Tensor.exp)
expm1 = _unary("expm1", "eˣ - 1, exact near 0.", Tensor.expm1)
floor = _unary("floor", "Rounded down.", Tensor.floor)
isfinite = _unary("isfinite", "True where x is neither NaN nor infinite.", Tensor.isfinite)
isinf = _unary("isinf", "True where x is infinite.", Tensor.isinf)
isnan = _unary("isnan", "True where x is NaN.", Tensor.isnan)
log = _unary("log", "ln x", Tensor.log)
log10 = _unary("log10", "The logarithm to base 10.", elementary.LOG10)
log1p = _unary("log1p", "ln(1 + x), exact near 0.", Tensor.log1p)
log2 = _unary("log2", "The logarithm to base 2.", elementary.LOG2)
logical_not = _unary("logical_not", "True where x is false.", lambda x: ~x.astype(BOOL))
negative = _unary("negative", "-x", Tensor.__neg__)
positive = _unary("positive", "+x", Tensor.__pos__)
real = _unary("real", "x itself, which is real.", Tensor.__pos__)
reciprocal = _unary("reciprocal", "1 / x", lambda x: 1.0 / x)
round = _unary("round", "Rounded to the nearest integer, halves to even.", Tensor.round)
sign = _unary("sign", "-1, 0 or 1.", Tensor.sign)
signbit = _unary("signbit", "True where x is below 0, or is -0.", is_negative)
sin = _unary("sin", "sin x", Tensor.sin)
sinh = _unary("sinh", "sinh x", elementary.SINH)
sqrt = _unary("sqrt", "√x", Tensor.sqrt)
square = _unary("square", "x²", lambda x: x * x)
tan = _unary("tan", "tan x", elementary.TAN)
tanh = _unary("tanh", "tanh x", Tensor.tanh)
trunc = _unary("trunc", "Rounded towards 0.", _trunc)

add = _binary("add", "x1 + x2", ops.ADD)
atan2 = _binary("atan2", "The angle of the point (x2, x1), from -π to π.", elementary.ATAN2)
bitwise_and = _binary("bitwise_and", "x1 & x2", ops.AND)
bitwise_left_shift = _binary("bitwise_left_shift", "x1 << x2", ops.LEFT_SHIFT)
bitwise_or = _binary("bitwise_or", "x1 | x2", ops.OR)
bitwise_right_shift = _binary("bitwise_right_shift", "x1 >> x2", ops.RIGHT_SHIFT)
bitwise_xor = _binary("bitwise_xor", "x1 ^ x2", ops.XOR)
copysign = _binary("copysign", "|x1| with the sign of x2.", lambda a, b: with_sign_of(b, a.abs()))
divide = _binary("divide", "x1 / x2", ops.DIVIDE)
equal = _binary("equal", "x1 == x2", ops.EQUAL)
floor_divide = _binary("floor_divide", "x1 // x2", ops.FLOOR_DIVIDE)
greater = _binary("greater", "x1 > x2", Tensor.__gt__)
greater_equal = _binary("greater_equal", "x1 >= x2", Tensor.__ge__)
hypot = _binary("hypot", "√(x1² + x2²), without overflow.", elementary.HYPOT)
less = _binary("less", "x1 < x2", ops.LESS)
less_equal = _binary("less_equal", "x1 <= x2", ops.LESS_EQUAL)
logaddexp = _binary("logaddexp", "ln(exp x1 + exp x2), without overflow.", elementary.LOGADDEXP)
logical_and = _binary("logical_and", "True where both are.", _logical(ops.AND))
logical_or = _binary("logical_or", "True where either is.", _logical(ops.OR))
logical_xor = _binary("logical_xor", "True where just one is.", _logical(ops.XOR))
maximum = _binary("maximum", "The larger of each pair. NaN wins.", ops.MAXIMUM)
minimum = _binary("minimum", "The smaller of each pair. NaN wins.", ops.MINIMUM)
multiply = _binary("multiply", "x1 · x2", ops.MULTIPLY)
nextafter = _binary("nextafter", "The float next to x1 on the side of x2.", _nextafter)
not_equal = _binary("not_equal", "x1 != x2", ops.NOT_EQUAL)
pow = _binary("pow", "x1 to the power x2.", ops.POWER)
remainder = _binary("remainder", "x1 % x2, which has the sign of x2.", ops.REMAINDER)
subtract = _binary("subtract", "x1 - x2", ops.SUBTRACT)
