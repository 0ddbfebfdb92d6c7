"""SIMD values at the time that code is generated.

LLVM's own vectorizer gives up on `exp`, on reductions and on buffers that are read and written,
so kernels spell their vectors out. Arithmetic on a `Vector` emits LLVM instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from .. import machine

LANES = machine.lanes()
I32, I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
ELEMENTS = {
    **_FLOATS,
    **{f"{sign}int{bits}": ir.IntType(bits) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bfloat16": ir.IntType(16),
    "bool": ir.IntType(1),
}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}


def size_of(dtype: str) -> int:
    """The bytes of one element."""
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def vector_type(dtype: str) -> Any:
    return ir.VectorType(ELEMENTS[dtype], LANES)


def call(builder: Any, name: str, result: Any, args: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args)


def suffix(dtype: str) -> str:
    element = str(ELEMENTS[dtype])
    return f"v{LANES}{_SUFFIXES.get(element, element)}"


def _arithmetic(for_floats: str, for_integers: str) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        emit = getattr(self.builder, for_floats if self.is_float else for_integers)
        return self.like(emit(self.value, self.lift(other).value))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        builder = self.builder
        if self.is_float:
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if self.is_signed else builder.icmp_unsigned
        return Vector(builder, compare(symbol, self.value, self.lift(other).value), "bool")

    return method


class Vector:
    def __init__(self, builder: Any, value: Any, dtype: str) -> None:
        self.builder, self.value, self.dtype = builder, value, dtype
        self.is_float, self.is_signed = dtype in _FLOATS, dtype.startswith("int")

    @staticmethod
    def splat(builder: Any, scalar: Any, dtype: str) -> Vector:
        first = builder.insert_element(vector_type(dtype)(ir.Undefined), scalar, I32(0))
        return Vector(builder, first, dtype).shuffle([0] * LANES)

    def like(self, value: Any) -> Vector:
        return Vector(self.builder, value, self.dtype)

    def lift(self, other: Any) -> Vector:
        if isinstance(other, Vector):
            return other
        return self.like(
            vector_type(self.dtype)([float(other) if self.is_float else other] * LANES)
        )

    __add__, __sub__ = _arithmetic("fadd", "add"), _arithmetic("fsub", "sub")
    __mul__, __truediv__ = _arithmetic("fmul", "mul"), _arithmetic("fdiv", "")
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __xor__, __lshift__ = _arithmetic("", "xor"), _arithmetic("", "shl")
    __lt__, __le__, __gt__ = _comparison("<"), _comparison("<="), _comparison(">")
    equal, not_equal = _comparison("=="), _comparison("!=")

    def __rshift__(self, other: Any) -> Vector:
        shift = self.builder.ashr if self.is_signed else self.builder.lshr
        return self.like(shift(self.value, self.lift(other).value))

    def __neg__(self) -> Vector:
        return self.like(self.builder.fneg(self.value)) if self.is_float else self.lift(0) - self

    def choose(self, if_true: Any, if_false: Any) -> Vector:
        model = if_true if isinstance(if_true, Vector) else if_false
        branches = (model.lift(if_true).value, model.lift(if_false).value)
        result: Vector = model.like(self.builder.select(self.value, *branches))
        return result

    def shuffle(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        mask = ir.VectorType(I32, LANES)(list(lanes))
        return self.like(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def builtin(self, name: str, *others: Any) -> Vector:
        """An LLVM intrinsic such as `sqrt`."""
        args = [self.value, *(self.lift(other).value for other in others)]
        return self.like(
            call(self.builder, f"llvm.{name}.{suffix(self.dtype)}", self.value.type, args)
        )

    def fma(self, factor: Any, term: Any) -> Vector:
        return self.builtin("fmuladd", factor, term)

    def by_lane(self, name: str, *others: Vector) -> Vector:
        """A function of the C library, called on each lane."""
        name, result = name + "f" * (self.dtype == "float32"), self.value
        for lane in map(I32, range(LANES)):
            args = [self.builder.extract_element(x.value, lane) for x in (self, *others)]
            value = call(self.builder, name, ELEMENTS[self.dtype], args)
            result = self.builder.insert_element(result, value, lane)
        return self.like(result)

    def _emit(self, instruction: str, dtype: str) -> Vector:
        value = getattr(self.builder, instruction)(self.value, vector_type(dtype))
        return Vector(self.builder, value, dtype)

    def bits_as(self, dtype: str) -> Vector:
        return self._emit("bitcast", dtype)

    def cast(self, dtype: str) -> Vector:
        if dtype == self.dtype:
            return self
        if self.dtype == "bfloat16":
            return (self._emit("zext", "uint32") << 16).bits_as("float32").cast(dtype)
        if dtype == "bfloat16":  # round to nearest even, and keep NaN from carrying into the sign
            single = self.cast("float32")
            bits = single.bits_as("uint32")
            rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
            return single.equal(single).choose(rounded, 0x7FC0)._emit("trunc", dtype)
        if "float16" in (self.dtype, dtype) and "float32" not in (self.dtype, dtype):
            return self.cast("float32").cast(dtype)  # CPUs convert only between these two
        if dtype == "bool":
            return self.not_equal(0)
        if self.is_float and dtype in _FLOATS:
            return self._emit("fpext" if dtype > self.dtype else "fptrunc", dtype)
        if self.is_float:
            return self._emit("fptosi" if dtype.startswith("int") else "fptoui", dtype)
        if dtype in _FLOATS:
            return self._emit("sitofp" if self.is_signed else "uitofp", dtype)
        if ELEMENTS[dtype].width > ELEMENTS[self.dtype].width:
            return self._emit("sext" if self.is_signed else "zext", dtype)
        return self._emit("trunc", dtype)
