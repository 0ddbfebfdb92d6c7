"""Python's operators on 64-bit LLVM integers. A comparison gives 0 or 1."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from .vectors import I64

_INSTRUCTIONS: dict[Any, str] = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.xor: "xor",
    operator.lshift: "shl",
    operator.rshift: "ashr",
}
_COMPARISONS: dict[Any, str] = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}


def lifted(value: Any) -> Any:
    return I64(int(value)) if isinstance(value, int) else value


def truth(builder: Any, value: Any) -> Any:
    if isinstance(value, ir.CastInstr) and value.opname == "zext":
        return value.operands[0]
    return builder.icmp_signed("!=", lifted(value), I64(0))


def operate(builder: Any, function: Callable[..., Any], a: Any, b: Any = 0) -> Any:
    """`//` and `%` round down, as Python's do, but need a positive divisor."""
    a, b = lifted(a), lifted(b)
    if function in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[function])(a, b)
    if function in _COMPARISONS:
        return builder.zext(builder.icmp_signed(_COMPARISONS[function], a, b), I64)
    if function in (min, max):
        return builder.select(builder.icmp_signed("<" if function is min else ">", a, b), a, b)
    if function is operator.neg:
        return builder.neg(a)
    if function is operator.not_:
        return operate(builder, operator.eq, a, 0)
    sign = builder.ashr(a, I64(63))  # for a negative a, a // b = ~(~a // b)
    quotient = builder.xor(builder.udiv(builder.xor(a, sign), b), sign)
    if function is operator.floordiv:
        return quotient
    if function is operator.mod:
        return builder.sub(a, builder.mul(quotient, b))
    raise TypeError(f"a kernel's integers have no operator {function.__name__}")
