"""`init_state`, `optim.state`, the weights to evaluate, and a schedule for each group."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Distribution, NumpyBackend, Tensor, nn
from ruda.data import DataLoader
from ruda.optim import (
    Adam,
    AdamW,
    ElementwiseRule,
    ExponentialLr,
    Lamb,
    LinearLr,
    Lookahead,
    OptimizerChoice,
    ParamGroup,
    PlateauLr,
    ScheduleFreeAdamW,
    Sgd,
)
from ruda.record import BurnRecorder, RecorderError
from ruda.train import Learner
from tests.module.helpers import assert_identical, values, weights
from tests.optim.helpers import descend, gradients, noise, run, step, stored
from tests.optim.references import schedule_free


class Anchored(ElementwiseRule):
    """Pulls towards the first weights, with a rate that falls."""

    state_names = ("anchor", "count", "unset")

    def init_state(self, param):
        return {"anchor": param, "count": 2.0}

    def update(self, param, grad, state, scalars):
        state.count = state.count + 2
        return param - (grad + param - state.anchor) / state.count + state.unset


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_init_state_in_the_adaptor_and_in_the_rules_own_step(backend, state_dtype):
    first, optim = weights(backend, w=[1.0, 5.0]), Anchored().init(state_dtype=state_dtype)
    model = run(optim, first, [{"w": [4.0, 8.0]}] * 2)
    tensor, state, grad = first.w.value.inner(), None, Tensor([4.0, 8.0], backend.inner)
    for _ in range(2):
        tensor, state = Anchored().step(1.0, tensor, grad, state)
    assert model.w.value.tolist() == pytest.approx([-0.5, 2], abs=1e-5)
    assert tensor.tolist() == pytest.approx([-0.5, 2])
    assert optim.state(model.w)["anchor"].tolist() == first.w.value.tolist() == [1, 5]


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (None, TypeError, "must return a dict"),
        ({"other": 1.0}, TypeError, r"got \['other'\]"),
        ({"count": [1.0, 2.0, 3.0]}, ValueError, r"gave count shape \(3,\)"),
    ],
)
def test_a_wrong_init_state_changes_nothing(backend, given, error, message):
    class Wrong(Anchored):
        def init_state(self, param):
            return given

    model, optim = weights(backend, w=[1.0, 5.0]), Wrong().init()
    with pytest.raises(error, match=message):
        model = optim.step(0.1, model, grads := gradients(model, w=[1, 1]))
    assert (len(grads), optim.state(model.w)) == (1, None)


def test_noise_in_init_state_repeats_and_leaves_the_stream_alone(backend):
    class Noisy(Anchored):
        def init_state(self, param):
            return {"anchor": Tensor.random(param.shape, Distribution.normal(), param.backend)}

    before, model = ruda.random_state(), weights(backend, a=[0.0], b=[0.0])
    first, second = (step(Noisy().init(), 1.0, model, a=[0], b=[0]) for _ in range(2))
    assert_identical(first, second)
    assert (ruda.random_state(), first.a.value.item() == first.b.value.item()) == (before, False)


@pytest.mark.parametrize(
    "rule", [Adam(), Lamb(), OptimizerChoice.left(Adam())], ids=lambda rule: type(rule).__name__
)
def test_state_is_a_copy_that_later_steps_leave_alone(backend, rule):
    model, optim = weights(backend, a=[1.0], b=[1.0]), rule.init()
    assert optim.state(model.a) is None
    model = step(optim, 0.1, model, a=[10.0])
    state, record = optim.state(model.a), stored(optim.to_record())
    model = step(optim, 0.1, model, a=[20.0])
    assert (state["time"], optim.state(model.a)["time"], optim.state(model.b)) == (1, 2, None)
    assert (state["moment_1"].item(), state["moment_2"].item()) == pytest.approx((1, 0.1))
    assert_identical(rule.init().load_record(record).state(model.a), state)
    with pytest.raises(TypeError, match="expected a Param"):
        optim.state(model.a.value)


@pytest.mark.parametrize(
    "rule", [Adam(), Lamb(), ScheduleFreeAdamW()], ids=lambda rule: type(rule).__name__
)
def test_state_in_a_compiled_function(backend, rule):
    def train(model, optim, x):
        model = descend(optim, 0.1, model, (model.w.value * x).sum())
        state = optim.state(model.w)
        return model, state["moment_2"].sum() * state["time"]

    results = []
    for function in (train, ruda.compile(train)):
        model, optim, seen = weights(backend, w=[1.0, 2.0]), rule.init(), []
        for k in range(1, 6):
            model, reading = function(model, optim, Tensor([k, 1.0], backend))
            seen.append(reading.item())
        results.append(seen)
    assert (results[1], function.traces) == (pytest.approx(results[0]), 1)
    with pytest.raises(ruda.CaptureError, match="no state yet"):
        ruda.compile(lambda model, optim: optim.state(model.w))(model, rule.init())


def test_schedule_free_under_a_schedule_and_its_weights_to_evaluate(backend64):
    (start, *sequence), rates = noise({"w": (5,)}, 13), [0.0, 0.1, 0.3, 0.2, 0.05, 0.4] * 2
    rule = ScheduleFreeAdamW(weight_decay=0.1, warmup_steps=3)
    model, optim = weights(backend64, **start, late=[1.0]), rule.init()
    assert_identical(optim.eval_module(model), model)
    for lr, grads in zip(rates, sequence):
        model = step(optim, lr, model, **grads, **({"late": [1.0]} if lr == 0.4 else {}))
    y, x = schedule_free(rule, rates, start["w"], [grads["w"] for grads in sequence])
    late = schedule_free(rule, 0.4, 1.0, [1.0, 1.0])[1]
    for own in (optim, rule.init().load_record(stored(optim.to_record()))):
        evaluated = values(own.eval_module(model.valid()))
        np.testing.assert_allclose([*evaluated["w"], *evaluated["late"]], [*x, late], rtol=1e-12)
    np.testing.assert_allclose(model.w.value, y, rtol=1e-12)
    assert_identical(AdamW().init().eval_module(model), model)
    with pytest.raises(ValueError, match="state for no parameter"):
        optim.eval_module(model.clone())


def test_the_weights_to_evaluate_outlive_a_donation_and_an_override_of_step(backend64):
    class Logged(ScheduleFreeAdamW):
        def step(self, *args):
            return super().step(*args)

    expected = schedule_free(Logged(), 0.1, 1.0, [1.0, 2.0])[1]
    for rule in (Logged(), Lookahead(Logged())):
        optim = rule.init(donate=True, groups=[ParamGroup("b", Sgd())])
        model = run(optim, weights(backend64, a=1.0, b=1.0), [{"a": 1, "b": 1}, {"a": 2}], 0.1)
        evaluated = optim.eval_module(model)
        step(optim, 0.1, model, a=1, b=1)
        assert [x.item() for x in values(evaluated).values()] == pytest.approx([expected, 0.9])


def fit(backend, optim, lr, epochs, **options):
    data = np.linspace(-1, 1, 8)[:, None], np.linspace(0, 3, 8)[:, None]
    model = nn.Linear(1, 1, initializer=nn.Initializer.ones(), backend=backend)
    loss = lambda model, batch: nn.mse_loss(model(batch[0]), batch[1])  # noqa: E731
    learner = Learner(model, optim, lr, loss, quiet=True, **options)
    learner.fit(DataLoader(data, 4), valid := DataLoader(data, 8), epochs=epochs)
    return learner, valid


@pytest.mark.parametrize("saves", [False, True])
def test_the_learner_validates_and_keeps_the_weights_to_evaluate(backend, saves, tmp_path):
    optim = ScheduleFreeAdamW().init()
    learner, valid = fit(backend, optim, 0.05, 3, folder=tmp_path if saves else None)
    assert_identical(learner.best_model(), optim.eval_module(learner.model))
    loss = learner.history[-1]["valid_loss"]
    assert (
        loss
        == learner.evaluate(valid)["loss"]
        == learner.evaluate(valid, learner.best_model())["loss"]
    )
    assert loss != learner.evaluate(valid, learner.model)["loss"]


def test_a_groups_settings_reach_the_rule_inside_lookahead_whose_name_a_record_checks(backend):
    groups = [ParamGroup("a", weight_decay=1.0, sync_period=1)]
    optim = Lookahead(Sgd()).init(groups=groups)
    model = step(optim, 0.5, weights(backend, a=[4.0], b=[4.0]), a=[0.0], b=[2.0])
    assert (model.a.value.item(), model.b.value.item()) == (3, 3)
    with pytest.raises(
        RecorderError, match=r"is Lookahead\(Sgd\)'s, but the rule is Lookahead\(Adam"
    ):
        Lookahead(Adam()).init().load_record(optim.to_record(), model)
    for bad in (Adam, Adam().init(), OptimizerChoice.left(Adam())):
        with pytest.raises(TypeError, match="Lookahead: "):
            Lookahead(bad)


def test_lookahead_runs_in_its_rules_kernel(backend, kernels, monkeypatch):
    calls, original = [], Adam.update
    monkeypatch.setattr(Adam, "update", lambda *args: calls.append(1) or original(*args))
    run(Lookahead(Adam()).init(), weights(backend, a=[1.0], b=[1.0]), noise({"a": 1, "b": 1}, 6))
    assert len(calls) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_each_group_follows_its_schedule_which_is_saved_and_skips_with_the_step(backend, compiled):
    def make():
        shared, main = ExponentialLr(8.0, 0.5), LinearLr(1.0, 5.0, 4)
        groups = [ParamGroup("a", schedule=shared), ParamGroup("b", schedule=shared, lr_factor=2)]
        return Sgd().init(groups=[*groups, ParamGroup("c", schedule=main)], non_finite="skip"), main

    @ruda.compile(enabled=compiled)
    def train(model, optim, lr, slope):
        return descend(optim, lr, model, sum(x.value for _, x in model.named_params()) * slope)

    model, (optim, lr) = weights(backend, a=0.0, b=0.0, c=0.0, d=0.0), make()
    for slope in (-1.0, np.nan, -1.0):
        model = train(model, optim, lr, slope)
    record, (optim, lr) = stored(optim.to_record()), make()
    model = train(model, optim.load_record(record), lr, -1.0)
    assert {path: x.item() for path, x in values(model).items()} == {
        "a": 14,
        "b": 28,
        "c": 6,
        "d": 6,
    }
    with pytest.raises(RecorderError, match="a schedule for group 0"):
        Sgd().init().load_record(record)
    with pytest.raises(RecorderError, match="schedules"):
        BurnRecorder().dumps(record)


def test_a_groups_plateau_sees_the_learners_metric_and_resumes(backend, tmp_path):
    def make():
        schedule = PlateauLr(1e-9, patience=0, factor=0.5)
        return Sgd().init(groups=[ParamGroup("*", schedule=schedule)]), schedule

    fit(backend, make()[0], 0.0, 2, folder=tmp_path)
    optim, schedule = make()
    fit(backend, optim, 0.0, 4, folder=tmp_path)
    assert schedule.rate == 1e-9 / 8


def test_a_rule_with_a_field_named_schedule_still_gets_it_from_a_group(backend):
    @dataclass(frozen=True)
    class Own(ElementwiseRule):
        schedule: str = "flat"

        def update(self, param, grad, state, scalars):
            return param - grad * (2.0 if self.schedule == "steep" else 1.0)

    optim = Own().init(groups=[ParamGroup("w", schedule="steep")])
    assert step(optim, 1.0, weights(backend, w=[0.0]), w=[1.0]).w.value.item() == -2
    with pytest.raises(TypeError, match="schedule must be"):
        Sgd().init(groups=[ParamGroup("w", schedule="steep")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharded": 3}, r"call model = ruda\.distributed\.shard"),
        ({"donate": "yes"}, "donate must"),
        ({"maximize": None}, "maximize must"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Adam().init(**options)


def test_a_resumed_tensor_rule_lets_go_of_the_state_that_it_loaded():
    model, optim = weights(Autodiff(NumpyBackend()), w=[1.0, 2.0]), Lamb().init()
    model = step(optim, 0.1, model, w=[1, 1])
    optim.load_record(stored(optim.to_record()), model)
    loaded = weakref.ref(optim.to_record()[model.w.id].state["moment_1"].into_primitive())
    assert loaded() is not None
    model = step(optim, 0.1, model, w=[1, 1])
    assert loaded() is None
