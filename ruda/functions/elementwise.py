"""What the element-wise functions share: one composite each, with its derivative as the rule."""

import math
from collections.abc import Callable, Sequence

from ..autodiff.rules import RULES
from ..tensor import Op, Tensor, dispatch, dtypes, shapes, where
from ..tensor.dispatch import Operand
from ..tensor.dtypes import FLOAT64
from ..tensor.ops import composite

Slope = Callable[..., Tensor]  # of the result, the inputs and the attributes


def fused(function: Callable[..., Tensor], *slopes: Slope) -> Op:
    """An element-wise composite, with its derivative by each input."""

    def rule(y: Tensor, *inputs: Tensor, **attrs: int) -> list[Callable[[Tensor], Tensor]]:
        def pullback(slope: Slope) -> Callable[[Tensor], Tensor]:
            # A slope may overflow half precision when its product with the gradient fits.
            working = dtypes.working(y.dtype)
            return lambda g: g * slope(*(x.astype(working) for x in (y, *inputs)), **attrs)

        return list(map(pullback, slopes))

    op = composite(function, is_elementwise=True)
    RULES[op] = rule
    return op


def as_tensors(name: str, *operands: Operand, floating: bool = False) -> list[Tensor]:
    """Tensors of one dtype, on one backend."""
    values = dispatch.promoted(name, operands, floating)
    like = next(x for x in values if type(x) is Tensor)
    return [
        x if type(x) is Tensor else Tensor.full((), x, like.backend, like.dtype) for x in values
    ]


def as_comparable(name: str, *operands: Operand) -> list[Tensor]:
    """`as_tensors`, but integers beside floats become float64, which keeps them apart."""
    tensors = as_tensors(name, *operands)
    if not dtypes.is_float(tensors[0].dtype):
        return tensors
    wide = [
        x.astype(FLOAT64) if type(x) is Tensor and dtypes.is_integer(x.dtype) else x
        for x in operands
    ]
    return as_tensors(name, *wide)


def apply_to_floats(op: Op, *operands: Operand) -> Tensor:
    tensors = as_tensors(op.name, *operands, floating=True)
    shapes.broadcast(op.name, *(x.shape for x in tensors))
    return dispatch.apply(op, *tensors)


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """With two or more coefficients, from the constant one up."""
    *lower, highest = coefficients
    result = x * highest + lower.pop()
    for coefficient in reversed(lower):
        result = result * x + coefficient
    return result


def is_negative(x: Tensor) -> Tensor:
    """Also for -0, but not for a NaN, whose sign no op can read."""
    return (x < 0.0) | (1.0 / x == -math.inf) if dtypes.is_float(x.dtype) else x < False


def with_sign_of(x: Tensor, size: Tensor) -> Tensor:
    return where(is_negative(x), -size, size)
