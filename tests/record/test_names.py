"""Renaming the tensors of a safetensors file by a table, or by a function."""

import numpy as np
import pytest
import safetensors.numpy

from ruda import Module, NumpyBackend, nn
from ruda.record import RecorderError, SafetensorsRecorder
from tests.record.helpers import assert_same, module_tree, values_of

pytestmark = pytest.mark.filterwarnings("error")
VALUE = np.ones(2, np.float32)


def loaded(file_names, **options):
    data = safetensors.numpy.save(dict.fromkeys(file_names, VALUE))
    return set(SafetensorsRecorder(**options).loads(data)["params"])


def saved(paths, **options):
    data = SafetensorsRecorder(**options).dumps(module_tree(dict.fromkeys(paths, VALUE)))
    return set(safetensors.numpy.load(data))


@pytest.mark.parametrize(
    ("table", "theirs", "ours"),
    [
        ({"h.*.attn": "body.*.mha"}, "h.11.attn.q.weight", "body.11.mha.q.weight"),
        ({"h.*.experts.*": "blocks.*.mlp_*"}, "h.1.experts.20.w", "blocks.1.mlp_20.w"),
        ({"cls_token": "token"}, "cls_token", "token"),
        ({"bert": ""}, "bert.body.w", "body.w"),
        ({"": "net"}, "w", "net.w"),
        ({"bert": "", "head": "head"}, "head.w", "head.w"),
        ({"a": "b", "b": "a"}, "a.w", "b.w"),
        ({"h.*": "body.*", "h.*.ln": "body.*.norm"}, "h.0.ln.w", "body.0.norm.w"),
        ({"h.*": "body.*", "h.0": "first"}, "h.0.w", "first.w"),
        ({"x": None, "x.kept": "y"}, "x.kept.w", "y.w"),
    ],
)
def test_a_table_works_both_ways_in_any_order(table, theirs, ours):
    for names in (table, dict(reversed(table.items()))):
        assert loaded([theirs], name_table=names) == {ours}
        assert saved([ours], name_table=names) == {theirs}


def test_an_entry_fits_only_whole_parts_at_the_start():
    others = {"a.b_1.w", "body.a.b.w", "a_b.w"}
    assert loaded([*others, "a.b.w"], name_table={"a.b": "c"}) == {*others, "c.w"}
    assert saved([*others, "a.b.w"], name_table={"c": "a.b"}) == {*others, "c.w"}


class Net(Module):
    def __init__(self):
        self.tokens = nn.Embedding(5, 2, backend=NumpyBackend())
        self.layers = [nn.Linear(2, 3, bias=False, backend=NumpyBackend()) for _ in range(2)]
        self.norm = nn.RmsNorm(3, backend=NumpyBackend())


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_one_recorder_loads_a_published_file_and_writes_it_again(name, tmp_path):
    shapes = {"wte": (5, 2), "h.0.fc": (3, 2), "h.1.fc": (3, 2), "ln_f": (3,)}
    draw = np.random.RandomState(0).standard_normal
    weights = {f"model.{x}.weight": draw(shape).astype("float32") for x, shape in shapes.items()}
    extras = {"lm_head.weight": weights["model.wte.weight"], "model.h.1.mask": np.ones(2, bool)}
    safetensors.numpy.save_file(weights | extras, tmp_path / "theirs")
    names = {"model.wte": "tokens", "model.h.*.fc": "layers.*", "model.ln_f": "norm"}
    names |= {"lm_head": None, "model.h.*.mask": None, "pooler": None}
    recorder = SafetensorsRecorder(layout="pytorch", name_table=names)

    model = Net().load_file(tmp_path / "theirs", recorder)
    assert np.array_equal(model.layers[1].weight.value.numpy(), weights["model.h.1.fc.weight"].T)
    model.save_file(tmp_path / name, recorder)
    assert_same(values_of(SafetensorsRecorder().load(tmp_path / name)), weights)
    assert Net().load_file(tmp_path / name, recorder).norm.gamma.id == model.norm.gamma.id


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        ({"a": "c", "b": "c"}, ValueError, "both 'a' and 'b' stand for 'c'"),
        ({"h.*": "body"}, ValueError, r"same number of \*"),
        ({"model.": ""}, ValueError, "no dot at its ends"),
        ({"**.a": "**.b"}, ValueError, r"at most one \*"),
        ({"a": 1}, TypeError, "name_table must map"),
        (["a"], TypeError, "name_table must map"),
    ],
)
def test_a_bad_table_is_refused_where_it_is_given(table, error, message):
    with pytest.raises(error, match=message):
        SafetensorsRecorder(name_table=table)


def test_a_table_and_rename_exclude_each_other():
    with pytest.raises(ValueError, match="name_table or rename"):
        SafetensorsRecorder(name_table={"a": "b"}, rename={"b": "c"})


def test_a_name_that_would_not_come_back_is_refused():
    with pytest.raises(RecorderError, match=r"turns 'head.w' into 'head.w'.*gives 'bert.head.w'"):
        loaded(["bert.body.w", "head.w"], name_table={"bert": ""})
    with pytest.raises(RecorderError, match=r"turns 'pooler.w'.*leaves that out"):
        saved(["pooler.w"], name_table={"pooler": None})


def test_a_name_that_fits_two_entries_equally_is_refused():
    with pytest.raises(RecorderError, match=r"'a.b.w' fits 'a.\*' and '\*.b' equally"):
        loaded(["a.b.w"], name_table={"a.*": "x.*", "*.b": "y.*"})


def test_a_misspelt_entry_warns_on_saving():
    with pytest.warns(UserWarning, match=r"\['norm.w'\] are saved under.*\['nrom'\] match nothing"):
        saved(["norm.w", "tokens.w"], name_table={"ln": "nrom", "wte": "tokens"})
    assert saved(["tokens.w"], name_table={"lm_head": "head", "wte": "tokens"}) == {"wte.w"}


@pytest.mark.parametrize("convert", [loaded, saved])
def test_a_function_renames_and_leaves_out(convert):
    assert convert(["a.w", "b.w"], rename=lambda x: None if "b" in x else x.upper()) == {"A.W"}
    with pytest.raises(RecorderError, match="both 'a' and 'b' into 'c'"):
        convert(["a", "b"], rename=lambda name: "c")
    with pytest.raises(RecorderError, match="None for every name"):
        convert(["a", "b"], rename=lambda name: None)
    with pytest.raises(TypeError, match=r"returned \['a'\] for 'a'"):
        convert(["a"], rename=str.split)


def test_a_tie_outlives_its_first_place():
    data = SafetensorsRecorder().dumps(module_tree({"a": VALUE}, ties={"b": "a", "c": "a"}))
    tree = SafetensorsRecorder(name_table={"a": None}).loads(data)
    assert_same(tree, module_tree({"b": VALUE}, ties={"c": "b"}))
