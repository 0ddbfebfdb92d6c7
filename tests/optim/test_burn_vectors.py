"""The values that Burn's own tests expect."""

import numpy as np
import pytest

from ruda import Tensor, optim
from tests.module.helpers import weights
from tests.optim.helpers import burn_vectors, descend, step


def linear(model, x):
    return Tensor(x, model.weight.value.backend) @ model.weight.value + model.bias.value


def assert_expected(model, case, tolerance):
    for name, param in model.named_params():
        error = np.abs(param.value.numpy() - case[f"expected_{name}"]).max()
        assert error < tolerance, case["name"]


def begin(case, backend):
    settings = dict(case["config"])
    decay = settings.pop("weight_decay") or 0.0
    decay = decay["penalty"] if isinstance(decay, dict) else decay
    rule = getattr(optim, case["optimizer"])(weight_decay=decay, **settings)
    return rule.init(), weights(backend, weight=case["weight"], bias=case["bias"])


def test_optimizers(backend):
    for case in burn_vectors("optimizers"):
        optimizer, model = begin(case, backend)
        for x in case["inputs"]:
            model = descend(optimizer, case["lr"], model, linear(model, x).sum())
        assert_expected(model, case, min(case["atol"], case["measured"]["suggested_atol"] or 1))


def test_the_loose_cases_are_tight_in_the_layout_that_they_came_from(backend):
    cases = burn_vectors("optimizers")
    cases = [x for x in cases if "max_abs_err_with_transposed_weight_grad" in x["measured"]]
    assert len(cases) == 2
    for case in cases:
        optimizer, model = begin(case, backend)
        for x in case["inputs"]:
            grads = {"weight": np.tile(np.sum(x, axis=0), (6, 1)), "bias": np.full(6, len(x))}
            model = step(optimizer, case["lr"], model, **grads)
        assert_expected(model, case, 1e-6)


def test_schedulers():
    for case in burn_vectors("schedulers"):
        if case["scheduler"] == "CosineAnnealing":
            schedule = optim.CosineLr(**case["config"], restart=True)
        else:
            schedule = getattr(optim, case["scheduler"] + "Lr")(**case["config"])
        rates = [schedule.step() for _ in case["expected"]]
        assert rates == pytest.approx(case["expected"], abs=case["atol"], rel=0)


def test_muon_rate_ratios():
    names = {"Original": "original", "MatchRmsAdamW": "match_rms_adamw"}
    for case in burn_vectors("muon_lr_ratio"):
        ratio = optim.Muon(adjust_lr=names[case["fn"]])._lr_ratio(*case["shape"])
        assert abs(ratio - case["expected"]) < case["atol"]


def test_lbfgs(backend):
    for case in burn_vectors("lbfgs"):

        def loss(model, case=case):
            return ((linear(model, case["x"]) - Tensor(case["y"], backend)) ** 2).sum()

        settings = dict(case["config"])
        assert settings.pop("line_search_fn") == "None"
        model = weights(backend, weight=case["weight"], bias=case["bias"])
        assert abs(loss(model).item() - case["expected_initial_loss"]) < case["atol"]
        model, last = optim.LBFGS(**settings).init().step(case["lr"], model, loss)
        assert abs(last - case["expected_loss"]) < case["atol"]
        assert_expected(model, case, case["atol"])
