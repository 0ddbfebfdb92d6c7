"""What the optimizer needs of a group of processes."""

from __future__ import annotations

import enum
from typing import Any, Protocol, TypeVar

from ..tensor import Tensor

Value = TypeVar("Value")


class CollectiveError(RuntimeError):
    """The ranks disagree, or one of them is gone. Every rank raises it."""


class ReduceOperation(enum.StrEnum):
    """How the ranks' values are combined. The strings "sum" and "mean" do as well."""

    Sum = "sum"
    Mean = "mean"


class Collective(Protocol):
    """The processes that train one model. All of them make the same calls in the same order.

    A tensor has one shape and dtype on all ranks, and is left as it is. Each result is on the
    backend of the tensor that was given, and but for `reduce_scatter` has the same bits on all.
    """

    @property
    def rank(self) -> int:
        """This process's number, from 0."""

    @property
    def size(self) -> int:
        """The number of processes."""

    def all_reduce(self, tensor: Tensor, op: ReduceOperation | str) -> Tensor:
        """The sum or mean of the ranks' tensors."""

    def reduce_scatter(self, tensor: Tensor, op: ReduceOperation | str) -> Tensor:
        """Row `rank` of the sum or mean of the ranks' tensors, which are [size, *shape]."""
        return self.all_reduce(tensor, op)[self.rank]

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors, stacked: [size, *shape]."""

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """The tensor of rank `root`."""

    def all_gather_object(self, value: Value) -> list[Value]:
        """Each rank's `value`, which can be pickled."""

    def barrier(self) -> None:
        """Wait for all ranks."""


def distributed() -> Any:
    """The code for several ranks. It builds on this package, and most programs never load it."""
    from ..distributed import strategy

    return strategy
