"""An accumulator's open window in a training record, from any number of ranks to any other.

Each rank has a window of its own, except under a sharded model. There the sums are already means
over the ranks, in pieces, and one tree stands for every rank.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..backend import NumpyBackend
from ..module import Module, ParamId
from ..module.visitors import cuts_of, params_of
from ..optim import GradientsAccumulator, GradientsParams, GradientsParamsRecord
from ..record import RecorderError
from ..record.split import SplitArray, held_by_rank
from ..tensor import Tensor
from .ranks import Ranks


def kept_on_rank(tree: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """This rank's window, whose whole gradients the other ranks then do not get."""
    entries = tree["gradients"]
    own = [x if "rows" in x else held_by_rank(x, ranks.rank, ranks.size) for x in entries]
    return tree | {"gradients": own}


def _cuts(models: Sequence[Module]) -> dict[ParamId, Any]:
    return {id: cut for model in models for id, cut in cuts_of(model).items()}


def window_for(trees: Sequence[Any], ranks: Ranks, models: Sequence[Module]) -> dict[str, Any]:
    """This rank's window, given that of each rank of the saved run."""
    records, cuts = [GradientsParamsRecord.from_tree(tree) for tree in trees], _cuts(models)
    if not any(id in cuts for record in records for id in record):
        return _summed(ranks.share(records), records[0].count, 1.0)
    if all(tree is trees[0] for tree in trees):
        return _scaled(records[0], len(trees) / ranks.size)
    return _summed(records, records[0].count, 1 / ranks.size)


def _summed(records: Sequence[GradientsParamsRecord], count: int, factor: float) -> dict[str, Any]:
    """A rank without a share has an empty window as long."""
    sums = GradientsParams()
    for record in records:
        sums = sums + GradientsParams.from_record(record, NumpyBackend())
    sums, weight = sums if factor == 1 else sums * factor, sum(x.weight for x in records) * factor
    return GradientsParamsRecord._of(sums._tensors, count, weight).to_tree()


def _scaled(record: GradientsParamsRecord, factor: float) -> dict[str, Any]:
    """A split array is scaled only as it is read."""

    def scaled(x: Any) -> Any:
        if not isinstance(x, SplitArray):
            return x * factor
        return dataclasses.replace(x, fetch=lambda rank: x.fetch(rank) * factor)

    pairs = [(id, scaled(record._dense(id))) for id in record]
    return GradientsParamsRecord(pairs, record.count, record.weight * factor).to_tree()


def load_window(window: GradientsAccumulator, tree: Any, models: Sequence[Module]) -> None:
    """Of a sharded parameter's sum, only this rank's piece is read."""
    record, cuts = GradientsParamsRecord.from_tree(tree), _cuts(models)
    if not (params := [param for model in models for param in params_of(model)]):
        raise RecorderError("an accumulator needs a model with parameters")
    backend = next((x for x in params if x.id in record), params[0])._value.backend
    pairs = [(id, x) for id, x in record._arrays.items() if id not in cuts]
    window.load_record(GradientsParamsRecord(pairs, record.count, record.weight).to_tree(), backend)
    for id in filter(cuts.__contains__, record):
        piece = cuts[id].piece_of(record._dense(id))
        window._sums[id] = cuts[id].holding(Tensor(piece, backend.base, piece.dtype))
