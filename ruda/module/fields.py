"""What a module may hold, checked once when it freezes."""

import gc
import types
from typing import Any, NoReturn

from .. import trees
from ..tensor import Backend, Tensor
from .param import Param, RunningState

_MOST_OBJECTS_SEARCHED = 10_000


class Frozen(trees.Opaque):
    """The base of `Module`, as the walker sees it."""

    __slots__ = ("__dict__", "__weakref__", "_flat", "_is_frozen")


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("this container belongs to a frozen module; use module.replace(field=...)")


class FrozenList(list[Any]):
    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


class FrozenDict(dict[Any, Any]):
    update = pop = popitem = clear = setdefault = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def frozen(value: Any, where: str) -> Any:
    """`value` with its containers made read-only. Raises if it hides state from the walker."""
    if isinstance(value, Frozen | Param | RunningState | Tensor):
        return value
    if isinstance(value, list | tuple | dict):
        children = (trees.children(value) or {}).items()
        items = {key: frozen(item, f"{where}[{key!r}]") for key, item in children}
        if isinstance(value, tuple):
            return trees.rebuild(value, items.values())
        return FrozenList(items.values()) if isinstance(value, list) else FrozenDict(items)
    if hidden := _hidden_state(value):
        if callable(value):
            raise TypeError(
                f"{where} is a function that refers to a {hidden}, and would keep using its first "
                "weights for ever; store the module itself, or write a method"
            )
        raise TypeError(
            f"{where} hides a {hidden} inside a {type(value).__name__}, where it would be neither "
            "trained nor saved; use a list, tuple, dict or Module"
        )
    return value


def _hidden_state(value: Any) -> str | None:
    """The name of a module or parameter that `value` leads to."""
    seen, queue = {id(value)}, [value]
    for item in queue:
        if isinstance(item, Frozen | Param | RunningState):
            return type(item).__name__
        if isinstance(item, types.FunctionType):  # not its globals, which lead everywhere
            inside = [item.__closure__, item.__defaults__, item.__kwdefaults__]
        elif isinstance(item, type | types.ModuleType | types.FrameType | Tensor | Backend):
            continue
        elif getattr(type(item), "__name__", "") == "ndarray" and item.dtype == object:
            inside = list(item.flat)
        else:
            inside = gc.get_referents(item)
        for child in inside:
            if id(child) not in seen and len(queue) < _MOST_OBJECTS_SEARCHED:
                seen.add(id(child))
                queue.append(child)
    return None
