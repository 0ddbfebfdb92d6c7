"""A format that ruda does not read is named, and the advice for it works."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile

import msgpack
import numpy as np
import pytest

from ruda import NumpyBackend, Tensor, nn
from ruda.record import (
    BurnpackRecorder,
    BurnRecorder,
    MsgpackRecorder,
    RecorderError,
    SafetensorsRecorder,
    load_any,
)
from tests.record.helpers import assert_same, values_of

RECORDERS = [MsgpackRecorder(), BurnRecorder(), BurnpackRecorder(), SafetensorsRecorder()]
LOADERS = [load_any, *(recorder.load for recorder in RECORDERS)]
BURN = {"metadata": {"float": "f32", "int": "i32"}, "item": {}}
BINCODE = b"\x03f32\x03i32\x5aburn_core::record::file::BinFileRecorder"


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.ruda", "")


def tarred(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.ruda"))


FILES = {
    "bin": (BINCODE, r"Burn's \.bin.*NamedMpkFileRecorder"),
    "half bin": (b"\x11half::binary16::f16\x03i16", r"Burn's \.bin"),
    "json": (json.dumps(BURN, indent=2).encode(), r"Burn's JSON.*NamedMpkFileRecorder"),
    "compact": (msgpack.packb([["f32", "i32", "", "", ""], [], []]), "compact msgpack"),
    "npz": (written(lambda file: np.savez_compressed(file, w=np.ones(1))), r"NumPy \.npz"),
    "npy": (written(lambda file: np.save(file, np.ones(1))), r"NumPy \.npy"),
    "zip": (written(zipped), "zip archive; unpack"),
    "tar": (written(tarred), "tar archive; unpack"),
    "xz": (lzma.compress(b""), "xz.*unpack"),
    "bz2": (bz2.compress(b""), "bzip2.*unpack"),
    "h5": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "gguf": (b"GGUF\3\0\0\0", "GGUF"),
    "onnx": (b"\x08\x09\x12\x07pytorch", "ONNX"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_format_is_named_by_every_reader_and_behind_gzip(name, tmp_path):
    data, message = FILES[name]
    (tmp_path / "file").write_bytes(data)
    (tmp_path / "file.gz").write_bytes(gzip.compress(data))
    for load, file in [*((load, "file") for load in LOADERS), (load_any, "file.gz")]:
        with pytest.raises(RecorderError, match=message):
            load(tmp_path / file)


# gzip's bytes hold the time, and all workers must collect the same ids.
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(MsgpackRecorder().dumps(1)), "ruda.record.*unpack it with gunzip"),
        (gzip.compress(b"NRUB\1\0\1\0\0\0\xa0"), "NRUB.*unpack it with gunzip"),
        (b'{"n_layer": 6}', r"JSON with the keys \['n_layer'\].*\.safetensors file"),
    ],
    ids=["gzip", "gzipped burnpack", "json"],
)
def test_a_file_beside_the_right_one_is_described(data, message, tmp_path):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(RecorderError, match=message):
        load_any(tmp_path / "file")


def follow_the_advice(path, monkeypatch):
    """Run the code in the message, as it stands, and return the file that it makes."""
    monkeypatch.chdir(path.parent)
    with pytest.raises(RecorderError) as caught:
        load_any(path)
    exec(re.search("`(import .*?)`", str(caught.value))[1], {"PATH": path})
    return path.parent / "model.safetensors"


def test_the_advice_for_npz_works(tmp_path, monkeypatch):
    arrays = {"fc.weight": np.arange(6.0).reshape(2, 3).T, "step": np.array(3)}
    np.savez(tmp_path / "a.npz", **arrays)
    converted = follow_the_advice(tmp_path / "a.npz", monkeypatch)
    assert_same(values_of(SafetensorsRecorder(layout="ruda").load(converted)), arrays)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error:.*layout")
@pytest.mark.parametrize("form", ["plain", "nested", "deep", "legacy", "from a GPU", "TorchScript"])
@pytest.mark.parametrize("shared", [False, True], ids=["separate", "shared"])
def test_the_advice_for_pytorch_works(torch, form, shared, tmp_path, monkeypatch):
    torch.manual_seed(0)
    peer, path = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3))), tmp_path / "a.pt"
    if shared:  # a tie, a transposed view and a slice, all of one storage
        peer[1].weight = peer[0].weight
        peer[2].weight.data, peer[2].bias.data = peer[0].weight.data.T, peer[0].weight.data[1]
    optim, x = torch.optim.Adam(peer.parameters(), 0), torch.randn(2, 3)
    peer(x).sum().backward()
    optim.step()
    content = peer.state_dict()
    if form == "nested":
        content = {"loss": x[0, 0], "optimizer": optim.state_dict(), "net": content, "epoch": 3}
    if form == "deep":
        content = [{"state": {"net": content}, "curves": dict.fromkeys(range(9), x)}, "a note"]
    with monkeypatch.context() as patch:
        if form == "from a GPU":
            patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        if form == "TorchScript":
            torch.jit.trace(peer, x).save(path)
        else:
            torch.save(content, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "from a GPU":
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(path)
    backend = NumpyBackend()
    model = nn.Sequential(*(nn.Linear(3, 3, backend=backend) for _ in range(3)))
    model = model.load_file(follow_the_advice(path, monkeypatch))
    np.testing.assert_allclose(model(Tensor(x.numpy(), backend)), peer(x).detach(), atol=1e-6)
