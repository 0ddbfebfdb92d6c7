"""A trace that is ready to run, and the calls that it serves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .. import trees
from ..module import Param, ParamId
from ..module.fields import Frozen
from ..optim import GradientsParams
from ..tensor import Tensor
from ..tensor.tracing import CaptureError
from .comparing import Fingerprint
from .reads import fields_of
from .runnable import plans_of, runnable
from .signature import relations, repeats
from .tracer import Traced
from .untraced import shapes_of


class Replay:
    def __init__(
        self, key: list[Any], inputs: list[Any], traced: Traced, alike: list[Replay], check: bool
    ) -> None:
        """`alike` are earlier replays for the same key, whose kernels this one may take over."""
        if _is_compared(inputs, traced):
            raise CaptureError(
                "the compiled function tests whether an argument is an object that it reaches from "
                "elsewhere, but it is traced on a stand-in. Test that outside, and pass a bool"
            )
        self.key, self._traced, self.fingerprint = key, traced, Fingerprint(traced.script)
        self.shapes = shapes_of(inputs)
        self.is_spent = traced.guards.flaw is not None
        self.calls, self.next_check, self.probation = 0, 1, 0
        self.is_unchecked = False  # whether it has served a call that was not traced
        self._relations = relations(inputs, traced.is_nested, traced.is_open)
        self._pinned = self._ids_that_matter(inputs)

        script = traced.script
        donor = next((x for x in alike if x.fingerprint.kernels == self.fingerprint.kernels), None)
        self.fused: list[Any] = donor.fused if donor else plans_of(script)
        self.source, self.run = runnable(script, self.fused, check)
        self.needs_eager = traced.needs_eager
        self.backward = traced.backward
        self.is_outdated = False  # whether it computes again what the function now keeps
        if self.backward is not None:
            self.backward.check = check
            for old in alike:
                if old.backward is not None and old.fingerprint.plan == self.fingerprint.plan:
                    self.backward.programs = old.backward.programs

    def _ids_that_matter(self, inputs: list[Any]) -> list[int]:
        """Their positions. A module that is only computed with may have any ids, as a clone has."""
        ids, script = self._relations.ids, self._traced.script
        if self._traced.has_ids or any(type(x) is GradientsParams for x in inputs):
            return list(range(len(ids)))
        constants = [script.result, *((call.args, call.kwargs) for call in script.calls)]
        named = {x for x in trees.nodes(constants) if type(x) is ParamId}
        return [at for at, id in enumerate(ids) if id in named]

    def mismatch(self, inputs: list[Any]) -> str | None:
        """Why it does not serve a call with its key and these inputs, or None if it does."""
        traced, own = self._traced, self._relations
        given = relations(inputs, traced.is_nested, traced.is_open)
        if given != own:
            if given.aliases != own.aliases:
                return "other arguments are now one and the same object"
            if given.tape != own.tape:
                return "other arguments are now on the tape"
            has_same_ties = repeats(given.ids) == repeats(own.ids)
            if not has_same_ties or any(given.ids[at] != own.ids[at] for at in self._pinned):
                return "a module has other parameter ids, as after clone(); fork() keeps them"
        may_reach = traced.written or traced.written_arguments or traced.compared
        if may_reach and (_is_reached(inputs, traced) or _is_compared(inputs, traced)):
            return "it also reaches one of its arguments from elsewhere"
        return traced.guards.broken()


def _is_reached(inputs: list[Any], traced: Traced) -> bool:
    """Whether an argument is also an outside object, and is written in one of the two roles."""
    for value in inputs if traced.written else ():
        is_container = type(value) is not Tensor and not isinstance(value, Frozen)
        if is_container and not traced.written.isdisjoint(map(id, (value, fields_of(value)))):
            return True
    return any(id(inputs[at]) in traced.reached for at in traced.written_arguments)


def _is_compared(inputs: list[Any], traced: Traced) -> bool:
    return bool(traced.compared) and any(id(x) in traced.compared for x in _with_parts(inputs))


def _with_parts(values: Iterable[Any]) -> Iterator[object]:
    """The values, and all that a trace replaces in the modules among them."""
    for value in values:
        if isinstance(value, Frozen):
            fields = trees.nodes(list(vars(value).values()))
            yield from _with_parts(x for x in fields if isinstance(x, Frozen | Param | Tensor))
        yield from (value, value._value) if type(value) is Param else (value,)
