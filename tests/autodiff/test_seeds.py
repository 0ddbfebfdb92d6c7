"""`backward(gradient=v)`: the product of a vector with the Jacobian."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ruda
from ruda import Autodiff, Tensor, nn
from ruda.optim import GradientsParams, Sgd
from tests.oracles import normal

X, V = normal(2, 3), normal(2, 3, seed=1)


@pytest.fixture
def x(backend):
    return Tensor(X, backend).require_grad()


def test_the_gradient_weights_each_element(x):
    tracked = Tensor(V, x.backend).require_grad()
    for v in (V, V.tolist(), tracked, tracked.inner(), tracked.astype("float64")):
        grads = x.sin().backward(gradient=v)
        assert_allclose(x.grad(grads), np.cos(X) * V, rtol=1e-5, strict=True)
        assert tracked.grad(grads) is None
    assert_allclose(x.grad(x.sum().backward(gradient=2.5)), np.full(X.shape, 2.5))


def test_rows_of_a_jacobian_from_one_tape(x):
    y = (x * x).sum(0)
    rows = [x.grad(y.backward(keep_tape=True, gradient=row)) for row in np.eye(3)]
    assert_allclose(rows, 2 * X * np.eye(3)[:, None])


def test_compiled_with_the_gradient_as_an_argument_or_a_constant(x):
    constant = Tensor(V, x.backend.inner)

    @ruda.compile
    def pulled(x, v, factor):
        x = x.require_grad()
        pairs = (x * x, v), (x * x, constant), ((x * x).sum(), factor)
        return [x.grad(y.backward(gradient=gradient)) for y, gradient in pairs]

    for k in (1.0, 3.0):
        results = pulled(x.detach(), constant * k, k)
        assert_allclose(results, [2 * X * V * k, 2 * X * V, 2 * X * k], rtol=1e-5)
    assert pulled.traces == 1


def test_an_inner_tape_follows_the_gradient(backend):
    x, v = Tensor(X, Autodiff(backend)).require_grad(), Tensor(V, backend).require_grad()
    grads = x.grad((x**3).backward(gradient=v)).backward()
    assert_allclose(v.grad(grads), 3 * X**2, rtol=1e-5)
    assert_allclose(x.grad(grads), 6 * X * V, rtol=1e-5)


def test_a_step_does_not_write_over_the_callers_gradient(backend):
    model = nn.Linear(2, 3, bias=False, backend=backend)
    for v in (Tensor(V, backend), Tensor(V, backend.inner)):
        grads = GradientsParams.from_grads(model.weight.value.backward(gradient=v), model)
        stepped = Sgd().init().step(1.0, model, grads)
        assert_allclose(stepped.weight.value, model.weight.value.numpy() - V)
        assert v.tolist() == V.tolist()


def test_a_gradient_in_the_place_of_keep_tape_is_refused(x):
    y = x * 2
    for v in (y.ones_like(), Tensor(1.0, x.backend), V, [1.0], 2.0):
        with pytest.raises(TypeError, match=r"backward\(gradient="):
            y.backward(v)
    for flag in (True, 1, np.True_, False):
        assert x.grad(y.backward(flag)).tolist() == [[2] * 3] * 2


def test_a_gradient_that_does_not_fit_is_refused_and_the_tape_stays(x):
    y = x * 2
    with pytest.raises(ValueError, match=r"shape \(2, 3\), but gradient has \(3,\)"):
        y.backward(gradient=V[0])
    with pytest.raises(ValueError, match="to_device"):
        y.backward(gradient=Tensor(V, ruda.NumpyBackend(1)))
    assert_allclose(x.grad(y.backward(gradient=V)), 2 * V)
