"""Loads and stores of vectors at plain integer addresses.

Each takes the number of elements that remain, so one loop body also serves the tail.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .vectors import ELEMENTS, I32, I64, LANES, Vector, call, suffix, vector_type


def _in_memory(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def pointer(builder: Any, address: Any, to: Any) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def word(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(builder.gep(pointer(builder, address, I64), [index]))


def lane_numbers(builder: Any, dtype: str = "int64") -> Vector:
    return Vector(builder, vector_type(dtype)(list(range(LANES))), dtype)


def within(builder: Any, count: Any) -> Vector:
    """True in the first `count` lanes, which are fewer than all."""
    return lane_numbers(builder, "int32") < Vector.splat(
        builder, builder.trunc(count, I32), "int32"
    )


def load_one(builder: Any, dtype: str, address: Any) -> Vector:
    scalar = builder.load(pointer(builder, address, ELEMENTS[_in_memory(dtype)]), align=1)
    return Vector.splat(builder, scalar, _in_memory(dtype)).cast(dtype)


def store_one(vector: Vector, address: Any, lane: Any = None) -> None:
    builder, vector = vector.builder, vector.cast(_in_memory(vector.dtype))
    scalar = builder.extract_element(vector.value, I32(0) if lane is None else lane)
    builder.store(scalar, pointer(builder, address, scalar.type), align=1)


def whole_or_part(
    builder: Any, count: Any, whole: Callable[[], Any], part: Callable[[Vector], Any]
) -> Any:
    """`whole()` if `count` is None or fills a vector, or else `part` of the lanes that it fills."""
    if count is None or (isinstance(count, ir.Constant) and count.constant >= LANES):
        return whole()
    is_whole, results = builder.icmp_signed(">=", count, I64(LANES)), []
    with builder.if_else(is_whole, likely=True) as branches:
        with branches[0]:
            results.append((whole(), builder.block))
        with branches[1]:
            results.append((part(within(builder, count)), builder.block))
    if (first := results[0][0]) is None:
        return None
    phi = builder.phi(first.value.type)
    for vector, block in results:
        phi.add_incoming(vector.value, block)
    return first.like(phi)


def load(builder: Any, dtype: str, address: Any, count: Any = None) -> Vector:
    """Lanes from `count` on are zero, and their memory is not touched."""
    stored = _in_memory(dtype)
    kind = vector_type(stored)
    source = pointer(builder, address, kind)

    def whole() -> Vector:
        return Vector(builder, builder.load(source, align=1), stored)

    def part(lanes: Vector) -> Vector:
        name, args = f"llvm.masked.load.{suffix(stored)}.p0", [source, I32(1), lanes.value]
        return Vector(builder, call(builder, name, kind, [*args, kind(None)]), stored)

    result: Vector = whole_or_part(builder, count, whole, part)
    return result.cast(dtype)


def store(vector: Vector, address: Any, count: Any = None) -> None:
    builder, vector = vector.builder, vector.cast(_in_memory(vector.dtype))
    target = pointer(builder, address, vector.value.type)

    def whole() -> None:
        builder.store(vector.value, target, align=1)

    def part(lanes: Vector) -> None:
        args = [vector.value, target, I32(1), lanes.value]
        call(builder, f"llvm.masked.store.{suffix(vector.dtype)}.p0", ir.VoidType(), args)

    whole_or_part(builder, count, whole, part)


def _lane_addresses(builder: Any, address: Any, stride: Any, count: Any) -> list[tuple[Any, Any]]:
    """Each lane and its address. Lanes past the end repeat lane 0."""
    lanes = [I64(lane) for lane in range(LANES)]
    lanes = [builder.select(builder.icmp_signed("<", at, count), at, I64(0)) for at in lanes]
    return [(lane, builder.add(address, builder.mul(lane, stride))) for lane in lanes]


def gather(builder: Any, dtype: str, address: Any, stride: Any, count: Any) -> Vector:
    sources = [source for _, source in _lane_addresses(builder, address, stride, count)]
    return gather_at(builder, dtype, sources, I64(0))


def gather_at(builder: Any, dtype: str, starts: Sequence[Any], offset: Any) -> Vector:
    """Each lane from `offset` bytes past its own start."""
    stored = _in_memory(dtype)
    result = vector_type(stored)(ir.Undefined)
    for at, start in enumerate(starts):
        source = pointer(builder, builder.add(start, offset), ELEMENTS[stored])
        result = builder.insert_element(result, builder.load(source, align=1), I32(at))
    return Vector(builder, result, stored).cast(dtype)


def scatter(vector: Vector, address: Any, stride: Any, count: Any) -> None:
    for lane, target in _lane_addresses(vector.builder, address, stride, count):
        store_one(vector, target, lane)


def scatter_at(vector: Vector, starts: Sequence[Any], offset: Any) -> None:
    for lane, start in enumerate(starts):
        store_one(vector, vector.builder.add(start, offset), I32(lane))
