"""Steps beside the steady path: on other modules, and with methods that a user overrides."""

import copy
import gc
import math
import weakref

import pytest

import ruda
from ruda.optim import ConstantLr, ExponentialMovingAverage, GradientClipping, ParamGroup, Sgd
from tests.module.helpers import weights
from tests.optim.helpers import step


def test_two_optimizers_that_share_their_state_keep_their_own_clipping(backend):
    optim = Sgd().init()
    model = step(optim, 0.1, weights(backend, w=[1.0]), w=[1.0])
    clipped = copy.copy(optim).with_grad_clipping(GradientClipping.value(0.01))
    for turn in (clipped, optim, clipped, optim):
        model = step(turn, 0.1, model, w=[1.0])
    assert model.w.value.item() == pytest.approx(0.698)


def test_a_selector_function_is_asked_again_for_a_changed_module(backend):
    group = ParamGroup(lambda path, param: path == "a" or param.is_trainable, lr_factor=0.5)
    optim, model = Sgd().init(groups=[group]), weights(backend, a=[0.0], b=[0.0])
    model = step(optim, 1.0, model.no_grad("b"), a=[1.0]).require_grad()
    assert step(optim, 1.0, model, b=[1.0]).b.value.item() == -0.5


def test_only_the_last_modules_weights_are_kept():
    optim, backend, arrays = Sgd().init(), ruda.Autodiff(ruda.NumpyBackend()), []
    for _ in range(3):
        model = step(optim, 0.1, weights(backend, w=[1.0]), w=[1.0])
        arrays.append(weakref.ref(model.w.value.inner().into_primitive()))
    gc.collect()
    assert [array() is None for array in arrays] == [True, True, False]


def test_an_average_whose_update_uses_the_average(backend):
    class Watching(ExponentialMovingAverage):
        def update(self, module):
            seen.append(self.model().w.value.item())
            super().update(module.train())

    model, seen = weights(backend, w=[0.0]), []
    average = Watching(model, 0.5)
    optim = Sgd().init(average=average)
    for _ in range(2):
        model = step(optim, 1.0, model, w=[-4.0])
    assert (seen, average.model().w.value.item()) == ([0, 2], 5)


def test_an_error_in_a_schedules_own_step_reaches_the_caller(backend):
    class Finite(ConstantLr):
        def step(self):
            return next(iter(()))

    optim = Sgd().init()
    with pytest.raises(StopIteration):
        step(optim, Finite(1.0), weights(backend, w=[0.0]), w=[1.0])
    assert optim.last_module.w.value.item() == -1


def test_a_skipped_step_rewinds_statistics_that_an_override_of_map_leaves_out(backend):
    class Partial(ruda.Module):
        def __init__(self):
            self.norm = ruda.nn.BatchNorm(1, backend=backend)

        def map(self, mapper):
            return self

    model = Partial()
    model.norm(ruda.Tensor([[1.0], [math.nan]], backend))
    model = step(Sgd().init(non_finite="skip"), 0.1, model, **{"norm.gamma": [math.nan]})
    assert model.norm.running_mean.value.item() == 0
