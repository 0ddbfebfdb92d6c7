import collections
import dataclasses
import weakref

import pytest

import ruda
from ruda import Autodiff, Module, RunningState, Tensor, nn
from ruda.module import checkpoint
from tests.garbage import without_collections
from tests.nn.helpers import gradients
from tests.oracles import assert_close, normal


def call(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_same_training(build, loss_of):
    """With and without checkpoints: one loss, gradients, statistics and place in the stream."""
    outcomes = []
    for wrap in (call, checkpoint):
        ruda.seed(3)
        model = build()
        loss = loss_of(wrap, model)
        record = gradients(model, loss.backward()).into_record()
        outcomes.append((ruda.random_state(), [loss, *record.values()]))
    (state, expected), (other_state, actual) = outcomes
    assert state == other_state
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def block(backend):
    norm = nn.BatchNorm(4, backend=backend)
    return nn.Sequential(nn.Linear(4, 4, backend=backend), norm, nn.Dropout(0.3), nn.tanh)


def test_dropout_is_replayed_and_statistics_move_once(backend):
    def loss_of(wrap, model):
        x = Tensor(normal(6, 4), backend)
        for layer in (model[0], model[1], model[0]):
            x = x + wrap(layer, x)
        return (model[1](x) ** 2).sum()

    assert_same_training(lambda: nn.Sequential(block(backend), block(backend)), loss_of)


def test_checkpoints_nest(backend):
    def loss_of(wrap, model):
        def inner(model, x):
            return model[2](wrap(model, wrap(model.forward, model[2](x))))

        return (wrap(inner, model, Tensor(normal(6, 4), backend)) ** 2).sum()

    assert_same_training(lambda: block(backend), loss_of)


def test_several_results_of_which_some_are_unused(backend):
    def loss_of(wrap, lstm):
        def step(lstm, x, state):
            y, last = lstm(x, state)
            return {"y": y, "same": y, "state": last, "x": x, "best": y.argmax(), "count": 1}

        x = Tensor(normal(2, 3, 4), backend)
        first = wrap(step, lstm, x, state=None)
        second = wrap(step, lstm, first["y"], state=first["state"])
        return second["state"].cell.sum() + (second["x"] * first["same"]).sum()

    assert_same_training(lambda: nn.Lstm(4, 4, backend=backend), loss_of)


class Counting(Module):
    def __init__(self, backend):
        self.count = RunningState(Tensor(1.0, backend))

    def forward(self, x):
        self.count.update(self.count.value + 1)
        return x * self.count.value


def test_the_second_run_sees_the_state_that_the_first_saw(backend):
    layer, x = Counting(backend), Tensor(1.0, backend).require_grad()
    y = checkpoint(layer, checkpoint(layer, x))
    for _ in range(2):
        assert x.grad(y.backward(keep_tape=True)).item() == 6
    assert layer.count.value.item() == 3


def test_activations_are_freed_without_the_cycle_collector(backend):
    seen, x = [], Tensor(normal(4), backend).require_grad()

    def function(x):
        hidden = x.sin()
        seen.append(weakref.ref(hidden.inner()._value))
        return hidden.sin()

    with without_collections():
        plain, checkpointed = function(x), checkpoint(function, x)
        assert [ref() is None for ref in seen] == [False, True]
        assert_close(x.grad(checkpointed.backward()), x.grad(plain.backward()))
        assert [ref() is None for ref in seen] == [True] * 3


def test_second_derivatives(backend):
    x = Tensor(2.0, Autodiff(backend)).require_grad()
    slope = x.grad(checkpoint(lambda x: x**3, x).backward())
    assert (slope.item(), x.grad(slope.backward()).item()) == (12, 12)


def test_without_gradients_it_is_a_plain_call(backend):
    model, x = block(backend).valid(), Tensor(normal(2, 4), backend.inner)
    assert_close(checkpoint(model, x), model(x))


def test_a_closure_over_a_module_is_refused(backend):
    layer = nn.Linear(4, 4, backend=backend)
    with pytest.raises(ValueError, match="not among its arguments"):
        checkpoint(lambda x: layer(x), Tensor(normal(4), backend))


@pytest.mark.parametrize("second", [nn.Dropout(0.5), Tensor.sum])
def test_a_function_that_changes_is_reported(backend, second):
    runs = iter([nn.tanh, second])
    y = checkpoint(lambda x: next(runs)(x), Tensor(normal(4), backend).require_grad())
    with pytest.raises(RuntimeError, match="checkpoint: the second run"):
        y.backward()


def test_dataclasses_go_in_and_out(backend):
    @dataclasses.dataclass
    class Pair:
        x: Tensor
        scale: float

    hidden = []

    def function(pair):
        inner = (pair.x * pair.scale).exp()
        hidden.append(weakref.ref(inner.inner().into_primitive()))
        return Pair(inner * inner, 0.5)

    x = Tensor([0.0, 1.0], backend).require_grad()
    result = checkpoint(function, Pair(x, 0.5))
    assert (type(result), result.scale, hidden[0]()) == (Pair, 0.5, None)
    assert x.grad(result.x.backward()).tolist() == pytest.approx([1, 2.718282])
    assert len(hidden) == 2


def test_both_runs_get_the_same_dataclass_and_what_it_holds(backend):
    @dataclasses.dataclass(eq=False)
    class Task:
        counts: dict
        x: object = None
        parent: object = None

    task = Task(collections.defaultdict(lambda: 3.0))
    task.parent, gains, x = task, {task: 2.0}, Tensor(1.0, backend).require_grad()
    y = checkpoint(lambda task, x: x * gains.get(task, 1.0) * task.counts["a"], task, x)
    assert (y.item(), x.grad(y.backward()).item()) == (6, 6)
    holder = Task(task.counts, x)
    holder.x = checkpoint(lambda holder: holder.x**2 * holder.counts["b"], holder)
    assert x.grad(holder.x.backward()).item() == 6


def test_a_result_that_refers_to_itself(backend):
    @dataclasses.dataclass(eq=False)
    class Tree:
        x: object
        children: list
        parent: object = None

    def function(x):
        root = Tree(x * 2, [])
        root.children.append(Tree(x * 3, [], root))
        return root

    x = Tensor(1.0, backend).require_grad()
    root = checkpoint(function, x)
    assert x.grad((root.x + root.children[0].x).backward()).item() == 5
