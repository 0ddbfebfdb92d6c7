"""`state_dtype`: buffers in bfloat16 or in 8 bits."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from ruda import Autodiff, Distribution, NumpyBackend, Tensor
from ruda.optim import (
    Adam,
    AdamW,
    ElementwiseRule,
    GradientClipping,
    Lookahead,
    Muon,
    OptimizerChoice,
    ParamGroup,
    RmsProp,
    ScheduleFreeAdamW,
)
from ruda.record import BurnRecorder, MsgpackRecorder, RecorderError
from tests.module.helpers import assert_identical, values, weights
from tests.optim.helpers import noise, run, step, stored

both = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


@dataclass(frozen=True)
class Keeps(ElementwiseRule):
    """Its buffer decays, and takes up the gradient."""

    decay: float = 0.0
    state_names = ("kept",)

    def update(self, param, grad, state, scalars):
        state.kept = state.kept * self.decay + grad if self.decay else grad
        return param


class KeepsOpByOp(Keeps):
    def update(self, param, grad, state, scalars):
        draw = Tensor.random((), Distribution.normal(), param.backend)  # which no kernel can
        return super().update(param, grad, state, scalars) + draw * 0


either_path = pytest.mark.parametrize("kind", [Keeps, KeepsOpByOp], ids=["fused", "op_by_op"])


def kept(optim, model):
    return optim.state(model.w)["kept"].numpy().astype("float64")


@either_path
@pytest.mark.parametrize("size", [1, 7, 255, 256, 257, 70_001])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_code_is_within_one_level_of_its_blocks_fourth_root(backend, kind, size, dtype):
    """Blocks differ in their scale by up to 10^24, and every second one is not negative."""
    random, blocks = np.random.RandomState(size), np.arange(size) // 256
    x = random.normal(size=size) * 10.0 ** (blocks * 7 % 25 - 12) * (random.rand(size) > 0.1)
    x = np.where(blocks % 2, np.abs(x), x).astype(dtype).astype("float64")
    optim = kind().init(state_dtype="int8")
    result = kept(optim, step(optim, 0.0, weights(backend, dtype, w=x), w=x))
    for block in range(blocks[-1] + 1):
        got, wanted = (
            np.sign(y) * np.abs(y) ** 0.25 for y in (result[blocks == block], x[blocks == block])
        )
        level = np.abs(wanted).max() / (127 if (wanted < 0).any() else 254)
        assert np.abs(got - wanted).max() <= level * 1.001
        assert np.abs(got).max() == pytest.approx(np.abs(wanted).max(), rel=1e-6)
    assert not result[x == 0].any()


@either_path
def test_bfloat16_gives_one_of_the_two_neighbours(backend, kind):
    x = np.random.RandomState(0).normal(size=999).astype("float32")
    x[:8] = [0, 1, -2, 1 - 1e-5, 1 + 1e-5, np.inf, -np.inf, 3e38]
    toward_zero = (x.view("uint32") & 0xFFFF0000).view("float32")
    away = np.where(x == toward_zero, x, (toward_zero.view("uint32") + 0x10000).view("float32"))
    model, optim, seen = weights(backend, w=np.zeros(999)), kind().init(state_dtype="bfloat16"), []
    for _ in range(100):
        seen.append(kept(optim, step(optim, 0.0, model, w=x)))
        assert ((seen[-1] == toward_zero) | (seen[-1] == away)).all()
    assert (
        np.abs(np.mean(np.array(seen)[:, 8:], 0) - x[8:])
        <= 0.03 * np.abs(away[8:] - toward_zero[8:])
    ).all()


@both
def test_a_slow_average_moves_at_its_true_rate(backend, state_dtype):
    """Each step changes it by far less than one level. The first element holds the scale."""
    first, later = np.linspace(1, 0.1, 64), np.eye(64)[0] * 0.002
    model, optim = weights(backend, w=first), Keeps(0.998).init(state_dtype=state_dtype)
    model = run(optim, model, [{"w": first}] + [{"w": later}] * 500)
    np.testing.assert_allclose(kept(optim, model)[1:], first[1:] * 0.998**500, rtol=0.12)


@both
@either_path
def test_a_buffer_that_does_not_change_keeps_its_values(backend, state_dtype, kind):
    x = np.random.RandomState(0).normal(size=300)
    model, optim = weights(backend, w=x), kind(1.0).init(state_dtype=state_dtype)
    before = kept(optim, step(optim, 0.0, model, w=x))
    after = kept(optim, run(optim, model, [{"w": x * 0}] * 60))
    np.testing.assert_allclose(after, before, rtol=1e-4)


def test_gradients_of_very_different_size_in_one_block_take_no_large_step(backend):
    grads = [{"w": x["w"] * np.logspace(0, -12, 256)} for x in noise({"w": 256}, 30)]
    optim = Adam(epsilon=0).init(state_dtype="int8")
    model = run(optim, weights(backend, w=np.zeros(256)), grads, lr=1.0)
    assert np.abs(model.w.value.numpy()).max() < 30


@both
def test_centered_rms_prop_under_a_steady_gradient_takes_no_huge_step(backend, state_dtype):
    """Its divisor is the small difference of two buffers."""
    rule, slope = Lookahead(RmsProp(alpha=0.9, centered=True)), np.linspace(-1, 2, 50)
    sequence = [{"w": slope + x["w"] * 0.05} for x in noise({"w": 50}, 1)] * 60
    exact, near = (
        values(run(rule.init(state_dtype=dtype), weights(backend, w=slope), sequence))["w"]
        for dtype in (None, state_dtype)
    )
    np.testing.assert_allclose(near, exact, rtol=0.1)


@pytest.mark.parametrize(("state_dtype", "most"), [("bfloat16", 4.01), ("int8", 2.05)])
def test_the_bytes_of_adamw_in_a_file(backend, state_dtype, most):
    optim = AdamW().init(state_dtype=np.int8 if state_dtype == "int8" else state_dtype)
    model = step(optim, 0.1, weights(backend, w=np.ones((300, 301))), w=np.ones((300, 301)))
    assert len(MsgpackRecorder().dumps(optim.to_record())) <= most * model.num_params()


@both
@pytest.mark.parametrize(
    ("rule", "name"), [(Lookahead(Adam(), 99), "slow"), (ScheduleFreeAdamW(), "z")], ids=str
)
def test_a_copy_of_the_weights_keeps_all_its_digits(backend, state_dtype, rule, name):
    x, optim = np.random.RandomState(0).normal(size=300), rule.init(state_dtype=state_dtype)
    model = step(optim, 0.0, weights(backend, w=x), w=x)
    state = optim.to_record()[model.w.id].state
    assert (state[name].numpy() == x.astype("float32")).all()
    assert getattr(state["moment_2"], "dtype", "int8") == state_dtype


@pytest.mark.parametrize("saved", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("loaded", [None, "bfloat16", "int8"])
def test_a_record_loads_under_any_state_dtype(backend, saved, loaded):
    start, *sequence = noise({"w": (3, 100)}, 8)
    rule = OptimizerChoice.left(Adam())
    optim = rule.init(state_dtype=saved)
    model = run(optim, weights(backend, **start), sequence[:4])
    others = [
        rule.init(state_dtype=loaded).load_record(stored(optim.to_record()), x)
        for x in (None, model)
    ]
    state, end = optim.state(model.w), values(run(optim, model, sequence[4:]))["w"]
    for other in others:
        np.testing.assert_allclose(other.state(model.w)["moment_2"], state["moment_2"], 0.1, 1e-4)
        np.testing.assert_allclose(values(run(other, model, sequence[4:]))["w"], end, atol=2e-3)


@both
def test_it_works_beside_the_other_options_and_follows_a_move(backend, second_device, state_dtype):
    start, *sequence = noise({"a": (3, 100), "b": (5,)}, 7)
    ends = []
    for dtype in (None, state_dtype):
        groups = [ParamGroup("b", lr_factor=2, beta_1=0.5)]
        clipping = GradientClipping.global_norm(1.0)
        optim = AdamW().init(
            groups=groups, grad_clipping=clipping, state_dtype=dtype, maximize=True
        )
        model = run(optim, weights(backend, "float16", **start), sequence[:3])
        twins = copy.deepcopy(optim), pickle.loads(pickle.dumps(optim))
        moved = model.to_device(Autodiff(second_device))
        ends.append(values(run(optim, moved, sequence[3:])))
        for twin in twins:
            assert_identical(run(twin, model, sequence[3:]), ends[-1])
    np.testing.assert_allclose(ends[0]["a"], ends[1]["a"], atol=4e-3)


def test_what_does_not_fit_says_why():
    with pytest.raises(ValueError, match="state_dtype must be one of"):
        Adam().init(state_dtype="float16")
    with pytest.raises(ValueError, match="Muon keeps state in a form of its own"):
        Adam().init(state_dtype="int8", groups=[ParamGroup("w", Muon())])
    optim = Adam().init(state_dtype="int8")
    model = step(optim, 0.1, weights(Autodiff(NumpyBackend()), w=np.ones(300)), w=np.ones(300))
    with pytest.raises(RecorderError, match='state_dtype="int8", as moment_1 has'):
        BurnRecorder().dumps(optim.to_record())
    for damage in ({"block": 0}, {"block": 64}, {"scales": np.ones(1)}, {"codes": np.ones(300)}):
        tree = optim.to_record().to_tree()
        tree["states"][str(model.w.id)]["state"]["moment_1"] |= damage
        with pytest.raises(RecorderError, match="w: the state must hold tensors"):
            Adam().init().load_record(tree, model)
