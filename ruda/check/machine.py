"""What a bug report needs to know of the software and the hardware."""

import contextlib
import platform
from collections.abc import Iterator
from importlib import metadata

from .. import __version__
from ..backend import CupyBackend, num_threads
from ..kernel import disk
from ..kernel.cpu.machine import cpu, lanes

_PACKAGES = ["numpy", "numba", "llvmlite", "ml_dtypes"]
_GPU_PACKAGES = ["cupy", "cupy-cuda13x", "nvidia-cublas", "nvidia-cuda-nvrtc"]
_GPU_PACKAGES += ["cupy-cuda12x", "nvidia-cublas-cu12", "nvidia-cuda-nvrtc-cu12"]


def software(with_gpu: bool) -> Iterator[str]:
    """It imports none of the packages, so that it also describes an installation that is broken."""
    yield f"ruda {__version__}, Python {platform.python_version()}, {platform.platform()}"
    found = []
    for name in _PACKAGES + _GPU_PACKAGES if with_gpu else _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    yield ", ".join(found)
    yield f"kernel cache: {disk.folder()}"


def processor() -> Iterator[str]:
    yield f"CPU: {cpu()[1]}, {num_threads()} threads, vectors of {lanes()}"


def card(backend: CupyBackend) -> Iterator[str]:
    gpu = backend._gpu
    runtime = gpu.cupy.cuda.runtime
    facts = runtime.getDeviceProperties(gpu.number)
    name, memory = facts["name"].decode(errors="replace"), facts["totalGlobalMem"] / 2**30
    count = runtime.getDeviceCount()
    yield f"GPU {gpu.number} of {count}: {name}, sm_{gpu.capability}, {memory:.0f} GiB"
    driver, own = (_dotted(x) for x in (runtime.driverGetVersion(), runtime.runtimeGetVersion()))
    nvrtc = ".".join(map(str, gpu.nvrtc_version))
    yield f"CUDA: driver {driver}, runtime {own}, NVRTC {nvrtc}, cuBLAS {gpu.cublas_version}"


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
