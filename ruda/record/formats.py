"""Telling the format of a file from its first bytes."""

from typing import Literal

from ruda.record.errors import RecorderError

Format = Literal["ruda", "Burn", "safetensors"]

HEAD_SIZE = 64
MAGIC = b"\xabruda.record"
GZIP_MAGIC = b"\x1f\x8b"


def identify(head: bytes) -> Format | None:
    """The format that starts with these bytes. Raises for a file that needs converting."""
    if head.startswith(MAGIC):
        return "ruda"
    # A safetensors file starts with a length, which can look like any magic number below.
    if _is_safetensors(head) or is_index(head):
        return "safetensors"
    starts_with_named_map = len(head) > 1 and 0x81 <= head[0] <= 0x8F and 0xA1 <= head[1] <= 0xBF
    if starts_with_named_map or head.startswith(GZIP_MAGIC):
        return "Burn"
    if head.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        raise RecorderError(
            "it is a pickle or a zip archive, as PyTorch writes, and ruda never unpickles. "
            "Convert it with safetensors.torch.save_file(torch.load(PATH, weights_only=True), "
            '"model.safetensors") and read that with SafetensorsRecorder(layout="pytorch")'
        )
    if head.startswith(b"version https://git-lfs"):
        raise RecorderError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    return None


def refuse_other(head: bytes, wanted: Format) -> None:
    """Raise if the bytes are known to start another format."""
    found = identify(head)
    if found not in (wanted, None):
        raise RecorderError(f"it looks like a {found} file; ruda.record.load_any reads any format")


def is_index(head: bytes) -> bool:
    """Whether the bytes start the JSON index of a sharded safetensors file."""
    return head.lstrip().startswith(b"{") and b"\0" not in head


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"
