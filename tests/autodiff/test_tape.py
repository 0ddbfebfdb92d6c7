"""What `backward` reports, and how long the tape lives."""

import math
import tracemalloc

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Tensor
from ruda.tensor.composites import activations, softmax
from ruda.tensor.dispatch import apply
from tests.garbage import without_collections
from tests.oracles import assert_close


def leaf(values, backend):
    return Tensor(np.asarray(values, float), backend).require_grad()


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (lambda x: x[[0, 0, 2]], [1, 2, 3], [2, 0, 1]),
        (lambda y: ruda.concat([y.ones_like(), y]) * [1, 2, 3, 4], [5, 6], [3, 4]),
        (lambda x: x * [[1, 2, 3, 4]], [[1]] * 4, [[10]] * 4),
        (lambda x: Tensor.ones((4, 1), x.backend) * x, [[1, 2, 3, 4]], [[4] * 4]),
        (Tensor.norm, [0, 0], [0, 0]),
        (Tensor.std, [2, 2], [0, 0]),
        (Tensor.cumprod, [2, 0, 3, 4], [1, 32, 0, 0]),
        (lambda x: apply(activations.SOFTPLUS, x), [100, 0], [1, 0.5]),
        (lambda x: apply(activations.SIGMOID, x), [-90, 90], [0, 0]),
    ],
)
def test_gradients_that_others_got_wrong(backend, function, values, expected):
    x = leaf(values, backend)
    assert_close(x.grad(function(x).backward()), np.float32(expected))


def test_values_that_others_got_wrong(backend):
    assert apply(activations.SOFTPLUS, Tensor(100.0, backend)).item() == 100
    assert math.isnan(apply(activations.RELU, Tensor([math.nan], backend)).item())
    assert apply(softmax.SOFTMAX, Tensor([0, -math.inf], backend), axis=0).tolist() == [1, 0]


def test_a_refilled_buffer_does_not_change_the_gradient(backend):
    buffer, w = np.float32([2]), leaf([1], backend)
    y = w * Tensor(buffer, backend) + w * buffer
    buffer[:] = 5
    assert w.grad(y.backward()).item() == 4


def test_a_long_chain_needs_no_recursion(backend):
    y = x = leaf(1, backend)
    for _ in range(100_000):
        y = y + x
    assert x.grad(y.backward(keep_tape=True)).item() == 100_001
    del y  # frees the whole chain at once


def test_unused_forward_passes_are_freed_without_the_cycle_collector(backend):
    w = leaf(np.ones((10, 10)), backend)

    def memory_after(passes):
        for _ in range(passes):
            (w @ w).tanh().max(0).exp()[1:].sum()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with without_collections():
            warm = memory_after(100)
            # One pass that stayed would hold 5,000 bytes.
            assert memory_after(1000) - warm < 200_000
    finally:
        tracemalloc.stop()


def test_only_tensors_that_asked_get_a_gradient(backend):
    x, unused = leaf([1, 2], backend), leaf(0, backend)
    silent = x * 2
    asked = (silent * 3).require_grad()
    grads = (asked * asked + x.detach()).backward()
    assert type(grads) is ruda.Gradients
    assert asked.grad(grads).tolist() == [12, 24]
    assert x.grad(grads).tolist() == [72, 144]
    assert x.grad(grads).backend == backend.inner
    assert silent.grad(grads) is unused.grad(grads) is x.detach().grad(grads) is None
    assert (x.is_require_grad, silent.is_require_grad, len(grads)) == (True, False, 2)
    assert grads.remove(x).tolist() == [72, 144]
    assert grads.get(x) is None


def test_the_tape_is_released_unless_kept(backend):
    x = leaf(3, backend)
    shared = x * x
    y = shared * 2
    assert x.grad(y.backward(keep_tape=True)).item() == x.grad(y.backward()).item() == 12
    for again in (y, y + 1):
        with pytest.raises(RuntimeError, match="keep_tape=True"):
            again.backward()
    assert x.grad((shared * 3).backward()).item() == 18


def test_an_inner_tensor_is_a_constant(backend):
    x = leaf(3, backend)
    y = x.inner() * x + Tensor.from_inner(x.inner())
    assert (y.backend, x.grad(y.backward()).item()) == (backend, 3)


def test_gradients_flow_back_across_devices_and_dtypes(backend):
    x = leaf([1, 2], backend)
    moved = x.to_device(Autodiff(ruda.NumpyBackend(1, "float64")))
    assert moved.dtype == "float64"
    grad = x.grad((moved * moved).astype("float16").backward())
    assert grad.backend == backend.inner
    assert_close(grad, np.float32([2, 4]))
    assert x.to_device(backend.inner).backend == backend.inner


def test_higher_derivatives(backend):
    x = leaf(2, Autodiff(Autodiff(backend)))
    y, found = x**4, []
    for _ in range(3):
        y = x.grad(y.backward())
        found.append(y.item())
    assert found == [32, 48, 48]


def test_the_second_derivative_of_an_intermediate(backend):
    middle = (leaf(1, Autodiff(backend)) * 2).require_grad()
    first = middle.grad((middle**3).backward())
    assert (first.item(), middle.grad(first.backward()).item()) == (12, 12)


def test_a_derivative_that_is_constant_on_the_outer_tape_never_reaches_an_optimizer(backend):
    nested = ruda.Autodiff(backend)
    model = ruda.nn.Linear(1, 1, bias=False, backend=nested)
    x = Tensor([[1.0]], nested).require_grad()
    score = model(x)
    loss = score + (x.grad(score.backward(keep_tape=True)) - 1) ** 2
    with pytest.raises(ValueError, match=r"loss\.inner\(\)\.backward"):
        ruda.optim.GradientsParams.from_grads(loss.backward(), model)
    grads = ruda.optim.GradientsParams.from_grads(loss.inner().backward(), model)
    assert grads.get(model.weight.id).item() == pytest.approx(2 * model.weight.value.item() - 1)
