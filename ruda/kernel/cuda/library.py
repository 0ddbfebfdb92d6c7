"""Runs a `LibraryOp` on the memory of a plan: in CuPy, or by way of the host."""

import functools
from collections.abc import Sequence

import numpy as np

from ...tensor.library import LibraryOp
from ...tensor.protocol import Array
from ..graph import Node
from . import gpu
from .gpu import DeviceArray, Gpu

# CuPy takes an array that is no view for the start of an allocation, and cuFFT relies on that.
_ALIGNMENT = 16


class LibraryCall:
    """A step of a plan. Its words are the addresses of `nodes`."""

    def __init__(self, device: Gpu, call: Node) -> None:
        self._gpu, self._attrs = device, call.attrs["library"]
        self._op: LibraryOp = call.op
        self._inputs, self._results = call.inputs, (call, *call.more_results)
        everything = (*self._inputs, *self._results)
        self.nodes = [node for node in everything if node.size]
        # NumPy defines each function for empty arrays too, and there is little to move then.
        self._is_on_gpu = self._op.runs_on_gpu and len(self.nodes) == len(everything)

    def __call__(self, words: Array) -> None:
        borrowed = functools.partial(self._borrowed, dict(zip(self.nodes, words.tolist())))
        run = self._in_cupy if self._is_on_gpu else self._on_host
        run(list(map(borrowed, self._inputs)), list(map(borrowed, self._results)))

    def _borrowed(self, addresses: dict[Node, int], node: Node) -> DeviceArray:
        address, size = addresses.get(node, 0), node.size * node.dtype.itemsize
        memory = size and self._gpu.cupy.cuda.UnownedMemory(address, size, None, self._gpu.number)
        return DeviceArray(memory, address, node.shape, node.dtype)

    def _on_host(self, inputs: Sequence[DeviceArray], results: Sequence[DeviceArray]) -> None:
        arrays = list(map(self._gpu.download, inputs))
        self._gpu.index_errors.raise_pending()
        for target, result in zip(results, self._op.in_numpy(*arrays, **self._attrs)):
            if target.size:
                data = np.empty(target.shape, target.dtype)
                data[...] = result
                self._gpu.pointer(target).copy_from_host(data.ctypes.data, data.nbytes)

    def _in_cupy(self, inputs: Sequence[DeviceArray], results: Sequence[DeviceArray]) -> None:
        cupy, pointer = self._gpu.cupy, self._gpu.pointer
        arrays = [cupy.ndarray(x.shape, x.dtype, pointer(x)) for x in inputs]
        arrays = [x.copy() if x.data.ptr % _ALIGNMENT else x for x in arrays]
        try:
            # Otherwise CuPy returns what a failed factorization left, where NumPy raises.
            with gpu.extensions().errstate(linalg="raise"):
                computed = self._op.compute(cupy, *arrays, **self._attrs)
        except ImportError as error:  # CuPy loads cuSOLVER and cuFFT on first use
            raise gpu.missing_library(self._op.name, error) from error
        for target, result in zip(results, computed):
            cupy.copyto(cupy.ndarray(target.shape, target.dtype, pointer(target)), result)
