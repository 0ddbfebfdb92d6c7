"""The globals and closure variables that a function reads, so that a change to one retraces it."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..module import Module
from ..module.walker import Branch, flatten
from ..tensor.tracing import CaptureError
from .signature import is_fixed, snapshot

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(Path(__file__).parents[1]) + "/",
)
_MISSING = object()


class Guard(NamedTuple):
    name: str
    read: Callable[[], Any]


class Guards:
    """Follows names and their attributes through the function, the user's functions that it
    calls or is given, and the methods and plain fields of the modules that it is given."""

    def __init__(self, function: Any, arguments: list[Any]) -> None:
        self._guards: dict[Any, Guard] = {}
        self._seen: set[Any] = set()
        for value in (function, *arguments):
            self._follow(value)
        for module in (value for value in arguments if isinstance(value, Module)):
            for path, branch in flatten(module)[0].root.walk():
                if isinstance(branch, Branch) and branch.is_module:
                    self._follow_layer(path, branch)
        generators = filter(None, map(_generator_of, [*self.values(), *arguments]))
        self._generators = [(generator, _position(generator)) for generator in generators]

    def values(self) -> list[Any]:
        return [guard.read() for guard in self._guards.values()]

    def settle(self, more: list[Guard]) -> None:
        """Note the values as the trace left them, with `more` that the trace found."""
        self._guards.update((guard, guard) for guard in more)
        if any(_position(generator) != before for generator, before in self._generators):
            raise CaptureError(
                "the function draws from a NumPy or Python generator, and a replay would repeat "
                "that draw. Use Tensor.random, or draw outside and pass the values in"
            )
        values = zip(self._guards.values(), self.values())
        self._expected = [
            (*guard, x if is_fixed(x) else _MISSING, snapshot(x)) for guard, x in values
        ]

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, read, fixed, state in self._expected:
            if (value := read()) is not fixed and snapshot(value) != state:
                return name
        return None

    def _follow_layer(self, path: str, branch: Branch) -> None:
        for base in branch.kind.__mro__:
            for method in vars(base).values():
                if isinstance(method, types.FunctionType) and method.__name__ != "__init__":
                    self._follow(method)
        for name, value in branch.items.items():
            self._follow(value)
            if not is_fixed(value):
                self._guards[id(value)] = Guard(f"{path}.{name}", functools.partial(_itself, value))

    def _follow(self, function: Any, owner: Any = None) -> None:
        if isinstance(function, functools.partial):
            bound = (function.args, function.keywords)
            self._guards[id(function)] = Guard("a partial's arguments", lambda: bound)
            self._follow(function.func)
        elif isinstance(function, types.MethodType):
            self._follow(function.__func__, function.__self__)
        elif isinstance(function, types.FunctionType):
            key, code = (function, id(owner)), function.__code__
            if key not in self._seen and not code.co_filename.startswith(_LIBRARIES):
                self._seen.add(key)
                self._follow_code(function, owner)
            elif hasattr(function, "__wrapped__"):
                self._follow(function.__wrapped__, owner)
        elif callable(function) and not isinstance(function, type | Module):
            self._follow_call(function)

    def _follow_call(self, instance: Any) -> None:
        method = inspect.getattr_static(type(instance), "__call__", None)
        if isinstance(method, types.FunctionType):
            self._follow(method, instance)
        self._follow(getattr(instance, "__dict__", {}).get("__wrapped__"))

    def _follow_code(self, function: types.FunctionType, owner: Any) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        chains = list(_chains(code))
        _refuse_counters(code, chains, cells)
        for scope, root, *attributes in chains:
            read: Callable[[], Any]
            if scope == "GLOBAL" and root in function.__globals__:
                read = functools.partial(function.__globals__.get, root)
            elif scope == "DEREF" and root in cells:
                read = functools.partial(_contents, cells[root])
            elif owner is not None and code.co_varnames[:1] == (root,) and attributes:
                read = functools.partial(_itself, owner)
            else:
                continue
            name = root
            for attribute in attributes:
                if not _is_stored(read(), attribute):
                    break
                read, name = functools.partial(_attribute, read, attribute), f"{name}.{attribute}"
            value = read()
            self._follow(value)
            if not _is_library(value):
                self._guards[function, name] = Guard(name, read)


def _itself(value: Any) -> Any:
    return value


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _attribute(read: Callable[[], Any], name: str) -> Any:
    return getattr(read(), name, None)


def _is_stored(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs no code, and tells more than the owner does."""
    if isinstance(owner, types.ModuleType):
        return hasattr(owner, name)
    found = inspect.getattr_static(owner, name, _MISSING)
    if isinstance(found, types.FunctionType):
        return not found.__code__.co_filename.startswith(_LIBRARIES)
    is_computed = hasattr(type(found), "__get__") and not inspect.ismemberdescriptor(found)
    return found is not _MISSING and not is_computed


def _is_library(value: Any) -> bool:
    """Nobody rebinds these, so a replay need not look."""
    if isinstance(value, types.MethodType | types.BuiltinMethodType) or not callable(value):
        return isinstance(value, types.ModuleType)
    file = getattr(sys.modules.get(getattr(value, "__module__", "")), "__file__", None) or ""
    return isinstance(value, type | types.FunctionType) and file.startswith(_LIBRARIES)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _chains(code: types.CodeType) -> Iterator[list[str]]:
    """Each read such as `config.scale`, as [scope, "config", "scale"]."""
    chain: list[str] = []
    for instruction in _instructions(code):
        opname, name = instruction.opname, instruction.argval
        if chain and opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(name)
            continue
        if chain:
            yield chain
        scope = next((x for x in ("GLOBAL", "DEREF", "FAST") if f"LOAD_{x}" in opname), None)
        chain = [scope, name if isinstance(name, str) else name[-1]] if scope else []


def _refuse_counters(code: types.CodeType, chains: list[list[str]], cells: Any) -> None:
    """Raise if `code` assigns an outer variable and also reads it other than to assign it."""
    reads = collections.Counter(chain[1] for chain in chains if chain[0] != "FAST")
    writes = collections.Counter(
        x.argval
        for x in _instructions(code)
        if x.opname == "STORE_GLOBAL" or (x.opname == "STORE_DEREF" and x.argval in cells)
    )
    for name in writes:
        if reads[name] > writes[name]:
            raise CaptureError(
                f"{code.co_name} both uses and assigns the outer variable {name!r}, which a replay "
                "would never assign. Take it as an argument and return its new value"
            )


def _generator_of(value: Any) -> Any:
    owner = getattr(value, "__self__", value) if inspect.isroutine(value) else value
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return owner if isinstance(owner, kinds) else None


def _position(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return repr(
        generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    )
