"""Makes the ranks' modules copies of one, or pieces of one."""

from __future__ import annotations

from typing import Any

from ..module import Module, ModuleMapper, Param, ParamId
from ..module.must_use import must_use
from ..module.visitors import named_leaves, named_modules, paths_by_id, transform
from ..nn.linear import SPARSE, Embedding
from ..optim import Collective
from ..optim.base import M
from ..tensor import Tensor, random_state, set_random_state, tracing
from ..tensor.decorator import on_base
from .agreement import check_same, exchange
from .pieces import Cut


@must_use
@tracing.refusing
def replicate(model: M, collective: Collective) -> M:
    """`model` with rank 0's weights, ids, running state and constants, on this rank's backend.

    Its parameters are marked, so that `step` averages their gradients across the ranks. Rank 0
    keeps its random stream, and each other rank gets a lane of its own in it.
    """
    return _spread("replicate", model, collective)


@must_use
@tracing.refusing
def shard(model: M, collective: Collective) -> M:
    """As `replicate`, but each rank keeps only its piece of each weight (ZeRO stage 3).

    An op that uses a weight gathers it, in the forward and again in the backward pass, and then
    drops it. Gradients and optimizer state are in pieces too. So every rank must use the same
    layers in the same order, and must take part in each reading of a weight's values.
    """
    for path, layer in named_modules(model) if isinstance(model, Module) else ():
        if isinstance(layer, Embedding) and SPARSE.of(layer) and layer.weight.is_trainable:
            raise ValueError(
                f"shard: {path or 'the model'} is a sparse embedding, whose rows may lie on any "
                "rank; use sparse=False, or replicate that layer and give it alone to an optimizer"
            )
    return _spread("shard", model, collective)


def _spread(name: str, model: M, collective: Collective) -> M:
    if not isinstance(model, Module) or not hasattr(collective, "all_gather_object"):
        raise TypeError(
            f"{name}: expected a Module and a collective such as MpiCollective(), got "
            f"{type(model).__name__} and {type(collective).__name__}"
        )
    leaves = named_leaves(model)
    forms = {" = ".join(paths): _form(leaf) for paths, leaf in leaves}
    ids = [leaf.id for _, leaf in leaves if type(leaf) is not Tensor]
    all_forms, all_ids, streams = zip(*exchange(collective, name, (forms, ids, random_state())))
    remedy = "build the same model on every rank"
    for path in dict.fromkeys(path for theirs in all_forms for path in theirs):
        check_same(name, path, [x.get(path, "absent") for x in all_forms], remedy)
    check_same(name, "the order of the fields", [list(x) for x in all_forms], remedy)

    cut = paths_by_id(model) if name == "shard" and collective.size > 1 else {}
    result: M = transform(model, _Spread(collective, dict(zip(ids, all_ids[0])), cut))
    if collective.rank:
        _take_lane(streams[0], collective.rank)
    return result


class _Spread(ModuleMapper):
    """`to_cut` has the paths of the parameters of which each rank keeps only a piece."""

    def __init__(
        self,
        collective: Collective,
        first_ids: dict[ParamId, ParamId],
        to_cut: dict[ParamId, list[str]],
    ) -> None:
        self.collective, self.first_ids, self.to_cut = collective, first_ids, to_cut

    def map_constant(self, tensor: Tensor) -> Tensor:
        if self.collective.size == 1:
            return tensor
        return self.collective.broadcast(on_base(tensor))._move(tensor.backend, tensor.dtype)

    def map_state(self, leaf: Any) -> Any:
        return leaf.map(self.map_constant)._with_id(self.first_ids[leaf.id])

    def map_int(self, param: Param) -> Any:
        return self.map_state(param.set_distributed(self.collective))

    map_bool = map_int

    def map_float(self, param: Param) -> Any:
        id, value, mapper = self.map_int(param).consume()
        if param.id in self.to_cut:
            name = f"{self.to_cut[param.id][0]} ({id})"  # two models may have the same paths
            mapper = mapper._replace(cut=Cut(name, value.shape, self.collective))
        return Param.from_mapped_value(id, value, mapper)


def _form(leaf: Any) -> str:
    value = leaf if type(leaf) is Tensor else leaf.value
    frozen = "frozen " if type(leaf) is Param and not leaf.is_trainable else ""
    return f"a {frozen}{type(leaf).__name__} of {value.dtype} {value.shape}"


def _take_lane(first: dict[str, Any], rank: int) -> None:
    lane, own = f"{first['lane']}/rank {rank}", random_state()
    if (own["seed"], own["lane"]) != (first["seed"], lane):  # else it would repeat its draws
        set_random_state(first | {"lane": lane})
