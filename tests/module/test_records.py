"""A module's record, and loading from one."""

import numpy as np
import pytest

from ruda import Param, Tensor, nn
from ruda.module import ModuleRecord, list_param_ids
from ruda.optim import Sgd
from ruda.record import BurnRecorder, MsgpackRecorder, RecorderError, SafetensorsRecorder
from tests.module.helpers import Holder, Net, assert_identical, batch, param, values, weights
from tests.optim.helpers import descend

every_recorder = pytest.mark.parametrize(
    "recorder",
    [MsgpackRecorder(), BurnRecorder(), SafetensorsRecorder()],
    ids=lambda x: repr(x)[:4],
)


def tree(layout="ruda", **arrays):
    params = {path: {"id": None, "value": np.array(x)} for path, x in arrays.items()}
    return {"kind": "module", "layout": layout, "params": params, "ties": {}}


def tied(backend):
    shared = param([0.0], backend)
    return Holder(a=shared, b=shared)


@every_recorder
def test_a_file_gives_values_statistics_and_ids_and_the_module_keeps_its_flags(
    recorder, backend, tmp_path
):
    saved, fresh = Net(backend), Net(backend).no_grad("out")
    saved(batch(backend))
    saved.save_file(tmp_path / "model", recorder)
    before = values(fresh)
    for given in (None, recorder):
        loaded = fresh.load_file(tmp_path / "model", given)
        assert_identical(loaded.into_record(), saved.into_record())
        assert [x.value.is_require_grad for _, x in loaded.named_params()] == [1, 1, 1, 1, 0, 0]
    assert_identical(fresh, before)


@every_recorder
def test_arrays_of_every_layout_and_kind(recorder, backend, tmp_path):
    x = Tensor(np.arange(6.0).reshape(2, 3), backend)
    tensors = [x.T, x[0].broadcast_to((2, 3)), x[:, ::2], x[1, 1], x[:0], x > 2, x.astype("int8")]
    model = Holder(all=[Param(tensor) for tensor in tensors])
    model.save_file(tmp_path / "model", recorder)
    blank = Holder(all=[Param(tensor.zeros_like()) for tensor in tensors])
    assert_identical(blank.load_file(tmp_path / "model"), model)


def test_a_record_maps_paths_to_arrays_and_stores_a_tie_once(backend):
    record = Holder(inner=tied(backend), mask=Tensor(1.0, backend)).into_record()
    plain = record.to_tree()
    assert (list(record), list(plain["params"])) == (["inner.a", "inner.b"], ["inner.a"])
    assert_identical(ModuleRecord.from_tree(plain), record)


def test_values_follow_names_and_take_the_dtype_of_the_module(backend, backend64):
    loaded = weights(backend64, b=0.0, a=0.0).load_record(
        weights(backend, a=1.0, b=2.0).into_record()
    )
    assert (values(loaded), loaded.a.value.dtype) == ({"a": 1, "b": 2}, "float64")


def test_a_loaded_module_does_not_share_the_arrays_of_its_record(backend):
    record = tree(w=np.ones(1, "float32"))
    loaded = weights(backend, w=[0.0]).load_record(record)
    record["params"]["w"]["value"][0] = 7
    assert loaded.w.value.item() == 1


def test_one_file_in_two_modules_is_never_a_silent_tie(backend, tmp_path):
    weights(backend, w=1.0).save_file(path := tmp_path / "model")

    def pair(keep_ids):
        a, b = (weights(backend, w=0.0).load_file(path, keep_ids=keep_ids) for _ in range(2))
        return Holder(a=a, b=b)

    with pytest.raises(ValueError, match=r"clone\(\) or load with keep_ids=False"):
        pair(True)
    model = pair(False)
    model = descend(Sgd().init(), 1.0, model, model.a.w.value - model.b.w.value)
    assert values(model) == {"a.w": 0, "b.w": 2}


def test_ties_between_record_and_module(backend):
    for record in (tree(a=[1.0]), tree(b=[1.0]), tree(a=[1.0], b=[1.0])):
        loaded = tied(backend).load_record(record)
        assert loaded.a is loaded.b and loaded.a.value.item() == 1
    with pytest.raises(RecorderError, match="a and b are tied here, but differ"):
        _ = tied(backend).load_record(tree(a=[1.0], b=[2.0]))
    apart = weights(backend, a=[1.0], b=[2.0]).load_record(tied(backend).into_record())
    assert (values(apart), len(set(list_param_ids(apart)))) == ({"a": 0, "b": 0}, 2)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        (tree(w=np.ones((1, 2))), r"w has shape \(1, 2\), but the module needs \(3, 2\)"),
        (tree(w=np.ones((2, 3))), "PyTorch's layout"),
        (tree(w=np.ones((3, 2), int)), "w has dtype int64"),
        (tree(w=np.full((3, 2), 1e300)), "w has values that do not fit float32"),
        (tree(v=np.ones((3, 2))), "missing: w; unexpected: v.*load_partial"),
        ({"kind": "optimizer"}, "kind 'module', got one of kind 'optimizer'"),
        (tree() | {"params": {"w": 1.0}}, "'w' has no array"),
        (tree() | {"ties": {"w": "v"}}, "tied to 'v'"),
    ],
)
def test_a_record_that_does_not_fit_names_the_cause(record, text, backend):
    model = weights(backend, w=np.zeros((3, 2)))
    with pytest.raises(RecorderError, match=text):
        model = model.load_record(record)
    assert not model.w.value.numpy().any()


def test_a_short_file(backend, tmp_path):
    (model := Net(backend)).save_file(path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(RecorderError, match="truncated"):
        model = model.load_file(path)


def test_partial_loading_reports_the_rest(backend, tmp_path):
    saved = weights(backend, fits=[1.0], wide=[1.0, 1.0], extra=[1.0])
    saved.save_file(tmp_path / "model")
    model = weights(backend, fits=[0.0], wide=[0.0], new=[0.0])
    for source in (saved.into_record(), tmp_path / "model"):
        loaded, report = model.load_partial(source)
        assert values(loaded) == {"fits": 1, "wide": 0, "new": 0}
        assert list_param_ids(loaded) == [saved.fits.id, model.wide.id, model.new.id]
        assert (report.missing, report.unexpected) == (["new"], ["extra"])
        assert list(report.misshapen) == ["wide"]
    assert report and not model.load_partial(model.into_record())[1]


def test_a_record_of_only_what_trains(backend):
    saved = Net(backend).no_grad("hidden", "norm")
    for module in (saved, saved.valid()):
        record = module.into_record(trainable_only=True)
        assert list(record) == ["out.weight", "out.bias"]
    loaded, report = Net(backend).load_partial(record)
    assert_identical(loaded.out, saved.out)
    assert (len(report.missing), report.unexpected) == (6, [])


def test_save_and_load_mappers(backend):
    def make(value):
        return Holder(w=param(value, backend).save_mapper(lambda x: x.T).load_mapper(lambda x: x.T))

    record = make([[1.0, 2.0]]).into_record()
    loaded = make([[0.0, 0.0]]).load_record(record)
    assert (record["w"].tolist(), loaded.w.value.tolist()) == ([[1], [2]], [[1, 2]])
    assert_identical(loaded.into_record(), record)


def test_layers_translate_the_layout_of_pytorch(backend):
    model = Holder(
        linear=nn.Linear(2, 2, bias=False, backend=backend),
        norm=nn.RmsNorm(1, backend=backend),
        gamma_scale=param(0.0, backend),
    )
    arrays = {"linear.weight": [[1.0, 2.0], [3.0, 4.0]], "norm.weight": [5.0], "gamma_scale": 6.0}
    loaded = model.load_record(tree("pytorch", **arrays))
    assert loaded.linear(Tensor([1.0, 0.0], backend)).tolist() == [1, 3]
    assert (loaded.norm.gamma.value.item(), loaded.gamma_scale.value.item()) == (5, 6)
    written = loaded.into_record().to_foreign_tree("pytorch")["params"]
    assert {path: entry["value"].tolist() for path, entry in written.items()} == arrays
