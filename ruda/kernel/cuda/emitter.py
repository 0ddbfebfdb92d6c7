"""Writes a `Kernel` as CUDA C, and chooses the grid that runs it.

Neighbouring threads take neighbouring positions of the innermost axis, so that access coalesces.
A kernel's one argument is a list of 64-bit words, whose order `launch_call` and the reads share.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..expression import ADJACENT, REDUCTIONS, STRIDED, Kernel, accumulator_dtype, neutral
from ..fusion import Launch
from ..graph import Node
from ..writer import KernelWriter, constant_words

BLOCK, LARGEST_BLOCK, MOST_BLOCKS, WARP = 256, 1024, 2**16, 32
FULL_GPU = 2**16  # about as many threads as keep a GPU busy
NARROW_LIMIT = 2**30  # below it, offsets and positions are computed in 32 bits
PIECE = 16 * BLOCK  # the elements of a multi-tensor kernel that one block takes


class Call(NamedTuple):
    """One launch. A node among the words stands for its address."""

    source: str
    words: Sequence[int | Node]
    blocks: int
    threads: int = BLOCK


def blocks_for(count: int, per_block: int = BLOCK) -> int:
    """Kernels loop over what a grid of this size leaves."""
    return min(-(-count // per_block), MOST_BLOCKS)


def _number(dtype: str, value: float) -> str:
    if type(value) is float:
        return f"{dtype}(real({constant_words([value])[0] % 2**64:#x}ull))"
    return f"{dtype}({int(value) % 2**64:#x}ull)"


@functools.cache
def _unroll(kernel: Kernel) -> int:
    """A short kernel waits for memory, so a thread asks for several elements at once."""
    return 4 if sum(map(bool, kernel.varies())) <= 48 else 1


class _Writer(KernelWriter):
    """The text of one kernel. `p3` points to operand 3."""

    def __init__(self, kernel: Kernel, is_wide: bool, by_value: Sequence[int] = ()) -> None:
        super().__init__(kernel)
        self.by_value = by_value
        self.kept = [axis for axis, reduced in enumerate(kernel.reduced) if not reduced]
        self.reduced = [axis for axis, reduced in enumerate(kernel.reduced) if reduced]
        bits = 64 if is_wide else 32
        self.line(f"typedef int{bits} offset; typedef uint{bits} position;")

    def read(self, kind: str, *names: str) -> None:
        for name in names:
            self.line(f"const auto {name} = ({kind})words.at[{self.words}];")
            self.words += 1

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        with super().block(header + " {"):
            yield
        self.line("}")

    def read_constants(self) -> None:
        self.read("int64", *(f"c{x.value}" for x in self.kernel.instructions if x.op == "constant"))

    def offset(self, operand: int) -> str:
        moves = enumerate(self.kernel.operands[operand].moves)
        terms = [f"i{at}" if x == ADJACENT else f"i{at} * s{operand}_{at}" for at, x in moves if x]
        return " + ".join(terms) or "0"

    def value(self, at: int) -> str:
        op, dtype, args, value = self.kernel.instructions[at]
        if op == "literal":
            return _number(dtype, value)
        if op == "constant":
            return f"{dtype}({'real' * ('float' in dtype)}(c{value}))"
        if op == "index":
            return f"p{value} + ({self.offset(value)})"
        if op == "load":
            return (
                f"real(p{value})" if value in self.by_value else f"p{value}[{self.offset(value)}]"
            )
        return f"{dtype if op == 'cast' else f'op::{op}'}({', '.join(f'v{x}' for x in args)})"

    def define(self, at: int, value: str) -> None:
        self.line(f"const {self.kernel.instructions[at].dtype} v{at} = {value};")
        self.known.add(at)

    def store(self, at: int, operand: int) -> None:
        dtype = self.kernel.operands[operand].dtype
        self.line(f"p{operand}[{self.offset(operand)}] = {dtype}(v{at});")

    def locate(self, position: str, axes: Sequence[int]) -> None:
        """Split a flat position into one index for each of `axes`."""
        for axis in reversed(axes[1:]):
            self.line(f"const offset i{axis} = {position} % n{axis};")
            position = f"{position} / n{axis}"
        if axes:
            self.line(f"const offset i{axes[0]} = {position};")

    def each_element(self, first: str, step: str) -> None:
        """The loop of a kernel without reduced axes. Loads all come before the first store."""
        unroll, instructions = _unroll(self.kernel), self.kernel.instructions
        needed = self.kernel.needed([at for at, _ in self.kernel.stores], self.known)
        loads = [at for at in needed if instructions[at].op == "load"]
        turns = f'_Pragma("unroll") for (position turn = 0; turn < {unroll}; ++turn)'
        with self.block(f"for (position at = {first}; at < count; at += {step} * {unroll})"):
            for at in loads:
                self.line(f"{instructions[at].dtype} loaded{at}[{unroll}];")
            with self.block(turns):
                # Past the end a thread reads its first element again, which needs no branch.
                self.line("const position next = at + turn * blockDim.x;")
                self.locate("(next < count ? next : at)", self.kept)
                for at in loads:
                    self.line(f"loaded{at}[turn] = {self.value(at)};")
            with self.block(f"{turns} if (at + turn * blockDim.x < count)"):
                self.locate("(at + turn * blockDim.x)", self.kept)
                for at in needed:
                    self.define(at, f"loaded{at}[turn]" if at in loads else self.value(at))
                for at, operand in self.kernel.stores:
                    self.store(at, operand)

    def row(self) -> None:
        """What a team of threads does for one position of the axes that are not reduced."""
        operands, stores = self.kernel.operands, self.kernel.stores
        per_row = [x for x in stores if not any(operands[x[1]].moves[at] for at in self.reduced)]
        for stage in range(max(self.stages) + 1):
            self.hoist(stage, self.reduced)
            self.one_pass(
                stage, [x for x in stores if x not in per_row and self.stages[x[0]] == stage]
            )
        for at, operand in per_row:
            with self.block("if (member == 0)"):
                self.store(at, operand)

    def one_pass(self, stage: int, stores: list[tuple[int, int]]) -> None:
        reductions = self.reductions(stage).items()
        totals = [(at, x, REDUCTIONS[x.op], accumulator_dtype(x)) for at, x in reductions]
        if not totals and not stores:
            return
        for at, x, _, dtype in totals:
            self.line(f"{dtype} total{at} = {_number(dtype, neutral(x))};")
        with self.block("for (position along = first + member; along < length; along += team)"):
            self.locate("along", self.reduced)
            self.compute([x.args[0] for _, x, _, _ in totals] + [at for at, _ in stores])
            for at, x, name, dtype in totals:
                self.line(f"total{at} = op::{name}({dtype}(v{x.args[0]}), total{at});")
            for at, operand in stores:
                self.store(at, operand)
        for at, x, name, dtype in totals:
            self.define(at, f"{x.dtype}(ACROSS({name}, {dtype}, total{at}))")

    def text(self) -> str:
        return "\n".join([f"KERNEL({self.words}) {{", *self.lines, "}\n"])


@functools.cache
def launch_source(kernel: Kernel, is_wide: bool, by_value: tuple[int, ...]) -> str:
    """The operands in `by_value` are floats that come in the words, in place of an address."""
    source, axes = _Writer(kernel, is_wide, by_value), range(len(kernel.reduced))
    source.read("position", "count", "length", "team", *(f"n{axis}" for axis in axes))
    for k, (dtype, moves, is_index) in enumerate(kernel.operands):
        source.read("int64" if is_index or k in by_value else f"{dtype} *", f"p{k}")
        source.read("offset", *(f"s{k}_{axis}" for axis in axes if moves[axis] == STRIDED))
    source.read_constants()
    source.hoist(0, axes)
    if not source.reduced:
        first = f"blockIdx.x * blockDim.x * {_unroll(kernel)} + threadIdx.x"
        source.each_element(first, "gridDim.x * blockDim.x")
        return source.text()
    source.line("const position first = 0, member = threadIdx.x % team, rows = blockDim.x / team;")
    own = "position at = blockIdx.x * rows + threadIdx.x / team"
    with source.block(f"for ({own}; at < count; at += gridDim.x * rows)"):
        source.locate("at", source.kept)
        source.row()
    return source.text()


def _team(count: int, length: int, is_along_memory: bool) -> int:
    """How many threads share a row: enough to coalesce, and more while the GPU has idle ones."""
    team = 1
    while team < LARGEST_BLOCK and team * 2 <= length:
        coalesces = is_along_memory and (team < WARP or length > 32 * team)
        if not coalesces and (count * team >= FULL_GPU or length <= 64 * team):
            break
        team *= 2
    return team


def launch_call(launch: Launch, is_float_argument: Callable[[Node], bool]) -> Call:
    kernel, sizes = launch.kernel, launch.sizes
    length = math.prod(size for size, reduced in zip(sizes, kernel.reduced) if reduced)
    count = math.prod(sizes) // length
    team = _team(count, length, kernel.reduced[-1])
    words: list[int | Node] = [count, length, team, *sizes]
    reach = count * length
    for operand, node, strides in zip(kernel.operands, launch.operands, launch.strides):
        words.append(node.offset if operand.is_index else node)
        words += [stride for stride, move in zip(strides, operand.moves) if move == STRIDED]
        reach = max(reach, sum(abs(stride) * size for stride, size in zip(strides, sizes)))
    by_value = tuple(k for k, node in enumerate(launch.operands) if is_float_argument(node))
    source = launch_source(kernel, reach >= NARROW_LIMIT, by_value)
    threads = team if team > WARP else BLOCK
    per_block = threads // team if any(kernel.reduced) else BLOCK * _unroll(kernel)
    words += constant_words(launch.constants)
    return Call(source, words, blocks_for(count, per_block), threads)


@functools.cache
def multi_tensor_source(kernel: Kernel, tensors: int, numbers: int) -> str:
    """Each block takes one piece of one row of tensors.

    `pieces` has the row, start and stop of each. `table` has each row's addresses and numbers.
    """
    source, is_sum = _Writer(kernel, is_wide=True), kernel.reduced[0]
    source.read("const int64 *", "pieces", "table")
    source.read("float64 *", "sums", "scales")
    source.read("int64", "scale_stride")
    source.read_constants()
    source.line("const int64 *piece = pieces + 3 * int64(blockIdx.x);")
    source.line(f"const int64 *row = table + piece[0] * {tensors + numbers};")
    places = [f"row[{k}]" for k in range(tensors)]
    places += [f"(row + {tensors + k})" for k in range(numbers)]
    has_scale = len(kernel.operands) > len(places) + is_sum
    places += ["(scales + piece[0] * scale_stride)"] * has_scale + ["(sums + blockIdx.x)"]
    for k, (operand, place) in enumerate(zip(kernel.operands, places)):
        source.line(f"const auto p{k} = ({operand.dtype} *){place};")
    source.line(f"const position first = piece[1], {'length' if is_sum else 'count'} = piece[2];")
    if is_sum:
        source.line("const position member = threadIdx.x, team = blockDim.x;")
        source.row()
    else:
        source.hoist(0, [0])
        source.each_element("first + threadIdx.x", "blockDim.x")
    return source.text()
