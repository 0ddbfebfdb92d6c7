"""Chooses the variant of a fused kernel that fits a launch's sizes, and the grid that runs it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..expression import STRIDED
from ..fusion import Launch
from ..graph import Node
from ..writer import constant_words
from .emitter import BLOCK, TILE, WARP, Variant, lanes_of, launch_source, unroll

LARGEST_BLOCK, MOST_BLOCKS = 1024, 2**16
FULL_GPU = 2**16  # about as many threads as keep a GPU busy
NARROW_LIMIT = 2**30  # below it, offsets and positions are computed in 32 bits
MOST_TILES = 4  # of float64, these fit the 48 KB of shared memory that every GPU gives a block


class Call(NamedTuple):
    """One launch. A node among the words stands for its address."""

    source: str
    words: Sequence[int | Node]
    blocks: int
    threads: int = BLOCK


def blocks_for(count: int, per_block: int = BLOCK) -> int:
    """Kernels loop over what a grid of this size leaves."""
    return min(-(-count // per_block), MOST_BLOCKS)


def magic_and_shift(divisor: int, bits: int) -> tuple[int, int]:
    """What the prelude's `quotient` divides with (Granlund and Montgomery, 1994)."""
    shift = (divisor - 1).bit_length()
    magic = (2**shift - divisor) * 2**bits // divisor + 1
    return magic - 2**64 if magic >= 2**63 else magic, shift  # a word is signed


def launch_call(launch: Launch, floats: Node | None) -> Call:
    """Operands that lie in `floats` are passed by value."""
    kernel, sizes = launch.kernel, launch.sizes
    length = math.prod(size for size, reduced in zip(sizes, kernel.reduced) if reduced)
    team = _team(math.prod(sizes) // length, length, kernel.reduced[-1])
    variant = _variant(launch, floats, team)
    steps = [-(-size // step) for size, step in zip(sizes, variant.steps(len(sizes)))]
    count = math.prod(steps) // length
    words: list[int | Node] = [count, team, launch.last_run]
    for size, divisor in zip(sizes, steps):
        words += [size, divisor, *magic_and_shift(divisor, 64 if variant.is_wide else 32)]
    for operand, node, strides in zip(kernel.operands, launch.operands, launch.strides):
        words.append(node.offset if operand.is_index else node)
        words += [stride for stride, move in zip(strides, operand.moves) if move == STRIDED]
    words += constant_words(launch.constants)
    threads = team if team > WARP else BLOCK
    if any(kernel.reduced):
        per_block = threads // team
    else:
        per_block = 1 if variant.tiled else BLOCK if variant.lanes > 1 else BLOCK * unroll(kernel)
    return Call(launch_source(kernel, variant), words, blocks_for(count, per_block), threads)


def _team(count: int, length: int, is_along_memory: bool) -> int:
    """How many threads share a row: enough to coalesce, and more while the GPU has idle ones."""
    team = 1
    while team < LARGEST_BLOCK and team * 2 <= length:
        coalesces = is_along_memory and (team < WARP or length > 32 * team)
        if not coalesces and (count * team >= FULL_GPU or length <= 64 * team):
            break
        team *= 2
    return team


def _variant(launch: Launch, floats: Node | None, team: int) -> Variant:
    sizes = launch.sizes
    reaches = [sum(abs(step) * size for step, size in zip(row, sizes)) for row in launch.strides]
    by_value = tuple(k for k, node in enumerate(launch.operands) if node.base is floats)
    variant = Variant(max(math.prod(sizes), *reaches) >= NARROW_LIMIT, by_value)
    if any(launch.kernel.reduced):
        return variant._replace(is_serial=team == 1)
    for axis in reversed(range(len(sizes) - 1)):
        if tiled := _transposed(launch, axis):
            return variant._replace(tiled=tiled[:MOST_TILES], tile_axis=axis)
    return variant._replace(lanes=_lanes(launch))


def _transposed(launch: Launch, axis: int) -> tuple[int, ...]:
    """The loaded operands that are adjacent along `axis` and not along the last one, if these two
    axes fill at least a quarter of a tile."""
    if min(launch.sizes[axis], launch.sizes[-1]) < TILE // 2:
        return ()
    loaded = (x.value for x in launch.kernel.instructions if x.op == "load")
    return tuple(
        k for k in loaded if abs(launch.strides[k][axis]) == 1 < abs(launch.strides[k][-1])
    )


def _lanes(launch: Launch) -> int:
    """Vectors are of use if every row is aligned whenever the buffers are."""
    lanes = lanes_of(launch.kernel)
    for operand, node, strides in zip(launch.kernel.operands, launch.operands, launch.strides):
        is_moved = strides[-1] and not operand.is_index
        if is_moved and math.gcd(node.offset, *strides[:-1]) % lanes:
            return 1
    return lanes
