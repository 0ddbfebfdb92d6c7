"""The "lr" of an epoch's row is the rate of the next step."""

import json

import numpy as np
import pytest

from ruda import nn
from ruda.data import DataLoader
from ruda.optim import ComposedLr, PlateauLr, Sgd
from ruda.train import Learner


@pytest.mark.parametrize("is_composed", [False, True])
def test_a_row_has_the_rate_that_a_plateau_has_just_set(backend, tmp_path, is_composed):
    weights = []

    def flat(model, batch):
        """It is 1 with a gradient of 1, so each step moves the weight by the rate."""
        weight = model.weight.value.sum()
        weights.append(weight.item())
        return weight - weight.detach() + 1

    for epochs in (2, 4):  # the second run resumes the first
        plateau = PlateauLr(1.0, factor=0.5, patience=0)
        lr = ComposedLr([plateau, 1.0]) if is_composed else plateau
        model = nn.Linear(1, 1, bias=False, backend=backend)
        learner = Learner(model, Sgd().init(), lr, flat, folder=tmp_path, quiet=True)
        learner.fit(DataLoader(np.zeros((1, 1)), 1), epochs=epochs)
    rates = [row["lr"] for row in learner.history]
    assert rates == [1, 0.5, 0.25, 0.125] and rates[-1] == lr.rate
    assert -np.diff(weights)[1:] == pytest.approx(rates[:2])
    logged = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["lr"] for row in logged] == rates
