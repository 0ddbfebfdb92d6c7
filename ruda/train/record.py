"""`TrainingRecord`: everything that a run needs to go on."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..module import Module, ModuleRecord
from ..module.must_use import must_use
from ..module.records import record_of
from ..module.visitors import cuts_of
from ..optim import LBFGS, GradientsAccumulator
from ..record import MsgpackRecorder, RecorderError
from ..record.errors import attempting
from ..record.formats import warn_if_misnamed
from ..record.modules import kind_of
from ..record.paths import FilePath
from ..record.plain import field_of, tree_of
from ..tensor import random_state, set_random_state
from ..tensor.random import Stream
from . import split_files
from .parts import check_parameters, check_same, load_part, plain_record
from .ranks import Ranks
from .running import running_record, with_running
from .windows import kept_on_rank, window_for

if TYPE_CHECKING:
    from ..distributed import Collective

Models = TypeVar("Models", bound=Module | Mapping[str, Module])

_ONLY = ""  # the name of a model that was not given in a dict
_OPTIONS = ("loss_scaler", "average", "schedules")


class TrainingRecord:
    """A snapshot of a run: its models, named parts, random stream and your own plain `data`.

    `model` is a module or a dict of modules. A part is an optimizer (with its loss scaler and
    moving average), a schedule, an accumulator, a loader, or anything else with `to_record` and
    `load_record`. With a `collective`, every rank makes this call and gets the whole record, but
    for what ZeRO stage 2 or 3 has sharded. That stays on its ranks, and each must call `save_file`.

        TrainingRecord(model, optim=optim, lr=schedule, data={"step": 7}).save_file(path)
        model = TrainingRecord.load_file(path).restore(model, optim=optim, lr=schedule)
    """

    _writers: Ranks | None = None  # if each of them holds a part in its memory

    def __init__(
        self,
        model: Module | Mapping[str, Module],
        /,
        *,
        data: Any = None,
        collective: Collective | None = None,
        **parts: Any,
    ) -> None:
        models, parts, recorder = _named(model), _checked(parts), MsgpackRecorder()
        ranks = Ranks(collective)
        weights = {name: _weights(module, ranks) for name, module in models.items()}
        trees = {name: plain_record(part, ranks.size > 1) for name, part in parts.items()}
        if split_files.split_arrays([weights, trees]):
            self._writers = ranks
        windows = {
            name: kept_on_rank(trees.pop(name), ranks) if self._writers else trees.pop(name)
            for name, part in parts.items()
            if isinstance(part, GradientsAccumulator) and not split_files.split_arrays(trees[name])
        }
        own = {
            "random": random_state(),
            "gradients": windows,
            "running": {name: running_record(module) for name, module in models.items()},
        }
        self._tree: dict[str, Any] = {
            "kind": "training",
            "models": weights,
            "parts": trees,
            "ranks": [own if at == ranks.rank else x for at, x in enumerate(ranks.gather(own))],
            "data": recorder.loads(recorder.dumps(data)),  # a copy, and known to be plain
        }
        self._check_parameters("record", list(models.values()))  # or it could not be restored

    @property
    def data(self) -> Any:
        """The plain data that was given."""
        return self._tree["data"]

    @property
    def model(self) -> Any:
        """The `ModuleRecord`, or a dict of them: to load the weights alone."""
        records = {name: ModuleRecord.from_tree(x) for name, x in self._tree["models"].items()}
        return records.get(_ONLY, records)

    def to_tree(self) -> dict[str, Any]:
        """The record as plain data."""
        return dict(self._tree)

    @staticmethod
    def from_tree(tree: Any) -> TrainingRecord:
        """The record in a plain tree."""
        tree = tree_of(tree, "training")
        kinds = {"models": Mapping, "parts": Mapping, "ranks": list}
        fields = {name: field_of(tree, name, kind) for name, kind in kinds.items()}
        if not fields["ranks"]:
            raise RecorderError("the record has no rank")
        for rank in fields["ranks"]:
            check_same("models", field_of(rank, "running", Mapping), fields["models"])
            windows = field_of(rank, "gradients", Mapping)
            check_same("accumulators", windows, fields["ranks"][0]["gradients"])
            try:
                Stream.from_tree(rank.get("random"))
            except ValueError as error:
                raise RecorderError(str(error)) from None
        record = object.__new__(TrainingRecord)
        record._tree = {"kind": "training", **fields, "data": tree.get("data")}
        return record

    def save_file(self, path: FilePath) -> None:
        """Write the record atomically. A sharded one also has a folder of parts beside `path`."""
        warn_if_misnamed(path, is_module=False)
        if self._writers:
            split_files.save(self._tree, path, self._writers)
        else:
            MsgpackRecorder().save(self, path)
            split_files.remove_old_parts(path)

    @staticmethod
    def load_file(path: FilePath) -> TrainingRecord:
        """Read and verify a file. Of a sharded one's parts, `restore` reads what it needs."""
        return TrainingRecord._load(path, Ranks(None))

    @staticmethod
    def _load(path: FilePath, ranks: Ranks) -> TrainingRecord:
        tree = split_files.load(path, ranks)
        with attempting(f"load {os.fspath(path)!r}"):
            return TrainingRecord.from_tree(tree)

    @must_use
    def restore(
        self, model: Models, /, *, collective: Collective | None = None, **parts: Any
    ) -> Models:
        """The model with the saved weights. The parts and the random stream change in place.

        Give the same names as were saved. After an error nothing has changed.
        """
        models, parts, ranks = _named(model), _checked(parts), Ranks(collective)
        saved, trees = self._tree["ranks"], dict(self._tree["parts"])
        # A rank that the saved run lacked starts from rank 0, on a random lane of its own.
        first = saved[0]["random"]
        newcomer = saved[0] | {"random": first | {"lane": f"{first['lane']}/{ranks.rank}"}}
        own = saved[ranks.rank] if ranks.rank < len(saved) else newcomer
        with attempting("restore the run"):
            labels = (
                [name or "(one model)" for name in names] for names in (own["running"], models)
            )
            check_same("models", *labels)
            check_same("parts", [*trees, *own["gradients"]], parts)
            loaded = {
                name: with_running(
                    module.load_record(self._tree["models"][name]),
                    field_of(own["running"], name, dict),
                )
                for name, module in models.items()
            }
        self._check_parameters("restore", list(loaded.values()))
        for name, part in parts.items():
            if name in own["gradients"]:
                windows = [rank["gradients"][name] for rank in saved]
            elif isinstance(part, GradientsAccumulator) and kind_of(trees[name]) == "gradients":
                windows = [trees[name]] * len(saved)
            else:
                continue
            with attempting(f"restore {name!r}"):
                trees[name] = window_for(windows, ranks, list(loaded.values()))
        _load_all(parts, trees, list(models.values()), list(loaded.values()))
        set_random_state(own["random"])
        return cast(Models, loaded.get(_ONLY, loaded))

    def _check_parameters(self, action: str, models: list[Module]) -> None:
        for trees in (self._tree["parts"], *(rank["gradients"] for rank in self._tree["ranks"])):
            for name, tree in trees.items():
                with attempting(f"{action} {name!r}"):
                    check_parameters(tree, models)


def _weights(module: Module, ranks: Ranks) -> dict[str, Any]:
    is_split = ranks.size > 1 and bool(cuts_of(module))
    return (record_of(module, False, is_split) if is_split else module.into_record()).to_tree()


def _named(model: Any) -> dict[str, Module]:
    models = dict(model) if isinstance(model, Mapping) else {_ONLY: model}
    has_names = not isinstance(model, Mapping) or all(x and isinstance(x, str) for x in models)
    if not (models and has_names and all(isinstance(x, Module) for x in models.values())):
        raise TypeError(
            f"TrainingRecord: needs a Module or a dict of named ones, got a {type(model).__name__}"
        )
    return models


def _checked(parts: dict[str, Any]) -> dict[str, Any]:
    for name, part in parts.items():
        if isinstance(part, Module) or not hasattr(part, "to_record"):
            raise TypeError(
                f"TrainingRecord: {name} is a {type(part).__name__}, which has no to_record. "
                "Pass several models as one dict, and plain values in data="
            )
    return parts


def _load_all(
    parts: dict[str, Any], trees: dict[str, Any], old: list[Module], new: list[Module]
) -> None:
    """Load every part. If one fails, put back those before it."""
    before, done = {name: plain_record(part, True) for name, part in parts.items()}, []
    for name, tree in before.items():
        with attempting(f"restore {name!r}"):
            if kind_of(trees[name]) != kind_of(tree):
                raise RecorderError(
                    f"it is {kind_of(tree)!r}, but {kind_of(trees[name])!r} was saved"
                )
            if kind_of(tree) == "optimizer":
                both = trees[name], tree
                options = (
                    [key for key in _OPTIONS if field_of(x, key, Mapping, None)] for x in both
                )
                check_same("options of init", *options)
    try:
        for name, part in parts.items():
            with attempting(f"restore {name!r}"):
                load_part(part, trees[name], new)
            done.append(name)
    except BaseException:
        for name in reversed(done):
            if isinstance(parts[name], LBFGS):  # its old history need not fit these models
                parts[name].load_record(before[name])
            else:
                load_part(parts[name], before[name], old)
        raise
