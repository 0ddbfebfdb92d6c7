"""Kernels that read quantized matrices. `cpu.quantized` lays out the words of `args`.

A group is `run` bytes. Where it `is_ragged`, those do not fill whole vectors.
"""

from .calls import Inlined, unrolled
from .contraction import Kernel
from .intrinsics import across, load, load_one, number, operand, prefetch, store, store_one, word
from .vectors import LANES, Vector, size_of

AHEAD = 16384  # bytes of codes. Rows are short, and the CPU alone fetches them too late


@Inlined
def _elements(codes: Vector, scale: Vector, offset: Vector, bits: int) -> list[Vector]:
    """One vector of the matrix, or with 4 bits one from each half of the group."""
    wide = codes.cast("int32")
    parts = [wide] if bits == 8 else [wide & 15, wide >> 4]
    return [part.cast(scale.dtype).fma(scale, offset) for part in parts]


def dequantize(dtype: str, bits: int, is_ragged: bool) -> Kernel:
    size, parts = size_of(dtype), 8 // bits

    def kernel(args: int, arrays: int, task: int) -> None:
        result, codes, scales, offsets = [operand(args, 2 * at, arrays) for at in range(4)]
        groups, run, tasks = [word(args, 8 + at) for at in range(3)]
        for group in range(groups * task // tasks, groups * (task + 1) // tasks):
            scale, offset = [load_one(dtype, start + group * size) for start in (scales, offsets)]
            for at in range(0, run, LANES):
                count = run - at if is_ragged else None
                vectors = _elements(
                    load("uint8", codes + group * run + at, count), scale, offset, bits
                )
                for part in unrolled(parts):
                    store(vectors[part], result + ((group * parts + part) * run + at) * size, count)

    return kernel


def few_rows(dtype: str, bits: int, is_ragged: bool, height: int) -> Kernel:
    """C[m, n] = Σ A[m, k]·W[n, k], where W exists only in registers. A task has some rows of W,
    and takes `height` rows of A at once."""
    size, parts = size_of(dtype), 8 // bits
    together = 4 if height == 1 or (LANES, size) == (16, 4) else 2  # as the registers allow
    places = [(i, j) for i in range(height) for j in range(together)]

    def kernel(args: int, arrays: int, task: int) -> None:
        c, a, codes, scales, offsets = [operand(args, 2 * at, arrays) for at in range(5)]
        m_count, n_count, groups, run, block = [word(args, 10 + at) for at in range(5)]
        n_end, a_step = min((task + 1) * block, n_count), groups * parts * run * size
        for n in range(task * block, n_end, together):
            columns = [min(n + j, n_end - 1) for j in range(together)]
            for m in range(0, m_count, height):
                rows = [min(m + i, m_count - 1) for i in range(height)]
                sums = [number(dtype, 0) for _ in places]
                for group in range(groups):
                    own = [column * groups + group for column in columns]
                    scale = [load_one(dtype, scales + at * size) for at in own]
                    offset = [load_one(dtype, offsets + at * size) for at in own]
                    for j in unrolled(together):
                        prefetch(codes + own[j] * run + AHEAD, 2)
                    for at in range(0, run, LANES):
                        count = run - at if is_ragged else None
                        right = [
                            _elements(
                                load("uint8", codes + own[j] * run + at, count),
                                scale[j],
                                offset[j],
                                bits,
                            )
                            for j in range(together)
                        ]
                        for part in unrolled(parts):
                            start = a + ((group * parts + part) * run + at) * size
                            left = [load(dtype, start + row * a_step, count) for row in rows]
                            sums = [
                                left[i].fma(right[j][part], x) for (i, j), x in zip(places, sums)
                            ]
                for (i, j), total in zip(places, sums):
                    target = c + (rows[i] * n_count + columns[j]) * size
                    store_one(across(Vector.__add__, total), target)

    return kernel
