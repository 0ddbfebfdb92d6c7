"""Writes a `Kernel` as the source of a Python function `kernel(args, arrays, task)`.

Every value is a vector. `args` is the address of 64-bit words, whose order `launch_words` and the
reads here share.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ...tensor import dtypes
from ...tensor.shapes import Shape
from ...tensor.sizes import for_any_size
from ..expression import ADJACENT, FIXED, REDUCTIONS, STRIDED, Kernel, accumulator_dtype, neutral
from ..fusion import Launch
from ..graph import Node
from ..writer import KernelWriter, constant_words
from .cache import FOR_NUMBA

TASK_WORK = 2**17  # instructions on elements: a few microseconds
MOST_TASKS = 64
_COSTS = {"exp": 16, "log": 24, "tanh": 32, "erf": 20, "sin": 100, "cos": 100, "load": 3}


def _number(dtype: str, value: float) -> str:
    if math.isinf(value):
        return f"number_{dtype}({'-' * (value < 0)}1e999)"
    return f"number_{dtype}({value - 2**64 if value >= 2**63 else value})"


class _Writer(KernelWriter):
    """The text of one kernel. `at3` is the address of operand 3."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.inner = len(kernel.reduced) - 1
        self.reduced = {axis for axis, reduced in enumerate(kernel.reduced) if reduced}
        self.parked: tuple[int, str] | None = None  # an instruction, and how to load it again
        self.left = "stop - j"  # the elements that remain, as loads and stores are told
        self.lines.append("def kernel(args, arrays, task):")

    def read(self, name: str, reader: str = "word(args, {})", count: int = 1) -> None:
        self.line(f"{name} = {reader.format(self.words)}")
        self.words += count

    def read_constants(self) -> None:
        for op, dtype, _, value in self.kernel.instructions:
            if op == "constant":
                self.read(f"c{value}", "real(args, {})" if "float" in dtype else "word(args, {})")

    def address(self, operand: int) -> str:
        dtype, moves, is_index = self.kernel.operands[operand]
        terms = [
            f"r{axis} * s{operand}_{axis}"
            for axis in sorted(self.reduced - {self.inner})
            if moves[axis]
        ]
        if moves[-1] != FIXED:
            adjacent = 1 if is_index else dtypes.resolve(dtype).itemsize
            terms.append(f"j * {adjacent if moves[-1] == ADJACENT else self.stride(operand)}")
        return " + ".join([f"at{operand}", *terms])

    def stride(self, operand: int) -> str:
        return f"s{operand}_{self.inner}"

    def value(self, at: int) -> str:
        op, dtype, args, value = self.kernel.instructions[at]
        if op == "literal":
            return _number(dtype, value)
        if op == "constant":
            return f"number_{dtype}(c{value})"
        if op in ("load", "index"):
            move, address = self.kernel.operands[value].moves[-1], self.address(value)
            if op == "index":
                return f"ramp({address}, {self.stride(value) if move == STRIDED else move})"
            forms = [
                f"load_one_{dtype}({address})",
                f"load_{dtype}({address}, {self.left})",
                f"gather_{dtype}({address}, {self.stride(value)}, stop - j)",
            ]
            return forms[int(move)]
        return f"{f'cast_{dtype}' if op == 'cast' else op}({', '.join(f'v{x}' for x in args)})"

    def store(self, stores: Sequence[tuple[int, int]]) -> None:
        self.compute([at for at, _ in stores])
        for at, operand in stores:
            arguments = f"v{at}, {self.address(operand)}"
            forms = [
                f"store_one({arguments})",
                f"store({arguments}, {self.left})",
                f"scatter({arguments}, {self.stride(operand)}, stop - j)",
            ]
            self.line(forms[self.kernel.operands[operand].moves[-1]])

    def loop(self, axis: int) -> contextlib.AbstractContextManager[None]:
        if axis == self.inner:
            return self.block("for j in range(start, stop, LANES):")
        return self.block(f"for r{axis} in range(n{axis}):")

    def body(self) -> None:
        """All the work for one position of the outer axes that are not reduced."""
        operands, stores = self.kernel.operands, self.kernel.stores
        in_passes = [s for s in stores if any(operands[s[1]].moves[axis] for axis in self.reduced)]
        self.hoist(0, self.reduced | {self.inner})
        with contextlib.nullcontext() if self.inner in self.reduced else self.loop(self.inner):
            for stage in range(max(self.stages) + 1 if self.reduced else 0):
                self.hoist(stage, self.reduced)
                self.one_pass(stage, [s for s in in_passes if self.stages[s[0]] == stage])
            self.store([store for store in stores if store not in in_passes])

    def streamed_body(self) -> None:
        """The same where the totals of a piece of the inner axis are kept in memory."""
        sums, stores = self.reductions(0), self.kernel.stores
        places = {at: f"totals{at} + (j - start) * 8" for at in sums}
        kinds = {at: accumulator_dtype(x) for at, x in sums.items()}
        self.hoist(0, self.reduced | {self.inner})
        with self.loop(self.inner):
            for at, x in sums.items():
                self.line(f"store({_number(kinds[at], neutral(x))}, {places[at]})")
        with contextlib.ExitStack() as loops:
            for axis in (*sorted(self.reduced), self.inner):
                loops.enter_context(self.loop(axis))
            self.compute([x.args[0] for x in sums.values()])
            self.store([store for store in stores if store[0] not in sums])
            for at, x in sums.items():
                terms = f"cast_{kinds[at]}(v{x.args[0]}), load_{kinds[at]}({places[at]})"
                self.line(f"store({REDUCTIONS[x.op]}({terms}), {places[at]})")
        with self.loop(self.inner):
            for at, x in sums.items():
                self.define(at, f"cast_{x.dtype}(load_{kinds[at]}({places[at]}))")
            self.store([store for store in stores if store[0] in sums])

    def park(self, stage: int, computed: set[int]) -> None:
        """Keep a value that a later pass needs in an output that only the last pass writes."""
        instructions, operands = self.kernel.instructions, self.kernel.operands
        last = max(self.stages)
        later = [x for x, needs in zip(instructions, self.stages) if needs > stage]
        wanted = {arg for x in later if x.op not in REDUCTIONS for arg in x.args} & computed
        for at in sorted((at for at in wanted if instructions[at].args), reverse=True):
            for value, operand in self.kernel.stores:
                dtype, moves, _ = operands[operand]
                is_whole = moves[-1] == ADJACENT and all(moves[axis] for axis in self.reduced)
                if is_whole and self.stages[value] == last and dtype == instructions[at].dtype:
                    self.store([(at, operand)])
                    self.parked = at, f"load_{dtype}({self.address(operand)}, stop - j)"
                    return

    def one_pass(self, stage: int, stores: list[tuple[int, int]]) -> None:
        sums = self.reductions(stage)
        if not sums and not stores:
            return
        for at, x in sums.items():
            self.line(f"none{at} = total{at} = {_number(accumulator_dtype(x), neutral(x))}")
        with contextlib.ExitStack() as loops:
            for axis in sorted(self.reduced):
                loops.enter_context(self.loop(axis))
            before = set(self.known)
            if self.parked is not None:
                self.define(self.parked[0], self.parked[1])
            self.compute([x.args[0] for x in sums.values()])
            self.store(stores)
            self.park(stage, self.known - before)
            for at, x in sums.items():
                term = f"cast_{accumulator_dtype(x)}(v{x.args[0]})"
                term = f"keep({term}, stop - j, none{at})" if self.inner in self.reduced else term
                self.line(f"total{at} = {REDUCTIONS[x.op]}({term}, total{at})")
        for at, x in sums.items():
            across = f"{REDUCTIONS[x.op]}_lanes" if self.inner in self.reduced else ""
            self.define(at, f"cast_{x.dtype}({across}(total{at}))")

    def each_block(self, block: int) -> None:
        """Two passes over each `block` elements, with the values between them on the stack."""
        carried, (first, second, once) = self.carried(), self.stores_of_blocks()
        per_block = {k: x.dtype for k, x in enumerate(self.kernel.operands) if x.moves[0]}
        peaks, kinds = (
            self.reductions(0),
            {at: self.kernel.instructions[at].dtype for at in carried},
        )
        sizes = {at: dtypes.resolve(dtype).itemsize for at, dtype in kinds.items()}
        places = {at: f"carried{at} + (j - start) * {size}" for at, size in sizes.items()}
        self.hoist(0, {0, 1})
        for at in carried:
            self.line(f"carried{at} = stack_memory(({block} + LANES) * 8)")
        for k in per_block:
            self.line(f"base{k} = at{k}")
        self.line("begin, end = start, stop")
        with self.block(f"for i0 in range(begin // {block}, (end + {block - 1}) // {block}):"):
            self.line(f"start, stop = i0 * {block}, min((i0 + 1) * {block}, end)")
            for k, dtype in per_block.items():
                self.line(f"at{k} = base{k} + i0 * {dtypes.resolve(dtype).itemsize}")
            self.line("middle = stop - (stop - start) % LANES")
            self.hoist(0, {1})
            for at, x in peaks.items():
                self.line(f"none{at} = total{at} = {_number(x.dtype, neutral(x))}")
            for _ in self.vectors_then_rest():
                self.compute([*(x.args[0] for x in peaks.values()), *carried])
                self.store(first)
                for at, place in places.items():
                    self.line(f"store(v{at}, {place})")
                for at, x in peaks.items():
                    # One instruction, where a maximum that passes NaN on takes four.
                    self.line(f"term{at} = keep(v{x.args[0]}, {self.left}, none{at})")
                    order = f"total{at}, term{at}" if x.op == "max" else f"term{at}, total{at}"
                    self.line(f"total{at} = where(less({order}), term{at}, total{at})")
            for at, x in peaks.items():
                self.define(at, f"{REDUCTIONS[x.op]}_lanes(total{at})")
            self.hoist(1, {1})
            for _ in self.vectors_then_rest():
                for at, place in places.items():
                    self.define(at, f"load_{kinds[at]}({place})")
                self.store(second)
            self.store(once)

    def vectors_then_rest(self) -> Iterator[None]:
        """Two loops for one body. In the first, no load or store tests for the end."""
        for ends, self.left in (("start, middle", "LANES"), ("middle, stop", "stop - j")):
            with self.block(f"for j in range({ends}, LANES):"):
                yield

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


@functools.cache
def launch_source(kernel: Kernel) -> str:
    """A task takes some items. An item is a position of the outer axes and a piece of the last."""
    source = _Writer(kernel)
    inner, line = source.inner, source.line
    for name in ("items", "per_task", "piece", *(f"n{axis}" for axis in range(inner + 1))):
        source.read(name)
    for k, (_, moves, is_index) in enumerate(kernel.operands):
        source.read(
            f"base{k}", "word(args, {} + 1)" if is_index else "operand(args, {}, arrays)", 2
        )
        for axis in (axis for axis, move in enumerate(moves) if move == STRIDED):
            source.read(f"s{k}_{axis}")
        if not any(moves):
            line(f"at{k} = base{k}")
    source.read_constants()
    # Scalars are hoisted here, since a store might alias them as far as LLVM knows.
    source.hoist(0, set(range(inner + 1)))
    outer = [axis for axis in range(inner) if axis not in source.reduced]
    for at in source.reductions(0) if kernel.is_streamed else ():
        line(f"totals{at} = stack_memory(piece * 8)")
    line(f"pieces = (n{inner} + piece - 1) // piece")
    line("first = task * per_task")
    line("rest, start = first // pieces, first % pieces * piece")
    for axis in reversed(outer):
        line(f"rest, i{axis} = rest // n{axis}, rest % n{axis}")
    with source.block("for _ in range(first, min(first + per_task, items)):"):
        for k, (_, moves, _) in enumerate(kernel.operands):
            terms = [f" + i{axis} * s{k}_{axis}" for axis in outer if moves[axis]]
            line(f"at{k} = base{k}{''.join(terms)}")
        line(f"stop = min(start + piece, n{inner})")
        source.streamed_body() if kernel.is_streamed else source.body()
        line("start += piece")
        with contextlib.ExitStack() as carries:
            counters = [("start", inner), *((f"i{axis}", axis) for axis in reversed(outer))]
            for (counter, axis), (next_counter, _) in itertools.pairwise(counters):
                carries.enter_context(source.block(f"if {counter} >= n{axis}:"))
                line(f"{counter}, {next_counter} = 0, {next_counter} + 1")
    return source.text()


def work_per_element(kernel: Kernel) -> int:
    return sum(_COSTS.get(op, 1) for op, *_ in kernel.instructions) + 3 * len(kernel.stores)


@for_any_size
def _tasks(work: int, rows: int, length: int, is_whole: bool, is_streamed: bool) -> Shape:
    """The number of items, how many a task takes, and the length of an item's piece of a row."""
    wanted = min(max(work // TASK_WORK, 1), MOST_TASKS)
    pieces = 1 if is_whole else -(-wanted // rows)
    if is_streamed:  # short pieces would be read slowly, and long ones have too many totals
        pieces = max(min(pieces, max(length // 128, 2 // rows, 1)), -(-length // 1024))
    piece = -(-length // (pieces * 64)) * 64
    items = rows * -(-length // piece)
    return items, -(-items // wanted), piece


def launch_words(
    launch: Launch, locate: Callable[[Node], tuple[int, int]]
) -> tuple[list[int], int]:
    """The words of `args` for `launch_source`, and the number of tasks."""
    kernel, sizes = launch.kernel, launch.sizes
    rows = math.prod(size for size, reduced in zip(sizes[:-1], kernel.reduced) if not reduced)
    work = math.prod(sizes) * work_per_element(kernel)
    items, per_task, piece = _tasks(work, rows, sizes[-1], kernel.reduced[-1], kernel.is_streamed)
    words = [items, per_task, piece, *sizes]
    for operand, node, strides in zip(kernel.operands, launch.operands, launch.strides):
        words += (0, node.offset) if operand.is_index else locate(node)
        unit = 1 if operand.is_index else node.dtype.itemsize
        words += [stride * unit for stride, move in zip(strides, operand.moves) if move == STRIDED]
    return words + constant_words(launch.constants), -(-items // per_task)


@functools.cache
def multi_tensor_source(kernel: Kernel, tensors: int, numbers: int, block: int = 0) -> str:
    """A task is a range in one row of tensors. `args` has the constants, then (row, start, stop)s.

    `arrays` begins with the table of `numbers` a row, the scales, and one sum for each task.
    """
    source = _Writer(kernel)
    source.read_constants()
    for at, name in enumerate(("row", "start", "stop")):
        source.line(f"{name} = word(args, {source.words + at} + task * 3)")
    addresses = [f"data(arrays, {3 + k} + row * {tensors})" for k in range(tensors)]
    addresses += [f"data(arrays, 0) + (row * {numbers} + {k}) * 8" for k in range(numbers)]
    has_scale = len(kernel.operands) > len(addresses) + kernel.reduced[0]
    addresses += ["data(arrays, 1) + row * 8"] * has_scale + ["data(arrays, 2) + task * 8"]
    for k, address in enumerate(addresses):
        source.line(f"at{k} = {address}")
    source.each_block(block) if block else source.body()
    return FOR_NUMBA + source.text()
