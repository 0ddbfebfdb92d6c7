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

    def some_batch(self, batch: T, size: int) -> T:
        """A sharded model needs every rank in each pass, so one without samples borrows a batch."""
        sizes = self.gather(size)
        if all(sizes):
            return batch
        lender = sizes.index(max(sizes))
        lent = self.gather([batch] if self.rank == lender else [])[lender][0]
        return batch if size else lent

    def on_first(self, function: Callable[[], T]) -> T:
        """Let rank 0 alone use the disk. Every rank gets its result, or its error."""
        result: T = self.on_all(lambda: function() if self.rank == 0 else None)[0]
        return result

    def on_all(self, function: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If one fails, every rank gets its error."""
        try:
            outcome = function(), None
        except Exception as error:
            self.gather((None, f"on rank {self.rank}: {error}"))
            raise
        results, problems = zip(*self.gather(outcome))
        if problem := next(filter(None, problems), None):
            raise RecorderError(problem)
        return list(results)
