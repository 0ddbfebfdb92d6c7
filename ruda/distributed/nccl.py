"""The collective over NCCL, through CuPy's binding."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

from ..tensor import Tensor
from ..tensor.shapes import Shape
from .mpi import MpiCollective


@functools.cache
def library() -> Any:
    remedy = "install ruda with its extra `cuda`, and run: pip install nvidia-nccl-cu13"
    try:
        nccl = importlib.import_module("cupy.cuda.nccl")
    except ImportError as error:
        raise ImportError(f"NcclCollective: CuPy is missing; {remedy}") from error
    if not nccl.available:
        raise ImportError(f"NcclCollective: CuPy cannot load NCCL; {remedy}")
    return nccl


class NcclCollective(MpiCollective):
    """Like `MpiCollective`, but tensors go from GPU to GPU, and the host does not wait for them.

    Each rank takes one GPU: `CupyBackend(collective.local_rank)`. MPI still starts the job and
    carries all that is on the host.
    """

    def __init__(self, communicator: Any = None) -> None:
        super().__init__(communicator)
        self._nccl = library()

    def _route(self, tensor: Tensor) -> str:
        return " on a GPU" if hasattr(tensor.backend, "_gpu") else ""

    def _call(self, name: str, tensor: Tensor, shape: Shape, *arguments: int) -> Tensor:
        """Queue an NCCL call on the stream of ruda's kernels, which orders it with them."""
        backend: Any = tensor.backend
        source, result = backend._contiguous(tensor), backend._empty(shape, tensor.dtype)
        with backend._gpu.current():
            communicator = self._communicator(backend.device)
            if tensor.size:
                stream = backend._gpu.cupy.cuda.get_current_stream().ptr
                addresses = source._value.address, result._value.address
                getattr(communicator, name)(*addresses, *arguments, stream)
        received: Tensor = result
        return received

    def _communicator(self, device: int) -> Any:
        if self._group.nccl is None:
            name = self.all_gather_object(None if self.rank else self._nccl.get_unique_id())[0]
            self._group.nccl = device, self._nccl.NcclCommunicator(self.size, name, self.rank)
        if device != self._group.nccl[0]:
            raise ValueError(
                f"NcclCollective: rank {self.rank} uses GPU {self._group.nccl[0]}, but the tensor "
                f"is on GPU {device}; start one rank for each GPU"
            )
        return self._group.nccl[1]

    def _reduce(self, tensor: Tensor, is_mean: bool) -> Tensor:
        total = self._added("allReduce", tensor, tensor.shape, is_mean)
        return super()._reduce(tensor, is_mean) if total is None else total

    def _reduce_scatter(self, tensor: Tensor, is_mean: bool) -> Tensor:
        total = self._added("reduceScatter", tensor, tensor.shape[1:], is_mean)
        return super()._reduce_scatter(tensor, is_mean) if total is None else total

    def _added(self, name: str, tensor: Tensor, shape: Shape, is_mean: bool) -> Tensor | None:
        """A sum or mean of `shape`, or None if it has to go through MPI."""
        kind = getattr(self._nccl, f"NCCL_{tensor.dtype.name.upper()}", None)
        if kind is None or not self._route(tensor):  # NCCL has no 16-bit integers
            return None
        total = self._call(name, tensor, shape, math.prod(shape), kind, self._nccl.NCCL_SUM)
        return total / self.size if is_mean else total

    def _gather(self, tensor: Tensor) -> Tensor:
        if not self._route(tensor):
            return super()._gather(tensor)
        return self._call("allGather", tensor, (self.size, *tensor.shape), *self._as_bytes(tensor))

    def _broadcast(self, tensor: Tensor, root: int) -> Tensor:
        if not self._route(tensor):
            return super()._broadcast(tensor, root)
        return self._call("broadcast", tensor, tensor.shape, *self._as_bytes(tensor), root)

    def _as_bytes(self, tensor: Tensor) -> tuple[int, int]:
        return tensor.size * tensor.dtype.itemsize, self._nccl.NCCL_UINT8
