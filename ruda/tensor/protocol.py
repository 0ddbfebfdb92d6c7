"""What a backend is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias

import numpy as np

from .dtypes import DType
from .ops import Op

if TYPE_CHECKING:
    from .tensor import Tensor

Array: TypeAlias = np.ndarray[Any, Any]


class Sweep(Protocol):
    """An element-wise function applied to many rows of tensors in one launch."""

    def __call__(
        self, tensors: Sequence[Tensor], numbers: Array, scales: Tensor | None = None
    ) -> Tensor | None:
        """Run on the rows, laid end to end in `tensors`. All are contiguous.

        The function's scalars for row i are `numbers[i]` and then `scales[i]`, all float64.
        Returns each row's sum if the function returns a single tensor.
        """


class Backend(ABC):
    """A device, or a decorator around another backend.

    A new device implements `key`, `apply`, `from_numpy` and `to_numpy`. The private
    methods are how ruda's own devices add speed.
    """

    float_dtype: DType
    depth = 0  # how many decorators stand around the device
    is_autodiff = False
    # Set by ruda.autodiff, which this package may not import.
    _decorate: ClassVar[Callable[[Backend], Backend]]
    # Set by ruda.backend: takes note of how many processes share this one's cores.
    _share_cores: ClassVar[Callable[[int], None]]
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
        """The backend under every `Autodiff`."""
        return self

    def with_autodiff(self) -> Backend:
        """`Autodiff(self)`."""
        return self._autodiff or Backend._decorate(self)

    def _lift(self, tensor: Tensor) -> Tensor | None:
        """`tensor` as a constant of this backend, or None if it is on another device."""
        return tensor if tensor.backend == self else None

    def _receive(self, tensor: Tensor, dtype: DType) -> Tensor:
        """A copy on this backend of a tensor from any other."""
        return self.from_numpy(tensor.backend.to_numpy(tensor), dtype)

    def _export(self, tensor: Tensor) -> Any:
        """The values as an array that speaks DLPack."""
        return self.to_numpy(tensor)

    def _read_dlpack(self, source: Any) -> Array | Tensor:
        """Another library's array, in a form that `Tensor` takes."""
        on_host = source.__dlpack_device__()[0] == 1
        return np.from_dlpack(source) if on_host else np.from_dlpack(source, device="cpu")

    def _fuse(self, function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """A faster form of a pure function of tensors and floats."""
        return function

    def _sweep(
        self, function: Callable[..., Any], dtypes: Sequence[DType], scalars: int
    ) -> Sweep | None:
        """Compile `function(tensors, scalars)`, or return None if this backend cannot.

        It returns either {position in the row: value to write there} or one tensor to sum.
        """
        return None

    def _contiguous(self, tensor: Tensor) -> Tensor:
        """The tensor in C order. Only a backend that can `_sweep` needs this and the next two."""
        return tensor

    def _empty(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """New contiguous memory for a sweep to write to."""
        raise NotImplementedError

    def _is_private(self, tensor: Tensor) -> bool:
        """Whether the memory is contiguous and reachable through this tensor only."""
        return False

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: Any) -> Self:
        return self
