"""Modules in safetensors files, single or sharded."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from ruda.record import formats, modules
from ruda.record.arrays import Array, StoredArray
from ruda.record.errors import RecorderError, attempting, brief, expect
from ruda.record.files import FilePath, open_regular, replacing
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
            self._renamed([""])
        except (re.error, IndexError) as error:
            raise ValueError(f"rename has an invalid rule ({error}): {self.rename!r}") from None

    def save(self, record: object, path: FilePath) -> None:
        """Write a module. On failure, `path` and its shards are as they were."""
        with attempting(f"save {os.fspath(path)!r}"):
            tensors, metadata = self._flatten(record)
            if os.fspath(path).endswith(shards.INDEX_SUFFIX):
                size = self.max_shard_bytes or _DEFAULT_SHARD_BYTES
                shards.write_sharded(Path(path), tensors, metadata, size)
            elif self.max_shard_bytes is not None:
                raise RecorderError('shards need an index; use "model.safetensors.index.json"')
            else:
                with replacing(path) as temporary:
                    library.write(tensors, metadata, temporary)

    def load(self, path: FilePath) -> Any:
        """The module tree in a safetensors file, or in the shards of an index."""
        with attempting(f"load {os.fspath(path)!r}"), open_regular(path) as file:
            if formats.is_index(file.peek()[: formats.HEAD_SIZE]):
                return self._to_tree(*shards.read_sharded(Path(path).parent, file.read()))
            return self._to_tree(*library.decode(file.read()))

    def dumps(self, record: object) -> bytes:
        """The bytes of a single file."""
        with attempting("encode the record"):
            return library.encode(*self._flatten(record))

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
        metadata = {"ruda": json.dumps({"layout": layout, "ids": ids, "ties": ties})}
        if layout == "pytorch":
            metadata["format"] = "pt"
        return {name: param["value"] for name, param in params.items()}, metadata

    def _to_tree(self, tensors: dict[str, Array], metadata: dict[str, Any]) -> dict[str, Any]:
        layout: str = self.layout or ("pytorch" if metadata.get("format") == "pt" else "ruda")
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
        return modules.module_tree(layout, *self._rename(params, ties))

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

    def _renamed(self, names: Iterable[str]) -> dict[str, str]:
        sources: dict[str, str] = {}
        for old in names:
            new = old
            for pattern, replacement in self.rename.items():
                # Whole components only, so that a rule for "gamma" spares "gamma_scale".
                bounded = rf"(?:(?<![^.])|(?=\.))(?:{pattern})(?:(?![^.])|(?<=\.))"
                new = re.sub(bounded, replacement, new)
            if sources.setdefault(new, old) != old:
                raise RecorderError(
                    f"rename turns both {brief(sources[new])} and {brief(old)} into {brief(new)}; "
                    "make its patterns narrower"
                )
        return {old: new for new, old in sources.items()}
