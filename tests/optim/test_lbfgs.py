import types

import numpy as np
import pytest

import ruda
from ruda.optim import LBFGS, GradientsParams, NonFiniteError, StepLr
from ruda.record import RecorderError
from tests.module.helpers import Holder, Net, assert_identical, batch, param, values, weights
from tests.optim.helpers import stored
from tests.oracles import recorded
from tests.recording import optional

torch = optional("torch")
START = {"x": [-1.2, 0.3, 0.8], "y": [1.0, -0.4, 0.1]}
searches = pytest.mark.parametrize("line_search", [None, "strong_wolfe"])


def valley(x, y):
    return ((1 - x) ** 2 + 10 * (y - x * x) ** 2).sum()


def closure(model):
    return valley(model.x.value, model.y.value)


@searches
@pytest.mark.parametrize(
    "settings",
    [
        {"max_iter": 5},
        {"max_iter": 1},
        {"max_iter": 6, "history_size": 2},
        {"max_eval": 3},
        {"tolerance_grad": 1.0},
        {"tolerance_change": 0.01},
    ],
    ids=str,
)
@pytest.mark.parametrize("lr", [0.02, 0.5, 30.0])
def test_makes_the_same_moves_and_calls_as_torch(lr, settings, line_search, backend64):
    if not line_search:
        lr = min(lr, 0.7)  # without a search a large rate diverges

    def peer_steps():
        """After each step, all losses so far and the weights."""
        peers = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in START.values()]
        peer, losses = torch.optim.LBFGS(peers, lr, line_search_fn=line_search, **settings), []

        def peer_closure():
            peer.zero_grad()
            (loss := valley(*peers)).backward()
            losses.append(loss.item())
            return loss

        for _ in range(3):
            peer.step(peer_closure)
            yield from (np.array(losses), torch.stack(peers).detach())

    optim, model = LBFGS(line_search=line_search, **settings), weights(backend64, **START)
    own_losses, expected = [], recorded(torch, peer_steps, 1e-8)

    def own_closure(model):
        own_losses.append((loss := closure(model)).item())
        return loss

    for peer_losses, peer_weights in zip(expected[::2], expected[1::2]):
        model, loss = optim.step(lr, model, own_closure)
        assert loss == closure(model).item()
        if not line_search and len(own_losses) > len(peer_losses):
            own_losses.pop()  # PyTorch does not evaluate after the last iteration's move
        np.testing.assert_allclose(own_losses, peer_losses, rtol=1e-8, atol=1e-10)
        np.testing.assert_allclose([*values(model).values()], peer_weights, rtol=1e-8, atol=1e-10)


@searches
def test_frozen_and_tied_parameters(line_search, backend64):
    tied = param([0.0], backend64)
    model = Holder(a=tied, b=tied, c=param([2.0], backend64).no_grad(), idle=param(7.0, backend64))
    result, loss = LBFGS(line_search=line_search).step(
        1.0, model, lambda m: ((m.a.value + 2 * m.b.value - 3 * m.c.value) ** 2).sum()
    )
    assert result.a is result.b and result.a.id == tied.id and loss < 1e-12
    assert result.a.value.item() == pytest.approx(2.0)
    assert (result.c.value.item(), result.idle.value.item(), model.a.value.item()) == (2, 7, 0)
    assert not result.c.is_trainable


@searches
def test_resumes_exactly(line_search, backend):
    optim = LBFGS(max_iter=4, line_search=line_search)
    model, _ = optim.step(0.3, weights(backend, **START), closure)
    record = stored(optim.to_record(), "half")
    expected = optim.step(0.3, model, closure)
    assert_identical(optim.init().load_record(record, model).step(0.3, model, closure), expected)
    assert optim.init().step(0.3, model, closure)[1] != expected[1]


def test_a_closure_may_return_gradients_and_a_schedule_moves_once(backend):
    def with_gradients(model):
        loss = closure(model)
        return loss.item(), GradientsParams.from_grads(loss.backward(), model)

    model, schedule = weights(backend, **START), StepLr(0.5, 1)
    result = LBFGS().step(schedule, model, with_gradients)
    assert_identical(result, LBFGS().step(0.5, model, closure))
    assert schedule.rate == 0.05


def test_running_statistics_move_once_a_step(backend):
    model, x = Net(backend), batch(backend)
    result, _ = LBFGS(max_iter=5).step(1e-4, model, lambda m: (m(x) ** 2).mean())
    assert not model.norm.running_mean.value.numpy().any()
    mean = model.hidden(x).numpy().mean(axis=0)
    np.testing.assert_allclose(result.norm.running_mean.value.numpy(), 0.1 * mean, atol=1e-3)


def test_errors_leave_the_history_alone(backend):
    optim = LBFGS(max_iter=3)
    model, _ = optim.step(0.1, weights(backend, **START), closure)
    before = stored(optim.to_record())
    with pytest.raises(NonFiniteError):
        _ = optim.step(0.1, model, lambda m: closure(m) * float("nan"))
    with pytest.raises(ValueError, match=r"y as .* absent or frozen"):
        _ = optim.step(0.1, model.no_grad("y"), closure)
    with pytest.raises(RecorderError, match=r"x as \[3\]"):
        optim.load_record(before, weights(backend, x=[1.0], y=START["y"]))
    with pytest.raises(RecorderError, match="does not fit"):
        optim.load_record(before | {"last": [np.zeros(2), np.zeros(2)]})
    assert_identical(optim.to_record(), before)


@pytest.mark.parametrize("name", ["max_iter", "history_size", "max_eval", "line_search"])
def test_bad_settings(name):
    with pytest.raises(ValueError, match=f"LBFGS: {name}"):
        LBFGS(**{name: 0})


def test_a_replicated_module_needs_a_closure_that_averages(backend):
    layer = ruda.nn.Linear(1, 1, backend=backend)
    collective = types.SimpleNamespace(all_gather_object=None)
    layer = layer.replace(weight=layer.weight.set_distributed(collective))
    with pytest.raises(ValueError, match="all_reduce"):
        LBFGS().step(1.0, layer, lambda layer: layer.weight.value.sum())
