"""Facts about this CPU. Those that come from LLVM raise `KernelError` where there is none."""

import ctypes
from typing import Any

from .buffers import give_back
from .isolation import isolated

TILE_ROWS = 6  # with two vectors a row, a tile's sums take 12 of the 16 AVX2 registers
PACKED_ROWS = 24 * TILE_ROWS  # of the other operand, where that is packed too
DEPTH = 256  # steps of a contraction whose packed operand stays in the first-level cache
BLOCK_ROWS = 44 * TILE_ROWS  # rows of A that stay in the second-level cache beside a panel
BLOCK_COLUMNS = 512


@isolated
def llvm() -> Any:
    give_back()  # a library that finds no room is not loaded a second time
    import llvmlite.binding

    llvmlite.binding.initialize_native_target()
    llvmlite.binding.initialize_native_asmprinter()
    return llvmlite.binding


@isolated
def cpu() -> tuple[str, str, str]:
    """The target triple, the CPU's name and its features."""
    try:
        features = llvm().get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm().get_process_triple(), llvm().get_host_cpu_name(), features


def lanes() -> int:
    """How many elements a kernel handles at once."""
    return 16 if "+avx512f" in cpu()[2] else 8


def tile_columns(itemsize: int) -> int:
    return lanes() * 8 // itemsize


def packed_tile() -> int:
    """The elements of one packed tile of rows, with room for a last store of a whole vector."""
    return DEPTH * TILE_ROWS + 16


def target_machine() -> Any:
    triple, name, features = cpu()
    return llvm().Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


def immortal(value: Any) -> Any:
    """`value`, never to be freed: a pool thread may still use it while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
