"""A trace that is ready to run, and the calls that it serves."""

from __future__ import annotations

import functools
from typing import Any

from .. import trees
from ..module import ParamId
from ..optim import GradientsParams
from ..tensor import Tensor
from ..tensor.tracing import CaptureError
from . import checking
from .comparing import Fingerprint
from .signature import relations, repeats
from .tracer import Traced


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
        self.is_spent = traced.guards.flaw is not None
        self.calls, self.next_check, self.probation = 0, 1, 0
        self.is_unchecked = False  # whether it has served a call that was not traced
        self._relations = relations(inputs, traced.is_nested)
        self._pinned = self._ids_that_matter(inputs)

        script = traced.script
        donor = next((x for x in alike if x.fingerprint.kernels == self.fingerprint.kernels), None)
        self.fused: list[Any] = (
            donor.fused if donor else [x.device._fuse(x) for x in script.segments]
        )
        self.source, names = script.source()
        for number, (segment, fused) in enumerate(zip(script.segments, self.fused)):
            # A segment may take no tensor at all, so this one shows it where it runs.
            anchor = Tensor.zeros((), segment.device)
            plan = functools.partial(fused, anchor)
            names[f"plan_{number}"] = checking.checked(segment, plan, anchor) if check else plan
        exec(compile(self.source, "<ruda.compile>", "exec"), names)
        self.run = names.pop("replay")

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
        given = relations(inputs, traced.is_nested)
        if given != own:
            if given.aliases != own.aliases:
                return "other arguments are now one and the same object"
            if given.tape != own.tape:
                return "other arguments are now on the tape"
            has_same_ties = repeats(given.ids) == repeats(own.ids)
            if not has_same_ties or any(given.ids[at] != own.ids[at] for at in self._pinned):
                return "a module has other parameter ids, as after clone(); fork() keeps them"
        is_reached = traced.reached and not traced.reached.isdisjoint(map(id, _containers(inputs)))
        if is_reached or (traced.compared and _is_compared(inputs, traced)):
            return "it also reaches one of its arguments from elsewhere"
        return traced.guards.broken()


def _containers(inputs: list[Any]) -> list[Any]:
    return [x for x in inputs if type(x) is not Tensor and trees.children(x) is not None]


def _is_compared(inputs: list[Any], traced: Traced) -> bool:
    return not traced.compared.keys().isdisjoint(map(id, inputs))
