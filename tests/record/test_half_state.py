"""Optimizer state that Burn saved in half precision."""

import numpy as np
import pytest

from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.optim import Adam, Adan, GradientsParams, RmsProp
from ruda.record import BurnRecorder

pytestmark = pytest.mark.filterwarnings("error")
BACKEND = Autodiff(NumpyBackend())


def saved_by_burn(rule, gradient, dtype):
    """A model, and its state after one step as it comes from a file of that dtype."""
    model, optim, grads = nn.Linear(1, 2, False, backend=BACKEND), rule.init(), GradientsParams()
    grads.register(model.weight.id, Tensor([[gradient, 0.0]], BACKEND.inner))
    model, tree = optim.step(1e-3, model, grads), optim.to_record().to_tree()
    state = tree["states"][str(model.weight.id)]["state"]
    with np.errstate(over="ignore"):
        state |= {name: x.astype(dtype) for name, x in state.items() if name != "time"}
    return model, BurnRecorder().loads(BurnRecorder().dumps(tree))


@pytest.mark.parametrize("rule", [Adam(), Adam(amsgrad=True), Adan(), RmsProp(centered=True)])
@pytest.mark.parametrize("gradient", [1e-4, 2e4])
def test_second_moments_that_float16_lost_are_counted(rule, gradient):
    model, tree = saved_by_burn(rule, gradient, "float16")
    for module in (model, None):
        with pytest.warns(UserWarning, match="float16, where 1 second.*FullPrecision") as caught:
            rule.init().load_record(tree, module)
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("gradient", "dtype"), [(1.0, "float16"), (1e-4, "float32")])
def test_sound_state_loads_quietly(gradient, dtype):
    model, tree = saved_by_burn(Adam(), gradient, dtype)
    state = Adam().init().load_record(tree, model).to_record()[model.weight.id].state
    np.testing.assert_allclose(state["moment_2"], [[gradient**2 / 1000, 0]], 1e-3)
