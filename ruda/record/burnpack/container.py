"""The bytes of a burnpack file: a header, CBOR metadata, and the data of named tensors."""

import io
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

import numpy as np

from ruda.record import arrays, formats
from ruda.record.arrays import Array, StoredArray
from ruda.record.burn import values
from ruda.record.burn.params import Identified, Value, check_path
from ruda.record.burnpack import cbor
from ruda.record.errors import RESTORE, RecorderError, attempting, brief, expect
from ruda.tensor.dtypes import DType

# Both are Burn's own limits.
MAX_TENSORS = 100_000
MAX_METADATA_BYTES = 100 * 2**20

_HEADER = struct.Struct("<4sHI")  # the magic, the version and the size of the metadata
_VERSION = 1
_ALIGNMENT = 256
_CHUNK_SIZE = 2**20
_SCALAR_TYPES: dict[str, type] = {"Int": int, "UInt": int, "Float": float, "Bool": bool}
_TRUNCATED = f"it is truncated; {RESTORE}"


@dataclass
class Pack(Generic[Value]):
    """What a file holds. The tensors are in the order of their data."""

    tensors: dict[str, Identified[Value]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, int | float] = field(default_factory=dict)


class _Descriptor(NamedTuple):
    name: str
    start: int
    end: int
    storage: DType
    dtype: DType
    shape: list[int]
    id: str | None


def pieces(pack: Pack[StoredArray]) -> Iterator[bytes | memoryview]:
    """The bytes of a file, in pieces. Its scalars must be counts, as those of optimizers are."""
    _check_count(len(pack.tensors))
    descriptors: dict[str, object] = {}
    end = 0
    for name, (param_id, stored) in pack.tensors.items():
        check_path(name)
        start = end + _padding(end)
        end = start + stored.nbytes
        descriptors[name] = {
            "dtype": values.write_dtype(stored.dtype),
            "shape": list(stored.array.shape),
            "data_offsets": [start, end],
            **({} if param_id is None else {"param_id": values.id_number(param_id)}),
        }
    scalars = {name: {"UInt": count} for name, count in pack.scalars.items()}
    document: dict[str, object] = {"tensors": dict(sorted(descriptors.items()))}
    if pack.metadata:
        document["metadata"] = dict(sorted(pack.metadata.items()))
    if scalars:
        document["scalars"] = dict(sorted(scalars.items()))
    metadata = cbor.encode(document)
    _check_size(len(metadata))
    yield _HEADER.pack(formats.BURNPACK_MAGIC, _VERSION, len(metadata))
    yield metadata
    yield bytes(_padding(_HEADER.size + len(metadata)))
    gap = 0
    for _, stored in pack.tensors.values():
        yield bytes(gap)
        yield from stored.chunks(_CHUNK_SIZE)
        gap = _padding(stored.nbytes)


def read(file: io.BufferedIOBase) -> Pack[Array]:
    """What a file holds. Each tensor is read straight into its array."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    document = _read_document(file, size)
    pack: Pack[Array] = Pack()
    for name, text in _named(document.get("metadata", {}), "its metadata").items():
        pack.metadata[name] = expect(text, str, f"the metadata {brief(name)}")
    for name, scalar in _named(document.get("scalars", {}), "its scalars").items():
        pack.scalars[name] = _scalar(name, scalar)
    descriptors = _descriptors(_named(document.get("tensors"), "its tensors"))
    data_start = _data_start(file, size, descriptors, pack.metadata.get("version", ""))
    for tensor in descriptors:
        array = np.empty(tensor.shape, tensor.storage)
        file.seek(data_start + tensor.start)
        if file.readinto(arrays.byte_view(array)) != array.nbytes:
            raise RecorderError(_TRUNCATED)  # by another program, since its size was taken
        array = arrays.swap_if_big_endian(array).astype(tensor.dtype, copy=False)
        pack.tensors[tensor.name] = Identified(tensor.id, array)
    return pack


def printed_id(number: object) -> str:
    """The printed form of an id, which this format holds as a number."""
    if type(number) is not int or not 0 <= number < 2**64:
        raise RecorderError(f"{brief(number)} is not an id of 64 bits")
    return values.print_id(number.to_bytes(8, "little"))


def _padding(position: int) -> int:
    return -position % _ALIGNMENT


def _check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise RecorderError(f"it has more than Burn's limit of {MAX_TENSORS} tensors")


def _check_size(size: int) -> None:
    if size > MAX_METADATA_BYTES:
        raise RecorderError("its metadata is over Burn's limit of 100 MiB")


def _read_document(file: io.BufferedIOBase, size: int) -> dict[str, Any]:
    """The metadata. The file is left at its end."""
    head = file.read(formats.HEAD_SIZE)
    formats.refuse_other(head, "burnpack")
    if not formats.BURNPACK_MAGIC.startswith(head[:4]):
        raise RecorderError(f"it starts with {head[:16]!r}, so it is damaged or not a .bpk file")
    if len(head) < _HEADER.size:
        raise RecorderError(_TRUNCATED)
    _, version, metadata_size = _HEADER.unpack_from(head)
    if version != _VERSION:
        raise RecorderError(
            f"it has version {version} of burnpack, and ruda reads version {_VERSION}; "
            "unless it is damaged, it needs a newer ruda"
        )
    if _HEADER.size + metadata_size > size:
        raise RecorderError(_TRUNCATED)
    _check_size(metadata_size)
    file.seek(_HEADER.size)
    return _named(cbor.decode(file.read(metadata_size)), "its metadata")


def _named(node: object, what: str) -> dict[str, Any]:
    """A map whose keys are text."""
    entries = expect(node, dict, what)
    for name in entries:
        check_path(expect(name, str, f"a name in {what}"))
    return entries


def _scalar(name: str, node: object) -> int | float:
    match list(node.items()) if isinstance(node, dict) else None:
        case [(variant, int() | float() as value)] if type(value) is _SCALAR_TYPES.get(variant):
            return value
    raise RecorderError(
        f"the scalar {brief(name)} is {brief(node)}, and not one of {', '.join(_SCALAR_TYPES)}"
    )


def _descriptors(tensors: dict[str, Any]) -> list[_Descriptor]:
    """The checked descriptors in the order of their data."""
    _check_count(len(tensors))
    descriptors = []
    for name, node in tensors.items():
        with attempting(f"read {brief(name)}"):
            descriptors.append(_descriptor(name, expect(node, dict, "its descriptor")))
    descriptors.sort(key=lambda tensor: (tensor.start, tensor.end))
    # Tensors that shared their bytes could take far more memory than the file has.
    for before, after in itertools.pairwise(descriptors):
        if after.start < before.end:
            raise RecorderError(
                f"the data of {brief(before.name)} and {brief(after.name)} overlap; {RESTORE}"
            )
    return descriptors


def _descriptor(name: str, node: dict[str, Any]) -> _Descriptor:
    storage, dtype = values.read_dtype(node.get("dtype"))
    shape = expect(node.get("shape"), list, "its shape")
    needed = arrays.element_count(shape) * storage.itemsize
    offsets = expect(node.get("data_offsets"), list, "its offsets")
    if len(offsets) != 2 or not all(type(offset) is int and offset >= 0 for offset in offsets):
        raise RecorderError(f"{brief(offsets)} are not the start and the end of its data")
    start, end = offsets
    if needed != end - start:
        raise RecorderError(f"shape {shape} of {dtype} needs {needed} bytes, but has {end - start}")
    param_id = None if node.get("param_id") is None else printed_id(node["param_id"])
    return _Descriptor(name, start, end, storage, dtype, shape, param_id)


def _data_start(
    file: io.BufferedIOBase, size: int, descriptors: list[_Descriptor], burn_version: str
) -> int:
    """Where the tensors' offsets count from, for a file that stands at the end of its metadata.

    Burn 0.19 puts no padding before the data, and has the same header. So the size must tell.
    """
    metadata_end = file.tell()
    padding = _padding(metadata_end)
    data_size = descriptors[-1].end if descriptors else 0
    spare = size - metadata_end - data_size
    starts_with_zeros = not any(file.read(padding))
    if spare == padding:
        if not starts_with_zeros:
            raise RecorderError(f"the padding after its metadata is damaged; {RESTORE}")
        return metadata_end + padding
    # A later file that lost as many bytes as its padding has would fit too, with shifted values.
    looks_padded = starts_with_zeros and not any(_padding(tensor.start) for tensor in descriptors)
    if spare == 0 and (not looks_padded or not data_size or burn_version.startswith("0.19.")):
        return metadata_end
    if spare < padding and (looks_padded or spare < 0):
        raise RecorderError(_TRUNCATED)
    extra = spare - padding if looks_padded else spare
    raise RecorderError(f"{extra} bytes follow its last tensor; {RESTORE}")
