"""The largest or smallest of the rows that share an index."""

from .contraction import Kernel
from .functions import OPERATIONS
from .intrinsics import copy_bytes, load, operand, store, word
from .vectors import LANES, size_of


def extreme_rows(dtype: str, largest: bool) -> Kernel:
    """Takes (result, table, indices, values) and then the sizes. Each task owns some rows."""
    size, extreme = size_of(dtype), OPERATIONS["maximum" if largest else "minimum"]

    def kernel(args: int, arrays: int, task: int) -> None:
        result, table, rows, values = [operand(args, at, arrays) for at in (0, 2, 4, 6)]
        count, row_bytes, tasks, height = [word(args, at) for at in range(8, 12)]
        first, end = height * task // tasks, height * (task + 1) // tasks
        copy_bytes(result + first * row_bytes, table + first * row_bytes, (end - first) * row_bytes)
        for at in range(count):
            if first <= word(rows, at) < end:
                target, source = result + word(rows, at) * row_bytes, values + at * row_bytes
                for j in range(0, row_bytes, LANES * size):
                    left = (row_bytes - j) // size
                    best = extreme(load(dtype, target + j, left), load(dtype, source + j, left))
                    store(best, target + j, left)

    return kernel
