"""What a backend is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

import numpy as np

from ..transaction import Transaction
from .dtypes import DType
from .ops import SUM, Op

if TYPE_CHECKING:
    from .tensor import Tensor
    from .tracing import Level

Array: TypeAlias = np.ndarray[Any, Any]


class MultiTensorKernel(Protocol):
    """An element-wise function applied to many rows of tensors in one launch."""

    def prepare(
        self,
        transaction: Transaction,
        tensors: Sequence[Tensor],
        numbers: Array,
        scales: Tensor | None = None,
    ) -> None:
        """Do all that can fail, and add the launch to `transaction`.

        The rows are laid end to end in `tensors`, and are contiguous. The function's scalars for
        row i are `numbers[i]` and then `scales[i]`, all float64.
        """

    def sums(self, tensors: Sequence[Tensor], numbers: Array) -> Tensor:
        """Run a function that returns a single tensor, and return the sum of each row."""


class Backend(ABC):
    """A device, or a decorator around another backend.

    A new device implements `key`, `apply`, `from_numpy` and `to_numpy`. The private
    methods are how ruda's own devices add speed.
    """

    float_dtype: DType
    depth = 0  # how many decorators stand around the device
    tapes = 0  # how many of them take derivatives, as `Autodiff` does
    is_autodiff = False  # whether the outermost one is an `Autodiff`
    _level: Level | None = None  # if the outermost one is that of a transform
    _is_symbolic = False  # whether it only notes ops, so that its tensors have no values
    _keeps_views = False  # whether it also gets the views and pads that change nothing
    _has_kernels = False  # whether it has `_multi_tensor_kernel`, `_empty` and `_put_rows`
    _is_deferred = False  # whether its tensors get their values only for an op; see `_at_hand`
    _autodiff: Backend | None = None

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """The arguments that tell this backend from another of its class."""

    @abstractmethod
    def apply(self, op: Op, *inputs: Any, **attrs: Any) -> Any:
        """Compute `op`: a tensor, or a tuple of them for some composites."""

    @abstractmethod
    def from_numpy(self, array: Array, dtype: DType) -> Tensor:
        """A tensor with a private copy of `array`."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """The values on the host. The caller does not write to them."""

    @property
    def inner(self) -> Backend:
        """The backend that this one decorates. A device is its own inner backend."""
        return self

    @property
    def base(self) -> Backend:
        """The backend under every decorator."""
        return self

    def _sum_dtype(self, dtype: DType) -> DType:
        """The dtype of a sum, a loss or a carry of such values: float32 under `Autocast`."""
        return self._dtype_for(SUM, dtype)

    def with_autodiff(self) -> Backend:
        """`Autodiff(self)`."""
        if self._autodiff is not None:
            return self._autodiff
        from ..autodiff import Autodiff  # which builds on this package

        return Autodiff(self)

    # A `Decorator` passes these to its inner backend. Here is what a device does.

    def _on_device(self, change: Callable[[Backend], Backend]) -> Backend:
        """The same decorators around `change(device)`."""
        return change(self)

    def _dtype_for(self, op: Op, dtype: DType) -> DType:
        """The dtype to which the backend casts inputs of `dtype` for `op`, as `Autocast` does.

        A caller that casts anyway goes straight to this one, so that a tape keeps no other copy.
        """
        return dtype

    def _at_hand(self, tensor: Tensor) -> Tensor:
        """The tensor with its values in memory, as a sharded weight's are not, on the same tape."""
        return tensor

    def _leaf(self, values: Tensor) -> Tensor:
        """A tensor of the device as a new leaf of every tape."""
        return values

    def _require_grad(self, tensor: Tensor) -> Tensor:
        raise self._no_tape("require_grad")

    def _backward(self, tensor: Tensor, keep_tape: bool, seed: Tensor | None) -> Any:
        raise self._no_tape("backward")

    def _no_tape(self, name: str) -> TypeError:
        return TypeError(
            f"{name}: the tensor is on {self}, which records no gradients; use "
            "Autodiff(backend), once for each order of derivative, or train() on a module "
            "that valid() returned"
        )

    def _lift(self, tensor: Tensor) -> Tensor | None:
        """`tensor` as a constant of this backend, or None if it is on another device."""
        return tensor if tensor.backend == self else None

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        """A copy on this backend of a tensor from any other."""
        return self.from_numpy(tensor.backend.to_numpy(tensor), dtype)

    def _adopt(self, array: Array) -> Tensor:
        """`from_numpy` of a C-contiguous array that nobody else holds, so no copy is needed."""
        return self.from_numpy(array, array.dtype)

    def _export(self, tensor: Tensor) -> Any:
        """The values as an array that speaks DLPack."""
        return self.to_numpy(tensor)

    def _read_dlpack(self, source: Any) -> Array | Tensor:
        """Another library's array, in a form that `Tensor` takes."""
        if "bfloat16" in str(getattr(source, "dtype", "")):  # which NumPy's importer lacks
            raise TypeError(
                "from_dlpack: bfloat16 cannot be read on the CPU; convert the source to float32, "
                'which is exact, and pass dtype="bfloat16"'
            )
        on_host = source.__dlpack_device__()[0] == 1
        return np.from_dlpack(source) if on_host else np.from_dlpack(source, device="cpu")

    # Speed

    def _fuse(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """A faster form of a pure function of tensors and floats."""
        return function

    def _multi_tensor_kernel(self, traced: Any) -> MultiTensorKernel:
        """The kernel of what `kernel.multi_tensor.trace` returned."""
        raise NotImplementedError

    def _contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor in C order. This and the next three serve multi-tensor kernels."""
        return tensor

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """New contiguous memory for a kernel to write to."""
        raise NotImplementedError

    def _put_rows(
        self, transaction: Transaction, table: Tensor, indices: Tensor, rows: Tensor
    ) -> None:
        """Add the writing of `rows` into `table`. All are contiguous, and `indices` are those of a
        `Rows`."""
        raise NotImplementedError

    def _is_private(self, tensor: Tensor) -> bool:
        """Whether the memory is contiguous and reachable through this tensor only."""
        return False

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: Any) -> Self:
        return self
