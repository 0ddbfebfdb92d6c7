"""Writes a `Kernel` as CUDA C.

Neighbouring threads take neighbouring positions of the innermost axis, so that access coalesces.
A kernel's one argument is a list of 64-bit words, whose order the reads share with `launches`.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...tensor import dtypes
from ..expression import ADJACENT, REDUCTIONS, STRIDED, Kernel, accumulator_dtype, neutral
from ..writer import KernelWriter, constant_words

BLOCK, WARP = 256, 32
TILE = WARP  # the side of a square that a block transposes
VECTOR_BYTES, MOST_LANES = 16, 8


class Variant(NamedTuple):
    """How threads share the loops of a kernel. With the defaults they take single elements."""

    is_wide: bool  # whether offsets need 64 bits
    by_value: tuple[int, ...] = ()  # operands that are floats in the words, and have no address
    lanes: int = 1  # the adjacent elements that a thread moves in one access
    tiled: tuple[int, ...] = ()  # operands that are read along `tile_axis`, through shared memory
    tile_axis: int = 0
    is_serial: bool = False  # whether one thread reduces a whole row

    def steps(self, rank: int) -> list[int]:
        """For each axis, how many elements lie between two positions of the grid."""
        steps = [1] * (rank - 1) + [self.lanes]
        if self.tiled:
            steps[self.tile_axis] = steps[-1] = TILE
        return steps


@functools.cache
def unroll(kernel: Kernel) -> int:
    """A short kernel waits for memory, so a thread asks for several elements at once."""
    return 4 if sum(map(bool, kernel.varies())) <= 48 else 1


def lanes_of(kernel: Kernel) -> int:
    """How many elements make a vector, or 1 if the kernel cannot move vectors or gains nothing."""
    in_memory = [x for x in kernel.operands if not x.is_index and x.moves[-1]]
    stored = [kernel.operands[operand] for _, operand in kernel.stores]
    are_adjacent = all(x.moves[-1] == ADJACENT for x in in_memory + stored)
    if any(kernel.reduced) or not are_adjacent or unroll(kernel) == 1:
        return 1
    return min(VECTOR_BYTES // max(dtypes.resolve(x.dtype).itemsize for x in in_memory), MOST_LANES)


def _number(dtype: str, value: float) -> str:
    if type(value) is float:
        return f"{dtype}(real({constant_words([value])[0] % 2**64:#x}ull))"
    return f"{dtype}({int(value) % 2**64:#x}ull)"


def _unrolled(name: str, count: int) -> str:
    return f'_Pragma("unroll") for (position {name} = 0; {name} < {count}; ++{name})'


class _Writer(KernelWriter):
    """The text of one kernel. `p3` points to operand 3, and `i2` is the index on axis 2."""

    def __init__(self, kernel: Kernel, variant: Variant) -> None:
        super().__init__(kernel)
        self.variant, self.last = variant, len(kernel.reduced) - 1
        self.kept = [axis for axis, reduced in enumerate(kernel.reduced) if not reduced]
        self.reduced = [axis for axis, reduced in enumerate(kernel.reduced) if reduced]
        bits = 64 if variant.is_wide else 32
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
            return f"real(p{value})" if value in self.variant.by_value else self.element(value)
        return f"{dtype if op == 'cast' else f'op::{op}'}({', '.join(f'v{x}' for x in args)})"

    def element(self, operand: int) -> str:
        return f"p{operand}[{self.offset(operand)}]"

    def define(self, at: int, value: str) -> None:
        self.line(f"const {self.kernel.instructions[at].dtype} v{at} = {value};")
        self.known.add(at)

    def store(self, at: int, operand: int) -> None:
        self.line(f"{self.element(operand)} = {self.kernel.operands[operand].dtype}(v{at});")

    def locate(self, position: str, axes: Sequence[int]) -> None:
        """Split a flat position into one index for each of `axes`. Along an axis that is taken in
        larger steps, it gives the `start` of the step."""
        steps = self.variant.steps(len(self.kernel.reduced))
        for axis in reversed(axes):
            index = position
            if axis != axes[0]:
                quotient = f"quotient({position}, magic{axis}, shift{axis})"
                self.line(f"const position rest{axis} = {quotient};")
                index, position = f"{position} - rest{axis} * steps{axis}", f"rest{axis}"
            if steps[axis] == 1:
                self.line(f"const offset i{axis} = {index};")
            else:
                self.line(f"const position start{axis} = ({index}) * {steps[axis]};")

    # Kernels without reduced axes. A thread's loads all come before its first store.

    def loads(self) -> dict[int, int]:
        """The operand of each load that is still to come."""
        needed = self.kernel.needed([at for at, _ in self.kernel.stores], self.known)
        listed = {at: self.kernel.instructions[at] for at in needed}
        return {at: x.value for at, x in listed.items() if x.op == "load"}

    def compute_stored(self, loaded: dict[int, str]) -> None:
        for at, value in loaded.items():
            self.define(at, value)
        self.compute([at for at, _ in self.kernel.stores])

    def each_element(self, first: str, step: str) -> None:
        count, loads = unroll(self.kernel), self.loads()
        with self.block(f"for (position at = {first}; at < count; at += {step} * {count})"):
            for at in loads:
                self.line(f"{self.kernel.instructions[at].dtype} loaded{at}[{count}];")
            with self.block(_unrolled("turn", count)):
                # Past the end a thread reads its first element again, which needs no branch.
                self.line("const position next = at + turn * blockDim.x;")
                self.line("const position own = next < count ? next : at;")
                self.locate("own", self.kept)
                for at in loads:
                    self.line(f"loaded{at}[turn] = {self.value(at)};")
            with self.block(f"{_unrolled('turn', count)} if (at + turn * blockDim.x < count)"):
                self.line("const position own = at + turn * blockDim.x;")
                self.locate("own", self.kept)
                self.compute_stored({at: f"loaded{at}[turn]" for at in loads})
                for at, operand in self.kernel.stores:
                    self.store(at, operand)

    def each_vector(self, first: str, step: str) -> None:
        """A plan does not know its arguments' addresses, so the kernel tests their alignment. If
        they lack it, and at the end of a row, a thread moves its elements one by one."""
        operands, lanes, last = self.kernel.operands, self.variant.lanes, self.last
        moving = [k for k, x in enumerate(operands) if x.moves[-1] and not x.is_index]
        tests = " && ".join(f"is_aligned<{lanes}>(p{k})" for k in moving)
        self.line(f"const bool are_aligned = {tests};")
        each_lane, start = _unrolled("lane", lanes), f"start{last}"
        with self.block(f"for (position at = {first}; at < count; at += {step})"):
            self.locate("at", self.kept)
            self.hoist(0, [last])
            self.line(f"const bool is_whole = are_aligned && {start} + {lanes} <= n{last};")
            self.line(f"const offset i{last} = {start};")
            pending = self.loads()
            loads = {f"loaded{at}": operand for at, operand in pending.items()}
            stores = {f"stored{operand}": operand for _, operand in self.kernel.stores}
            for name, k in (loads | stores).items():
                self.line(f"Vector<{operands[k].dtype}, {lanes}> {name};")
            with self.block("if (is_whole)"):
                for name, k in loads.items():
                    self.line(f"{name} = *(decltype({name}) *)&{self.element(k)};")
            with self.block(f"else {each_lane}"):
                self.line(f"const offset i{last} = {start} + ({start} + lane < n{last}) * lane;")
                for name, k in loads.items():
                    self.line(f"{name}.at[lane] = {self.element(k)};")
            with self.block(each_lane):
                self.line(f"const offset i{last} = {start} + lane;")
                self.compute_stored({at: f"loaded{at}.at[lane]" for at in pending})
                for at, k in self.kernel.stores:
                    self.line(f"stored{k}.at[lane] = {operands[k].dtype}(v{at});")
            with self.block("if (is_whole)"):
                for name, k in stores.items():
                    self.line(f"*(decltype({name}) *)&{self.element(k)} = {name};")
            with self.block(f"else {each_lane} if ({start} + lane < n{last})"):
                self.line(f"const offset i{last} = {start} + lane;")
                for name, k in stores.items():
                    self.line(f"{self.element(k)} = {name}.at[lane];")

    def each_tile(self) -> None:
        """A block reads a tile of each transposed operand in that operand's own order."""
        tiled, axis, last = self.variant.tiled, self.variant.tile_axis, self.last
        for k in tiled:  # one more column puts the elements of a column in different banks
            self.line(f"__shared__ {self.kernel.operands[k].dtype} tile{k}[{TILE}][{TILE + 1}];")

        @contextlib.contextmanager
        def sweep(down: int, along: int) -> Iterator[None]:
            with self.block(_unrolled("turn", TILE * TILE // BLOCK)):
                self.line(f"const position row = threadIdx.x / {TILE} + turn * {BLOCK // TILE};")
                self.line(f"const position column = threadIdx.x % {TILE};")
                self.line(f"const offset i{down} = start{down} + row;")
                self.line(f"const offset i{along} = start{along} + column;")
                with self.block(f"if (i{down} < n{down} && i{along} < n{along})"):
                    yield
            self.line("__syncthreads();")

        with self.block("for (position at = blockIdx.x; at < count; at += gridDim.x)"):
            self.locate("at", self.kept)
            with sweep(last, axis):
                for k in tiled:
                    self.line(f"tile{k}[row][column] = {self.element(k)};")
            with sweep(axis, last):
                loads = self.loads().items()
                self.compute_stored({at: f"tile{k}[column][row]" for at, k in loads if k in tiled})
                for at, operand in self.kernel.stores:
                    self.store(at, operand)

    # Reductions

    def each_row(self) -> None:
        self.line("const position first = 0, member = threadIdx.x % team;")
        self.line("const position rows = blockDim.x / team;")
        own = "position at = blockIdx.x * rows + threadIdx.x / team"
        with self.block(f"for ({own}; at < count; at += gridDim.x * rows)"):
            self.locate("at", self.kept)
            outermost, *others = (f"n{axis}" for axis in self.reduced)
            if (runs := self.kernel.ragged_axis) is not None:
                outermost = f"i{runs} + 1 == n{runs} ? last_run : {outermost}"
            self.line(f"const position extent = {outermost};")
            self.line(f"const position length = {' * '.join(['extent', *others])};")
            self.row()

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
        with self.along_row():
            self.compute([x.args[0] for _, x, _, _ in totals] + [at for at, _ in stores])
            for at, x, name, dtype in totals:
                self.line(f"total{at} = op::{name}({dtype}(v{x.args[0]}), total{at});")
            for at, operand in stores:
                self.store(at, operand)
        for at, x, name, dtype in totals:
            across = f"ACROSS({name}, {dtype}, total{at})"
            self.define(at, f"{x.dtype}({f'total{at}' if self.variant.is_serial else across})")

    @contextlib.contextmanager
    def along_row(self) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            if self.variant.is_serial:  # nested loops need no division
                for axis in self.reduced:
                    end = "extent" if axis == self.reduced[0] else f"n{axis}"
                    loop = f"for (offset i{axis} = 0; i{axis} < {end}; ++i{axis})"
                    loops.enter_context(self.block(loop))
            else:
                loop = "for (position along = first + member; along < length; along += team)"
                loops.enter_context(self.block(loop))
                self.locate("along", self.reduced)
            yield

    def each_block(self, block: int) -> None:
        """A warp makes two passes over `block` elements, with the values between in registers."""
        carried, (first, second, once) = self.carried(), self.stores_of_blocks()
        turns, peaks = -(-block // WARP), self.reductions(0)
        self.line(f"const position member = threadIdx.x % {WARP}, team = {WARP};")
        self.hoist(0, [0, 1])

        @contextlib.contextmanager
        def each_turn() -> Iterator[None]:
            with self.block(_unrolled("turn", turns)):
                self.line(f"const position i1 = i0 * {block} + turn * team + member;")
                with self.block("if (i1 < stop)"):
                    yield

        own = f"position i0 = first / {block} + threadIdx.x / team"
        with self.block(f"for ({own}; i0 * {block} < n0; i0 += blockDim.x / team)"):
            self.line(f"const position stop = op::minimum(n0, position((i0 + 1) * {block}));")
            self.hoist(0, [1])
            for at in carried:
                self.line(f"{self.kernel.instructions[at].dtype} carried{at}[{turns}];")
            for at, x in peaks.items():
                self.line(f"{x.dtype} total{at} = {_number(x.dtype, neutral(x))};")
            with each_turn():
                self.compute([*(x.args[0] for x in peaks.values()), *carried, *dict(first)])
                for at, x in peaks.items():
                    self.line(f"total{at} = op::{REDUCTIONS[x.op]}(v{x.args[0]}, total{at});")
                for at in carried:
                    self.line(f"carried{at}[turn] = v{at};")
                for at, operand in first:
                    self.store(at, operand)
            for at, x in peaks.items():
                self.define(at, f"ACROSS({REDUCTIONS[x.op]}, {x.dtype}, total{at})")
            self.hoist(1, [1])
            with each_turn():
                for at in carried:
                    self.define(at, f"carried{at}[turn]")
                self.compute([at for at, _ in second])
                for at, operand in second:
                    self.store(at, operand)
            with self.block("if (member == 0)"):
                for at, operand in once:
                    self.store(at, operand)

    def text(self) -> str:
        return "\n".join([f"KERNEL({self.words}) {{", *self.lines, "}\n"])


@functools.cache
def launch_source(kernel: Kernel, variant: Variant) -> str:
    """Each axis has a size `n`, of which the grid makes so many `steps`."""
    source, axes = _Writer(kernel, variant), range(len(kernel.reduced))
    source.read("position", "count", "team", "last_run")
    for axis in axes:
        source.read("position", *(f"{name}{axis}" for name in ("n", "steps", "magic", "shift")))
    for k, (dtype, moves, is_index) in enumerate(kernel.operands):
        source.read("int64" if is_index or k in variant.by_value else f"{dtype} *", f"p{k}")
        source.read("offset", *(f"s{k}_{axis}" for axis in axes if moves[axis] == STRIDED))
    source.read_constants()
    source.hoist(0, axes)
    if source.reduced:
        source.each_row()
    elif variant.tiled:
        source.each_tile()
    elif variant.lanes > 1:
        source.each_vector("blockIdx.x * blockDim.x + threadIdx.x", "gridDim.x * blockDim.x")
    else:
        first = f"blockIdx.x * blockDim.x * {unroll(kernel)} + threadIdx.x"
        source.each_element(first, "gridDim.x * blockDim.x")
    return source.text()


@functools.cache
def multi_tensor_source(kernel: Kernel, tensors: int, numbers: int, block: int = 0) -> str:
    """Each block takes one piece of one row of tensors.

    `pieces` has the row, start and stop of each. `table` has each row's addresses and numbers.
    """
    lanes, is_sum = lanes_of(kernel), kernel.reduced[0]
    source = _Writer(kernel, Variant(is_wide=True, lanes=lanes))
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
    source.line(f"const position first = piece[1] / {lanes}, n0 = piece[2];")
    if block:
        source.each_block(block)
    elif is_sum:
        source.line("const position length = n0, member = threadIdx.x, team = blockDim.x;")
        source.row()
    else:
        source.line(f"const position count = (n0 + {lanes - 1}) / {lanes};")
        source.hoist(0, [0])
        loop = source.each_vector if lanes > 1 else source.each_element
        loop("first + threadIdx.x", "blockDim.x")
    return source.text()
