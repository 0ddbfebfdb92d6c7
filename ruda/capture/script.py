"""What a replay runs, as typed steps: calls of Python functions, and segments of tensor ops."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tensor import Backend, Op, Tensor, dispatch
from ..tensor.observer import observe_op

Real = Callable[[Any], object]  # from a value in the trace to the same in a replay
_NAMED = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


class Variable(NamedTuple):
    """A value that exists only in a replay. Any other argument of a step is a constant."""

    number: int

    def __repr__(self) -> str:
        return f"v{self.number}"


def variables_in(values: Iterable[Any]) -> list[Variable]:
    return [value for value in values if type(value) is Variable]


def pack(*items: Any) -> tuple[Any, ...]:
    return items


def pack_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2]))


class Call(NamedTuple):
    """`result = function(*args, **kwargs)`. A pure call is dropped if nothing uses its result.

    A write stores a value in one of the user's objects.
    """

    result: Variable
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    is_pure: bool
    is_write: bool = False

    @property
    def inputs(self) -> list[Variable]:
        return variables_in([*self.args, *self.kwargs.values()])


class OpCall(NamedTuple):
    results: Sequence[Variable]
    op: Op
    inputs: Sequence[Any]
    attrs: dict[str, Any]


@dataclass(eq=False)
class Segment:
    """Consecutive tensor ops on one device, which become one plan."""

    device: Backend
    ops: list[OpCall] = field(default_factory=list)
    defined: set[Variable] = field(default_factory=set)
    inputs: list[Variable] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)

    def keep_only(self, needed: set[Variable]) -> None:
        self.outputs = sorted(self.defined & needed)
        wanted, kept = set(self.outputs), []
        for call in reversed(self.ops):
            if not wanted.isdisjoint(call.results):
                wanted.update(variables_in(call.inputs))
                kept.append(call)
        self.ops, self.inputs = kept[::-1], sorted(wanted - self.defined)

    def __call__(self, anchor: Tensor, *arguments: Any) -> list[Tensor]:
        """Apply the ops one by one, on the backend of `anchor`."""
        values, backend = dict(zip(self.inputs, arguments)), anchor.backend
        is_outside = not self.device._has_kernels  # ruda's devices widen half precision themselves
        for results, op, inputs, attrs in self.ops:
            operands = [values[value] if type(value) is Variable else value for value in inputs]
            if is_outside and dispatch.needs_widening(op, operands):
                computed = dispatch.decomposed(backend, op, operands, attrs)
            else:
                computed = observe_op(backend, op, operands, attrs)
            values.update(zip(results, dispatch.all_results(computed)))
        return [values[variable] for variable in self.outputs]


class Script:
    def __init__(self) -> None:
        self.parameters: list[Variable] = []
        self.steps: list[Call | Segment] = []
        self.result: Any = None
        self._open: Segment | None = None
        self.held: set[int] = set()  # the `id` of each constant whose identity matters
        self.position = 0  # the number of variables so far
        self.wrappers: dict[Variable, Callable[[Any], object]] = {}  # applied to a call's result

    def variable(self) -> Variable:
        self.position += 1
        return Variable(self.position - 1)

    def call(self, function: Callable[..., Any], *args: Any) -> Variable:
        return self.add(Call(self.variable(), function, args, {}, is_pure=True))

    def effect(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Variable:
        return self.add(Call(self.variable(), function, args, kwargs, is_pure=False))

    def write(self, function: Callable[..., Any], *args: Any) -> Variable:
        return self.add(Call(self.variable(), function, args, {}, is_pure=False, is_write=True))

    def pack(self, items: Collection[object], real: Real) -> Variable:
        """A tuple of what `real` gives for the items, or for a dict, a dict."""
        if isinstance(items, dict):
            return self.call(pack_dict, *(real(x) for pair in items.items() for x in pair))
        return self.call(pack, *map(real, items))

    def hold(self, value: object) -> object:
        """A constant that stands for this very object, and not for its contents."""
        self.held.add(id(value))
        return value

    def discard(self, results: Collection[Variable]) -> None:
        """Take out the calls with these results."""
        if results:
            self.steps = [x for x in self.steps if type(x) is not Call or x.result not in results]

    def add(self, call: Call) -> Variable:
        """A call goes before the open segment, unless it needs one of that segment's results."""
        if self._open is not None and not self._open.defined.isdisjoint(call.inputs):
            self.close_segment()
        self.steps.append(call)
        return call.result

    def apply(self, device: Backend, call: OpCall) -> None:
        if self._open is not None and self._open.device != device:
            self.close_segment()
        self._open = self._open or Segment(device)
        self._open.ops.append(call)
        self._open.defined.update(call.results)

    def close_segment(self) -> None:
        if self._open is not None:
            self.steps.append(self._open)
        self._open = None

    def finish(self, result: Any) -> None:
        """End with `result`, and drop the work that neither it nor an effect needs."""
        self.close_segment()
        needed, kept = set(variables_in([result])), []
        for step in reversed(self.steps):
            if isinstance(step, Segment):
                step.keep_only(needed)
                is_needed = bool(step.outputs)
            else:
                is_needed = not step.is_pure or step.result in needed
            if is_needed:
                needed.update(step.inputs)
                kept.append(step)
        self.steps, self.result = kept[::-1], result

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def source(self) -> tuple[str, dict[str, Any]]:
        """The function `replay` in Python, and the constants that it names.

        It calls segment n as `plan_n`. It drops each value after its last use, so that `step` finds
        itself the only holder of the gradients and may write over them.
        """
        constants: dict[str, Any] = {}

        def word(value: Any) -> str:
            if value is None or type(value) in (Variable, bool, int):
                return repr(value)
            hint = value.__name__ if isinstance(value, _NAMED) else type(value).__name__
            name = f"{hint if hint.isidentifier() else 'constant'}__{len(constants)}"
            constants[name] = value
            return name

        def expression(call: Call) -> str:
            if call.function is getattr:
                return f"{word(call.args[0])}.{call.args[1]}"
            words = [*map(word, call.args), *(f"{k}={word(x)}" for k, x in call.kwargs.items())]
            if call.function is operator.getitem:
                return f"{words[0]}[{words[1]}]"
            if call.function is pack_dict:
                return f"{{{', '.join(f'{k}: {x}' for k, x in pack_dict(*words).items())}}}"
            if call.function is pack:
                return f"({''.join(f'{item}, ' for item in words)})"
            return f"{word(call.function)}({', '.join(words)})"

        def listed(variables: Iterable[Variable]) -> str:
            return ", ".join(map(repr, variables))

        last_use = {variable: step for step in self.steps for variable in step.inputs}
        kept, lines, plans = variables_in([self.result]), [], itertools.count()
        for step in self.steps:
            if isinstance(step, Segment):
                lines.append(
                    f"[{listed(step.outputs)}] = plan_{next(plans)}({listed(step.inputs)})"
                )
            elif wrapper := self.wrappers.get(step.result):
                lines.append(f"{step.result} = {word(wrapper)}({expression(step)})")
            else:
                lines.append(f"{step.result} = {expression(step)}")
            dead = {x for x in step.inputs if last_use[x] is step}
            if isinstance(step, Call) and hasattr(step.function, "_is_barrier"):
                dead |= {step.result} - last_use.keys()  # a whole weight that no op needs
            if dead := dead.difference(kept):
                lines[-1] += f"; del {listed(sorted(dead))}"
        lines = [f"def replay({listed(self.parameters)}):", *lines, f"return {word(self.result)}"]
        return "\n    ".join(lines), constants
