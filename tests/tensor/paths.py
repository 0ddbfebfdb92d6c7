"""Runs a function of tensors on each path that a value can take through a device."""

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Tensor

# Small tensors stay in NumPy, large ones get kernels, and a compiled function is one plan. Nested
# Autodiff differentiates a composite's decomposition instead of using its rule.
every_path = pytest.mark.parametrize("path", ["small", "large", "compiled", "nested"])


def outcome(path, device, function, *arrays, dtype="float32", weight=1.0):
    """The result, and each array's gradient under `weight`, as float64 arrays.

    `function` treats axis 0 as a batch. That axis is added here, and taken off again.
    """
    arrays = [np.asarray(x, "float64") for x in arrays]
    rows = 2**15 // min(x.size for x in arrays) + 1 if path == "large" else 1
    backend = Autodiff(Autodiff(device)) if path == "nested" else Autodiff(device)

    def run(*inputs):
        leaves = [x.require_grad() for x in inputs]
        y = function(*leaves)
        grads = (y * weight).backward()
        return [y.detach(), *(x.grad(grads) for x in leaves)]

    batches = [Tensor(np.broadcast_to(x, (rows, *x.shape)), backend, dtype) for x in arrays]
    results = ruda.compile(run, enabled=path == "compiled")(*batches)
    assert {x.dtype.name for x in results} == {dtype}
    return [x.numpy().astype("float64")[-1] for x in results]
