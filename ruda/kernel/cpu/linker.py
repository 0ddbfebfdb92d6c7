"""Loads object code, and binds the functions of the C library that it calls."""

import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from typing import Any

from .isolation import KernelError
from .machine import immortal, llvm, target_machine

# A kernel calls `pow` as `ruda_c_pow`. LLVM has one table of names for the whole process, in which
# numba replaces some, so a plain name would mean another function once numba has been imported.
C_PREFIX = "ruda_c_"


def load(code: bytes, symbol: str) -> int:
    """Load an object file, and return the address of `symbol` in it."""
    engine = _engine()
    # LLVM ends the process if a name is missing, so all are looked up first.
    for name in undefined_symbols(code):
        address = _c_function(name.removeprefix(C_PREFIX))
        if not llvm().address_of_symbol(name):
            llvm().add_symbol(name, address)
    engine.add_object_file(llvm().ObjectFileRef.from_data(code))
    engine.finalize_object()
    if not (address := engine.get_function_address(symbol)):
        raise KernelError("LLVM did not load its object code")
    return int(address)


@functools.cache
def _engine() -> Any:
    llvm().check_jit_execution()  # raises where a policy such as SELinux forbids new machine code
    return immortal(llvm().create_mcjit_compiler(llvm().parse_assembly(""), target_machine()))


def _c_function(name: str) -> int:
    for library in ("ucrtbase", "kernel32", "ntdll") if sys.platform == "win32" else (None,):
        try:
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
        except AttributeError:
            continue
    if "hf" in name or "ieee" in name:  # such as __extendhfsf2 and __gnu_h2f_ieee
        raise KernelError("this CPU has no instructions for float16")
    raise KernelError(f"the C library has no function {name}")


def undefined_symbols(code: bytes) -> list[str]:
    """The names that an object file uses and does not define. LLVM adds some of its own."""
    if code.startswith(b"\x7fELF\x02"):  # which LLVM's JIT uses on Windows too
        starts = _undefined_in_elf(code)
    elif code.startswith(b"\xcf\xfa\xed\xfe"):
        starts = _undefined_in_mach_o(code)
    else:
        raise KernelError("its object code is neither 64-bit ELF nor Mach-O")
    names = (code[start : code.index(0, start)].decode() for start in starts)
    return [name for name in names if name not in ("", "_GLOBAL_OFFSET_TABLE_")]


def _undefined_in_elf(code: bytes) -> Iterator[int]:
    symbol_table = 2
    first, count = struct.unpack_from("=40xQ12xH", code)
    sections = list(struct.iter_unpack("=4xI16xQQI20x", code[first : first + 64 * count]))
    for kind, start, size, names in sections:
        if kind == symbol_table:
            for name, section in struct.iter_unpack("=I2xH16x", code[start : start + size]):
                if section == 0:
                    yield sections[names][1] + name


def _undefined_in_mach_o(code: bytes) -> Iterator[int]:
    symbol_table, undefined_and_external, at = 2, 1, 32
    for _ in range(struct.unpack_from("<16xI", code)[0]):
        command, size = struct.unpack_from("<II", code, at)
        if command == symbol_table:
            start, count, names = struct.unpack_from("<III", code, at + 8)
            for name, kind in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                if kind == undefined_and_external:
                    yield names + name + 1  # past the underscore that Mach-O puts before a C name
        at += size
