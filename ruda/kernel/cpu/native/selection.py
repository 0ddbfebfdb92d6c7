"""The k largest of each row, by a heap of the best so far. Most vectors fail one comparison."""

from .calls import Inlined, Subroutine
from .contraction import Kernel
from .intrinsics import any_lane, load, number, operand, set_word, stack_memory, store, word
from .vectors import LANES, Vector, size_of


def _ranks(x: Vector, largest: bool) -> Vector:
    """Integers that are greater for better values. NaN counts as largest, and -0 as 0."""
    if x.dtype == "bfloat16" or x.is_float:
        x = x.cast("float64")
        bits = x.equal(x).choose((x + 0).bits_as("int64"), 2**63 - 1)
        x = bits ^ ((bits >> 63) & (2**63 - 1))
    x = x.bits_as("int64") ^ -(2**63) if x.dtype == "uint64" else x.cast("int64")
    return x if largest else x ^ -1


@Inlined
def _is_worse(rank: int, place: int, other_rank: int, other_place: int) -> bool:
    return rank < other_rank or (rank == other_rank and place > other_place)


@Subroutine
def _sift(ranks: int, places: int, count: int, at: int, rank: int, place: int) -> None:
    """Put an entry at `at` or below, in a heap whose root is its worst."""
    while 2 * at + 1 < count:
        child = 2 * at + 1
        other = min(child + 1, count - 1)
        if _is_worse(
            word(ranks, other), word(places, other), word(ranks, child), word(places, child)
        ):
            child = other
        if _is_worse(rank, place, word(ranks, child), word(places, child)):
            break
        set_word(ranks, at, word(ranks, child))
        set_word(places, at, word(places, child))
        at = child
    set_word(ranks, at, rank)
    set_word(places, at, place)


def top(dtype: str, largest: bool) -> Kernel:
    """Takes (places, room for their ranks, rows) and then the sizes."""
    size = size_of(dtype)

    def kernel(args: int, arrays: int, task: int) -> None:
        rows, length, k, tasks = [word(args, at) for at in range(6, 10)]
        lanes = stack_memory(LANES * 8)
        for row in range(rows * task // tasks, rows * (task + 1) // tasks):
            places, ranks = [operand(args, at, arrays) + row * k * 8 for at in (0, 2)]
            values = operand(args, 4, arrays) + row * length * size
            for at in range(k):  # entries that any element beats, since they lie past the end
                set_word(ranks, at, -(2**63))
                set_word(places, at, length + k - at)
            for at in range(0, length, LANES):
                found = _ranks(load(dtype, values + at * size, length - at), largest)
                if word(places, 0) < length and not any_lane(
                    found > number("int64", word(ranks, 0))
                ):
                    continue
                store(found, lanes)
                for place in range(at, min(at + LANES, length)):
                    if _is_worse(word(ranks, 0), word(places, 0), word(lanes, place - at), place):
                        _sift(ranks, places, k, 0, word(lanes, place - at), place)
            for taken in range(1, k):  # the worst goes to the end
                last = k - taken
                rank, place = word(ranks, last), word(places, last)
                set_word(places, last, word(places, 0))
                _sift(ranks, places, last, 0, rank, place)

    return kernel
