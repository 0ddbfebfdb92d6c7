"""Makes the ranks' modules copies of one."""

from __future__ import annotations

from typing import Any

from ..module import Module, Param
from ..module.must_use import must_use
from ..module.param import on_base
from ..module.walker import flatten
from ..optim.base import M
from ..optim.collective import Collective, check_same, exchange
from ..tensor import Tensor, random_state, set_random_state, tracing


@must_use
def replicate(model: M, collective: Collective) -> M:
    """`model` with rank 0's weights, ids, running state and constants, on this rank's backend.

    Its parameters are marked, so that `step` averages their gradients across the ranks. Rank 0
    keeps its random stream, and each other rank gets a lane of its own in it.
    """
    tracing.refuse("replicate")
    if not isinstance(model, Module) or not hasattr(collective, "all_gather_object"):
        raise TypeError(
            "replicate: expected a Module and a collective such as MpiCollective(), got "
            f"{type(model).__name__} and {type(collective).__name__}"
        )
    layout, leaves = flatten(model)
    forms = {" = ".join(paths): _form(leaf) for paths, leaf in zip(layout.places, leaves)}
    ids = [getattr(leaf, "id", None) for leaf in leaves]
    all_forms, all_ids, streams = zip(
        *exchange(collective, "replicate", (forms, ids, random_state()))
    )
    remedy = "build the same model on every rank"
    for path in dict.fromkeys(path for theirs in all_forms for path in theirs):
        check_same("replicate", path, [x.get(path, "absent") for x in all_forms], remedy)
    check_same("replicate", "the order of the fields", [list(x) for x in all_forms], remedy)

    def of_rank_0(tensor: Tensor) -> Tensor:
        if collective.size == 1:
            return tensor
        return collective.broadcast(on_base(tensor))._move(tensor.backend, tensor.dtype)

    def replica(leaf: Any, id: Any) -> Any:
        if type(leaf) is Tensor:
            return of_rank_0(leaf)
        leaf = leaf.map(of_rank_0)._with_id(id)
        return leaf.set_distributed(collective) if type(leaf) is Param else leaf

    result: M = layout.build([replica(leaf, id) for leaf, id in zip(leaves, all_ids[0])])
    if collective.rank:
        _take_lane(streams[0], collective.rank)
    return result


def _form(leaf: Any) -> str:
    value = leaf if type(leaf) is Tensor else leaf.value
    frozen = "frozen " if type(leaf) is Param and not leaf.is_trainable else ""
    return f"a {frozen}{type(leaf).__name__} of {value.dtype} {value.shape}"


def _take_lane(first: dict[str, Any], rank: int) -> None:
    lane, own = f"{first['lane']}/rank {rank}", random_state()
    if (own["seed"], own["lane"]) != (first["seed"], lane):  # else it would repeat its draws
        set_random_state(first | {"lane": lane})
