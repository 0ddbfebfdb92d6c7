"""Backward through a compiled function, which is then one op on the caller's tape.

Its backward pass is traced right after it, and becomes a script of its own. Until a gradient has
come through, the function keeps only its inputs, and that script computes the rest again. So
inference pays nothing for it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ..autodiff.tape import TapeNode, ancestors, backward, joint_nodes, pulled_back
from ..tensor import Backend, Tensor, dtypes, ops
from ..tensor.decorator import on_base
from ..tensor.partial import Gradient, Rows
from ..tensor.tracing import CaptureError
from .runnable import plans_of, runnable
from .script import Call, OpCall, Script, Segment, Variable, pack, variables_in
from .tapes import Linked
from .trace import Symbols

Outputs = frozenset[int]  # some of the function's tracked results, by number


class _Step(NamedTuple):
    call: Call | OpCall
    device: Backend | None  # of an op
    # The results on whose gradients it works. None for what adds up the shares of several.
    owners: Outputs | None = None

    @property
    def results(self) -> Sequence[Variable]:
        return [self.call.result] if isinstance(self.call, Call) else self.call.results


def _flat(steps: Sequence[Call | Segment]) -> Iterator[_Step]:
    for step in steps:
        if isinstance(step, Call):
            yield _Step(step, None)
        else:
            yield from (_Step(call, step.device) for call in step.ops)


class Backward:
    """The backward pass of one trace. It has a script for each set of results that get gradients,
    since a zero in place of no gradient could give NaN."""

    def __init__(
        self,
        symbols: Symbols,
        outputs: Sequence[Tensor],
        inputs: Collection[TapeNode],
        keeps_activations: bool,
    ) -> None:
        script, self._forms = symbols.script, symbols.forms
        script.close_segment()
        first, own_from = len(script.steps), script.position
        forward = [x for x in _flat(script.steps) if _is_computed_again(x, keeps_activations)]
        reached = [ancestors(y._node) for y in outputs]
        self._users = [_owners(y._node, reached) - {at} for at, y in enumerate(outputs)]
        self._sources = [[at for at, x in enumerate(inputs) if x in nodes] for nodes in reached]
        self._are_reported = [y._node.is_reported and bool(y._node.parents) for y in outputs]
        self._seeds, self._shares, owners = _traced(script, outputs, inputs, reached)
        script.close_segment()
        own = [x._replace(owners=owners.get(x.results[0])) for x in _flat(script.steps[first:])]
        del script.steps[first:]
        self._steps, self._position = forward + own, script.position
        self.whole = self._script(frozenset(range(len(outputs))))
        needed = {x for step in self.whole.steps for x in step.inputs if x.number < own_from}
        self.saved = sorted(needed.difference(*(step.results for step in forward)))
        self.programs: dict[Outputs, Callable[..., Any]] = {}
        self.check = False
        self.on_use: Callable[[], None] = lambda: None

    def _script(self, live: Outputs) -> Script:
        script, zeros = Script(), set[Variable]()
        script.position = self._position

        def define_as_zeros(variables: Sequence[Variable]) -> None:
            zeros.update(variables)
            for variable in filter(self._forms.__contains__, variables):
                device, shape, dtype = self._forms[variable]
                how = {"shape": shape, "dtype": dtype}
                script.apply(device, OpCall([variable], ops.FULL, [0], how))

        define_as_zeros([seed for at, seed in enumerate(self._seeds) if at not in live])
        for step in self._steps:
            given = variables_in(step.call.inputs)
            if step.owners is None:
                is_dead = bool(given) and zeros.issuperset(given)
            else:
                is_dead = step.owners.isdisjoint(live)
            if is_dead:
                define_as_zeros(step.results)
            elif isinstance(step.call, Call):
                script.add(step.call)
            elif step.device is not None:
                script.apply(step.device, step.call)
        script.finish(script.call(pack, *(None if x in zeros else x for x in self._shares)))
        return script

    def link(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], saved: Sequence[Any]
    ) -> None:
        """The step of a replay that puts its results on the tape of its arguments."""
        homes, own = [x.backend.inner for x in inputs], [weakref.ref(y._node) for y in outputs]

        def pullback(grads: list[Tensor | None]) -> list[Gradient | None]:
            live = frozenset(at for at, grad in enumerate(grads) if grad is not None)
            for reference, users in zip(own, self._users):
                if users & live and (node := reference()) and node.is_reported:
                    raise CaptureError(
                        "backward cannot report the gradient of a compiled function's result from "
                        "which another of its results was computed; split the function there"
                    )
            seeds = [on_base(grad) for grad in grads if grad is not None]
            shares = self._program(live)(*saved, *seeds)
            return [x if x is None else x._move(home, x.dtype) for x, home in zip(shares, homes)]

        nodes = joint_nodes(outputs, [x._node for x in inputs], pullback)
        for y, new, sources, is_reported in zip(outputs, nodes, self._sources, self._are_reported):
            node = y._node  # which stays, since a `Param` or a decorator may share it
            node.parents, node.order, node.is_reported = new.parents, new.order, is_reported
            node.pullbacks = Linked(new.pullbacks, [inputs[at]._node for at in sources])

    def _program(self, live: Outputs) -> Callable[..., Any]:
        if live not in self.programs:
            script = self._script(live)
            script.parameters = [*self.saved, *(self._seeds[at] for at in sorted(live))]
            self.programs[live] = runnable(script, plans_of(script), self.check)[1]
            self.on_use()
        return self.programs[live]


def _is_computed_again(step: _Step, keeps_activations: bool) -> bool:
    """A view costs less than the copy that a plan would return, and a library may have effects."""
    if isinstance(step.call, Call) or step.call.op.kind == "library":
        return False
    return not keeps_activations or step.call.op.kind in ("view", "creation")


def _owners(node: TapeNode, reached: Sequence[set[TapeNode]]) -> Outputs:
    return frozenset(at for at, nodes in enumerate(reached) if node in nodes)


def _traced(
    script: Script,
    outputs: Sequence[Tensor],
    inputs: Collection[TapeNode],
    reached: Sequence[set[TapeNode]],
) -> tuple[list[Variable], list[Variable | None], dict[Variable, Outputs]]:
    """The gradients of the outputs, those of the inputs, and the owners of what pullbacks made."""
    owners: dict[Variable, Outputs] = {}

    def noting(pullbacks: Any, own: Outputs) -> Callable[[Tensor], Any]:
        def pullback(grad: Tensor) -> Any:
            start, shares = script.position, pulled_back(pullbacks, grad)
            owners.update(dict.fromkeys(map(Variable, range(start, script.position)), own))
            return shares

        return pullback

    for node in set[TapeNode]().union(*reached):
        if not node.parents and node not in inputs:
            raise CaptureError("it calls require_grad() on a tensor of its own")
        node.pullbacks = noting(node.pullbacks, _owners(node, reached))
    variables, seeds = [script.variable() for _ in outputs], []
    for variable, y in zip(variables, outputs):
        trace: Any = y.backend.base
        seeds.append(trace.tensor(variable, y.shape, y.dtype)._move(y.backend.inner, y.dtype))
    root = TapeNode((), dtypes.FLOAT32, [y._node for y in outputs], lambda _: seeds)
    grads = backward(root, seeds[0], keep_tape=False)
    return variables, [_variable(script, grads.get(node)) for node in inputs], owners


def _variable(script: Script, grad: Gradient | None) -> Variable | None:
    if isinstance(grad, Rows):
        values, indices = (_variable(script, x) for x in (grad.values, grad.indices))
        return script.call(Rows, values, grad.shape, indices)
    assert grad is None or isinstance(grad, Tensor)
    return None if grad is None else on_base(grad)._value.variable
