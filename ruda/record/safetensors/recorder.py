"""Modules in safetensors files, single or sharded."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal

import numpy as np

from ruda.memory import with_room
from ruda.record import formats, modules
from ruda.record.arrays import StoredArray
from ruda.record.errors import RecorderError, attempting, brief, expect, warn
from ruda.record.files import open_regular, replacing
from ruda.record.paths import FilePath, expanded, located
from ruda.record.plain import PRECISIONS, Precision, prepare
from ruda.record.safetensors import library, reader, shards
from ruda.record.safetensors.names import NameTable, NewNames, Rename, check_rename, renamed
from ruda.settings import COUNT, Checked

_DEFAULT_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class SafetensorsRecorder(Checked):
    """Saves and loads the parameters of a module as safetensors.

    A path that ends in ".index.json" is saved as an index with shards beside it.

    Args:
        precision: "full" keeps every dtype. "half", "bfloat16" and "double" convert the floats.
        layout: whose names and axis order the file has. By default ruda's is saved, and a load
            goes by the file's metadata: PyTorch's for "format": "pt", otherwise ruda's.
        rename: regular expressions and their replacements, applied in order to each name that
            is loaded or saved. A match must start and end at a dot or at an end of the name.
            A rule for "^" adds a prefix, and one for "$" a suffix. Or a function from each name
            to the new one, or to None to leave that tensor out.
        name_table: in place of `rename`, one table for loading and saving. It maps the start of a
            name in the file to that in the module, or to None to leave it out. A `*` stands for
            any text without a dot, such as a layer's number. The longest entry that fits counts.
        max_shard_bytes: the most tensor data in one shard, 5 GB by default. A larger tensor
            gets a shard to itself.
    """

    precision: Annotated[Precision, PRECISIONS] = "full"
    _: KW_ONLY
    layout: Annotated[Literal["ruda", "burn", "pytorch"] | None, (None, *modules.LAYOUTS)] = None
    rename: Rename = field(default_factory=dict, hash=False)
    max_shard_bytes: Annotated[int | None, COUNT] = None
    name_table: Mapping[str, str | None] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rename(self.rename)
        if self.name_table is not None:
            NameTable(self.name_table)
            if self.rename:
                raise ValueError("SafetensorsRecorder: give name_table or rename, not both")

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
        with self._opened(path) as tree:
            return _read_arrays(tree)

    @contextmanager
    def _opened(self, path: FilePath) -> Iterator[dict[str, Any]]:
        """The tree with a `DeferredArray` for each array, which can be read inside the block."""
        action = f"load {os.fspath(path)!r}"
        with ExitStack() as stack:
            with attempting(action):
                file = stack.enter_context(open_regular(place := located(path)))
                head = file.peek()[: formats.HEAD_SIZE]
                formats.refuse_other(head, "safetensors")
                if formats.is_index(head):
                    contents = shards.read_sharded(place.parent, file.read())
                else:
                    opener = reader.unchanged(file, lambda: nullcontext(file), action)
                    contents = reader.read_header(file, opener)
                tree = self._to_tree(*contents)
            yield tree

    def dumps(self, record: object) -> bytes:
        """The bytes of a single file."""
        with attempting("encode the record"):
            return library.encode(*self._flatten(record))

    @with_room
    def loads(self, data: bytes) -> Any:
        """The module tree in the bytes of a single file."""
        with attempting("decode the record"):
            file = io.BytesIO(bytes(data))
            return _read_arrays(self._to_tree(*reader.read_header(file, lambda: nullcontext(file))))

    def _flatten(self, record: object) -> tuple[dict[str, StoredArray], dict[str, str]]:
        tree = prepare(record, self.precision, self.layout or "ruda")
        if modules.kind_of(tree) != "module":
            raise RecorderError("safetensors holds only a module; use MsgpackRecorder")
        layout, params, ties = modules.module_parts(tree)
        self._check_layout(layout)
        params, ties = _with_names(params, ties, self._for_file([*params, *ties]))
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

    def _to_tree(
        self, tensors: dict[str, reader.StoredTensor], metadata: dict[str, Any]
    ) -> dict[str, Any]:
        layout: str = self.layout or ("pytorch" if metadata.get("format") == "pt" else "ruda")
        ours: dict[str, Any] = {}
        ids: dict[str, Any] = {}
        ties: dict[str, str] = {}
        if "ruda" in metadata:
            what = "ruda's metadata"
            ours = reader.parse_json(expect(metadata["ruda"], str, what), what)
            layout = modules.check_layout(ours.get("layout"))
            self._check_layout(layout)
            ids = expect(ours.get("ids"), dict, f"the ids in {what}")
            ties = modules.check_ties(ours.get("ties"), tensors)
        # The library sorts tensors, and the ids have the module's order.
        params: dict[str, dict[str, Any]] = {
            name: {"id": modules.check_id(ids.get(name)), "value": tensors[name]}
            for name in ids | tensors
            if name in tensors
        }
        modules.add_settings(params, ours)
        params, ties = _with_names(params, ties, self._for_module([*params, *ties]))
        for param in params.values():
            param["value"] = param["value"].deferred()
        if self.layout is None and "ruda" not in metadata and layout == "ruda":
            _warn_of_square_weights(params)
        return modules.module_tree(layout, params, ties)

    def _check_layout(self, layout: str) -> None:
        if self.layout not in (None, layout):
            raise RecorderError(
                f"it has the layout {layout!r}, not {self.layout!r}; only a module can convert "
                "between layouts, so leave layout= out or pass the module itself"
            )

    def _for_file(self, names: list[str]) -> NewNames:
        return (
            NameTable(self.name_table).for_file(names)
            if self.name_table
            else renamed(self.rename, names)
        )

    def _for_module(self, names: list[str]) -> NewNames:
        if self.name_table:
            return NameTable(self.name_table).for_module(names)
        return renamed(self.rename, names)


def _read_arrays(tree: dict[str, Any]) -> dict[str, Any]:
    for param in tree["params"].values():
        param["value"] = np.asarray(param["value"])
    return tree


def _with_names(
    params: dict[str, Any], ties: dict[str, str], names: NewNames
) -> tuple[dict[str, Any], dict[str, str]]:
    """Where the first place of a tie is left out, the next one holds the value."""
    new_params: dict[str, Any] = {}
    new_ties: dict[str, str] = {}
    holders: dict[str, str] = {}
    for old, new in names.items():
        first = ties.get(old, old)
        if holders.setdefault(first, new) == new:
            new_params[new] = params[first]
        else:
            new_ties[new] = holders[first]
    return new_params, new_ties


def _warn_of_square_weights(params: dict[str, Any]) -> None:
    """Any other matrix in the wrong layout fails to fit its layer. A square one would load."""
    shapes = {name: x["value"].shape for name, x in params.items() if name.endswith("weight")}
    if square := [name for name, x in shapes.items() if len(x) == 2 and x[0] == x[1] > 1]:
        warn(
            f"the safetensors file does not state its layout, and the weights {brief(square)} are "
            "square, so a Linear from PyTorch would be loaded transposed. Read it with "
            'SafetensorsRecorder(layout="pytorch"), or with layout="ruda" if they are [in, out]'
        )
