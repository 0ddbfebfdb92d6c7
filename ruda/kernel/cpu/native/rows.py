"""Kernels that follow indices. Each takes (result, source, indices) and then its sizes."""

from collections.abc import Callable

from .intrinsics import clear_bytes, copy_bytes, load, operand, set_word, store, word
from .vectors import LANES


def take(args: int, arrays: int, task: int) -> None:
    result, table, rows = [operand(args, at, arrays) for at in (0, 2, 4)]
    count, row_bytes, tasks = word(args, 6), word(args, 7), word(args, 8)
    for at in range(count * task // tasks, count * (task + 1) // tasks):
        copy_bytes(result + at * row_bytes, table + word(rows, at) * row_bytes, row_bytes)


def put(args: int, arrays: int, task: int) -> None:
    """The inverse of `take`, for distinct indices."""
    table, values, rows = [operand(args, at, arrays) for at in (0, 2, 4)]
    count, row_bytes, tasks = word(args, 6), word(args, 7), word(args, 8)
    for at in range(count * task // tasks, count * (task + 1) // tasks):
        copy_bytes(table + word(rows, at) * row_bytes, values + at * row_bytes, row_bytes)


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


def append(args: int, arrays: int, task: int) -> None:
    """Takes (result, old, new, length, places), for one element of the batch.

    If the result `has_marks`, a word before it tells how many of its rows may be other than zero.
    """
    capacity, count, row_bytes, has_marks = [word(args, at) for at in range(10, 14)]
    result, old = [operand(args, at, arrays) + task * capacity * row_bytes for at in (0, 2)]
    start = max(min(word(operand(args, 6, arrays), 0), capacity), 0)
    end, written = min(start + count, capacity), capacity
    copy_bytes(result, old, start * row_bytes)
    new = operand(args, 4, arrays) + task * count * row_bytes
    copy_bytes(result + start * row_bytes, new, (end - start) * row_bytes)
    if has_marks:
        written = word(operand(args, 0, arrays), -1 - task)
        set_word(operand(args, 0, arrays), -1 - task, end)
    clear_bytes(result + end * row_bytes, max(written - end, 0) * row_bytes)
