"""ruda's own format: a tree in the first chunk, and the bytes of its arrays in the rest."""

import io
import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

import msgpack
import numpy as np

from ruda.memory import with_room
from ruda.record import formats, migrations
from ruda.record.arrays import StoredArray
from ruda.record.errors import RecorderError, attempting, brief
from ruda.record.files import EagerWriter, open_regular, replacing
from ruda.record.native.array_loader import ArrayLoader
from ruda.record.native.frames import FrameReader, FrameWriter
from ruda.record.native.parts import PartFiles
from ruda.record.packing import MAX_CHUNK, unpack
from ruda.record.paths import FilePath, located
from ruda.record.plain import MAX_DEPTH, PRECISIONS, SCALARS, Precision, prepare
from ruda.record.split import SplitArray, read_whole
from ruda.settings import Checked, Range

# msgpack extension codes. The first three describe data that follows in chunks.
_ARRAY, _NUMPY_SCALAR, _BYTES, _BIG_INTEGER, _TUPLE, _SPLIT_ARRAY = 1, 2, 3, 4, 5, 6
_SPLIT = "ruda.split"  # the kind of a tree that stands around a record with split arrays
_TUPLE_MARK = msgpack.ExtType(_TUPLE, b"")


_CHUNK_SIZES = Range(f"from 8 to {MAX_CHUNK}", lambda x: 8 <= x <= MAX_CHUNK, is_integer=True)


@dataclass(frozen=True)
class MsgpackRecorder(Checked):
    """Saves and loads any plain tree in ruda's format, with checksums over every byte.

    Args:
        precision: "full" keeps every dtype. "half", "bfloat16" and "double" convert the float
            parameters of modules, and nothing else.
        chunk_size: the most bytes of an array that are converted and written at once.
    """

    precision: Annotated[Precision, PRECISIONS] = "full"
    _: KW_ONLY
    chunk_size: Annotated[int, _CHUNK_SIZES] = 2**20

    def save(self, record: object, path: FilePath) -> None:
        """Write a tree, or an object with `to_tree()`. On failure, `path` is as it was."""
        with attempting(f"save {os.fspath(path)!r}"):
            self._replace(prepare(record, self.precision), path)

    def _save_split(self, record: object, path: FilePath, folder: str, ranks: int) -> None:
        """Write all of a record but its split arrays, whose parts are in `folder` already."""
        with attempting(f"save {os.fspath(path)!r}"):
            tree = prepare(record, self.precision, is_split=True)
            self._replace({"kind": _SPLIT, "folder": folder, "ranks": ranks, "record": tree}, path)

    def _replace(self, tree: Any, path: FilePath) -> None:
        with replacing(path) as temporary, EagerWriter(temporary) as file:
            self._write(tree, file)

    @with_room
    def load(self, path: FilePath) -> Any:
        """Read and verify a file, and return its plain tree."""
        tree, parts = self._load_split(path)
        with attempting(f"load {os.fspath(path)!r}"):
            return tree if parts is None else read_whole(tree)

    @with_room
    def _load_split(self, path: FilePath) -> tuple[Any, PartFiles | None]:
        """The tree, and the files of its split arrays if it has any. Those are not read yet."""
        with attempting(f"load {os.fspath(path)!r}"), open_regular(located(path)) as file:
            return _read(file, Path(os.path.realpath(located(path))).parent)

    def dumps(self, record: object) -> bytes:
        """The bytes that `save` writes."""
        with attempting("encode the record"):
            file = io.BytesIO()
            self._write(prepare(record, self.precision), file)
            return file.getvalue()

    @with_room
    def loads(self, data: bytes) -> Any:
        """The plain tree in the bytes of a file."""
        with attempting("decode the record"):
            return _read(io.BytesIO(data), None)[0]

    def _write(self, tree: Any, file: io.BufferedIOBase) -> None:
        pending: list[StoredArray] = []
        try:
            header = msgpack.packb(_encode(tree, pending), unicode_errors="surrogatepass")
            if len(header) > MAX_CHUNK:
                raise ValueError("more than 4 GiB")
        except ValueError as error:
            raise RecorderError(
                f"its strings and numbers are too large ({error}); keep them in arrays or bytes"
            ) from error
        writer = FrameWriter(file, migrations.current_version())
        writer.write(header)
        for stored in pending:
            for chunk in stored.chunks(self.chunk_size):
                writer.write(chunk)


def _encode(node: Any, pending: list[StoredArray]) -> Any:
    """The header's form of a node. Its arrays are appended to `pending`."""

    def defer(code: int, stored: StoredArray) -> Any:
        pending.append(stored)
        return msgpack.ExtType(code, msgpack.packb([stored.dtype.name, stored.array.shape]))

    match node:
        case dict():
            return {key: _encode(item, pending) for key, item in node.items()}
        case list():
            return [_encode(item, pending) for item in node]
        case tuple():
            return [_TUPLE_MARK, *(_encode(item, pending) for item in node)]
        case StoredArray():
            return defer(_ARRAY, node)
        case SplitArray():
            form = [node.dtype.name, node.shape, node.bounds]
            return msgpack.ExtType(_SPLIT_ARRAY, msgpack.packb(form))
        case np.generic():
            return defer(_NUMPY_SCALAR, StoredArray(np.asarray(node), node.dtype, ""))
        case bytes():
            return defer(_BYTES, StoredArray(np.frombuffer(node, np.uint8), np.dtype("uint8"), ""))
        case int() if not -(2**63) <= node < 2**64:
            digits = node.to_bytes(node.bit_length() // 8 + 1, "little", signed=True)
            return msgpack.ExtType(_BIG_INTEGER, digits)
    return node


def _read(file: io.BufferedIOBase, folder: Path | None) -> tuple[Any, PartFiles | None]:
    formats.refuse_other(file.read(formats.HEAD_SIZE), "ruda")
    reader = FrameReader(file)
    migrations.check_version(reader.version)
    loader = ArrayLoader(reader)
    header, parts = unpack(reader.read()), None
    if type(header) is dict and header.get("kind") == _SPLIT:
        if folder is None:
            raise RecorderError("it is sharded, and its parts are found only through its path")
        parts = PartFiles(folder, header.get("folder"), header.get("ranks"))
        header = header.get("record")
    tree = _decode(header, loader, parts, 0)
    loader.fill()
    reader.finish()
    return migrations.migrate(tree, reader.version), parts


def _decode(node: Any, loader: ArrayLoader, parts: PartFiles | None, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise RecorderError(f"it is nested more than {MAX_DEPTH} deep, so ruda did not write it")
    if type(node) in SCALARS:
        return node
    if type(node) is dict:
        return {key: _decode(item, loader, parts, depth + 1) for key, item in node.items()}
    if type(node) is list:
        if node and node[0] == _TUPLE_MARK:
            return tuple(_decode(item, loader, parts, depth + 1) for item in node[1:])
        return [_decode(item, loader, parts, depth + 1) for item in node]
    code = node.code if type(node) is msgpack.ExtType else None
    if code == _BIG_INTEGER:
        return int.from_bytes(node.data, "little", signed=True)
    if code == _SPLIT_ARRAY and parts is not None:
        return parts.split_array(unpack(node.data))
    if code in (_ARRAY, _NUMPY_SCALAR, _BYTES):
        array = loader.allocate(unpack(node.data))
        if code == _ARRAY:
            return array
        loader.fill()
        return array.tobytes() if code == _BYTES else array[()]
    raise RecorderError(f"it holds the unknown value {brief(node)}, so ruda did not write it")
