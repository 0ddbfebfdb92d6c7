"""The outer layer of ruda's format: a preamble, then chunks with chained checksums.

Every part is a msgpack value in a fixed-width encoding, so payloads go between the file and the
arrays without a copy. Each checksum is seeded with the one before it, so chunks that were swapped,
or that come from another save, fail too.
"""

import io
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ruda.record.errors import RESTORE, RecorderError
from ruda.record.formats import MAGIC
from ruda.record.packing import BIN32, MAX_CHUNK, WORD, bin_header

_UINT32 = 0xCE


class Position(NamedTuple):
    """The start of a chunk."""

    offset: int
    seed: int  # of its checksum


class FrameWriter:
    """Writes the preamble, and then one chunk for each call of `write`."""

    def __init__(self, file: io.BufferedIOBase, version: int) -> None:
        self._file = file
        self._checksum = 0
        self._write_checked(MAGIC + WORD.pack(_UINT32, version))

    def write(self, payload: bytes | memoryview) -> None:
        """Append a chunk of at most `MAX_CHUNK` bytes."""
        self._file.write(bin_header(len(payload)))
        self._write_checked(payload)

    def _write_checked(self, payload: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(payload, self._checksum)
        self._file.write(payload)
        self._file.write(WORD.pack(_UINT32, self._checksum))


class FrameReader:
    """Reads the preamble into `version`, and then verified chunks."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._checksum = 0
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise RecorderError(f"it is not a ruda record, or its start is damaged; {RESTORE}")
        word = self._read(WORD.size)
        self._check_for(MAGIC + word)()
        self.version: int = WORD.unpack(word)[1]

    def require(self, size: int) -> None:
        """Refuse a declared size that the rest of the file cannot hold, before it is allocated."""
        left = self._size - self._file.tell()
        if size > left:
            raise RecorderError(
                f"it is truncated: {size} more bytes are needed and {left} are left; {RESTORE}"
            )

    def read(self) -> bytes:
        """The next chunk."""
        payload = self._read(self._length(MAX_CHUNK))
        self._check_for(payload)()
        return payload

    def fill(self, buffer: memoryview) -> Iterator[Callable[[], None]]:
        """Read as many chunks as fill the buffer. Each yields its check, for any thread to run."""
        while len(buffer):
            length = self._length(len(buffer))
            self.require(length)
            self._file.readinto(buffer[:length])
            yield self._check_for(buffer[:length])
            buffer = buffer[length:]

    def skip(self, size: int) -> None:
        """Pass over as many chunks as hold `size` bytes, without verifying them."""
        while size:
            length = self._length(size)
            self.require(length)
            self._file.seek(length, io.SEEK_CUR)
            self._checksum = WORD.unpack(self._read(WORD.size))[1]
            size -= length

    def position(self) -> Position:
        return Position(self._file.tell(), self._checksum)

    def go_to(self, position: Position) -> None:
        self._file.seek(position.offset)
        self._checksum = position.seed

    def finish(self) -> None:
        """Check that nothing is left."""
        if extra := self._size - self._file.tell():
            raise RecorderError(f"it is damaged: {extra} bytes follow its end; {RESTORE}")

    def _read(self, size: int) -> bytes:
        self.require(size)
        # Padded, so that a file which shrinks under us fails its checksum like any other damage.
        return self._file.read(size).ljust(size, b"\0")

    def _length(self, limit: int) -> int:
        marker, length = WORD.unpack(self._read(WORD.size))
        if marker != BIN32 or not 0 < length <= limit:
            raise _damaged("a wrong chunk header", self._file.tell())
        return int(length)

    def _check_for(self, payload: bytes | memoryview) -> Callable[[], None]:
        stored, seed, end = self._read(WORD.size), self._checksum, self._file.tell()
        self._checksum = WORD.unpack(stored)[1]

        def check() -> None:
            if stored != WORD.pack(_UINT32, zlib.crc32(payload, seed)):
                raise _damaged("a wrong checksum", end)

        return check


def _damaged(cause: str, position: int) -> RecorderError:
    return RecorderError(f"it is damaged: {cause} before byte {position}; {RESTORE}")
