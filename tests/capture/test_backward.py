"""Gradients pass through a compiled function as through the function itself."""

import gc
import weakref

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, CaptureError, Module, Tensor, nn
from ruda.optim import Adam, GradientsParams
from tests.oracles import assert_close, check_derivatives, normal


class Model(Module):
    def __init__(self, backend):
        self.table = nn.Embedding(6, 4, sparse=True, backend=backend)
        self.hidden, self.norm = nn.Linear(4, 4, backend=backend), nn.BatchNorm(4, backend=backend)
        self.head = nn.Linear(4, 2, backend=backend)


def hot(model, rows, x, scale):
    y = ruda.checkpoint(model.hidden, model.table(rows) + x)
    y = nn.Dropout(0.25)(model.norm(y).tanh()) * scale
    return ruda.scan(lambda total, row: (total + row, total * row), y[0], y)[1]


def train(backend, function, steps=4):
    ruda.seed(0)
    model, optim = Model(backend), Adam(epsilon=0.1).init()
    for step in range(steps):
        rows = Tensor([step, 1, 4], backend)
        x = model.hidden(Tensor(normal(3, 4), backend))  # from the same weights, outside
        for scale in (0.5, 0.25):
            x = x + function(model, rows, x, scale)
        loss = (model.head(x) ** 2).mean()
        model = optim.step(0.05, model, GradientsParams.from_grads(loss.backward(), model))
    return [x.value.detach() for x in ruda.module.walker.flatten(model)[1]]


@pytest.mark.parametrize("narrow", [False, True], ids=["plain", "autocast"])
def test_a_model_trains_through_its_compiled_part(device, narrow):
    backend = Autodiff(Autocast(device, "float16") if narrow else device)
    compiled = ruda.compile(hot)
    for ours, theirs in zip(train(backend, compiled), train(backend, hot), strict=True):
        assert_close(ours, theirs, 5e-3 if narrow else None)
    assert compiled.traces == 1 + narrow  # the first x is narrow then


def test_activations_are_kept_only_once_a_gradient_has_come_through(backend):
    function = ruda.compile(lambda x: x.exp().sin().sum(), check=True)
    x, kept = Tensor(normal(3), backend).require_grad(), []
    for _ in range(3):
        y = function(x)
        kept.append(function.explain().split(" = plan_0")[0].rpartition("[")[2].count("v"))
        assert_close(x.grad(y.backward()), np.cos(np.exp(normal(3))) * np.exp(normal(3)))
    assert kept == [1, 2, 2]


def test_a_result_without_a_gradient_costs_no_nan_and_gives_none(backend):
    @ruda.custom_gradient
    def with_penalty(x):  # its backward does not depend on its gradient
        return x, lambda grad: grad.ones_like()

    def f(a, b):
        return a * 2, (a * b).sqrt(), with_penalty(a), a.argmax()

    compiled = ruda.compile(f)
    for used in ([0], [0, 2], [2], [0, 1, 2], [0]):
        found = []
        for function in (compiled, f):
            a, b = (Tensor(x, backend).require_grad() for x in ([0.0, 1.0], [1.0, 4.0]))
            results = function(a, b)
            grads = sum(results[at] for at in used).backward()
            found.append([None if x.grad(grads) is None else x.grad(grads).numpy() for x in (a, b)])
        np.testing.assert_equal(*found)


def test_routed_experts_with_changing_sizes(backend):
    def expert(layer, x):
        return layer(x).tanh()

    def loss(function, layers, x):
        x = layers[2](x)
        first = x[:, 0] > 0
        return function(layers[0], x[first]).sum() + (function(layers[1], x[~first]) ** 2).sum()

    layers = nn.Sequential(*(nn.Linear(2, 2, backend=backend) for _ in range(3)))
    compiled = ruda.compile(expert)
    for count in range(1, 12):
        x = Tensor(normal(count, 2), backend)
        ours, theirs = (
            GradientsParams.from_grads(loss(f, layers, x).backward(), layers)
            for f in (compiled, expert)
        )
        for id, value in theirs.items():
            assert_close(ours.get(id), value)
    assert compiled.traces <= 5


def test_second_derivatives_pass_too(backend64):
    check_derivatives(
        backend64.inner, ruda.compile(lambda a, b: (a @ b).sin()), normal(2, 3), normal(3)
    )


def test_a_tape_may_be_used_twice_and_is_freed_with_its_result(backend):
    function = ruda.compile(lambda x: (x * x, x.sin()))
    x = Tensor(normal(3), backend).require_grad()
    for _ in range(3):
        first, second = function(x)
        assert_close(x.grad(first.backward(keep_tape=True)), 2 * normal(3))
        assert_close(x.grad((first + second).backward()), 2 * normal(3) + np.cos(normal(3)))
    gc.disable()
    try:
        given = Tensor(normal(3), backend).require_grad()
        values, results = weakref.ref(given._value._value), function(given)
        del given
        assert values() is not None
        del results
        assert values() is None
    finally:
        gc.enable()


def test_what_a_backward_of_your_own_reads_is_guarded(backend):
    settings = {"factor": 1}

    @ruda.custom_gradient
    def reversed_gradient(x):
        return x, lambda grad: grad * -settings["factor"]

    function, x = ruda.compile(reversed_gradient), Tensor([1.0], backend).require_grad()
    for settings["factor"] in (1, 1, 1, 1, 3, 1):
        assert x.grad(function(x).backward()).item() == -settings["factor"]


def test_a_backward_that_cannot_be_compiled_raises_only_if_it_is_needed(backend):
    log, queue, calls = [], [3, 1, 2], [0]

    def with_backward(backward):
        def f(x):
            calls[0] += 1
            return ruda.custom_gradient(lambda x: (x * 2, backward))(x)

        return f

    def inner_leaf(x):
        return x * x.detach().require_grad()

    def inner_backward(x):
        (x * x).backward()
        return x * 2

    causes = {
        "has no value while": with_backward(lambda grad: grad * grad.item()),
        "changes an object outside": with_backward(lambda grad: log.append(grad) or grad),
        "backward pass changes": with_backward(lambda grad: queue.sort() or grad),
        "calls require_grad": inner_leaf,
        "runs backward or uses an optimizer": inner_backward,
    }
    x = Tensor([2.0], backend).require_grad()
    for cause, function in causes.items():
        compiled = ruda.compile(function)
        assert [compiled(x).item() for _ in range(3)] == [4.0] * 3
        with pytest.raises(CaptureError, match=f"backward cannot pass.*{cause}"):
            compiled(x).backward()
    assert (log, queue, calls) == ([], [3, 1, 2], [12])

    hidden, y = ruda.compile(lambda x: (h := x * 2, h * h))(x)
    hidden.require_grad()
    with pytest.raises(CaptureError, match="cannot report the gradient"):
        y.backward()


def test_a_checkpoint_around_it_draws_the_same_numbers_again(backend):
    def dropped(x):
        return ruda.scan(lambda _, row: (None, nn.Dropout(0.5)(row)), None, nn.Dropout(0.5)(x))[1]

    function, x = ruda.compile(dropped), Tensor.ones((2, 15), backend).require_grad()
    for _ in range(6):
        y = ruda.checkpoint(function, x)
        assert_close(x.grad(y.sum().backward()), y.detach())
