"""Ctrl-C at any moment of a step: it has happened whole, or not at all."""

import bisect
import contextlib
import copy
import gc
import itertools
import random
import signal
import sys
import time

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Distribution, NumpyBackend, Tensor, nn
from ruda.kernel.cpu import buffers, cache, program
from ruda.optim import (
    Adam,
    CosineLr,
    ExponentialMovingAverage,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    Lamb,
    Lion,
    LossScaler,
    LrScheduler,
    ParamGroup,
    ScheduleFreeAdamW,
)
from ruda.record import MsgpackRecorder
from ruda.tensor.random import Stream, call_using, stream
from ruda.transaction import Transaction
from tests.garbage import without_collections
from tests.module.helpers import Net, assert_identical, batch
from tests.optim.helpers import gradients, row_gradients, sparse_table
from tests.optim.test_own_rules import Noisy

BACKEND = Autodiff(NumpyBackend())
needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a POSIX timer")


@without_collections()  # which run Hypothesis's callback, and that would swallow the interrupt
def ctrl_c_after(seconds, function, *args):
    """What `function` returned, or None, with Python's own handler of Ctrl-C on a timer."""
    previous, result = signal.signal(signal.SIGALRM, signal.default_int_handler), None
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds + 1e-6)
        result = function(*args)
        time.sleep(5)
    except KeyboardInterrupt:
        return result
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    pytest.fail("the interrupt was swallowed")


@without_collections()
def interrupted_at(position, function):
    """Whether `function` reached its line number `position`, where it is then interrupted."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == position:
            raise KeyboardInterrupt
        return trace

    tracer = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


@needs_timer
def test_five_hundred_interrupts_at_random_moments_tear_no_step(kernels):
    model = twin = nn.Linear(1500, 1500, backend=BACKEND)
    optim, undisturbed, rng = Adam().init(), Adam().init(), random.Random(0)
    sources = [
        Tensor.random(x.value.shape, Distribution.normal(), BACKEND)
        for _, x in model.named_params()
    ]

    def fresh():
        grads = GradientsParams()
        for (_, param), source in zip(model.named_params(), sources):
            grads.register(param.id, source)
        return grads

    outcomes = []
    while len(outcomes) < 500:
        twin, grads = undisturbed.step(1e-3, twin, fresh()), fresh()
        # Most of a step is its kernel, so the moments crowd towards the Python before it.
        result = ctrl_c_after(2e-3 * rng.random() ** 3, optim.step, 1e-3, model, grads)
        if result is None and optim.last_module not in (None, model):
            outcomes.append("whole")
            result = optim.last_module
            with pytest.raises(RuntimeError, match="consumed"):
                len(grads)
        elif result is None:
            outcomes.append("not at all")
            result = optim.step(1e-3, model, grads)
        model = result
        assert np.array_equal(model.weight.value.numpy(), twin.weight.value.numpy())
    assert set(outcomes) == {"whole", "not at all"}
    assert MsgpackRecorder().dumps(optim.to_record()) == MsgpackRecorder().dumps(
        undisturbed.to_record()
    )


@pytest.mark.parametrize(("steps", "factor"), [(0, 1.0), (2, 1.0), (2, np.inf)])
def test_an_interrupt_on_any_line_of_a_step_with_every_option(steps, factor):
    model, x, lr = Net(BACKEND), batch(BACKEND), CosineLr(0.1, 9)
    groups = [ParamGroup("out.weight", Lamb()), ParamGroup("out.bias", Noisy())]
    groups.append(ParamGroup("norm", Lion()))
    options = {"loss_scaler": LossScaler(2.0, 1), "average": ExponentialMovingAverage(model, 0.5)}
    optim = Adam().init(groups=groups, grad_clipping=GradientClipping.global_norm(0.1), **options)

    def backward(model, factor):
        ruda.seed(0)
        return GradientsParams.from_grads((model(x) ** 2 * factor).backward(), model)

    for _ in range(steps):
        model = optim.step(lr, model, backward(model, 1.0))

    def state(optim, lr, *models):
        records = [optim.to_record(), lr.to_record(), ruda.random_state()]
        return MsgpackRecorder().dumps([*records, *(x.into_record() for x in models)])

    def attempt():
        own = copy.copy(model)
        duplicate = copy.deepcopy((optim, lr), {id(x): x for x in optim._groups.resolved})
        return own, *duplicate, backward(own, factor)

    own, own_optim, own_lr, grads = attempt()
    before = state(own_optim, own_lr, own)
    after = state(own_optim, own_lr, own_optim.step(own_lr, own, grads), own)
    outcomes = set()
    # Every line near the launch, and a sample of the many before it.
    total = bisect.bisect(range(2**20), False, key=lambda n: not reaches(attempt, n))
    for position in sorted({*range(0, total, total // 150 + 1), *range(max(total - 40, 0), total)}):
        own, own_optim, own_lr, grads = attempt()
        interrupted_at(position, lambda o=own_optim, s=own_lr, m=own, g=grads: o.step(s, m, g))
        outcomes.add(own_optim.last_module is None)
        if own_optim.last_module is None:
            assert state(own_optim, own_lr, own) == before
            assert own_optim.step(own_lr, own, grads) is own_optim.last_module
        assert state(own_optim, own_lr, own_optim.last_module, own) == after
    assert outcomes == {False, True}


def test_a_copy_of_the_stream_that_is_dropped_in_a_draw_leaves_the_stream_free():
    original = Stream(0)
    for position in range(5):
        interrupted_at(position, copy.copy(original).next_key)
        assert not original._lock.locked()


def test_an_interrupt_on_any_line_of_a_call_with_another_stream_leaves_the_runs_in_force():
    own, other = stream(), Stream(0)
    for position in itertools.count():
        was_hit = interrupted_at(position, lambda: call_using(other, stream))
        assert stream() is own
        if not was_hit:
            break
    assert position > 3 and call_using(other, stream) is other


def test_an_interrupt_on_any_line_of_a_steady_run():
    model = twin = nn.Linear(2, 2, backend=BACKEND)
    optim, undisturbed = Adam().init(), Adam().init()

    def fresh():
        return gradients(model, weight=[[1.0, 2], [3, 4]], bias=[5.0, 6])

    for position in itertools.count():
        # A whole step first, so that the interrupted one builds on what that remembered.
        model = optim.step(0.1, model, fresh())
        grads = fresh()
        was_hit = interrupted_at(position, lambda m=model, g=grads: optim.step(0.1, m, g))
        model = optim.step(0.1, model, grads) if optim.last_module is model else optim.last_module
        twin = undisturbed.step(0.1, undisturbed.step(0.1, twin, fresh()), fresh())
        for (_, own), (_, expected) in zip(model.named_params(), twin.named_params()):
            assert own.value.numpy().tolist() == expected.value.numpy().tolist()
        if not was_hit:
            break
    assert position > 100


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.filterwarnings("ignore:.*needs every step of every row")  # which these rows get
def test_interrupts_all_through_a_step_that_writes_in_place(sparse):
    def started():
        groups = [ParamGroup("*", schedule=CosineLr(0.1, 10_000))]
        optim = ScheduleFreeAdamW().init(donate=True, state_dtype="int8", groups=groups)
        table = sparse_table(BACKEND, np.ones((5, 2)), sparse=sparse)
        return optim, optim.step(0.0, table, fresh(table))

    def fresh(table):
        return row_gradients(table, [3, 1, 3], [[1.0, 2], [3, 4], [5, 6]])

    (optim, model), (undisturbed, twin) = started(), started()
    for position in itertools.count(0, 7):
        grads = fresh(model)
        was_hit = interrupted_at(position, lambda m=model, g=grads: optim.step(0.0, m, g))
        model = optim.step(0.0, model, grads) if optim.last_module is model else optim.last_module
        twin = undisturbed.step(0.0, twin, fresh(twin))
        assert_identical([model, optim.state(model.weight)], [twin, undisturbed.state(twin.weight)])
        if not was_hit:
            break
    assert position > 100


def test_no_python_runs_in_the_commit_for_subclasses_of_the_options(monkeypatch):
    class Schedule(LrScheduler):
        def rate_at(self, k):
            return 0.1

    class Average(ExponentialMovingAverage):
        pass

    class Scaler(LossScaler):
        pass

    def watched(transaction):
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
        commit(transaction)
        sys.setprofile(None)

    model, lr, called, commit = Net(BACKEND), Schedule(), [], Transaction.commit
    optim = Adam().init(average=Average(model), loss_scaler=Scaler())
    grads = GradientsParams.from_grads(model(batch(BACKEND)).backward(), model)
    monkeypatch.setattr(Transaction, "commit", watched)
    model = optim.step(lr, model, grads)
    assert (set(called), lr.to_record()["steps"]) == ({commit.__code__}, 1)


@pytest.mark.parametrize("position", range(4))
def test_an_interrupt_in_an_audit_hook_tears_no_step(position, monkeypatch):
    """Such a hook is Python code that native functions run, and filelock installs one."""

    def hook(event, arguments):
        if events and next(events[0]) == position:
            raise KeyboardInterrupt

    def audited(transaction):
        events.append(itertools.count())
        try:
            commit(transaction)
        finally:
            events.clear()

    def fresh():
        return gradients(model, weight=[[1.0, 2], [3, 4]], bias=[5.0, 6])

    events, commit, model = [], Transaction.commit, nn.Linear(2, 2, backend=BACKEND)
    optim, undisturbed = (Adam().init(groups=[ParamGroup("bias", Lion())]) for _ in range(2))
    twin, grads = undisturbed.step(0.1, model, fresh()), fresh()
    sys.addaudithook(hook)  # it cannot be removed, and does nothing outside `audited`
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Transaction, "commit", audited)
        assert optim.step(0.1, model, grads)
    result = optim.last_module or optim.step(0.1, model, grads)
    got, wanted = (
        [result.into_record(), optim.to_record()],
        [twin.into_record(), undisturbed.to_record()],
    )
    assert MsgpackRecorder().dumps(got) == MsgpackRecorder().dumps(wanted)


def reaches(attempt, position):
    model, optim, lr, grads = attempt()
    return interrupted_at(position, lambda: optim.step(lr, model, grads))


def test_an_interrupt_while_the_second_kernel_compiles_changes_nothing(monkeypatch):
    model = nn.Linear(3, 3, backend=BACKEND)
    optim = Adam().init(groups=[ParamGroup("bias", Lion())])
    model = optim.step(0.1, model, gradients(model, weight=np.ones((3, 3))))
    grads = gradients(model, weight=np.ones((3, 3)), bias=np.ones(3))
    before = MsgpackRecorder().dumps([optim.to_record(), grads.to_record()])

    def interrupt(source):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "address", interrupt)
        model = optim.step(0.1, model, grads)
    assert MsgpackRecorder().dumps([optim.to_record(), grads.to_record()]) == before
    assert optim.step(0.1, model, grads) is optim.last_module


def test_an_interrupted_accumulation_counts_once_or_not_at_all():
    model = nn.Linear(1, 1, backend=BACKEND)
    for position in itertools.count():
        window, grads = GradientsAccumulator(), gradients(model, bias=[3.0])
        if not interrupted_at(position, lambda w=window, g=grads: w.accumulate(model, g)):
            break
        if window.count == 0:
            window.accumulate(model, grads)
        assert (window.count, window.grads().get(model.bias.id).item()) == (1, 3)
    assert position > 20


def test_an_interrupt_while_the_pool_is_woken_leaves_it_working(kernels):
    x, count = Tensor.ones(400_000, NumpyBackend()), ruda.num_threads()
    assert (x + x).numpy().min() == 2
    try:
        ruda.set_num_threads(max(count, 2))
        for position in itertools.count():
            was_hit = interrupted_at(position, program._pool.wake)
            assert (x + x).numpy().min() == 2
            if not was_hit:
                break
    finally:
        ruda.set_num_threads(count)
    assert position > 3


def test_giving_a_buffer_back_runs_no_python_that_could_swallow_an_interrupt():
    arrays, called = [buffers.empty((100_000,), np.dtype("float32"))], []
    gc.collect()
    idle = sum(map(len, buffers._free.values()))
    sys.setprofile(lambda frame, event, _: called.append(event))
    arrays.clear()
    sys.setprofile(None)
    assert "call" not in called and sum(map(len, buffers._free.values())) == idle + 1


@needs_timer
def test_interrupts_among_pooled_and_threaded_ops_reach_the_caller():
    x, rng = Tensor.ones(400_000, NumpyBackend()), random.Random(0)
    assert (x + x).numpy().min() == 2
    for _ in range(300):
        time.sleep(rng.choice([0, 2e-3]))  # so that the workers are sometimes asleep
        ctrl_c_after(rng.random() * 3e-4, lambda: [(x + x).shape for _ in range(20)])
    assert (x + x).numpy().min() == 2
