"""A module's record, and how one is checked and loaded."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from sys import getrefcount
from typing import Any, NamedTuple

import numpy as np

from ..record import MsgpackRecorder, RecorderError
from ..record.burn.activations import check_activations
from ..record.deferred import DeferredArray, are_identical
from ..record.errors import warn
from ..record.formats import warn_if_misnamed
from ..record.modules import LAYOUTS, check_settings, kind_of
from ..record.paths import FilePath
from ..record.plain import field_of, tree_of
from ..record.split import ARRAYS
from ..tensor import Tensor
from ..tensor.partial import on_host
from ..tensor.protocol import Array
from ..tensor.references import ONE_HOLDER
from .loading import LoadError, fitted
from .param import Param, ParamId, RunningState, held_by
from .walker import Branch, Layout, flatten, join

# The names of LoRA's matrices, in ruda's layout and in PyTorch's.
_ADAPTER = re.compile(r"(^|\.)lora_(embedding_)?[ab](\.|$)", re.IGNORECASE)
_VALUES = (*ARRAYS, DeferredArray)


@dataclass(frozen=True)
class ForeignLayout:
    """How another framework stores one layer's fields.

    `rename` maps own names to foreign ones, and the fields in `transpose` have their axes
    reversed there. `constants` are foreign entries without a counterpart: they are ignored when
    read, and written to Burn's files with the given value.
    """

    rename: Mapping[str, str] = field(default_factory=dict)
    transpose: Sequence[str] = ()
    constants: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadReport:
    """What `load_partial` left out, by path. `misshapen` also has wrong dtypes, with the reason."""

    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, str]

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    def __str__(self) -> str:
        wrong = [f"{path} {reason}" for path, reason in self.misshapen.items()]
        parts = {"missing": self.missing, "unexpected": self.unexpected, "misshapen": wrong}
        listed = (f"{name}: {abridged(paths)}" for name, paths in parts.items() if paths)
        text = "; ".join(listed) or "everything was loaded"
        if any(map(_ADAPTER.search, self.unexpected)):
            text += (
                "; the record has LoRA adapters that the module lacks, so first call "
                "model = model.map(nn.Lora(...)) with the rank, alpha and targets of their training"
            )
        if any(path.endswith("weight.codes") for path in [*self.unexpected, *self.misshapen]):
            text += (
                "; the record has quantized weights, so first call model = "
                "model.map(nn.Quantize(...)) with the bits, group_size and targets that made them"
            )
        elif any(path.endswith("weight.codes") for path in self.missing):
            text += "; load weights in floats before you quantize the module"
        return text


def abridged(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def parse_id(text: Any) -> ParamId:
    try:
        return ParamId.parse(text)
    except ValueError as error:
        raise RecorderError(str(error)) from None


class _Entry(NamedTuple):
    id: ParamId | None
    value: Any  # an array, which may be split or deferred
    settings: Mapping[str, float] = {}  # those of its layer, on which its meaning depends


class ModuleRecord(Mapping[str, Array]):
    """The parameters and running state of a module, as arrays by dotted path."""

    # Those of a file of Burn's, whose paths name the variants of its enums.
    _constants: Mapping[str, object] = {}

    def __init__(
        self, entries: dict[str, _Entry], layout: str = "ruda", source: Layout | None = None
    ) -> None:
        # Tied paths share one entry. `source` knows the layers, for foreign layouts.
        self._entries, self._layout, self._source = entries, layout, source

    def __getitem__(self, path: str) -> Array:
        return np.asarray(self._entries[path].value)

    def __contains__(self, path: object) -> bool:
        return path in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"ModuleRecord({abridged(list(self))})"

    def to_tree(self) -> dict[str, Any]:
        """The record as plain data."""
        params: dict[str, dict[str, object]] = {}
        ties: dict[str, str] = {}
        first_paths: dict[int, str] = {}
        for path, entry in self._entries.items():
            if first_paths.setdefault(id(entry), path) != path:
                ties[path] = first_paths[id(entry)]
            else:
                params[path] = {
                    "id": None if entry.id is None else str(entry.id),
                    "value": entry.value,
                }
                if entry.settings:
                    params[path]["settings"] = dict(entry.settings)
        tree = {"kind": "module", "layout": self._layout, "params": params, "ties": ties}
        return tree | {"constants": dict(self._constants)} if self._constants else tree

    def to_foreign_tree(self, layout: str) -> dict[str, Any]:
        """The record as plain data in the layout "burn" or "pytorch"."""
        if self._source is None or layout == self._layout:
            return self.to_tree()
        names, constants = _translate(self._source, layout)
        entries = {}
        for path, entry in self._entries.items():
            name, is_transposed = names[path]
            entries[name] = entry._replace(value=entry.value.T) if is_transposed else entry
        tree = ModuleRecord(entries, layout).to_tree()
        return tree | {"constants": constants} if layout == "burn" else tree

    @staticmethod
    def from_tree(tree: Any) -> ModuleRecord:
        """The record in a plain tree, as a recorder returns it, or the model of a checkpoint."""
        if isinstance(tree, ModuleRecord):
            return tree
        tree = tree.to_tree() if hasattr(tree, "to_tree") else tree
        tree = tree_of(_only_model(tree) if kind_of(tree) == "training" else tree, "module")
        params, ties, layout = tree.get("params"), tree.get("ties", {}), tree.get("layout", "ruda")
        if not isinstance(params, Mapping) or not isinstance(ties, Mapping):
            raise RecorderError("a module's record needs the dicts 'params' and 'ties'")
        if not isinstance(layout, str) or layout not in LAYOUTS:
            raise RecorderError(f"a module's record has the unknown layout {layout!r}")
        entries = {}
        for path, param in params.items():
            if not isinstance(param, Mapping) or not isinstance(param.get("value"), _VALUES):
                raise RecorderError(f"the record of {path!r} has no array as its 'value'")
            saved_id = None if param.get("id") is None else parse_id(param["id"])
            settings = check_settings(param.get("settings", {}))
            entries[str(path)] = _Entry(saved_id, param["value"], settings)
        for alias, first in ties.items():
            if not isinstance(first, str) or first not in params:
                raise RecorderError(f"{alias!r} is tied to {first!r}, which is not in the record")
            entries[str(alias)] = entries[first]
        record = ModuleRecord(entries, layout)
        record._constants = field_of(tree, "constants", Mapping, None) or {}
        return record


def own_record(source: Any) -> ModuleRecord:
    """A record or tree as a new record of the same arrays, for `fit` to empty.

    Its entries are new too, so that an array which another record has is seen to have two holders.
    """
    record = copy.copy(ModuleRecord.from_tree(source))
    own = {id(entry): _Entry(*entry) for entry in record._entries.values()}
    record._entries = {path: own[id(entry)] for path, entry in record._entries.items()}
    return record


def _only_model(checkpoint: Mapping[str, Any]) -> Any:
    models = field_of(checkpoint, "models", Mapping)
    if len(models) != 1:
        raise RecorderError(
            f"the checkpoint has the models {list(models)}; choose one, as in "
            "model.load_record(TrainingRecord.load_file(path).model[name])"
        )
    return next(iter(models.values()))


def record_of(module: Any, trainable_only: bool, is_split: bool = False) -> ModuleRecord:
    """With `is_split`, sharded weights stay on their ranks."""
    layout, leaves = flatten(module)
    entries: dict[str, _Entry] = {}
    settings = _settings(layout, leaves)
    for at, (leaf, paths) in enumerate(zip(leaves, layout.places)):
        is_param = type(leaf) is Param
        if (is_param and leaf.is_trainable) or not (trainable_only or type(leaf) is Tensor):
            save = leaf._mapper.save if is_param else None
            value = on_host(save(leaf.value.detach()) if save else held_by(leaf), is_split)
            entries |= dict.fromkeys(paths, _Entry(leaf.id, value, settings.get(at, {})))
    if trainable_only and not entries:
        warn(
            "into_record(trainable_only=True) is empty, since no parameter is trainable; "
            "leave the option out, or unfreeze some with require_grad()"
        )
    return ModuleRecord(entries, source=layout)


def save(record: ModuleRecord, path: FilePath, recorder: Any) -> None:
    """The work of `Module.save_file`."""
    if recorder is None:
        warn_if_misnamed(path, is_module=True)
    (recorder or MsgpackRecorder()).save(record, path)


def _settings(layout: Layout, leaves: Sequence[Any]) -> dict[int, Mapping[str, float]]:
    """For each leaf that has any, the settings that its layer's `_recorded_settings` names."""
    settings = {}
    for _, branch in layout.root.walk():
        if isinstance(branch, Branch) and hasattr(branch.kind, "_recorded_settings"):
            by_field = branch.build(leaves)._recorded_settings()
            for key, child in branch.children:
                if isinstance(child, int) and key in by_field:
                    settings[child] = by_field[key]
    return settings


def _translate(layout: Layout, style: str) -> tuple[dict[str, tuple[str, bool]], dict[str, Any]]:
    """For each path its foreign name and whether it is transposed, and the foreign constants."""
    names: dict[str, tuple[str, bool]] = {}
    constants: dict[str, Any] = {}
    placeholders = [None] * len(layout.places)

    def descend(branch: Branch, path: str, foreign: str) -> None:
        form = ForeignLayout()
        if branch.is_module and style != "ruda":
            form = branch.build(placeholders).foreign_layout(style)
            _check_transposed(form, branch, style)
            fields = {key for key in branch.items if key != "training" and key[0] != "_"}
            fields -= {k for k, x in branch.children if isinstance(x, int) or x.unchanging is None}
            fields -= {name.partition(".")[0] for name in form.constants}  # such as "act.Relu"
            # Burn keeps a nil for each field that has no parameters.
            nils = dict.fromkeys(sorted(fields) if style == "burn" else ())
            constants.update({join(foreign, k): v for k, v in (nils | {**form.constants}).items()})
        for key, child in branch.children:
            name = join(foreign, form.rename.get(key, key))
            if isinstance(child, int):
                names[join(path, key)] = name, key in form.transpose
            elif child.unchanging is None:
                descend(child, join(path, key), name)

    descend(layout.root, "", "")
    return names, constants


def _check_transposed(form: ForeignLayout, branch: Branch, style: str) -> None:
    """Warn of a misspelt field. If it is square, nothing else would show that it was left out."""
    for name in [form.transpose] if isinstance(form.transpose, str) else form.transpose:
        if name not in branch.items:
            warn(
                f"{branch.name}.foreign_layout({style!r}) transposes {name!r}, which is not a "
                "field of the layer; `transpose` takes the layer's own names"
            )


def load(module: Any, record: ModuleRecord, keep_ids: bool) -> tuple[Any, LoadReport]:
    """`fit`, with a warning where the report is too easily left unread."""
    result, report = fit(module, record, keep_ids)
    layout = flatten(module)[0]
    left_out = len(report.missing) + len(report.misshapen)
    if report and left_out == len(layout.params) + len(layout.states):
        warn(f"nothing of the record fits {type(module).__name__}: {report}")
    elif any(map(_ADAPTER.search, [*report.unexpected, *report.misshapen])):
        warn(f"LoRA adapters were left out: {report}")
    return result, report


def fit(module: Any, record: ModuleRecord, keep_ids: bool) -> tuple[Any, LoadReport]:
    """The module with all that fits loaded, and what did not fit.

    Each array is taken out of `record` as it is loaded, which frees it if nobody else holds it.
    """
    layout, leaves = flatten(module)
    names, constants = _translate(layout, record._layout)
    if record._layout == "burn":
        check_activations(module, map(str, (*record, *record._constants)))
    report, unclaimed = LoadReport([], [], {}), record._entries
    saved_settings = {name: entry.settings for name, entry in unclaimed.items()}
    private = {name for name, entry in unclaimed.items() if getrefcount(entry.value) == ONE_HOLDER}
    loaded: dict[int, tuple[ParamId | None, Tensor]] = {}
    sources: dict[int, str] = {}
    for at in sorted(layout.params + layout.states):
        found = []
        for name, is_transposed in map(names.__getitem__, layout.places[at]):
            if entry := unclaimed.pop(name, None):
                found.append((name, entry.id, entry.value.T if is_transposed else entry.value))
        if not found:
            report.missing.append(names[layout.path(at)][0])
            continue
        name, saved_id, array = found[0]
        for other, _, value in found[1:]:
            if not are_identical(value, array):
                raise RecorderError(f"{name} and {other} are tied here, but differ in the record")
        try:
            loaded[at] = saved_id, fitted(leaves[at], array, name in private)
            sources[at] = name
        except LoadError as reason:
            report.misshapen[name] = str(reason)
    report.unexpected.extend(name for name in unclaimed if name not in constants)
    _check_settings(saved_settings, sources, _settings(layout, leaves))

    result = [leaf.map(lambda x: x) if type(leaf) is RunningState else leaf for leaf in leaves]
    taken = {leaves[at].id for at in layout.params + layout.states if at not in loaded}
    for at, (saved_id, tensor) in loaded.items():
        # An id is adopted only once, since two leaves with one id would be a tie.
        wanted = [id for id in (saved_id, leaves[at].id) if id is not None and id not in taken]
        new_id = wanted[0] if wanted and keep_ids else ParamId()
        taken.add(new_id)
        result[at] = leaves[at]._with_stored(tensor)._with_id(new_id)
    return layout.build(result), report


def _check_settings(
    recorded: dict[str, Mapping[str, float]],
    sources: dict[int, str],
    own: dict[int, Mapping[str, float]],
) -> None:
    """Warn if a leaf is loaded from a path that was saved under other settings of its layer."""
    differences: dict[tuple[str, float, float], list[str]] = {}
    for at, path in sources.items():
        for name, saved in recorded[path].items():
            if not math.isclose(here := own.get(at, {}).get(name, saved), saved):
                differences.setdefault((name, saved, here), []).append(path)
    for (name, saved, here), paths in differences.items():
        warn(
            f"{abridged(paths, 2)} were saved with {name}={saved:.9g}, but the module has "
            f"{name}={here:.9g}, so its outputs will differ; build it with {name}={saved:.9g}"
        )
