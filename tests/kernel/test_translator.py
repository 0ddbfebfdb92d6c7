"""A kernel's Python does in machine code what it does in Python."""

import itertools

import numpy as np
import pytest

from ruda.kernel.cpu.program import Native, Program

FUNCTIONS = """
@Inlined
def arithmetic(a, b):
    return a // (b + 9) * 1000 + a % (b + 9) * 10 + -a + (a >> 1) + (b << 2) + (a & b ^ 5 | 2)

@Inlined
def logic(a, b):
    chosen = (a or b) * 100 + (a and b and 7) * 10 + min(a, b, 1) * max(a, 3)
    return chosen + (not a) + (-2 < a <= b) * 2

@Inlined
def loops(a, b):
    total = 0
    for i in range(a, b + 6, 2):
        if i == 1:
            continue
        while True:
            total += i
            if total % 3 or total > 50 or i <= 0:
                break
        if total > 9:
            return -total
    return total

@Inlined
def lists(a, b):
    sums = [a * k for k in range(3)]
    for _ in range(b):
        for at, factor in enumerate((1, -1, 2)):
            sums[at] = sums[at - 1] * factor if a > at else sums[at] + 1
    first, (second, third) = sums[0], (sums[1], sums[2])
    return first + 10 * second + 100 * third
"""
KERNEL = """
from ruda.kernel.cpu.native.calls import Inlined
from ruda.kernel.cpu.native.intrinsics import set_word
{functions}
def kernel(args, arrays, task):
    set_word(data(arrays, 0), task, {name}(word(args, 2 * task), word(args, 2 * task + 1)))
"""


@pytest.mark.parametrize("name", ["arithmetic", "logic", "loops", "lists"])
def test_against_python(kernels, name):
    pairs, in_python = list(itertools.product(range(-5, 6), repeat=2)), {"Inlined": lambda f: f}
    exec(FUNCTIONS, in_python)
    results, source = np.zeros(len(pairs), "int64"), KERNEL.format(functions=FUNCTIONS, name=name)
    Program([Native(source, [*itertools.chain(*pairs)], len(pairs))])((results,))
    assert results.tolist() == [in_python[name](*pair) for pair in pairs]


@pytest.mark.parametrize("line", ["with task: word(args, 0)", "x = {}", "x = task / 2"])
def test_what_is_outside_the_subset_is_refused(kernels, line):
    from ruda.kernel.cpu.native.compiler import object_code

    with pytest.raises((SyntaxError, TypeError), match="a kernel"):
        object_code(f"def kernel(args, arrays, task):\n    {line}\n", "refused")
