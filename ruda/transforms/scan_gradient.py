"""The gradient of a scan is a scan the other way, whose body is the backward pass of one step."""

import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..autodiff.tape import TapeNode, ancestors, backward
from ..tensor import Tensor, dispatch, dtypes, ops
from ..tensor.composites.scan import Value, apply_scan
from ..tensor.decorator import on_base
from ..tensor.partial import whole
from .body import BodyTrace, Scope

Stacks = dict[Value, Tensor]  # what each value was in every step


class _Pass(NamedTuple):
    """A traced backward pass, from the gradients of some outputs to those of the sources."""

    seeds: dict[int, Value]
    grads: list[Value | None]


class Gradient:
    """`sources` are the stand-ins for the carries, the sequences and the tensors from outside."""

    def __init__(
        self, scope: Scope, sources: list[Tensor], outputs: list[Tensor], counts: tuple[int, int]
    ) -> None:
        self._scope, self._sources, self._outputs = scope, sources, outputs
        self._carries, self._sequences = counts
        self._forward_steps = len(scope.trace.steps)
        self._forward_values = len(scope.trace.likes)
        reached = {node: ancestors(node) for node in {y._node for y in outputs if y._node}}
        self._carries_before = [
            [at for at in range(self._carries) if sources[at]._node in reached.get(y._node, ())]
            for y in outputs
        ]
        self._whole = self._trace(self._live([bool(y._node) for y in outputs]))

    def _live(self, has_gradient: Sequence[bool]) -> list[int]:
        """The outputs that get a gradient in some step. A zero in place of none could give NaN."""
        live = [at for at, has in enumerate(has_gradient) if has]
        for at in live:
            live += [x for x in self._carries_before[at] if x not in live]
        return sorted(live)

    def _trace(self, live: list[int]) -> _Pass:
        seeds = [self._scope.trace.input(self._outputs[at].inner()) for at in live]
        given = [x._move(self._scope.inside.inner, x.dtype) for x in seeds]
        parents = [self._outputs[at]._node for at in live]
        grads = backward(TapeNode((), dtypes.FLOAT32, parents, lambda _: given), given[0], True)
        nodes = [x._node for x in self._sources]
        found = [on_base(whole(grads[node]))._value if node in grads else None for node in nodes]
        return _Pass({at: seed._value for at, seed in zip(live, seeds)}, found)

    def saved(self, sequences: Stacks) -> list[Value]:
        """What the forward loop must keep of each step. Views and constants are made again."""
        trace, saved = self._scope.trace, dict[Value, None]()
        varying = trace.varying
        read = [x for step in trace.steps[self._forward_steps :] for x in step.inputs]
        for value in read:
            if type(value) is Value and value.number < self._forward_values and value in varying:
                step = trace.maker(value)
                if step is not None and step.op.kind == "view":
                    read += step.inputs
                elif value not in sequences:
                    saved[value] = None
        return list(saved)

    def run(self, grads: list[Tensor | None], stacks: Stacks, reverse: bool) -> list[Tensor | None]:
        """The gradient of each source, from those of the last carries and the stacked outputs."""
        trace, live = self._scope.trace, self._live([grad is not None for grad in grads])
        with self._scope.active():
            seeds, found = self._whole if live == [*self._whole.seeds] else self._trace(live)
            stacks = stacks | {
                x: grad
                for at, x in seeds.items()
                if at >= self._carries and (grad := grads[at]) is not None
            }
            loop, first_outside = _Loop(trace, stacks), self._carries + self._sequences
            results: list[Callable[[], Tensor] | None] = [None] * len(found)
            for at, value in enumerate(found):
                if at < self._carries and at in seeds:
                    carried = loop.carry(seeds[at], value, grads[at])
                    results[at] = None if value is None else carried
                elif value is not None:
                    results[at] = loop.stack(value) if at < first_outside else loop.total(value)
            loop.add_totals()
        loop.run(not reverse)
        return [result and result() for result in results]


class _Loop:
    """The backward loop. Each method returns a function that gives its result after `run`."""

    def __init__(self, trace: BodyTrace, given: Stacks) -> None:
        self._trace, self._given, self._varying = trace, given, trace.varying
        self._carries: list[tuple[Value, Value, Tensor | None]] = []  # in, out, and the start
        self._stacked: dict[Value, None] = {}
        self._summed: dict[Value, Callable[[], Tensor] | None] = {}
        self._last: Sequence[Tensor] = ()
        self._stacks = dict(given)

    def carry(
        self, value: Value, following: Value | None, start: Tensor | None
    ) -> Callable[[], Tensor]:
        """Both `following` and `start` default to zeros."""
        at = len(self._carries)
        following = following or self._trace.tensor(value).zeros_like()._value
        self._carries.append((value, following, start))
        return lambda: self._last[at]

    def stack(self, value: Value) -> Callable[[], Tensor]:
        if value not in self._given:
            self._stacked[value] = None
        return lambda: self._stacks[value]

    def _is_stacked(self, value: Value) -> bool:
        return value in self._given or value in self._stacked

    def total(self, value: Value) -> Callable[[], Tensor]:
        """The sum over all steps. A weight's gradient becomes one large product after the loop."""
        step, shape = self._trace.maker(value), self._trace.tensor(value).shape
        tensors = [x for x in step.inputs if type(x) is Value] if step else []
        if step is not None and not self._is_stacked(value) and self._varying.issuperset(tensors):
            op, attrs = step.op, dict(step.attrs)
            is_sum = op is ops.ADD and [self._trace.tensor(x).shape for x in tensors] == [shape] * 2
            widens = op is ops.CAST and dtypes.is_half(self._trace.tensor(tensors[0]).dtype)
            if is_sum or widens or op in (ops.RESHAPE, ops.TRANSPOSE, ops.SUM, ops.ASSEMBLE):
                parts = [self.total(x) for x in tensors]
                return lambda: dispatch.apply(op, *(part() for part in parts), **attrs)
            if len(tensors) == 2 and op in (ops.CONTRACT, ops.ADD_ROWS):
                left, right = map(self.stack, tensors)
                if op is ops.ADD_ROWS:
                    return lambda: dispatch.apply(op, left(), right(), **attrs)
                a, b, out = attrs["labels"]
                time = next(x for x in string.ascii_letters + string.digits if x not in a + b)
                labels = time + a, time + b, out
                return lambda: dispatch.apply(op, left(), right(), None, labels=labels)
        self._summed[value] = None
        return lambda: self._sum_of(value)

    def add_totals(self) -> None:
        """What is not stacked for another reason is added up in a carry."""
        for value in self._summed:
            if not self._is_stacked(value):
                term = self._trace.tensor(value)
                term = term.astype(dtypes.working(term.dtype))
                before = self._trace.input(term)
                self._summed[value] = self.carry(before._value, (before + term)._value, None)

    def _sum_of(self, value: Value) -> Tensor:
        carried = self._summed[value]
        total = self._stacks[value].sum(0) if carried is None else carried()
        return total.astype(self._trace.tensor(value).dtype)

    def run(self, reverse: bool) -> None:
        trace, inputs = self._trace, [value for value, _, _ in self._carries]
        outputs = [*(following for _, following, _ in self._carries), *self._stacked]
        if not outputs:
            return
        read = trace.needed(outputs, {*inputs, *self._given})[1]
        sequences = [value for value in self._given if value in read] or [*self._given][:1]
        body, constants = trace.loop(inputs, sequences, outputs)
        starts = [
            Tensor.zeros(trace.tensor(x).shape, trace.device, trace.tensor(x).dtype)
            if start is None
            else start
            for x, _, start in self._carries
        ]
        given = *starts, *(self._given[value] for value in sequences), *constants
        results = apply_scan(given, body, reverse)
        self._last = results[: len(inputs)]
        self._stacks |= zip(self._stacked, results[len(inputs) :])
