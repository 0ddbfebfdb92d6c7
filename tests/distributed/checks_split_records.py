"""Checkpoints of which each rank writes its own part, and the Learner in stages 2 and 3."""

import shutil
import tracemalloc
import warnings

import numpy as np
from pytest import MonkeyPatch, approx, raises

from ruda.data import DataLoader
from ruda.distributed import MpiCollective, shard
from ruda.optim import (
    Adam,
    AdamW,
    ExponentialMovingAverage,
    GradientsAccumulator,
    ScheduleFreeAdamW,
)
from ruda.record import MsgpackRecorder, RecorderError, SafetensorsRecorder
from ruda.train import Checkpoints, Learner, TrainingRecord
from tests.distributed.checks_learner import Stop, Stopping, assert_same_run
from tests.distributed.checks_zero import OPTIMIZERS, in_stage, traced_bytes, train, wide
from tests.distributed.helpers import (
    Weights,
    assert_replica_of,
    backward,
    bits,
    gradients,
    samples,
    share,
)


def all_but_the_last(collective):
    """The collective of one rank fewer, and on the last rank, one of its own."""
    from mpi4py import MPI

    return MpiCollective(MPI.COMM_WORLD.Split(collective.rank == collective.size - 1))


def check_a_split_record_resumes_on_any_ranks_in_any_stage(collective, folder):
    """It is taken with a window open."""

    def started(make, stage, ranks):
        model, options = in_stage(stage, wide(), ranks)
        optim = make(average=(average := ExponentialMovingAverage(model, 0.5)), **options)
        return (
            model,
            {"optim": optim, "window": GradientsAccumulator(), "collective": ranks},
            average,
        )

    def accumulate(model, parts, number):
        x, y = share(parts["collective"], *samples(6, number))
        parts["window"].accumulate(model, backward(model, x, y), len(x))

    def finished(model, parts, average):
        accumulate(model, parts, 3)
        return parts["optim"].step(0.01, model, parts["window"].mean()), average.model()

    fewer = all_but_the_last(collective)
    for make, stage in zip(OPTIMIZERS * 2, (2, 3, 3, 3, 2, 2)):
        model, parts, average = started(make, stage, collective)
        model = train(model, parts["optim"], range(2), collective)
        accumulate(model, parts, 2)
        (record := TrainingRecord(model, **parts)).save_file(folder / "run.ruda")
        expected = [wide().load_record(x.into_record()) for x in finished(model, parts, average)]
        assert len(list(folder.glob("*.parts/*"))) == collective.size
        loaded = TrainingRecord.load_file(folder / "run.ruda")
        cases = [(record, stage, collective), (loaded, stage, collective), (loaded, stage, fewer)]
        for source, other, ranks in [*cases, (loaded, 5 - stage, collective), (loaded, 0, fewer)]:
            model, parts, average = started(make, other, ranks)
            ends = finished(source.restore(model, **parts), parts, average)
            for end, reference in zip(ends, expected):
                assert_replica_of(ranks, end, reference)
                assert (other, ranks) != (stage, collective) or bits(end) == bits(reference)
        collective.barrier()


def check_no_rank_holds_the_whole_state(collective, folder):
    arrays = {f"w{number}": np.ones(30_720) for number in range(20)}
    whole, model, optim = 3 * 20 * 30_720 * 8, shard(Weights(**arrays), collective), Adam().init()
    model = optim.step(0.1, model, gradients(model, **arrays))
    fresh, checkpoints = Adam().init(), Checkpoints(folder, collective=collective)
    for action in (
        lambda: checkpoints.save(TrainingRecord(model, optim=optim, collective=collective)),
        lambda: checkpoints.latest().restore(model, optim=fresh, collective=collective),
    ):
        traced_bytes()
        tracemalloc.start()
        result = action()
        assert tracemalloc.get_traced_memory()[1] < whole * (1 / collective.size + 0.15)
        tracemalloc.stop()
    assert bits(result) == bits(model)
    for part in folder.glob("*.parts/*"):
        assert part.stat().st_size == approx(whole / collective.size, rel=0.01)
    with raises(RecorderError, match="in the memory of rank"):
        MsgpackRecorder().dumps(TrainingRecord(model, collective=collective))


def check_a_set_of_parts_counts_whole_or_not_at_all(collective, folder):
    model = shard(Weights(w=np.arange(1000)), collective)
    checkpoints = Checkpoints(folder, keep=2, background=True, collective=collective)

    def save(number):
        checkpoints.save(TrainingRecord(model, data=number, collective=collective), -number)

    def on_first(function):
        collective.barrier()
        if collective.rank == 0:
            function()
        collective.barrier()

    def full_disk(*args):
        raise OSError(28, "No space left on device")

    for number in range(3):
        save(number)
    record = TrainingRecord(model, collective=collective)
    with MonkeyPatch.context() as patch, raises(RecorderError, match="No space left"):
        if collective.rank == 1:
            patch.setattr(MsgpackRecorder, "_write", full_disk)
        checkpoints.save(record)
    collective.barrier()
    older, newer = sorted(folder.glob("*.parts"))
    assert (checkpoints.latest().data, checkpoints.best().data, len(list(folder.iterdir()))) == (
        2,
        2,
        4,
    )
    assert bits(Weights(w=np.zeros(1000)).load_file(max(folder.glob("*.ruda")))) == bits(model)

    part, good = newer / "rank-00001.ruda", (newer / "rank-00001.ruda").read_bytes()
    for damage, message in [
        (lambda: part.write_bytes(good[:-20] + b"x" + good[-19:]), "wrong checksum"),
        (lambda: part.write_bytes(good[:-20]), "truncated"),
        (lambda: shutil.copy(older / part.name, part), "another save"),
        (lambda: shutil.copy(newer / "rank-00000.ruda", part), "another rank"),
        (part.unlink, "it is missing"),
    ]:
        on_first(damage)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert checkpoints.latest().data == 1
        assert collective.rank or message in str(caught[0].message)

    on_first(lambda: shutil.copy(min(folder.glob("*.ruda")), folder / "kept.ruda"))
    for number in range(4, 7):
        save(number)
    assert bits(TrainingRecord.load_file(folder / "kept.ruda").restore(model)) == bits(model)

    other = Weights(w=-np.arange(1000.0))
    on_first(lambda: other.save_file(folder / "other.safetensors", SafetensorsRecorder()))
    assert bits(model.load_file(folder / "other.safetensors")) == bits(other)


def masked_error(model, batch):
    """Some ranks have nothing to count, and so a loss and gradients of NaN."""
    counts = batch[1] > -0.5
    loss = ((model(batch[0]) - batch[1]) ** 2 * counts).sum() / counts.sum()
    return {"loss": loss, "count": counts.sum()}


def fit(stage, collective, folder=None, stop_at=None, **options):
    """Two epochs of 13 samples, so that the last batch leaves ranks without any."""
    model, sharding = in_stage(stage, wide(), collective) if collective else (wide(), {})
    settings = {"batch_size": 6 // (collective.size if collective else 1), "collective": collective}
    learner = Learner(
        model, ScheduleFreeAdamW().init(donate=True, **sharding), 0.01, masked_error, accumulate=2,
        folder=folder, checkpoint_every=folder and 1, collective=collective, quiet=True, **options,
    )  # fmt: skip
    learner.fit(
        Stopping(stop_at, samples(13), **settings), DataLoader(samples(7, 1), **settings), epochs=2
    )
    return learner.model, learner.history, learner.best_model()


def check_the_learner_in_stages_2_and_3(collective, folder):
    alone = fit(0, None)
    for stage in (2, 3):
        run, own = fit(stage, collective, compile=stage == 3), folder / str(stage)
        assert_same_run(collective, run, alone)
        assert_replica_of(collective, run[2], alone[2])
        with raises(Stop):
            fit(stage, collective, own, stop_at=(1, 1))
        collective.barrier()
        private = shutil.copytree(own, folder / f"{stage} on {collective.rank}")
        collective.barrier()
        for resumed in (fit(stage, collective, own), fit(0, None, private)):
            assert_same_run(
                collective, (wide().load_record(run[0].into_record()), resumed[1]), alone
            )
            assert_replica_of(collective, run[0], resumed[0])
            assert_replica_of(collective, run[2], resumed[2])
    with raises(ValueError, match="give the Learner its collective"):
        Learner(run[0], AdamW().init(), 0.1, masked_error)
