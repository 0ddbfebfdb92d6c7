"""What a compiled function reads and writes outside itself."""

import dataclasses
import functools
import gc
import itertools
import logging
import pickle
import signal
import sys
import types
import warnings

import numpy as np
import pytest

import ruda
from ruda import CaptureError, Module, Tensor, nn
from ruda.capture import RetraceWarning, reads, stack
from ruda.data import DataLoader
from ruda.optim import ExponentialLr, GradientsAccumulator, Sgd
from ruda.train import Learner
from tests.capture.helpers import Net, Weight, batch, count_traces, gradients, train_step
from tests.capture.test_training import both, descend

SCALE, CALLS = 1.0, 0


@pytest.fixture
def x():
    return Tensor(1.0, ruda.NumpyBackend())


class Tally:
    total = 0

    def __init__(self):
        self.calls, self.counts, self.log, self.last = 0, {"a": 0}, [], None


def test_counters_and_logs_are_replayed(x, monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    monkeypatch.setattr(Tally, "total", 0)
    tally, count, box, traced = Tally(), 0, [0], count_traces(monkeypatch)

    def note(log, entry):
        log.append(entry)

    @ruda.compile
    def step(x, weight):
        global CALLS
        nonlocal count
        CALLS, count = CALLS + 1, count + 2
        box[0] -= 1
        Tally.total += x.size
        tally.calls += 1
        tally.counts["a"] = tally.counts.get("a", 0) + 3
        tally.last = x * weight
        note(tally.log, (f"shape {x.shape}", weight, x + weight))
        logging.getLogger(__name__).warning("stepping")
        return x + 1

    with warnings.catch_warnings(action="error"):
        assert [step(x, float(call)).item() for call in range(7)] == [2] * 7
    assert (CALLS, count, box, Tally.total) == (7, 14, [-7], 7)
    assert (tally.calls, tally.counts, tally.last.item()) == (7, {"a": 21}, 6)
    assert [(a, b, c.item()) for a, b, c in tally.log] == [("shape ()", n, n + 1) for n in range(7)]
    assert (step.traces, len(traced)) == (1, 2)


def test_a_counter_that_is_logged_makes_no_new_plan(x):
    tally = Tally()

    @ruda.compile
    def step(x):
        tally.calls += 1
        tally.log.append(tally.calls)
        return x + 1

    with pytest.warns(RetraceWarning, match=r"Tally\.calls changed") as caught:
        assert [step(x).item() for _ in range(120)] == [2] * 120
    assert (tally.log, step.traces, len(caught)) == (list(range(1, 121)), 1, 1)


def test_a_warm_up_by_a_counter(x):
    class Trainer:
        n = 0

        @ruda.compile
        def rate(self, x):
            self.n += 1
            return x * min(1, self.n / 4)

    trainer = Trainer()
    assert [trainer.rate(x).item() for _ in range(6)] == [0.25, 0.5, 0.75, 1, 1, 1]
    assert Trainer.rate.traces == 4


def test_what_is_not_read_may_change_freely(backend, monkeypatch):
    """`step` is also the name of a method that the function calls, and the module has a counter."""

    class Counted(Module):
        def __init__(self, stats):
            self.stats, self.net = stats, Net(backend)

        def forward(self, x, trainer):
            self.stats.calls += 1
            return self.net(x) * trainer.config["scale"]

    class Trainer:
        def __init__(self):
            self.optim, self.config, self.step = Sgd().init(), {"scale": 2, "epoch": 0}, 0
            self.model, self.history = Counted(types.SimpleNamespace(calls=0)), []

        @ruda.compile
        def update(self, model, x, y):
            loss = nn.cross_entropy(model(x, self), y)
            return self.optim.step(0.1, model, gradients(loss, model)), loss

    trainer, traced = Trainer(), count_traces(monkeypatch)
    for trainer.step in range(7):
        trainer.config["epoch"] += 1
        trainer.model, loss = trainer.update(trainer.model, *batch(0, backend))
        trainer.history.append(loss)
    assert (trainer.model.stats.calls, len(traced)) == (7, 2)


def test_the_learner_sees_what_its_loss_module_reads(backend, monkeypatch):
    class Loss(Module):
        def forward(self, model, x):
            return (model.w.value * x).sum() * SCALE

    def run(compile):
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        loss, loader = Loss(), DataLoader(np.ones((5, 1)), 1)
        learner = Learner(
            Weight(1.0, backend), Sgd().init(), 0.01, lambda *x: loss(*x), compile=compile
        )
        learner.fit(loader, epochs=1)
        monkeypatch.setitem(globals(), "SCALE", 10.0)
        learner.fit(loader, epochs=2)
        return learner.model.w.value.item()

    assert [run(True), run(False)] == pytest.approx([0.45] * 2)


@pytest.mark.parametrize("kind", ["class", "slots", "instance"])
def test_an_argument_that_changes_in_place(x, kind):
    Config = type("Config", (), {"__slots__": ("scale",)} if kind == "slots" else {})
    config = Config if kind == "class" else Config()
    function, results = ruda.compile(lambda x, config: x * config.scale), []
    for config.scale in (1, 1, 1, 1, 2, 1):
        results.append(function(x, config).item())
    assert (results, function.traces) == ([1, 1, 1, 1, 2, 1], 2)


def test_two_layers_with_equal_arrays_stay_apart(x):
    class Scaled(Module):
        def __init__(self):
            self.table = np.ones(1)

        def forward(self, x):
            return x * self.table

    first, second, function = Scaled(), Scaled(), ruda.compile(lambda layer, x: layer(x))
    assert [function(layer, x).item() for layer in (first, first, second, second)] == [1] * 4
    second.table[0] = 2
    assert [function(layer, x).item() for layer in (second, first)] == [2, 1]


def test_a_setting_of_a_schedule(x):
    schedule = ExponentialLr(1.0, 0.5)
    function = ruda.compile(lambda x: x * schedule.rate_at(1))
    assert [function(x).item() for _ in range(3)] == [0.5] * 3
    schedule.gamma = 0.25
    assert function(x).item() == 0.25


def test_an_iterator_advances_on_each_call(x):
    factors = itertools.cycle([1, 1, 1, 2])
    function = ruda.compile(lambda x: x * next(factors))
    assert [function(x).item() for _ in range(8)] == [1, 1, 1, 2] * 2
    assert function.traces == 2


def test_generators_that_the_function_makes_or_seeds(x):
    fresh = ruda.compile(lambda x: x * np.random.default_rng().random())
    assert len({fresh(x).item() for _ in range(5)}) == 5
    seeded = ruda.compile(lambda x: x * (np.random.seed(0) or np.random.rand()))
    assert [seeded(x).item() for _ in range(3)] == pytest.approx([0.5488135] * 3)


def test_a_draw_in_a_closed_over_module_raises(x):
    class Noisy(Module):
        def forward(self, x):
            return x + np.random.rand()

    noisy = Noisy()
    with pytest.raises(CaptureError, match=r"Tensor\.random"):
        ruda.compile(lambda x: noisy(x))(x)


def test_a_table_that_is_made_on_first_use(x, monkeypatch):
    cache, traced = {}, count_traces(monkeypatch)

    @ruda.compile
    def function(x):
        if "table" not in cache:
            cache["table"] = Tensor([1.0, 2.0], x.backend)
        return x * cache["table"]

    assert [function(x).tolist() for _ in range(7)] == [[1, 2]] * 7
    assert (cache["table"].tolist(), len(traced)) == ([1, 2], 3)


def test_an_equal_value_in_the_place_of_another(x, monkeypatch):
    config, traced = types.SimpleNamespace(), count_traces(monkeypatch)
    function = ruda.compile(lambda x: x * sum(config.weights) * config.scale)
    for _ in range(7):
        config.weights, config.scale = [1.0, 2.0], float("2")
        assert function(x).item() == 6
    assert len(traced) == 2


def test_what_is_too_large_to_compare_is_traced_each_time(x, monkeypatch):
    monkeypatch.setattr(reads, "MOST_BYTES", 100)
    table, traced = np.ones(20), count_traces(monkeypatch)
    function = ruda.compile(lambda x: x * table.sum())
    for table[0] in (1, 1, 1, 2):
        assert function(x).item() == table.sum()
    table.flags.writeable = False
    assert ([function(x).item() for _ in range(7)], len(traced)) == ([21] * 7, 6)


def test_a_change_that_no_guard_sees_is_caught_by_a_later_trace(x, tmp_path):
    file = tmp_path / "factor"
    function, results = ruda.compile(lambda x: x * float(file.read_text())), []
    for factor in (1, 2, 2, 2, 3):  # seen on the second call, and then checked closely
        file.write_text(str(factor))
        results.append(function(x).item())
    assert results == [1, 2, 2, 2, 3]
    assert [function(x).item() for _ in range(20)] == [3] * 20
    file.write_text("4")
    with pytest.raises(CaptureError, match="stale"):
        [function(x) for _ in range(100)]
    assert function(x).item() == 4


@pytest.mark.parametrize("then", [lambda: 0.0, lambda: 1 / 0])
def test_catching_a_refusal_does_not_hide_it(x, then):
    def function(x):
        try:
            return x.item()
        except RuntimeError:
            return then()

    with pytest.raises(CaptureError, match="no value"):
        ruda.compile(function)(x)


def test_a_failed_trace_takes_its_writes_back(x):
    tally = Tally()

    def function(x):
        tally.calls += 1
        tally.last, tally.counts["b"] = x, x
        tally.log.append(x)
        return x.item()

    with pytest.raises(CaptureError, match="no value"):
        ruda.compile(function)(x)
    assert vars(tally) == vars(Tally())


def test_keeping_a_traced_value_in_another_way_raises(x):
    kept = []
    with pytest.raises(CaptureError, match="Return it instead"):
        ruda.compile(lambda x: kept.append(lambda: x))(x)


def test_helpers_that_the_function_makes_start_afresh(backend, monkeypatch):
    def function(model, optim):
        window = GradientsAccumulator()
        for factor in (1, 3):
            window.accumulate(model, gradients(model.w.value * factor, model))
        return optim.step(ExponentialLr(0.5, 0.5), model, window.mean())

    model, optim, step = Weight(0.0, backend), Sgd().init(), ruda.compile(function)
    traced = count_traces(monkeypatch)
    for _ in range(5):
        model = step(model, optim)
    assert (model.w.value.item(), len(traced)) == (-5, 2)


def test_a_global_that_an_override_changes_is_not_read_too_early(backend):
    state = types.SimpleNamespace(steps=0)

    class Noting(ruda.optim.OptimizerAdaptor):
        def step(self, lr, module, grads):
            state.steps += 1
            return super().step(lr, module, grads)

    optim = Noting(Sgd())
    with pytest.raises(CaptureError, match="steps after a call that changed it"):
        ruda.compile(lambda m: (descend(m, optim, 0.1), state.steps))(Weight(1.0, backend))


def test_another_trace_function_is_put_back(x):
    before, events = sys.gettrace(), []

    def tracer(frame, event, argument):
        events.append(event)

    sys.settrace(tracer)
    try:
        assert ruda.compile(lambda x: x + 1)(x).item() == 2
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)


def test_a_function_that_ends_the_watching_is_never_stale(x):
    before, config = sys.gettrace(), types.SimpleNamespace()
    function = ruda.compile(lambda x: sys.settrace(None) or x * config.scale)
    for config.scale in (1, 1, 1, 2):
        assert function(x).item() == config.scale
    assert sys.gettrace() is before


@ruda.compile
def doubled(x):
    return x * 2


def test_pickling(x, backend):
    plain = ruda.compile(functools.partial(train_step), check=True)
    for _ in range(2):
        assert pickle.loads(pickle.dumps(doubled)) is doubled
        copied = pickle.loads(pickle.dumps(plain))
        model = Net(backend, dropout=0)
        losses = [f(model, Sgd().init(), 0.1, *batch(0, backend))[1] for f in (copied, plain)]
        assert (losses[0].item(), doubled(x).item()) == (losses[1].item(), 2)


@dataclasses.dataclass
class State:
    model: Module
    optim: object
    loss: object = None


def test_a_state_that_is_updated_in_place(backend):
    def run(wrap):
        @wrap
        def step(state, past, x, y):
            state.model, state.loss = train_step(state.model, state.optim, 0.1, x, y)
            past[:] = [state.loss, *past[:1]]
            return state

        state, past, losses = State(Net(backend), Sgd().init()), [], []
        for _ in range(6):
            assert step(state, past, *batch(0, backend)) is state
            losses += [state.loss.item(), past[-1].item()]
        return losses, step.traces

    got, wanted = both(run)
    assert (got[0], got[1]) == (pytest.approx(wanted[0], rel=1e-5), 3)


def test_what_the_garbage_collector_runs_is_no_part_of_the_function(x):
    seen = []

    def callback(phase, info):
        seen.append(phase)

    class Garbage:
        def __del__(self):
            seen.append("freed")

    function = ruda.compile(lambda x: (gc.collect(), x * 2)[1])
    garbage = Garbage()
    garbage.cycle = garbage
    gc.callbacks.append(callback)
    try:
        del garbage
        assert function(x).item() == 2
    finally:
        gc.callbacks.remove(callback)
    before = list(seen)
    assert [function(x).item() for _ in range(4)] == [2] * 4
    assert seen == before and seen.count("freed") == 1


def test_the_collector_starts_again_only_when_nothing_is_watched(x, monkeypatch):
    # A trace leaves so many new objects that the very next allocation may start a collection.
    tracers, enable = [], gc.enable
    monkeypatch.setattr(gc, "enable", lambda: (tracers.append(sys.gettrace()), enable()))
    assert ruda.compile(lambda x: x * 2)(x).item() == 2
    assert set(tracers) == {sys.gettrace()}


@pytest.mark.parametrize("form", ["plain", "packed", "partial"])
def test_a_signal_handler_is_no_part_of_the_function(x, form):
    state = types.SimpleNamespace(stop=False)

    def plain(number, frame):
        state.stop = True

    handlers = {
        "plain": plain,
        "packed": lambda *args: plain(*args),
        "partial": functools.partial(lambda extra, number, frame: plain(number, frame), 1),
    }
    previous = signal.signal(signal.SIGINT, handlers[form])
    try:
        function = ruda.compile(lambda x: (signal.raise_signal(signal.SIGINT), x * 2)[1])
        assert function(x).item() == 2 and state.stop
        function(x)  # the second call is traced too
        state.stop = False
        assert function(x).item() == 2 and not state.stop
    finally:
        signal.signal(signal.SIGINT, previous)


def test_an_error_from_a_signal_handler_reaches_the_caller(x, monkeypatch):
    def time_out(number, frame):
        raise TimeoutError

    monkeypatch.setattr(stack.Stack, "step", lambda _: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, time_out)
    try:
        with pytest.raises(TimeoutError):
            ruda.compile(lambda x: x * 2)(x)
    finally:
        signal.signal(signal.SIGINT, previous)
