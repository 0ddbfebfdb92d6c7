"""One process or several, behind the same calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..record import RecorderError

if TYPE_CHECKING:
    from ..distributed import Collective

T = TypeVar("T")


class Ranks:
    def __init__(self, collective: Collective | None) -> None:
        self.collective = collective
        self.rank, self.size = (collective.rank, collective.size) if collective else (0, 1)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.collective.all_gather_object(value) if self.collective else [value]

    def share(self, saved: Sequence[T]) -> Sequence[T]:
        """What this rank takes over of that which any number of ranks saved."""
        return saved[self.rank :: self.size]

    def on_first(self, function: Callable[[], T]) -> T:
        """Let rank 0 alone use the disk. Every rank gets its result, or its error."""
        outcome: tuple[Any, str | None] = None, None
        if self.rank == 0:
            try:
                outcome = function(), None
            except Exception as error:
                self.gather((None, f"on rank 0: {error}"))
                raise
        result, problem = self.gather(outcome)[0]
        if problem:
            raise RecorderError(problem)
        return result  # type: ignore[no-any-return]
