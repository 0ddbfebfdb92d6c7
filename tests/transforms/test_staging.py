"""Inside transforms `scan` equals a loop in Python, and still runs its function once."""

import itertools

import numpy as np
import pytest

import ruda
from ruda import Autocast, Distribution, Tensor, grad, jvp, nn, vjp, vmap
from tests.oracles import assert_close, normal


def loop(f, carry, xs, reverse=False):
    ys, order = [], -1 if reverse else 1
    for x in list(xs)[::order]:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, ruda.stack(ys[::order])


def recurrence(scan, w):
    """The carries come to depend on `w` one after the other, and a counter never does."""

    def step(carry, x):
        first, second, count = carry
        return ((second * x).tanh(), (first + w * x).sin(), count + 1), first * second * count

    zeros, xs = Tensor.zeros(2, w.backend.base), Tensor(normal(4, 2), w.backend.base)
    (first, _, count), ys = scan(step, (zeros, zeros, Tensor(0, w.backend.base)), xs, True)
    return first + ys.sum(0) / count.item()


def detached(scan, w):
    return scan(lambda h, x: (h * (h * w).detach() + x, h), w, ruda.stack([w, w * w, w]))[0]


def nested(scan, w):
    def outer(h, x):
        return scan(lambda h, y: ((h * y).sin() + w, h), h, ruda.stack([x, h]))[0], h

    return scan(outer, w.ones_like(), ruda.stack([w, w * 2]))[0]


def descent(scan, w):
    layer = nn.LayerNorm(2, epsilon=1.0, backend=w.backend.base)

    def step(h, x):
        slope = grad(lambda h: (layer.with_values({layer.gamma.id: h})(x) ** 3).sum())(h)
        return h - 0.1 * slope, h

    return scan(step, w, ruda.stack([w, w.flip() * 2]))[0]


def solving(scan, w):
    def step(h, x):
        return ruda.linalg.solve(x[:, None] * x + Tensor.eye(2, x.backend), h), h

    return scan(step, w, ruda.stack([w, w.exp()]))[0]


def with_own_backward(scan, w):
    halved = ruda.custom_gradient(lambda x: (x, lambda g: g / 2))
    return scan(lambda h, x: (halved(h * x), h), w, ruda.stack([w, w]))[0]


def reading(scan, w):
    xs = Tensor([1.0, -1.0], w.backend.base)
    return scan(lambda h, x: (h * w if x > 0 else h.inner() + w, h), w, xs)[0]


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: (f(x) ** 2).sum()),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f: lambda x: vmap(f)(ruda.stack([x / 2, x])).prod(0),
    "rows": lambda f: lambda x: vmap(vjp(f, x)[1])(Tensor.eye(2, x.backend))[0].prod(0),
}
PROGRAMS = [recurrence, detached, nested, descent, solving, with_own_backward, reading]


def results(function, backend):
    w = Tensor([0.3, -0.6], backend)
    if not backend.tapes:
        return [function(w)]
    y = function(w := w.require_grad())
    return [y.detach(), w.grad(y.backward())]


@pytest.mark.parametrize("depth", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_nesting_equals_a_loop(backend64, program, depth):
    for names in itertools.product(TRANSFORMS, repeat=depth):
        ours, theirs = (lambda w, scan=scan: program(scan, w) for scan in (ruda.scan, loop))
        for name in names:
            ours, theirs = TRANSFORMS[name](ours), TRANSFORMS[name](theirs)
        for backend in (backend64, backend64.inner):
            if program is not reading or not backend.tapes:  # `inner` leaves only one tape
                for actual, expected in zip(results(ours, backend), results(theirs, backend)):
                    assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_work_in_python_does_not_grow_with_the_length(backend, compiled):
    def loss(w, xs):
        return ruda.scan(lambda h, x: (calls.append(1) or (h * w + x).tanh(), None), w, xs)[0].sum()

    sizes, w = [], Tensor([0.5, 0.25], backend).require_grad()
    for length in (5, 50):
        calls, xs = [], Tensor.ones((3, length, 2), backend)
        function = ruda.compile(vmap(grad(loss), (None, 0)), enabled=compiled)
        y = function(w, xs)
        assert len(calls) == 1
        sizes.append((len(ruda.autodiff.tape.ancestors(y._node)), function.explain().count("\n")))
    assert sizes[0] == sizes[1]


def test_each_step_of_each_example_draws_its_own_numbers(device):
    def noisy(w):
        def step(total, _):
            noise = Tensor.random((), Distribution.Default, device)
            return total + w * noise, noise

        return ruda.scan(step, w * 0, Tensor.arange(6, device))

    slopes, noise = vmap(grad(noisy, has_aux=True))(Tensor.ones(4, device))
    assert len(np.unique(noise.numpy())) == 24
    assert_close(slopes, noise.sum(1))


def test_autocast_sees_the_ops_of_a_step(device):
    w = Tensor(normal(2, 2), Autocast(device, "float16"))

    def run(scan, xs):
        return scan(lambda h, x: (h + (x @ w).sum(), x @ w), 0.0 * xs[0, 0], xs)

    xs = Tensor(normal(2, 3, 2), device)
    for ours, theirs in zip(*(vmap(lambda xs, f=f: run(f, xs))(xs) for f in (ruda.scan, loop))):
        assert_close(ours, theirs)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_draws_are_those_of_a_loop(device, reverse):
    def run(scan, w):
        def inner(h, x):
            return h + nn.Dropout(0.5)(x), h

        def outer(h, x):
            slopes = vmap(grad(lambda x: ruda.checkpoint(nn.Dropout(0.5), x * x).sum()))(x)
            return nn.Dropout(0.25)(scan(inner, h, slopes)[0]), h

        return scan(outer, w, w * Tensor.ones((3, 2, 1), device), reverse)[0]

    found = []
    for scan in (ruda.scan, loop):
        ruda.seed(1)
        y = vmap(grad(lambda w, scan=scan: (run(scan, w) ** 2).sum()))(Tensor.ones((2, 5), device))
        found.append((y.tolist(), ruda.random_state()))
    assert found[0][1] == found[1][1]
    np.testing.assert_allclose(found[0][0], found[1][0], rtol=1e-5)


def test_state_changes_in_every_step(device):
    count, schedule = ruda.RunningState(Tensor(0.0, device)), ruda.optim.CosineLr(1.0, 4)
    rates = ruda.optim.CosineLr(1.0, 4)

    def counting(total, x):
        count.update(count.value + 1)
        return total + x * count.value, None

    for step, expected in (
        (counting, 10),
        (lambda total, x: (total + x * schedule.step(), None), sum(rates.step() for _ in range(4))),
    ):
        slope = grad(lambda w, step=step: ruda.scan(step, 0.0, w * Tensor.ones(4, device))[0])
        assert slope(Tensor(1.0, device)).item() == pytest.approx(expected)
