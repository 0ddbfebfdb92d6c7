"""Recognising a file by its content, and the `inspect` command."""

import contextlib
import os
import pickle
import zipfile

import numpy as np
import pytest

from ruda.__main__ import main
from ruda.record import (
    BurnpackRecorder,
    BurnRecorder,
    MsgpackRecorder,
    RecorderError,
    SafetensorsRecorder,
    load_any,
)
from tests.record.helpers import (
    assert_same,
    module_tree,
    run_python,
    safetensors_file,
    values_of,
)

VALUES = {"layers.0.weight": np.array([[1, np.nan, 3]], np.float32)}
FORMATS = [
    (MsgpackRecorder(), "a.ruda", "ruda"),
    (BurnRecorder(), "a.mpk", "Burn"),
    (BurnRecorder(), "a.mpk.gz", "Burn"),
    (BurnpackRecorder(), "a.bpk", "burnpack"),
    (SafetensorsRecorder(), "a.safetensors", "safetensors"),
    (SafetensorsRecorder(), "a.index.json", "safetensors"),
]
RECORDERS = [MsgpackRecorder(), BurnRecorder(), BurnpackRecorder(), SafetensorsRecorder()]
LOADERS = [load_any, *(recorder.load for recorder in RECORDERS)]


@pytest.mark.parametrize(("recorder", "name", "found"), FORMATS)
def test_the_content_decides_the_format(recorder, name, found, tmp_path, capsys):
    recorder.save(module_tree(VALUES), tmp_path / name)
    path = (tmp_path / name).rename(tmp_path / "misleading.pt")
    assert_same(values_of(load_any(path)), VALUES)
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert "record: 1 tensors, 3 values" in output
    assert "layers.0.weight: float32 [1, 3]  1 not finite  id 0000000000000" in output
    assert f"{found} format" in output
    assert ("all checksums match" in output) == (found == "ruda")
    for other in (other for other in RECORDERS if type(other) is not type(recorder)):
        with pytest.raises(RecorderError, match=f"looks like a {found} file.*load_any"):
            other.load(path)


@pytest.mark.parametrize("start", [b"\x1f\x8b", b"\x80\x02", b"\x83\xa8", b"{\0"])
def test_a_safetensors_length_that_resembles_another_format_is_not_misread(start, tmp_path):
    header = b"{}".ljust(int.from_bytes(start, "little"))
    (tmp_path / "file").write_bytes(safetensors_file(header))
    assert load_any(tmp_path / "file") == module_tree({})


@pytest.mark.parametrize("load", LOADERS)
def test_a_pickle_or_zip_gets_the_way_to_convert_it(load, tmp_path):
    (tmp_path / "old.pt").write_bytes(pickle.dumps({"w": 1}, protocol=2))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.write(tmp_path / "old.pt", "archive/data.pkl")
    for name in ("old.pt", "new.pt"):
        with pytest.raises(RecorderError, match=r"PyTorch.*safetensors\.torch\.save_file"):
            load(tmp_path / name)


@pytest.mark.parametrize("load", LOADERS)
def test_a_missing_file_is_named(load, tmp_path):
    with pytest.raises(RecorderError, match=r"absent\.ruda.*No such file"):
        load(tmp_path / "absent.ruda")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), (b"<html>", "starts with b'<html>'"), (b"version https://git-lfs", "LFS")],
)
def test_other_content_is_described(data, message, tmp_path):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(RecorderError, match=message):
        load_any(tmp_path / "file")


def test_text_from_a_file_cannot_drive_the_terminal(tmp_path, capsys):
    text = "é\x1b[2J\r\n\x9b\u202e\udc80"
    tree = {text: [text, 10**5000], "w": {"id": text, "value": np.ones(1)}}
    MsgpackRecorder().save(tree, tmp_path / "a\x1b.ruda")
    assert main(["inspect", str(tmp_path / "a\x1b.ruda")]) == 0
    output = capsys.readouterr().out
    assert output.count(r"é\x1b[2J\r\n\x9b\u202e\udc80") == 3
    assert output.replace("\n", "").isprintable()

    header = {"w": {"dtype": "\x1b[2J", "shape": [], "data_offsets": [0, 0]}}
    (tmp_path / "bad").write_bytes(safetensors_file(header))
    assert main(["inspect", str(tmp_path / "bad")]) == 1
    assert capsys.readouterr().err.removesuffix("\n").isprintable()


def test_the_command_fails_on_a_file_four_bytes_short(tmp_path):
    (tmp_path / "short").write_bytes(MsgpackRecorder().dumps(module_tree(VALUES))[:-4])
    result = run_python("-m", "ruda", "inspect", tmp_path / "short")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("ruda: cannot load") and "truncated" in result.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_listing_that_cannot_be_written_is_reported(tmp_path, capsys):
    MsgpackRecorder().save(module_tree(VALUES), tmp_path / "a.ruda")
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(["inspect", str(tmp_path / "a.ruda")]) == 1
    assert "cannot write the listing: No space left" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
def test_a_listing_needs_no_layout(tmp_path):
    header = {"weight": {"dtype": "U8", "shape": [2, 2], "data_offsets": [0, 4]}}
    (tmp_path / "file").write_bytes(safetensors_file(header, bytes(4)))
    assert main(["inspect", str(tmp_path / "file")]) == 0


def test_importing_the_package_loads_no_optional_library():
    code = (
        "import sys, ruda.record; print({'safetensors', 'ml_dtypes', 'cbor2'} & set(sys.modules))"
    )
    assert run_python("-c", code).stdout == "set()\n"
