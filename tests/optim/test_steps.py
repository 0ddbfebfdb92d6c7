"""What a step does to a module: ties, freezing, devices, memory and errors."""

import copy
import pickle
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

from ruda import Autodiff, Module, NumpyBackend, Param, Tensor, nn
from ruda.kernel.cpu import buffers
from ruda.optim import (
    Adam,
    AdamW,
    ElementwiseRule,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    MultiGradientsParams,
    Muon,
    Optimizer,
    OptimizerAdaptor,
    OptimizerChoice,
    ParamGroup,
    Sgd,
    SimpleOptimizer,
    StepLr,
)
from tests.module.helpers import Holder, Net, assert_identical, batch, param, values, weights
from tests.optim.helpers import descend, gradients, step, stored


def train(optim, model, steps):
    for seed in range(steps):
        x = batch(model.out.weight.value.backend, seed)
        model = descend(optim, 0.01, model, (model(x) ** 2).mean())
    return model


def test_a_tie_is_updated_once_through_a_file_and_a_move(backend, second_device, tmp_path):
    def tied(value):
        shared = param(value, backend)
        return Holder(a=shared, b=shared)

    def advance(model):
        return descend(optim, 0.1, model, 2 * model.a.value + 3 * model.b.value)

    optim = Sgd().init(report_norm=True)
    model = advance(tied(1.0))
    assert (model.a.value.item(), model.b.value.item(), optim.last_step.grad_norm) == (0.5, 0.5, 5)
    model.save_file(tmp_path / "tied")
    model = advance(tied(9.0).load_file(tmp_path / "tied").to_device(Autodiff(second_device)))
    assert model.a is model.b and model.a.value.item() == pytest.approx(0, abs=1e-7)
    optim = Adam().init()
    assert list(optim.to_record()) == [] and advance(model) and len(optim.to_record()) == 1


@pytest.mark.parametrize("clipping", ["value", "norm", "global_norm"])
def test_two_parameters_that_share_a_gradient_array(clipping, backend):
    model = weights(backend, a=[1.0, 1.0], b=[2.0, 2.0])
    optim = Sgd().init(grad_clipping=getattr(GradientClipping, clipping)(1.0))
    model = descend(optim, 1.0, model, ((model.a.value + model.b.value) * 3.0).sum())
    change = {"value": 1, "norm": 0.5**0.5, "global_norm": 0.5}[clipping]
    assert model.a.value.tolist() == pytest.approx([1 - change] * 2, abs=1e-6)
    assert model.b.value.tolist() == pytest.approx([2 - change] * 2, abs=1e-6)


def test_all_that_is_kept_stays_as_it_was(backend):
    optim = AdamW().init()
    best = train(optim, Net(backend), 2)
    kept = [best, best.into_record(), optim.to_record()]
    copies = [values(best), stored(kept[1]), stored(kept[2])]
    model = train(optim, best, 3)
    assert_identical(kept, copies)
    assert all((values(model)[path] != copies[0][path]).any() for path in copies[0])


def test_running_statistics_reach_the_new_module(backend):
    model, x = nn.BatchNorm(3, backend=backend), batch(backend)
    optim = Sgd().init()
    for _ in range(2):
        model = descend(optim, 0.1, model, model(x).sum())
    expected = 0.19 * x.numpy().mean(axis=0)
    np.testing.assert_allclose(model.running_mean.value.numpy(), expected, rtol=1e-5)


def keep_in_accumulator(grads, model):
    accumulator = GradientsAccumulator()
    accumulator.accumulate(model, copy.copy(grads))
    return lambda: accumulator.to_record()[model.w.id]


def holding(view):
    def keep(grads, model):
        held = view(grads, model.w.id)
        return lambda: held

    return keep


def keep_a_copy(grads, model, duplicate):
    twin = duplicate(grads)
    return lambda: twin.get(model.w.id)


OBSERVERS = {
    "get": holding(lambda grads, id: grads.get(id)),
    "array": holding(lambda grads, id: grads.get(id).numpy()),
    "slice": holding(lambda grads, id: grads.get(id)[1:]),
    "reshape": holding(lambda grads, id: grads.get(id).reshape(-1)),
    "transpose": holding(lambda grads, id: grads.get(id).T),
    "autodiff": holding(lambda grads, id: Tensor.from_inner(grads.get(id))),
    "record": holding(lambda grads, id: grads.to_record()[id]),
    "accumulator": keep_in_accumulator,
    "copy": lambda grads, model: keep_a_copy(grads, model, copy.copy),
    "deepcopy": lambda grads, model: keep_a_copy(grads, model, copy.deepcopy),
}


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("rows", [2, 4096])  # the larger comes from the buffer pool
def test_a_gradient_that_others_can_see_is_not_overwritten(observer, rows, backend):
    model = weights(backend, w=np.ones((rows, 4)))
    grads = gradients(model, w=np.full((rows, 4), 3.0))
    look = OBSERVERS[observer](grads, model)
    model = Sgd().init().step(1.0, model, grads)
    assert (np.asarray(look()) == 3).all() and (model.w.value.numpy() == -2).all()


def test_gradients_that_are_views_or_inputs_are_not_overwritten(backend):
    model = weights(backend, a=np.ones((2, 3)), b=np.ones((3, 2)), c=np.ones((2, 3)))
    x = Tensor(np.arange(6.0).reshape(2, 3), backend)
    loss = ((model.a.value + model.b.value.T) * x).sum() + model.c.value.sum()
    raw = loss.backward()
    seen = model.a.value.grad(raw)
    model = Sgd().init().step(1.0, model, GradientsParams.from_grads(raw, model))
    assert seen.tolist() == x.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert model.a.value.tolist() == model.b.value.T.tolist() == (1 - x).tolist()
    assert not model.c.value.numpy().any()


@pytest.mark.parametrize(
    ("rule", "options", "dtype"),
    [
        (AdamW(), {}, "float32"),
        (AdamW(), {"grad_clipping": GradientClipping.global_norm(1.0)}, "float32"),
        (AdamW(), {"non_finite": "skip"}, "float16"),
        (OptimizerChoice.left(AdamW()), {}, "float32"),
    ],
)
def test_a_step_allocates_nothing_of_parameter_size(rule, options, dtype, monkeypatch, kernels):
    def address(tensor):
        return tensor.numpy().ctypes.data

    def backward():
        return GradientsParams.from_grads(model(x).sum().backward(), model)

    backend = Autodiff(NumpyBackend(float_dtype=dtype))
    model, x = nn.Linear(512, 512, backend=backend), Tensor.ones((2, 512), backend)
    optim = rule.init(**options)
    model = optim.step(0.01, model, backward())
    grads, requests, allocate = backward(), [], buffers.empty
    addresses = [address(grads.get(param.id)) for _, param in model.named_params()]
    monkeypatch.setattr(buffers, "empty", lambda *args: requests.append(args) or allocate(*args))
    tracemalloc.start()
    model = optim.step(0.01, model, grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [address(param.value) for _, param in model.named_params()] == addresses
    assert peak < 512 * 512 // 4 and all(np.prod(shape) < 512 for shape, _ in requests)


@pytest.mark.parametrize("move", ["to_device", "fork"])
def test_a_moved_or_converted_module_still_trains(move, backend, second_device, backend64):
    for target in (Autodiff(second_device), backend64):
        model = getattr(weights(backend, w=1.0), move)(target)
        value = descend(Sgd().init(), 0.1, model, model.w.value**2).w.value
        assert (value.backend, value.dtype) == (target, target.float_dtype)
        assert value.item() == pytest.approx(0.8)


def test_live_state_follows_a_change_of_device_and_dtype(backend, second_device, backend64):
    optim, model = Sgd(momentum=1.0).init(), weights(backend, w=0.0)
    for target in (backend, Autodiff(second_device), backend64):
        model = step(optim, 1.0, model.fork(target), w=1.0)
        velocity = optim.to_record()[model.w.id].state["velocity"]
        assert (velocity.backend, velocity.dtype) == (target.inner, target.float_dtype)
    assert model.w.value.item() == -6


def test_frozen_and_unused_parameters_are_left_alone(backend):
    model = weights(backend, frozen=1.0, unused=1.0, used=1.0).no_grad("frozen")
    optim = AdamW(weight_decay=0.5).init()
    for _ in range(10):
        model = step(optim, 0.1, model, frozen=1.0, used=1.0)
    assert (model.frozen.value.item(), model.unused.value.item()) == (1, 1)
    assert list(optim.to_record()) == [model.used.id]
    model = step(optim, 0.1, model, unused=1.0, used=1.0)
    assert [entry.state["time"] for entry in optim.to_record().values()] == [11, 1]
    assert model.unused.value.item() == pytest.approx(0.85, abs=1e-5)


def test_a_frozen_batch_norm_keeps_its_statistics(backend):
    model = Net(backend).no_grad("norm")
    assert_identical(train(AdamW().init(), model, 2).norm, nn.BatchNorm(4, backend=backend))


def test_a_step_keeps_ids_flags_and_mappers(backend):
    own = param(1.0, backend).save_mapper(lambda x: x * 10).load_mapper(lambda x: x / 10)
    model = step(Sgd().init(), 0.5, Holder(w=own).with_training(False), w=1.0)
    assert (model.w.id, model.w.value.is_require_grad, model.training) == (own.id, True, False)
    assert model.into_record()["w"] == 5
    assert model.load_record(model.into_record()).w.value.item() == 0.5


def test_a_nested_autodiff_model_trains_on_a_gradient_penalty(backend):
    nested = Autodiff(backend)
    model, optim = weights(nested, w=1.0), Sgd().init()
    for expected in (0.8, 0.64):
        x = Tensor(3.0, nested).require_grad()
        slope = x.grad((model.w.value * x).backward())
        model = descend(optim, 0.1, model, slope**2)
        assert (model.w.value.item(), model.w.value.backend) == (pytest.approx(expected), nested)
    assert values(train(optim, Net(nested), 2))["norm.running_mean"].any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_has_state_of_its_own(duplicate, backend):
    optim = Adam().init(groups=[ParamGroup("w", lr_factor=2)])
    model = step(optim, 0.1, weights(backend, w=[1.0]), w=[1.0])
    twin = duplicate(optim)
    assert_identical(step(twin, 0.1, model, w=[-1.0]), step(optim, 0.1, model, w=[-1.0]))
    assert_identical(twin.to_record(), optim.to_record())


def test_step_multi_sums_and_the_parameter_follows_its_owner(backend, second_device):
    model, optim = weights(backend, both=0.0, second=0.0, none=0.0), Sgd(momentum=1.0).init()
    devices = [backend, Autodiff(second_device)]
    for _ in range(2):
        parts = [
            gradients(model.fork(devices[0]), both=1.0),
            gradients(model.fork(devices[1]), both=2.0, second=5.0),
        ]
        model = optim.step_multi(1.0, model, MultiGradientsParams(parts))
    assert [x.value.item() for _, x in model.named_params()] == [-9, -15, 0]
    owners = [devices[model.both.id % 2], devices[1], backend]
    assert [x.value.backend for _, x in model.named_params()] == owners
    assert [x.state["velocity"].backend for x in optim.to_record().values()] == [
        owner.inner for owner in owners[:2]
    ]
    with pytest.raises(RuntimeError, match="consumed"):
        len(parts[1])


def with_last(model, grad):
    grads = gradients(model, first=[1.0])
    grads.register(model.inner.last.id, grad)
    return grads


def test_a_bad_step_names_the_path_and_changes_nothing(backend):
    model = Holder(first=param([1.0], backend), inner=weights(backend, last=[1.0, 2.0]))
    optim, schedule, good = Adam().init(), StepLr(0.1, 1), Tensor.ones(2, backend)
    model = optim.step(0.1, model, with_last(model, good))
    before = stored([model.into_record(), optim.to_record()])
    for bad, error, text in [
        (Tensor.ones(1, backend), ValueError, r"inner.last has shape \(2,\), its gradient \(1,\)"),
        (good.astype("float64"), TypeError, "inner.last has dtype float32, its gradient float64"),
    ]:
        grads = with_last(model, bad)
        with pytest.raises(error, match=text):
            model = optim.step(schedule, model, grads)
        assert grads.get(model.first.id).item() == 1
    with pytest.raises(ValueError, match="another model's"):
        model = optim.step(schedule, model, with_last(model.clone(), good))
    for lr in (-0.1, float("nan"), float("inf"), "0.1", None, model):
        with pytest.raises(ValueError, match="lr, its first argument"):
            model = optim.step(lr, model, with_last(model, good))
    with pytest.raises(TypeError, match="from_grads"):
        model = optim.step(schedule, model, model.first.value.sum().backward())
    assert_identical([model.into_record(), optim.to_record()], before)
    assert schedule.rate == 0.1


@dataclass(frozen=True)
class Reducing(ElementwiseRule):
    def update(self, param, grad, state, scalars):
        return param - grad / grad.sum()


class Undeclared(ElementwiseRule):
    def update(self, param, grad, state, scalars):
        state.velocity = grad
        return param


class Shrinking(SimpleOptimizer):
    def step(self, lr, tensor, grad, state):
        return tensor[1:], None


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (Muon(), "b: Muon updates matrices"),
        (Reducing(), "SimpleOptimizer.step"),
        (Undeclared(), "state_names"),
        (Shrinking(), r"for b of shape \(2,\)"),
    ],
)
def test_a_rule_that_fails_leaves_the_other_groups_alone(rule, text, backend):
    optim = Adam().init(groups=[ParamGroup("b", rule)])
    model = step(optim, 0.1, weights(backend, a=[1.0], b=[1.0, 2.0]), a=[1.0])
    before, grads = optim.to_record(), gradients(model, a=[1.0], b=[1.0, 1.0])
    with pytest.raises((TypeError, ValueError), match=text):
        model = optim.step(0.1, model, grads)
    assert_identical(optim.to_record(), before)
    assert grads.get(model.a.id).item() == 1


def test_gradients_serve_once_and_a_dropped_result_warns(backend):
    model, optim = weights(backend, w=1.0), Sgd().init()
    grads = gradients(model, w=1.0)
    with pytest.warns(UserWarning, match=r"step\(\) is unused"):
        optim.step(0.1, model, grads)
    with pytest.raises(RuntimeError, match="consumed"):
        model = optim.step(0.1, model, grads)


def test_the_adaptor_shows_its_rule_and_clipping():
    rule, clipping = Adam(), GradientClipping.norm(1.0)
    optim = rule.init()
    assert type(optim) is OptimizerAdaptor and optim.optim is rule
    assert isinstance(optim, Optimizer)
    assert (optim.has_gradient_clipping(), optim.grad_clipping) == (False, None)
    optim = optim.with_grad_clipping(clipping)
    assert (optim.has_gradient_clipping(), optim.grad_clipping) == (True, clipping)


@pytest.mark.parametrize(
    "options",
    [{"grad_clipping": 1.0}, {"groups": ["*.bias"]}, {"non_finite": "ignore"}, {"average": 0.9}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=r"got (1.0|'\*.bias'|'ignore'|0.9)"):
        Adam().init(**options)


def test_integer_parameters_and_constants_pass_through_a_step(backend):
    class Shifted(Module):
        def __init__(self):
            self.w, self.count = param(1.0, backend), Param(Tensor(3, backend))
            self.shift = Tensor(2.0, backend)

    model = Shifted()
    new = descend(Sgd().init(), 0.5, model, model.w.value * model.count.value * model.shift)
    assert (new.w.value.item(), new.count, new.shift.item()) == (-2, model.count, 2)
