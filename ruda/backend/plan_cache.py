"""One budget of bytes for all cached plans. The oldest go first.

Finding a plan is a plain look-up in a dict. That costs less than noting each use, and a plan that
is still in use is made again only once for each budget's worth of new ones.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

from ..transaction import Transaction

BUDGET = 16 * 2**20  # about 1,500 plans of single ops
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class _Entry(NamedTuple):
    cache: dict[Any, Any]
    key: Hashable
    # The bytes of all entries so far, before and with this one. A total of what is held now
    # would go wrong for good if an interrupt or another thread came between two updates.
    start: int
    end: int


_entries: deque[_Entry] = deque()


def keep(cache: dict[Key, Value], key: Key, plan: Value, nbytes: int) -> None:
    """Set `cache[key]`, and remove older plans from their caches until the budget is met."""
    start, transaction = _entries[-1].end if _entries else 0, Transaction()
    transaction.add(_entries.append, _Entry(cache, key, start, start + nbytes))
    transaction.add(cache.__setitem__, key, plan)
    transaction.commit()
    while len(_entries) > 1 and _entries[-1].end - _entries[0].start > BUDGET:
        oldest = _entries.popleft()
        oldest.cache.pop(oldest.key, None)
