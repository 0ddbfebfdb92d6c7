"""What a traced function reads of the objects that existed before it: the outside objects.

An outside object is the function, an argument, a module, a class, or a value that was read from one
of these. Reading a known attribute or item guards just that place. An object that goes where the
watcher cannot follow it is *used*: a container is then guarded whole, and another object in those
attributes whose names the code reads from receivers that the watcher does not know.
"""

from __future__ import annotations

import contextvars
import functools
import gc
import io
import operator
import os
import pickle
import queue as queues
import random
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from .. import trees
from ..module import Param, ParamId, RunningState
from ..module.fields import Frozen
from ..tensor import Backend, Tensor
from ..tensor.stateful import Stateful
from ..tensor.tracing import CaptureError
from . import origins
from .containers import CHANGEABLE
from .guards import NEVER, Guard, guard_of
from .late import LateReads, Whole
from .origins import Origin
from .places import ABSENT, ClassAttribute, DictItem, Measure, Place, Slot
from .snapshots import BUFFERS, FROZEN, METHODS, PLAIN, Same, is_read_only, items_of, snapshot
from .trace import Scalar
from .writes import Writes

# Past these, comparing on each call costs more than tracing again.
MOST_BYTES, MOST_ITEMS = 2**26, 10**5

ATOMS = frozenset({*PLAIN, object, Tensor, Param, RunningState, Scalar})
REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir, pickle.dumps)
_REFLECTIVE_KINDS = (operator.attrgetter, operator.methodcaller)
REFLECTIVE_NAMES = {"__dict__", "__getattribute__", "__setattr__", "__delattr__", "__getstate__"}
REFLECTIVE_NAMES |= {"__reduce__", "__reduce_ex__"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
HANDS_OVER = "it hands work to another thread or process"
_CACHED = type(functools.cache(abs))


class Reads:
    def __init__(self, writes: Writes, late: LateReads) -> None:
        self.writes, self._late = writes, late
        self.flaw: str | None = None  # why the trace is good for one call only
        self._names: set[str] = set()  # of the attributes that were read from unknown receivers
        self.has_ids = False  # whether the code may tell one parameter's id from another
        self._outside: dict[int, tuple[object, str]] = {}
        self.met_again: set[int] = set()  # the `id` of each of those that was met more than once
        self._guards: dict[Place | int, Guard] = {}
        self._seen: set[Place | int] = set()  # places read, and objects used
        self._loose: dict[int, object] = {}  # the used objects that have attributes
        self._is_reflective = self.is_seeded = self._takes_addresses = False
        self._functions: defaultdict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        self._cells: defaultdict[str, dict[int, Slot]] = defaultdict(dict)
        self._generators: list[tuple[object, str]] = []
        self._caches: list[object] = []
        self._bytes = self._items = 0
        self._compared: dict[int, object] = {}  # the real objects whose identity the code tests
        self._counters: list[Guard] = []

    # Which objects are outside

    def is_outside(self, value: object) -> bool:
        kind = type(value)
        # A class that the traced code defines is in no module, and may refer to traced values.
        is_global = issubclass(kind, type) and "<locals>" not in value.__qualname__  # type: ignore[attr-defined]
        return id(value) in self._outside or is_global or issubclass(kind, types.ModuleType)

    def meet(self, value: Any, name: str) -> None:
        """Note that `value` existed before the trace. This guards nothing yet."""
        kind = type(value)
        self.has_ids |= kind is ParamId
        if kind in ATOMS:
            return
        if id(value) in self._outside:
            self.met_again.add(id(value))
            return
        self._outside[id(value)] = value, name
        for base in value.__mro__ if issubclass(kind, type) else kind.__mro__:
            self._outside.setdefault(id(base), (base, base.__name__))
        if kind is types.FunctionType:
            self._functions[value.__code__].append(value)
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                self._cells[variable][id(cell)] = Slot(cell, "cell_contents", variable)
        elif kind in (*METHODS, classmethod, staticmethod, property):
            for attribute in ("__self__", "__func__", "fget", "fset", "fdel"):
                self.meet(getattr(value, attribute, None), name)
        elif issubclass(kind, Stateful):  # ruda's properties hand these out unwatched
            for part in vars(value).values():
                self.meet(part if issubclass(type(part), Stateful) else None, name)

    def take(self, value: object, name: str) -> None:
        """Meet and use a value that the traced code gets from ruda."""
        self.meet(value, name)
        self.use(value)

    def knows(self, code: types.CodeType) -> bool:
        """Whether an outside function has this code."""
        return code in self._functions

    def name_of(self, value: object) -> str:
        return self._outside.get(id(value), (None, type(value).__name__))[1]

    def cells(self, name: str, value: object) -> list[Slot]:
        """The outside cells that a free variable may be. A frame does not tell its function."""
        return [cell for cell in self._cells[name].values() if cell.get() is value]

    # What the code does

    def run(self, code: types.CodeType) -> None:
        """A function with this code starts."""
        for function in self._functions.get(code, ()):
            if (place := Slot(function, "__code__", code.co_qualname)) in self._seen:
                continue
            self.read(place)
            name = f"a default of {code.co_qualname}"
            if function.__defaults__:
                self.read(Slot(function, "__defaults__", name))
                for default in function.__defaults__:
                    self.meet(default, name)
            if function.__kwdefaults__:
                defaults: Any = self.read(Slot(function, "__kwdefaults__", name))
                for key in defaults:
                    self.read(DictItem(defaults, key, name))

    def read(self, place: Place) -> object:
        value = place.get()
        if self.writes.is_assigned(place):
            self._late.read(place, value)
        else:
            self.depend_on(place, value)
        return value

    def depend_on(self, place: Place, value: object) -> None:
        """The code has made use of `value`, which was in `place` and which it did not assign."""
        if place not in self._seen:
            self._seen.add(place)
            self.meet(value, place.name)
            self._guards.setdefault(place, guard_of(place, self.writes.value_before(place, value)))
            self._late.read(place, value)

    def assign(self, place: Place) -> None:
        """The code is about to store a value in `place`, or to delete it."""
        self.writes.assign(place)
        self._late.assign(place)

    def fill(self, place: Place) -> None:
        """A library is about to put a first value in `place`, as `cached_property` does."""
        self._late.filled.add(place)

    def _guard_form(self, place: Measure) -> None:
        """Guard what the other guards of an object rest on, such as its class."""
        if place not in self._guards:
            self._guards[place] = guard_of(place, place.get())

    def compare(self, values: Iterable[object]) -> None:
        """The code tests whether some object is one of these, which no proxy would be."""
        for value in values:
            held: Any = value._value if type(value) is Param else value
            is_real = issubclass(type(held), Tensor) and not held.backend.base._is_symbolic
            if is_real or self.is_outside(value):
                self._compared[id(value)] = value

    def read_name(self, name: str) -> None:
        """The code reads or writes this attribute of some object."""
        if name in REFLECTIVE_NAMES:
            self.reflect()
        if name not in self._names:
            self._names.add(name)
            for owner in list(self._loose.values()):
                self._use_all(self._attributes(owner, [name]))

    def reflect(self) -> None:
        """The code reads or writes some attribute of some object."""
        if not self._is_reflective:
            self._is_reflective = True
            for owner in list(self._loose.values()):
                self._use_all(self._reflected(owner))

    def _reflected(self, owner: object) -> list[object]:
        """Read what reflection on an unknown receiver may find in this object."""
        kind: Any = type(owner)
        if issubclass(kind, Stateful):  # ruda's private state is reached only through effects
            private = origins.private_names(kind)
            return self._attributes(owner, [x for x in vars(owner) if x not in private])
        return self._attributes(owner, None)

    def expose(self, owner: object) -> None:
        """The code reads or writes some attribute of this object."""
        self.use(owner)
        if self.is_outside(owner):
            self._use_all(self._attributes(owner, None))

    def use(self, value: object) -> None:
        if type(value) not in ATOMS:
            self._use_all([value])

    def use_once(self, flaw: str) -> None:
        self.flaw = self.flaw or flaw

    def start_over(self) -> None:
        """Outside objects may have changed unseen, so what is read again counts again."""
        self._seen, self._names = set(), set()

    # Following an object that was used

    def _use_all(self, values: Iterable[object]) -> None:
        queue = list(values)
        while queue:
            if type(value := queue.pop()) not in ATOMS:
                queue += self._use(value)

    def _use(self, value: Any) -> list[object]:
        """Guard the value itself, and return the outside objects that come with it."""
        kind = type(value)
        if kind in METHODS:
            return self._use_method(value)
        if kind in _REFLECTIVE_KINDS or any(value is x for x in _REFLECTIVE_KINDS):
            self.reflect()
        if id(value) in self._seen or not self.is_outside(value) or issubclass(kind, Backend):
            return []
        self._seen.add(id(value))
        name = self.name_of(value)
        parts = self._contents(value, name)
        for part in parts:
            self.meet(part, name)
        if issubclass(kind, type):
            return [*parts, *value.__bases__, *self._loosen(value)]
        return [*parts, kind, *self._loosen(value)]

    def _use_method(self, method: Any) -> list[object]:
        owner = method.__self__
        self.is_seeded |= getattr(method, "__name__", "") == "seed"
        if type(method) is types.MethodType:
            return [method.__func__] if origins.is_watched(method) else [method.__func__, owner]
        if issubclass(type(owner), list) and method.__name__ in ("append", "extend"):
            if self.is_outside(owner):
                self.writes.append(owner)
            return []
        if type(owner) in (list, tuple) and method.__name__ in ("count", "index", "remove"):
            self.compare(owner)
        if method in REFLECTIVE or method.__name__ in REFLECTIVE_NAMES:
            self.reflect()
        self._takes_addresses |= method is id
        if method is os.urandom:
            self.use_once("it draws random bytes from the system")
        return [] if type(owner) is types.ModuleType else [owner]

    def _contents(self, value: Any, name: str) -> list[object]:
        """What code that is not watched can get from the value without naming an attribute."""
        kind = type(value)
        if issubclass(kind, Frozen):
            return list(vars(value).values())
        if kind is types.FunctionType:
            is_watched = origins.is_watched(value)
            return [] if is_watched else [x.cell_contents for x in value.__closure__ or ()]
        if issubclass(kind, FROZEN):
            return list(items_of(value) or ())
        if _has_contents(value):
            return self._use_container(value, name)
        if issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            self._generators.append((value, _position(value)))
        elif kind is contextvars.ContextVar:
            return [self.read(Measure(value, _context_value, name))]
        elif issubclass(kind, weakref.ref):
            return [value()]
        elif type(getattr(kind, "__next__", None)) is types.WrapperDescriptorType:
            if not issubclass(kind, io.IOBase):
                self.use_once(f"it takes values from the iterator {name}")
        elif kind is queues.SimpleQueue:
            self.use_once(HANDS_OVER)
        elif kind is _CACHED:
            return self._use_cache(value, name)
        elif origins.of_class(kind) is Origin.RUDA:
            return [(fields_of(value) or {}).get("__wrapped__")]
        elif origins.is_written_in_c(kind) and not issubclass(kind, _NAMESPACES):
            return gc.get_referents(value)  # such as the arguments of a partial
        return []

    def _use_cache(self, cached: Any, name: str) -> list[object]:
        """A `functools.cache` may gain entries, but those that it has now must stay."""
        held = _held_by(cached)
        self._caches.append(cached)
        self._items += len(held)
        if self._is_too_much(f"the cache of {name}"):
            return []
        self._guard_form(Measure(cached, _StillHolds(held), f"the cache of {name}"))
        return held

    def _is_too_much(self, name: str) -> bool:
        if is_too_much := self._bytes > MOST_BYTES or self._items > MOST_ITEMS:
            self.use_once(f"it reads {name}, which is too large to compare on each call")
        return is_too_much

    def _use_container(self, value: object, name: str) -> list[object]:
        leaves, queue, inside = [], [value], {id(value): value}
        earlier: dict[int, object] = {}  # what each container held before the trace
        for container in queue:
            if issubclass(type(container), CHANGEABLE):
                earlier[id(container)] = self.writes.watch(container)
            if (items := items_of(container, earlier.get(id(container)))) is None:
                self._bytes += 0 if is_read_only(container) else np.asarray(container).nbytes
                self._late.watch(Whole(container, name))
                continue
            self._items += len(items)
            if self._items > MOST_ITEMS:
                continue
            leaves += [type(container), *self._loosen(container)]
            if issubclass(type(container), dict | set):
                self._compare_keys(container)
            for item in (x for x in items if type(x) not in ATOMS and id(x) not in inside):
                if _has_contents(item):
                    self.meet(item, name)
                    queue.append(inside.setdefault(id(item), item))
                else:
                    leaves.append(item)
        self._seen.update(inside)
        is_too_much = self._is_too_much(name)
        if self._late.follows_users_code or not is_too_much:
            self._late.read(Whole(value, name))
        if is_too_much:
            return []
        if id(value) not in self._guards:
            self._guards[id(value)] = Guard(name, lambda: value, NEVER, snapshot(value, earlier))
        return leaves

    def _compare_keys(self, table: Any) -> None:
        keys = [key for key in table if issubclass(type(key), (Tensor, Param, Frozen))]
        self._compared |= {id(key): key for key in keys}

    def _loosen(self, owner: Any) -> list[object]:
        """From now on, any attribute that is read from an unknown receiver may be this object's."""
        kind, parts = type(owner), []
        if issubclass(kind, type):
            if not is_changeable(owner) or origins.of_class(owner) is not Origin.USER:
                return []
            self._guard_form(Measure(vars(owner), len, owner.__name__))
            # Python and ruda call methods without naming them in watched code.
            names = [key for key, x in vars(owner).items() if callable(x) or _is_descriptor(x)]
            parts = self._attributes(owner, names)
        elif issubclass(kind, Frozen) or kind in (*FROZEN, list, dict, np.ndarray):
            return []
        elif kind not in (types.ModuleType, types.FunctionType) and fields_of(owner) is not None:
            self._guard_form(Measure(self.fields(owner), len, kind.__name__))
        self._loose[id(owner)] = owner
        parts += self._attributes(owner, self._names)
        return parts + self._reflected(owner) if self._is_reflective else parts

    def _attributes(self, owner: Any, names: Iterable[str] | None) -> list[object]:
        """Read the attributes that the object itself has of these, or of all."""
        kind: Any = type(owner)
        if issubclass(kind, type):
            if not is_changeable(owner):
                return []
            names = [x for x in vars(owner) if not x.startswith("__")] if names is None else names
            return [self.read(ClassAttribute(owner, x)) for x in names if x in vars(owner)]
        fields, slots = fields_of(owner) or {}, _slots(kind)
        if names is None:
            origin = origins.of_module(owner.__name__) if kind is types.ModuleType else None
            if origins.of_class(kind) is Origin.RUDA or origin not in (None, Origin.USER):
                return []
            names = [x for x in (*fields, *slots) if not str(x).startswith("__")]
        return [self.read(self.attribute(owner, x)) for x in names if x in fields or x in slots]

    def attribute(self, owner: Any, name: str) -> Place:
        """Where an outside object keeps an attribute of its own."""
        kind: Any = type(owner)
        if issubclass(kind, type):
            return ClassAttribute(owner, name)
        label = f"{owner.__name__ if kind is types.ModuleType else kind.__name__}.{name}"
        if fields_of(owner) is None or name in _slots(kind) or issubclass(kind, threading.local):
            return Slot(owner, name, label)
        return DictItem(self.fields(owner), name, label)

    def fields(self, owner: object) -> Any:
        """The `__dict__` of an outside object, which can itself be replaced, as can its class."""
        if type(owner) is not types.ModuleType:
            name = type(owner).__name__
            self._guard_form(Measure(owner, type, name))
            self._guard_form(Measure(owner, _OWN_DICT if _has_dict(owner) else fields_of, name))
        return fields_of(owner)

    # After the trace

    def guard_counters(self) -> None:
        """A replay can add to a counter only while its place holds an int."""
        for place in self.writes.counters():
            self._counters.append(Guard(place.name, functools.partial(_type_in, place), int))

    def compared(self) -> dict[int, object]:
        """The real objects whose identity the code tests, by their `id`."""
        tables = [x.initial for x in self.writes.watched.values()] if self._takes_addresses else []
        return {x: None for table in tables for x in table if type(x) is int} | self._compared

    def is_changed(self, value: object, written: set[int]) -> bool:
        """Whether the code has changed an outside container, given the objects that it wrote."""
        guard = self._guards.get(id(value))
        is_written = not written.isdisjoint((id(value), id(fields_of(value))))
        return is_written or (guard is not None and not guard.holds())

    def check_generators(self) -> None:
        if all(_position(generator) == before for generator, before in self._generators):
            return
        if not self.is_seeded:
            raise CaptureError(
                "the function draws from a NumPy or Python generator, and a replay would repeat "
                "that draw. Use Tensor.random, or draw outside and pass the values in"
            )
        self.use_once("it seeds a NumPy or Python generator")

    def check_caches(self, made: Collection[int]) -> None:
        """A cache that has gained one of these objects keeps the very one that this call made."""
        for cached in self._caches if made else ():
            if any(id(x) in made for x in trees.nodes(_held_by(cached))):
                self.use_once(f"it fills the cache of {self.name_of(cached)}")

    def guards(self, written: set[int], held: set[int]) -> list[Guard]:
        """A container that was only read, and whole, may be replaced by an equal one.

        That is not so if a replay writes it, or hands out the very object or one inside it.
        """
        pinned: dict[int, Guard] = {}
        for key, whole in self._guards.items():
            if type(key) is int and any(identities := _held_inside(whole.get(), held)):
                get = functools.partial(_held_inside, whole.get(), held)
                pinned[key] = Guard(whole.name, get, NEVER, snapshot(identities))

        def relaxed(guard: Guard) -> Guard:
            whole = self._guards.get(id(guard.value))
            if whole is None or id(guard.value) in written or id(guard.value) in pinned:
                return guard
            return guard._replace(contents=whole.contents)

        return [*map(relaxed, self._guards.values()), *pinned.values(), *self._counters]

    def outside(self) -> list[object]:
        return [value for value, _ in self._outside.values()]


_NAMESPACES = (type, types.ModuleType, types.SimpleNamespace, threading.local, io.IOBase)
_OWN_DICT = operator.attrgetter("__dict__")


def is_changeable(kind: type) -> bool:
    """Whether anyone would assign an attribute of this class."""
    return not origins.is_written_in_c(kind) and origins.of_class(kind) is not Origin.RUDA


def fields_of(owner: object) -> dict[Any, object] | None:
    try:
        fields = Slot(owner, "__dict__", "").get()
    except ReferenceError:
        return None
    return fields if isinstance(fields, dict) else None


def _has_dict(owner: object) -> bool:
    """Whether reading `__dict__` in the ordinary way runs no code."""
    return type(type(owner).__getattribute__) is types.WrapperDescriptorType


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> frozenset[str]:
    members = (item for base in kind.__mro__ if is_changeable(base) for item in vars(base).items())
    return frozenset(name for name, x in members if type(x) is types.MemberDescriptorType)


def _is_descriptor(value: object) -> bool:
    in_c = (types.MemberDescriptorType, types.GetSetDescriptorType)
    return hasattr(type(value), "__get__") and type(value) not in in_c


def _type_in(place: Place) -> type:
    return type(place.get())


def _has_contents(value: object) -> bool:
    """Whether it is a container or an array."""
    return issubclass(type(value), BUFFERS) or items_of(value) is not None


def _held_inside(container: object, held: set[int]) -> list[Same | None]:
    """For a container, and for each container or array in it, its identity if it is `held`."""
    queue, seen = [container], {id(container)}
    for value in queue:
        for item in items_of(value) or ():
            if type(item) not in ATOMS and id(item) not in seen and _has_contents(item):
                seen.add(id(item))
                queue.append(item)
    return [Same(value) if id(value) in held else None for value in queue]


def _held_by(cached: Any) -> list[object]:
    """The keys and results of a cache, among other things. A bounded one refers to each itself."""
    held, own = gc.get_referents(cached), vars(cached)
    if cached.cache_info().maxsize is not None:
        return [x for x in held if x is not own and not _is_index(x)]
    return [
        y for x in held if x is not own for y in (items_of(x) if type(x) is dict else [x]) or ()
    ]


def _is_index(value: object) -> bool:
    """Whether it is the dict in which a bounded cache finds its links."""
    kinds = {type(x).__name__ for x in value.values()} if type(value) is dict else None
    return kinds in ({"_lru_list_elem"}, set())


class _StillHolds:
    def __init__(self, held: list[object]) -> None:
        self._held = {id(x): x for x in held}

    def __call__(self, cached: object) -> bool:
        return self._held.keys() <= set(map(id, _held_by(cached)))


def _context_value(variable: contextvars.ContextVar[object]) -> object:
    return variable.get(ABSENT)


def _position(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return repr(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return repr(generator.get_state(legacy=False))
    return repr(getattr(generator, "bit_generator", generator).state)
