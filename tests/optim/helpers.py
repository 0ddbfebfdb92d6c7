"""Steps on chosen gradients, and the way through a file."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from ruda import Param, Tensor, nn
from ruda.optim import GradientsParams
from ruda.record import MsgpackRecorder

ROOT = Path(__file__).parents[2]


def gradients(module, **by_path):
    """The given gradients, each in its parameter's dtype and on its backend."""
    grads, params = GradientsParams(), dict(module.named_params())
    for path, grad in by_path.items():
        value = params[path].value
        grads.register(params[path].id, Tensor(grad, value.backend, value.dtype))
    return grads


def sparse_table(backend, weight, dtype=None, **settings):
    layer = nn.Embedding(*np.shape(weight), **{"sparse": True} | settings, backend=backend)
    return layer.replace(weight=Param(Tensor(weight, backend, dtype)))


def with_sparse(table, sparse):
    """The same parameter in another layer."""
    other = nn.Embedding(1, 1, sparse=sparse, backend=table.weight.value.backend)
    return other.replace(weight=table.weight)


def row_gradients(table, rows, values):
    """The gradient in which the lookup of `rows` gets `values`."""
    vectors = table(Tensor(rows, table.weight.value.backend, "int64"))
    return GradientsParams.from_grads(vectors.backward(gradient=values), table)


def step(optim, lr, module, **by_path):
    return optim.step(lr, module, gradients(module, **by_path))


def descend(optim, lr, module, loss):
    return optim.step(lr, module, GradientsParams.from_grads(loss.backward(), module))


def noise(shapes, count, seed=0):
    """`count` sets of gradients. They shrink, so that a maximum differs from an average."""
    random = np.random.RandomState(seed)
    return [
        {name: random.normal(size=shape) * 0.9**k for name, shape in shapes.items()}
        for k in range(count)
    ]


def run(optim, module, sequence, lr=0.01):
    for grads in sequence:
        module = step(optim, lr, module, **grads)
    return module


def stored(record, precision="full"):
    """The record as a file gives it back."""
    recorder = MsgpackRecorder(precision)
    return recorder.loads(recorder.dumps(record))


def burn_vectors(section):
    if "RUDA_REFERENCE_DATA" not in os.environ:
        pytest.skip("set RUDA_REFERENCE_DATA to a folder that has burn_vectors.json")
    text = Path(os.environ["RUDA_REFERENCE_DATA"], "burn_vectors.json").read_text()
    cases = json.loads(text)[section]
    assert cases
    return cases
