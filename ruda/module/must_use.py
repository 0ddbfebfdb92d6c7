"""Rust's `must_use`: a warning when a new module is thrown away."""

import functools
import opcode
import sys
import warnings
from typing import Any, cast

from ..tensor.tracing import Function

_CACHE, _POP_TOP = opcode.opmap["CACHE"], opcode.opmap["POP_TOP"]


def must_use(function: Function) -> Function:
    """Warn if the call stands alone as a statement."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        warn_if_unused(function.__name__)
        return result

    return cast(Function, wrapper)


def warn_if_unused(name: str) -> None:
    """For the function that calls this. The next instruction of its caller shows the use."""
    caller = sys._getframe(2)
    code, at = caller.f_code.co_code, caller.f_lasti + 2
    while at < len(code) and code[at] == _CACHE:
        at += 2
    if at < len(code) and code[at] == _POP_TOP:
        warnings.warn(
            f"the result of {name}() is unused. It returns a new module and "
            f"changes none: write `model = ....{name}(...)`",
            stacklevel=3,
        )
