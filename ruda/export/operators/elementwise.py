"""Element-wise primitives and activations."""

import functools
import math

import numpy as np

from ...tensor import ops
from ...tensor.composites import activations
from ...tensor.dtypes import BOOL, INT64, DType, is_float
from ..graph import Graph, Operand, Wire
from ..program import Form
from . import movement, windows
from .table import arithmetic_dtype, writes

_UINT64 = np.dtype("uint64")

_ARITHMETIC = {
    ops.ABS: "Abs",
    ops.SIGN: "Sign",
    ops.SQRT: "Sqrt",
    ops.FLOOR: "Floor",
    ops.CEIL: "Ceil",
    ops.RINT: "Round",
    ops.EXP: "Exp",
    ops.LOG: "Log",
    ops.SIN: "Sin",
    ops.COS: "Cos",
    ops.TANH: "Tanh",
    ops.ERF: "Erf",
    ops.ADD: "Add",
    ops.SUBTRACT: "Sub",
    ops.MULTIPLY: "Mul",
    ops.MAXIMUM: "Max",
    ops.MINIMUM: "Min",
    activations.RELU: "Relu",
    activations.SIGMOID: "Sigmoid",
    activations.SOFTPLUS: "Softplus",
    activations.HARD_SWISH: "HardSwish",
    activations.HARD_SIGMOID: "HardSigmoid",
}
_COMPARISONS = {ops.EQUAL: "Equal", ops.LESS: "Less", ops.LESS_EQUAL: "LessOrEqual"}
_LOGIC = {ops.AND: "And", ops.OR: "Or", ops.XOR: "Xor", ops.INVERT: "Not"}


def _arithmetic(kind: str, graph: Graph, result: Form, *inputs: Operand, **attrs: float) -> str:
    dtype = arithmetic_dtype(result.dtype)
    computed = graph.add(kind, *(graph.operand(x, dtype) for x in inputs), **attrs)
    return graph.cast(computed, dtype, result.dtype)


def _comparison(kind: str, graph: Graph, result: Form, a: Operand, b: Operand) -> str:
    dtype = arithmetic_dtype(next(x.dtype for x in (a, b) if isinstance(x, Wire)))
    return graph.add(kind, graph.operand(a, dtype), graph.operand(b, dtype))


def _logic(kind: str, graph: Graph, result: Form, *inputs: Operand) -> str:
    kind = kind if result.dtype == BOOL else f"Bitwise{kind}"
    return graph.add(kind, *(graph.operand(x, result.dtype) for x in inputs))


for _op, _kind in _ARITHMETIC.items():
    writes(_op)(functools.partial(_arithmetic, _kind))
for _op, _kind in _COMPARISONS.items():
    writes(_op)(functools.partial(_comparison, _kind))
for _op, _kind in _LOGIC.items():
    writes(_op)(functools.partial(_logic, _kind))


@writes(ops.NEGATIVE)
def _negative(graph: Graph, result: Form, x: Wire) -> str:
    if x.dtype.kind == "u":
        return _arithmetic("Sub", graph, result, 0, x)
    return _arithmetic("Neg", graph, result, x)


@writes(ops.POWER)
def _power(graph: Graph, result: Form, x: Operand, exponent: Operand) -> str:
    dtype = INT64 if result.dtype == _UINT64 else result.dtype  # `Pow` takes no unsigned base
    power = _arithmetic("Pow", graph, Form(result.shape, dtype), x, exponent)
    return graph.cast(power, dtype, result.dtype)


@writes(ops.NOT_EQUAL)
def _not_equal(graph: Graph, result: Form, a: Operand, b: Operand) -> str:
    return graph.add("Not", _comparison("Equal", graph, result, a, b))


@writes(ops.CAST)
def _cast(graph: Graph, result: Form, x: Wire, dtype: DType) -> str:
    return graph.operand(x, dtype)


@writes(ops.WHERE)
def _where(graph: Graph, result: Form, condition: Wire, a: Operand, b: Operand) -> str:
    if movement.is_true(condition) and isinstance(a, Wire) and a.shape == result.shape:
        return a.name  # what is left of padding by nothing
    if padded := movement.padded_by_where(condition, a, b):
        return movement.pad(graph, *padded)
    dtype = arithmetic_dtype(result.dtype)
    chosen = graph.add("Where", condition, graph.operand(a, dtype), graph.operand(b, dtype))
    return graph.cast(chosen, dtype, result.dtype)


@writes(ops.DIVIDE)
def _divide(graph: Graph, result: Form, a: Operand, b: Operand) -> str:
    return windows.mean_of_windows(graph, a, b) or _arithmetic("Div", graph, result, a, b)


@writes(ops.EXPM1)
def _expm1(graph: Graph, result: Form, x: Wire) -> str:
    """tanh(x / 2)·(eˣ + 1), in which nothing cancels near 0."""
    half = graph.add("Tanh", graph.add("Mul", x, graph.array(0.5, x.dtype)))
    return graph.add("Mul", half, graph.add("Add", graph.add("Exp", x), graph.array(1, x.dtype)))


@writes(ops.LOG1P)
def _log1p(graph: Graph, result: Form, x: Wire) -> str:
    """ln(u)·x / (u - 1) for u = 1 + x, which undoes the rounding of u."""
    one = graph.array(1, x.dtype)
    u = graph.add("Add", x, one)
    corrected = graph.add("Mul", graph.add("Log", u), graph.add("Div", x, graph.add("Sub", u, one)))
    is_infinite = graph.add("Equal", u, graph.array(math.inf, x.dtype))
    is_x = graph.add("Or", graph.add("Equal", u, one), is_infinite)
    return graph.add("Where", is_x, x, corrected)


def _float_remainder(graph: Graph, a: str, b: str, dtype: DType) -> tuple[str, str]:
    """The remainder with the sign of `a`, and where that is not the sign of `b`."""
    rest, zero = graph.add("Mod", a, b, fmod=1), graph.array(0, dtype)
    signs = graph.add("Mul", graph.add("Sign", rest), graph.add("Sign", b))
    return rest, graph.add("Less", signs, zero)


@writes(ops.REMAINDER)
def _remainder(graph: Graph, result: Form, a: Operand, b: Operand) -> str:
    if not is_float(result.dtype):
        return _arithmetic("Mod", graph, result, a, b)
    divisor = graph.operand(b, result.dtype)
    rest, differs = _float_remainder(graph, graph.operand(a, result.dtype), divisor, result.dtype)
    return graph.add("Where", differs, graph.add("Add", rest, divisor), rest)


@writes(ops.FLOOR_DIVIDE)
def _floor_divide(graph: Graph, result: Form, a: Operand, b: Operand) -> str:
    dtype = arithmetic_dtype(result.dtype)
    dividend, divisor = graph.operand(a, dtype), graph.operand(b, dtype)
    if not is_float(dtype):
        return graph.cast(graph.floor_divide(dividend, divisor), dtype, result.dtype)
    rest, differs = _float_remainder(graph, dividend, divisor, dtype)
    whole = graph.add("Round", graph.add("Div", graph.add("Sub", dividend, rest), divisor))
    return graph.add("Sub", whole, graph.cast(differs, BOOL, dtype))


def _shift(direction: str, graph: Graph, result: Form, x: Operand, count: Operand) -> str:
    """`BitShift` takes only unsigned integers, and leaves a count beyond their width open."""
    dtype = result.dtype
    is_within = isinstance(count, int) and 0 <= count < 8 * dtype.itemsize
    if is_within and dtype.name in ("uint8", "uint32", "uint64"):
        operands = graph.operand(x, dtype), graph.operand(count, dtype)
        return graph.add("BitShift", *operands, direction=direction)
    bits, counts = (graph.cast(graph.operand(v, dtype), dtype, _UINT64) for v in (x, count))
    signs, last = graph.array(0, _UINT64), graph.array(63, _UINT64)
    if direction == "RIGHT" and dtype.kind == "i":  # a negative number is shifted as its complement
        top = graph.add("BitShift", bits, last, direction=direction)
        signs = graph.add("Mul", top, graph.array(2**64 - 1, _UINT64))
    plain, limited = graph.add("BitwiseXor", bits, signs), graph.add("Min", counts, last)
    shifted = graph.add("BitShift", plain, limited, direction=direction)
    is_kept = graph.cast(graph.add("LessOrEqual", counts, last), BOOL, _UINT64)
    restored = graph.add("BitwiseXor", graph.add("Mul", shifted, is_kept), signs)
    return graph.cast(restored, _UINT64, dtype)


writes(ops.LEFT_SHIFT)(functools.partial(_shift, "LEFT"))
writes(ops.RIGHT_SHIFT)(functools.partial(_shift, "RIGHT"))


@writes(activations.GELU)
def _gelu(graph: Graph, result: Form, x: Wire, approximate: bool) -> str:
    return graph.add("Gelu", x, approximate="tanh" if approximate else "none")


@writes(activations.SILU)
def _silu(graph: Graph, result: Form, x: Wire) -> str:
    return graph.add("Mul", x, graph.add("Sigmoid", x))
