"""Groups, clipping, the guard, half precision and the moving average."""

import functools

import numpy as np
import pytest

from ruda import Tensor
from ruda.optim import (
    Adam,
    AdamW,
    ExponentialMovingAverage,
    GradientClipping,
    Lamb,
    LossScaler,
    Muon,
    NonFiniteError,
    ParamGroup,
    Sgd,
    StepLr,
)
from ruda.record import RecorderError
from tests.module.helpers import Holder, Net, assert_identical, batch, param, values, weights
from tests.optim.helpers import descend, gradients, noise, run, step, stored
from tests.oracles import recorded
from tests.recording import optional

torch = optional("torch")
INF, NAN = float("inf"), float("nan")


def applied(optim, backend, dtype=None, **grads):
    """What a step of plain descent subtracts from weights of 0."""
    model = weights(backend, dtype, **{path: np.zeros_like(x) for path, x in grads.items()})
    return np.concatenate([-x for x in values(step(optim, 1.0, model, **grads)).values()]).tolist()


def shapes_of(model):
    return {path: param.value.shape for path, param in model.named_params()}


@pytest.mark.parametrize(
    "select",
    [
        lambda model: "*.bias",
        lambda model: ["hidden.bias", "out.b*"],
        lambda model: [model.hidden.bias, model.out.bias.id],
        lambda model: lambda path, param: "norm" not in path and param.value.ndim == 1,
    ],
    ids=["pattern", "patterns", "ids", "predicate"],
)
def test_a_group_has_its_own_rule_rate_and_clipping_and_survives_a_reload(select, backend):
    def make(model):
        group = ParamGroup(select(model), Sgd(momentum=0.5), lr_factor=3, grad_clipping=clipping)
        return Adam().init(groups=[group])

    model, clipping = Net(backend), GradientClipping.value(0.1)
    sequence, optim = noise(shapes_of(model), 4), make(model)
    halfway = run(optim, model, sequence[:2])
    record = stored(optim.to_record())
    end = run(optim, halfway, sequence[2:])

    inside = values(run(Sgd(momentum=0.5).init(grad_clipping=clipping), model, sequence, 0.03))
    outside = values(run(Adam().init(), model, sequence))
    assert_identical(end, outside | {x: inside[x] for x in ("hidden.bias", "out.bias")})

    fresh = Net(backend)  # the optimizer is made before the model takes the saved ids
    loaded = fresh.load_record(halfway.into_record())
    for module in (None, loaded):
        assert_identical(run(make(fresh).load_record(record, module), loaded, sequence[2:]), end)


def test_no_decay_on_biases_and_norms_and_muon_for_hidden_matrices(backend):
    groups = [ParamGroup("hidden.weight", Muon()), ParamGroup(["*.bias", "norm"], weight_decay=0)]
    optim, model = AdamW(weight_decay=0.5).init(groups=groups), Net(backend)
    zeros = {path: np.zeros(shape) for path, shape in shapes_of(model).items()}
    expected = values(model)
    expected["out.weight"] /= 2
    assert_identical(step(optim, 1.0, model, **zeros), expected)
    assert [x.path for x in optim.to_record().values() if x.rule == "Muon"] == ["hidden.weight"]


def test_the_first_group_wins_and_any_path_of_a_tie_selects_it(backend):
    shared = param(0.0, backend)
    model = Holder(a=shared, b=shared, c=param(0.0, backend))
    optim = Sgd().init(groups=[ParamGroup("b", lr_factor=2), ParamGroup("*", lr_factor=3)])
    assert values(step(optim, 1.0, model, a=1.0, c=1.0)) == {"a": -2, "b": -2, "c": -3}


def test_bad_groups(backend):
    model = weights(backend, w=1.0)
    with pytest.raises(ValueError, match=r"'bias'.* matches nothing.* among w"):
        step(Sgd().init(groups=[ParamGroup("bias")]), 0.1, model, w=1.0)
    with pytest.raises(TypeError, match=r"Sgd has no setting 'lr'.*lr_factor"):
        Sgd().init(groups=[ParamGroup("w", lr=0.1)])
    with pytest.raises(ValueError, match="weight_decay"):
        Sgd().init(groups=[ParamGroup("w", weight_decay=-1)])
    with pytest.raises(ValueError, match="lr_factor"):
        ParamGroup("w", lr_factor=-1)
    with pytest.raises(TypeError, match="cannot select by Holder"):
        ParamGroup(model)


def test_a_global_norm_spans_the_groups_that_share_it(backend):
    limit = GradientClipping.global_norm(1.0)
    for own, expected in [({}, [0.6, 0.8]), ({"grad_clipping": None}, [3, 1])]:
        optim = Sgd().init(grad_clipping=limit, groups=[ParamGroup("a", Sgd(momentum=0.5), **own)])
        assert applied(optim, backend, a=[3.0], b=[4.0]) == pytest.approx(expected)
        assert optim.last_step.grad_norm == 5


@pytest.mark.parametrize("kind", ["norm", "global_norm"])
@pytest.mark.parametrize(
    ("dtype", "grad", "expected"),
    [
        ("float16", [300.0], [1]),
        ("float32", [3e20, 4e20], [0.6, 0.8]),
        ("float64", [3e200, 4e200], [0.6, 0.8]),
        ("float32", [0.0, 0.0], [0, 0]),
        ("float32", [0.3, 0.4], [0.3, 0.4]),
    ],
)
def test_norms_do_not_overflow(kind, dtype, grad, expected, backend):
    clipping = getattr(GradientClipping, kind)(1.0)
    optim = Sgd().init(grad_clipping=clipping)
    assert applied(optim, backend, dtype, w=grad) == pytest.approx(expected)
    assert clipping.clip_gradient(Tensor(grad, backend, dtype)).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["value", "norm", "global_norm"])
@pytest.mark.parametrize("rule", [Sgd(weight_decay=0.5), Lamb(weight_decay=0.5)], ids=["1", "2"])
def test_clipping_agrees_with_torch_after_unscaling_and_before_decay(kind, rule, backend64):
    start, *sequence = noise({"a": (4, 3), "b": (5,)}, 4)

    def clip(grads):
        peers = {path: torch.zeros(x.shape, dtype=torch.float64) for path, x in grads.items()}
        for path, peer in peers.items():
            peer.grad = torch.tensor(grads[path])
            if kind == "norm":
                peer.grad = peer.grad * min(1, 0.7 / peer.grad.norm())
        if kind != "norm":
            name = "clip_grad_value_" if kind == "value" else "clip_grad_norm_"
            getattr(torch.nn.utils, name)(peers.values(), 0.7)
        return [peer.grad for peer in peers.values()]

    clipped = [dict(zip(x, recorded(torch, functools.partial(clip, x)))) for x in sequence]
    optim = rule.init(grad_clipping=GradientClipping(kind, 0.7), loss_scaler=LossScaler(8))
    scaled = [{path: x * 8 for path, x in grads.items()} for grads in sequence]
    result = values(run(optim, weights(backend64, **start), scaled))
    for path, expected in values(run(rule.init(), weights(backend64, **start), clipped)).items():
        np.testing.assert_allclose(result[path], expected, rtol=1e-12)


@pytest.mark.parametrize("limit", [-1, 0, NAN, "1"])
def test_bad_limits(limit):
    for make in (GradientClipping.value, GradientClipping.norm, GradientClipping.global_norm):
        with pytest.raises(ValueError, match="limit must be"):
            make(limit)


@pytest.mark.parametrize("bad", [INF, NAN])
def test_a_skipped_step_moves_nothing(bad, backend):
    model, schedule = weights(backend, w=0.0), StepLr(0.1, 1)
    average = ExponentialMovingAverage(model)
    optim = AdamW(epsilon=1e-8, weight_decay=0.5).init(non_finite="skip", average=average)
    before = optim.to_record()
    model = step(optim, schedule, model, w=bad)
    assert optim.last_step.skipped and not np.isfinite(optim.last_step.grad_norm)
    assert_identical(optim.to_record(), before)
    model = step(optim, schedule, model, w=1.0)
    assert (optim.last_step.skipped, optim.last_step.lr, optim.last_step.grad_norm) == (0, 0.1, 1)
    assert (model.w.value.item(), schedule.rate) == pytest.approx((-0.1, 0.01))


def test_a_skipped_batch_does_not_reach_the_running_statistics(backend):
    model, optim = Net(backend), Lamb().init(non_finite="skip")
    before = values(model)
    assert_identical(descend(optim, 0.1, model, model(batch(backend) * NAN).sum()), before)


def test_the_guard_can_raise_and_names_the_path(backend):
    model, optim = weights(backend, good=1.0, bad=[1.0, 1.0]), Adam().init(non_finite="raise")
    grads = gradients(model, good=1.0, bad=[1.0, NAN])
    with pytest.raises(NonFiniteError, match=r"in bad$"):
        model = optim.step(0.1, model, grads)
    assert (len(grads), len(optim.to_record()), optim.last_step) == (2, 0, None)


def test_the_norm_is_measured_only_on_request(backend):
    for options, norm in [({}, None), ({"report_norm": True}, 5)]:
        optim = Sgd().init(**options)
        assert applied(optim, backend, w=[3.0, 4.0]) == [3, 4]
        assert optim.last_step.grad_norm == norm


def test_small_updates_of_half_weights_add_up_across_a_resume(backend):
    model = weights(backend, "float16", w=1.0)
    assert step(Adam(epsilon=1e-8).init(), 0.1, model, w=0.0).w.value.item() == 1
    optim = Sgd().init()
    for _ in range(2):
        model = run(optim, model, [{"w": 1.0}] * 500, 1e-4)
        optim = Sgd().init().load_record(stored(optim.to_record(), "half"))
    assert model.w.value.item() == pytest.approx(0.9, abs=5e-4)


@pytest.mark.parametrize("rule", [Sgd(), Lamb()], ids=["fused", "on tensors"])
def test_a_rollback_overrides_the_master_weights(rule, backend):
    best, optim = weights(backend, "float16", w=[1.0]), rule.init()
    assert run(optim, best, [{"w": [1.0]}] * 3, 0.25).w.value.item() < 0.5
    assert step(optim, 0.25, best, w=[1.0]).w.value.item() == 0.75


def test_loss_scaling_saves_small_gradients(backend):
    def final(scaler):
        model, optim = weights(backend, "float16", w=0.0), Sgd().init(loss_scaler=scaler)
        loss = (model.w.value * 2.0**-14).astype("float32") * 2.0**-14
        return descend(optim, 2.0**28, model, scaler.scale(loss) if scaler else loss).w.value.item()

    assert (final(None), final(LossScaler())) == (0, -1)


def test_the_loss_scale_halves_doubles_and_resumes(backend):
    assert (LossScaler().loss_scale, LossScaler().growth_interval) == (65536, 2000)
    model, record, scales = weights(backend, w=0.0), {}, []
    for grad in (1.0, INF, 1.0, 1.0, 1.0, NAN):
        scaler = LossScaler(growth_interval=2)
        optim = Sgd().init(loss_scaler=scaler).load_record(record)
        model = step(optim, 1.0, model, w=grad * scaler.loss_scale)
        record = stored(optim.to_record())
        scales.append(scaler.loss_scale / 32768)
    assert (scales, model.w.value.item()) == ([2, 1, 1, 2, 2, 1], -4)
    with pytest.raises(RecorderError, match="has a loss_scaler"):
        Sgd().init().load_record(record)


@pytest.mark.parametrize(("warmup", "decays"), [(False, [0.2, 0.2]), (True, [2 / 11, 0.2])])
def test_the_average_follows_its_formula_across_a_resume(warmup, decays, backend):
    model, record, expected = weights(backend, w=1.0), {}, 1.0
    for decay in decays:
        average = ExponentialMovingAverage(model, 0.2, warmup)
        optim = Sgd().init(average=average).load_record(record)
        model = step(optim, 1.0, model, w=-1.0)
        record = stored(optim.to_record(), "half")
        expected = decay * expected + (1 - decay) * model.w.value.item()
        assert average.model().w.value.item() == pytest.approx(expected)


def test_the_average_is_a_model_for_inference_with_the_latest_statistics(backend):
    model, x = Net(backend), batch(backend)
    average = ExponentialMovingAverage(model, 0.5)
    new = descend(Sgd().init(average=average), 0.1, model, (model(x) ** 2).mean())
    result = average.model()
    assert not result.training and result(x.inner()).backend == backend.inner
    for path, value in values(result).items():
        mean = (values(model)[path] + values(new)[path]) / 2
        np.testing.assert_allclose(value, values(new)[path] if "running" in path else mean, 1e-5)


def test_the_average_of_half_weights_moves_by_less_than_their_precision(backend):
    average = ExponentialMovingAverage(weights(backend, "float16", w=1.0), 0.9999)
    target = weights(backend, "float16", w=2.0)
    for _ in range(100):
        average.update(target)
    value = average.model().w.value
    assert (value.dtype, value.item()) == ("float16", pytest.approx(1.01, abs=5e-4))


def test_the_average_refuses_another_model(backend):
    average = ExponentialMovingAverage(weights(backend, w=[1.0]))
    other, optim = weights(backend, w=[1.0, 2.0]), Adam().init(average=average)
    before = optim.to_record()
    with pytest.raises(ValueError, match=r"w is \(1,\) in the average"):
        step(optim, 0.1, other, w=[1.0, 1.0])
    with pytest.raises(RecorderError, match=r"w is \(1,\) in the average"):
        average.load_record(ExponentialMovingAverage(other).to_record())
    assert_identical(optim.to_record(), before)
