"""The parts of msgpack that ruda's and Burn's formats share."""

import io
import struct
from typing import Any

import msgpack

from ruda.record.errors import RESTORE, RecorderError

MAX_CHUNK = 2**32 - 1
BIN32, WORD = 0xC6, struct.Struct(">BI")


def bin_header(length: int) -> bytes:
    """What goes before `length` bytes to make them a msgpack value."""
    return WORD.pack(BIN32, length)


def unpack(data: bytes, *, max_containers: int | None = None) -> Any:
    """The value that fills `data`, which may be hostile, with memory in proportion to it."""
    containers = 0

    def count(container: Any) -> Any:
        nonlocal containers
        containers += 1
        if max_containers is not None and containers > max_containers:
            raise RecorderError(f"it has more than the limit of {max_containers} maps and lists")
        return container

    def to_dict(pairs: Any) -> Any:
        pairs = list(pairs)
        result = dict(pairs)
        if len(result) != len(pairs) or not all(type(key) is str for key in result):
            raise ValueError("the keys of a map are not distinct strings")
        return count(result)

    try:
        # Decoding allocates each list at its declared length. Skipping allocates none, and
        # proves that the declared items are there.
        scanner = msgpack.Unpacker(io.BytesIO(data), max_buffer_size=max(len(data), 1))
        scanner.skip()
        end = scanner.tell()
        del scanner
        # Some of Burn's files end in a newline.
        if data[end:].strip(b"\r\n"):
            raise ValueError(f"{len(data) - end} bytes follow its end")
        return msgpack.unpackb(
            memoryview(data)[:end],
            object_pairs_hook=to_dict,
            list_hook=count,
            unicode_errors="surrogatepass",
        )
    except (msgpack.OutOfData, msgpack.BufferFull):
        raise RecorderError(f"it is truncated; {RESTORE}") from None
    except (msgpack.StackError, RecursionError):
        raise RecorderError(f"it is nested too deeply; {RESTORE}") from None
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        cause = str(error) or "an unknown type byte"
        raise RecorderError(f"it is not valid msgpack ({cause}); {RESTORE}") from None
