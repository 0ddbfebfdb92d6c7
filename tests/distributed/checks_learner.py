"""The loader and the Learner on several ranks."""

import contextlib
import io
import re
import shutil

import numpy as np
from pytest import approx, raises

import ruda
from ruda import Distribution, Tensor, nn
from ruda.data import DataLoader
from ruda.distributed import MpiCollective, replicate
from ruda.optim import AdamW, Sgd, StepLr
from ruda.train import Learner
from tests.distributed.helpers import (
    BACKEND,
    Network,
    Weights,
    assert_equal_on_all,
    assert_replica_of,
    bits,
    network,
    samples,
)
from tests.distributed.launch import ROOT


def squared_error(model, batch):
    return nn.mse_loss(model(batch[0]), batch[1])


class Stop(Exception):
    pass


class Stopping(DataLoader):
    """Raises at `stop_at`, which is an epoch and a batch."""

    def __init__(self, stop_at, *args, **settings):
        super().__init__(*args, **settings)
        self.stop_at = stop_at

    def __iter__(self):
        for number, item in enumerate(super().__iter__()):
            if (self.epoch, number) == self.stop_at:
                raise Stop
            yield item


def fit(model, collective, folder=None, stop_at=None, batch=6, **options):
    """Two epochs of 25 samples, so that the last batch leaves ranks without any."""
    model = replicate(model, collective) if collective else model
    settings = {"batch_size": batch // (collective.size if collective else 1)}
    settings |= {"collective": collective, "seed": 1}
    train = Stopping(stop_at, samples(25), shuffle=True, **settings)
    learner = Learner(
        model, AdamW().init(sharded=True), 0.05, squared_error, accumulate=2, folder=folder,
        checkpoint_every=folder and 1, collective=collective, **{"quiet": True} | options,
    )  # fmt: skip
    return learner.fit(train, DataLoader(samples(7, 1), **settings), epochs=2), learner.history


def assert_same_run(collective, run, reference):
    assert_replica_of(collective, run[0], reference[0])
    assert run[1] == [approx(row, abs=1e-10) for row in reference[1]]


def check_five_values_in_batches_of_one(collective, folder):
    def loss_function(model, x):
        return {"loss": (model.w.value * x).mean(), "value": x.mean()}

    def loader():
        return DataLoader(np.arange(1.0, 6.0), 1, collective=collective)

    model, lr = replicate(Weights(w=0), collective), StepLr(1.0, 1)
    learner = Learner(model, Sgd().init(), lr, loss_function, quiet=True, collective=collective)
    model = learner.fit(loader(), epochs=1)
    expected = {2: -1.5 - 0.35 - 0.05, 3: -2 - 0.45}[collective.size]
    assert model.w.value.item() == approx(expected)
    assert_equal_on_all(collective, bits(model))
    assert learner.evaluate(loader())["value"] == 3.0


def check_the_learner_equals_one_process_and_one_rank_prints(collective, folder):
    reference = fit(network(), None)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        run = fit(network(collective.rank), collective, quiet=False)
    assert ("valid_loss" in out.getvalue()) if collective.rank == 0 else not out.getvalue()
    assert_same_run(collective, run, reference)
    assert_same_run(collective, fit(network(), collective, compile=True), reference)


def check_a_resume_inside_a_window_gives_the_same_bits(collective, folder):
    def noisy():
        ruda.seed(0)
        first, last = nn.Linear(5, 4, backend=BACKEND), nn.Linear(4, 1, backend=BACKEND)
        return nn.Sequential(first, nn.BatchNorm(4, backend=BACKEND), nn.Dropout(0.3), last)

    straight = fit(noisy(), collective, batch=18)
    with raises(Stop):
        fit(noisy(), collective, folder, stop_at=(1, 1), batch=18)
    resumed = fit(noisy(), collective, folder, batch=18)
    assert (bits(resumed[0]), resumed[1]) == (bits(straight[0]), straight[1])
    assert_equal_on_all(collective, bits(resumed[0]))


def check_a_checkpoint_resumes_on_another_number_of_ranks(collective, folder):
    from mpi4py import MPI

    fewer = MpiCollective(MPI.COMM_WORLD.Split(collective.rank == 0))  # rank 0, and the others
    reference, own = fit(network(), None), folder / f"part {collective.rank == 0}"
    with raises(Stop):
        fit(network(), collective, folder / "all", stop_at=(1, 3))
    collective.barrier()
    if fewer.rank == 0:
        shutil.copytree(folder / "all", own)
    assert_same_run(fewer, fit(network(5), fewer, own), reference)

    with raises(Stop):
        fit(network(), fewer, own / "few", stop_at=(0, 3))
    collective.barrier()
    resumed = fit(network(5), collective, folder / "part False" / "few")
    assert_same_run(collective, resumed, reference)


def check_one_seed_gives_each_rank_worker_and_epoch_its_own_masks(collective, folder):
    class Noise:
        def __len__(self):
            return 2 * collective.size

        def __getitem__(self, index):
            return Tensor.random(64, Distribution.bernoulli(), BACKEND.inner).numpy()

    def run():
        ruda.seed(7)
        model, masks = replicate(Network(), collective), []
        assert_equal_on_all(collective, bits(model))
        loader = DataLoader(Noise(), 1, workers=2, collective=collective)
        for batch in [*loader, *loader]:
            dropped = nn.Dropout(0.5)(Tensor.ones((1, 64), BACKEND)).numpy() > 0
            masks += [(batch > 0).tobytes(), dropped.tobytes()]
        return [mask for part in collective.all_gather_object(masks) for mask in part]

    masks = run()
    assert len(set(masks)) == 2 * 4 * collective.size and run() == masks


def check_the_manual(collective, folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.S)
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as out:
        exec("\n".join(blocks), names := {})
    assert out.getvalue().count("mean loss") == (collective.rank == 0)
    assert_equal_on_all(collective, bits(names["model"]))
