"""Makes the ranks' modules copies of one."""

from __future__ import annotations

from typing import Any

from ..module import Module, ModuleMapper, Param, ParamId
from ..module.must_use import must_use
from ..module.visitors import named_leaves, transform
from ..optim import Collective
from ..optim.base import M
from ..tensor import Tensor, random_state, set_random_state, tracing
from ..tensor.decorator import on_base
from .agreement import check_same, exchange


@must_use
@tracing.refusing
def replicate(model: M, collective: Collective) -> M:
    """`model` with rank 0's weights, ids, running state and constants, on this rank's backend.

    Its parameters are marked, so that `step` averages their gradients across the ranks. Rank 0
    keeps its random stream, and each other rank gets a lane of its own in it.
    """
    if not isinstance(model, Module) or not hasattr(collective, "all_gather_object"):
        raise TypeError(
            "replicate: expected a Module and a collective such as MpiCollective(), got "
            f"{type(model).__name__} and {type(collective).__name__}"
        )
    leaves = named_leaves(model)
    forms = {" = ".join(paths): _form(leaf) for paths, leaf in leaves}
    ids = [leaf.id for _, leaf in leaves if type(leaf) is not Tensor]
    all_forms, all_ids, streams = zip(
        *exchange(collective, "replicate", (forms, ids, random_state()))
    )
    remedy = "build the same model on every rank"
    for path in dict.fromkeys(path for theirs in all_forms for path in theirs):
        check_same("replicate", path, [x.get(path, "absent") for x in all_forms], remedy)
    check_same("replicate", "the order of the fields", [list(x) for x in all_forms], remedy)

    result: M = transform(model, _Replicate(collective, dict(zip(ids, all_ids[0]))))
    if collective.rank:
        _take_lane(streams[0], collective.rank)
    return result


class _Replicate(ModuleMapper):
    def __init__(self, collective: Collective, first_ids: dict[ParamId, ParamId]) -> None:
        self.collective, self.first_ids = collective, first_ids

    def map_constant(self, tensor: Tensor) -> Tensor:
        if self.collective.size == 1:
            return tensor
        return self.collective.broadcast(on_base(tensor))._move(tensor.backend, tensor.dtype)

    def map_state(self, leaf: Any) -> Any:
        return leaf.map(self.map_constant)._with_id(self.first_ids[leaf.id])

    def map_float(self, param: Param) -> Any:
        return self.map_state(param).set_distributed(self.collective)

    map_int = map_bool = map_float


def _form(leaf: Any) -> str:
    value = leaf if type(leaf) is Tensor else leaf.value
    frozen = "frozen " if type(leaf) is Param and not leaf.is_trainable else ""
    return f"a {frozen}{type(leaf).__name__} of {value.dtype} {value.shape}"


def _take_lane(first: dict[str, Any], rank: int) -> None:
    lane, own = f"{first['lane']}/rank {rank}", random_state()
    if (own["seed"], own["lane"]) != (first["seed"], lane):  # else it would repeat its draws
        set_random_state(first | {"lane": lane})
