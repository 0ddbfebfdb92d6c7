"""A rank is killed in the third save: in the middle of its part, or of the file that names them."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

from ruda.distributed import MpiCollective, shard
from ruda.optim import Sgd
from ruda.record import MsgpackRecorder
from ruda.train import Checkpoints, TrainingRecord
from tests.distributed.helpers import Weights, gradients

rank, kind, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
collective, write = MpiCollective(), MsgpackRecorder._write


def write_half(self, tree, file):
    write(self, tree, file)
    if (step, collective.rank) == (3, rank) and type(tree) is dict and tree["kind"] == kind:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)


MsgpackRecorder._write = write_half
model, optim = shard(Weights(w=np.zeros(1000)), collective), Sgd(momentum=0.5).init()
checkpoints = Checkpoints(folder, keep=1, collective=collective)
for step in range(1, 5):
    model = optim.step(1.0, model, gradients(model, w=np.arange(1000)))
    checkpoints.save(TrainingRecord(model, optim=optim, data=step, collective=collective))
