"""Shapes that keep changing run op by op until their traces pay, and give the same bits."""

import collections
import contextlib
import dataclasses
import types
from unittest import mock

import numpy as np
import pytest

import ruda
from benchmarks.workloads import ruda_models
from benchmarks.workloads.specs import Spec
from ruda import Tensor, nn
from ruda.autodiff.tape import ancestors
from ruda.capture import compiled, untraced
from ruda.optim import AdamW
from tests.kernel import programs
from tests.oracles import laid_out


def never_traced():
    return mock.patch.object(untraced.Budget, "allows_trace", return_value=False)


def test_shapes_that_do_not_recur_are_not_traced(device):
    total = ruda.compile(lambda values: values.sum())
    assert [total(Tensor.ones(n, device)).item() for n in range(1, 60)] == list(range(1, 60))
    assert total.traces == untraced.FREE_SHAPES


def test_256_lengths_that_recur_are_all_kept_and_their_traces_are_paid_for(monkeypatch):
    counts, device = collections.Counter(), ruda.NumpyBackend()
    for module, name in ((compiled, "trace"), (untraced, "run")):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *xs, f=function: counts.update([f.__name__]) or f(*xs)
        )
    doubled, xs = ruda.compile(lambda x: x * 2), [Tensor.ones(n, device) for n in range(1, 257)]
    for calls in range(256, 256 * 1000, 256):
        before = counts["run"]
        assert all(doubled(x).numpy()[-1] == 2 for x in xs)
        earned = calls - counts.total() + counts["run"] * untraced.ALLOWANCE
        assert (counts["trace"] - untraced.FREE_SHAPES) * untraced.TRACE_COST <= earned
        if counts["run"] == before:
            break
    assert doubled.traces == len(doubled._replays) == 256


SPECS = [
    Spec("encoder", 3, (1, 12, 3, 11, 40, 2, 4)),
    Spec("mlp", 3, (5, 7, 3)),
    Spec("lstm", 5, (9, 7, 3, 5)),
    pytest.param(Spec("encoder", 8, (2, 64, 4, 100, 128, 10, 4)), marks=pytest.mark.slow),
    pytest.param(Spec("gru", 5, (30, 70, 16, 24)), marks=pytest.mark.slow),
    pytest.param(Spec("cnn", 9, (17, 5, 9, 7, 4)), marks=pytest.mark.slow),
    pytest.param(Spec("mobile", 3, (20, 8, 4)), marks=pytest.mark.slow),
    pytest.param(Spec("deep", 4, (40, 6, 4)), marks=pytest.mark.slow),
    pytest.param(Spec("unet", 2, (16, 8, 2)), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.kind)
def test_a_run_has_the_same_bits_whether_or_not_it_is_traced(kernels, spec):
    def train():
        backend = ruda.Autodiff(ruda.NumpyBackend())
        model, optim = ruda_models.build(spec, backend), AdamW().init()
        step = ruda.compile(ruda_models.train_step)
        for x, y in map(spec.data, range(3)):
            model, _ = step(model, optim, 0.01, x, y if spec.kind == "unet" else y.ravel())
        return step.traces, [param.value.numpy().tobytes() for _, param in model.named_params()]

    traces, replayed = train()
    with never_traced():
        assert traces > 0 and train() == (0, replayed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", programs.KINDS)
@pytest.mark.parametrize("seed", range(40))
def test_random_programs_have_the_same_bits_too(kernels, kind, seed):
    function, arrays, layouts, *_ = kind(seed)
    tensors = [laid_out(x, ruda.NumpyBackend(), layout) for x, layout in zip(arrays, layouts)]
    replayed = ruda.compile(function)(*tensors)
    with never_traced():
        for actual, expected in zip(ruda.compile(function)(*tensors), replayed, strict=True):
            np.testing.assert_array_equal(actual.astype("float64"), expected.astype("float64"))


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    notes: dict


def test_arguments_and_results_are_as_in_a_replay(backend):
    @ruda.compile
    def function(layer, batch, log):
        y = layer(batch.x + batch.notes["shift"])
        batch.notes["total"] = y.sum().detach()
        log.append(isinstance(batch.x, Tensor))
        return {"y": y, "batch": batch}

    layer = nn.Linear(2, 3, backend=backend)
    for size in range(1, 9):
        shift, log = np.ones(2, "float32"), []
        batch = Batch(x := np.ones((size, 2), "float32"), {"shift": shift})
        result = function(layer, batch, log)
        assert result["batch"] is batch and batch.x is x and batch.notes["shift"] is shift
        assert log == [True] and batch.notes["total"].item() == pytest.approx(
            result["y"].sum().item()
        )
        assert layer.bias.value.grad(result["y"].backward()).tolist() == [size] * 3
    assert function.traces == untraced.FREE_SHAPES


def test_a_few_shapes_that_recur_are_soon_replayed(device):
    total = ruda.compile(lambda values: values.sum())
    xs = [Tensor.ones(n, device) for n in range(1, untraced.FEW_SHAPES + 1)]
    for x in xs * (untraced.FEW_CALLS + 2):
        total(x)
    with mock.patch.object(untraced, "run"), mock.patch.object(compiled, "trace"):
        assert [total(x).item() for x in xs] == list(map(len, xs))


@pytest.mark.filterwarnings("ignore::ruda.capture.RetraceWarning")
def test_a_backward_pass_ends_at_an_argument_that_was_computed(backend):
    generator, critic = (nn.Linear(2, 2, backend=backend) for _ in range(2))
    generate = ruda.compile(lambda layer, x: layer(x))
    gradient = ruda.compile(lambda layer, x: layer.bias.value.grad(layer(x).sum().backward()))
    for size in range(1, 9):
        fake = generate(generator, Tensor.ones((size, 2), backend))
        assert gradient(critic, fake).tolist() == [size] * 2


def test_gradients_pass_through_a_compiled_function_inside(backend):
    layer, forward = nn.Linear(2, 2, backend=backend), ruda.compile(lambda layer, x: layer(x))

    @ruda.compile
    def gradient(layer, x):
        return layer.weight.value.grad((forward(layer, x) + layer.bias.value).sum().backward())

    for size in range(1, 14):
        assert gradient(layer, Tensor.ones((size, 2), backend)).tolist() == [[size] * 2] * 2


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_closed_function_leaves_no_tape_wherever_a_result_goes(backend, is_traced):
    log, notes = [], types.SimpleNamespace()

    @ruda.compile
    def function(first, second, x):
        first(x).backward()
        log.append(first(x).tanh().sum())
        notes.other = second(x).tanh().sum()
        return first(x).tanh()

    first, second = (nn.Linear(2, 2, backend=backend) for _ in range(2))
    x = Tensor.ones((3, 2), backend)
    with contextlib.nullcontext() if is_traced else never_traced():
        y = function(first, second, x)
    for result in (y, log[0], notes.other):
        assert ancestors(result._node) == {result._node}
        with pytest.raises(ruda.CaptureError, match="backward cannot pass"):
            (result + first(x)).sum().backward(keep_tape=True)

    # Each still knows what it came from.
    gradient = ruda.compile(lambda layer, y: layer.bias.value.grad(layer(y).sum().backward()))
    assert gradient(second, y).tolist() == [3, 3]
    with pytest.raises(ruda.CaptureError, match="from which another argument was computed"):
        gradient(first, y)


@pytest.mark.parametrize("is_traced", [False, True])
def test_one_object_stays_one_and_a_numpy_float_is_a_plain_one(backend, is_traced):
    @ruda.compile
    def function(layer, first, second, number, log):
        first["k"], second["j"] = 1, 2
        y = layer(first["x"]).sum()
        y.backward()
        log.append(y)
        return y, y, number / 3, log

    layer, batch = nn.Linear(2, 2, backend=backend), {"x": np.ones((3, 2), "float32")}
    with contextlib.nullcontext() if is_traced else never_traced():
        y, same, third, returned = function(layer, batch, batch, np.float32(2), log := [])
    assert returned is log and log[0] is y
    assert list(batch) == ["x", "k", "j"] and y is same and y._node is None
    assert type(third) is float and third == 2 / 3
