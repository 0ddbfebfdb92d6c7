import itertools
import pickle

import numpy as np
import pytest

from ruda.data import DataLoader, LengthSampler, WeightedSampler
from ruda.record import MsgpackRecorder, RecorderError
from tests.data.test_loader import epoch
from tests.train.helpers import noise, on_ranks

LENGTHS = np.random.RandomState(0).randint(1, 30, 23)
SAMPLERS = {
    "weighted": WeightedSampler(LENGTHS, 31),
    "lengths": LengthSampler(LENGTHS),
    "tokens": LengthSampler(LENGTHS, max_tokens=50),
    "function": lambda epoch, batch_size, random: random.permutation(12 + epoch),
    "noise": lambda *_: np.argsort(noise(23)),
    "batches": [[3], [1, 2], [22, 0, 0], [4], [5]],
}


def loader_of(sampler, batch_size=3, length=23, **options):
    return DataLoader(np.arange(length), batch_size, sampler=sampler, **{"seed": 0} | options)


def flat(batches):
    return list(itertools.chain(*batches))


def test_a_list_gives_indices_or_batches():
    for indices in ([4, 0, 2], np.array([4, 0, 2], np.uint8), (4, 0, 2)):
        assert epoch(loader_of(indices, 2)) == [[4, 0], [2]]
    assert epoch(loader_of(range(5), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert epoch(loader := loader_of(SAMPLERS["batches"])) == SAMPLERS["batches"]
    assert len(loader) == 5


def test_an_iterable_is_told_the_epoch():
    class Rotating:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 3

        def __iter__(self):
            return ((at + self.epoch) % 3 for at in range(3))

    loader = loader_of(Rotating())
    assert epoch(loader) + epoch(loader) == [[0, 1, 2], [1, 2, 0]]


def test_a_pytorch_sampler_works_unless_its_draws_cannot_be_repeated(torch):
    data = torch.utils.data
    batches = data.BatchSampler(data.SequentialSampler(range(23)), 2, False)
    assert epoch(loader_of(batches)) == list(batches)
    with pytest.raises(ValueError, match="two orders for one epoch"):
        loader_of(data.RandomSampler(range(23)))


def test_draws_follow_the_weights():
    (drawn,) = loader_of(WeightedSampler([1e308, 0, 3e307, 7e307], 20_000), 20_000, 4)
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, [0.5, 0, 0.15, 0.35], atol=0.01)
    assert 1 not in drawn
    (drawn,) = loader_of(WeightedSampler([9, 0, 1, 1], replace=False), 4, 4)
    assert sorted(drawn) == [0, 2, 3]


def test_balanced_draws_give_each_class_the_same_share():
    labels = ["ham"] * 90 + ["spam"] * 9 + ["rare"]
    ((batch, _),) = DataLoader(
        (labels, labels), 9000, sampler=WeightedSampler.balanced(labels, 9000), seed=0
    )
    assert all(abs(batch.count(name) - 3000) < 150 for name in set(labels))


@pytest.mark.parametrize("max_tokens", [None, 400])
def test_batches_of_similar_length_cover_the_data_with_little_padding(max_tokens):
    lengths = np.random.RandomState(1).randint(1, 200, 1003)
    loader = loader_of(LengthSampler(lengths, max_tokens), 8, 1003)
    count, first, second = len(loader), epoch(loader), epoch(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(1003))
    assert len(first) == len(second) == count
    assert {frozenset(x) for x in first} != {frozenset(x) for x in second}
    longest = [lengths[batch].max() for batch in first]
    assert longest != sorted(longest)
    padded = np.multiply(longest, [len(batch) for batch in first])
    assert padded.sum() < 1.05 * lengths.sum()
    assert max(map(len, first)) == 8
    assert padded.max() <= max_tokens if max_tokens else count == 126


def test_drop_last_leaves_out_other_samples_in_each_epoch():
    loader = loader_of(LengthSampler(LENGTHS), 4, drop_last=True)
    epochs = [epoch(loader) for _ in range(5)]
    assert {len(batch) for batches in epochs for batch in batches} == {4}
    assert set(flat(flat(epochs))) == set(range(23))
    assert epoch(loader_of(LengthSampler([3, 1]), 4, 2)) in ([[0, 1]], [[1, 0]])


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_position_resumes(name):
    def batches(loader):
        while loader.epoch < 2:
            for batch in loader:
                yield batch.tolist(), MsgpackRecorder().dumps(loader.to_record())

    straight = list(batches(loader_of(SAMPLERS[name])))
    for at, (_, saved) in enumerate(straight, 1):
        resumed = loader_of(SAMPLERS[name], seed=5, workers=at % 2)
        assert list(batches(resumed.load_record(MsgpackRecorder().loads(saved)))) == straight[at:]


@pytest.mark.parametrize("name", SAMPLERS)
def test_ranks_share_the_samples_and_resume_on_other_ranks(name):
    def start(collective):
        loader = loader_of(SAMPLERS[name], collective=collective)
        return next(iter(loader)).tolist(), loader.to_record()

    (first, record), (second, same) = on_ranks(2, start)
    assert record == same

    def finish(collective):
        loader = loader_of(SAMPLERS[name], collective=collective).load_record(record)
        remaining, batches = loader.remaining, epoch(loader)
        assert (remaining, loader.last_size) == (len(batches), len(batches[-1]))
        return batches

    steps = zip(*on_ranks(4, finish), strict=True)
    assert first + second + flat(flat(steps)) == flat(epoch(loader_of(SAMPLERS[name])))


def test_a_record_of_another_order_is_refused():
    loader = loader_of(SAMPLERS["lengths"])
    next(iter(loader))
    for other in (loader_of(SAMPLERS["lengths"], 4), loader_of(SAMPLERS["weighted"])):
        before = other.to_record()
        with pytest.raises(RecorderError, match="another order for epoch 0"):
            other.load_record(loader.to_record())
        assert other.to_record() == before
    with pytest.raises(RecorderError, match="sampler=True"):
        loader_of(None).load_record(loader.to_record())
    with pytest.raises(RecorderError, match="sampler=None"):
        loader.load_record(loader_of(None).to_record())
    epoch(loader)
    assert loader_of(SAMPLERS["lengths"], 4).load_record(loader.to_record()).epoch == 1


def test_a_loader_that_was_pickled_before_samplers_goes_on():
    loader = DataLoader(np.arange(5), 2)
    next(iter(loader))
    del loader._sampler, loader._opened
    assert epoch(pickle.loads(pickle.dumps(loader))) == [[2, 3], [4]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loader_of([0], shuffle=True), "leave out shuffle"),
        (lambda: DataLoader(iter([1]), 1, sampler=[0]), "got a stream"),
        (lambda: loader_of(itertools.count()), "sampler must be a list"),
        (lambda: loader_of(WeightedSampler), "sampler must be a list"),
        (lambda: loader_of(lambda *_: None), "must return indices"),
        (lambda: loader_of(lambda *_: np.random.default_rng().permutation(23)), "two orders"),
        (lambda: loader_of([]), "no index"),
        (lambda: loader_of([[1], []]), "empty batch"),
        (lambda: loader_of([0, 23]), "index 23, but the data set has 23"),
        (lambda: loader_of([[-1]]), "index -1"),
        (lambda: loader_of([0.5, 0.5]), "weights go in WeightedSampler"),
        (lambda: loader_of([True, False]), "indices of a mask"),
        (lambda: loader_of([0, [1]]), "integers or batches"),
        (lambda: loader_of([[0, 1, 2, 3]]), "batch of 4 samples"),
        (lambda: loader_of([0], drop_last=True), "leaves no batch"),
        (lambda: loader_of(WeightedSampler([1, 9])), "is for 2 samples, but the data set has 23"),
        (lambda: WeightedSampler([1, -1]), "got -1 for sample 1"),
        (lambda: WeightedSampler([np.nan]), "must be finite"),
        (lambda: WeightedSampler([0, 0]), "every weight is 0"),
        (lambda: WeightedSampler([1, 0], 2, replace=False), "only 1 samples"),
        (lambda: WeightedSampler([1], 0), "count must be at least 1"),
        (lambda: WeightedSampler.balanced(np.eye(2)), "one label for each sample"),
        (lambda: LengthSampler([[1], [1, 2]]), "one number for each sample"),
        (lambda: LengthSampler(["a"]), "one number for each sample"),
        (lambda: LengthSampler([3, 9], 8), "sample 1 has length 9"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=rf"^[\w.]+: .*{message}"):
        make()


@pytest.mark.parametrize("is_split", [False, True])
def test_ranks_with_different_orders_are_refused(is_split):
    def make(collective):
        own = range(collective.rank, 23, 2) if is_split else SAMPLERS["weighted"]
        with pytest.raises(ValueError, match="gives each rank another order"):
            loader_of(own, collective=collective, seed=0 if is_split else collective.rank)

    on_ranks(2, make)
