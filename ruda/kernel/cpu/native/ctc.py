"""The two passes of CTC, for one sequence in each task. `tensor.composites.ctc` has the method.

Vectors run along the target. Its labels have one word before them and a vector's worth after them.
"""

import math

import numpy as np

from .calls import Inlined, unrolled
from .contraction import Kernel
from .functions import OPERATIONS
from .intrinsics import (
    across,
    any_lane,
    clear_bytes,
    gather_at,
    load,
    load_one,
    number,
    operand,
    ramp,
    stack_memory,
    store,
    store_one,
    word,
)
from .vectors import LANES, Vector, size_of

_FROM_BEFORE = [2 * LANES - 1, *range(LANES - 1)]  # the first lane is the other vector's last
_FROM_AFTER = [*range(1, LANES + 1)]


def _negligible(dtype: str) -> float:
    """Chances below this count as 0. Then no product of two is subnormal, which would be slow."""
    return math.sqrt(np.finfo(dtype).smallest_normal)


def _flushed(chance: Vector) -> Vector:
    return (chance < _negligible(chance.dtype)).choose(0, chance)


def _joined(staying: Vector, arriving: Vector, dtype: str) -> tuple[Vector, Vector]:
    """The sums are float64, but what the smaller adds to the larger needs only `dtype`."""
    odds = (staying - staying.equal(-math.inf).choose(0, arriving)).cast(dtype)
    is_less, exponent = odds < 0, -odds.builtin("fabs")
    vanishes = exponent < math.log(_negligible(dtype))
    small = vanishes.choose(0, OPERATIONS["exp"](vanishes.choose(0, exponent)))
    both = small + 1
    gain = OPERATIONS["log"](both) + (small - (both - 1))  # with what the sum rounded away
    total = is_less.choose(arriving, staying) + gain.cast("float64")
    return total, is_less.choose(1, small) / both


@Inlined
def _repeats(labels: int, at: int) -> Vector:
    here: Vector = load("int64", labels + at * 8)
    return here.equal(load("int64", labels + at * 8 - 8))


def paths(dtype: str) -> Kernel:
    """Takes (totals, into_blanks, into_labels, room for the states, log_probs, labels,
    input_lengths, target_lengths), and then the sizes and the strides of `log_probs`."""
    size = size_of(dtype)

    def kernel(args: int, arrays: int, task: int) -> None:
        time, width, room, by_batch, by_time, by_class = [word(args, at) for at in range(16, 22)]
        row_bytes, plane_bytes = width * size, (time + 1) * width * size
        into_blanks, into_labels = [operand(args, at, arrays) + task * plane_bytes for at in (2, 4)]
        blanks = operand(args, 6, arrays) + task * room * 16
        states, log_probs = blanks + room * 8, operand(args, 8, arrays) + task * by_batch
        labels = operand(args, 10, arrays) + task * room * 8 + 8
        frames, last = [word(operand(args, at, arrays), task) for at in (12, 14)]
        blank, nowhere = word(labels, width - 1), number("float64", -math.inf)
        for at in range(0, last + 1, LANES):
            store(ramp(at, 1).equal(0).choose(0, nowhere), blanks + at * 8)
            store(nowhere, states + at * 8)
        for frame in range(frames + 1):
            row, saved, before = log_probs + frame * by_time, frame * row_bytes, nowhere
            for at in range(0, last + 1, LANES):
                in_blanks, in_labels = [load("float64", x + at * 8) for x in (blanks, states)]
                arriving, before = in_labels.shuffle(_FROM_BEFORE, before), in_labels
                to_blanks, share = _joined(in_blanks, arriving, dtype)
                store(share, into_blanks + saved + at * size, last + 1 - at)
                arriving = _repeats(labels, at).choose(in_blanks, to_blanks)
                to_labels, share = _joined(in_labels, arriving, dtype)
                store(share, into_labels + saved + at * size, last + 1 - at)
                if frame < frames:
                    places = [word(labels, at + lane) * by_class for lane in unrolled(LANES)]
                    to_labels += gather_at(dtype, places, row).cast("float64")
                    to_blanks += load_one(dtype, row + blank * by_class).cast("float64")
                store(to_blanks, blanks + at * 8)
                store(to_labels, states + at * 8)
            if last + 1 < width:
                for shares in (into_blanks, into_labels):
                    clear_bytes(shares + saved + (last + 1) * size, (width - last - 1) * size)
        for shares in (into_blanks, into_labels):
            clear_bytes(shares + (frames + 1) * row_bytes, (time - frames) * row_bytes)
        total = load_one("float64", blanks + last * 8).cast(dtype)
        store_one(total, operand(args, 0, arrays) + task * size)

    return kernel


def occupancy(dtype: str) -> Kernel:
    """Takes (result, room for the states, scale, into_blanks, into_labels, labels,
    input_lengths, target_lengths), and then the sizes. The result has the time outermost."""
    size = size_of(dtype)

    def kernel(args: int, arrays: int, task: int) -> None:
        time, width, room, batch, classes = [word(args, at) for at in range(16, 21)]
        row_bytes, plane_bytes = width * size, (time + 1) * width * size
        result = operand(args, 0, arrays) + task * classes * size
        blanks = operand(args, 2, arrays) + task * room * 2 * size
        states, lanes = blanks + room * size, stack_memory(LANES * size)
        scale = load_one(dtype, operand(args, 4, arrays) + task * size)
        into_blanks, into_labels = [operand(args, at, arrays) + task * plane_bytes for at in (6, 8)]
        labels = operand(args, 10, arrays) + task * room * 8 + 8
        frames, last = [word(operand(args, at, arrays), task) for at in (12, 14)]
        blank, zero = word(labels, width - 1), number(dtype, 0)
        for at in range(0, last + 1, LANES):
            store(ramp(at, 1).equal(number("int64", last)).choose(1, zero), blanks + at * size)
            store(zero, states + at * size)
        for frame in range(frames, time):
            clear_bytes(result + frame * batch * classes * size, classes * size)
        for done in range(frames):
            saved, after, in_any_blank = (frames - done) * row_bytes, zero, zero
            row = result + (frames - done - 1) * batch * classes * size
            clear_bytes(row, classes * size)
            for passed in range(0, last + 1, LANES):
                at = last // LANES * LANES - passed
                left, repeats = last + 1 - at, _repeats(labels, at)
                in_blanks, in_labels = [load(dtype, x + at * size) for x in (blanks, states)]
                entering = _flushed(in_labels * load(dtype, into_labels + saved + at * size, left))
                in_blanks += repeats.choose(0, entering)
                leaving = in_blanks * load(dtype, into_blanks + saved + at * size, left)
                in_blanks = _flushed(in_blanks - leaving + repeats.choose(entering, 0))
                in_labels = _flushed(in_labels - entering + leaving.shuffle(_FROM_AFTER, after))
                after, in_any_blank = leaving, in_any_blank + in_blanks
                store(in_blanks, blanks + at * size)
                store(in_labels, states + at * size)
                if any_lane((in_labels * scale).not_equal(0)):  # most are far from every path
                    store(in_labels * scale, lanes)
                    for lane in range(min(last - at, LANES)):
                        place = row + word(labels, at + lane) * size
                        total = load_one(dtype, place) + load_one(dtype, lanes + lane * size)
                        store_one(total, place)
            store_one(across(OPERATIONS["add"], in_any_blank) * scale, row + blank * size)

    return kernel
