"""Burn's files, against documents written out by hand and one real file."""

import gzip
import os
from pathlib import Path

import msgpack
import numpy as np
import pytest

from ruda.record import BurnRecorder, RecorderError, load_any
from tests.record.helpers import (
    FIRST_ID,
    SECOND_ID,
    Layered,
    assert_same,
    burn_file,
    burn_tensor,
    module_tree,
    optimizer_tree,
    values_of,
)
from tests.record.samples import awkward_arrays

RECORDER = BurnRecorder()
A, B, C, D = (np.array([value, value + 0.5], np.float32) for value in (9, 2, 3, 4))
TENSOR_A, TENSOR_B, TENSOR_C, TENSOR_D = map(burn_tensor, (A, B, C, D))


def written_item(tree):
    return msgpack.unpackb(RECORDER.dumps(tree))["item"]


def read_param(tensor, param_id=FIRST_ID, **types):
    tree = RECORDER.loads(burn_file({"w": {"id": param_id, "param": tensor}}, **types))
    return tree["params"]["w"]


@pytest.mark.parametrize("name", ["model.mpk", "model.mpk.gz"])
def test_awkward_arrays_round_trip(name, tmp_path):
    tree = {**module_tree(awkward_arrays(), "burn", {"tied.0": "strided"}), "constants": {}}
    RECORDER.save(tree, tmp_path / name)
    assert_same(RECORDER.load(tmp_path / name), tree)
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


def test_a_module_is_written_as_burn_0_21_lays_it_out():
    tree = module_tree(
        {"layers.0.weight": A, "layers.2.mask": A > 9}, ties={"head": "layers.0.weight"}
    )
    tree["constants"] = {"layers.0.stride": [None, None], "layers.0.bias": None}
    weight = {"id": "0000000000000", "param": TENSOR_A}
    mask = {"bytes": b"\0\1", "shape": [2], "dtype": {"Bool": "Native"}}
    assert msgpack.unpackb(RECORDER.dumps(tree)) == {
        "metadata": {
            "float": "f32",
            "int": "i32",
            "format": "burn_core::record::file::NamedMpkFileRecorder"
            "<burn_core::record::settings::FullPrecisionSettings>",
            "version": "0.21.0",
            "settings": "FullPrecisionSettings",
        },
        "item": {
            "layers": [
                {"weight": weight, "stride": [None, None], "bias": None},
                None,
                {"mask": {"id": "0000000000010", "param": mask}},
            ],
            "head": weight,
        },
        "_b": [],
    }


@pytest.mark.parametrize(
    ("precision", "rust", "dtype"), [("half", "half::binary16::f16", "f2"), ("double", "f64", "f8")]
)
def test_precision_converts_weights_and_never_optimizer_state(precision, rust, dtype):
    recorder = BurnRecorder(precision)
    data = recorder.dumps(module_tree({"w": A}))
    assert msgpack.unpackb(data)["metadata"]["float"] == rust
    assert_same(values_of(RECORDER.loads(data)), {"w": A.astype(dtype)})
    optimizer = optimizer_tree({"time": 1, "sum": A * 1e-9})
    assert_same(RECORDER.loads(recorder.dumps(optimizer)), optimizer)


def test_an_object_is_asked_for_burns_layout():
    assert list(written_item(Layered())) == ["burn"]


def test_parameters_without_ids_get_distinct_ones():
    tree = {"kind": "module", "params": {name: {"id": None, "value": A} for name in "ab"}}
    loaded = RECORDER.loads(RECORDER.dumps(tree))
    assert len({param["id"] for param in loaded["params"].values()}) == 2


def test_empty_records_keep_their_kind():
    for tree in (module_tree({}), {"kind": "optimizer", "states": {}}):
        assert RECORDER.loads(RECORDER.dumps(tree))["kind"] == tree["kind"]


def test_one_id_is_a_tie_only_where_the_values_agree():
    item = {
        name: {"id": FIRST_ID, "param": tensor}
        for name, tensor in [("a", TENSOR_A), ("b", TENSOR_A), ("stale", TENSOR_B)]
    }
    tree = RECORDER.loads(burn_file(item))
    assert tree["ties"] == {"b": "a"}
    assert_same(values_of(tree), {"a": A, "stale": B})


def test_enums_constants_and_a_final_newline_are_read():
    item = {"block": {"Dense": {"w": {"id": FIRST_ID, "param": TENSOR_A}, "stride": [None, None]}}}
    tree = RECORDER.loads(burn_file(item) + b"\n")
    assert list(tree["params"]) == ["block.Dense.w"]
    assert tree["constants"] == {"block.Dense.stride": [None, None]}


def test_old_ids_are_normalised_the_same_way_everywhere():
    assert read_param(TENSOR_A, "83h0200000")["id"] == FIRST_ID
    uuid = "30b82c23-788d-4d63-a743-ada258d5f13c"
    param_id = read_param(TENSOR_A, uuid)["id"]
    assert param_id == "phq7a00fl84ce"  # the first 8 bytes of its SHA-256
    optimizer = RECORDER.loads(burn_file({uuid: {"V1": {"Rank1": {"momentum": None}}}}))
    assert list(optimizer["states"]) == [param_id]


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        ("Bool", b"\0\1"),
        ({"Bool": "Native"}, b"\0\1"),
        ({"Bool": "U8"}, b"\0\2"),
        ({"Bool": "U32"}, b"\0\0\0\0\1\0\0\0"),
    ],
)
def test_every_spelling_of_bool_is_read(dtype, data):
    value = read_param({"bytes": data, "shape": [2], "dtype": dtype})["value"]
    assert_same(value, np.array([False, True]))


@pytest.mark.parametrize(
    ("values", "types", "expected"),
    [
        ([1.5, -2.0], {}, np.array([1.5, -2], np.float32)),
        ([0.1], {"float_type": "f64"}, np.array([0.1])),
        ([0x3C00, 0xC000], {"float_type": "half::binary16::f16"}, np.array([1, -2], np.float16)),
        ([3, -4], {"float_type": "half::binary16::f16", "int_type": "i16"}, np.int16([3, -4])),
        ([3, 4], {}, np.array([3, 4], np.int32)),
        ([True, False], {}, np.array([True, False])),
        ([], {}, np.zeros(0, np.float32)),
    ],
)
def test_tensors_of_burn_0_13_take_their_type_from_the_metadata(values, types, expected):
    assert_same(read_param({"value": values, "shape": [len(values)]}, **types)["value"], expected)


def test_a_quantized_tensor_is_refused_by_name():
    with pytest.raises(RecorderError, match=r"'w'.*quantized \(QFloat\)"):
        read_param(burn_tensor([1], {"QFloat": {"level": "Tensor"}}))


ADAM = {"time": 7, "moment_1": TENSOR_A, "moment_2": TENSOR_B}
ADAN = {"exp_avg": A, "exp_avg_sq": B, "exp_avg_diff": C, "neg_pre_grad": D}


@pytest.mark.parametrize(
    ("rule", "state", "groups"),
    [
        ("Sgd", {}, {"momentum": None}),
        ("Sgd", {"velocity": A}, {"momentum": {"velocity": TENSOR_A}}),
        ("Muon", {"velocity": A}, {"momentum": {"velocity": TENSOR_A}}),
        (
            "Adam",
            {"time": 7, "moment_1": A, "moment_2": B},
            {"momentum": {**ADAM, "max_moment_2": None}},
        ),
        (
            "AdamW",
            {"time": 7, "moment_1": A, "moment_2": B, "max_moment_2": C},
            {"momentum": {**ADAM, "max_moment_2": TENSOR_C}},
        ),
        ("AdaGrad", {"time": 7, "sum": A}, {"lr_decay": {"time": 7, "sum": TENSOR_A}}),
        (
            "RmsProp",
            {"square_avg": A},
            {
                "square_avg": {"square_avg": TENSOR_A},
                "centered": {"grad_avg": None, "avg": TENSOR_A},
                "momentum": None,
            },
        ),
        (
            "RmsProp",
            {"square_avg": A, "grad_avg": B, "buf": C},
            {
                "square_avg": {"square_avg": TENSOR_A},
                "centered": {"grad_avg": TENSOR_B, "avg": burn_tensor([5, 3.25])},
                "momentum": {"buf": TENSOR_C},
            },
        ),
        (
            "Adan",
            {"time": 7, **ADAN},
            {"momentum": {"time": 7, **{name: burn_tensor(ADAN[name]) for name in ADAN}}},
        ),
    ],
)
def test_optimizer_states_map_to_burns_and_back(rule, state, groups):
    item = {FIRST_ID: {"V1": {"Rank1": groups}}}
    assert written_item({**optimizer_tree({"time": 7, **state}, rule), "schedule": 3}) == item
    loaded = RECORDER.loads(burn_file(item))
    assert_same(loaded, optimizer_tree(state))
    assert written_item(loaded) == item


def test_adam_state_from_before_amsgrad_is_read():
    tree = RECORDER.loads(burn_file({SECOND_ID: {"V1": {"Rank1": {"momentum": ADAM}}}}))
    assert_same(tree["states"][SECOND_ID]["state"], {"time": 7, "moment_1": A, "moment_2": B})


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (optimizer_tree({"time": 1, "velocity": A}, "Lion"), "no rule 'Lion'"),
        (optimizer_tree({"time": 1, "master": A}, "Sgd"), "master"),
        (optimizer_tree({"time": 1, "branch": 0}, "Sgd"), "branch"),
        (optimizer_tree({"time": 1}, "Sgd", branch="left"), "branch"),
        (optimizer_tree({"time": 1, "moment_1": A}, "Adam"), "not those of Burn's Adam"),
        (optimizer_tree({"time": 1}, "Sgd", rank=9), "Rank9"),
        ({"weights": A}, "a module or an optimizer"),
        (module_tree({"w": A}, "pytorch"), "PyTorch's layout"),
        (module_tree({"w": A, "w.x": A}), "overlaps"),
        (module_tree({"w": A}, ties={"v": "absent"}), "tied to 'absent'"),
        ({**module_tree({}), "constants": {"epsilon": 1e-5}}, "must be None"),
        (module_tree({"w": np.broadcast_to(np.float32(0), 2**30)}), "4 GiB"),
    ],
)
def test_what_burn_cannot_hold_is_refused(tree, message):
    with pytest.raises(RecorderError, match=message):
        RECORDER.dumps(tree)


def test_a_real_file_gives_its_ids_and_values_and_is_written_back_unchanged():
    if "RUDA_REFERENCE_DATA" not in os.environ:
        pytest.skip("set RUDA_REFERENCE_DATA to a folder that has burn_modern_lstm.mpk")
    path = Path(os.environ["RUDA_REFERENCE_DATA"], "burn_modern_lstm.mpk")
    original = msgpack.unpackb(path.read_bytes().rstrip(b"\n"))["item"]
    tree = load_any(path)
    assert (len(tree["params"]), tree["layout"], tree["ties"]) == (42, "burn", {})
    raw = original["stacked_lstm"]["layers"][0]["weight_hh"]["weight"]["param"]["bytes"]
    assert_same(
        tree["params"]["stacked_lstm.layers.0.weight_hh.weight"],
        {"id": "8ip649kvumlq8", "value": np.frombuffer(raw, "<f2").reshape(32, 128)},
    )
    assert written_item(tree) == original
    assert_same(RECORDER.loads(gzip.compress(path.read_bytes())), tree)
