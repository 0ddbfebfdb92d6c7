import collections
import itertools
import threading

import numpy as np
import pytest

import ruda
from ruda.data import DataLoader, default_collate
from ruda.record import MsgpackRecorder, RecorderError
from tests.train.helpers import noise, on_ranks


class Samples:
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        return self.make(index)


def epoch(loader):
    return [batch.tolist() for batch in loader]


def noisy(length=10):
    return Samples(length, lambda index: index + noise(2))


def test_batches_cover_the_data_in_order():
    assert epoch(DataLoader(np.arange(5), 2)) == [[0, 1], [2, 3], [4]]
    dropping = DataLoader(range(5), 2, drop_last=True)
    assert len(dropping) == 2
    assert epoch(dropping) == epoch(dropping) == [[0, 1], [2, 3]]
    assert dropping.epoch == 2


def test_columns_keep_their_structure_and_stay_aligned():
    x = np.arange(6, dtype=np.float32)
    columns = {"x": (x, -x), "name": [str(at) for at in range(6)]}
    for batch in DataLoader(columns, 4, shuffle=True):
        assert batch["x"][0].dtype == np.float32
        assert batch["x"][0].tolist() == (-batch["x"][1]).tolist() == list(map(int, batch["name"]))


def test_shuffles_follow_the_seed_and_the_epoch():
    def orders(**options):
        loader = DataLoader(np.arange(20), 20, shuffle=True, **options)
        return epoch(loader) + epoch(loader)

    first, second = orders(seed=1)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert orders(seed=1) == [first, second] != orders(seed=2)
    ruda.seed(5)
    drawn = orders()
    assert orders() != drawn
    ruda.seed(5)
    assert orders() == drawn


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_position_resumes_with_the_same_noise_whatever_the_workers(stop):
    def batches(loader):
        while loader.epoch < 2:
            yield from (batch.tolist() for batch in loader)

    straight = list(batches(DataLoader(noisy(), 3, shuffle=True, seed=0)))
    first = DataLoader(noisy(), 3, shuffle=True, seed=0, workers=2)
    running, state = batches(first), ruda.random_state()
    head = list(itertools.islice(running, stop))
    record = MsgpackRecorder().loads(MsgpackRecorder().dumps(first.to_record()))
    second = DataLoader(noisy(), 3, shuffle=True, seed=9, workers=3).load_record(record)
    assert head + list(batches(second)) == straight
    assert ruda.random_state() == state


def test_break_keeps_the_position_and_zip_finishes_the_epoch():
    one, other = DataLoader(np.arange(4), 2), DataLoader(np.arange(4), 2)
    assert [len(list(zip(one, other))) for _ in range(3)] == [2, 2, 2]
    for _ in one:
        break
    assert (one.epoch, one.remaining, epoch(one)) == (3, 1, [[2, 3]])
    with pytest.raises(RuntimeError, match="second loader"):
        for _ in one:
            list(one)


def test_workers_read_ahead_but_not_without_bound():
    read, third = [], threading.Event()

    def make(index):
        read.append(index)
        if index == 2:
            third.set()
        return index

    batches = iter(DataLoader(Samples(100, make), 1, workers=1, prefetch=2))
    next(batches)
    assert third.wait(30)
    batches.close()
    for thread in threading.enumerate():
        if thread.name.startswith("ruda-loader"):
            thread.join(30)
            assert not thread.is_alive()
    assert read == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_reaches_the_caller_in_its_turn_and_the_batch_is_not_lost(workers):
    files = {at: at for at in range(8) if at != 5}
    loader, seen = DataLoader(Samples(8, files.__getitem__), 2, workers=workers), []
    with pytest.raises(KeyError, match="sample 5 of Samples"):
        for batch in loader:
            seen += batch.tolist()
    files[5] = 5
    assert (seen, epoch(loader)) == ([0, 1, 2, 3], [[4, 5], [6, 7]])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stray_stop_iteration_does_not_end_the_epoch_silently(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Samples(3, lambda _: next(iter(()))), 1, workers=workers))


def test_a_collate_function_gets_samples_that_it_may_change():
    data = np.ones((3, 2))

    def collate(samples):
        for row, _ in samples:
            row *= 0
        return [label for _, label in samples]

    assert list(DataLoader((data, list("abc")), 2, collate=collate)) == [["a", "b"], ["c"]]
    assert data.all()


def test_default_collate():
    Pair = collections.namedtuple("Pair", "x y")
    sample = {"ids": [1, 2], "text": "a", "pair": Pair(1.5, None), "both": [np.ones(3), 7]}
    batch = default_collate([sample, dict(reversed(sample.items()))])
    assert (batch["ids"].tolist(), batch["text"]) == ([[1, 2], [1, 2]], ["a", "a"])
    assert (batch["pair"].x.tolist(), batch["pair"].y) == ([1.5, 1.5], [None, None])
    assert (batch["both"][0].shape, batch["both"][1].tolist()) == ((2, 3), [7, 7])
    with pytest.raises(ValueError, match=r"sample\['ids'\] has both the shapes \(1,\) and \(2,\)"):
        default_collate([{"ids": [1, 2]}, {"ids": [1]}])
    with pytest.raises(ValueError, match=r"fields \['a'\], another \['b'\]"):
        default_collate([{"a": 1}, {"b": 1}])


def test_a_named_tuple_works_out_its_attributes_for_each_batch():
    class Sample(collections.namedtuple("Sample", "tokens")):
        def __init__(self, tokens):
            self.mask = tokens != 0

    tokens = np.array([[1, 0], [2, 3], [0, 0]])
    for data in (Sample(tokens), Samples(3, lambda at: Sample(tokens[at]))):
        masks = [batch.mask.tolist() for batch in DataLoader(data, 2)]
        assert masks == [[[True, False], [True, True]], [[False, False]]]


def test_a_ragged_sample_is_named():
    boxes = [[[0, 1], [2]], [[3]]]
    with pytest.raises(ValueError, match=r"collate: sample\['boxes'\] has rows of unequal length"):
        default_collate([{"boxes": x} for x in boxes])


def test_pytorch_data_sets_work_as_they_are(torch):
    data = torch.utils.data
    whole = data.TensorDataset(torch.randn(7, 2, 3), torch.arange(7))
    for dataset in (whole, data.Subset(whole, [5, 1, 3]), data.ConcatDataset([whole, whole])):
        ours, theirs = DataLoader(dataset, 2, workers=1), data.DataLoader(dataset, 2)
        for batch, expected in zip(ours, theirs, strict=True):
            for array, tensor in zip(batch, expected, strict=True):
                np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


def test_every_rank_gets_as_many_batches_and_no_sample_twice():
    for dataset in (np.arange(1, 6), Samples(5, lambda index: index + 1)):
        shards = on_ranks(2, lambda x, dataset=dataset: epoch(DataLoader(dataset, 1, collective=x)))
        assert shards == [[[1], [3], [5]], [[2], [4], []]]


def test_a_position_resumes_on_another_number_of_ranks():
    def start(collective):
        loader = DataLoader(np.arange(23), 2, shuffle=True, collective=collective)
        return [x for batch in itertools.islice(loader, 2) for x in batch], loader.to_record()

    (first, record), (second, same) = on_ranks(2, start)
    assert record == same  # although each rank has a seed of its own

    def finish(collective):
        return epoch(
            DataLoader(np.arange(23), 2, shuffle=True, collective=collective).load_record(record)
        )

    shards = on_ranks(3, finish)
    assert [len(shard) for shard in shards] == [3, 3, 3]
    rest = [x for shard in shards for batch in shard for x in batch]
    assert sorted(first + second + rest) == list(range(23))


def test_noise_differs_by_rank_worker_and_epoch_and_repeats_on_a_rerun():
    def masks(collective):
        ruda.seed(0)
        loader = DataLoader(Samples(4, lambda _: noise(3)), 1, workers=2, collective=collective)
        return [batch.tobytes() for _ in range(2) for batch in loader]

    first = on_ranks(2, masks)
    assert len({*first[0], *first[1]}) == 8
    assert on_ranks(2, masks) == first


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ((np.ones(3), np.ones(4)), {}, r"one length, but have \[3, 4\]"),
        ([], {}, "empty"),
        ({1, 2}, {}, "set, but needs"),
        ((iter([1]), [1]), {}, "list_iterator, but needs"),
        ("data.csv", {}, "str, but needs"),
        (collections.UserString, {}, "but needs"),
        ([1], {"batch_size": 0}, "batch_size must be"),
        ([1], {"seed": 0.5}, "seed must be"),
        ([1], {"workers": -1}, "workers must be"),
        ([1], {"collate": "pad"}, "collate must be"),
        ([1], {"drop_last": True}, "leaves no batch"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^DataLoader: .*{message}"):
        DataLoader(dataset, **{"batch_size": 2} | options)


@pytest.mark.parametrize(
    "change", [{"length": 6}, {"shuffle": True}, {"offset": 6}, {"epoch": "1"}, {"kind": "module"}]
)
def test_the_record_of_other_data_is_refused(change):
    loader = DataLoader(np.arange(5), 2)
    before = loader.to_record()
    with pytest.raises(RecorderError):
        loader.load_record(before | {"seed": 1} | change)
    assert loader.to_record() == before
