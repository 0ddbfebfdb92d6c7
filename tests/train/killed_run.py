"""A run that sends itself a signal: `python -m tests.train.killed_run FOLDER SEED CALL SIGNAL`."""

import os
import sys
import time
from pathlib import Path

from ruda import Autodiff, NumpyBackend
from tests.train.helpers import calling_at, noisy_run

folder, (seed, call, number) = Path(sys.argv[1]), map(int, sys.argv[2:])


def send():
    while not any(folder.glob("checkpoint-000002*")):  # it is written in the background
        time.sleep(0.01)
    os.kill(os.getpid(), number)


backend, loss = Autodiff(NumpyBackend()), calling_at(call, send)
learner, train, valid = noisy_run(backend, folder, loss, seed, checkpoint_every=7, quiet=False)
learner.fit(train, valid, epochs=3).save_file(folder / "final.ruda")
