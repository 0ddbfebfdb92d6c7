"""Vectors and raw memory as functions that a kernel can call.

Addresses are plain integers. `arrays` is the address of a Python tuple of NumPy arrays: reading
their data pointers here saves a microsecond each in Python.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from . import memory
from .calls import Intrinsic
from .functions import OPERATIONS
from .vectors import ELEMENTS, I32, I64, LANES, Vector, call

_BYTE = ir.IntType(8)
word = Intrinsic(memory.word)
load, load_one = Intrinsic(memory.load), Intrinsic(memory.load_one)
gather, gather_at = Intrinsic(memory.gather), Intrinsic(memory.gather_at)


def _on_vectors(function: Callable[..., Any]) -> Intrinsic:
    return Intrinsic(lambda builder, *args: function(*args))


store, store_one = _on_vectors(memory.store), _on_vectors(memory.store_one)
scatter, scatter_at = _on_vectors(memory.scatter), _on_vectors(memory.scatter_at)


@Intrinsic
def set_word(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(memory.pointer(builder, address, I64), [index]))


@Intrinsic
def real(builder: Any, address: Any, index: Any) -> Any:
    return builder.bitcast(memory.word(builder, address, index), ir.DoubleType())


@Intrinsic
def data(builder: Any, arrays: Any, slot: Any) -> Any:
    # A tuple's items follow its header, and an array's data pointer follows the object header.
    array = memory.word(builder, builder.add(arrays, I64(tuple.__basicsize__)), slot)
    return memory.word(builder, builder.add(array, I64(object.__basicsize__)), I64(0))


@Intrinsic
def operand(builder: Any, args: Any, index: Any, arrays: Any) -> Any:
    """The address that words `index` and `index + 1` of `args` give as slot and offset."""
    offset = memory.word(builder, args, builder.add(index, I64(1)))
    return builder.add(data.emit(builder, arrays, memory.word(builder, args, index)), offset)


@Intrinsic
def stack_memory(builder: Any, size: Any) -> Any:
    """The address of `size` bytes that last until the kernel returns. Not for use in a loop."""
    block = builder.alloca(_BYTE, size)
    block.align = 64
    return builder.ptrtoint(block, I64)


@Intrinsic
def copy_bytes(builder: Any, target: Any, source: Any, count: Any) -> None:
    ends = [memory.pointer(builder, address, _BYTE) for address in (target, source)]
    call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), [*ends, count, ir.IntType(1)(0)])


@Intrinsic
def clear_bytes(builder: Any, target: Any, count: Any) -> None:
    args = [memory.pointer(builder, target, _BYTE), _BYTE(0), count, ir.IntType(1)(0)]
    call(builder, "llvm.memset.p0.i64", ir.VoidType(), args)


@Intrinsic
def prefetch(builder: Any, address: Any, level: Any) -> None:
    """Ask for this line of memory in the cache of this level. It need not exist."""
    for_reading, nearest, of_data = I32(0), I32(4 - level.constant), I32(1)
    args = [memory.pointer(builder, address, _BYTE), for_reading, nearest, of_data]
    call(builder, "llvm.prefetch.p0", ir.VoidType(), args)


@Intrinsic
def number(builder: Any, dtype: str, value: Any) -> Vector:
    """`value` in every lane."""
    value = ir.DoubleType()(value) if isinstance(value, float) else value
    kinds = {"double": "float64", "i64": "int64"}
    return Vector.splat(builder, value, kinds.get(str(value.type), "bool")).cast(dtype)


@Intrinsic
def ramp(builder: Any, start: Any, step: Any) -> Vector:
    steps = memory.lane_numbers(builder) * Vector.splat(builder, step, "int64")
    return steps + Vector.splat(builder, start, "int64")


@Intrinsic
def keep(builder: Any, vector: Vector, count: Any, filler: Vector) -> Vector:
    """`vector` with `filler` from lane `count` on."""
    return memory.whole_or_part(
        builder, count, lambda: vector, lambda lanes: lanes.choose(vector, filler)
    )


@Intrinsic
def any_lane(builder: Any, flags: Vector) -> Any:
    bits = builder.bitcast(flags.value, ir.IntType(LANES))
    return builder.zext(builder.icmp_unsigned("!=", bits, bits.type(0)), I64)


def across(combine: Callable[..., Vector], vector: Vector) -> Vector:
    """All lanes combined, in every lane."""
    for bit in range(LANES.bit_length() - 1):
        vector = combine(vector, vector.shuffle([lane ^ (1 << bit) for lane in range(LANES)]))
    return vector.shuffle([0] * LANES)


def _typed(function: Intrinsic, dtype: str) -> Intrinsic:
    return Intrinsic(lambda builder, *args: function.emit(builder, dtype, *args))


def _for_generated_code() -> dict[str, Any]:
    """Generated code names dtypes and operators in its calls, since numba has to read it too."""
    names = {"LANES": LANES, "word": word, "real": real, "data": data, "operand": operand}
    names |= {"ramp": ramp, "keep": keep, "store": store, "store_one": store_one}
    names |= {"scatter": scatter, "stack_memory": stack_memory}
    typed = {"load": load, "load_one": load_one, "gather": gather, "number": number}
    typed["cast"] = Intrinsic(lambda builder, dtype, x: x.cast(dtype))
    for dtype in ELEMENTS:
        names |= {f"{name}_{dtype}": _typed(function, dtype) for name, function in typed.items()}
    names |= {name: _on_vectors(function) for name, function in OPERATIONS.items()}
    for name in ("add", "maximum", "minimum"):
        names[f"{name}_lanes"] = _on_vectors(functools.partial(across, OPERATIONS[name]))
    return names


FOR_GENERATED_CODE = _for_generated_code()
