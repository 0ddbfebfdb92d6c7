"""ruda's own format: what it keeps, what it refuses, and its bytes."""

import collections
import enum
import io
import struct
import tracemalloc
import zlib

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from ruda.record import MsgpackRecorder, RecorderError, migrations
from ruda.record.native import frames
from tests.record.helpers import assert_same, module_tree, values_of
from tests.record.samples import DTYPES, awkward_arrays

RECORDER = MsgpackRecorder()


def round_trip(record, **options):
    return RECORDER.loads(MsgpackRecorder(**options).dumps(record))


@pytest.mark.parametrize("chunk_size", [8, 16, 27, 100, 2**20])
def test_awkward_arrays_round_trip(chunk_size, tmp_path):
    tree = {**awkward_arrays(), "hundred": np.linspace(0, 1, 100, dtype=np.float32)}
    recorder = MsgpackRecorder(chunk_size=chunk_size)
    recorder.save(tree, tmp_path / "file")
    assert_same(RECORDER.load(tmp_path / "file"), tree)
    assert (tmp_path / "file").read_bytes() == recorder.dumps(tree)


def test_scalars_keep_their_types_and_keys_their_order():
    tree = {
        "z": [None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**63) - 1, -(7**200), 2**127],
        "a": [0.1, -0.0, float("nan"), "", "é\0\udc80", b"", b"\xff" * 40, (), (1, ([], {}))],
        "numpy": [dtype.type(1) for dtype in DTYPES],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    loaded = round_trip(tree, chunk_size=16)
    assert_same(loaded, tree)
    assert list(loaded) == list(tree)


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text("aé.\0"),
    st.binary(),
    numpy_strategies.arrays(
        st.sampled_from(DTYPES[:-1]), numpy_strategies.array_shapes(min_dims=0, min_side=0)
    ).map(np.transpose),
)
TREES = st.recursive(
    LEAVES,
    lambda tree: st.lists(tree) | st.tuples(tree, tree) | st.dictionaries(st.text("ab."), tree),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(TREES, st.integers(8, 64))
def test_any_plain_tree_round_trips(tree, chunk_size):
    assert_same(round_trip(tree, chunk_size=chunk_size), tree)


def test_objects_become_their_trees_at_any_depth():
    class Record:
        def __init__(self, tree):
            self.to_tree_result = tree

        def to_tree(self):
            return self.to_tree_result

        def to_foreign_tree(self, layout):
            raise AssertionError("ruda's format has no foreign layout")

    assert round_trip(Record({"inner": [Record(3)]})) == {"inner": [3]}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1: 2}, "has the key 1"),
        ({3}, "is a set"),
        (collections.namedtuple("Pair", "a b")(1, 2), "is a Pair"),
        (collections.defaultdict(list), "is a defaultdict"),
        (enum.IntEnum("Color", "RED").RED, "is a Color"),
        (np.ma.array([1, 2], mask=[0, 1]), "is a MaskedArray"),
        (np.array([1j]), "has dtype complex128"),
        (np.array([object()]), "has dtype object"),
    ],
)
def test_what_would_not_come_back_is_refused_by_path(value, message):
    with pytest.raises(RecorderError, match=f"'record.extra.0' {message}"):
        RECORDER.dumps({"extra": [value]})


def test_the_deepest_tree_that_saves_also_loads():
    tree = 1
    for _ in range(100):
        tree = (tree,)
    assert round_trip(tree) == tree
    with pytest.raises(RecorderError, match="nested more than 100"):
        RECORDER.dumps([tree])


def test_a_cycle_is_refused():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(RecorderError, match="contain itself"):
        RECORDER.dumps(cycle)


@pytest.mark.parametrize(
    ("precision", "floats", "brain"),
    [("half", np.float16, ml_dtypes.bfloat16), ("double", np.float64, np.float64)],
)
def test_precision_changes_only_the_float_parameters_of_modules(precision, floats, brain):
    small = np.array([1e-9, 0.1], np.float32)

    def tree(floats, brain):
        values = {"w": small.astype(floats), "b": np.ones(2, brain), "count": np.arange(3)}
        return {
            "models": [{**module_tree(values), "extra": small}],
            "optimizer": {"kind": "optimizer", "params": {"w": small}, "states": {"v": small}},
            "params": small,
        }

    saved = tree(np.float32, ml_dtypes.bfloat16)
    assert_same(round_trip(saved, precision=precision), tree(floats, brain))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_half_precision_never_makes_a_finite_weight_infinite(dtype):
    fits = np.array([65519, -np.inf, np.nan], dtype)
    loaded = round_trip(module_tree({"w": fits}), precision="half")
    np.testing.assert_array_equal(values_of(loaded)["w"], [65504, -np.inf, np.nan])
    too_large = np.zeros(1000, dtype)
    too_large[500] = -65520
    with pytest.raises(RecorderError, match=r"norm\.variance.*inf in float16.*full"):
        round_trip(module_tree({"norm.variance": too_large}), precision="half")


@pytest.mark.parametrize("options", [{"precision": "f16"}, {"chunk_size": 0}, {"chunk_size": 1e6}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MsgpackRecorder(**options)


def test_version_1_is_these_bytes():
    """Built from the manual's description alone. This must hold in every release."""
    tree = {"w": np.arange(3, dtype=np.int32), "t": (2**64, b"ab", np.float16(1)), "x": 0.5}
    header = {
        "w": msgpack.ExtType(1, msgpack.packb(["int32", [3]])),
        "t": [
            msgpack.ExtType(5, b""),
            msgpack.ExtType(4, bytes(8) + b"\1"),
            msgpack.ExtType(3, msgpack.packb(["uint8", [2]])),
            msgpack.ExtType(2, msgpack.packb(["float16", []])),
        ],
        "x": 0.5,
    }
    chunks = [msgpack.packb(header), struct.pack("<2i", 0, 1), struct.pack("<i", 2), b"ab", b"\0<"]
    data = b"\xabruda.record\xce\0\0\0\1"
    checksum = zlib.crc32(data)
    data += struct.pack(">BI", 0xCE, checksum)
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
        data += struct.pack(">BI", 0xC6, len(chunk)) + chunk + struct.pack(">BI", 0xCE, checksum)

    assert_same(RECORDER.loads(data), tree)
    assert MsgpackRecorder(chunk_size=8).dumps(tree) == data
    stock = list(msgpack.Unpacker(io.BytesIO(data)))
    assert stock[:2] == ["ruda.record", 1]
    assert stock[3::2] == chunks


def test_a_newer_file_says_so():
    file = io.BytesIO()
    frames.FrameWriter(file, 2)
    with pytest.raises(RecorderError, match=r"written by a newer ruda.*version 2.*upgrade"):
        RECORDER.loads(file.getvalue() + b"a layout that this release does not know")


def test_migrations_run_in_order_from_the_version_of_the_file(monkeypatch):
    first = RECORDER.dumps([1])
    monkeypatch.setattr(migrations, "STEPS", [lambda tree: [*tree, "to 2"]])
    second = RECORDER.dumps([2])
    migrations.STEPS.append(lambda tree: [*tree, "to 3"])
    assert RECORDER.loads(first) == [1, "to 2", "to 3"]
    assert RECORDER.loads(second) == [2, "to 3"]
    assert round_trip([3]) == [3]


def test_large_arrays_between_small_values_round_trip_and_are_verified():
    large = [np.full(2**19, value, np.int32) for value in (-1, -2, -3, -4)]
    tree = [large[0], b"between", large[1], np.arange(3), large[2], np.int8(5), large[3]]
    data = bytearray(RECORDER.dumps(tree))
    assert_same(RECORDER.loads(data), tree)
    data[len(data) // 3] ^= 1
    with pytest.raises(RecorderError, match="wrong checksum"):
        RECORDER.loads(data)


def test_a_200_megabyte_tensor_round_trips(tmp_path):
    array = np.arange(50_000_000, dtype=np.uint32)
    RECORDER.save(array, tmp_path / "large")
    assert np.array_equal(RECORDER.load(tmp_path / "large"), array)
    (tmp_path / "large").unlink()


@pytest.mark.parametrize("precision", ["full", "half"])
def test_saving_a_transposed_weight_makes_no_whole_copy(precision, tmp_path):
    weight = np.ones((3000, 3000), np.float32).T
    tracemalloc.start()
    try:
        MsgpackRecorder(precision).save(module_tree({"w": weight}), tmp_path / "file")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weight.nbytes / 10


@pytest.mark.slow
def test_a_tensor_above_4_gibibytes_round_trips(tmp_path):
    array = np.arange(2**29 + 1001, dtype=np.uint64)
    assert array.nbytes > 2**32
    RECORDER.save({"large": array, "after": b"end"}, tmp_path / "huge")
    loaded = RECORDER.load(tmp_path / "huge")
    (tmp_path / "huge").unlink()
    assert np.array_equal(loaded["large"], array)
    assert loaded["after"] == b"end"
