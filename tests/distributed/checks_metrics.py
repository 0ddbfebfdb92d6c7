"""The Learner's metrics and predictions on several ranks, against scikit-learn."""

import shutil

import numpy as np
from pytest import approx, raises

from ruda.distributed import MpiCollective
from tests.distributed.checks_learner import Stop
from tests.distributed.helpers import assert_equal_on_all
from tests.train import classifier
from tests.train.classifier import TRAIN, VALID, expected, learner, loader, logits_of


def check_metrics_equal_scikit_learns(collective, folder):
    """At a rate of 0 the training batches all see one model, so they have an oracle too."""
    model = learner().model
    train, valid = (logits_of(model, data[0]) for data in (TRAIN, VALID))
    row = expected(train, TRAIN[1], "train_") | expected(valid, VALID[1], "valid_")
    for options in ({}, {"compile": True, "accumulate": 2}, {"is_sharded": True}):
        run = learner(0.0, collective=collective, **options)
        run.fit(loader(TRAIN, collective), loader(VALID, collective), epochs=1)
        assert run.history == [approx({"epoch": 1, "step": 5, "lr": 0, **row}, rel=1e-12)]
        assert_equal_on_all(collective, run.history)
        for settings in ({}, {"shuffle": True}, {"is_stream": True}):
            predicted = run.predict(loader(VALID, collective, **settings))
            np.testing.assert_allclose(predicted, valid, rtol=1e-12)


def check_metrics_resume_on_another_number_of_ranks(collective, folder):
    from mpi4py import MPI

    def fit(ranks, folder=None, stop_at=None, is_stream=False):
        def stop(_, row):
            if row["step"] == stop_at:
                raise Stop

        options = {"log_every": 1, "checkpoint_every": folder and 1, "callbacks": [stop]}
        run = learner(collective=ranks, folder=folder, eval_every=3, accumulate=2, **options)
        run.fit(loader(TRAIN, ranks, is_stream), loader(VALID, ranks, is_stream), epochs=2)
        return run.history

    fewer = MpiCollective(MPI.COMM_WORLD.Split(collective.rank == 0))  # rank 0, and the others
    for is_stream in (False, True):
        rows = fit(None, is_stream=is_stream)
        reference = [approx(row, rel=1e-10, nan_ok=True) for row in rows]  # one sample has no AUROC
        first, own = folder / f"{is_stream}", folder / f"{is_stream} {collective.rank == 0}"
        with raises(Stop):
            fit(collective, first, 3, is_stream)
        collective.barrier()
        if fewer.rank == 0:
            shutil.copytree(first, own)
        with raises(Stop):
            fit(fewer, own, 8, is_stream)
        collective.barrier()
        assert fit(collective, folder / f"{is_stream} False", None, is_stream) == reference


def check_the_monitor_and_a_stop_on_one_rank(collective, folder):
    def loss(model, batch):
        values = classifier.classify(model, batch)
        return values if model.training else values | {"late": values["loss"]}

    def stop(run, row):
        if row["step"] == 3 and collective.rank == 1:
            run.stop()

    for is_sharded in (False, True):
        options = {"loss": loss, "collective": collective, "is_sharded": is_sharded, "mode": "min"}
        loaders = loader(TRAIN, collective), loader(VALID, collective)
        with raises(ValueError, match="monitor is 'lat'"):
            learner(monitor="lat", **options).fit(*loaders, epochs=1)
        run = learner(monitor="valid_late", callbacks=[stop], log_every=1, **options)
        run.fit(*loaders, epochs=9)
        plain = learner(loss=loss)
        plain.fit(loader(TRAIN), loader(VALID), epochs=9, max_steps=3)
        assert run.history == [approx(plain.history[0], rel=1e-10)]
