import collections
import dataclasses
import pickle

import numpy as np
import pytest

from ruda import Tensor
from ruda.data import DataLoader, default_collate, pad_collate
from ruda.optim import Sgd
from ruda.train import Learner
from tests.train.helpers import Scalar, on_ranks


@dataclasses.dataclass(frozen=True)
class Example:
    ids: list
    label: int
    text: str = ""

    def __post_init__(self):
        object.__setattr__(self, "mask", np.ones(len(self.ids), bool))


@pytest.mark.parametrize("multiple_of", [1, 4])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_padding_is_numpys(dtype, multiple_of):
    random = np.random.RandomState(0)
    for lengths in ([3, 0, 6, 1], [8, 8], [5]):
        samples = [random.randint(9, size=(length, 2)).astype(dtype) for length in lengths]
        size = int(np.ceil(max(lengths) / multiple_of)) * multiple_of
        expected = [np.pad(x, [(0, size - len(x)), (0, 0)], constant_values=-7) for x in samples]
        batch = pad_collate(-7, multiple_of)(samples)
        np.testing.assert_array_equal(batch, np.stack(expected), strict=True)


def test_every_axis_that_differs_is_padded():
    batch = pad_collate(9)([np.zeros((1, 2)), np.ones((2, 1))])
    assert batch.tolist() == [[[0, 0], [9, 9]], [[1, 9], [1, 9]]]


def test_an_empty_list_takes_the_dtype_and_the_axes_of_the_others():
    tokens = pad_collate()([[], [2**60 + 1]])
    assert tokens.tolist() == [[0], [2**60 + 1]]
    assert pad_collate(-1)([[], [[1, 2]]]).tolist() == [[[-1, -1]], [[1, 2]]]
    np.testing.assert_array_equal(pad_collate()([[], []]), np.zeros((2, 0), int), strict=True)


def test_fields_take_values_of_their_own():
    Pair = collections.namedtuple("Pair", "x y")
    samples = [
        {"ids": [5] * n, "labels": [6] * n, "n": n, "text": "a", "pair": Pair([1] * n, [0.5] * 3)}
        for n in (1, 2)
    ]
    batch = pad_collate({"labels": -100, "pair": (7, None)}, multiple_of=2)(samples)
    assert batch["ids"].tolist() == [[5, 0], [5, 5]]
    assert batch["labels"].tolist() == [[6, -100], [6, 6]]
    assert (batch["n"].tolist(), batch["text"]) == ([1, 2], ["a", "a"])
    assert (batch["pair"].x.tolist(), batch["pair"].y.shape) == ([[1, 7], [1, 1]], (2, 3))


def test_a_named_tuple_takes_values_by_name_or_by_position():
    Pair = collections.namedtuple("Pair", "x y")
    samples = [Pair([1], [2]), Pair([1, 1], [2, 2])]
    for value in ({"y": -1}, {1: -1}, (0, -1), Pair(0, -1)):
        batch = pad_collate(value)(samples)
        assert (batch.x[0].tolist(), batch.y[0].tolist()) == ([1, 0], [2, -1])


def test_a_pad_token_does_not_fill_the_masks():
    samples = [{"ids": [5] * n, "attention_mask": [1] * n, "real": [True] * n} for n in (1, 2)]
    batch = pad_collate(1)(samples)
    assert [batch[key][0].tolist() for key in batch] == [[5, 1], [1, 0], [True, False]]
    assert pad_collate({"real": True})(samples)["real"].all()


def test_dataclasses_are_collated_by_field():
    samples = [Example([4], 0, "a"), Example([5, 6], 1, "b")]
    batch = pad_collate({"ids": -1})(samples)
    assert type(batch) is Example
    assert (batch.ids.tolist(), batch.label.tolist()) == ([[4, -1], [5, 6]], [0, 1])
    assert (batch.mask.tolist(), batch.text) == ([[True, False], [True, True]], ["a", "b"])
    assert samples[0] == Example([4], 0, "a")
    assert default_collate(samples) == samples  # as in 0.1.0


def test_a_rank_without_samples_gets_a_dataclass_without_rows():
    def only_batch(collective):
        (batch,) = DataLoader([Example([4], 0)], 1, collate=pad_collate(), collective=collective)
        return batch.ids.shape, batch.mask.shape, batch.text

    assert on_ranks(2, only_batch) == [((1, 1), (1, 1), [""]), ((0, 1), (0, 1), [])]


def test_a_loader_that_pads_can_be_pickled():
    loader = pickle.loads(pickle.dumps(DataLoader([[1], [2, 3]], 2, collate=pad_collate(9))))
    assert next(iter(loader)).tolist() == [[1, 9], [2, 3]]


@pytest.mark.parametrize("compile", [False, True])
def test_arrays_in_a_dataclass_batch_become_tensors(backend, compile):
    def loss(model, batch):
        assert all(isinstance(x, Tensor) for x in (batch.ids, batch.label, batch.mask))
        return model.w.value * (batch.ids * batch.mask).sum()

    samples = [Example([1], 0), Example([2, 3], 1), Example([4, 5], 0), Example([6], 1)]
    learner = Learner(Scalar(0.0, backend), Sgd().init(), 1.0, loss, quiet=True, compile=compile)
    model = learner.fit(DataLoader(samples, 2, collate=pad_collate(100)), epochs=1)
    assert model.w.value.item() == -21


def test_the_rest_of_a_dataclass_batch_stays_as_it_is(backend):
    @dataclasses.dataclass
    class Node:
        value: object
        others: list

    root = Node(Tensor([1.0], backend, "float64"), [np.array(["a"]), np.zeros(1, "M8[s]")])
    root.others.append(Node({"x": np.ones(2)}, [root]))
    samples = [Example(np.ones(1), 0)]

    def loss(model, batch):
        node, left = batch
        assert node.value is root.value
        assert [type(x) for x in node.others] == [np.ndarray, np.ndarray, Node]
        assert left[0] is samples[0]
        return model.w.value * node.others[2].value["x"].sum()

    loader = DataLoader(samples, 1, collate=lambda x: (root, default_collate(x)))
    learner = Learner(Scalar(3.0, backend), Sgd().init(), 1.0, loss, quiet=True)
    assert learner.evaluate(loader) == {"loss": 6}
    assert type(root.others[2].value["x"]) is np.ndarray


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-100, "uint8"), (0.5, "int64"), (np.nan, "int32"), (2, "bool"), (-1e9, "float16")],
)
def test_a_value_that_does_not_fit_is_refused(value, dtype):
    with pytest.raises(ValueError, match=f"the value {value} does not fit sample, .* {dtype}"):
        pad_collate(value)([np.ones(1, dtype), np.ones(2, dtype)])


@pytest.mark.parametrize("value", [0.1, np.nan, -np.inf])
def test_a_float_takes_any_value_in_its_range(value):
    batch = pad_collate(value)([np.ones(1, "float16"), np.ones(2, "float16")])
    np.testing.assert_array_equal(batch[0], np.array([1, value], "float16"), strict=True)


@pytest.mark.parametrize(
    ("arguments", "samples", "message"),
    [
        (("<pad>",), [], "value must be a number"),
        ((None,), [], "value must be a number, got None"),
        ((0, 0), [], "multiple_of must be at least 1"),
        (({"label": 1},), [{"labels": [1]}], r"field 'label', but sample has .*\['labels'\]"),
        (((0, 1),), [[1, 2]], "field 0, but sample has the fields none"),
        (({"x": None},), [{"x": [1]}, {"x": [1, 2]}], "its value is None"),
        ((), [[1], [[1]]], "the same number of axes"),
        ((), [1, []], "same number of axes"),
        ((), [[[1], [1, 2]]], "rows of unequal length"),
        ((0, 8), [np.ones((2, 3)), np.ones((2, 4))], "put the axis that varies first"),
        ((), [(1, 2), (1,)], "make it one array"),
        ((), [], "at least one sample"),
    ],
)
def test_bad_input(arguments, samples, message):
    with pytest.raises((TypeError, ValueError), match=f"collate: .*{message}"):
        pad_collate(*arguments)(samples)
