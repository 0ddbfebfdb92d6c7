"""Telling the format of a file from its first bytes."""

import os
import re
from typing import Literal

from ruda.record.errors import RecorderError, warn
from ruda.record.paths import FilePath

Format = Literal["ruda", "Burn", "burnpack", "safetensors"]

HEAD_SIZE = 512
MAGIC = b"\xabruda.record"
GZIP_MAGIC = b"\x1f\x8b"
BURNPACK_MAGIC = b"NRUB"

# JSON may have a byte order mark, and in UTF-16 or UTF-32 it has zeros between its letters.
_JSON_OBJECT = rb"(\xef\xbb\xbf|\xff\xfe|\0*\xfe\xff)?[\s\0]*\{"
_FIRST_IN_ZIP = rb"PK\x03\x04.{26}[^\0]*?"  # up to the end of the name of the first member

_FROM_BURN = (
    "in Burn, load it with the recorder that wrote it and save it with NamedMpkFileRecorder"
)
_FROM_TORCH = (
    "Convert it with `import torch, safetensors.torch; {load}; safetensors.torch.save_file("
    "{{k: v.clone().contiguous() for k, v in d.items() if torch.is_tensor(v)}}, "
    '"model.safetensors", {{"format": "pt"}})` and load model.safetensors'
)
_LOAD_SCRIPT = 'd = torch.jit.load(PATH, map_location="cpu").state_dict()'
_LOAD_PICKLE = (
    'parts = [torch.load(PATH, map_location="cpu", weights_only=True)]; '
    "[parts.extend(x.values() if isinstance(x, dict) else x) "
    "for x in parts if isinstance(x, (dict, list, tuple))]; "
    "d = max((x for x in parts if isinstance(x, dict)), key=lambda x: "
    '[sum(torch.is_tensor(x[k]) and w in str(k) for k in x) for w in ("weight", "")])'
)
_EXPORT = "save its arrays with safetensors.numpy.save_file, and load that file"

# How the formats that ruda does not read start, and the way from each to one that it does.
_UNREADABLE = {
    _FIRST_IN_ZIP + rb"\.npy": (
        "it is a NumPy .npz archive. Convert it with `import numpy, safetensors.numpy; "
        "safetensors.numpy.save_file({k: v.copy() for k, v in numpy.load(PATH).items()}, "
        '"model.safetensors")` and load that with SafetensorsRecorder(layout="ruda"), or with '
        '"pytorch" if the arrays came from there'
    ),
    _FIRST_IN_ZIP + rb"/data/0": (
        f"it is a TorchScript archive of PyTorch's. {_FROM_TORCH.format(load=_LOAD_SCRIPT)}"
    ),
    _FIRST_IN_ZIP + rb"data\.pkl|\x80[\x02-\x05]": (
        "it is a pickle, as PyTorch writes, and ruda never unpickles. "
        f"{_FROM_TORCH.format(load=_LOAD_PICKLE)}. Of a nested checkpoint that takes the dict "
        'with the most weights; to choose one, write `d = parts[0]["state_dict"]` in place of '
        "the max"
    ),
    rb"PK\x03\x04": "it is a zip archive; unpack it, and load the file of weights in it",
    rb".{257}ustar": "it is a tar archive; unpack it, and load the file of weights in it",
    rb"BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd": (
        "it is compressed with bzip2, xz or zstd; unpack it, and load the result"
    ),
    # Each of Burn's recorders starts with the name of the float type.
    rb"[\x03-\x20](f32|f64|half::)": (
        f"it is in Burn's .bin format (bincode), which has no names of fields; {_FROM_BURN}"
    ),
    rb"[\x92\x93]\x95[\xa3-\xbf](f32|f64|half::)": (
        f"it is in Burn's compact msgpack format, which has no names of fields; {_FROM_BURN}"
    ),
    _JSON_OBJECT + rb'\s*"metadata"\s*:\s*\{\s*"float"': (
        f"it is in Burn's JSON format (.json or .json.gz), which ruda does not read; {_FROM_BURN}"
    ),
    rb"\x93NUMPY": "it is a NumPy .npy file, which holds one array; read it with numpy.load",
    rb"\x89HDF": f"it is an HDF5 file, as Keras writes; read it with h5py, {_EXPORT}",
    rb"GGUF": f"it is a GGUF file; read it with the package gguf, {_EXPORT}",
    rb"\x08[\x03-\x1f][\x12\x3a]": f"it looks like an ONNX model; read it with onnx, {_EXPORT}",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
}

# The endings that promise another format than ruda's, and the recorder that writes it, if any.
_RECORDERS = {
    (".safetensors", ".index.json"): "SafetensorsRecorder",
    (".mpk", ".mpk.gz"): "BurnRecorder",
    (".bpk",): "BurnpackRecorder",
    (".gguf", ".gz", ".h5", ".json", ".npy", ".npz", ".onnx", ".pt", ".pth"): None,
}


def identify(head: bytes) -> Format | None:
    """The format that starts with these bytes. Raises for a file that needs converting."""
    if head.startswith(MAGIC):
        return "ruda"
    # A safetensors file starts with a length, which can look like any magic number below.
    if _is_safetensors(head):
        return "safetensors"
    if head.startswith(BURNPACK_MAGIC):
        return "burnpack"
    starts_with_named_map = len(head) > 1 and 0x81 <= head[0] <= 0x8F and 0xA1 <= head[1] <= 0xBF
    if starts_with_named_map or head.startswith(GZIP_MAGIC):
        return "Burn"
    for start, problem in _UNREADABLE.items():
        if re.match(start, head, re.DOTALL):
            raise RecorderError(problem)
    return "safetensors" if is_index(head) else None


def refuse_other(head: bytes, wanted: Format) -> None:
    """Raise if the bytes are known to start another format."""
    found = identify(head)
    if found not in (wanted, None):
        raise RecorderError(f"it looks like a {found} file; ruda.record.load_any reads any format")


def is_index(head: bytes) -> bool:
    """Whether the bytes start the JSON index of a sharded safetensors file."""
    return bool(re.match(_JSON_OBJECT, head)) and not _is_safetensors(head)


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def warn_if_misnamed(path: FilePath, is_module: bool) -> None:
    """Warn if a file that gets ruda's format by default has the ending of another format."""
    name = os.fspath(path)
    for endings, recorder in _RECORDERS.items():
        if name.lower().endswith(endings):
            remedy = 'end its name in ".ruda"'
            if recorder and is_module:
                remedy = f"pass the recorder, as in save_file(path, {recorder}()), or {remedy}"
            elif recorder:
                remedy += f", and export the weights with model.save_file(path, {recorder}())"
            warn(
                f"{name!r} is saved in ruda's format, so programs that go by its name cannot "
                f"read it; {remedy}"
            )
            return
