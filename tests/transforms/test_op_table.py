"""For every case of the op table, `vmap` equals a loop and `jvp` agrees with `vjp`."""

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Tensor
from ruda.tensor import ops
from ruda.transforms import batching
from tests.oracles import Draws, assert_close, is_float, laid_out, normal
from tests.tensor.cases import CASES, seeded_call

EXAMPLES = 2
# It seeds the stream, which under `vmap` then gives each example draws of its own.
NAMES = [name for name in CASES if name != "dropout"]
every_seed = pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 6), marks=pytest.mark.slow)], ids=["quick", "more"]
)


@pytest.fixture
def device64(backend64):
    return backend64.inner


def widened(arrays):
    return [np.asarray(x, "float64") if is_float(x) else np.asarray(x) for x in arrays]


def with_gradients(function):
    """The result, and the gradient of each float input."""

    def both(*inputs):
        floats = [at for at, x in enumerate(inputs) if is_float(x)]

        def of_floats(*own):
            given = dict(zip(floats, own))
            return function(*(given.get(at, x) for at, x in enumerate(inputs)))

        y, pullback = ruda.vjp(of_floats, *(inputs[at] for at in floats))
        return [y, *pullback(normal(*y.shape, seed=99))]

    return both


def check_vmap(device, name, seed, compiled=False):
    function, _, arrays = seeded_call(name, seed)
    arrays, draw = widened(arrays), Draws(seed)
    # Scaling keeps a matrix symmetric or definite, and the index of a case valid.
    examples = [[x * (1 + at / 16) if is_float(x) else x for x in arrays] for at in range(EXAMPLES)]
    axes = [draw.pick(None, draw.integer(0, x.ndim)) for x in arrays]
    chosen = draw.integer(0, len(axes) - 1)
    axes[chosen] = axes[chosen] or 0
    examples = [[y if a is None else x for x, y, a in zip(own, arrays, axes)] for own in examples]
    batch = [
        laid_out(own[0] if axis is None else np.stack(own, axis), device)
        for own, axis in zip(zip(*examples), axes)
    ]
    both = with_gradients(function)
    loop = [both(*(laid_out(x, device) for x in own)) for own in examples]
    mapped = ruda.compile(ruda.vmap(both, tuple(axes)), enabled=compiled)(*batch)
    for actual, expected in zip(mapped, zip(*loop), strict=True):
        assert_close(actual, np.stack([x.numpy() for x in expected]), 1e-9)


def check_jvp(device, name, seed, compiled=False):
    function, _, arrays = seeded_call(name, seed)
    arrays = widened(arrays)
    directions = [normal(*x.shape, dtype="float64", seed=at) for at, x in enumerate(arrays)]

    def forward(*inputs):
        tangents = [v if is_float(x) else None for x, v in zip(arrays, directions)]
        return ruda.jvp(function, inputs, tangents)

    y, tangent = ruda.compile(forward, enabled=compiled)(*(laid_out(x, device) for x in arrays))
    if not is_float(y):
        assert not tangent.numpy().any()
        return
    # The tape of a backend is the oracle here, and finite differences have checked that.
    leaves = [laid_out(x, Autodiff(device)) for x in arrays]
    leaves = [x.require_grad() if is_float(x) else x for x in leaves]
    expected, weights, total = function(*leaves), normal(*y.shape, dtype="float64", seed=99), 0.0
    assert_close(y, expected.detach(), 1e-9)
    if expected._node is not None:
        grads = expected.backward(gradient=weights)
        found = [(x.grad(grads), v) for x, v in zip(leaves, directions) if is_float(x)]
        total = sum((grad.numpy() * v).sum() for grad, v in found if grad is not None)
    assert (tangent.shape, tangent.dtype) == (y.shape, y.dtype)
    assert_close(np.float64((tangent.numpy() * weights).sum()), np.float64(total), 1e-8)


@every_seed
@pytest.mark.parametrize("name", NAMES)
def test_vmap_equals_a_loop_in_values_and_gradients(device64, name, seeds):
    for seed in seeds:
        check_vmap(device64, name, seed)


@every_seed
@pytest.mark.parametrize("name", CASES)
def test_jvp_agrees_with_vjp(device64, name, seeds):
    for seed in seeds:
        check_jvp(device64, name, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_both_compiled(device64, name):
    check_vmap(device64, name, 6, compiled=True)
    check_jvp(device64, name, 6, compiled=True)


def test_dropout_with_one_key_equals_a_loop(device):
    key = ruda.tensor.random.key_on(device)

    def dropout(x):
        return ruda.tensor.dispatch.apply_all(ruda.tensor.random.DROPOUT, x, *key, p=0.5)[0]

    x, both = Tensor(normal(3, 2, 5), device), with_gradients(dropout)
    for actual, expected in zip(ruda.vmap(both)(x), zip(*map(both, x))):
        assert_close(actual, ruda.stack(expected))


def test_every_primitive_with_an_input_has_a_rule():
    others = [op for op in ops.PRIMITIVES.values() if op.kind not in ("elementwise", "creation")]
    assert set(others) <= batching.RULES.keys()
