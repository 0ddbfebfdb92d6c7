"""What a step adds for a module that is replicated on several ranks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..module import ParamId, RunningState
from ..module.param import on_base
from ..module.records import abridged
from ..module.walker import Layout
from ..tensor import Backend, Tensor
from .buckets import in_buckets
from .collective import Collective, CollectiveError, ReduceOperation, check_same, exchange
from .gradients import GradientsParams
from .reduction import Reduction, weights_in


def replicas_of(layout: Layout, leaves: Sequence[Any]) -> Replicas | None:
    """None unless a parameter is marked with a collective of several ranks."""
    for at in layout.params:
        if leaves[at]._mapper.collective is not None and leaves[at]._mapper.collective.size > 1:
            return Replicas(leaves[at]._mapper.collective, layout, leaves)
    return None


class Replicas:
    """The ranks' copies of one module, during one step."""

    def __init__(self, collective: Collective, layout: Layout, leaves: Sequence[Any]) -> None:
        self.collective, self._layout, self._leaves = collective, layout, leaves
        self._places = {leaves[at]._id: at for at in layout.params}
        self._local = [at for at in layout.params if leaves[at]._mapper.collective != collective]
        self._leader = 0  # the first rank that had data
        for at in self._local:
            if leaves[at].is_distributed:
                raise ValueError(
                    f"step: {layout.path(at)} has another collective than the rest of the module; "
                    "replicate the whole module, or step each part by itself"
                )

    def check_whole(self) -> None:
        """Norms and shards span parameters, so one that differs by rank would part the others."""
        if paths := [self._layout.path(at) for at in self._local if self._leaves[at].is_trainable]:
            raise ValueError(
                f"step: {abridged(paths)} is not replicated, but guards, norms and sharding need "
                "every trained parameter to be; call replicate again after adding layers"
            )

    def mean(
        self,
        grads: dict[ParamId, Tensor],
        parts: Sequence[GradientsParams],
        settings: dict[str, Any],
    ) -> dict[ParamId, Tensor]:
        """`grads`, the sum of `parts`, with the marked ones averaged unless they already are.

        Ranks whose `settings` differ would drift apart, or wait for each other.
        """
        leaves, own = self._leaves, {self._leaves[at]._id for at in self._local}
        weight = parts[0]._weight if len(parts) == 1 else None
        reduction = Reduction({id: x for id, x in grads.items() if id not in own}, weight)
        states = hash(tuple([leaves[at]._base.shape for at in self._layout.states]))
        settings = settings | {"the hash of the running state's shapes": states}
        is_reduced = all(part._is_reduced for part in parts)
        message = reduction.header, is_reduced, tuple(settings.values())
        headers, are_reduced, theirs = zip(*exchange(self.collective, "step", message))
        for name, values in zip(settings, zip(*theirs)):
            check_same("step", name, values, "it must be the same on all")
        self._leader = next((rank for rank, x in enumerate(weights_in(headers)) if x), 0)
        if all(are_reduced) and len(set(headers)) == 1:
            return grads
        means = reduction.run("step", self.collective, ReduceOperation.Mean, headers, self._locate)
        return means | {id: grads[id] for id in own if id in grads}

    def _locate(self, id: ParamId) -> tuple[str, Backend]:
        if id not in self._places:
            raise CollectiveError(
                f"step: rank {self.collective.rank} has no parameter with the id {id}, for which "
                "some rank has a gradient. Call replicate again after anything that gives fresh "
                "ids, such as clone()"
            )
        at = self._places[id]
        return self._layout.path(at), self._leaves[at]._value.backend.base

    def share_states(self, updated: list[Any]) -> None:
        """Put one rank's running state among the new leaves, so that the replicas are equal."""
        places = self._layout.states
        send = functools.partial(self.collective.broadcast, root=self._leader)
        values = [on_base(updated[at]._base) for at in places]
        for at, value in zip(places, in_buckets(send, values, self.collective.size)):
            value = value._move(updated[at]._base.backend, value.dtype)
            updated[at] = RunningState._of(updated[at]._id, value)
