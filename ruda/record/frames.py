"""The outer layer of ruda's format: a preamble, then chunks with chained checksums.

Every part is a msgpack value in a fixed-width encoding, so payloads go between the file and the
arrays without a copy. Each checksum is seeded with the one before it, so chunks that were swapped,
or that come from another save, fail too.
"""

import io
import struct

from xxhash import xxh3_64_intdigest

from ruda.record.errors import RESTORE, RecorderError

MAGIC = b"\xabruda.record"
MAX_CHUNK = 2**32 - 1

_BIN32, _UINT32, _UINT64 = 0xC6, 0xCE, 0xCF
_WORD = struct.Struct(">BI")
_CHECKSUM = struct.Struct(">BQ")


def bin_header(length: int) -> bytes:
    """What goes before `length` bytes to make them a msgpack value."""
    return _WORD.pack(_BIN32, length)


class FrameWriter:
    """Writes the preamble, and then one chunk for each call of `write`."""

    def __init__(self, file: io.BufferedIOBase, version: int) -> None:
        self._file = file
        self._checksum = 0
        self._write_checked(MAGIC + _WORD.pack(_UINT32, version))

    def write(self, payload: bytes | memoryview) -> None:
        """Append a chunk of at most `MAX_CHUNK` bytes."""
        self._file.write(bin_header(len(payload)))
        self._write_checked(payload)

    def _write_checked(self, payload: bytes | memoryview) -> None:
        self._checksum = xxh3_64_intdigest(payload, self._checksum)
        self._file.write(payload)
        self._file.write(_CHECKSUM.pack(_UINT64, self._checksum))


class FrameReader:
    """Reads the preamble into `version`, and then verified chunks."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._checksum = 0
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)
        if not MAGIC.startswith(file.read(len(MAGIC))):
            raise RecorderError(f"it is not a ruda record, or its start is damaged; {RESTORE}")
        word = self._read(_WORD.size)
        self._verify(MAGIC + word)
        self.version: int = _WORD.unpack(word)[1]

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
        self._verify(payload)
        return payload

    def fill(self, buffer: memoryview) -> None:
        """Read as many chunks as fill the buffer."""
        while len(buffer):
            length = self._length(len(buffer))
            self.require(length)
            self._file.readinto(buffer[:length])
            self._verify(buffer[:length])
            buffer = buffer[length:]

    def finish(self) -> None:
        """Check that nothing is left."""
        if extra := self._size - self._file.tell():
            raise RecorderError(f"it is damaged: {extra} bytes follow its end; {RESTORE}")

    def _read(self, size: int) -> bytes:
        self.require(size)
        # Padded, so that a file which shrinks under us fails its checksum like any other damage.
        return self._file.read(size).ljust(size, b"\0")

    def _length(self, limit: int) -> int:
        marker, length = _WORD.unpack(self._read(_WORD.size))
        if marker != _BIN32 or not 0 < length <= limit:
            raise self._damaged("a wrong chunk header")
        return int(length)

    def _verify(self, payload: bytes | memoryview) -> None:
        self._checksum = xxh3_64_intdigest(payload, self._checksum)
        if self._read(_CHECKSUM.size) != _CHECKSUM.pack(_UINT64, self._checksum):
            raise self._damaged("a wrong checksum")

    def _damaged(self, cause: str) -> RecorderError:
        return RecorderError(f"it is damaged: {cause} before byte {self._file.tell()}; {RESTORE}")
