import itertools
import threading
import weakref

import numpy as np
import pytest

import ruda
from ruda.data import DataLoader, pad_collate
from ruda.record import MsgpackRecorder, RecorderError
from tests.data.test_loader import epoch
from tests.data.test_samplers import flat
from tests.train.helpers import noise, on_ranks

SHUFFLED = {"shuffle": True, "shuffle_buffer": 4}


def numbers(length):
    return lambda: iter(range(length))


def noisy():
    for at in range(11):
        yield at + noise(())


def head(loader, count):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [6, 7, 12])
def test_a_stream_gives_the_batches_of_a_list(length, drop_last, workers):
    def batches(dataset):
        def run(collective):
            options = {"drop_last": drop_last, "workers": workers, "collective": collective}
            loader = DataLoader(dataset, 2, **options)
            seen = [(x.tolist(), x.dtype, loader.last_size, loader.remaining > 0) for x in loader]
            return seen, epoch(loader), loader.epoch

        return run(None), on_ranks(3, run)

    assert batches(numbers(length)) == batches(list(range(length)))


def test_a_stream_has_no_length():
    loader = DataLoader(([1] * n for n in (1, 2, 1)), 2, collate=pad_collate())
    with pytest.raises(TypeError, match="a stream has no length"):
        len(loader)
    assert loader
    assert [x.tolist() for x in list(loader)] == [[[1, 0], [1, 1]], [[1]]]


def test_an_iterable_is_told_the_epoch():
    class Shards:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader = DataLoader(Shards(), 1)
    assert epoch(loader) + epoch(loader) == [[0], [1]]


def test_a_pytorch_iterable_data_set_is_a_stream_even_with_a_length(torch):
    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(5))

    class Sized(Counting):
        def __len__(self):
            return 5

    for dataset in (Counting(), Sized()):
        assert epoch(DataLoader(dataset, 2)) == epoch(torch.utils.data.DataLoader(dataset, 2))


def test_the_buffer_shuffles_by_seed_and_epoch():
    def orders(seed, size):
        loader = DataLoader(numbers(50), 7, shuffle=True, shuffle_buffer=size, seed=seed)
        return flat(epoch(loader)), flat(epoch(loader))

    for size in (5, 100):
        first, second = orders(1, size)
        assert sorted(first) == sorted(second) == list(range(50)) != first != second
        assert orders(1, size) == (first, second) != orders(2, size)
        assert all(sample < at + size for at, sample in enumerate(first))


@pytest.mark.parametrize("options", [{}, SHUFFLED])
def test_every_position_resumes_with_the_same_noise(options):
    def batches(loader):
        while loader.epoch < 2:
            for batch in loader:
                yield batch.tolist(), MsgpackRecorder().dumps(loader.to_record())

    state = ruda.random_state()
    straight = list(batches(DataLoader(noisy, 3, seed=0, workers=2, **options)))
    assert len(straight) == 8
    for at, (_, saved) in enumerate(straight, 1):
        resumed = DataLoader(noisy, 3, seed=5, workers=at % 3, **options)
        assert list(batches(resumed.load_record(MsgpackRecorder().loads(saved)))) == straight[at:]
    assert ruda.random_state() == state


def test_an_endless_iterator_resumes_on_other_ranks_with_another_batch_size():
    def start(collective):
        loader = DataLoader(itertools.count(), 2, seed=0, collective=collective, **SHUFFLED)
        return head(loader, 3), loader.to_record()

    (first, record), (second, same) = on_ranks(2, start)
    assert record == same

    def go_on(collective):
        loader = DataLoader(itertools.count(), 1, workers=2, collective=collective, **SHUFFLED)
        return head(loader.load_record(record), 4)

    steps = [*zip(first, second), *zip(*on_ranks(3, go_on))]
    assert [flat(flat(steps))] == head(DataLoader(itertools.count(), 24, seed=0, **SHUFFLED), 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterator_loses_nothing_at_a_break_and_has_no_second_epoch(workers):
    loader = DataLoader(iter(range(7)), 2, workers=workers)
    assert head(loader, 1) + head(loader, 1) == [[0, 1], [2, 3]]
    assert epoch(loader.load_record(loader.to_record())) == [[4, 5], [6]]
    with pytest.raises(ValueError, match=r"no sample for epoch 1\. .* read only once"):
        epoch(loader)


def test_an_iterator_cannot_go_back_even_behind_a_function():
    iterator = iter(range(9))
    loader = DataLoader(lambda: iterator, 2)
    head(loader, 1)
    position = loader.to_record()
    loader.set_epoch(0)
    with pytest.raises(RuntimeError, match="read only once, so it cannot go to sample 0"):
        epoch(loader)
    assert head(loader.load_record(position), 1) == [[2, 3]]


def test_an_epoch_that_is_run_again_reads_the_stream_again():
    samples = [1]
    loader = DataLoader(lambda: samples, 2)
    assert epoch(loader) == [[1]]
    samples[0] = 2
    loader.set_epoch(0)
    assert epoch(loader) == [[2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_in_its_turn_and_never_looks_like_the_end(workers):
    files = {at: at for at in range(7) if at != 4}

    def read():
        return (files[at] for at in range(7))

    again, once = (DataLoader(x, 2, workers=workers) for x in (read, read()))
    for loader in (again, once):
        seen = []
        with pytest.raises(KeyError, match="the stream after 4 samples"):
            seen.extend(batch.tolist() for batch in loader)
        assert seen == [[0, 1], [2, 3]]
    files[4] = 4
    assert epoch(again) == [[4, 5], [6]]
    with pytest.raises(KeyError):
        epoch(once)


def test_an_interrupted_generator_does_not_look_complete():
    def read():
        yield from range(3)
        raise KeyboardInterrupt

    loader = DataLoader(read(), 2)
    with pytest.raises(KeyboardInterrupt):
        epoch(loader)
    with pytest.raises(RuntimeError, match="was interrupted"):
        epoch(loader)


def test_workers_read_ahead_in_the_background_and_samples_are_let_go():
    alive, threads = weakref.WeakValueDictionary(), set()

    def read():
        for at in itertools.count():
            alive[at] = sample = np.full(1, at)
            threads.add(threading.current_thread())
            yield sample

    loader = DataLoader(read, 2, workers=1, prefetch=2)
    loader.load_record(loader.to_record() | {"offset": 100})
    for _ in itertools.islice(loader, 20):
        assert len(alive) <= 6
    assert threads - {threading.current_thread()}


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (numbers(0), {}, "no sample for epoch 0"),
        (numbers(1), {"drop_last": True}, "leaves no batch"),
        (lambda: 5, {}, "must return an iterable"),
        (lambda: {"a", "b"}, {}, "in a fixed order, got a set"),
        (numbers(1), {"shuffle_buffer": 0}, "shuffle_buffer must be"),
    ],
)
def test_bad_streams(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^DataLoader: .*{message}"):
        epoch(DataLoader(dataset, 2, **options))


def test_the_record_of_another_stream_is_refused():
    loader = DataLoader(numbers(9), 6, **SHUFFLED)
    head(loader, 1)
    record = loader.to_record()
    with pytest.raises(RecorderError, match="shuffle_buffer=4"):
        DataLoader(numbers(9), 6, shuffle=True).load_record(record)
    with pytest.raises(RecorderError, match="length=None"):
        DataLoader(range(9), 6, shuffle=True).load_record(record)
    with pytest.raises(RecorderError, match="the stream ends after 5"):
        epoch(DataLoader(numbers(5), 6, **SHUFFLED).load_record(record))


def test_a_resume_after_a_look_at_the_first_batch_keeps_no_skipped_sample():
    alive, counts = weakref.WeakValueDictionary(), []

    def samples():
        for at in itertools.count():
            alive[at] = sample = np.array(at)
            counts.append(len(alive))
            yield sample

    loader = DataLoader(samples, 2)
    assert head(loader, 1) == [[0, 1]]
    assert head(loader.load_record(loader.to_record() | {"offset": 100}), 1) == [[100, 101]]
    assert max(counts) <= 3


def test_samples_that_were_collated_ahead_are_not_collated_again():
    is_ahead = threading.Event()

    def doubled(samples):
        for sample in samples:
            sample *= 2
        if samples[0] == 8:
            is_ahead.set()
        return np.stack(samples)

    loader = DataLoader(map(np.array, range(6)), 2, collate=doubled, workers=1)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 2]
    assert is_ahead.wait(60)
    batches.close()
    assert epoch(loader) == [[4, 6], [8, 10]]
