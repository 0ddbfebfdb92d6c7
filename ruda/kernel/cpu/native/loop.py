"""Runs a program once for each step of a scan, and moves its arrays on in between."""

from .intrinsics import operand, set_word, stack_memory, word
from .threads import invoke

# The words of each array of the body, after two operands: where it lies, and in the first step.
STRIDE, IS_PAIR, IS_CARRY, ARRAY_WORDS = 4, 5, 6, 7


def loop(args: int, arrays: int, state: int) -> None:
    """`args` are the address of `run`, the body's program, the number of steps, whether they go
    backwards, and the number of the body's arrays. A carry is what the step before left, in a
    stack or in a pair of places that take turns."""
    run, body, length, is_reversed, count = [word(args, at) for at in range(5)]
    # These pass for a tuple and its arrays, as `intrinsics.data` reads them.
    items, addresses = stack_memory(count * 8), stack_memory(count * 8)
    for at in range(count):
        set_word(items, at, addresses + at * 8 - object.__basicsize__)
    for step in range(length):
        for at in range(count):
            own = args + (5 + at * ARRAY_WORDS) * 8
            made = step - word(own, IS_CARRY)
            row = made & 1 if word(own, IS_PAIR) else length - 1 - made if is_reversed else made
            address = operand(own, 0, arrays) + row * word(own, STRIDE)
            set_word(addresses, at, operand(own, 2, arrays) if made < 0 else address)
        invoke(run, body, items - tuple.__basicsize__, state)
