"""Kernels that follow indices. Each takes (result, source, indices) and then its sizes."""

from collections.abc import Callable

from .intrinsics import clear_bytes, copy_bytes, load, operand, set_word, store, word
from .vectors import LANES


def take(args: int, arrays: int, task: int) -> None:
    result, table, rows = (
        operand(args, 0, arrays),
        operand(args, 2, arrays),
        operand(args, 4, arrays),
    )
    count, row_bytes, tasks = word(args, 6), word(args, 7), word(args, 8)
    for at in range(count * task // tasks, count * (task + 1) // tasks):
        copy_bytes(result + at * row_bytes, table + word(rows, at) * row_bytes, row_bytes)


def add_rows(dtype: str, itemsize: int) -> Callable[[int, int, int], None]:
    def kernel(args: int, arrays: int, task: int) -> None:
        # Each task owns some rows of the result, so sums have one order whatever the threads do.
        result, values = operand(args, 0, arrays), operand(args, 2, arrays)
        rows, count, row_bytes = operand(args, 4, arrays), word(args, 6), word(args, 7)
        tasks, height = word(args, 8), word(args, 9)
        first, end = height * task // tasks, height * (task + 1) // tasks
        clear_bytes(result + first * row_bytes, (end - first) * row_bytes)
        for at in range(count):
            if first <= word(rows, at) < end:
                target, source = result + word(rows, at) * row_bytes, values + at * row_bytes
                for j in range(0, row_bytes, LANES * itemsize):
                    left = (row_bytes - j) // itemsize
                    total = load(dtype, target + j, left) + load(dtype, source + j, left)
                    store(total, target + j, left)

    return kernel


def check_index(args: int, arrays: int, task: int) -> None:
    """Report the first bad index in `status`, and pass on 0 to keep later kernels in bounds."""
    result, indices = operand(args, 0, arrays), operand(args, 2, arrays)
    status, lowest, size = operand(args, 4, arrays), word(args, 7), word(args, 8)
    for at in range(word(args, 6)):
        index = word(indices, at)
        if not lowest <= index < size:
            if word(status, 0) == 0:
                set_word(status, 0, word(args, 9))
                set_word(status, 1, index)
            index = 0
        set_word(result, at, index + size if index < 0 else index)
