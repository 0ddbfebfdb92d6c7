"""`scan` gives what its Python loop gives, in values, gradients and random draws."""

import dataclasses
import math

import numpy as np
import pytest

import ruda
from ruda import Autodiff, CaptureError, Distribution, NumpyBackend, Tensor, nn, trees
from ruda.optim import GradientsParams
from tests.oracles import assert_close, check_derivatives, normal

compiled_or_not = pytest.mark.parametrize("compiled", [False, True])


def loop(f, init, xs, reverse=False):
    def leaves(tree):
        return [x for x in trees.nodes(tree) if type(x) is Tensor]

    carry, ys, order = init, [], -1 if reverse else 1
    for at in range(len(leaves(xs)[0]))[::order]:
        carry, y = f(carry, trees.map_leaves(lambda x, at=at: x if x is None else x[at], xs))
        ys.append(y)
    columns = map(ruda.stack, zip(*map(leaves, ys[::order])))
    return carry, trees.map_leaves(lambda x: x if x is None else next(columns), ys[0])


@ruda.custom_gradient
def doubled_gradient(x):
    return x.round(), lambda grad: grad * 2


@dataclasses.dataclass
class State:
    hidden: Tensor
    steps: Tensor


def with_a_dataclass(scan, layer, w, h, xs):
    def f(state, x):
        hidden = (layer(state.hidden) + x["value"] * state.steps).tanh()
        return State(hidden, state.steps + 1), {"sum": hidden.sum(), "nothing": None}

    last, ys = scan(f, State(h, Tensor(0, h.backend)), {"value": xs, "nothing": None})
    return last.hidden, ys["sum"]


def nested(scan, layer, w, h, xs):
    def outer(h, x):
        h, ys = scan(lambda h, row: (layer(h * row + x).tanh(), h @ w), h, w[:3], True)
        return h, nn.Dropout(0.2)(ys.sum(0))

    return scan(outer, h, xs)


def with_dropout_inside_a_nested_scan(scan, layer, w, h, xs):
    def outer(h, x):
        return scan(lambda h, row: (nn.Dropout(0.3)(h + row) + x, None), h, w[:2])[0], h

    return scan(outer, h, xs)


def stepping(f, reverse=False):
    return lambda scan, layer, w, h, xs: scan(lambda h, x: f(layer, w, h, x), h, xs, reverse)


CASES = {
    "a layer": stepping(lambda layer, w, h, x: ((layer(h) + x).tanh(),) * 2),
    "backwards": stepping(lambda layer, w, h, x: ((layer(h) + x).tanh(), h * x), True),
    "a weight used twice": stepping(lambda _, w, h, x: ((h @ w).sin() @ w.T + x, (x * w[0]).sum())),
    "a carry that is passed on": stepping(lambda _, w, h, x: (h, x)),
    "a carry that is replaced": stepping(lambda _, w, h, x: (x.T.T, w)),
    "a constant carry": stepping(lambda _, w, h, x: (h.ones_like(), h * x)),
    "no outputs": stepping(lambda layer, w, h, x: (layer(h * x).tanh(), None)),
    "views": stepping(lambda _, w, h, x: ((h + x).flip(1), [(h * x).T, h[1:, ::2]])),
    "a cut": stepping(lambda _, w, h, x: (h.detach() * x + w[0], h)),
    "an own gradient": stepping(lambda _, w, h, x: (doubled_gradient(h * 3) * w[1] + x, h)),
    "a checkpoint": stepping(lambda layer, w, h, x: (ruda.checkpoint(layer, h + x), h)),
    "a lookup": stepping(lambda _, w, h, x: (w[(h + x).argmax(1)] + h * 0.5, h.cumsum(1))),
    "a norm and a softmax": stepping(
        lambda _, w, h, x: (nn.softmax(h + x) @ w, nn.RmsNorm(20, backend=h.backend)(h))
    ),
    "dropout": stepping(lambda layer, w, h, x: (nn.Dropout(0.4)(layer(h) + x), h), True),
    "draws": stepping(
        lambda _, w, h, x: (h * Tensor.random(20, Distribution.normal(), w.backend) + x, h)
    ),
    "half precision": stepping(
        lambda _, w, h, x: (h + x, (h.astype("float16") * 2).astype("float32").detach())
    ),
    "carries that trade places": lambda scan, _, w, h, xs: scan(
        lambda pair, x: ((pair[1], pair[0] * x), pair[0]), (h, h @ w), xs
    ),
    "a dataclass": with_a_dataclass,
    "nested": nested,
    "dropout in a nested scan": with_dropout_inside_a_nested_scan,
}


@compiled_or_not
@pytest.mark.parametrize("name", CASES)
def test_against_the_loop(backend, name, compiled):
    def run(scan, layer, *inputs):
        leaves = [x.require_grad() for x in inputs]
        results = [x for x in trees.nodes(CASES[name](scan, layer, *leaves)) if type(x) is Tensor]
        grads = sum(
            (y * normal(*y.shape, seed=at)).sum() for at, y in enumerate(results)
        ).backward()
        found = [x.grad(grads) for x in (*leaves, layer.weight.value, layer.bias.value)]
        return [*(y.detach() for y in results), *found]

    layer, outcomes = nn.Linear(20, 20, backend=backend), []
    inputs = [Tensor(x, backend) for x in (normal(20, 20) / 5, normal(5, 20), normal(7, 5, 20))]
    for scan, function in ((ruda.scan, ruda.compile(run, enabled=compiled)), (loop, run)):
        ruda.seed(0)
        outcomes.append([x for _ in range(3) for x in function(scan, layer, *inputs)])
    for actual, expected in zip(*outcomes, strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert_close(actual, expected)


@compiled_or_not
def test_it_is_traced_once_and_its_plan_does_not_grow_with_the_length(compiled):
    backend, calls, sizes = Autodiff(NumpyBackend()), [], []

    def run(w, xs):
        last, _ = ruda.scan(lambda h, x: (calls.append(1) or (h @ w + x).tanh(), None), xs[0], xs)
        return w.grad(last.backward())

    for length in (50, 5000):
        function = ruda.compile(run, enabled=compiled)
        function(Tensor(normal(8, 8), backend).require_grad(), Tensor.ones((length, 4, 8), backend))
        sizes.append(len(function.explain().splitlines()))
    assert len(calls) == 2 and sizes[1] <= sizes[0] + 2


def test_first_and_second_derivatives(device):
    def function(w, h, xs):
        last, ys = ruda.scan(lambda h, x: ((h @ w + x).tanh(), h * x), h, xs, reverse=True)
        return last + ys.sum(0)

    wide = type(device)(float_dtype="float64")
    check_derivatives(wide, function, normal(3, 3), normal(2, 3), normal(4, 2, 3))


def test_an_output_that_is_not_used_gives_no_gradient_and_no_nan(backend):
    used, unused = (Tensor.ones(3, backend).require_grad() for _ in range(2))
    xs = Tensor.zeros((4, 3), backend)
    last, _ = ruda.scan(lambda h, x: (h * used, (x * h * unused).sqrt()), xs[0] + 1, xs)
    grads = last.backward()
    assert used.grad(grads).tolist() == [4, 4, 4] and unused.grad(grads) is None


def test_a_module_gets_its_gradient_though_no_input_is_on_its_backend(backend):
    layer, xs = nn.Linear(3, 3, backend=backend), Tensor(normal(5, 2, 3), backend.inner)
    grads = [
        GradientsParams.from_grads(
            scan(lambda h, x: (layer(h + x), None), xs[0], xs)[0].backward(), layer
        )
        for scan in (ruda.scan, loop)
    ]
    assert_close(*(x.get(layer.weight.id) for x in grads))


def test_a_checkpoint_around_it_draws_the_same_again(backend):
    def function(xs):
        return ruda.scan(lambda h, x: (nn.Dropout(0.5)(h * x), h), xs[0], xs)[1]

    xs, grads = Tensor(normal(6, 30), backend).require_grad(), []
    for call in (function, lambda xs: ruda.checkpoint(function, xs)):
        ruda.seed(0)
        grads.append(xs.grad(call(xs).backward()))
    assert_close(*grads)


@compiled_or_not
def test_numbers_and_arrays_become_tensors_and_floats_may_change(device, compiled):
    @ruda.compile(enabled=compiled)
    def discounted(rewards, rate):
        return ruda.scan(lambda total, x: (x + total * rate,) * 2, 0.0, rewards, reverse=True)[1]

    for rate in (0.5, 0.25, 2.0):
        expected = [1 + rate * (2 + rate * 4), 2 + rate * 4, 4]
        assert discounted(Tensor([1.0, 2.0, 4.0], device), rate).tolist() == expected
    assert discounted.traces == compiled
    assert ruda.scan(lambda n, x: (n + x, None), Tensor(0, device), np.arange(5))[0].item() == 10


@pytest.mark.parametrize("length", [0, 1])
def test_short_sequences(backend, length):
    xs = Tensor.ones((length, 3), backend)
    last, ys = ruda.scan(lambda h, x: (h + x, (h, x.sum())), Tensor.ones(3, backend), xs)
    assert last.tolist() == [1 + length] * 3 and [y.shape for y in ys] == [(length, 3), (length,)]


@pytest.mark.parametrize("length", [1, 3])
def test_a_compiled_function_as_the_step(backend, length):
    start, step = Tensor(1.0, backend).require_grad(), ruda.compile(lambda c, x: (c * x, None))
    last, _ = ruda.scan(step, start, Tensor.full(length, 2.0, backend))
    assert start.grad(last.backward()).item() == 2**length


@compiled_or_not
def test_a_move_to_the_same_device_changes_nothing(backend, compiled):
    def gradient(xs):
        def inner(carry, x):
            return carry + x.to_device(backend) * xs.to_device(backend).sum(), None

        def outer(carry, row):
            return ruda.scan(inner, carry.to_device(backend), row)

        return xs.grad(ruda.scan(outer, 0.0, xs)[0].backward())

    xs = Tensor.ones((2, 3), backend).require_grad()
    assert (ruda.compile(gradient) if compiled else gradient)(xs).tolist() == [[12] * 3] * 2


def test_a_bad_index_in_a_step(device):
    table, rows = Tensor.ones((3, 2), device), Tensor([0] * 300 + [3], device)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        ruda.scan(lambda total, row: (total + table[row], None), table[0], rows)[0].numpy()


def test_detect_nan_names_the_op_in_the_step(backend):
    xs = Tensor([1.0, -1.0], backend)
    with ruda.detect_nan(), pytest.raises(FloatingPointError, match="result of sqrt"):
        ruda.scan(lambda h, x: (h + x.sqrt(), None), 0.0, xs)


def in_a_step(f):
    return lambda xs: ruda.scan(f, xs[0], xs)


def kept_for_later(xs):
    kept = []
    ruda.scan(lambda h, x: (kept.append(h) or h, None), xs[0], xs)
    return kept[0] + 1


def with_batch_norm(xs):
    norm = nn.BatchNorm(2, backend=xs.backend)
    return ruda.scan(lambda h, x: (norm(h), None), xs[0], xs)


def gradient_from_outside(xs):
    w = xs[0].require_grad()
    return ruda.scan(lambda h, x: (h - w.grad((w * h).backward()), None), xs[0], xs)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (in_a_step(lambda h, x: h), TypeError, r"must return a pair \(carry, y\)"),
        (
            in_a_step(lambda h, x: (h[0], x)),
            TypeError,
            r"turns \(\(3, 2\), 'float32'\) into \(\(2,\)",
        ),
        (in_a_step(lambda h, x: (h > 0, x)), TypeError, "'bool'"),
        (in_a_step(lambda h, x: ([h], x)), TypeError, "a carry like the one that it gets"),
        (in_a_step(lambda h, x: (h, "text")), TypeError, "y must hold tensors, got a str"),
        (
            in_a_step(lambda h, x: (h if x.sum() > 0 else -h, x)),
            CaptureError,
            "read a tensor's value",
        ),
        (in_a_step(lambda h, x: (h, ruda.seed(0))), CaptureError, "cannot call seed"),
        (lambda xs: ruda.scan(max, xs[0], (xs, xs[1:])), ValueError, "one length on axis 0"),
        (lambda xs: ruda.scan(max, xs[0], None), ValueError, r"arange\(n, backend\)"),
        (lambda xs: ruda.scan(max, nn.Relu(), xs), TypeError, "init must hold tensors, got a Relu"),
        (lambda xs: ruda.scan(max, 0.0, xs, 4), TypeError, "reverse must be True or False"),
        (lambda xs: ruda.scan(xs, 0.0, xs), TypeError, "expected a function"),
        (kept_for_later, CaptureError, "keep a tensor for later"),
        (with_batch_norm, CaptureError, "running statistics"),
        (gradient_from_outside, CaptureError, "gradient of a tensor from outside"),
    ],
)
def test_errors(backend, function, error, message):
    xs = Tensor(normal(4, 3, 2), backend)
    with pytest.raises(error, match=message):
        function(xs)
    assert math.isfinite((xs + 1).sum().item())  # no trace is left open


@compiled_or_not
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("moves", [False, True])
def test_a_weight_that_is_first_met_inside_gets_its_gradient(backend, compiled, is_nested, moves):
    @ruda.compile(enabled=compiled)
    def run(w, xs):
        w = w.require_grad()

        def step(h, x):
            return h * (w.to_device(h.backend) if moves else w), None

        outer = (lambda h, x: ruda.scan(step, h, x)) if is_nested else step
        return w.grad(ruda.scan(outer, xs[0, 0], xs)[0].backward())

    steps, xs = 6 if is_nested else 2, Tensor.ones((2, 3), backend if moves else backend.inner)
    assert run(Tensor(2.0, backend), xs).item() == steps * 2.0 ** (steps - 1)


@compiled_or_not
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("moves", [False, True])
def test_an_inner_scan_may_start_from_new_tensors(backend, compiled, is_plain, moves):
    home = backend.inner if is_plain else backend

    def run(scan, w):
        w = w.require_grad()

        def outer(h, x):
            def inner(c, _):
                return c * w + h + (w.detach().to_device(c.backend) if moves else 1), None

            return scan(inner, Tensor(1.0, home), Tensor.arange(2, home))[0], None

        last, _ = scan(outer, Tensor(0.0, home), Tensor.arange(3, home))
        return last, w.grad(last.backward())

    w = Tensor(2.0, backend)
    got = ruda.compile(lambda w: run(ruda.scan, w), enabled=compiled)(w)
    assert [x.item() for x in got] == [x.item() for x in run(loop, w)]


def test_a_compiled_scan_may_start_from_tensors_that_are_no_arguments(backend):
    start, xs = Tensor(1.0, backend), Tensor.arange(3, backend)
    cube = ruda.compile(lambda w: ruda.scan(lambda c, _: (c * w, None), start, xs)[0])
    assert [cube(Tensor(w, backend)).item() for w in (2.0, 3.0)] == [8, 27]
