"""What a step adds for a module that is replicated or sharded on several ranks."""

import functools
from collections.abc import Callable

from ..module import Module, ParamId
from ..module.module import overrides_map
from ..module.records import abridged
from ..module.visitors import cuts_of, params_of, paths_by_id, replace_values, running_states
from ..optim import Collective, CollectiveError, GradientsParams, ReduceOperation
from ..optim.base import M
from ..optim.simple.fused import StepInputs, UpdateQueue
from ..optim.simple.state import OptimizerState
from ..optim.simple.strategy import Strategy
from ..tensor import Backend, random
from ..tensor.decorator import on_base
from ..tensor.partial import Gradient
from .agreement import check_same, exchange
from .all_reduce import RankGradients, weights_in
from .all_reduce import all_reduce as all_reduce
from .buckets import in_buckets
from .pieces import Piece
from .sharding import ShardedQueue, ShardedState, sharded_state


def strategy_for(module: Module, stage: int) -> Strategy:
    for param in params_of(module):
        if param.is_distributed and param._mapper.collective.size > 1:
            return DataParallel(param._mapper.collective, module, stage)
    return _Alone()


def in_pieces(
    module: Module, sums: dict[ParamId, Gradient], new: dict[ParamId, Gradient], weight: float
) -> tuple[dict[ParamId, Gradient], dict[ParamId, Gradient]]:
    """An accumulator's sums and its new gradients for a sharded module, with none of them whole."""
    collective = next(cut.collective for cut in cuts_of(module).values())
    own = [RankGradients(grads, None) for grads in (sums, new)]
    weights, *headers = zip(*exchange(collective, "accumulate", (weight, *(x.header for x in own))))
    check_same(
        "accumulate",
        "the weight",
        weights,
        "the backward pass of a sharded model has already averaged the ranks alike. Multiply each "
        "rank's loss by its weight over the mean weight, and pass that mean",
    )
    locate, mean = _locator(module, collective), ReduceOperation.Mean
    sums, new = (
        x.reduce("accumulate", collective, mean, y, locate, True) for x, y in zip(own, headers)
    )
    return sums, new


def _locator(module: Module, collective: Collective) -> Callable[[ParamId], tuple[str, Backend]]:
    params, paths = {x.id: x for x in params_of(module)}, paths_by_id(module)

    def locate(id: ParamId) -> tuple[str, Backend]:
        if id not in params:
            raise CollectiveError(
                f"step: rank {collective.rank} has no parameter with the id {id}, for which "
                "some rank has a gradient. Call replicate again after anything that gives fresh "
                "ids, such as clone()"
            )
        return paths[id][0], params[id]._value.backend.base

    return locate


class _Alone(Strategy):
    def states(self, states: OptimizerState) -> OptimizerState:
        return sharded_state(states, None)


class DataParallel(Strategy):
    """Every rank gets the same bits for the mean gradients, and so for all that follows."""

    def __init__(self, collective: Collective, module: Module, stage: int) -> None:
        named = module.named_params()
        self.collective, self.stage = (
            collective,
            3 if any(x._mapper.cut for _, x in named) else stage,
        )
        self._local = {x.id: path for path, x in named if x._mapper.collective != collective}
        self._leader = 0  # the first rank that had data in this step
        for path, param in named:
            if param.id in self._local and param.is_distributed:
                raise ValueError(
                    f"step: {path} has another collective than the rest of the module; "
                    "replicate the whole module, or step each part by itself"
                )

    def states(self, states: OptimizerState) -> OptimizerState:
        self._states = sharded_state(states, self.collective) if self.stage else states
        return self._states

    def reduce(
        self,
        module: Module,
        parts: list[GradientsParams],
        rates: tuple[float, ...],
        unscale: float,
        measures: bool,
    ) -> dict[ParamId, Gradient]:
        """The marked gradients are averaged, unless they already are."""
        grads, local = super().reduce(module, parts, rates, unscale, measures), self._local
        if local and (measures or self.stage):
            self._check_all_replicated(module)
        weight = parts[0]._weight if len(parts) == 1 else None
        own = RankGradients({id: x for id, x in grads.items() if id not in local}, weight)
        shapes = hash(tuple([state._base.shape for state in running_states(module)]))
        # Ranks that differ in these would drift apart, or wait for each other.
        settings = {"the rate": rates if rates[1:] else rates[0], "the loss scale": 1 / unscale}
        settings["sharded"] = self.stage
        settings["the hash of the running state's shapes"] = shapes
        is_reduced = all(part._is_reduced for part in parts) or (
            self.stage == 3 and all(type(grad) is Piece for grad in grads.values())
        )
        message = own.header, is_reduced, tuple(settings.values()), random.random_state()
        headers, are_reduced, theirs, streams = zip(*exchange(self.collective, "step", message))
        for name, values in zip(settings, zip(*theirs)):
            check_same("step", name, values, "it must be the same on all")
        self._leader = next((rank for rank, x in enumerate(weights_in(headers)) if x), 0)
        self._first_stream = streams[0]
        if self.stage and any(header.has_rows for header in headers):
            raise ValueError(
                "step: a sparse embedding's rows may lie on any rank of a sharded step; use "
                "sparse=False, or step that layer alone with a second optimizer that is not "
                "sharded, and put the result back with model.replace"
            )
        if all(are_reduced) and len(set(headers)) == 1:
            return grads
        locate, mean = _locator(module, self.collective), ReduceOperation.Mean
        means = own.reduce("step", self.collective, mean, headers, locate, self.stage > 1)
        return means | {id: grads[id] for id in local if id in grads}

    def _check_all_replicated(self, module: Module) -> None:
        """Norms and shards span parameters, so one that differs by rank would part the others."""
        trained = [x.id for x in params_of(module) if x.is_trainable]
        if paths := [self._local[id] for id in trained if id in self._local]:
            raise ValueError(
                f"step: {abridged(paths)} is not replicated, but guards, norms and sharding need "
                "every trained parameter to be; call replicate or shard again after adding layers"
            )

    def queue(self, module: Module, inputs: StepInputs) -> UpdateQueue:
        if isinstance(self._states, ShardedState):
            if self.stage == 3 and overrides_map(module):
                raise ValueError(
                    f"step: {type(module).__name__}.map would see new weights that a sharded step "
                    "has only at its end; do its work after the step, in a method of another name"
                )
            return ShardedQueue(self._states, module, inputs)
        queue = super().queue(module, inputs)
        # A rule with noise must add the same on every rank.
        queue.stream = random.Stream.from_tree(self._first_stream)
        return queue

    def finish(self, module: M) -> M:
        """The module with one rank's running state, so that the replicas are equal."""
        if not (states := running_states(module)):
            return module
        send = functools.partial(self.collective.broadcast, root=self._leader)
        values = in_buckets(send, [on_base(state.value) for state in states], self.collective.size)
        return replace_values(module, {state.id: x for state, x in zip(states, values)})
