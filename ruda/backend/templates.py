"""Plans that hold no sizes, for an op whose shapes keep changing.

The op is planned on `Size`s. That gives a function from the sizes and strides of a call to its
schedule, which is several times faster than planning. It declines sizes for which the planner
would have decided otherwise, so a result never depends on which shapes came before.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ..kernel.cpu.program import Native
from ..kernel.cpu.schedule import Schedule
from ..tensor.sizes import Formulas, Span
from .plan_cache import keep

PLAIN_PLANS = 2  # of one kind, before the first template. Making one takes as long as five plans
MOST_TEMPLATES, FREE_TEMPLATES, USES_FOR_ANOTHER = 64, 4, 4
TEMPLATE_BYTES = 2**15
_SIZED = ("shape", "region", "regions")  # the attributes that follow the sizes of the inputs
Key = tuple[Any, ...]  # (op, signature, *attributes)


class Templates:
    """For all keys that differ only in their sizes and strides."""

    def __init__(self) -> None:
        self._binders: dict[Hashable, Callable[..., Schedule | None]] = {}
        self._made = self._uses = self._misses = 0

    def bind(self, sizes: list[int]) -> Schedule | None:
        for binder in list(self._binders.values()):
            if (found := binder(*sizes)) is not None:
                self._uses += 1
                return found
        self._misses += 1
        return None

    def add(self, key: Key, sizes: list[int], plan: Callable[[Key], Schedule]) -> Schedule | None:
        """A new template and its schedule, if the earlier ones have been worth their cost."""
        allowed = FREE_TEMPLATES + self._uses // USES_FOR_ANOTHER
        if (
            self._misses <= PLAIN_PLANS
            or self._made >= allowed
            or len(self._binders) >= MOST_TEMPLATES
        ):
            return None
        self._made += 1
        formulas = Formulas(sizes)
        try:
            general = plan(_with_sizes(key, iter(formulas.arguments)))
        except (AttributeError, TypeError, ValueError):
            return None  # a decomposition that takes only real integers
        if any(type(step) is not Native for step in general.steps):
            return None
        binder = formulas.function(general)
        keep(self._binders, self._made, binder, TEMPLATE_BYTES)
        first: Schedule | None = binder(*sizes)
        return first


def kind_and_sizes(key: Key) -> tuple[Key, list[int]]:
    sizes: list[int] = []
    return _map_sizes(key, sizes.append), sizes


def _with_sizes(key: Key, sizes: Iterator[Any]) -> Key:
    return _map_sizes(key, lambda _: next(sizes))


def _map_sizes(key: Key, function: Callable[[int], Any]) -> Key:
    def mapped(value: Any) -> Any:
        if type(value) is range:
            return Span(function(value.start), function(value.stop), value.step)
        return tuple([function(x) if type(x) is int else mapped(x) for x in value])

    op, signature, *attrs = key
    inputs = [(mapped(x[0]), x[1], mapped(x[2])) if type(x) is tuple else x for x in signature]
    return op, tuple(inputs), *((name, mapped(x) if name in _SIZED else x) for name, x in attrs)
