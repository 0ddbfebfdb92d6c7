"""The calls into the cbor2 library, which is imported on first use."""

import importlib
import io
from types import ModuleType
from typing import NoReturn

from ruda.record.errors import RESTORE, RecorderError
from ruda.record.plain import MAX_DEPTH


class _NoTags(dict[int, NoReturn]):
    """Stands in for the decoder of every tag.

    Burn writes none. Through them a small file could refer to one value many times, or have the
    library compile patterns and multiply huge numbers.
    """

    def __missing__(self, tag: int) -> NoReturn:
        raise ValueError(f"it has the tag {tag}")


def encode(value: object) -> bytes:
    """CBOR with definite lengths, the shortest integers, and each map in its own order."""
    return bytes(_library().dumps(value))


def decode(data: bytes) -> object:
    """The value that fills `data`, which may be hostile, with memory in proportion to it."""
    library, file = _library(), io.BytesIO(data)
    try:
        decoder = library.CBORDecoder(
            file,
            semantic_decoders=_NoTags(),
            max_depth=MAX_DEPTH,
            allow_duplicate_keys=False,
            strict_hashable_types=True,  # other keys can be chosen so that their hashes collide
        )
    except TypeError:
        raise RecorderError("this cbor2 is too old to set limits: pip install -U cbor2") from None
    try:
        value = decoder.decode()
    except library.CBORError as error:
        cause = error.__cause__ or error
        raise RecorderError(f"its metadata is not Burn's CBOR ({cause}); {RESTORE}") from None
    if file.tell() != len(data):
        raise RecorderError(f"{len(data) - file.tell()} bytes follow its metadata; {RESTORE}")
    return value


def _library() -> ModuleType:
    try:
        return importlib.import_module("cbor2")
    except ImportError as error:
        raise RecorderError("cbor2 is not installed: pip install cbor2") from error
