"""The activations in Burn's `.mpk` files."""

import functools

import msgpack
import numpy as np
import pytest

from ruda import Module, NumpyBackend, Tensor, nn
from ruda.module import ModuleRecord
from ruda.record import BurnRecorder, RecorderError
from ruda.record.burn.activations import VARIANTS, WITH_PARAMS
from tests.record.helpers import burn_file

pytestmark = pytest.mark.filterwarnings("error")
RECORDER, CPU = BurnRecorder(), NumpyBackend()
SIGMOID, TANH = {"Sigmoid": None}, {"Tanh": None}


def item_of(model):
    return msgpack.unpackb(RECORDER.dumps(model.into_record()))["item"]


def activations_in(item):
    return {name.split("_")[0]: item[name] for name in item if name.endswith("_activation")}


def loaded(model, item):
    return model.load_record(RECORDER.loads(burn_file(item)))


def rnn(activation):
    return nn.Rnn(2, 2, hidden_activation=activation, backend=CPU)


@pytest.mark.parametrize(
    ("one_way", "two_way", "expected"),
    [
        (nn.Rnn, nn.BiRnn, {"hidden": TANH}),
        (nn.Gru, nn.BiGru, {"gate": SIGMOID, "hidden": TANH}),
        (nn.Lstm, nn.BiLstm, {"gate": SIGMOID, "cell": TANH, "hidden": TANH}),
    ],
)
def test_recurrent_layers_have_the_enums_that_burn_requires(one_way, two_way, expected):
    both = item_of(two_way(1, 1, backend=CPU))
    for item in (item_of(one_way(1, 1, backend=CPU)), both["forward"], both["reverse"]):
        assert activations_in(item) == expected


@pytest.mark.parametrize(
    ("activation", "variant"),
    [
        *((getattr(nn, own), name) for name, own in VARIANTS.items() if name not in WITH_PARAMS),
        (nn.Relu(), "Relu"),
        (nn.Gelu(approximate=True), "Gelu"),
        (Tensor.tanh, "Tanh"),
        (functools.partial(nn.leaky_relu, negative_slope=0.2), "LeakyRelu"),
    ],
)
def test_an_activation_is_written_as_its_variant_and_fits_only_that(activation, variant):
    item = item_of(rnn(activation))
    assert item["hidden_activation"] == {variant: None}
    assert item_of(loaded(rnn(activation), item)) == item
    with pytest.raises(RecorderError, match=f"'hidden_activation' is {variant} .* but silu"):
        _ = loaded(rnn(nn.silu), item)


@pytest.mark.parametrize("kind", [nn.Rnn, type("Subclass", (nn.Rnn,), {})])
def test_an_activation_keeps_its_parameters_under_its_variant(kind):
    def build(alpha):
        return kind(2, 2, hidden_activation=nn.PRelu(alpha=alpha, backend=CPU), backend=CPU)

    item = item_of(build(0.5))
    assert list(item["hidden_activation"]["PRelu"]) == ["alpha"]
    assert loaded(build(0.1), item).hidden_activation.alpha.value.item() == 0.5
    with pytest.raises(RecorderError, match="is PRelu in the record, but tanh"):
        _ = loaded(kind(2, 2, backend=CPU), item)


@pytest.mark.parametrize(("activation", "name"), [(nn.silu, "silu"), (lambda x: x, "<lambda>")])
def test_an_activation_that_burn_lacks_is_not_written(activation, name):
    with pytest.raises(RecorderError, match=f"activation {name}' at 'hidden_activation'"):
        item_of(rnn(activation))


def test_every_way_to_load_refuses_another_activation():
    def build(**options):
        return nn.Sequential(nn.BiLstm(1, 1, backend=CPU, **options))

    tree = RECORDER.loads(RECORDER.dumps(build(cell_activation=nn.relu).into_record()))
    message = r"'0.forward.cell_activation' is Relu in the record, but tanh.*nn\.relu"
    for record in (tree, ModuleRecord.from_tree(tree), ModuleRecord.from_tree(tree).to_tree()):
        for load in (build().load_record, build().load_partial):
            with pytest.raises(RecorderError, match=message):
                _ = load(record)


class Block(Module):
    def __init__(self, activation):
        self.pwff = nn.PositionWiseFeedForward(1, 1, activation=activation, backend=CPU)
        self.others = [{"act": activation}]


@pytest.mark.parametrize("path", ["pwff.activation", "others.0.act"])
def test_the_enum_is_checked_in_any_field(path):
    tree = Block(nn.relu).into_record().to_foreign_tree("burn")
    assert tree["constants"]["pwff.activation"] is None  # as Burn 0.21 has it
    tree["constants"] = {f"{path}.Relu": None}
    tree = RECORDER.loads(RECORDER.dumps(tree))
    for fitting in (nn.relu, nn.Relu(), lambda x: x.clip(0, None)):
        _ = Block(fitting).load_record(tree)
    with pytest.raises(RecorderError, match=f"'{path}' is Relu in the record, but Gelu"):
        _ = Block(nn.Gelu()).load_record(tree)


def test_a_file_from_before_the_enums_loads():
    model, x = nn.Gru(1, 2, backend=CPU), Tensor.ones((1, 3, 1), CPU)
    item = {name: x for name, x in item_of(model).items() if not name.endswith("_activation")}
    np.testing.assert_array_equal(loaded(nn.Gru(1, 2, backend=CPU), item)(x)[0], model(x)[0])


def test_a_subclass_keeps_its_own_fields_of_those_names():
    class Subclass(nn.Lstm):
        cell_activation = staticmethod(nn.relu)

        def __init__(self):
            super().__init__(1, 1, backend=CPU)
            self.gate_activation = nn.PRelu(backend=CPU)

    item = item_of(Subclass())
    assert list(item["gate_activation"]) == ["alpha"]
    assert item_of(loaded(Subclass(), item)) == item
