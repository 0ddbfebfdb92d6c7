"""The devices: NumPy on the CPU and CuPy on the GPU, and mixed precision on either."""

from ..kernel.cpu.program import num_threads, set_num_threads
from .autocast import Autocast
from .cupy_backend import CupyBackend
from .numpy_backend import NumpyBackend
from .profiler import Profile, profile

__all__ = [
    "Autocast",
    "CupyBackend",
    "NumpyBackend",
    "Profile",
    "num_threads",
    "profile",
    "set_num_threads",
]
