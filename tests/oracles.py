"""Checks of a function of tensors against PyTorch and against finite differences.

Inputs are NumPy arrays. Each keeps its dtype, and those that are floats are differentiated.
Recorded answers belong to their inputs, so these come from `RandomState`, whose numbers NumPy
promises never to change.
"""

import functools

import numpy as np

from ruda import Autodiff, Tensor
from tests import recording

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-11}
LAYOUTS = ("contiguous", "transposed", "reversed", "strided")
MOST_RECORDED = 16  # elements of one float32 array


def normal(*shape, dtype="float32", seed=0):
    """Standard normal values that depend only on the arguments."""
    return np.random.RandomState([seed, *shape]).standard_normal(shape).astype(dtype)


class Draws:
    """Seeded random settings, as plain Python values."""

    def __init__(self, seed):
        self.generator = np.random.RandomState(seed)

    def integer(self, low, high):
        return int(self.generator.randint(low, high + 1, dtype="int64"))

    def integers(self, low, high, count):
        return tuple(self.integer(low, high) for _ in range(count))

    def flag(self):
        return bool(self.integer(0, 1))

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def mask(self, *shape):
        return self.generator.random(shape) < 0.7

    def indices(self, size, shape):
        return self.generator.randint(size, size=shape, dtype="int64")


def is_float(array):
    return array.dtype.name in TOLERANCES


def laid_out(array, backend, layout="contiguous"):
    """A tensor with the values and dtype of `array`, in one of the `LAYOUTS` of memory."""
    array = np.asarray(array)
    if layout == "transposed":
        return Tensor(array.T, backend, array.dtype).T
    if layout == "reversed":
        return Tensor(np.flip(array), backend, array.dtype).flip()
    if layout == "strided":
        return Tensor(np.stack([np.zeros_like(array), array], -1), backend, array.dtype)[..., 1]
    return Tensor(array, backend, array.dtype)


def assert_close(actual, expected, tolerance=None):
    """Equal shapes and dtypes, and values within `tolerance` of the largest finite one, or of 1."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{actual.shape} of {actual.dtype} is not {expected.shape} of {expected.dtype}"
    )
    if not is_float(expected):
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    actual, expected = actual.astype("float64"), expected.astype("float64")
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def recorded(library, ask, tolerance=None):
    """The arrays of `ask()`, which calls `library`, or their recorded values if that is None."""
    return recording.answer(library, ask, functools.partial(assert_close, tolerance=tolerance))


def _condensed(arrays):
    """A large float32 array as its shape and a few signed sums, in which every element counts."""
    for array in map(np.asarray, arrays):
        if array.dtype != "float32" or array.size <= MOST_RECORDED:
            yield array
            continue
        terms = array.ravel() * np.sign(normal(array.size, dtype="float64"))
        sums = np.bincount(np.arange(array.size) % MOST_RECORDED, terms)
        yield np.int64(array.shape)
        yield (sums * (MOST_RECORDED / array.size) ** 0.5).astype("float32")


def assert_agrees(library, actual, ask, tolerance=None):
    """`actual` are the arrays of `ask()`: in full with the `library`, or else as recorded."""
    live = None if library is None else ask()
    condensed = recorded(library, lambda: _condensed(live), tolerance)
    sides = (_condensed(actual), condensed) if live is None else (actual, live)
    for result, expected in zip(*sides, strict=True):
        assert_close(result, expected, tolerance)


def _leaves(arrays, backend, layout="contiguous"):
    tensors = [laid_out(array, backend, layout) for array in arrays]
    return [x.require_grad() if is_float(x) else x for x in tensors]


def _gradients(loss, leaves):
    """Each leaf's gradient, with zeros where the loss does not depend on it."""
    grads = [None] * len(leaves)
    if loss._node is not None:
        gradients = loss.backward()
        grads = [x.grad(gradients) for x in leaves]
    return [x.inner().zeros_like() if g is None else g for x, g in zip(leaves, grads)]


def check_against_torch(torch, backend, ours, theirs, *arrays, layout="contiguous", tolerance=None):
    """`ours` on tensors of `backend` has the value, dtype and gradients of `theirs` in PyTorch.

    If `torch` is None, `theirs` is not called, and its recorded results stand in.
    """
    leaves = _leaves(arrays, backend, layout)
    result = ours(*leaves)
    assert (result.shape, result.dtype) == (result.numpy().shape, result.numpy().dtype)
    actual = [result.numpy()]
    if is_float(result):
        weights = laid_out(normal(*result.shape, dtype=result.dtype, seed=99), backend)
        actual += filter(is_float, _gradients(result * weights, leaves))

    def ask():
        peers = [torch.tensor(np.array(x), requires_grad=is_float(x)) for x in arrays]
        expected = theirs(*peers)
        value = expected.detach().numpy()
        if not is_float(value):
            return [value]
        if expected.requires_grad:
            expected.backward(torch.tensor(normal(*value.shape, dtype=value.dtype, seed=99)))
        tracked = [peer for peer in peers if peer.requires_grad]
        return [value, *(torch.zeros_like(x) if x.grad is None else x.grad for x in tracked)]

    assert_agrees(torch, actual, ask, tolerance)


def check_derivatives(device, function, *arrays, order=2, step=1e-6, tolerance=1e-6):
    """First and second derivatives agree with central differences along random directions.

    `device` computes in float64, and `function` is smooth within `step` of `arrays`.
    """
    arrays = [np.asarray(x, "float64") if is_float(x) else x for x in arrays]

    def loss(leaves):
        y = function(*leaves)
        # Not linear in y, so that a linear op's rule is differentiated too.
        return (y * Tensor(normal(*y.shape, seed=98), y.backend)).sin().sum()

    def first_order(points):
        leaves = _leaves(points, Autodiff(device))
        value = loss(leaves)
        return value.item(), [grad.numpy() for grad in _gradients(value, leaves)]

    grads = first_order(arrays)[1]
    for at in (at for at, x in enumerate(arrays) if is_float(x)):
        direction = normal(*arrays[at].shape, dtype="float64", seed=97)
        (above, grads_above), (below, grads_below) = (
            first_order([x + shift * direction if k == at else x for k, x in enumerate(arrays)])
            for shift in (step, -step)
        )
        assert_close((grads[at] * direction).sum(), (above - below) / (2 * step), tolerance)
        if order < 2:
            continue
        leaves = _leaves(arrays, Autodiff(Autodiff(device)))
        grad = _gradients(loss(leaves), leaves)[at]
        assert_close(grad, grads[at])
        seconds = _gradients(grad * Tensor(direction, device), leaves)
        for second, high, low in zip(seconds, grads_above, grads_below):
            if is_float(second):
                assert_close(second, (high - low) / (2 * step), tolerance)
