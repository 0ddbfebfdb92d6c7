"""How the parts of a training record are checked against the models, and loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..module import Module, ParamId
from ..module.records import abridged
from ..module.visitors import named_modules
from ..optim import LBFGS, GradientsAccumulator, GradientsParamsRecord, Optimizer, OptimizerRecord
from ..record import RecorderError
from ..record.modules import kind_of
from ..record.split import record_of
from .windows import load_window


def plain_record(part: Any, is_split: bool) -> Any:
    record = record_of(part, is_split)
    return record.to_tree() if hasattr(record, "to_tree") else record


def check_same(what: str, saved: Iterable[str], given: Iterable[str]) -> None:
    saved, given = set(saved), set(given)
    sides = {"saved but not given": saved - given, "given but not saved": given - saved}
    if problems := [f"{side}: {abridged(sorted(x))}" for side, x in sides.items() if x]:
        raise RecorderError(
            f"the {what} differ ({'; '.join(problems)}); give those that were saved"
        )


def check_parameters(tree: Any, models: Sequence[Module]) -> None:
    """Raise unless all that `tree` holds by id is for a parameter of that shape in a model."""
    shapes: dict[ParamId, Any] = {}
    if kind_of(tree) == "gradients":
        shapes = {id: x.shape for id, x in GradientsParamsRecord.from_tree(tree)._arrays.items()}
    elif kind_of(tree) == "optimizer":
        shapes = {id: entry.shape for id, entry in OptimizerRecord.from_tree(tree).items()}
    params = {p.id: (path, p._shape) for model in models for path, p in model.named_params()}
    for id, shape in shapes.items():
        if id not in params:
            raise RecorderError(
                f"it has state for the parameter {id}, which is in none of the models; "
                "record every model that it trains"
            )
        if shape not in (None, params[id][1]):
            raise RecorderError(f"it has shape {shape} for {params[id][0]} of {params[id][1]}")


def load_part(part: Any, tree: Any, models: Sequence[Module]) -> None:
    """Load one part, with what it needs of the models."""
    if isinstance(part, GradientsAccumulator):
        load_window(part, tree, models)
    elif isinstance(part, Optimizer) and kind_of(tree) == "optimizer":
        places = {(entry.path, id) for id, entry in OptimizerRecord.from_tree(tree).items()}
        owners = (m for m in _modules(models) if places <= {(x, p.id) for x, p in m.named_params()})
        part.load_record(tree, next(owners, None) if places else None)
    elif isinstance(part, LBFGS):
        for module in _modules(models):  # its history has shapes, but no ids
            with contextlib.suppress(RecorderError):
                part.load_record(tree, module)
                return
        part.load_record(tree, models[0])
    else:
        part.load_record(tree)


def _modules(models: Sequence[Module]) -> Iterator[Module]:
    """The models, then their layers: an optimizer may step just one."""
    yield from models
    yield from (layer for model in models for path, layer in named_modules(model) if path)
