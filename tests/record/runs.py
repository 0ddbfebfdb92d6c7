"""The smallest training run, for the tests of the files that it leaves."""

import numpy as np

from ruda import Autodiff, NumpyBackend, nn
from ruda.data import DataLoader
from ruda.optim import Sgd
from ruda.train import Learner


def line():
    return nn.Linear(1, 1, backend=Autodiff(NumpyBackend()))


def fitted(folder, epochs=1, **options):
    """A Learner after epochs of two steps."""
    learner = Learner(
        line(), Sgd().init(), 0.1, lambda model, x: model(x).mean(), folder=folder, **options
    )
    learner.fit(DataLoader(np.ones((2, 1)), 1), epochs=epochs)
    return learner
