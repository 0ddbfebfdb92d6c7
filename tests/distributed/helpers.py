"""What the checks share. All of it runs inside a rank."""

import numpy as np

from ruda import Autodiff, Module, NumpyBackend, Param, Tensor, nn
from ruda.optim import GradientsParams
from ruda.tensor.random import Stream, using

BACKEND = Autodiff(NumpyBackend(float_dtype="float64"))


class Weights(Module):
    """A parameter for each keyword."""

    def __init__(self, backend=BACKEND, dtype=None, **values):
        for name, value in values.items():
            setattr(self, name, Param(Tensor(np.array(value, float), backend, dtype)))


class Network(Module):
    """With a tie, and sizes that neither 2 nor 3 ranks divide."""

    def __init__(self, backend=BACKEND):
        self.first, self.twice = nn.Linear(5, 7, backend=backend), nn.Linear(7, 7, backend=backend)
        self.again, self.last = self.twice, nn.Linear(7, 1, backend=backend)

    def forward(self, x):
        return self.last(self.again(self.twice(self.first(x).tanh()).tanh()))


def network(seed=0):
    with using(Stream(seed)):  # and not the rank's own lane
        return Network()


def samples(count, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, 5)), generator.normal(size=(count, 1))


def share(collective, *arrays):
    return [np.array_split(array, collective.size)[collective.rank] for array in arrays]


def backward(model, x, y):
    x, y = (array if isinstance(array, Tensor) else Tensor(array, BACKEND) for array in (x, y))
    return GradientsParams.from_grads(nn.mse_loss(model(x), y).backward(), model)


def gradients(model, **values):
    grads = GradientsParams()
    for name, value in values.items():
        param = getattr(model, name)
        grads.register(param.id, Tensor(np.array(value), param.value.backend, param.value.dtype))
    return grads


def bits(model):
    return {path: array.tobytes() for path, array in model.into_record().items()}


def assert_equal_on_all(collective, value):
    assert collective.all_gather_object(value) == [value] * collective.size


def assert_replica_of(collective, model, reference):
    """Bit-identical across the ranks, and the weights of one process to 1e-10."""
    assert_equal_on_all(collective, bits(model))
    expected = reference.into_record()
    for path, array in model.into_record().items():
        np.testing.assert_allclose(array, expected[path], rtol=0, atol=1e-10, err_msg=path)


def counted(collective, method):
    """The arguments of each call of a method from now on. Use it on a collective of your own."""
    calls, original = [], getattr(collective, method)
    setattr(collective, method, lambda *args, **kw: calls.append(args) or original(*args, **kw))
    return calls
