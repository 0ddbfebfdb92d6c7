"""Whatever changes between calls either takes effect or raises. A result is never stale."""

import dataclasses
import random
import types
import warnings

import numpy as np
import pytest

import ruda
from ruda import CaptureError, Distribution, Module, Tensor, nn
from ruda.capture import RetraceWarning
from ruda.optim import LBFGS, Adam, GradientsAccumulator, Sgd
from tests.capture.helpers import Net, Weight, batch, train_step

SCALE = 1.0


def test_dropout_draws_the_masks_of_the_eager_run(backend):
    x, masks = Tensor.ones(40, backend), []
    for forward in (lambda layer, x: layer(x), ruda.compile(lambda layer, x: layer(x))):
        ruda.seed(3)
        masks.append([tuple(forward(nn.Dropout(0.5), x).tolist()) for _ in range(5)])
    assert masks[0] == masks[1]
    assert len(set(masks[1])) == 5


def test_a_draw_on_a_closed_over_backend_is_new_each_time(backend):
    def draw():
        return Tensor.random(3, Distribution.Default, backend)

    wanted, compiled = [draw().tolist() for _ in range(3)], ruda.compile(draw)
    ruda.seed(0)
    assert [compiled().tolist() for _ in range(3)] == wanted


def test_kept_results_stay(device):
    increment = ruda.compile(lambda x: x + 1)
    results = [increment(Tensor.full(20_000, value, device)) for value in range(1, 6)]
    assert [set(result.tolist()) for result in results] == [{2}, {3}, {4}, {5}, {6}]


def test_ints_select_a_plan(device):
    head, x = ruda.compile(lambda x, n: x[:n].sum()), Tensor([10.0, 20, 30], device)
    assert [head(x, n).item() for n in (1, 2, 3)] == [10, 30, 60]
    assert (head(x, n=2).item(), head(x, 1).item(), head.traces) == (30, 10, 4)


def test_new_weights_and_modes_take_effect(backend, tmp_path):
    forward, (x, _) = ruda.compile(lambda model, x: model(x)), batch(0, backend)
    model, other = Net(backend, dropout=0), Net(backend, dropout=0)
    other.save_file(tmp_path / "other")
    for variant in (model, model.load_file(tmp_path / "other"), model.with_training(False)):
        wanted = variant.clone()(x).numpy()
        np.testing.assert_allclose(forward(variant, x).numpy(), wanted, atol=1e-5)
    assert model.norm.running_mean.value.numpy().any()


def test_freezing_takes_effect(backend):
    model, optim, step = Net(backend), Sgd().init(), ruda.compile(train_step)
    model = step(model, optim, 0.1, *batch(0, backend))[0].no_grad("hidden")
    stepped, _ = step(model, optim, 0.1, *batch(0, backend))
    assert stepped.hidden.weight.value.tolist() == model.hidden.weight.value.tolist()


def test_arithmetic_on_floats_is_repeated(device):
    function = ruda.compile(lambda x, a: (x * (1 - a / 2) ** 2 + Tensor(a, device), -a * 2))
    for a in (1.0, 4.0, np.float32(6)):
        y, b = function(Tensor([1.0], device), a)
        assert (y.item(), b) == ((1 - a / 2) ** 2 + a, -2 * a)
    assert function.traces == 1


def test_numpy_arguments_are_inputs(backend):
    function = ruda.compile(lambda x: Tensor(x.reshape(-1) / 2, backend) + 1)
    for value in (2, 4):
        result = function(np.full((1, 2), value, np.uint8))
        assert (result.tolist(), result.backend) == ([value / 2 + 1] * 2, backend)
    assert function.traces == 1


def test_containers_go_in_and_out(device):
    @dataclasses.dataclass
    class Pair:
        x: Tensor
        factor: float

    function = ruda.compile(
        lambda pairs: {"out": [Pair(p.x * p.factor, 0.5) for p in pairs], "n": 1}
    )
    for value in (2.0, 3.0):
        result = function((Pair(Tensor([value], device), value),))
        assert (result["out"][0].x.item(), result["out"][0].factor, result["n"]) == (
            value**2,
            0.5,
            1,
        )


def test_outer_variables_take_effect(device, monkeypatch):
    offset, config, table = Tensor([0.0], device), types.SimpleNamespace(power=1), np.ones(1)

    def helper(x):
        return x * SCALE

    function = ruda.compile(lambda x: helper(x) ** config.power * table + offset * 2)
    x = Tensor([3.0], device)
    assert [function(x).item(), function(x).item(), function.traces] == [3, 3, 1]
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert function(x).item() == 6
    config.power = 2
    assert function(x).item() == 36
    table[0] = 2
    assert function(x).item() == 72
    offset = Tensor([0.5], device)
    assert function(x).item() == 73


def test_settings_that_a_module_or_a_method_reads_take_effect(device, monkeypatch):
    class Scaled(Module):
        def __init__(self, config):
            self.config = config

        def forward(self, x):
            return x * self.config.factor * SCALE

    class Trainer:
        shift = 0

        @ruda.compile
        def run(self, model, x):
            return model(x) + self.shift

    config, trainer, x = types.SimpleNamespace(factor=1), Trainer(), Tensor([1.0], device)
    model = Scaled(config)
    assert trainer.run(model, x).item() == 1
    config.factor = 2
    assert trainer.run(model, x).item() == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert trainer.run(model, x).item() == 6
    trainer.shift = 1
    assert trainer.run(model, x).item() == 7


def test_a_composite_on_closed_over_constants(backend):
    logits, target = Tensor([[0.0, 0.0]], backend), Tensor([1], backend)
    function = ruda.compile(lambda x: x + nn.cross_entropy(logits, target))
    assert function(Tensor(1.0, backend)).item() == pytest.approx(1 + np.log(2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x.item(),
        lambda x, a: x if x > 0 else -x,
        lambda x, a: x[x > 0],
        lambda x, a: np.asarray(x),
        lambda x, a: x if a > 0 else -x,
        lambda x, a: x * float(a),
    ],
)
def test_reading_a_value_raises(device, function):
    with pytest.raises(CaptureError, match=r"read it outside|before the call"):
        ruda.compile(function)(Tensor([1.0], device), 1.0)


def test_closing_over_state_raises(backend):
    model, x = Weight(1.0, backend), Tensor([1.0], backend)
    frozen, tracked = model.valid(), x.require_grad()
    for function in (
        lambda x: x * model.w.value,
        lambda x: x * frozen.w.value,
        lambda x: x * tracked,
    ):
        with pytest.raises(CaptureError, match="as an argument"):
            ruda.compile(function)(x)
    with pytest.raises(TypeError, match="must be an argument"):
        ruda.compile(model)


def test_foreign_randomness_raises(device):
    generator = np.random.default_rng(0)
    draws = [lambda: generator.normal(), lambda: np.random.rand(), lambda: random.random()]
    for draw in draws:
        with pytest.raises(CaptureError, match=r"Tensor\.random"):
            ruda.compile(lambda x, draw: x + draw())(Tensor([1.0], device), draw)


def test_state_that_a_replay_would_not_see_raises(backend):
    model, optim, window = Weight(1.0, backend), Adam().init(), GradientsAccumulator()
    for function in (
        lambda model: optim.last_step,
        lambda model: optim.to_record(),
        lambda model: window.count,
        lambda model: len(window.mean()),
        lambda model: Adam().init(),
        lambda model: LBFGS().step(1.0, model, lambda model: model.w.value),
    ):
        with pytest.raises(CaptureError):
            ruda.compile(function)(model)


def test_a_failed_trace_or_replay_changes_nothing(backend):
    model, optim, (x, y) = Net(backend), Adam().init(), batch(0, backend)
    with pytest.raises(CaptureError):
        ruda.compile(lambda *args: train_step(*args)[1].item())(model, optim, 0.1, x, y)
    with pytest.raises(IndexError, match="cross_entropy: index 3"):
        ruda.compile(train_step)(model, optim, 0.1, x, Tensor([3] * 6, backend))
    assert len(optim.to_record()) == 0
    assert not model.norm.running_mean.value.numpy().any()


def test_retracing_warns_with_the_cause_and_the_cache_is_bounded(device):
    total, x = ruda.compile(lambda values, count: values[:count].sum()), Tensor.ones(30, device)
    with pytest.warns(RetraceWarning, match=r"argument count, .*\d+.* became .*\d+"):
        sums = [total(x, size).item() for size in range(2, 22)]
    assert sums == list(range(2, 22))
    with warnings.catch_warnings(action="ignore"):
        assert (total(x, 21).item(), total.traces) == (21, 20)
        assert (total(x, 2).item(), total.traces) == (2, 21)


def test_the_off_switch(device, monkeypatch):
    monkeypatch.setenv("RUDA_COMPILE", "0")
    assert ruda.compile(lambda x: x.item())(Tensor(2.0, device)) == 2


def test_compiled_functions_nest(device):
    double = ruda.compile(lambda x: x * 2)
    assert ruda.compile(lambda x: double(double(x)))(Tensor(1.0, device)).item() == 4


def test_check_passes_a_right_step_and_catches_a_stale_one(backend, tmp_path):
    model, optim, step = Net(backend), Sgd().init(), ruda.compile(train_step, check=True)
    for seed in range(2):
        model, _ = step(model, optim, 0.1, *batch(seed, backend))
    file, x = tmp_path / "factor", Tensor(1.0, backend)
    stale = ruda.compile(lambda x: x * float(file.read_text()), check=True)
    file.write_text("1")
    assert [stale(x).item() for _ in range(4)] == [1] * 4
    file.write_text("2")
    with pytest.raises(CaptureError, match="stale"):
        stale(x)


def test_check_catches_a_wrong_kernel(monkeypatch):
    device = ruda.NumpyBackend()
    fuse = type(device)._fuse
    monkeypatch.setattr(
        type(device), "_fuse", lambda self, f: fuse(self, lambda *x: [f(*x)[0] + 1])
    )
    with pytest.raises(CaptureError, match="check: multiply"):
        ruda.compile(lambda x: x * 2, check=True)(Tensor([1.0], device))


def test_the_plan_is_fused_and_has_no_dead_or_repeated_work(device):
    def function(x):
        x.sin()
        return (x.exp() + x.exp()).sum(-1)

    compiled = ruda.compile(function)
    compiled(Tensor.ones((4, 8), device))
    assert compiled.explain().endswith("fused [4, 8]: exp add sum")
    assert "1 steps" in compiled.explain()


def test_the_profiler_sees_ops_and_kernels():
    device, step = ruda.NumpyBackend(), ruda.compile(lambda x: (x @ x).exp())
    x = Tensor.ones((4, 4), device)
    with ruda.profile() as result:
        for _ in range(3):
            assert step(x + x).numpy() == pytest.approx(np.exp(16.0))
    calls = {name: count for name, count, _ in result.timings}
    for name in ("add (4, 4) (4, 4)", "contract (4, 4) (4, 4) -> (4, 4)", "fused [16]: exp"):
        assert calls[name] == 3
        assert name in str(result)
    step(x + x)
    assert sum(timing.calls for timing in result.timings) == sum(calls.values())


def test_detect_nan_sees_inside(backend):
    with pytest.raises(FloatingPointError, match="log"), ruda.detect_nan():
        ruda.compile(lambda x: x.log() + 1)(Tensor([-1.0], backend))
