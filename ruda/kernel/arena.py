"""Places blocks in one stretch of memory, so that those that are not alive together can overlap."""

import bisect

from ..tensor.sizes import for_any_size


class Arena:
    """Hands out the smallest gap that fits, or else grows. `peak` is the size that it reached."""

    def __init__(self) -> None:
        self.peak = self._end = 0
        self._gaps: list[tuple[int, int]] = []  # (size, start), sorted
        self._gap_from: dict[int, int] = {}  # the end of each gap by its start
        self._gap_until: dict[int, int] = {}  # and its start by its end

    def take(self, size: int) -> int:
        """The start of a new block."""
        at = bisect.bisect_left(self._gaps, (size, 0))
        if at == len(self._gaps):
            self._end += size
            self.peak = max(self.peak, self._end)
            return self._end - size
        length, start = self._gaps[at]
        self._close_gap(start, start + length)
        if length > size:
            self._open_gap(start + size, start + length)
        return start

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        if (before := self._gap_until.get(start)) is not None:
            self._close_gap(before, start)
            start = before
        if (after := self._gap_from.get(end)) is not None:
            self._close_gap(end, after)
            end = after
        if end == self._end:
            self._end = start
        else:
            self._open_gap(start, end)

    def _open_gap(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._gap_from[start], self._gap_until[end] = end, start

    def _close_gap(self, start: int, end: int) -> None:
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        del self._gap_from[start], self._gap_until[end]


@for_any_size
def place(lives: tuple[tuple[int, int], ...], alignment: int, *sizes: int) -> tuple[int, ...]:
    """The start of each block, given its first and last step, and then the size of them all."""
    arena, starts = Arena(), [0] * len(sizes)
    events = [
        (step, is_end, at) for at, life in enumerate(lives) for is_end, step in enumerate(life)
    ]
    for _, is_end, at in sorted(events):
        size = max(-(-sizes[at] // alignment), 1) * alignment
        if is_end:
            arena.give_back(starts[at], size)
        else:
            starts[at] = arena.take(size)
    return *starts, arena.peak
