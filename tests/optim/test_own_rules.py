"""An `ElementwiseRule` of your own does in the adaptor what its `step` does."""

import collections
import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest

import ruda
from ruda import Distribution, Tensor
from ruda.optim import ElementwiseRule, GradientClipping, OptimizerChoice, SimpleOptimizer
from tests.module.helpers import assert_identical, weights
from tests.optim.helpers import gradients, noise, run, step, stored

SHAPES = {"scalar": (), "one": (1,), "vector": (3,), "matrix": (4, 2), "again": (3,), "no": (0, 2)}


class DecaysMatrices(ElementwiseRule):
    def update(self, param, grad, state, scalars):
        return (param * 0.5 if param.ndim >= 2 else param) - scalars.lr * grad


class DividesByRows(ElementwiseRule):
    state_names = ("total", "rate")

    def update(self, param, grad, state, scalars):
        state.total, state.rate = state.total + grad, scalars.lr
        return param - state.total / (param.shape[0] if param.ndim else 7)


@dataclass(frozen=True)
class Noisy(ElementwiseRule):
    state_names = ("last",)

    def update(self, param, grad, state, scalars):
        state.last = Tensor.random(param.shape, Distribution.normal(), param.backend)
        return param - scalars.lr * grad + state.last


@pytest.mark.parametrize(
    "wrap", [lambda rule: rule, OptimizerChoice.right], ids=["plain", "choice"]
)
@pytest.mark.parametrize(
    "rule", [DecaysMatrices(), DividesByRows(), Noisy()], ids=lambda x: type(x).__name__
)
def test_the_adaptor_gives_what_the_rules_step_gives(backend, rule, wrap):
    start, *sequence = noise(SHAPES, 4)
    clipping = GradientClipping.norm(0.5)
    ruda.seed(1)
    model = run(wrap(rule).init(grad_clipping=clipping), weights(backend, **start), sequence)
    ruda.seed(1)
    tensors, states = {name: Tensor(x, backend.inner) for name, x in start.items()}, {}
    for grads in sequence:
        for name in SHAPES:
            grad = clipping.clip_gradient(Tensor(grads[name], backend.inner))
            tensors[name], states[name] = rule.step(0.01, tensors[name], grad, states.get(name))
    for name, param in model.named_params():
        np.testing.assert_allclose(param.value.numpy(), tensors[name].numpy(), 1e-5, 1e-6)


def test_noise_is_fresh_on_each_step_and_resumes_exactly(backend):
    model, optim, moves = weights(backend, w=[0.0, 0.0]), Noisy().init(), set()
    for _ in range(3):
        before, model = model, step(optim, 0.0, model, w=[0.0, 0.0])
        moves.update((model.w.value - before.w.value).tolist())
    assert len(moves) == 6
    state = ruda.random_state()
    resumed = Noisy().init().load_record(stored(optim.to_record()), model)
    assert ruda.random_state() == state
    wanted = step(optim, 0.1, model, w=[1.0, 1.0])
    ruda.set_random_state(state)
    assert_identical(step(resumed, 0.1, model, w=[1.0, 1.0]), wanted)


@pytest.mark.parametrize("draws", [0, 1])
def test_a_rule_that_seeds_leaves_the_stream_as_its_step_does(backend, draws):
    class Seeding(SimpleOptimizer):
        def step(self, lr, tensor, grad, state):
            ruda.seed(state := (state or 100) + 1)
            for _ in range(draws):
                grad = Tensor.random(grad.shape, Distribution.normal(), grad.backend)
            return tensor - lr * grad, state

    model, optim = weights(backend, w=[0.0]), Seeding().init()
    for seed in (101, 102, 103):
        model = step(optim, 0.1, model, w=[1.0])
        assert (ruda.random_state()["seed"], ruda.random_state()["draws"]) == (seed, draws)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: rng.normal(),
        lambda rng, shape: rng.normal(size=shape),
        lambda rng, shape: float(rng.choice([-1, 1])),
        lambda rng, shape: random.random(),
    ],
)
def test_noise_from_another_generator_raises_with_the_remedy(backend, draw):
    rng = np.random.default_rng(0)

    class Foreign(ElementwiseRule):
        def update(self, param, grad, state, scalars):
            return param + draw(rng, param.shape)

    model = weights(backend, w=[1.0, 2.0])
    grads = gradients(model, w=[1.0, 1.0])
    with pytest.raises(TypeError, match=r"Tensor\.random"):
        model = Foreign().init().step(0.1, model, grads)
    assert len(grads) == 1


def test_a_rule_that_reshapes_its_parameter(backend):
    class Flat(ElementwiseRule):
        def update(self, param, grad, state, scalars):
            return (param.flatten() - scalars.lr * grad.flatten()).reshape(param.shape)

    model = weights(backend, scalar=1.0, vector=[1.0], matrix=[[1.0, 2.0]])
    model = step(Flat().init(), 0.5, model, scalar=2.0, vector=[2.0], matrix=[[2.0, 2.0]])
    assert [x.value.tolist() for _, x in model.named_params()] == [0, [0], [[0, 1]]]


def test_an_optimizer_whose_state_holds_a_numpy_array_can_be_copied(backend):
    class Counting(SimpleOptimizer):
        def step(self, lr, tensor, grad, state):
            counts = np.ones(1) + (0 if state is None else state["counts"])
            return tensor - grad * float(counts[0]), {"counts": counts}

    optim = Counting().init()
    model = step(optim, 0.0, weights(backend, w=[0.0]), w=[1.0])
    assert step(copy.deepcopy(optim), 0.0, model, w=[1.0]).w.value.tolist() == [-3]


class ByKeyword(collections.namedtuple("ByKeyword", "parts")):
    def __new__(cls, *, parts):
        return super().__new__(cls, parts)


@dataclass
class AlsoADict(collections.OrderedDict):
    parts: list

    def __post_init__(self):
        self["parts"] = self.parts


@pytest.mark.parametrize("kind", [ByKeyword, AlsoADict])
def test_a_state_keeps_its_class(backend, kind):
    @dataclass(frozen=True)
    class Summing(SimpleOptimizer):
        def step(self, lr, tensor, grad, state):
            total = grad if state is None else state.parts[0] + grad
            return tensor - lr * total, kind(parts=[total])

    model, optim = weights(backend, w=[0.0]), Summing().init()
    for _ in range(3):
        model = step(optim, 1.0, model, w=[1.0])
        record, optim = stored(optim.to_record()), Summing().init()
        optim.load_record(record)
    assert model.w.value.tolist() == [-6]
