"""Trying again with more room, when memory runs out while a pool holds spare blocks."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

pools: list[Callable[[], None]] = []  # each gives its spare memory back to the system


def with_room(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that allocates, and that can be called again after it has failed."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except MemoryError:
            pass  # the error holds on to what the first call did get
        for give_back in pools:
            give_back()
        return function(*args, **kwargs)

    return wrapper
