"""Lists the public API. `python -m tests.public_api` writes the list to `public_api.txt`."""

import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import ruda

PINNED = Path(__file__).with_suffix(".txt")
# Those that dataclasses or Python itself add, and that differ between versions.
_NOT_API = {"__init__", "__new__", "__post_init__", "__subclasshook__", "__init_subclass__"}
_NOT_API |= {"__getattr__", "__replace__", "__annotate_func__", "__class_getitem__", "__repr__"}
_NOT_API |= {"__setattr__", "__delattr__", "__eq__", "__hash__", "__reduce__", "__getstate__"}
_NOT_API |= {"__setstate__"}
# Only ruda makes these, so their constructors are private.
_ONLY_RETURNED = (".Gradients", ".Compiled", ".ModuleRecord", ".StepReport", ".Profile", ".Op")


def packages():
    found = [f"ruda.{x.name}" for x in pkgutil.iter_modules(ruda.__path__) if x.ispkg]
    return [ruda, *map(importlib.import_module, found)]


def members(kind):
    """The methods and properties that ruda defines for a class, less those of public bases."""
    exported = [getattr(package, name) for package in packages() for name in package.__all__]
    descriptors = property | functools.cached_property | staticmethod | classmethod
    for base in kind.__mro__:
        is_own = base is kind or (base.__module__.startswith("ruda") and base not in exported)
        for name, value in vars(base).items() if is_own else ():
            is_public = name not in _NOT_API and (name[0] != "_" or name.endswith("__"))
            if is_public and (inspect.isfunction(value) or isinstance(value, descriptors)):
                yield name


def _is_named(base):
    is_exported = any(base.__name__ in package.__all__ for package in packages())
    return is_exported or issubclass(base, Exception) or base.__name__ == "Mapping"


def entries():
    """Each public name with its object. A class is listed in full under its first name."""
    seen = set()
    for package in packages():
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.ismodule(value) or value in seen:
                yield path, None
                continue
            seen.add(value)
            yield path, value
            if inspect.isclass(value):
                bases = [x.__name__ for x in value.__mro__[1:-1] if _is_named(x)]
                yield from ((f"{path} is a {base}", None) for base in bases)
                yield from ((f"{path}.{x}", getattr(value, x)) for x in sorted(set(members(value))))
                if issubclass(value, enum.Enum):
                    yield from ((f"{path}.{x}", None) for x in value.__members__)


def _parameters(value):
    if inspect.isclass(value):
        if issubclass(value, enum.Enum | BaseException) and "__init__" not in vars(value):
            return None
        constructors = [value.__init__, value.__new__]
        own = [x for x in constructors if inspect.isfunction(x) and "typing" not in x.__module__]
        return list(inspect.signature(own[0]).parameters.values())[1:] if own else None
    return list(inspect.signature(value).parameters.values()) if callable(value) else None


def _plain(parameter):
    default = parameter.default
    if callable(default) and default is not parameter.empty:
        default = getattr(default, "__name__", default)
    elif isinstance(default, dataclasses._HAS_DEFAULT_FACTORY_CLASS):
        default = ...
    return parameter.replace(annotation=parameter.empty, default=default)


def lines():
    for path, value in entries():
        parameters = None if path.endswith(("__", *_ONLY_RETURNED)) else _parameters(value)
        yield path + ("" if parameters is None else str(inspect.Signature(map(_plain, parameters))))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
