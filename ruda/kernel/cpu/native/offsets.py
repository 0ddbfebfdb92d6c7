"""Byte offsets along a group of axes, which a kernel walks as if they were one.

`axes` is the address of their number, followed by the size and the stride of each, innermost
first. There are at least two.
"""

from typing import Any

from numba import types
from numba.extending import register_jitable

from ..machine import BLOCK_COLUMNS, BLOCK_ROWS, DEPTH
from .intrinsics import BARE, FOR_GENERATED_CODE, native, set_word, word
from .vectors import I64, LANES

_ramp, _add, _store = (FOR_GENERATED_CODE[name] for name in ("ramp", "add", "store"))


@native(types.int64)
def new_table(builder: Any, unused: Any) -> Any:
    """Stack memory for `fill`."""
    with builder.goto_entry_block():
        table = builder.alloca(I64, max(BLOCK_COLUMNS, BLOCK_ROWS, DEPTH) + 2 * LANES)
        table.align = 64
    return builder.ptrtoint(table, I64)


@register_jitable(**BARE)  # type: ignore[untyped-decorator]
def offset_of(axes: int, position: int) -> int:
    offset = 0
    for axis in range(1, 2 * word(axes, 0), 2):
        size, stride = word(axes, axis), word(axes, axis + 1)
        if position < size:
            return offset + position * stride  # type: ignore[no-any-return]
        offset += position % size * stride
        position //= size
    return offset


@register_jitable(**BARE)  # type: ignore[untyped-decorator]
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
        count = size - place if size - place < end - first else end - first
        offsets, step = _ramp(start + place * stride, stride), _ramp(LANES * stride, 0)
        at, table, first = table, table + count * 8, first + count
        while at < table:
            _store(offsets, at, LANES)
            offsets, at = _add(offsets, step), at + LANES * 8
        if first == end:
            break
        # A run can be as short as a convolution's kernel, so the next one is found by adding.
        place, run, start = 0, run + 1, start + run_stride
        if run == runs:
            run, start = 0, offset_of(axes, first)
    for at in range(overhang):
        set_word(table, at, start + (place + count - 1) * stride)
