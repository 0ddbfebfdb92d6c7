"""Damaged and hostile files give a RecorderError, and nothing worse."""

import copy
import gzip
import io
import json
import random
import tracemalloc

import cbor2
import msgpack
import numpy as np
import pytest

from ruda.record import (
    BurnpackRecorder,
    BurnRecorder,
    MsgpackRecorder,
    RecorderError,
    SafetensorsRecorder,
)
from ruda.record.listing import lines
from ruda.record.native import frames
from tests.record.helpers import (
    burn_file,
    burn_tensor,
    burnpack_file,
    burnpack_parts,
    descriptor,
    module_tree,
    optimizer_tree,
    safetensors_file,
)

# A damaged optimizer in a .bpk file can look like a module with scalars beside it.
pytestmark = pytest.mark.filterwarnings("ignore:a module has no place for")
RUDA, BURN, SAFETENSORS = MsgpackRecorder(chunk_size=16), BurnRecorder(), SafetensorsRecorder()
BURNPACK = BurnpackRecorder()
WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
MODULE = module_tree({"layers.0.w": WEIGHT, "mask": WEIGHT > 3}, ties={"head": "layers.0.w"})
OPTIMIZER = optimizer_tree({"time": 3, "moment_1": WEIGHT, "moment_2": WEIGHT}, "Adam")
FILES = {
    "ruda": (RUDA, RUDA.dumps({"model": MODULE, "other": (2**70, b"ab", np.int8(1), 0.5)})),
    "burn module": (BURN, BURN.dumps(MODULE)),
    "burn optimizer": (BURN, BURN.dumps(OPTIMIZER)),
    "burn 0.13": (
        BURN,
        burn_file({"w": {"id": "a-uuid", "param": {"value": [1.0, 2.0], "shape": [2]}}}),
    ),
    "burn gzip": (BURN, gzip.compress(BURN.dumps(MODULE), mtime=0)),
    "burnpack module": (BURNPACK, BURNPACK.dumps(MODULE)),
    "burnpack optimizer": (BURNPACK, BURNPACK.dumps(OPTIMIZER)),
    "burnpack 0.19": (
        BURNPACK,
        burnpack_file({"tensors": {"w": descriptor(0, 48, [3, 4])}}, WEIGHT.tobytes(), False),
    ),
    "safetensors": (SAFETENSORS, SAFETENSORS.dumps(MODULE)),
}
JSON_VALUES = [
    *(None, True, 0, -1, 2**40, 2**64 - 1, 1e300, "", "\0", "F32", "bf16", "bool", "object"),
    *([], [None], [[1]], [-1], [2**62, 2**62], [0, 2**63], [1] * 65, [1, 2.0], [1e300, 1.0]),
    *({}, {"id": 1, "param": 2}, {"Bool": []}, {"V2": {"Rank99": {}}}, {"a": "b"}),
]
MSGPACK_VALUES = [
    *JSON_VALUES,
    *(b"", b"abc", {1: 2}, {b"key": 1}, msgpack.Timestamp(1), burn_tensor([1])),
    *(msgpack.ExtType(code, data) for code in range(7) for data in (b"", b"\x01")),
]
CBOR_VALUES = [
    *JSON_VALUES,
    *(b"abc", {1: 2}, {b"key": 1}, 2**64, cbor2.undefined, cbor2.CBORSimpleValue(7), {"UInt": -1}),
    *({"Float": 1.0}, {"Bool": True}, {"ruda": "[]"}, {"ruda": '{"settings": {"head": 1}}'}),
]


def ruda_file(header, *chunks):
    """A file with right checksums, so that its content gets past them."""
    file = io.BytesIO()
    writer = frames.FrameWriter(file, 1)
    for chunk in (header, *chunks):
        writer.write(chunk)
    return file.getvalue()


def array_header(dtype, shape):
    return msgpack.packb(msgpack.ExtType(1, msgpack.packb([dtype, shape])))


def count_refused(load, inputs):
    """Any exception but RecorderError fails the test. What loads must also be printable."""
    refused = 0
    for data in inputs:
        try:
            assert all(line.isprintable() for line in lines(load(data)))
        except RecorderError:
            refused += 1
    return refused


def with_bit_flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def with_each_node_replaced(node, values):
    yield from values
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            changed = copy.copy(node)
            del changed[key]
            yield changed
            for child in with_each_node_replaced(node[key], values):
                changed = copy.copy(node)
                changed[key] = child
                yield changed


@pytest.mark.parametrize("name", FILES)
def test_every_truncation_is_named(name):
    recorder, data = FILES[name]
    for length in range(len(data)):
        # One byte is too few to tell gzip from anything else.
        with pytest.raises(RecorderError, match=None if length == 1 else "truncated"):
            recorder.loads(data[:length])


def test_every_bit_flip_in_rudas_format_is_found():
    data = FILES["ruda"][1]
    for bit in range(8 * len(data)):
        with pytest.raises(RecorderError, match=r"damaged|truncated"):
            RUDA.loads(with_bit_flipped(data, bit))


def test_chunks_that_are_swapped_foreign_or_extra_are_found():
    first, second = (RUDA.dumps(np.arange(start, start + 4)) for start in (0, 10))
    frame = 5 + 16 + 9
    swapped = first[: -2 * frame] + first[-frame:] + first[-2 * frame : -frame]
    for data in (swapped, first[:-frame] + second[-frame:], first + first[-frame:]):
        with pytest.raises(RecorderError, match="damaged"):
            RUDA.loads(data)


@pytest.mark.parametrize("name", FILES)
def test_seeded_flips_and_splices_raise_nothing_else(name):
    recorder, data = FILES[name]
    generator = random.Random(0)

    def damaged():
        flipped = with_bit_flipped(data, generator.randrange(8 * len(data)))
        start = generator.randrange(len(data))
        noise = generator.randbytes(generator.randrange(5))
        return flipped, data[:start] + noise + data[start + generator.randrange(5) :]

    assert count_refused(recorder.loads, (one for _ in range(1000) for one in damaged())) > 500


@pytest.mark.parametrize("name", ["burn module", "burn optimizer", "burn 0.13"])
def test_wrong_types_in_a_burn_file_raise_nothing_else(name):
    documents = with_each_node_replaced(msgpack.unpackb(FILES[name][1]), MSGPACK_VALUES)
    assert count_refused(BURN.loads, map(msgpack.packb, documents)) > 200


@pytest.mark.parametrize("name", ["burnpack module", "burnpack optimizer"])
def test_wrong_types_in_a_burnpack_file_raise_nothing_else(name):
    document, data = burnpack_parts(FILES[name][1])
    documents = with_each_node_replaced({"metadata": {"a": "b"}} | document, CBOR_VALUES)
    assert count_refused(BURNPACK.loads, (burnpack_file(one, data) for one in documents)) > 500


def test_wrong_types_behind_right_checksums_raise_nothing_else():
    header, *chunks = list(msgpack.Unpacker(io.BytesIO(FILES["ruda"][1])))[3::2]
    trees = with_each_node_replaced(msgpack.unpackb(header), MSGPACK_VALUES)
    headers = [*map(msgpack.packb, trees)]
    headers += [with_bit_flipped(header, bit) for bit in range(8 * len(header))]
    headers += [
        msgpack.packb(msgpack.ExtType(code, msgpack.packb(description)))
        for code in (1, 2, 3)
        for description in with_each_node_replaced(["float32", [3, 4]], MSGPACK_VALUES)
    ]
    assert count_refused(RUDA.loads, (ruda_file(one, *chunks) for one in headers)) > 1000


def test_wrong_types_in_a_safetensors_file_raise_nothing_else():
    data = FILES["safetensors"][1]
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    headers = list(with_each_node_replaced(header, JSON_VALUES))
    for ours in with_each_node_replaced(json.loads(header["__metadata__"]["ruda"]), JSON_VALUES):
        headers.append({**header, "__metadata__": {"ruda": json.dumps(ours)}})
    files = (safetensors_file(one, data[end:]) for one in headers)
    assert count_refused(SAFETENSORS.loads, files) > 500


def test_a_damaged_index_raises_nothing_else(tmp_path):
    path = tmp_path / "model.index.json"
    SafetensorsRecorder(max_shard_bytes=1).save(MODULE, path)
    text = path.read_bytes()

    def load(data):
        with open(path, "r+b") as file:
            file.truncate(file.write(data))
        return SAFETENSORS.load(path)

    indexes = with_each_node_replaced(json.loads(text), JSON_VALUES)
    inputs = [json.dumps(index).encode() for index in indexes]
    inputs += [text[:length] for length in range(len(text))] + [b'{"a":' * 100_000]
    inputs += [with_bit_flipped(text, bit) for bit in random.Random(0).sample(range(2000), 300)]
    assert count_refused(load, inputs) > 500


def nested(depth):
    return {"a": nested(depth - 1)} if depth else None


def shaped(shape, end=0):
    return {"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}


def doubled(times):
    """CBOR for a list that holds one list twice, and so on, by shared references."""
    value = []
    for _ in range(times):
        value = [value, value]
    return cbor2.dumps({"tensors": value}, value_sharing=True)


def tagged(tag, value):
    return burnpack_file({"tensors": {}, "metadata": cbor2.CBORTag(tag, value)})


# Each level declares a list as long as the file allows, which would add up to 400 MB.
GREEDY_LISTS = b"\xdd\0\1\x86\xa0" * 500 + bytes(100_000)
HOSTILE = {
    "ruda shape": (RUDA, ruda_file(array_header("float32", [2**30])), "truncated"),
    "ruda shapes that fit only singly": (
        RUDA,
        ruda_file(b"\xdc\x10\0" + array_header("int8", [50_000]) * 4096, bytes(50_000)),
        "truncated",
    ),
    "ruda empty shape": (RUDA, ruda_file(array_header("int8", [0, 2**62, 4])), "possible shape"),
    "ruda object dtype": (RUDA, ruda_file(array_header("object", [1]), bytes(8)), "'object'"),
    "ruda chunk": (RUDA, ruda_file(b"\0")[:26] + b"\xc6\xff\xff\xff\xff", "truncated"),
    "ruda lists": (RUDA, ruda_file(GREEDY_LISTS), "truncated"),
    "ruda deep": (RUDA, ruda_file(msgpack.packb(nested(101))), "nested"),
    "ruda deeper": (RUDA, ruda_file(b"\x91" * 100_000 + b"\0"), "nested"),
    "burn shape": (BURN, burn_file({"w": {**burn_tensor([1]), "shape": [2**30]}}), "needs"),
    "burn old shape": (BURN, burn_file({"w": {"value": [], "shape": [2**30]}}), "does not fit"),
    "burn bytes": (BURN, b"\x81\xa1a\xc6\xff\xff\xff\xff", "truncated"),
    "burn lists": (BURN, GREEDY_LISTS, "truncated"),
    "burn deep": (BURN, burn_file(nested(101)), "nested"),
    "burn deeper": (BURN, b"\x81\xa1a" * 100_000 + b"\0", "nested"),
    "burn long path": (BURN, burn_file({"a" * 100_000: [{}] * 10_000}), "1024 characters"),
    "burn bomb": (BURN, gzip.compress(bytes(2**20)) * 500, "gunzip"),
    "burnpack shape": (BURNPACK, burnpack_file({"tensors": shaped([2**30], 2**32)}), "truncated"),
    "burnpack empty shape": (BURNPACK, burnpack_file({"tensors": shaped([0, 2**62])}), "shape"),
    "burnpack shapes that fit only singly": (
        BURNPACK,
        burnpack_file(
            {"tensors": {str(name): descriptor(0, 2**18, [2**16]) for name in range(1000)}},
            bytes(2**18),
        ),
        "overlap",
    ),
    "burnpack metadata": (BURNPACK, b"NRUB\1\0\xff\xff\xff\xff\xa0", "truncated"),
    "burnpack bytes": (BURNPACK, burnpack_file(b"\x5a\xff\xff\xff\xff"), "end of stream"),
    "burnpack lists": (
        BURNPACK,
        burnpack_file(b"\x9a\0\1\x86\xa0" * 90 + bytes(100_000)),
        "end of stream",
    ),
    "burnpack empty maps": (BURNPACK, burnpack_file({"tensors": [{}] * 100_000}), "type dict"),
    "burnpack deep": (BURNPACK, burnpack_file(b"\x81" * 100_000 + b"\0"), "depth"),
    "burnpack shared values": (BURNPACK, burnpack_file(doubled(40)), "tag 28"),
    "burnpack shared strings": (BURNPACK, tagged(256, ["text", cbor2.CBORTag(25, 0)]), "tag 256"),
    "burnpack huge number": (BURNPACK, tagged(5, [2**40, 1]), "tag 5"),
    "burnpack pattern": (BURNPACK, tagged(35, "(a*)*"), "tag 35"),
    "burnpack numbers as keys": (BURNPACK, burnpack_file({"tensors": {1: 2}}), "map key"),
    "burnpack long path": (BURNPACK, burnpack_file({"tensors": {"a" * 2000: 0}}), "1024 char"),
    "safetensors shape": (SAFETENSORS, safetensors_file(shaped([2**30], 2**32)), "damaged"),
    "safetensors empty shape": (SAFETENSORS, safetensors_file(shaped([0, 2**62])), "shape"),
    "safetensors header": (SAFETENSORS, (2**62).to_bytes(8, "little") + b"{}", "damaged"),
    "safetensors deep": (SAFETENSORS, safetensors_file(b'{"a":' * 100_000), "damaged"),
    "safetensors deep metadata": (
        SAFETENSORS,
        safetensors_file({"__metadata__": {"ruda": "[" * 100_000}}),
        "not valid JSON",
    ),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_huge_declarations_are_refused_without_allocating_them(name):
    recorder, data, message = HOSTILE[name]
    tracemalloc.start()
    try:
        with pytest.raises(RecorderError, match=message):
            recorder.loads(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**22 + 150 * len(data)


@pytest.mark.parametrize(
    ("item", "message"),
    [([{}] * 2**19, "limit of 524288 maps"), ([*[None] * 2**18, {}], "limit of 262144 fields")],
    ids=["containers", "fields"],
)
def test_a_burn_file_of_countless_tiny_parts_is_refused(item, message):
    with pytest.raises(RecorderError, match=message):
        BURN.loads(burn_file(item))


def test_a_burnpack_file_over_burns_limits_is_refused(tmp_path):
    with pytest.raises(RecorderError, match="limit of 100000 tensors"):
        BURNPACK.loads(burnpack_file({"tensors": dict.fromkeys(map(str, range(100_001)))}))
    with open(tmp_path / "sparse.bpk", "wb") as file:
        file.write(b"NRUB\1\0" + (2**27).to_bytes(4, "little"))
        file.truncate(2**28)
    with pytest.raises(RecorderError, match="limit of 100 MiB"):
        BURNPACK.load(tmp_path / "sparse.bpk")
