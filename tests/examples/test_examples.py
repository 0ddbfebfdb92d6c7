import functools
import gzip
import http.server
import importlib
import re
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ruda
from ruda.record import load_any

STEMS = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
VERSE = "naïve 日本\nabc def.\n"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def run(example, monkeypatch, capsys):
    def run(name, *arguments, backend=ruda.NumpyBackend):
        choice = "cpu" if backend is ruda.NumpyBackend else "cuda"
        monkeypatch.setattr(sys, "argv", [name, "--backend", choice, *map(str, arguments)])
        example(name).main()
        return capsys.readouterr().out

    return run


def last_accuracy(output):
    return float(re.findall(r"test accuracy ([\d.]+)", output)[-1])


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


@pytest.fixture
def stripes(tmp_path):
    """IDX files in which the label tells which rows are bright. Half of them are gzipped."""
    labels = np.arange(64) % 4
    images = np.broadcast_to((np.arange(28) // 7 == labels[:, None])[..., None] * 255, (64, 28, 28))
    (folder := tmp_path / "stripes").mkdir()
    for stem, array in zip(STEMS, [images, labels] * 2):
        if stem.startswith("train"):
            (folder / f"{stem}.gz").write_bytes(gzip.compress(idx(array)))
        else:
            (folder / stem).write_bytes(idx(array))
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the URL under which a local server offers it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.fixture
def fashion(run, stripes, server):
    return lambda name, *more, **options: run(
        name, "--data", stripes, "--url", server[1], *more, **options
    )


def test_digits(run, make_backend, tmp_path):
    pytest.importorskip("sklearn")
    output = run("digits", "--epochs", 3, "--out", tmp_path / "digits.ruda", backend=make_backend)
    assert last_accuracy(output) > 0.9
    assert load_any(tmp_path / "digits.ruda")["params"]["out.bias"]["value"].shape == (10,)


def test_fashion_mlp(fashion, make_backend):
    assert last_accuracy(fashion("fashion_mnist", backend=make_backend)) == 1


def test_fashion_cnn_trains_and_resumes(fashion, make_backend, tmp_path):
    arguments = ["fashion_cnn", "--folder", tmp_path / "run"]
    assert last_accuracy(fashion(*arguments, backend=make_backend)) == 1
    assert fashion(*arguments, backend=make_backend).startswith("resumed")


def test_a_missing_file_is_downloaded_and_kept_only_if_it_is_whole(fashion, stripes, server):
    wanted, offered = stripes / f"{STEMS[1]}.gz", server[0] / f"{STEMS[1]}.gz"
    whole = wanted.read_bytes()
    wanted.unlink()
    with pytest.raises(SystemExit, match=r"cannot download.*404.*--data"):
        fashion("fashion_mnist")
    offered.write_bytes(whole[:-9])
    with pytest.raises(SystemExit, match=r"cannot download.*damaged"):
        fashion("fashion_mnist")
    assert len(list(stripes.iterdir())) == 3
    offered.write_bytes(whole)
    assert "downloading" in fashion("fashion_mnist", "--epochs", 1)
    assert wanted.read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no IDX file"),
        (b"<html>", "no IDX file.*<html>"),
        (idx(np.ones(64))[:-1], r"shape \(64,\), but has 63"),
        (idx(np.ones(60)), "60 t10k labels for images"),
    ],
    ids=["empty", "web page", "cut", "other length"],
)
def test_a_bad_idx_file_is_explained(fashion, stripes, content, message):
    (stripes / STEMS[3]).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        fashion("fashion_mnist")


def test_char_gpt_learns_a_verse(run, make_backend, tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE * 50, "utf-16")
    options = [
        "--encoding=utf-16",
        "--context=4",
        "--width=16",
        "--layers=1",
        "--sample=40",
        "--temperature=0",
    ]
    assert VERSE * 2 in run("char_gpt", tmp_path / "verse.txt", *options, backend=make_backend)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_is_utf_8_by_default(example, tmp_path, mark, ending):
    (tmp_path / "text").write_bytes((mark + VERSE).replace("\n", ending).encode())
    assert example("char_gpt").read_text(tmp_path / "text") == VERSE


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32"])
def test_other_text_needs_its_encoding(example, run, tmp_path, encoding):
    (tmp_path / "text").write_text("café noir", encoding)
    with pytest.raises(SystemExit, match=r"text as utf-8.*decode byte.*--encoding"):
        run("char_gpt", tmp_path / "text")
    assert example("char_gpt").read_text(tmp_path / "text", encoding) == "café noir"


def test_an_unknown_encoding_and_a_missing_text_are_named(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="No such file"):
        run("char_gpt", "~/text")
    (tmp_path / "text").touch()
    with pytest.raises(SystemExit, match=r"unknown encoding: ansi2.*--encoding"):
        run("char_gpt", "~/text", "--encoding=ansi2")


def test_a_short_text_is_refused(run, tmp_path, capsys):
    (tmp_path / "text").touch()
    with pytest.raises(SystemExit):
        run("char_gpt", tmp_path / "text")
    assert "has 0 characters" in capsys.readouterr().err
