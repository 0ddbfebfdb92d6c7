"""Burn's `.bpk` files, against documents written out by hand and one real file."""

import os
import sys
import tracemalloc
from pathlib import Path

import cbor2
import numpy as np
import pytest
from sklearn.datasets import load_digits

from ruda import Autodiff, Module, NumpyBackend, Tensor, nn, optim
from ruda.module import ParamId
from ruda.record import BurnpackRecorder, BurnRecorder, RecorderError, load_any
from tests.record.helpers import (
    FIRST_ID,
    Layered,
    assert_same,
    burnpack_file,
    burnpack_parts,
    descriptor,
    module_tree,
    optimizer_tree,
    values_of,
)
from tests.record.samples import awkward_arrays

pytestmark = pytest.mark.filterwarnings("error")
RECORDER = BurnpackRecorder()
BACKEND = Autodiff(NumpyBackend())
A, B, C = (np.array([value, value + 0.5], np.float32) for value in (9, 2, 3))
NUMBER = 123456  # which prints as FIRST_ID


def padded(*arrays):
    return b"".join(x.tobytes().ljust(256, b"\0") for x in arrays[:-1]) + arrays[-1].tobytes()


def test_awkward_arrays_round_trip_in_their_order(tmp_path):
    tree = module_tree(awkward_arrays(), "burn", {"tied.0": "strided"})
    RECORDER.save(tree, tmp_path / "model.bpk")
    loaded = RECORDER.load(tmp_path / "model.bpk")
    assert_same(loaded, tree)
    assert list(loaded["params"]) == list(tree["params"])
    assert RECORDER.dumps(loaded) == (tmp_path / "model.bpk").read_bytes()


def test_a_module_is_written_as_burn_0_22_lays_it_out():
    params = {"weight": {"id": FIRST_ID, "value": A}, "a.mask": {"id": None, "value": A > 9}}
    tree = {"kind": "module", "params": params, "ties": {"head": "weight"}}
    tensors = {
        "a.mask": descriptor(256, 258, [2], {"Bool": "Native"}),
        "head": descriptor(512, 520, [2], param_id=NUMBER),
        "weight": descriptor(0, 8, [2], param_id=NUMBER),
    }
    expected = burnpack_file({"tensors": tensors}, padded(A, A > 9, A))
    assert RECORDER.dumps(tree | {"constants": {"a.stride": [None, None]}}) == expected
    assert str(ParamId(NUMBER)) == FIRST_ID


def test_an_object_is_asked_for_burns_layout():
    assert list(burnpack_parts(RECORDER.dumps(Layered()))[0]["tensors"]) == ["burn"]


def test_a_tie_without_an_id_stays_a_tie():
    tree = {"kind": "module", "params": {"a": {"id": None, "value": A}}, "ties": {"b": "a"}}
    assert RECORDER.loads(RECORDER.dumps(tree))["ties"] == {"b": "a"}


@pytest.mark.parametrize(
    ("precision", "dtype"), [("half", "F16"), ("bfloat16", "BF16"), ("double", "F64")]
)
def test_precision_converts_float_weights_and_nothing_else(precision, dtype):
    recorder = BurnpackRecorder(precision)
    data = recorder.dumps(module_tree({"w": A, "count": np.int32([7])}))
    tensors = burnpack_parts(data)[0]["tensors"]
    assert (tensors["w"]["dtype"], tensors["count"]["dtype"]) == (dtype, "I32")
    assert values_of(RECORDER.loads(data))["w"].tolist() == A.tolist()
    optimizer = optimizer_tree({"time": 1, "sum": A * 1e-9})
    assert_same(RECORDER.loads(recorder.dumps(optimizer)), optimizer)


def test_empty_records_keep_their_kind():
    for tree in (module_tree({}, "burn"), {"kind": "optimizer", "states": {}}):
        assert RECORDER.loads(RECORDER.dumps(tree)) == tree


def test_a_file_of_burn_0_19_has_no_padding():
    tensors = {"b": descriptor(2, 10, [2]), "mask": descriptor(0, 2, [2], "Bool")}
    tree = RECORDER.loads(burnpack_file({"tensors": tensors}, b"\1\0" + B.tobytes(), False))
    assert_same(values_of(tree), {"mask": np.array([True, False]), "b": B})
    assert tree["params"]["b"]["id"] is None


def test_a_padded_file_that_lost_as_much_as_its_padding_is_not_taken_for_burn_0_19s():
    values = np.arange(64, dtype=np.float32)
    document = {"tensors": {"w": descriptor(0, 256, [64])}}
    old = burnpack_file(document, values.tobytes(), is_padded=False)
    assert_same(values_of(RECORDER.loads(old)), {"w": values})
    with pytest.raises(RecorderError, match="truncated"):
        RECORDER.loads(burnpack_file(document, values.tobytes())[: len(old)])
    # Where the data itself starts with zeros, the version in the metadata decides.
    zeros = burnpack_file(document | {"metadata": {"version": "0.19.1"}}, bytes(256), False)
    assert_same(values_of(RECORDER.loads(zeros)), {"w": 0 * values})


@pytest.mark.parametrize(
    ("dtype", "data", "expected"),
    [
        ("Bool", b"\0\1", np.array([False, True])),
        ({"Bool": "U8"}, b"\0\2", np.array([False, True])),
        ({"Bool": "U32"}, b"\0\0\0\0\0\1\0\0", np.array([False, True])),
        ("Flex32", A.tobytes(), A),
    ],
)
def test_dtypes_that_ruda_does_not_write_are_read(dtype, data, expected):
    document = {
        "tensors": {"w": descriptor(0, len(data), [2], dtype)},
        "metadata": {"format": "burnpack", "producer": "burn", "version": "0.20.1"},
    }
    assert_same(values_of(RECORDER.loads(burnpack_file(document, data))), {"w": expected})


def test_scalars_beside_a_module_are_skipped_with_a_warning():
    scalars = {"a": {"Int": -1}, "b": {"UInt": 2}, "c": {"Float": 0.5}, "d": {"Bool": True}}
    data = burnpack_file({"tensors": {"w": descriptor(0, 8, [2])}, "scalars": scalars}, A.tobytes())
    with pytest.warns(UserWarning, match="'a': -1, 'b': 2, 'c': 0.5, 'd': True"):
        assert_same(values_of(RECORDER.loads(data)), {"w": A})


def test_an_optimizer_is_written_as_burn_0_22_lays_it_out():
    state = {"time": 7, "moment_1": A, "moment_2": B, "max_moment_2": C}
    document = {
        "tensors": {
            "123456.momentum.max_moment_2": descriptor(512, 520, [2], param_id=NUMBER),
            "123456.momentum.moment_1": descriptor(0, 8, [2], param_id=NUMBER),
            "123456.momentum.moment_2": descriptor(256, 264, [2], param_id=NUMBER),
        },
        "metadata": {"123456": "fc.bias"},
        "scalars": {"123456.__rank": {"UInt": 1}, "123456.momentum.time": {"UInt": 7}},
    }
    data = burnpack_file(document, padded(A, B, C))
    assert RECORDER.dumps(optimizer_tree(state, "AdamW", path="fc.bias")) == data
    assert_same(RECORDER.loads(data), optimizer_tree(state, path="fc.bias"))


def test_a_state_without_fields_is_kept_by_its_rank():
    data = burnpack_file({"tensors": {}, "scalars": {"123456.__rank": {"UInt": 1}}})
    assert RECORDER.dumps(optimizer_tree({"time": 3}, "Sgd")) == data
    assert RECORDER.loads(data) == optimizer_tree({})


def trained(model, optimizer, steps):
    x = Tensor(np.linspace(-1, 1, 6).reshape(2, 3), BACKEND, model.weight.value.dtype)
    for _ in range(steps):
        grads = optim.GradientsParams.from_grads((model(x) ** 2).sum().backward(), model)
        model = optimizer.step(0.1, model, grads)
    return model


@pytest.mark.parametrize(
    "rule",
    [
        optim.Sgd(momentum=0.9),
        optim.Muon(),
        optim.Adam(),
        optim.AdamW(amsgrad=True),
        optim.AdaGrad(),
        optim.RmsProp(),
        optim.RmsProp(centered=True, momentum=0.5),
        optim.Adan(),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_each_of_burns_rules_resumes_with_the_same_bits(rule):
    optimizer = rule.init()
    model = trained(nn.Linear(3, 2, False, backend=BACKEND), optimizer, 2)
    tree = RECORDER.loads(RECORDER.dumps(optimizer.to_record()))
    (entry,) = tree["states"].values()
    (in_mpk,) = BurnRecorder().loads(BurnRecorder().dumps(optimizer.to_record()))["states"].values()
    assert_same(entry, in_mpk | {"path": "weight"})
    clone = model.clone()  # its ids are new, so the state is found by its path
    resumed = trained(clone, rule.init().load_record(tree, clone), 2)
    expected = trained(model, optimizer, 2)
    assert resumed.weight.value.numpy().tobytes() == expected.weight.value.numpy().tobytes()


def test_the_state_of_a_transformers_norm_is_not_matched_by_its_path():
    state = {"time": 1, "sum": A}
    data = RECORDER.dumps(optimizer_tree(state, "AdaGrad", path="layers.0.norm_1.gamma"))
    assert RECORDER.loads(data)["states"][FIRST_ID]["path"] is None


def test_an_id_counts_before_a_path_that_burn_gives_to_another_parameter():
    model = nn.Sequential(*(nn.Linear(1, 2, backend=BACKEND) for _ in range(2)))
    entries = [
        optimizer_tree({"time": 1, "sum": value}, path=path)["states"][FIRST_ID]
        for value, path in [(A, "1.bias"), (B, "0.bias")]
    ]
    states = {str(layer.bias.id): entry for layer, entry in zip(model, entries)}
    tree = RECORDER.loads(RECORDER.dumps({"kind": "optimizer", "states": states}))
    state = optim.AdaGrad().init().load_record(tree, model).to_record()[model[0].bias.id].state
    np.testing.assert_array_equal(state["sum"], A)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "message"),
    [
        (optim.Lion().init(), "float32", "no rule 'Lion'"),
        (optim.Adam().init(), "float16", "no place for.*master"),
        (optim.Adam().init(loss_scaler=optim.LossScaler()), "float32", "no place for.*scaler"),
    ],
)
def test_state_that_burn_cannot_hold_is_refused(optimizer, dtype, message, tmp_path):
    trained(nn.Linear(3, 2, backend=BACKEND).astype(dtype), optimizer, 1)
    with pytest.raises(RecorderError, match=f"{message}.*MsgpackRecorder"):
        RECORDER.save(optimizer.to_record(), tmp_path / "optim.bpk")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"weights": A}, "a module or an optimizer"),
        (module_tree({"w": A}, "pytorch"), "PyTorch's layout"),
        (module_tree({"w" * 1025: A}), "1024 characters"),
        (module_tree({"\udc80": A}), "not valid Unicode"),
    ],
)
def test_a_tree_that_burn_cannot_hold_is_refused(tree, message):
    with pytest.raises(RecorderError, match=message):
        RECORDER.dumps(tree)


def with_tensor(name="w", dtype="F32", **more):
    return burnpack_file({"tensors": {name: descriptor(0, 8, [2], dtype)}, **more}, A.tobytes())


RANK = {"7.__rank": {"UInt": 1}}
REFUSED = {
    "quantized": (with_tensor(dtype={"QFloat": {}}), r"'w'.*quantized \(QFloat\)"),
    "newer": (b"NRUB\2" + with_tensor()[5:], "version 2.*newer ruda"),
    "longer": (with_tensor() + b"\0\0\0", "3 bytes follow"),
    "padding": (with_tensor()[:255] + b"\1" + A.tobytes(), "padding"),
    "other": (b"<html> ... </html>", "starts with b'<html>"),
    "scheduler": (burnpack_file({"tensors": {}, "scalars": {"lr": {"Float": 1.0}}}), "scheduler"),
    "other rule": (with_tensor("7.momentum", scalars=RANK), "'7.momentum' is not a field"),
    "part of a state": (with_tensor("7.momentum.moment_1", scalars=RANK), "not those of Burn's"),
    "no rank": (with_tensor("8.momentum.velocity", scalars=RANK), "'8'.*rank"),
    "repeated name": (burnpack_file(b"\xa2" + 2 * cbor2.dumps({"tensors": {}})[1:]), "Duplicate"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_says_why(name):
    data, message = REFUSED[name]
    with pytest.raises(RecorderError, match=message):
        RECORDER.loads(data)


def test_neither_a_load_nor_a_save_holds_the_file_in_memory(tmp_path):
    tree = module_tree({"w": np.ones((2048, 2048), np.float32).T})
    RECORDER.save(module_tree({}), tmp_path / "a.bpk")  # which imports what a save needs
    tracemalloc.start()
    try:
        RECORDER.save(tree, tmp_path / "a.bpk")
        peak_of_save = tracemalloc.get_traced_memory()[1]
        assert load_any(tmp_path / "a.bpk")["params"]["w"]["value"].nbytes == 2**24
        peak_of_load = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_of_save < 0.25 * 2**24 and peak_of_load < 1.05 * 2**24


def test_without_the_library_the_error_says_what_to_install(monkeypatch):
    data = RECORDER.dumps(module_tree({}))
    monkeypatch.setitem(sys.modules, "cbor2", None)
    for call in (lambda: RECORDER.loads(data), lambda: RECORDER.dumps(module_tree({}))):
        with pytest.raises(RecorderError, match="pip install cbor2"):
            call()


def test_the_ending_warns_without_the_recorder(tmp_path):
    with pytest.warns(UserWarning, match=r"save_file\(path, BurnpackRecorder\(\)\)"):
        nn.Linear(1, 1, backend=BACKEND).save_file(tmp_path / "model.bpk")


def test_layers_keep_their_ids_ties_and_settings(tmp_path):
    def build(alpha):
        shared = nn.Linear(2, 2, backend=BACKEND)
        encoder = nn.TransformerEncoder(2, 2, 1, 1, norm_first=True, backend=BACKEND)
        lstm = nn.BiLstm(2, 1, hidden_activation=nn.silu, backend=BACKEND)
        return nn.Sequential(shared, shared, encoder, lstm).map(nn.Lora(1, alpha, targets="*.key"))

    model, path = build(2.0), tmp_path / "model.bpk"
    model.save_file(path, RECORDER)
    assert "3.forward.cell_gate.input_transform.weight" in load_any(path)["params"]
    loaded = build(2.0).load_file(path)
    np.testing.assert_equal(loaded.into_record().to_tree(), model.into_record().to_tree())
    with pytest.warns(UserWarning, match="alpha=2, but the module has alpha=4"):
        _ = build(4.0).load_file(path)


class ConvBlock(Module):
    def __init__(self, channels, backend):
        self.conv = nn.Conv2d(channels, 64, 3, backend=backend)
        self.norm = nn.BatchNorm(64, backend=backend)
        self.pool = nn.MaxPool2d(2)

    def forward(self, x):
        return self.pool(nn.relu(self.norm(self.conv(x))))


class Mnist(Module):
    def __init__(self, backend):
        self.conv1, self.conv2 = ConvBlock(1, backend), ConvBlock(64, backend)
        self.fc1 = nn.Linear(1600, 128, backend=backend)
        self.fc2 = nn.Linear(128, 128, backend=backend)
        self.fc3 = nn.Linear(128, 10, backend=backend)

    def forward(self, images):
        x = self.conv2(self.conv1((images - 0.1307) / 0.3081)).reshape(len(images), -1)
        return self.fc3(nn.gelu(self.fc2(nn.gelu(self.fc1(x)))))


@pytest.fixture
def real_file():
    if "RUDA_REFERENCE_DATA" not in os.environ:
        pytest.skip("set RUDA_REFERENCE_DATA to a folder that has burn_mnist.bpk")
    return Path(os.environ["RUDA_REFERENCE_DATA"], "burn_mnist.bpk")


def test_a_real_file_is_written_again_byte_for_byte(real_file, tmp_path):
    assert RECORDER.dumps(load_any(real_file)) == real_file.read_bytes()
    Mnist(BACKEND).load_file(real_file).save_file(tmp_path / "again.bpk", RECORDER)
    assert (tmp_path / "again.bpk").read_bytes() == real_file.read_bytes()


def test_a_real_file_classifies_digits(real_file):
    digits = load_digits()
    small = Tensor(digits.images[:200, None] / 16, NumpyBackend(), "float32")
    # MNIST's digits have thinner and sharper strokes, in a box of 20 by 20 pixels within 28 by 28.
    strokes = ((nn.Upsample((20, 20), mode="bilinear")(small) - 0.4) * 3).clip(0, 1)
    logits = (
        Mnist(BACKEND).load_file(real_file).valid()(strokes.pad([(0, 0), (0, 0), (4, 4), (4, 4)]))
    )
    assert (logits.argmax(1).numpy() == digits.target[:200]).mean() > 0.7
