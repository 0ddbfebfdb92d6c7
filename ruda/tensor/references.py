"""Reference counts, which tell whether anybody else could see a buffer being overwritten."""

import sys
from types import SimpleNamespace


def _calibrate() -> int:
    """What `getrefcount` gives for an attribute or item that has no other holder.

    Whether its own argument counts is up to the interpreter. If a second holder does not show,
    the answer matches no count, and no buffer is ever reused.
    """
    owner, items = SimpleNamespace(value=[]), {"value": ["item"]}
    alone = {sys.getrefcount(owner.value), sys.getrefcount(items["value"])}
    owner.second = owner.value
    return min(alone) if alone == {sys.getrefcount(owner.value) - 1} else -1


ONE_HOLDER = _calibrate()
