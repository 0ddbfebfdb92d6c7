"""Checks that the ranks make the same call with the same settings."""

from collections.abc import Sequence
from typing import Any

from ..optim import Collective, CollectiveError, ReduceOperation

SAME_LAYERS = "every rank must use the layers of a sharded model in the same order"


def checked_operation(op: ReduceOperation | str, name: str = "all_reduce") -> ReduceOperation:
    try:
        return ReduceOperation(op)
    except ValueError:
        raise ValueError(f'{name}: op must be "sum" or "mean", got {op!r}') from None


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
