"""Trees, and an exact comparison of them, for the tests of every format."""

import json
import subprocess
import sys
from pathlib import Path

import cbor2
import msgpack
import numpy as np

ROOT = Path(__file__).parents[2]
FIRST_ID, SECOND_ID = "83h0200000000", "lrfckrk4a5oj6"


def assert_same(actual, expected):
    """Equal in type, dtype, shape and bits, with loaded arrays that are fresh."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
        assert actual.dtype.isnative
        assert actual.flags.c_contiguous and actual.flags.writeable and actual.flags.owndata
        assert actual.tobytes() == expected.astype(actual.dtype).tobytes()
    elif isinstance(expected, float | np.generic):
        assert np.array(actual).tobytes() == np.array(expected).tobytes()
    else:
        assert actual == expected


def module_tree(values, layout="ruda", ties=None):
    """A module tree of the arrays in `values`, with ids that count up."""
    params = {
        path: {"id": f"{index:012}0", "value": value}
        for index, (path, value) in enumerate(values.items())
    }
    return {"kind": "module", "layout": layout, "params": params, "ties": ties or {}}


def values_of(tree):
    return {path: param["value"] for path, param in tree["params"].items()}


def run_python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=60
    )


def burn_file(item, float_type="f32", int_type="i32"):
    metadata = {"float": float_type, "int": int_type, "version": "0.13.2"}
    return msgpack.packb({"metadata": metadata, "item": item, "_b": []})


def burn_tensor(values, dtype="F32"):
    array = np.array(values, "<f4")
    return {"bytes": array.tobytes(), "shape": list(array.shape), "dtype": dtype}


def optimizer_tree(state, rule=None, **extra):
    entry = {"version": 1, "rank": 1, "rule": rule, "path": None, "state": state, **extra}
    return {"kind": "optimizer", "states": {FIRST_ID: entry}}


def safetensors_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class Layered:
    """Stands for a module, which chooses its own form for each layout."""

    def to_tree(self):
        raise AssertionError("a foreign recorder must ask for the foreign tree")

    def to_foreign_tree(self, layout):
        return module_tree({layout: np.ones(1)}, layout)


def burnpack_file(document, data=b"", is_padded=True):
    """A `.bpk` file around a document, or around the bytes of one."""
    metadata = document if isinstance(document, bytes) else cbor2.dumps(document)
    head = b"NRUB\1\0" + len(metadata).to_bytes(4, "little") + metadata
    return head + bytes(-len(head) % 256 if is_padded else 0) + data


def burnpack_parts(data):
    """The document and the tensors' data in a padded `.bpk` file."""
    end = 10 + int.from_bytes(data[6:10], "little")
    return cbor2.loads(data[10:end]), data[end + -end % 256 :]


def descriptor(start, end, shape, dtype="F32", **more):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end], **more}
