"""The devices: NumPy on the CPU and CuPy on the GPU."""

from ..kernel.cpu.program import num_threads, set_num_threads
from .cupy_backend import CupyBackend
from .numpy_backend import NumpyBackend
from .profiler import Profile, profile

__all__ = ["CupyBackend", "NumpyBackend", "Profile", "num_threads", "profile", "set_num_threads"]
