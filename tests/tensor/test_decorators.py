"""A decorator other than `Autodiff` works on either side of it, and observers stay apart."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Tensor, nn
from ruda.optim import AdamW, GradientClipping
from ruda.tensor.decorator import Decorator
from tests.capture.helpers import Net, assert_same_state, batch, gradients, train_step


class Doubling(Decorator):
    """Doubles the result of every product, which shows where it is in effect."""

    def apply(self, op, *inputs, **attrs):
        result = super().apply(op, *inputs, **attrs)
        return result * 2.0 if op.name == "contract" else result


STACKS = {
    "under": lambda device: Autodiff(Decorator(device)),
    "over": lambda device: Decorator(Autodiff(device)),
    "around": lambda device: Decorator(Autodiff(Decorator(device))),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_training_is_the_same_through_a_decorator(device, stack, compiled):
    def train(backend):
        ruda.seed(0)
        model, step = Net(backend), ruda.compile(train_step, enabled=compiled)
        optim = AdamW().init(grad_clipping=GradientClipping.global_norm(0.1))
        for seed in range(3):
            model, loss = step(model, optim, 0.01, *batch(seed, backend))
        assert loss.backend == model.out.weight.value.backend == backend
        return model

    assert_same_state(train(STACKS[stack](device)), train(Autodiff(device)))


def test_a_decorator_under_autodiff_stays_through_valid_compile_and_moves(device, second_device):
    backend, x = Autodiff(Doubling(device)), Tensor([[1.0]], device)
    plain = nn.Linear(1, 1, bias=False, initializer=nn.Initializer.ones(), backend=Autodiff(device))
    model = plain.to_device(backend)
    assert model.valid().weight.value.backend == Doubling(device)
    assert model.valid().train().weight.value.backend == backend
    assert ruda.compile(lambda model, x: model(x))(model.valid(), x).item() == 2
    # Gradients cross to another stack, and to another device.
    loss = model(x).to_device(Autodiff(Decorator(second_device))) * 3
    assert gradients(loss, plain).get(plain.weight.id).item() == 6


@pytest.mark.parametrize("stack", STACKS)
def test_a_custom_gradient_and_a_second_derivative(device, stack):
    straight = ruda.custom_gradient(lambda x: (x.round(), lambda grad: grad))
    x = Tensor(0.3, STACKS[stack](device)).require_grad()
    assert x.is_require_grad and x.grad(straight(x).backward()).item() == 1
    x = Tensor(2.0, Autodiff(STACKS[stack](device))).require_grad()
    slope = x.grad(nn.softplus(x).backward())
    assert x.grad(slope.backward()).item() == pytest.approx(np.exp(2) / (1 + np.exp(2)) ** 2, 1e-5)


@pytest.mark.parametrize("stack", STACKS)
def test_a_scan_gives_the_same_through_a_decorator(device, stack):
    def results(backend):
        ruda.seed(0)
        layer, x = nn.Gru(2, 3, backend=backend), Tensor(np.ones((2, 5, 2)), backend).require_grad()
        y, _ = layer(x)
        return y.numpy(), x.grad(y.backward()).numpy()

    for got, wanted in zip(results(STACKS[stack](device)), results(Autodiff(device))):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_profiles_of_two_threads_may_overlap(device):
    x, turns = Tensor([1.0], device), threading.Barrier(2, timeout=60)

    def profiled(is_first):
        with ruda.profile() as result:
            turns.wait()
            _ = x + x if is_first else x * x
            turns.wait() if not is_first else None
        turns.wait() if is_first else None
        _ = x - x
        return [(timing.name, timing.calls) for timing in result.timings]

    with ThreadPoolExecutor(2) as pool:
        seen = list(pool.map(profiled, [True, False]))
    assert seen == [[("add (1,) (1,)", 1)], [("multiply (1,) (1,)", 1)]]


def test_blocks_of_one_thread_nest_and_may_end_in_any_order(backend):
    x, outer, inner = Tensor([-1.0], backend), ruda.profile(), ruda.detect_nan()
    result = outer.__enter__()
    inner.__enter__()
    with pytest.raises(FloatingPointError, match="log"):
        x.log()
    outer.__exit__(None, None, None)
    with pytest.raises(FloatingPointError, match="sqrt"):
        x.sqrt()
    inner.__exit__(None, None, None)
    assert x.log().isnan() and [(x.name, x.calls) for x in result.timings] == [("log (1,)", 1)]


def test_the_profile_has_the_optimizers_kernel(backend):
    model, optim = Net(backend), AdamW().init()
    with ruda.profile() as result:
        model, _ = train_step(model, optim, 0.1, *batch(0, backend))
    assert {x.name: x.calls for x in result.timings}["optimizer kernel"] == 1
