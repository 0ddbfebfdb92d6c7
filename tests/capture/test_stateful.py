"""Optimizers, schedules and devices of your own under `ruda.compile`."""

import dataclasses
import functools
import warnings

import numpy as np
import pytest

import ruda
from ruda import Autodiff, CaptureError, Tensor, nn
from ruda.optim import (
    Adam,
    GradientsAccumulator,
    LossScaler,
    LrScheduler,
    MultiGradientsParams,
    Optimizer,
    OptimizerAdaptor,
    PlateauLr,
    Sgd,
)
from tests.capture.helpers import Net, Weight, assert_same_state, batch, gradients, train_step
from tests.capture.test_training import both, descend
from tests.tensor.test_ops import Spy


class WarmUp:
    count = 0

    def step(self, lr, module, grads):
        self.count += 1
        return super().step(lr * min(1, self.count / 4), module, grads)


class Mixed(WarmUp, OptimizerAdaptor):
    pass


class Counting(OptimizerAdaptor):
    def __init__(self, rule):
        super().__init__(rule)
        self.count, self.gain, self.log = 0, 1.0, []

    def step(self, lr, module, grads):
        self.count += 1
        return super().step(lr * min(1, self.count / 4), module, grads)

    def tick(self):
        self.count += 1

    def note(self):
        self.log.append(1)


class Lookahead(Optimizer):
    def __init__(self, inner):
        self.inner, self.count, self.slow = inner, 0, None

    def step(self, lr, module, grads):
        self.slow, self.count = self.slow or module, self.count + 1
        module = self.inner.step(lr, module, grads)
        if self.count % 3 == 0:
            slow = self.slow.out.weight.value
            weight = module.out.weight.map(lambda fast: (slow + fast) / 2)
            module = self.slow = module.replace(out=module.out.replace(weight=weight))
        return module

    step_multi = step

    def to_record(self):
        return self.inner.to_record()

    def load_record(self, record, module=None):
        return self


@pytest.mark.parametrize("kind", [Counting, Mixed])
def test_a_subclass_that_warms_up_by_a_counter(backend, kind):
    model, optim, step = Weight(1.0, backend), kind(Sgd()), ruda.compile(descend)
    for _ in range(8):
        model = step(model, optim, 0.1)
    assert (model.w.value.item(), optim.count, step.traces) == (pytest.approx(0.35), 8, 1)


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_wrapper_with_a_counter_and_slow_weights(backend, is_argument):
    def run(wrap):
        model, optim = Net(backend), Lookahead(Adam().init())
        closed = wrap(lambda model, _, lr, x, y: train_step(model, optim, lr, x, y))
        step = wrap(train_step) if is_argument else closed
        for seed in range(7):
            model, _ = step(model, optim, 0.01, *batch(seed, backend))
        return model, optim.count, step.traces

    got, wanted = both(run)
    assert_same_state(got[0], wanted[0])
    assert got[1:] == (7, 1)


def test_a_step_that_takes_a_closure_is_traced_through(backend):
    class TwoPass(Lookahead):
        def step(self, lr, module, closure):
            return self.inner.step(lr, module, gradients(closure(module), module))

    step = ruda.compile(lambda model, optim, x: optim.step(0.5, model, lambda m: m.w.value * x))
    model, optim = Weight(1.0, backend), TwoPass(Sgd().init())
    for x in (1.0, 3.0):
        model = step(model, optim, Tensor(x, backend))
    assert (model.w.value.item(), step.traces) == (-1, 1)


def test_a_schedule_with_a_step_of_its_own(backend):
    @dataclasses.dataclass
    class Halving(LrScheduler):
        lr: float

        def rate_at(self, k):
            return self.lr

        def step(self):
            self.lr /= 2
            return self.lr * 2

    optim, first, second = Sgd().init(), Halving(1.0), Halving(1.0)
    step = ruda.compile(lambda model, lr: descend(model, optim, lr.step()))
    assert step(step(Weight(0.0, backend), first), first).w.value.item() == -1.5
    first.lr = 1.0  # now they are equal, but still two objects
    assert (step(Weight(0.0, backend), second).w.value.item(), first.lr, second.lr) == (-1, 1, 0.5)


def test_an_attribute_that_the_function_reads_is_never_stale(backend):
    model, optim, x = Weight(1.0, backend), Counting(Sgd()), Tensor(1.0, backend)
    before = ruda.compile(lambda model, optim: (x * optim.count, descend(model, optim, 0.1)))
    assert [before(model, optim)[0].item() for _ in range(3)] == [0, 1, 2]
    constant = ruda.compile(lambda model, optim: (descend(model, optim, 0.1), x * optim.gain))
    assert (constant(model, optim)[1].item(), constant(model, optim)[1].item()) == (1, 1)
    optim.gain = 2.0
    assert (constant(model, optim)[1].item(), constant.traces) == (2, 2)
    with pytest.raises(CaptureError, match=r"reads Counting\.count after"):
        ruda.compile(lambda model, optim: (descend(model, optim, 0.1), x * optim.count))(
            model, optim
        )


def test_a_change_in_place_is_made_on_each_call(backend):
    model, optim = Weight(1.0, backend), Counting(Sgd())
    before = ruda.compile(lambda model, optim: optim.note() or descend(model, optim, 0.1))
    before(before(model, optim), optim)
    assert (optim.log, optim.count) == ([1, 1], 2)
    ruda.compile(lambda model: (descend(model, optim, 0.1), optim.note()))(model)
    assert (optim.log, optim.count) == ([1, 1, 1], 3)
    after = ruda.compile(lambda model: (descend(model, optim, 0.1), optim.log.pop()))
    assert (after(model)[1], after(model)[1], optim.log, optim.count) == (1, 1, [1], 5)


class Lazy(Lookahead):
    __slots__ = ("ticks",)
    count, gain = 0, 1.0

    def __init__(self, inner=None):
        self.inner, self.ticks, self.seen = inner or Sgd().init(), 0, set()

    def step(self, lr, module, grads):
        self.count += 1  # which starts as an attribute of the class
        self.seen.add(self.count)
        return self.inner.step(lr * self.gain / self.count / len(self.seen), module, grads)

    @functools.cached_property
    def base_rate(self):
        return 0.25

    def first_rate(self):
        if hasattr(self, "started"):
            return 0.5
        self.started = True
        return 0.0

    def tick(self):
        self.ticks += 1
        return self.ticks


def set_gain(model, optim):
    optim.gain = 3.0
    return descend(model, optim, 0.5)


def renew_set(model, optim):
    optim.seen = set()
    return descend(model, optim, 0.5)


def delete_count(model, optim):
    model = descend(model, optim, 0.5)
    optim.count = 7
    del optim.count
    return model


def reset_count(model, optim):
    optim.count = 1
    return descend(model, optim, 0.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda model, optim: descend(model, optim, 1 / (1 + optim.count)),
        lambda model, optim: descend(model, optim, optim.first_rate()),
        lambda model, optim: descend(model, optim, 1 / optim.tick()),
        lambda model, optim: descend(model, Lazy(optim.inner), 0.5),
        set_gain,
        reset_count,
        renew_set,
        delete_count,
        lambda model, optim: descend(model, optim, optim.base_rate),
    ],
)
def test_attributes_that_traced_code_reads_and_assigns(backend, function):
    def run(wrap):
        model, optim, step = Weight(1.0, backend), Lazy(), wrap(function)
        for _ in range(4):
            model = step(model, optim)
        return model.w.value.item(), optim.count, optim.ticks, optim.gain

    got, wanted = both(run)
    assert got == pytest.approx(wanted)


def test_a_failed_trace_takes_its_assignments_back(backend):
    optim = Lazy()
    with pytest.raises(CaptureError, match="no value"):
        ruda.compile(lambda optim, x: (optim.tick(), optim.first_rate(), x.item()))(
            optim, Tensor(1.0, backend)
        )
    assert (optim.ticks, hasattr(optim, "started")) == (0, False)


def test_a_step_that_returns_more_than_the_module(backend):
    class Measuring(OptimizerAdaptor):
        def step(self, lr, module, grads):
            size = grads.get(module.w.id).abs().sum()
            return super().step(lr, module, grads), size

    @ruda.compile
    def step(model, optim, x):
        model, size = optim.step(0.5, model, gradients(model.w.value * x, model))
        return model, size * 2

    model, optim = Weight(1.0, backend), Measuring(Sgd())
    for x in (1.0, -3.0):
        model, size = step(model, optim, Tensor(x, backend))
    assert (model.w.value.item(), size.item(), step.traces) == (2, 6, 1)


def test_what_an_override_of_accumulate_returns(backend):
    class Window(GradientsAccumulator):
        def accumulate(self, module, grads, weight=1.0):
            super().accumulate(module, grads, weight)
            return self.count == 2

    def add(model, window):
        return window.accumulate(model, gradients(model.w.value * 2, model))

    model, window, compiled = Weight(1.0, backend), Window(), ruda.compile(add)
    assert [compiled(model, window) for _ in range(3)] == [False, True, False]
    with pytest.raises(TypeError, match="can only be returned"):
        ruda.compile(lambda model, window: 1 if add(model, window) else 0)(model, window)


def test_an_optimizer_and_a_schedule_may_be_frozen_dataclasses(backend):
    @dataclasses.dataclass(frozen=True)
    class Falling(LrScheduler):
        lr: float

        def rate_at(self, k):
            return self.lr / (k + 1)

    @dataclasses.dataclass(frozen=True)
    class Halved(Lookahead):
        inner: Optimizer

        def step(self, lr, module, grads):
            return self.inner.step(lr / 2, module, grads)

    step, model, lr = ruda.compile(descend), Weight(1.0, backend), Falling(1.0)
    optim = Halved(Sgd().init())
    model = step(step(model, optim.inner, lr), optim.inner, lr)
    assert step(model, optim, 1.0).w.value.item() == -1


@pytest.mark.parametrize("use", [lambda m, x: x * m.p, lambda m, x: m.p], ids=["op", "result"])
def test_reading_a_setting_that_a_step_has_changed_raises(backend, use):
    class Annealing(Lookahead):
        def step(self, lr, module, grads):
            module = self.inner.step(lr, module, grads)
            return module.replace(dropout=module.dropout.replace(p=module.dropout.p / 2))

    optim, (x, y) = Annealing(Sgd().init()), batch(0, backend)
    assert ruda.compile(train_step)(Net(backend), optim, 0.1, x, y)[0].dropout.p == 0.125
    with pytest.raises(CaptureError, match="built otherwise"):
        ruda.compile(lambda m: use(train_step(m, optim, 0.1, x, y)[0].dropout, x))(Net(backend))


def test_an_outside_backend_gets_half_precision_widened(device):
    class Narrow(Spy):
        def apply(self, op, *inputs, **attrs):
            seen.append((op.name, inputs[0].dtype.name if op.name == "softmax" else None))
            return super().apply(op, *inputs, **attrs)

    seen = []
    result = ruda.compile(nn.softmax)(Tensor([1.0, 1.0], Narrow(device), "float16"))
    assert (result.tolist(), result.dtype) == ([0.5, 0.5], np.float16)
    assert [dtype for name, dtype in seen if name == "softmax"] == ["float32"]


def test_attributes_of_a_dataclass_that_are_not_fields(backend):
    @dataclasses.dataclass
    class Config:
        size: int

        def __post_init__(self):
            self.names, self.itself, self.gains = np.array(["a"]), self, [2.0]
            self.root = self.size**0.5

    config, x = Config(3), Tensor(1.0, backend)
    function = ruda.compile(lambda config: x * round(config.root**2) * config.gains[0])
    assert (function(config).item(), function(config).item(), function.traces) == (6, 6, 1)
    config.gains[0] = 5.0
    assert function(config).item() == 15


def test_results_do_not_share_what_their_post_init_made(backend):
    @dataclasses.dataclass
    class Result:
        x: Tensor

        def __post_init__(self):
            self.twice, self.notes = self.x * 2, []

    function = ruda.compile(lambda x: Result(x))
    function(Tensor(1.0, backend)).notes.append("first")
    second = function(Tensor(2.0, backend))
    assert (second.twice.item(), second.notes) == (4, [])


def test_a_method_that_is_not_an_effect_refuses(backend):
    scaler, plateau, optim = LossScaler(), PlateauLr(0.1), Lookahead(Sgd().init())
    record = scaler.to_record()
    for function in (
        lambda: scaler.load_record(record),
        lambda: plateau.rate_at(0),
        lambda: optim.to_record(),
        lambda: optim.inner.last_module,
        lambda: GradientsAccumulator().to_record_async(),
    ):
        with pytest.raises(CaptureError, match="outside the compiled function"):
            ruda.compile(function)()


def test_using_a_module_that_a_step_has_rebuilt_raises(backend):
    class Freezing(Lookahead):
        def step(self, lr, module, grads):
            return self.inner.step(lr, module, grads).no_grad()

    model, optim = Weight(1.0, backend), Freezing(Sgd().init())
    assert not ruda.compile(descend)(model, optim, 0.1).w.is_trainable
    with pytest.raises(CaptureError, match="built otherwise"):
        ruda.compile(lambda model: descend(model, optim, 0.1).w.value * 2)(model)


@pytest.mark.parametrize("how", ["step_multi", "step"])
def test_an_op_after_a_step_runs_where_the_parameter_went(backend, second_device, how):
    def function(model):
        there = model.fork(Autodiff(second_device))
        grads = gradients(there.w.value * 2, there)
        grads = MultiGradientsParams([grads]) if how == "step_multi" else grads
        return getattr(optim, how)(0.25, model, grads).w.value * 4

    optim = Sgd().init()
    for wrap in (ruda.compile, lambda function: function):
        result = wrap(function)(Weight(1.0, backend))
        assert (result.item(), result.backend) == (2, Autodiff(second_device))
        assert result.inner().backend == second_device


def test_an_outside_backends_kernel_for_a_composite_runs(device):
    class Tuned(Spy):
        def apply(self, op, *inputs, **attrs):
            if op.name not in ("softmax", "normalize"):
                return super().apply(op, *inputs, **attrs)
            kernels.append(op.name)
            values = [x.into_primitive() if isinstance(x, Tensor) else x for x in inputs]
            results = self.device.apply(op, *values, **attrs)
            return tuple(map(self.wrap, results)) if op.name == "normalize" else self.wrap(results)

    def function(layer, x):
        y = nn.softmax(layer(x))
        return y, gradients(y * x, layer)

    kernels, backend = [], Autodiff(Tuned(device))
    layer, x = nn.LayerNorm(3, backend=backend), Tensor([[1.0, 2.0, 4.0]], backend)
    wanted, compiled = function(layer, x), ruda.compile(function)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            kernels.clear()
            y, grads = compiled(layer, x)
            assert kernels == ["normalize", "softmax"]
    np.testing.assert_allclose(y, wanted[0], 1e-6)
    np.testing.assert_allclose(grads.get(layer.gamma.id), wanted[1].get(layer.gamma.id), 1e-6)
