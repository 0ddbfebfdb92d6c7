"""What is particular to `Soap`. test_rules.py compares it with the paper's algorithm."""

import numpy as np
import pytest

import ruda
from ruda import Tensor, nn
from ruda.optim import AdamW, GradientsParams, Soap
from tests.module.helpers import assert_identical, values, weights
from tests.optim.helpers import descend, noise, run, step, stored
from tests.oracles import assert_close, normal


def test_without_a_basis_it_is_adamw_one_step_late(backend64):
    (start,), sequence = noise({"w": (3, 4)}, 1, seed=1), noise({"w": (3, 4)}, 12)
    settings = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 0.01, "weight_decay": 0.1}
    ours = run(Soap(**settings, max_precond_dim=2).init(), weights(backend64, **start), sequence)
    adamw = run(AdamW(**settings).init(), weights(backend64, **start), sequence[1:])
    assert_close(values(ours)["w"], values(adamw)["w"])


def test_it_beats_adam_on_correlated_inputs(backend):
    rotation = np.linalg.qr(normal(4, 4))[0]
    x = Tensor(normal(7, 4) * [1, 0.3, 0.1, 0.03] @ rotation, backend)
    y, losses = x @ normal(4, 3), []
    for rule in (Soap(beta_1=0.8), AdamW(beta_1=0.8, beta_2=0.95, epsilon=1e-8)):
        ruda.seed(0)
        model, optim = nn.Linear(4, 3, bias=False, backend=backend), rule.init()
        for number in range(100):
            model = descend(optim, 0.1 * (1 - number / 100), model, nn.mse_loss(model(x), y))
        losses.append(nn.mse_loss(model(x), y).item())
    assert losses[0] < losses[1] / 100


def test_long_axes_get_no_matrices_and_a_resumed_run_has_the_same_bits(backend):
    shapes, rule = {"w": (9, 1, 40, 3)}, Soap(max_precond_dim=9, precondition_frequency=2)
    (start,), sequence, optim = noise(shapes, 1, seed=1), noise(shapes, 6), rule.init()
    halfway = run(optim, weights(backend, **start), sequence[:3])
    state = optim.state(halfway.w)
    assert {axis: x.shape for axis, x in state["bases"].items()} == {"0": (9, 9), "3": (3, 3)}
    record = stored(optim.to_record())
    resumed = run(rule.init().load_record(record), halfway, sequence[3:])
    assert_identical(resumed, run(optim, halfway, sequence[3:]))
    with pytest.raises(ValueError, match=r"w: Soap: the state preconditions axes \[0, 3\]"):
        run(Soap().init().load_record(record), halfway, sequence[3:])


def test_a_gradient_that_cannot_be_factored_changes_nothing(backend):
    model, optim = weights(backend, w=np.eye(2)), Soap().init()
    with pytest.raises(ValueError, match=r"w: eigh: the matrix has NaN"):
        step(optim, 0.1, model, w=np.full((2, 2), np.nan))
    assert optim.state(model.w) is None


def test_a_compiled_step_equals_the_eager_one(backend64):
    def train_step(model, optim, x):
        return optim.step(0.01, model, GradientsParams.from_grads(model(x).sin().backward(), model))

    results = []
    for function in (train_step, ruda.compile(train_step)):
        ruda.seed(0)
        model, optim = nn.Linear(3, 3, backend=backend64), Soap(precondition_frequency=2).init()
        for seed in range(5):
            model = function(model, optim, Tensor(normal(4, 3, seed=seed), backend64))
        results.append(values(model)["weight"])
    assert_close(*results)
