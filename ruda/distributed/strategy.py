"""What a step adds for a module that is replicated on several ranks."""

import functools

from ..module import Module, Param, ParamId
from ..module.records import abridged
from ..module.visitors import params_of, paths_by_id, replace_values, running_states
from ..optim import Collective, CollectiveError, GradientsParams, ReduceOperation
from ..optim.base import M
from ..optim.simple.fused import StepInputs, UpdateQueue
from ..optim.simple.state import OptimizerState
from ..optim.simple.strategy import Strategy
from ..tensor import Backend, Tensor, random
from ..tensor.decorator import on_base
from .agreement import check_same, exchange
from .all_reduce import RankGradients, weights_in
from .all_reduce import all_reduce as all_reduce
from .buckets import in_buckets
from .sharding import ShardedQueue, ShardedState, sharded_state


def strategy_for(module: Module, is_sharded: bool) -> Strategy:
    for param in params_of(module):
        if param.is_distributed and param._mapper.collective.size > 1:
            return DataParallel(param._mapper.collective, module, is_sharded)
    return _Alone()


class _Alone(Strategy):
    def states(self, states: OptimizerState) -> OptimizerState:
        return sharded_state(states, None)


class DataParallel(Strategy):
    """Every rank gets the same bits for the mean gradients, and so for all that follows."""

    def __init__(self, collective: Collective, module: Module, is_sharded: bool) -> None:
        self.collective, self.is_sharded = collective, is_sharded
        named, self._paths = module.named_params(), paths_by_id(module)
        self._local = {x.id: path for path, x in named if x._mapper.collective != collective}
        self._leader = 0  # the first rank that had data in this step
        for path, param in named:
            if param.id in self._local and param.is_distributed:
                raise ValueError(
                    f"step: {path} has another collective than the rest of the module; "
                    "replicate the whole module, or step each part by itself"
                )

    def states(self, states: OptimizerState) -> OptimizerState:
        self._states = sharded_state(states, self.collective) if self.is_sharded else states
        return self._states

    def reduce(
        self,
        module: Module,
        parts: list[GradientsParams],
        lr: float,
        unscale: float,
        measures: bool,
    ) -> dict[ParamId, Tensor]:
        """The marked gradients are averaged, unless they already are."""
        grads, local = super().reduce(module, parts, lr, unscale, measures), self._local
        if local and (measures or self.is_sharded):
            self._check_all_replicated(module)
        weight = parts[0]._weight if len(parts) == 1 else None
        own = RankGradients({id: x for id, x in grads.items() if id not in local}, weight)
        shapes = hash(tuple([state._base.shape for state in running_states(module)]))
        # Ranks that differ in these would drift apart, or wait for each other.
        settings = {"the rate": lr, "the loss scale": 1 / unscale, "sharded": self.is_sharded}
        settings["the hash of the running state's shapes"] = shapes
        is_reduced = all(part._is_reduced for part in parts)
        message = own.header, is_reduced, tuple(settings.values()), random.random_state()
        headers, are_reduced, theirs, streams = zip(*exchange(self.collective, "step", message))
        for name, values in zip(settings, zip(*theirs)):
            check_same("step", name, values, "it must be the same on all")
        self._leader = next((rank for rank, x in enumerate(weights_in(headers)) if x), 0)
        self._first_stream = streams[0]
        if all(are_reduced) and len(set(headers)) == 1:
            return grads
        locate = functools.partial(self._locate, {x.id: x for x in params_of(module)})
        means = own.reduce("step", self.collective, ReduceOperation.Mean, headers, locate)
        return means | {id: grads[id] for id in local if id in grads}

    def _check_all_replicated(self, module: Module) -> None:
        """Norms and shards span parameters, so one that differs by rank would part the others."""
        trained = [x.id for x in params_of(module) if x.is_trainable]
        if paths := [self._local[id] for id in trained if id in self._local]:
            raise ValueError(
                f"step: {abridged(paths)} is not replicated, but guards, norms and sharding need "
                "every trained parameter to be; call replicate again after adding layers"
            )

    def _locate(self, params: dict[ParamId, Param], id: ParamId) -> tuple[str, Backend]:
        if id not in params:
            raise CollectiveError(
                f"step: rank {self.collective.rank} has no parameter with the id {id}, for which "
                "some rank has a gradient. Call replicate again after anything that gives fresh "
                "ids, such as clone()"
            )
        return self._paths[id][0], params[id].value.backend.base

    def queue(self, module: Module, inputs: StepInputs) -> UpdateQueue:
        if isinstance(self._states, ShardedState):
            return ShardedQueue(self._states, inputs)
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
