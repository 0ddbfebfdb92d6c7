"""Modules in safetensors files, single or sharded."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

from ruda.memory import with_room
from ruda.record import formats, modules
from ruda.record.arrays import Array, StoredArray
from ruda.record.errors import RecorderError, attempting, brief, expect, warn
from ruda.record.files import open_regular, replacing
from ruda.record.paths import FilePath, expanded, located
from ruda.record.plain import PRECISIONS, Precision, prepare
from ruda.record.safetensors import library, shards
from ruda.settings import COUNT, Checked

_DEFAULT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class SafetensorsRecorder(Checked):
    """Saves and loads the parameters of a module as safetensors.

    A path that ends in ".index.json" is saved as an index with shards beside it.

    Args:
        precision: "full" keeps every dtype. "half" and "double" convert the floats.
        layout: whose names and axis order the file has. By default ruda's is saved, and a load
            goes by the file's metadata: PyTorch's for "format": "pt", otherwise ruda's.
        rename: regular expressions and their replacements, applied in order to each name that
            is loaded or saved. A match must start and end at a dot or at an end of the name.
            A rule for "^" adds a prefix, and one for "$" a suffix.
        max_shard_bytes: the most tensor data in one shard, 5 GB by default. A larger tensor
            gets a shard to itself.
    """

    precision: Annotated[Precision, PRECISIONS] = "full"
    _: KW_ONLY
    layout: Annotated[Literal["ruda", "burn", "pytorch"] | None, (None, *modules.LAYOUTS)] = None
    rename: Mapping[str, str] = field(default_factory=dict, hash=False)
    max_shard_bytes: Annotated[int | None, COUNT] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rename, Mapping):
            raise TypeError(f"rename must map patterns to replacements, not {self.rename!r}")
        try:
            for pattern, replacement in self.rename.items():
                _substitute(pattern, replacement, "")
        except (re.error, IndexError) as error:
            raise ValueError(f"rename has an invalid rule ({error}): {self.rename!r}") from None

    def save(self, record: object, path: FilePath) -> None:
        """Write a module. On failure, `path` and its shards are as they were."""
        with attempting(f"save {os.fspath(path)!r}"):
            tensors, metadata = self._flatten(record)
            if os.fspath(path).endswith(shards.INDEX_SUFFIX):
                size = self.max_shard_bytes or _DEFAULT_SHARD_BYTES
                shards.write_sharded(expanded(path), tensors, metadata, size)
            elif self.max_shard_bytes is not None:
                raise RecorderError('shards need an index; use "model.safetensors.index.json"')
            else:
                with replacing(path) as temporary:
                    library.write(tensors, metadata, temporary)

    @with_room
    def load(self, path: FilePath) -> Any:
        """The module tree in a safetensors file, or in the shards of an index."""
        with attempting(f"load {os.fspath(path)!r}"), open_regular(place := located(path)) as file:
            head = file.peek()[: formats.HEAD_SIZE]
            formats.refuse_other(head, "safetensors")
            if formats.is_index(head):
                return self._to_tree(*shards.read_sharded(place.parent, file.read()))
            return self._to_tree(*library.decode(file.read()))

    def dumps(self, record: object) -> bytes:
        """The bytes of a single file."""
        with attempting("encode the record"):
            return library.encode(*self._flatten(record))

    @with_room
    def loads(self, data: bytes) -> Any:
        """The module tree in the bytes of a single file."""
        with attempting("decode the record"):
            return self._to_tree(*library.decode(bytes(data)))

    def _flatten(self, record: object) -> tuple[dict[str, StoredArray], dict[str, str]]:
        tree = prepare(record, self.precision, self.layout or "ruda")
        if modules.kind_of(tree) != "module":
            raise RecorderError("safetensors holds only a module; use MsgpackRecorder")
        layout, params, ties = modules.module_parts(tree)
        self._check_layout(layout)
        params, ties = self._rename(params, ties)
        if "__metadata__" in params:
            raise RecorderError("safetensors reserves the name '__metadata__'; rename it")
        ids = {name: param.get("id") for name, param in params.items()}
        ours = {"layout": layout, "ids": ids, "ties": ties}
        if settings := modules.settings_of(params):
            ours["settings"] = settings
        metadata = {"ruda": json.dumps(ours)}
        if layout == "pytorch":
            metadata["format"] = "pt"
        return {name: param["value"] for name, param in params.items()}, metadata

    def _to_tree(self, tensors: dict[str, Array], metadata: dict[str, Any]) -> dict[str, Any]:
        layout: str = self.layout or ("pytorch" if metadata.get("format") == "pt" else "ruda")
        ours: dict[str, Any] = {}
        ids: dict[str, Any] = {}
        ties: dict[str, str] = {}
        if "ruda" in metadata:
            what = "ruda's metadata"
            ours = library.parse_json(expect(metadata["ruda"], str, what), what)
            layout = modules.check_layout(ours.get("layout"))
            self._check_layout(layout)
            ids = expect(ours.get("ids"), dict, f"the ids in {what}")
            ties = modules.check_ties(ours.get("ties"), tensors)
        # The library sorts tensors, and the ids have the module's order.
        params = {
            name: {"id": modules.check_id(ids.get(name)), "value": tensors[name]}
            for name in ids | tensors
            if name in tensors
        }
        modules.add_settings(params, ours)
        params, ties = self._rename(params, ties)
        if self.layout is None and "ruda" not in metadata and layout == "ruda":
            _warn_of_square_weights(params)
        return modules.module_tree(layout, params, ties)

    def _check_layout(self, layout: str) -> None:
        if self.layout not in (None, layout):
            raise RecorderError(
                f"it has the layout {layout!r}, not {self.layout!r}; only a module can convert "
                "between layouts, so leave layout= out or pass the module itself"
            )

    def _rename(
        self, params: dict[str, Any], ties: dict[str, str]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        names = self._renamed([*params, *ties])
        return (
            {names[path]: param for path, param in params.items()},
            {names[alias]: names[first] for alias, first in ties.items()},
        )

    def _renamed(self, names: list[str]) -> dict[str, str]:
        renamed = names
        for pattern, replacement in self.rename.items():
            results = [_substitute(pattern, replacement, name) for name in renamed]
            if not any(count for _, count in results):
                warn(
                    f"rename: the rule {pattern!r} matches none of the names {brief(renamed)}; "
                    "correct or remove it. A match must start and end at a dot or at an end of "
                    "the name, and sees the names as the earlier rules left them"
                )
            renamed = [name for name, _ in results]
        sources: dict[str, str] = {}
        for old, new in zip(names, renamed):
            if sources.setdefault(new, old) != old:
                raise RecorderError(
                    f"rename turns both {brief(sources[new])} and {brief(old)} into {brief(new)}; "
                    "make its patterns narrower"
                )
        return dict(zip(names, renamed))


def _substitute(pattern: str, replacement: str, name: str) -> tuple[str, int]:
    """The name after one rule, and the number of matches."""
    # Whole components only, so that a rule for "gamma" spares "gamma_scale".
    bounded = rf"(?:(?<![^.])|(?=\.))(?:{pattern})(?:(?![^.])|(?<=\.))"
    result, count = re.subn(bounded, replacement, name)
    if count:
        return result, count
    # The empty match at an end comes second, or "(.*)" would match each name twice.
    return re.subn(rf"(?:^|\Z)(?:{pattern})(?:^|\Z)", replacement, name, count=1)


def _warn_of_square_weights(params: dict[str, Any]) -> None:
    """Any other matrix in the wrong layout fails to fit its layer. A square one would load."""
    shapes = {name: x["value"].shape for name, x in params.items() if name.endswith("weight")}
    if square := [name for name, x in shapes.items() if len(x) == 2 and x[0] == x[1] > 1]:
        warn(
            f"the safetensors file does not state its layout, and the weights {brief(square)} are "
            "square, so a Linear from PyTorch would be loaded transposed. Read it with "
            'SafetensorsRecorder(layout="pytorch"), or with layout="ruda" if they are [in, out]'
        )
