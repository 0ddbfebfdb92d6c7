"""The straight-line Python that a replay runs: it calls plans and effects, and little else."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tensor import Backend, Op, Tensor

_VARIABLE = re.compile(r"\bv\d+\b")
_LOOKUP = re.compile(
    r"v\d+(\[\d+\]|(\._value)+)"
)  # of a part of an argument, which lives on anyway


class Name(str):
    """A variable of the script, as opposed to a plain value."""


class Step(NamedTuple):
    result: Name
    op: Op
    inputs: Sequence[Any]
    attrs: dict[str, Any]


@dataclass
class Segment:
    """Consecutive tensor ops on one device, which become one plan."""

    device: Backend
    steps: list[Step] = field(default_factory=list)
    inputs: list[Name] = field(default_factory=list)
    outputs: list[Name] = field(default_factory=list)

    def keep_only(self, needed: set[str]) -> None:
        self.outputs = [step.result for step in self.steps if step.result in needed]
        wanted, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if step.result in wanted:
                wanted.update(value for value in step.inputs if type(value) is Name)
                kept.append(step)
        self.steps = kept[::-1]
        self.inputs = sorted(wanted - {step.result for step in kept}, key=lambda x: int(x[1:]))

    def __call__(self, anchor: Tensor, *arguments: Any) -> list[Tensor]:
        """Apply the ops one by one, on the backend of `anchor`."""
        values = dict(zip(self.inputs, arguments))
        for result, op, inputs, attrs in self.steps:
            operands = [values[value] if type(value) is Name else value for value in inputs]
            values[result] = anchor.backend.apply(op, *operands, **attrs)
        return [values[name] for name in self.outputs]


class _Line(NamedTuple):
    target: str
    expression: str
    is_pure: bool


class Script:
    def __init__(self) -> None:
        self._entries: list[_Line | Segment] = []
        self._open: Segment | None = None
        self._numbers = itertools.count()
        self.constants: dict[str, Any] = {}
        self.segments: dict[str, Segment] = {}

    def variable(self) -> Name:
        return Name(f"v{next(self._numbers)}")

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        hint = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
        name = f"{hint}_{len(self.constants)}"
        self.constants[name] = value
        return name

    def assign(self, expression: str, is_pure: bool = True) -> Name:
        """A line that runs before the open segment, so it must not use that one's results."""
        self._entries.append(_Line(name := self.variable(), expression, is_pure))
        return name

    def record(self, device: Backend, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Name:
        if self._open is not None and self._open.device != device:
            self.close_segment()
        self._open = self._open or Segment(device)
        self._open.steps.append(Step(name := self.variable(), op, inputs, attrs))
        return name

    def close_segment(self) -> None:
        if self._open is not None:
            self._entries.append(self._open)
        self._open = None

    def close_if_used(self, expression: str) -> None:
        used = set(_VARIABLE.findall(expression))
        if self._open is not None and any(step.result in used for step in self._open.steps):
            self.close_segment()

    def source(self, parameters: Sequence[str], result: str) -> str:
        """The function `replay`. It drops each value after its last use, so that `step` finds
        itself the only holder of the gradients and may write over them."""
        self.close_segment()
        needed, lines = set(_VARIABLE.findall(result)), [f"return {result}"]
        for entry in reversed(self._entries):
            if isinstance(entry, Segment):
                entry.keep_only(needed)
                if not entry.outputs:
                    continue
                self.segments[name := f"plan_{len(self.segments)}"] = entry
                call = f"{name}({', '.join(entry.inputs)})"
                entry = _Line(f"[{', '.join(entry.outputs)}]", call, False)
            elif entry.is_pure and entry.target not in needed:
                continue
            used = dict.fromkeys(_VARIABLE.findall(entry.expression))
            last_uses = [name for name in used if name not in needed]
            if last_uses and not (entry.is_pure and _LOOKUP.fullmatch(entry.expression)):
                lines.append(f"del {', '.join(last_uses)}")
            lines.append(f"{entry.target} = {entry.expression}")
            needed.update(used)
        return "\n    ".join([f"def replay({', '.join(parameters)}):", *reversed(lines)])

    def function(self, source: str, plans: dict[str, Any]) -> Callable[..., Any]:
        namespace = self.constants | plans
        exec(compile(source, "<ruda.compile>", "exec"), namespace)
        replay: Callable[..., Any] = namespace["replay"]
        return replay
