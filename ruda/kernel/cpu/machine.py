"""Facts about this CPU. Those that come from LLVM raise `KernelError` where there is none."""

import ctypes
from typing import Any

from .buffers import give_back
from .isolation import isolated

TILE_ROWS = 6
DEPTH = 256  # steps of a contraction whose packed operand stays in the first-level cache
BLOCK_ROWS = 44 * TILE_ROWS  # rows of A that stay in the second-level cache beside a panel
BLOCK_COLUMNS = 1024
FEW_ROWS = 8  # a product of no more is limited by reading B, which is then not packed
# How a product's kernel reads each operand.
IN_PLACE, ALONG, ACROSS, GATHERED = range(4)
AWAKE = 1  # the word of the thread pool's state that a worker clears when it goes to sleep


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
    """The width of a product's tile, whose sums take three quarters of the vector registers."""
    triple, _, features = cpu()
    if "+avx512f" in features:
        registers, size = 32, 64
    elif triple.startswith(("aarch64", "arm64")):
        registers, size = 32, 16
    else:
        registers, size = 16, 32 if "+avx" in features else 16
    return max(registers * 3 // 4 // TILE_ROWS * size // itemsize, lanes())


def target_machine() -> Any:
    triple, name, features = cpu()
    return llvm().Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


def immortal(value: Any) -> Any:
    """`value`, never to be freed: a pool thread may still use it while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
