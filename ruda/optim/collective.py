"""What the optimizer needs of a group of processes."""

from __future__ import annotations

import enum
from collections.abc import Sequence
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

    A tensor has one shape and dtype on all ranks, and is left as it is. Every rank gets the same
    bits back, on the backend of the tensor that it gave.
    """

    @property
    def rank(self) -> int:
        """This process's number, from 0."""

    @property
    def size(self) -> int:
        """The number of processes."""

    def all_reduce(self, tensor: Tensor, op: ReduceOperation | str) -> Tensor:
        """The sum or mean of the ranks' tensors."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The ranks' tensors, stacked: [size, *shape]."""

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """The tensor of rank `root`."""

    def all_gather_object(self, value: Value) -> list[Value]:
        """Each rank's `value`, which can be pickled."""

    def barrier(self) -> None:
        """Wait for all ranks."""


def checked_operation(op: ReduceOperation | str) -> ReduceOperation:
    try:
        return ReduceOperation(op)
    except ValueError:
        raise ValueError(f'all_reduce: op must be "sum" or "mean", got {op!r}') from None


def exchange(collective: Collective, name: str, value: Any) -> list[Any]:
    """Each rank's `value`, provided that all of them are in the operation `name`."""
    messages = collective.all_gather_object((name, value))
    for rank, message in enumerate(messages):
        other = message[0] if type(message) is tuple and len(message) == 2 else None
        if not isinstance(other, str) or other != name:
            raise CollectiveError(
                f"{name}: rank {rank} is in {other if isinstance(other, str) else 'another call'} "
                "instead. Every rank must make the same calls in the same order"
            )
    return [message[1] for message in messages]


def check_same(name: str, what: str, values: Sequence[Any], remedy: str) -> None:
    """Raise unless the ranks' values are equal."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise CollectiveError(
                f"{name}: {what} is {values[0]} on rank 0, but {value} on rank {rank}; {remedy}"
            )
