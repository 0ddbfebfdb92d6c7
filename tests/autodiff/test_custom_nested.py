"""`custom_gradient` under several tapes: the function runs once, and its backward serves all."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ruda
from ruda import Autodiff, Distribution, Tensor, custom_gradient, nn
from ruda.optim import GradientsParams
from ruda.tensor.decorator import Decorator


@custom_gradient
def masked_square(x):
    mask = Tensor.random(x.shape, Distribution.bernoulli(), x.backend)
    return x * x * mask, lambda grad: grad * 2 * x * mask


@pytest.mark.parametrize("compiled", [False, True])
def test_every_tape_has_the_results_mask(backend, compiled):
    def derivatives(x):
        x = x.require_grad()
        y = masked_square(x)
        first = x.grad(y.backward())
        return y.detach(), x.grad(y.inner().backward()), first.detach(), x.grad(first.backward())

    run = ruda.compile(derivatives, enabled=compiled)
    for draws in (1, 2):
        y, *grads = run(Tensor.full(64, 3, Autodiff(backend)))
        mask = y.numpy() / 9
        assert set(mask) == {0, 1} and ruda.random_state()["draws"] == draws
        assert_array_equal(grads, [6 * mask, 6 * mask, 2 * mask])


@pytest.mark.parametrize(
    "around",
    [Autodiff, lambda x: Autodiff(Autodiff(x)), lambda x: Autodiff(Decorator(x))],
    ids=["two", "three", "apart"],
)
def test_the_function_runs_once_and_the_innermost_tape_uses_its_backward(backend, around):
    slopes = iter([5.0])

    @custom_gradient
    def rounded(x):
        slope = next(slopes)
        return x.round(), lambda grad: grad * slope

    leaf = Tensor([0.4, 1.6], backend).require_grad()
    x = leaf.to_device(around(backend)).require_grad()
    y = rounded(x)
    assert y.tolist() == [0, 2] and x.grad(y.backward()).tolist() == [5, 5]
    assert leaf.grad(y.to_device(backend).backward()).tolist() == [5, 5]


def test_a_third_derivative(backend):
    cube = custom_gradient(lambda x: (x.detach() ** 3, lambda grad: grad * 3 * x * x))
    x = Tensor(2.0, Autodiff(Autodiff(backend))).require_grad()
    y = cube(x)
    for expected in (12, 12, 6):
        y = x.grad(y.backward())
        assert_allclose(y, np.float32(expected))


def test_a_tracked_tensor_that_is_no_argument_is_refused(backend):
    weight = Tensor(2.0, backend).require_grad()
    scaled = custom_gradient(lambda x: (x * weight, lambda grad: grad * weight))
    with pytest.raises(ValueError, match="pass every tensor that it uses as an argument"):
        scaled(Tensor(1.0, Autodiff(backend)).require_grad())


def test_a_term_of_the_inner_tape_is_not_dropped_in_silence(backend):
    product = custom_gradient(lambda a, b: (a * b, lambda grad: (grad * b, grad * a)))
    model = nn.Linear(1, 1, backend=Autodiff(backend))
    loss = product(model.weight.value, model.weight.value.inner())
    with pytest.raises(ValueError, match=r"inner\(\)"):
        GradientsParams.from_grads(loss.backward(), model)
