"""Small modules, and ways to compare them."""

import numpy as np

from ruda import Module, Param, Tensor, nn


class Holder(Module):
    """Any fields."""

    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


class Net(Module):
    def __init__(self, backend):
        self.hidden = nn.Linear(3, 4, backend=backend)
        self.norm = nn.BatchNorm(4, backend=backend)
        self.drop = nn.Dropout(0.25)
        self.out = nn.Linear(4, 2, backend=backend)

    def forward(self, x):
        return self.out(self.drop(self.norm(self.hidden(x))))


def batch(backend, seed=0):
    return Tensor(np.random.default_rng(seed).normal(size=(8, 3)), backend)


def param(value, backend, dtype=None):
    return Param(Tensor(value, backend, dtype))


def weights(backend, dtype=None, **values):
    """A module with one parameter for each keyword."""
    return Holder(**{name: param(value, backend, dtype) for name, value in values.items()})


def values(module):
    """A copy of all parameters and running state, by path."""
    return {path: np.array(array) for path, array in module.into_record().items()}


def assert_identical(first, second):
    """Two modules, records or plain trees have the same bits."""

    def plain(node):
        if isinstance(node, Module):
            return plain(values(node))
        if hasattr(node, "to_tree"):
            return plain(node.to_tree())
        if isinstance(node, Tensor | np.ndarray):
            return str(node.dtype), node.shape, np.asarray(node).tobytes()
        if isinstance(node, dict):
            return {key: plain(value) for key, value in node.items()}
        return [plain(item) for item in node] if isinstance(node, list | tuple) else node

    assert plain(first) == plain(second)
