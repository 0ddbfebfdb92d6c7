"""The devices: NumPy on the CPU and CuPy on the GPU."""

from ..kernel.cpu.program import num_threads, set_num_threads
from .numpy_backend import NumpyBackend

__all__ = ["NumpyBackend", "num_threads", "set_num_threads"]
