"""Builds CUDA source for the host with g++, and keeps the results on disk."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from ruda.kernel import disk

HERE = Path(__file__).parent
COMMON = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-U_FORTIFY_SOURCE", f"-I{HERE}"]
# The sanitizer's hooks are those of device.cpp.
FOR_KERNELS = ["-Og", "-nostdlib", "-fno-exceptions", "-ffp-contract=off", "-fno-strict-aliasing"]
FOR_KERNELS += ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
PTX = {
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x))': "bits = to_half(x)",
    'asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits))': "x = from_half(bits)",
}


def _build(source, flags):
    content = repr((source, COMMON[:-1], flags, (HERE / "cuda.h").read_text()))
    path = disk.folder().with_name("stand-in") / hashlib.sha256(content.encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [*COMMON, *flags, "-x", "c++", "-", "-o", f"{folder}/built"]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, f"{done.stderr}\n{source}"
            os.replace(f"{folder}/built", path)
    return str(path)


@functools.cache
def device():
    """device.cpp. Its calls hold the GIL, so launches never overlap."""
    path = _build((HERE / "device.cpp").read_text(), ["-O2", "-fcf-protection=none"])
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
    address, size, number = ctypes.c_void_p, ctypes.c_long, ctypes.c_int
    library.allocated.argtypes, library.freed.argtypes = [address, size, number], [address]
    library.device_of.argtypes = [address, size]
    library.launch.argtypes = [*[address] * 3, *[number] * 4, address]
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def kernel(source):
    device()
    for instruction, on_host in PTX.items():
        source = source.replace(instruction, on_host)
    return ctypes.CDLL(_build(f'#include "cuda.h"\n{source}\nEXPORT_KERNEL\n', FOR_KERNELS))
