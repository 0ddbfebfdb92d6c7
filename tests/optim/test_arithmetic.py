"""Computing with `GradientsParams`, eagerly and in a compiled function."""

import runpy

import numpy as np
import pytest

import ruda
from ruda import Tensor, nn
from ruda.optim import Adam, GradientsAccumulator, GradientsParams, Sgd
from tests.module.helpers import Holder, assert_identical, weights
from tests.optim.helpers import ROOT, gradients, sparse_table


def listed(grads, module):
    paths = {param.id: path for path, param in module.named_params()}
    return {paths[id]: grad.tolist() for id, grad in grads.items()}


@pytest.fixture
def model(backend):
    return weights(backend, a=[1.0, 2.0], b=[3.0], c=4.0)


def test_sums_and_multiples_leave_their_operands_alone(model, backend):
    x, y = gradients(model, a=[1, 2], b=[3]), gradients(model, b=[10], c=20)
    assert listed(x + y, model) == listed(sum([x, y]), model) == {"a": [1, 2], "b": [13], "c": 20}
    assert listed(x - y, model) == {"a": [1, 2], "b": [-7], "c": -20}
    for double in (x * 2, 2.0 * x, np.float32(2) * x, x / 0.5, x * Tensor([2], backend), -x * -2):
        assert listed(double, model) == {"a": [2, 4], "b": [6]}
    stepped = Sgd().init().step(1.0, model, x + y)
    assert stepped.a.value.tolist() == [0, 0]
    assert (listed(x, model), listed(y, model)) == ({"a": [1, 2], "b": [3]}, {"b": [10], "c": 20})


def test_half_precision_is_scaled_and_added_in_float32(backend):
    model = weights(backend, "float16", w=[1.0])
    grads = gradients(model, w=[60000.0])
    assert listed(grads + grads, model) == listed(grads * 2, model) == {"w": [120000]}
    assert (grads.norm().dtype, (grads * 2).norm().item()) == ("float32", 120000)


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 2.0**100), ("float64", 2.0**900)])
def test_the_norm_does_not_overflow(backend, dtype, unit):
    model = weights(backend, dtype, a=[0.0, 0.0], b=[0.0], none=np.zeros((0, 2)))
    norm = gradients(model, a=[3 * unit, 4 * unit], b=[12 * unit], none=np.zeros((0, 2))).norm()
    assert (norm.shape, norm.dtype, norm.item()) == ((), dtype, pytest.approx(13 * unit))
    assert GradientsParams().norm().item() == 0


def test_partition_and_merge(model):
    grads = gradients(model, a=[1, 2], b=[3])
    chosen, rest = grads.partition(x for x in (model.a, model.c.id))
    assert (listed(chosen, model), listed(rest, model)) == ({"a": [1, 2]}, {"b": [3]})
    assert listed(rest.merge(chosen), model) == listed(grads, model)
    stepped = Adam().init().step(1.0, Sgd().init().step(1.0, model, chosen), rest)
    assert (stepped.a.value.tolist(), listed(grads, model)) == ([0, 0], {"a": [1, 2], "b": [3]})


def test_a_step_never_writes_over_what_map_was_given_or_gave(model, backend):
    mine, grads = Tensor([5.0, 6.0], backend), gradients(model, a=[1, 2])
    for function in (lambda _: mine, lambda grad: grad):
        model = Sgd().init().step(1.0, model, grads.map(function))
    assert (mine.tolist(), listed(grads, model)) == ([5, 6], {"a": [1, 2]})
    assert model.a.value.tolist() == [-5, -6]


def test_bad_operands(model, backend):
    grads, other = gradients(model, a=[1, 2]), GradientsParams()
    other.register(model.a.id, Tensor([1.0], backend))
    for error, message, call in [
        (ValueError, "both have gradients", lambda: grads.merge(grads)),
        (TypeError, "expected GradientsParams", lambda: grads.merge({})),
        (TypeError, "expected a ParamId", lambda: grads.partition(["a"])),
        (ValueError, r"has shape \(2,\)", lambda: grads + other),
        (TypeError, "unsupported operand", lambda: grads + 1.0),
        (TypeError, "unsupported operand", lambda: grads * grads),
        (ValueError, "one number", lambda: grads * Tensor([1.0, 2.0], backend)),
        (ValueError, r"turned shape \(2,\) into \(\)", lambda: grads.map(Tensor.sum)),
        (TypeError, "holds floats", lambda: grads.map(lambda x: x > 0)),
        (TypeError, "expected a Tensor", lambda: grads.map(lambda x: None)),
    ]:
        with pytest.raises(error, match=message):
            call()
    model = Sgd().init().step(1.0, model, grads)
    for use in (grads.items, grads.norm, lambda: grads * 2, lambda: other + grads):
        with pytest.raises(RuntimeError, match="consumed"):
            use()


def network(backend):
    ruda.seed(0)
    table = sparse_table(backend, np.arange(15.0).reshape(5, 3) / 9)
    return Holder(table=table, head=nn.Linear(3, 2, backend=backend))


def backward(model, x):
    return GradientsParams.from_grads((model.head(model.table(x)) ** 2).backward(), model)


def traced_inside(model, optim, window, x, scale):
    grads = backward(model, x)
    head, rest = grads.partition([model.head.weight.id])
    mixed = head.map(lambda grad: grad.clip(-1.0, 1.0)).merge(rest * scale) + grads / grads.norm()
    return optim.step(0.1, model, mixed), sum(grad.sum() for _, grad in grads.items())


def known_only_in_a_replay(model, optim, window, x, scale):
    window.accumulate(model, backward(model, x))
    head, rest = (window.mean() * scale).partition([model.head.weight.id])
    return optim.step(0.1, model, rest.merge(head * 2) + backward(model, x)), x


@pytest.mark.parametrize("function", [traced_inside, known_only_in_a_replay])
def test_compiled_equals_eager(backend64, function):
    results = []
    for step in (function, ruda.compile(function)):
        model, optim, window = network(backend64), Adam().init(), GradientsAccumulator()
        for k in range(5):
            model, total = step(model, optim, window, Tensor([k, 2, 2], backend64), 0.5 + k)
        results.append([*model.into_record().values(), total.numpy()])
    assert step.traces == 1
    for eager, compiled in zip(*results):
        np.testing.assert_allclose(compiled, eager, rtol=1e-12)


def test_an_argument_keeps_its_rows_and_the_weight_of_its_window(backend):
    scaled, model = ruda.compile(lambda grads: grads * 2.0), network(backend)
    for weight in (3.0, 5.0, 7.0):
        window = GradientsAccumulator()
        window.accumulate(model, backward(model, Tensor([1, 3], backend)), weight)
        result = scaled(mean := window.mean())
        assert_identical(result.to_record(), (mean * 2.0).to_record())
        assert result._weight == weight
    assert scaled.traces == 1


def test_gradients_that_a_trace_cannot_know_say_so(backend):
    with pytest.raises(ruda.CaptureError, match="make them an argument"):
        ruda.compile(lambda window: window.mean().norm())(GradientsAccumulator())


def test_the_example_of_sharpness_aware_minimization(backend64):
    """For ½·Σ c·w², the step is along c·(w + ρ·g/‖g‖), with g = c·w."""
    sam = runpy.run_path(ROOT / "examples/sharpness_aware.py")["sharpness_aware_gradients"]
    model, c, w = weights(backend64, w=[3.0, 1.0]), np.array([1.0, 4.0]), np.array([3.0, 1.0])

    def gradients_of(model):
        return sam(model, lambda model: (model.w.value**2 * c).sum() / 2, 0.5)

    for function in (gradients_of, ruda.compile(gradients_of)):
        np.testing.assert_allclose(function(model).get(model.w.id), c * (w + 0.5 * c * w / 5))
