"""Reading the header of a safetensors file, and then each tensor's bytes when they are wanted.

The library either copies a whole file or maps it, and mapped pages count as the process's memory.
"""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

from ruda.record import arrays, formats
from ruda.record.deferred import DeferredArray
from ruda.record.errors import RESTORE, RecorderError, attempting, brief, expect

Opener: TypeAlias = Callable[[], AbstractContextManager[io.BufferedIOBase]]

_MAX_HEADER_BYTES = 10**8  # as in the library
_DTYPE_NAMES = arrays.LONG_NAMES | {"BOOL": "bool"}


class StoredTensor(NamedTuple):
    """An entry of the header. A tensor that is left out may have a dtype that ruda lacks."""

    name: str
    dtype: str
    shape: list[int]
    start: int  # in the file
    stop: int
    opener: Opener

    def deferred(self) -> DeferredArray:
        if self.dtype not in _DTYPE_NAMES:
            raise RecorderError(
                f"{brief(self.name)} has the dtype {brief(self.dtype)}, which is not one of "
                f"{', '.join(_DTYPE_NAMES)}; convert it, or leave it out: map its name to None in "
                "SafetensorsRecorder(name_table=...)"
            )
        with attempting(f"read {brief(self.name)}"):
            dtype = arrays.dtype_named(_DTYPE_NAMES[self.dtype])
        needed, size = arrays.element_count(self.shape) * dtype.itemsize, self.stop - self.start
        if needed != size:
            raise _damaged(
                f"{brief(self.name)} has {size} bytes for the shape {self.shape} of {self.dtype}"
            )
        return DeferredArray(tuple(self.shape), dtype, self._read)

    def _read(self, offset: int, buffer: memoryview) -> None:
        with self.opener() as file:
            file.seek(self.start + offset)
            if file.readinto(buffer) != len(buffer):
                raise _changed()


def read_header(
    file: io.BufferedIOBase, opener: Opener
) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """The tensors and the metadata of a file. `opener` gives the file for the later reads."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(formats.HEAD_SIZE)
    formats.refuse_other(head, "safetensors")
    length = int.from_bytes(head[:8], "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise _damaged(f"a header of {length} bytes in a file of {size}")
    file.seek(8)
    try:
        header = expect(json.loads(file.read(length).decode()), dict, "the header")
        metadata = header.pop("__metadata__", None)
        metadata = {} if metadata is None else expect(metadata, dict, "the metadata")
        for key, value in metadata.items():
            expect(value, str, f"the metadata {brief(key)}")
        tensors = {name: _tensor(name, x, 8 + length, opener) for name, x in header.items()}
    except (RecorderError, ValueError, RecursionError) as error:
        raise _damaged(str(error)) from None
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda x: (x.start, x.stop)):
        if not end == tensor.start <= tensor.stop:
            raise _damaged(f"{brief(tensor.name)} does not start where the tensor before it ends")
        end = tensor.stop
    if end != size:
        raise _damaged(f"its header accounts for {brief(end)} bytes, but it has {size}")
    return tensors, metadata


def _tensor(name: str, entry: object, data_start: int, opener: Opener) -> StoredTensor:
    fields, what = expect(entry, dict, f"the entry of {brief(name)}"), f"of {brief(name)}"
    dtype = expect(fields.get("dtype"), str, f"the dtype {what}")
    arrays.element_count(fields.get("shape"))
    offsets = expect(fields.get("data_offsets"), list, f"the offsets {what}")
    if len(offsets) != 2:
        raise RecorderError(f"the offsets {what} are {brief(offsets)}, and not a start and an end")
    start, stop = (data_start + expect(x, int, f"an offset {what}") for x in offsets)
    return StoredTensor(name, dtype, fields["shape"], start, stop, opener)


def unchanged(file: io.BufferedIOBase, again: Opener, action: str) -> Opener:
    """An opener whose reads fail once the file is not as it is now, so that no two saves mix."""
    version = _version(file)

    @contextmanager
    def opener() -> Iterator[io.BufferedIOBase]:
        with attempting(action), again() as opened:
            yield opened
            if _version(opened) != version:
                raise _changed()

    return opener


def _version(file: io.BufferedIOBase) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """A JSON object that came from a file."""
    try:
        return expect(json.loads(text), dict, what)
    except (ValueError, RecursionError) as error:
        raise RecorderError(
            f"{what} is not valid JSON ({error}); correct it, or {RESTORE}"
        ) from None


def _damaged(cause: str) -> RecorderError:
    return RecorderError(f"it is truncated, damaged or not safetensors ({cause}); {RESTORE}")


def _changed() -> RecorderError:
    return RecorderError("it changed while it was being read; load it once it is written")
