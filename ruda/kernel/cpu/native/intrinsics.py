"""Vectors and raw memory as functions that a numba kernel can call.

Addresses are plain integers. `arrays` is the address of a Python tuple of NumPy arrays: reading
their data pointers here saves a microsecond each in Python.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from . import memory
from .functions import OPERATIONS
from .vectors import ELEMENTS, I64, LANES, Vector, vector_type

# numba's options for a function that only machine code calls, and that cannot raise.
BARE = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"vector_{element}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, vector_type(kind.element))


def native(result: Any = types.none, arity: int | None = None) -> Callable[..., Any]:
    """Make `emit(builder, *args)` callable from numba.

    `result` is a numba type, or the position of the argument whose type the result has.
    Vectors arrive as `Vector`, and integers as 64-bit LLVM values.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            args = [
                Vector(builder, value, kind.element) if isinstance(kind, VectorType) else value
                for kind, value in zip(signature.args, values)
            ]
            value = emit(builder, *args)
            value = context.get_dummy_value() if value is None else value
            return value.value if isinstance(value, Vector) else value

        def signature(*kinds: Any) -> Any:
            kinds = tuple(types.int64 if isinstance(k, types.Integer) else k for k in kinds)
            return (kinds[result] if isinstance(result, int) else result)(*kinds), generate

        # numba reads the number of arguments from the function's own signature.
        names = ", ".join(f"a{at}" for at in range(arity or emit.__code__.co_argcount - 1))
        return intrinsic(eval(f"lambda context, {names}: signature({names})", locals()))

    return decorate


@native(types.int64)
def word(builder: Any, address: Any, index: Any) -> Any:
    return memory.word(builder, address, index)


@native()
def set_word(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(memory.pointer(builder, address, I64), [index]))


@native(types.float64)
def real(builder: Any, address: Any, index: Any) -> Any:
    return builder.bitcast(memory.word(builder, address, index), ir.DoubleType())


def _data(builder: Any, arrays: Any, slot: Any) -> Any:
    # A tuple's items follow its header, and an array's data pointer follows the object header.
    array = memory.word(builder, builder.add(arrays, I64(tuple.__basicsize__)), slot)
    return memory.word(builder, builder.add(array, I64(object.__basicsize__)), I64(0))


data = native(types.int64)(_data)


@native(types.int64)
def operand(builder: Any, args: Any, index: Any, arrays: Any) -> Any:
    """The address that words `index` and `index + 1` of `args` give as slot and offset."""
    offset = memory.word(builder, args, builder.add(index, I64(1)))
    return builder.add(_data(builder, arrays, memory.word(builder, args, index)), offset)


@native()
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    ends = (memory.pointer(builder, address, ir.IntType(8)) for address in (target, source))
    cgutils.raw_memcpy(builder, *ends, count, 1)


@native()
def clear_bytes(builder: Any, target: Any, count: Any) -> None:
    cgutils.memset(builder, memory.pointer(builder, target, ir.IntType(8)), count, 0)


def _number(dtype: str, builder: Any, value: Any) -> Vector:
    kinds = {"double": "float64", "i64": "int64"}
    return Vector.splat(builder, value, kinds.get(str(value.type), "bool")).cast(dtype)


def _ramp(builder: Any, start: Any, step: Any) -> Vector:
    steps = memory.lane_numbers(builder) * Vector.splat(builder, step, "int64")
    return steps + Vector.splat(builder, start, "int64")


def _keep(builder: Any, vector: Vector, count: Any, filler: Vector) -> Any:
    """`vector` with `filler` from lane `count` on."""
    result = cgutils.alloca_once_value(builder, vector.value)
    with cgutils.if_unlikely(builder, builder.icmp_signed("<", count, I64(LANES))):
        builder.store(memory.within(builder, count).choose(vector, filler).value, result)
    return builder.load(result)


def _across(combine: Callable[..., Vector], builder: Any, vector: Vector) -> Vector:
    """All lanes combined, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        vector = combine(vector, vector.shuffle([lane ^ (1 << bit) for lane in range(LANES)]))
    return vector.shuffle([0] * LANES)


def _on_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, *args: function(*args)


def _typed(function: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    return lambda builder, *args: function(builder, dtype, *args)


def _for_generated_code() -> dict[str, Any]:
    names = {"LANES": LANES, "word": word, "real": real, "data": data, "operand": operand}
    names |= {"ramp": native(VectorType("int64"))(_ramp), "keep": native(0)(_keep)}
    for store, arity in ((memory.store, 3), (memory.store_one, 2), (memory.scatter, 4)):
        names[store.__name__] = native(arity=arity)(_on_vectors(store))
    for dtype in ELEMENTS:
        kind = VectorType(dtype)
        for load, arity in ((memory.load, 2), (memory.load_one, 1), (memory.gather, 3)):
            names[f"{load.__name__}_{dtype}"] = native(kind, arity)(_typed(load, dtype))
        names[f"number_{dtype}"] = native(kind, 1)(functools.partial(_number, dtype))
        names[f"cast_{dtype}"] = native(kind, 1)(lambda _, x, dtype=dtype: x.cast(dtype))
    for name, function in OPERATIONS.items():
        result = VectorType("bool") if name.endswith(("equal", "less")) else -1
        arity = 3 if name == "where" else getattr(getattr(np, name, None), "nin", 1)
        names[name] = native(result, arity)(_on_vectors(function))
    for name in ("add", "maximum", "minimum"):
        names[f"{name}_lanes"] = native(0, 1)(functools.partial(_across, OPERATIONS[name]))
    return names


FOR_GENERATED_CODE = _for_generated_code()
