"""A finished script as a Python function."""

import functools
from collections.abc import Callable
from typing import Any

from ..tensor import Tensor
from . import checking
from .script import Script


def plans_of(script: Script) -> list[Any]:
    return [segment.device._fuse(segment) for segment in script.segments]


def runnable(script: Script, plans: list[Any], check: bool) -> tuple[str, Callable[..., Any]]:
    """The source, and the function of the script's parameters."""
    source, names = script.source()
    for number, (segment, fused) in enumerate(zip(script.segments, plans)):
        # A segment may take no tensor at all, so this one shows it where it runs.
        anchor = Tensor.zeros((), segment.device)
        plan = functools.partial(fused, anchor)
        names[f"plan_{number}"] = checking.checked(segment, plan, anchor) if check else plan
    exec(compile(source, "<ruda.compile>", "exec"), names)
    return source, names.pop("replay")
