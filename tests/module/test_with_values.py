"""Parameters that stay on a tape: `with_values`, and `to_device` onto a nested `Autodiff`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ruda
from ruda import Autodiff, Param, Tensor, nn
from ruda.module import ParamId, checkpoint, list_param_ids
from ruda.optim import GradientsParams, Sgd
from tests.oracles import normal

X = normal(4, 2)


@pytest.fixture
def model(backend):
    return nn.Linear(2, 2, backend=backend)


@pytest.fixture
def source(backend):
    return Tensor(normal(2, 2), backend).require_grad()


def reaches(source, module):
    """Whether the gradient of the module's output gets to `source`, as from weight = 3·source."""
    y = module(Tensor(X, source.backend)) + source.sum() * 0
    grad = source.grad(y.backward()).numpy()
    if grad.any():
        assert_allclose(grad, 3 * X.T @ np.ones((4, 2)), rtol=1e-5)
    return bool(grad.any())


def test_gradients_flow_through_the_values(model, source):
    fed = model.with_values({model.weight.id: source * 3})
    assert list_param_ids(fed) == list_param_ids(model) and fed.bias is model.bias
    assert_allclose(fed.weight.value, source.numpy() * 3)
    assert reaches(source, fed) and reaches(source, fed)
    assert not reaches(source, model)


@pytest.mark.parametrize("prepare", [nn.Linear.no_grad, nn.Linear.valid])
def test_a_frozen_or_lowered_module_can_be_fed(model, source, prepare):
    fed = prepare(model).with_values({model.weight.id: source * 3})
    assert reaches(source, fed) and reaches(source, fed.require_grad())
    assert reaches(source, fed.train()) and reaches(source, fed.to_device(source.backend))
    assert not reaches(source, fed.no_grad()) and not reaches(source, fed.valid())
    assert fed.valid().weight.value.backend == source.backend.inner


def test_what_keeps_the_tape_and_what_makes_a_new_leaf(model, source, tmp_path):
    fed = model.with_values({model.weight.id: source * 3})
    for kept in (fed.with_training(False), fed.replace(bias=None), lambda x: checkpoint(fed, x)):
        assert reaches(source, kept)
    fed.save_file(tmp_path / "fed.ruda")
    for cut in (
        fed.clone(),
        fed.fork(source.backend),
        pickle.loads(pickle.dumps(fed)),
        model.load_file(tmp_path / "fed.ruda"),
        model.replace(weight=Param(source * 3)),
        model.replace(weight=model.weight.map(lambda _: source * 3)),
    ):
        assert_allclose(cut.weight.value, source.numpy() * 3)
        assert cut.weight.value.is_require_grad and not reaches(source, cut)


def test_both_modules_get_their_gradients_and_a_step_gives_leaves(model):
    fed = model.with_values({model.weight.id: model.weight.value * 3})
    grads, slope = fed(Tensor(X, model.bias.value.backend)).backward(), X.T @ np.ones((4, 2))
    own, original = (GradientsParams.from_module(grads, x) for x in (fed, model))
    assert_allclose(original.get(model.weight.id), 3 * slope, rtol=1e-5)
    stepped = Sgd().init().step(0.5, fed, own)
    assert_allclose(stepped.weight.value, fed.weight.value.numpy() - 0.5 * slope, rtol=1e-5)
    assert not reaches(model.weight.value, stepped)


def test_a_tie_is_filled_once_and_one_tensor_may_fill_two_ids(model, source):
    other = model.clone()
    stack = nn.Sequential(model, model, other)
    fed = stack.with_values({model.weight.id: source, other.weight.id: source})
    assert fed[0].weight is fed[1].weight and fed.num_params() == stack.num_params()
    grads = sum(k * layer.weight.value.sum() for k, layer in zip((1, 2, 4), fed)).backward()
    shares = GradientsParams.from_module(grads, fed)
    assert [shares.get(x.weight.id)[0, 0].item() for x in (model, other)] == [3, 4]
    assert source.grad(grads).tolist() == [[7, 7], [7, 7]]


def test_a_constant_becomes_a_leaf(model, backend):
    fed = model.with_values({model.bias.id: Tensor([1.0, 2.0], backend.inner)})
    grads = GradientsParams.from_grads(fed(Tensor(X, backend)).backward(), fed)
    assert fed.bias.value.backend == backend and grads.get(model.bias.id).tolist() == [4, 4]


def test_running_state_is_the_new_modules_own(backend):
    norm = nn.BatchNorm(2, backend=backend)
    fed = norm.with_values({norm.gamma.id: norm.gamma.value * 2})
    fed(Tensor(X, backend))
    assert fed.running_mean.value.any() and not norm.running_mean.value.any()
    with pytest.raises(ValueError, match="has no parameter"):
        norm.with_values({norm.running_mean.id: norm.gamma.value})


def test_bad_values_are_named(model, source):
    weight = model.weight.id
    for mapping, kind, message in (
        ([source], TypeError, "expected a dict"),
        ({ParamId(): source}, ValueError, r"no parameter with the ids ParamId\("),
        ({"weight": source}, ValueError, "'weight'; use param.id"),
        ({weight: model.weight}, TypeError, "weight: expected a Tensor.*use its .value"),
        ({weight: source[0]}, ValueError, r"weight has shape \(2, 2\), but .* \(2,\)"),
        ({weight: source.astype("float64")}, TypeError, "weight has dtype float32.*astype"),
        ({weight: source.to_device(ruda.NumpyBackend(1))}, ValueError, "to_device"),
    ):
        with pytest.raises(kind, match=f"^with_values: .*{message}"):
            _ = model.with_values(mapping)


@pytest.mark.parametrize("compiled", [False, True])
def test_learning_through_a_step_of_gradient_descent(make_backend, compiled):
    backend = Autodiff(make_backend(float_dtype="float64"))
    model, rate = nn.Linear(2, 2, bias=False, backend=backend), 0.3

    def meta_gradient(model, x):
        nested = model.to_device(Autodiff(x.backend))
        slope = nested.weight.value.grad(nested(x).sin().backward())
        adapted = model.with_values({model.weight.id: model.weight.value - rate * slope})
        return GradientsParams.from_grads((adapted(x) ** 2).backward(), model).get(model.weight.id)

    def loss(w):
        return ((X @ (w - rate * X.T @ np.cos(X @ w))) ** 2).sum()

    w, steps = model.weight.value.numpy(), 1e-6 * np.eye(4).reshape(4, 2, 2)
    expected = np.reshape([(loss(w + step) - loss(w - step)) / 2e-6 for step in steps], (2, 2))
    actual = ruda.compile(meta_gradient, enabled=compiled)(model, Tensor(X, backend))
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_second_derivative_reaches_the_module_that_was_moved(model, backend, is_elsewhere):
    nested = Autodiff(Autodiff(ruda.NumpyBackend(1)) if is_elsewhere else backend)
    w = model.weight.value.numpy()
    for move, expected in ((model.to_device, 6 * w), (model.fork, 0 * w)):
        weight = move(nested).weight.value
        first = weight.grad((weight**3).backward()).to_device(backend)
        grads = GradientsParams.from_grads((first + model.weight.value * 0).backward(), model)
        assert_allclose(grads.get(model.weight.id), expected, rtol=1e-5)
    assert not model.no_grad().to_device(nested).weight.value.is_require_grad
