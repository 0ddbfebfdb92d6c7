"""Byte offsets along a group of axes, which a kernel walks as if they were one.

`axes` is the address of their number, followed by the size and the stride of each, innermost
first. There are at least two.
"""

from .calls import Inlined, Subroutine
from .intrinsics import ramp, set_word, stack_memory, store, word
from .vectors import LANES


@Inlined
def new_table(length: int) -> int:
    """Stack memory for `fill`."""
    return stack_memory((length + LANES) * 8)


@Inlined
def offset_of(axes: int, position: int) -> int:
    offset = 0
    for axis in range(1, 2 * word(axes, 0), 2):
        size, stride = word(axes, axis), word(axes, axis + 1)
        if position < size:
            offset += position * stride
            break
        offset += position % size * stride
        position //= size
    return offset


@Subroutine
def fill(table: int, axes: int, first: int, end: int, overhang: int) -> None:
    """Write the offsets of the positions from `first` up to `end`.

    `overhang` repeats of the last one follow them, so that a tile needs no mask.
    """
    size, stride, runs, run_stride = word(axes, 1), word(axes, 2), word(axes, 3), word(axes, 4)
    place, run, start = first, 0, 0
    if first >= size:
        place, run = first % size, first // size % runs
        start = offset_of(axes, first - place)
    while True:
        count = min(size - place, end - first)
        offsets, step = ramp(start + place * stride, stride), ramp(LANES * stride, 0)
        for at in range(0, count, LANES):
            store(offsets, table + at * 8)
            offsets += step
        table, first = table + count * 8, first + count
        if first == end:
            break
        # A run can be as short as a convolution's kernel, so the next one is found by adding.
        place, run, start = 0, run + 1, start + run_stride
        if run == runs:
            run, start = 0, offset_of(axes, first)
    for at in range(overhang):
        set_word(table, at, start + (place + count - 1) * stride)


@Inlined
def even_steps(length: int, stride: int) -> int:
    """A new table of offsets along one axis."""
    table = new_table(length)
    for at in range(0, length, LANES):
        store(ramp(at * stride, stride), table + at * 8)
    return table


@Inlined
def cut(words: int, task: int) -> tuple[int, int, int, int]:
    """Of an axis with these `words`, the number, start and end of the block that `task` takes.
    Before them comes the task's number among the blocks of the axes further out."""
    length, block, blocks = word(words, 0), word(words, 1), word(words, 2)
    rest, number = (task, 0) if blocks == 1 else (task // blocks, task % blocks)
    return rest, number, number * block, min((number + 1) * block, length)
