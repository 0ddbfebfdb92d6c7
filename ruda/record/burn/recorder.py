"""Burn's named msgpack files, plain or gzipped."""

import gzip
import io
import os
import zlib
from dataclasses import dataclass
from typing import Annotated, Any

import msgpack

from ruda.memory import with_room
from ruda.record import formats
from ruda.record.arrays import StoredArray
from ruda.record.burn.modules import read_module, write_module
from ruda.record.burn.optimizers import is_optimizer, read_optimizer, write_optimizer
from ruda.record.errors import RESTORE, RecorderError, attempting
from ruda.record.files import open_regular, replacing
from ruda.record.modules import kind_of, settings_of
from ruda.record.packing import bin_header, unpack
from ruda.record.paths import FilePath, located
from ruda.record.plain import PRECISIONS, Precision, prepare
from ruda.settings import Checked

_ELEMENT_TYPES = {
    "full": ("f32", "i32"),
    "half": ("half::binary16::f16", "i16"),
    "double": ("f64", "i64"),
}
_CHUNK_SIZE = 2**20
_MAX_CONTAINERS = 2**19
_MAX_EXPANSION, _ALWAYS_EXPANDED = 100, 2**22


@dataclass(frozen=True)
class BurnRecorder(Checked):
    """Reads the modules and optimizers of Burn 0.13 to 0.21, and writes those of 0.21.

    Args:
        precision: "full" keeps every dtype. "half", "bfloat16" and "double" convert the float
            parameters of a module, and nothing else.
    """

    precision: Annotated[Precision, PRECISIONS] = "full"

    def save(self, record: object, path: FilePath) -> None:
        """Write a module or an optimizer, gzipped if `path` ends in ".gz"."""
        with attempting(f"save {os.fspath(path)!r}"):
            compress = os.fspath(path).endswith(".gz")
            document = self._document(record, compress)
            with replacing(path) as temporary, open(temporary, "wb") as file:
                if compress:
                    with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
                        _write(document, compressed)
                else:
                    _write(document, file)

    @with_room
    def load(self, path: FilePath) -> Any:
        """The module tree or optimizer tree in a `.mpk` or `.mpk.gz` file."""
        with attempting(f"load {os.fspath(path)!r}"), open_regular(located(path)) as file:
            return _read(file.read())

    def dumps(self, record: object) -> bytes:
        """The bytes of a `.mpk` file."""
        with attempting("encode the record"):
            file = io.BytesIO()
            _write(self._document(record, compress=False), file)
            return file.getvalue()

    @with_room
    def loads(self, data: bytes) -> Any:
        """The tree in the bytes of a `.mpk` or `.mpk.gz` file."""
        with attempting("decode the record"):
            return _read(bytes(data))

    def _document(self, record: object, compress: bool) -> dict[str, Any]:
        tree = prepare(record, self.precision, "burn")
        kind = kind_of(tree)
        if kind not in ("module", "optimizer"):
            raise RecorderError("Burn's format holds a module or an optimizer; use MsgpackRecorder")
        # Burn has no settings for bfloat16. It goes by the dtype that each tensor states.
        precision = "full" if self.precision == "bfloat16" else self.precision
        settings = f"{precision.title()}PrecisionSettings"
        recorder = "NamedMpkGzFileRecorder" if compress else "NamedMpkFileRecorder"
        float_type, int_type = _ELEMENT_TYPES[precision]
        package = "burn_core::record"
        metadata = {
            "float": float_type,
            "int": int_type,
            "format": f"{package}::file::{recorder}<{package}::settings::{settings}>",
            "version": "0.21.0",
            "settings": settings,
        }
        item = write_module(tree) if kind == "module" else write_optimizer(tree)
        settings_by_path = settings_of(tree["params"]) if kind == "module" else {}
        ours = {"ruda": {"settings": settings_by_path}} if settings_by_path else {}
        return {"metadata": metadata | ours, "item": item, "_b": []}


def _write(document: dict[str, Any], file: io.BufferedIOBase) -> None:
    packer = msgpack.Packer()

    def write(node: Any) -> None:
        if type(node) is StoredArray:
            file.write(bin_header(node.nbytes))
            file.writelines(node.chunks(_CHUNK_SIZE))
        elif type(node) is dict:
            file.write(packer.pack_map_header(len(node)))
            for key, child in node.items():
                write(key)
                write(child)
        elif type(node) is list:
            file.write(packer.pack_array_header(len(node)))
            for child in node:
                write(child)
        else:
            file.write(packer.pack(node))

    write(document)


def _read(data: bytes) -> Any:
    formats.refuse_other(data[: formats.HEAD_SIZE], "Burn")
    if data.startswith(formats.GZIP_MAGIC):
        data = _gunzip(data)
        with attempting("read what gunzip makes of it"):
            found = formats.identify(data[: formats.HEAD_SIZE])
        if found != "Burn" or data.startswith(formats.GZIP_MAGIC):
            raise RecorderError(
                f"it is a gzip file whose content starts with {data[:16]!r}, unlike Burn's "
                ".mpk.gz; unpack it with gunzip, and load the result"
            )
    document = unpack(data, max_containers=_MAX_CONTAINERS)
    del data
    metadata = document.get("metadata") if type(document) is dict else None
    if type(metadata) is not dict or "item" not in document:
        raise RecorderError(
            "it is not a Burn record with 'metadata' and 'item'; "
            "save it with Burn's NamedMpkFileRecorder"
        )
    read = read_optimizer if is_optimizer(document["item"]) else read_module
    return read(document["item"], metadata)


def _gunzip(data: bytes) -> bytes:
    limit = max(_MAX_EXPANSION * len(data), _ALWAYS_EXPANDED)
    expanded = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while chunk := file.read(_CHUNK_SIZE):
                expanded.write(chunk)
                if expanded.tell() > limit:
                    raise RecorderError(
                        f"it expands to over {_MAX_EXPANSION} times its size; "
                        "if you trust it, unpack it with gunzip and load the result"
                    )
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RecorderError(f"its gzip data is truncated or damaged ({error}); {RESTORE}") from None
    return expanded.getvalue()
