"""safetensors files, against the library itself."""

import json
import re
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from ruda.record import RecorderError, SafetensorsRecorder, load_any
from tests.record.helpers import (
    Layered,
    assert_same,
    module_tree,
    optimizer_tree,
    safetensors_file,
    values_of,
)
from tests.record.samples import awkward_arrays

RECORDER = SafetensorsRecorder()
INDEX = "model.safetensors.index.json"
SQUARE = np.array([[1, 2], [3, 4]], np.float32)


def renamed(names, rename):
    data = safetensors.numpy.save(dict.fromkeys(names, SQUARE))
    return set(SafetensorsRecorder(layout="ruda", rename=rename).loads(data)["params"])


@pytest.mark.parametrize(("name", "size"), [("model.safetensors", None), (INDEX, 100)])
def test_awkward_arrays_round_trip_with_ids_ties_and_order(name, size, tmp_path):
    tree = module_tree(awkward_arrays(), ties={"head.weight": "strided"})
    SafetensorsRecorder(max_shard_bytes=size).save(tree, tmp_path / name)
    loaded = RECORDER.load(tmp_path / name)
    assert_same(loaded, tree)
    assert list(loaded["params"]) == list(tree["params"])


@pytest.mark.parametrize("name", ["model.safetensors", INDEX])
def test_a_module_without_parameters_round_trips(name, tmp_path):
    RECORDER.save(module_tree({}), tmp_path / name)
    assert load_any(tmp_path / name) == module_tree({})


def test_the_library_reads_what_ruda_writes():
    data = SafetensorsRecorder("half").dumps(module_tree({"w": SQUARE.T}, ties={"v": "w"}))
    tensors = safetensors.numpy.load(data)
    assert list(tensors) == ["w"]
    assert_same(tensors["w"].copy(), SQUARE.T.astype(np.float16))


@pytest.mark.parametrize(
    ("metadata", "option", "layout"),
    [(None, None, "ruda"), (None, "pytorch", "pytorch"), ({"format": "pt"}, None, "pytorch")],
)
def test_a_foreign_file_is_tagged_and_not_converted(metadata, option, layout):
    data = safetensors.numpy.save({"table": SQUARE}, metadata)
    expected = {**module_tree({}, layout), "params": {"table": {"id": None, "value": SQUARE}}}
    assert_same(SafetensorsRecorder(layout=option).loads(data), expected)


@pytest.mark.parametrize(("option", "layout"), [(None, "ruda"), ("pytorch", "pytorch")])
def test_an_object_is_asked_for_the_layout(option, layout):
    tree = RECORDER.loads(SafetensorsRecorder(layout=option).dumps(Layered()))
    assert (tree["layout"], list(tree["params"])) == (layout, [layout])


def test_a_known_layout_is_never_relabelled():
    tree, recorder = module_tree({"w": SQUARE}), SafetensorsRecorder(layout="pytorch")
    with pytest.raises(RecorderError, match="layout 'ruda', not 'pytorch'"):
        recorder.dumps(tree)
    with pytest.raises(RecorderError, match="layout 'ruda', not 'pytorch'"):
        recorder.loads(RECORDER.dumps(tree))


def test_bfloat16_passes_to_and_from_pytorch():
    torch = pytest.importorskip("torch")
    import safetensors.torch

    weight = torch.tensor([[1.5, -3e30]], dtype=torch.bfloat16)
    tree = RECORDER.loads(safetensors.torch.save({"w": weight}))
    assert_same(values_of(tree), {"w": weight.float().numpy().astype(ml_dtypes.bfloat16)})
    assert torch.equal(safetensors.torch.load(RECORDER.dumps(tree))["w"], weight)


def test_renaming_matches_whole_components_in_order():
    names = ["model.h.0.gamma", "model.h.0.gamma_scale", "model.log_gamma"]
    rules = {r"^model\.": "", r"h\.(\d+)": r"layers.\1", r"\.gamma": ".weight", "gamma": "x"}
    with pytest.warns(UserWarning, match="'gamma' matches none") as caught:
        assert renamed(names, rules) == {"layers.0.weight", "layers.0.gamma_scale", "log_gamma"}
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rules", [{"^": "net."}, {"(.*)": r"net.\1"}, {r"^(a\.)?": r"net.\1"}, {"$": ".w"}]
)
def test_a_rule_adds_a_prefix_or_a_suffix_as_re_sub_does(rules):
    ((pattern, replacement),), names = rules.items(), ["a.b", "c"]
    assert renamed(names, rules) == {re.sub(pattern, replacement, x, count=1) for x in names}


def test_a_rule_that_matches_nothing_warns_on_saving_too():
    with pytest.warns(UserWarning, match=r"'wei' matches none of the names \['weight'\]"):
        SafetensorsRecorder(rename={"wei": "x"}).dumps(module_tree({"weight": SQUARE}))


def test_renaming_on_save_follows_ties():
    tree = module_tree({"a.w": SQUARE}, ties={"b.w": "a.w"})
    loaded = RECORDER.loads(SafetensorsRecorder(rename={"w": "weight"}).dumps(tree))
    assert_same(loaded, module_tree({"a.weight": SQUARE}, ties={"b.weight": "a.weight"}))


def test_renaming_two_names_to_one_is_refused():
    with pytest.raises(RecorderError, match="both 'a' and 'b' into 'c'"):
        renamed(["a", "b"], {"a|b": "c"})


@pytest.mark.parametrize(
    "options",
    [{"layout": "jax"}, {"max_shard_bytes": 0}, {"rename": {"(": ""}}, {"rename": {"a": r"\1"}}],
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SafetensorsRecorder(**options)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (optimizer_tree({"time": 1}), "only a module"),
        (module_tree({"__metadata__": SQUARE}), "reserves the name"),
        (module_tree({"\udc80": SQUARE}), "not valid Unicode"),
        ({"kind": "module", "params": {"w": SQUARE}}, "an array as 'value'"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(tree, message):
    with pytest.raises(RecorderError, match=message):
        RECORDER.dumps(tree)


def test_an_unsupported_dtype_is_named():
    header = {"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}
    with pytest.raises(RecorderError, match=r"'w'.*F8_E4M3.*leave it out"):
        RECORDER.loads(safetensors_file(header, b"\0"))


def test_a_missing_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(RecorderError, match="pip install safetensors"):
        RECORDER.dumps(module_tree({}))


def test_shards_respect_their_size_and_replace_the_earlier_ones(tmp_path):
    recorder = SafetensorsRecorder(max_shard_bytes=32)
    recorder.save(module_tree(dict.fromkeys("vwxyz", SQUARE)), tmp_path / INDEX)
    recorder.save(module_tree({"a": SQUARE, "b": SQUARE, "c": np.ones(9)}), tmp_path / INDEX)
    index = json.loads((tmp_path / INDEX).read_text())
    shards = sorted(set(index["weight_map"].values()))
    assert {path.name for path in tmp_path.iterdir()} == {INDEX, *shards}
    contents = [set(safetensors.numpy.load_file(tmp_path / shard)) for shard in shards]
    assert contents == [{"a", "b"}, {"c"}]
    assert index["metadata"]["total_size"] == 104


def test_a_copied_index_keeps_its_shards(tmp_path):
    best = module_tree({"w": SQUARE})
    RECORDER.save(best, tmp_path / INDEX)
    shutil.copy(tmp_path / INDEX, tmp_path / "best.index.json")
    RECORDER.save(module_tree({"w": -SQUARE}), tmp_path / INDEX)
    assert_same(RECORDER.load(tmp_path / "best.index.json"), best)


def test_shards_need_an_index_path(tmp_path):
    with pytest.raises(RecorderError, match=r"index\.json"):
        SafetensorsRecorder(max_shard_bytes=8).save(module_tree({}), tmp_path / "a.safetensors")


def foreign_index(folder, weight_map):
    safetensors.numpy.save_file({"a": SQUARE}, folder / "1", {"format": "pt"})
    safetensors.numpy.save_file({"b": -SQUARE}, folder / "2", {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder / INDEX


def test_foreign_shards_are_read(tmp_path):
    tree = load_any(foreign_index(tmp_path, {"a": "1", "b": "2"}))
    assert tree["layout"] == "pytorch"
    assert_same(values_of(tree), {"a": SQUARE, "b": -SQUARE})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("start", ["", "\ufeff", "\ufeff\r\n  "])
def test_an_index_that_an_editor_saved_is_read(encoding, start, tmp_path):
    index = foreign_index(tmp_path, {"a": "1", "b": "2"})
    index.write_bytes((start + index.read_text()).encode(encoding))
    assert_same(values_of(load_any(index)), {"a": SQUARE, "b": -SQUARE})


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "1", "b": "3"}, "shard '3'.*No such file"),
        ({"a": "1", "b": "1"}, r"lack \['b'\]"),
        ({"a": "2", "b": "1"}, "does not put 'b' there"),
        ({"a": "inner/../1"}, "not a file beside the index"),
        ({"a": INDEX}, "not safetensors"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_is_refused(weight_map, message, tmp_path):
    with pytest.raises(RecorderError, match=message):
        RECORDER.load(foreign_index(tmp_path, weight_map))
