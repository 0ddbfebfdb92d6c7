"""`donate=True`: the step consumes the module, and still changes no value that the user holds."""

import copy
import pickle

import numpy as np
import pytest

import ruda
from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.data import DataLoader
from ruda.optim import Adam, ExponentialMovingAverage, GradientsParams, Lamb, Sgd
from ruda.train import Learner
from tests.module.helpers import Net, assert_identical, batch, values, weights
from tests.optim.helpers import descend, gradients, row_gradients, sparse_table, step

WAYS_TO_HOLD = {
    "tensor": lambda model: model.weight.value,
    "inner": lambda model: model.weight.value.inner(),
    "view": lambda model: model.weight.value.detach().T[1:],
    "array": lambda model: model.weight.value.numpy()[::2],
    "record": lambda model: model.into_record()["weight"],
    "valid": lambda model: model.valid().weight,
    "clone": lambda model: model.clone().weight,
    "fork": lambda model: model.fork(model.weight.value.backend).weight,
}


@pytest.mark.parametrize("hold", WAYS_TO_HOLD.values(), ids=WAYS_TO_HOLD)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("rows", [4, 9000], ids=["small", "pooled"])
def test_what_the_user_took_out_never_changes(backend, hold, sparse, rows):
    model, optim = sparse_table(backend, np.ones((rows, 2)), sparse=sparse), Sgd().init(donate=True)
    held = []
    for number in range(6):
        if number % 2:
            held.append((hold(model), 1 - number))
        model = optim.step(1.0, model, row_gradients(model, np.arange(rows), np.ones((rows, 2))))
    for value, expected in held:
        assert (np.asarray(getattr(value, "value", value)) == expected).all()
    assert (model.weight.value.numpy() == -5).all()


def test_a_tape_keeps_the_weights_that_it_saw(backend):
    model, x = weights(backend, w=[2.0]), Tensor([1.0], backend).require_grad()
    product = model.w.value * x
    model = step(Sgd().init(donate=True), 1.0, model, w=[1.0])
    assert (x.grad(product.backward()).item(), model.w.value.item()) == (2, 1)


def test_the_weights_are_written_in_place(kernels):
    model, optim = weights(Autodiff(NumpyBackend()), w=np.ones(100_000)), Adam().init(donate=True)
    address = model.w.value.numpy().ctypes.data
    for _ in range(3):
        model = step(optim, 0.1, model, w=np.ones(100_000))
        assert model.w.value.numpy().ctypes.data == address


@pytest.mark.parametrize("rule", [Adam(), Lamb()], ids=["fused", "tensor"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_old_module_raises_when_it_is_used(backend, rule, compiled):
    def train(model, optim, x):
        return descend(optim, 0.1, model, (model(x) ** 3).sum())

    step, x = ruda.compile(train, enabled=compiled), batch(backend)
    model, optim, plain = Net(backend).no_grad("out"), rule.init(donate=True), rule.init()
    twin = model.fork(backend)
    for number in range(4):
        ruda.seed(number)
        old, model = model, step(model, optim, x)
        ruda.seed(number)
        twin = step(twin, plain, x)
    assert_identical(model, twin)
    uses = [old.valid, old.into_record, old.clone, lambda: old(x), lambda: old.hidden.bias.value]
    uses += [lambda: step(old, optim, x), lambda: pickle.dumps(old), lambda: copy.deepcopy(old)]
    uses += [lambda: optim.step(0.1, old, GradientsParams())]
    for use in uses:
        with pytest.raises(RuntimeError, match="consumed by a step with donate=True"):
            _ = use()
    assert (repr(old), old.out.weight.value.shape) == (repr(model), (4, 2))  # which was frozen


def test_a_step_that_fails_or_is_skipped_consumes_nothing(backend):
    model, optim = weights(backend, a=[1.0], b=[2.0]), Sgd().init(donate=True, non_finite="skip")
    with pytest.raises(ValueError, match="b has shape"):
        model = optim.step(1.0, model, gradients(model, a=[1.0], b=[1.0, 1.0]))
    skipped = step(optim, 1.0, model, a=[np.nan])
    assert_identical(model, skipped)
    assert (model.a.value.item(), step(optim, 1.0, skipped, a=[1.0]).a.value.item()) == (1, 0)


def test_an_average_outlives_the_modules_that_it_saw(backend):
    model = weights(backend, "float16", w=[0.0])
    inside, outside = ExponentialMovingAverage(model, 0.5), ExponentialMovingAverage(model, 0.5)
    optim = Sgd().init(donate=True, average=inside)
    for number in range(3):
        model = step(optim, 1.0, model, w=[-8.0])
        if number == 0:
            outside.update(model)
    assert_identical(inside.model(), weights(backend, "float16", w=[17.0]))
    assert_identical(outside.model(), weights(backend, "float16", w=[4.0]))


@pytest.mark.parametrize("saves", [False, True])
def test_the_learner_keeps_its_best_model(backend, saves, tmp_path):
    data, outcomes = (np.ones((4, 1)), np.ones((4, 1))), []
    for donate in (False, True):
        model = nn.Linear(1, 1, initializer=nn.Initializer.zeros(), backend=backend)
        learner = Learner(
            model,
            Sgd().init(donate=donate),
            0.6,  # which diverges, so that the first epoch is the best
            lambda model, batch: nn.mse_loss(model(batch[0]), batch[1]),
            folder=tmp_path / str(donate) if saves else None,
            quiet=True,
        )
        last = learner.fit(DataLoader(data, 2), epochs=3)
        outcomes.append([values(last), values(learner.best_model())])
    assert_identical(*outcomes)
    assert abs(outcomes[1][0]["bias"]) > abs(outcomes[1][1]["bias"])
