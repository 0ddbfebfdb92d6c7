"""Rank 1 gets NaN at step 2, and fails in the given way at step 4."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import ruda
from ruda.distributed import MpiCollective, replicate
from ruda.optim import Adam
from ruda.train import Checkpoints, TrainingRecord
from tests.distributed.helpers import Weights, gradients

failure, folder = sys.argv[1], Path(sys.argv[2])
ruda.set_num_threads(3)
collective = MpiCollective()
model, optim = replicate(Weights(w=0), collective), Adam().init(non_finite="skip", sharded=True)
checkpoints, skipped = Checkpoints(folder / "run", keep=1, collective=collective), []
for step in range(1, 100):
    if (step, collective.rank) == (4, 1):
        (folder / "failed").write_text(str(time.time()))
        if failure == "raise":
            raise RuntimeError("the disk is on fire")
        os.kill(os.getpid(), signal.SIGKILL) if failure == "kill" else sys.exit(0)
    grads = gradients(model, w=np.nan if (step, collective.rank) == (2, 1) else 1)
    model = optim.step(0.1, model, grads)
    skipped += [step] * optim.last_step.skipped
    data = {"step": step, "ranks": collective.all_gather_object([skipped, ruda.num_threads()])}
    checkpoints.save(TrainingRecord(model, optim=optim, data=data, collective=collective))
