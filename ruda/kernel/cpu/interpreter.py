"""A kernel's expression, computed by NumPy where its machine code cannot be had."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from ...memory import with_room
from ...tensor import dtypes
from ...tensor.dtypes import DType
from ...tensor.protocol import Array
from ..expression import REDUCTIONS, Kernel, accumulator_dtype
from ..fusion import Launch
from ..graph import Node
from ..writer import constant_words

BLOCK = 2**15  # elements at a time, so that the values in between stay in the cache


def run_launch(
    launch: Launch, locate: Callable[[Node], tuple[int, int]], arrays: Sequence[Array]
) -> None:
    """Do what the launch's machine code would do to a plan's `arrays`."""
    operands: list[Array | _Ramp] = []
    for operand, node, strides in zip(launch.kernel.operands, launch.operands, launch.strides):
        if operand.is_index:
            operands.append(_Ramp(node.offset, strides))
        else:
            slot, offset = locate(node)
            shape = [size if stride else 1 for size, stride in zip(launch.sizes, strides)]
            operands.append(view_at(arrays[slot].ctypes.data + offset, node.dtype, shape, strides))
    evaluate(launch.kernel, constant_words(launch.constants), launch.sizes, operands, operands)


def view_at(address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """By address, since an argument may have gaps, and NumPy makes no new view of such memory."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


class _Ramp:
    """An operand whose values are its own offsets."""

    def __init__(self, start: int, strides: Sequence[int]) -> None:
        self.start, self.strides = start, strides

    def values(self, block: Sequence[range]) -> Array:
        offsets = np.full((1,) * len(block), self.start, np.int64)
        grid = np.ix_(*(np.arange(x.start, x.stop, dtype=np.int64) for x in block))
        for positions, stride in zip(grid, self.strides):
            if stride:
                offsets = offsets + positions * stride
        return offsets


@np.errstate(all="ignore")
def evaluate(
    kernel: Kernel,
    constants: Sequence[int],
    sizes: Sequence[int],
    sources: Sequence[Array | _Ramp],
    targets: Sequence[Array | _Ramp],
) -> None:
    """Load from `sources` and store to `targets`. Both have an array for each operand, with the
    `sizes` of the loop axes, or 1 where it is fixed. `constants` are 64-bit words."""
    for block in _blocks(sizes, kernel.reduced):
        values = _values(kernel, constants, sources, block)
        for at, operand in kernel.stores:
            _part(targets[operand], block)[...] = values[at]


@with_room
def _values(
    kernel: Kernel,
    constants: Sequence[int],
    sources: Sequence[Array | _Ramp],
    block: Sequence[range],
) -> list[Array]:
    """The value of each instruction in one block."""
    axes = tuple(axis for axis, is_reduced in enumerate(kernel.reduced) if is_reduced)
    values: list[Array] = []
    for instruction in kernel.instructions:
        op, dtype, args, value = instruction
        inputs = [values[at] for at in args]
        if op in ("load", "index"):
            result = _part(sources[value], block)
        elif op == "literal":
            result = np.array(value, ndmin=len(block))
        elif op == "constant":
            word = np.array(constants[value], np.int64, ndmin=len(block))
            result = word.view(np.float64) if "float" in dtype else word
        elif op in REDUCTIONS:
            whole = [len(block[at]) if at in axes else n for at, n in enumerate(inputs[0].shape)]
            terms, wide = np.broadcast_to(inputs[0], whole), accumulator_dtype(instruction)
            reduce = getattr(np, REDUCTIONS[op]).reduce
            result = reduce(terms, axes, dtypes.resolve(wide), keepdims=True)
        elif op == "cast":
            result = inputs[0]
        else:
            result = (_erf if op == "erf" else getattr(np, op))(*inputs)
        values.append(result.astype(dtypes.resolve(dtype), copy=False))
    return values


def _blocks(sizes: Sequence[int], reduced: Sequence[bool]) -> Iterator[tuple[range, ...]]:
    """Pieces of the loop nest that leave the reduced axes whole."""
    room, pieces = BLOCK // max(math.prod(itertools.compress(sizes, reduced)), 1), []
    for size, is_reduced in zip(reversed(sizes), reversed(reduced)):
        if is_reduced:
            pieces.append([range(size)])
        else:
            length = max(min(size, room), 1)
            pieces.append([range(at, min(at + length, size)) for at in range(0, size, length)])
            room //= length
    return itertools.product(*reversed(pieces))


def _part(operand: Array | _Ramp, block: Sequence[range]) -> Array:
    if isinstance(operand, _Ramp):
        return operand.values(block)
    ends = [(0, 1) if size == 1 else (x.start, x.stop) for size, x in zip(operand.shape, block)]
    return operand[tuple(itertools.starmap(slice, ends))]


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)
