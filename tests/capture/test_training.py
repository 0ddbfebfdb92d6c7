"""A compiled step does what the eager step does."""

import numpy as np
import pytest

import ruda
from benchmarks.workloads import ruda_models
from benchmarks.workloads.specs import Spec
from ruda import Autodiff, Module, Param, Tensor, nn
from ruda.optim import (
    Adam,
    AdamW,
    CosineLr,
    ExponentialMovingAverage,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    Lamb,
    LossScaler,
    Muon,
    ParamGroup,
    Sgd,
)
from tests.capture.helpers import Net, Weight, assert_same_state, batch, gradients, train_step
from tests.kernel import programs
from tests.oracles import assert_close, laid_out


def descend(model, optim, lr):
    return optim.step(lr, model, gradients(model.w.value.sum(), model))


def both(run):
    """The results of `run(wrap)` compiled and eager, from the same seed."""
    results = []
    for enabled in (True, False):
        ruda.seed(1)
        results.append(run(ruda.compile(enabled=enabled)))
    return results


@pytest.mark.parametrize(
    ("start", "rule", "rates", "expected"),
    [(0.0, Sgd(), [0.1, 0.01, 0.001], -0.111), (1.0, Adam(epsilon=1e-8), [0.1] * 3, 0.7)],
)
def test_rates_and_step_counts_are_inputs(backend, start, rule, rates, expected):
    model, optim, step = Weight(start, backend), rule.init(), ruda.compile(descend)
    for lr in rates:
        model = step(model, optim, lr)
    assert model.w.value.item() == pytest.approx(expected, rel=1e-6)
    assert step.traces == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: AdamW().init(grad_clipping=GradientClipping.global_norm(0.1)),
        lambda: Lamb().init(groups=[ParamGroup("*.weight", Muon())]),
    ],
)
def test_dropout_statistics_schedule_and_state_follow_the_eager_run(backend, make):
    def run(wrap):
        model, optim, schedule, step = Net(backend), make(), CosineLr(0.01, 5), wrap(train_step)
        losses = []
        for seed in range(5):
            model, loss = step(model, optim, schedule, *batch(seed, backend))
            losses.append(loss.item())
        return model, losses, (schedule.rate, ruda.random_state()), step.traces

    got, wanted = both(run)
    assert_same_state(got[0], wanted[0])
    assert got[1] == pytest.approx(wanted[1], rel=1e-5)
    assert (got[2], got[3]) == (wanted[2], 1)


def test_a_kept_model_does_not_change(backend):
    best = model = Net(backend)
    before, optim, step = best.clone(), Adam().init(), ruda.compile(train_step)
    for seed in range(3):
        model, _ = step(model, optim, 0.1, *batch(seed, backend))
    assert_same_state(best, before, tolerance=0)
    assert model.norm.running_mean.value.numpy().any()


def test_accumulation_across_compiled_functions(backend):
    def run(wrap):
        model, optim, window = Net(backend), Sgd().init(), GradientsAccumulator()

        @wrap
        def add(model, x, y, weight):
            window.accumulate(model, gradients(nn.cross_entropy(model(x), y), model), weight)

        update = wrap(lambda model, lr: optim.step(lr, model, window.mean()))
        for seed in range(6):
            add(model, *batch(seed, backend), float(seed + 1))
            model = update(model, 0.1) if seed % 3 == 2 else model
        return model

    assert_same_state(*both(run))


def test_two_steps_and_two_optimizers_in_one_function(backend):
    def run(wrap):
        @wrap
        def step(models, optims, x, y):
            first, _ = train_step(models["a"], optims[0], 0.1, x, y)
            first, _ = train_step(first, optims[0], 0.1, x, y)
            loss = nn.mse_loss(models["b"](x), first.valid()(x.inner()))
            return {"a": first, "b": optims[1].step(0.1, models["b"], gradients(loss, models["b"]))}

        models, optims = (
            {"a": Net(backend), "b": Net(backend)},
            [Sgd().init(), Sgd(momentum=0.9).init()],
        )
        for seed in range(2):
            models = step(models, optims, *batch(seed, backend))
        return models

    got, wanted = both(run)
    for name in wanted:
        assert_same_state(got[name], wanted[name])


def test_guard_loss_scale_and_average(backend):
    model, scaler, schedule = Weight(0.0, backend), LossScaler(4.0), CosineLr(0.1, 10)
    average = ExponentialMovingAverage(model, 0.5)
    optim = Sgd().init(loss_scaler=scaler, average=average)

    @ruda.compile
    def step(model, factor):
        loss = scaler.scale((model.w.value * factor).sum())
        return optim.step(schedule, model, gradients(loss, model))

    model = step(model, float("inf"))
    assert (optim.last_step.skipped, scaler.loss_scale, model.w.value.item()) == (True, 2, 0)
    model = step(model, 1.0)
    assert (optim.last_step.skipped, step.traces) == (False, 1)
    assert model.w.value.item() == pytest.approx(-0.1)
    assert average.model().w.value.item() == pytest.approx(-0.05)


def test_a_skipped_step_drops_the_statistics_of_its_batch(backend):
    model, (x, y) = Net(backend), batch(0, backend)
    step, optim = ruda.compile(train_step), Sgd().init(non_finite="skip")
    assert_same_state(step(model, optim, 0.1, x * float("nan"), y)[0], model.clone(), tolerance=0)
    assert not model.norm.running_mean.value.numpy().any()


def test_gradients_go_in_and_out(backend):
    model, optim = Weight(3.0, backend), Sgd().init()
    grads = ruda.compile(lambda model: gradients(model.w.value**2, model))(model)
    assert grads.get(model.w.id).tolist() == [6.0]
    model = ruda.compile(lambda model, grads: optim.step(0.5, model, grads))(model, grads)
    assert model.w.value.item() == 0
    with pytest.raises(RuntimeError, match="consumed"):
        len(grads)


def test_a_parameter_shared_by_two_arguments_gets_both_gradients(backend):
    slope = ruda.compile(lambda a, b: gradients(a.w.value * 2 + b.w.value * 3, a))
    first = Weight(1.0, backend)
    assert slope(first, first.replace()).get(first.w.id).item() == 5
    assert slope(first, first.fork(backend)).get(first.w.id).item() == 2


def test_a_module_built_inside_is_returned_whole(backend):
    halve = ruda.compile(lambda model: model.replace(w=model.w.map(lambda w: w / 2)))
    model = Weight(8.0, backend)
    result = halve(halve(model))
    assert (result.w.id, result.w.value.item()) == (model.w.id, 2.0)
    assert gradients(result.w.value * 3, result).get(model.w.id).item() == 3


def test_second_derivatives(make_backend):
    backend = Autodiff(Autodiff(make_backend()))

    @ruda.compile
    def curvature(model, x):
        x = x.require_grad()
        slope = x.grad((model.w.value * x**3).backward())
        return GradientsParams.from_grads((slope**2).backward(), model)

    model = Weight(2.0, backend)
    assert curvature(model, Tensor([1.0], backend)).get(model.w.id).item() == 36


def test_half_precision(make_backend):
    backend = Autodiff(make_backend(float_dtype="float16"))

    def run(wrap):
        model, optim = Net(backend), Sgd().init()
        return wrap(train_step)(model, optim, 0.1, *batch(0, backend))[0]

    assert_same_state(*both(run), tolerance=2e-3)


def test_several_devices(make_backend):
    first, second = Autodiff(make_backend(0)), Autodiff(ruda.NumpyBackend(1))

    class Split(Module):
        def __init__(self):
            self.a, self.b = Param(Tensor([2.0], first)), Param(Tensor([5.0], second))

    @ruda.compile
    def step(model, optim):
        loss = (model.a.value * 3).to_device(second) * model.b.value
        return optim.step(0.1, model, gradients(loss, model))

    model = step(Split(), Sgd().init())
    assert (model.a.value.item(), model.b.value.item()) == pytest.approx((0.5, 4.4))
    assert (model.a.value.backend, model.b.value.backend) == (first, second)


def test_the_update_writes_over_the_gradients(monkeypatch):
    backend = Autodiff(ruda.NumpyBackend())
    model, optim, step = Net(backend), Adam().init(), ruda.compile(train_step)
    monkeypatch.setattr(type(backend.inner), "_empty", lambda *_: pytest.fail("allocated"))
    _, loss = step(model, optim, 0.1, *batch(0, backend))
    assert np.isfinite(loss.item())


@pytest.mark.parametrize(
    "spec",
    [
        Spec("cnn", 3, (9, 3, 5, 7, 4)),
        pytest.param(Spec("gpt", 2, (1, 12, 3, 11, 5)), marks=pytest.mark.slow),
        pytest.param(Spec("resnet", 4, (8, 2, 3)), marks=pytest.mark.slow),
        pytest.param(Spec("lstm", 3, (4, 7, 3, 5)), marks=pytest.mark.slow),
    ],
    ids=lambda spec: spec.kind,
)
def test_the_benchmark_models(backend, spec):
    def run(wrap):
        model, optim, step = ruda_models.build(spec, backend), Sgd().init(), wrap(train_step)
        for x, y in map(spec.data, range(2)):
            model, _ = step(model, optim, 0.1, Tensor(x, backend), Tensor(y.ravel(), backend))
        return model

    assert_same_state(*both(run))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(60)]
)
def test_random_programs(device, seed):
    pytest.importorskip("ml_dtypes")
    function, arrays, layouts = programs.mixed(seed)
    tensors = [laid_out(array, device, layout) for array, layout in zip(arrays, layouts)]
    results = ruda.compile(function)(*tensors)
    for got, wanted in zip(results, function(*tensors), strict=True):
        assert_close(got, wanted)
