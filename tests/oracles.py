"""Checks of a function of tensors against PyTorch and against finite differences.

Inputs are NumPy arrays. Each keeps its dtype, and those that are floats are differentiated.
"""

import numpy as np

from ruda import Autodiff, Tensor

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-11}
LAYOUTS = ("contiguous", "transposed", "reversed", "strided")


def normal(*shape, dtype="float32", seed=0):
    """Standard normal values that depend only on the arguments."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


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
    """`ours` on tensors of `backend` has the value, dtype and gradients of `theirs` in PyTorch."""
    leaves = _leaves(arrays, backend, layout)
    peers = [torch.tensor(np.array(x), requires_grad=is_float(x)) for x in arrays]
    result, expected = ours(*leaves), theirs(*peers)
    assert_close(result, expected.detach().numpy(), tolerance)
    assert (result.shape, result.dtype) == (result.numpy().shape, result.numpy().dtype)
    if not expected.requires_grad:
        return
    weights = normal(*result.shape, dtype=result.dtype, seed=99)
    expected.backward(torch.tensor(weights))
    for grad, peer in zip(_gradients(result * laid_out(weights, backend), leaves), peers):
        if peer.requires_grad:
            wanted = torch.zeros_like(peer) if peer.grad is None else peer.grad
            assert_close(grad, wanted.numpy(), tolerance)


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
