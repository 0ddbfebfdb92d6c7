import numpy as np

from ruda import Module, Param, Tensor, nn
from ruda.capture import compiled
from ruda.optim import GradientsParams


class Weight(Module):
    def __init__(self, value, backend):
        self.w = Param(Tensor([value], backend))


class Net(Module):
    def __init__(self, backend, dropout=0.25):
        self.hidden = nn.Linear(5, 8, bias=False, backend=backend)
        self.norm = nn.BatchNorm(8, backend=backend)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(8, 3, backend=backend)

    def forward(self, x):
        return self.out(self.dropout(nn.relu(self.norm(self.hidden(x)))))


def batch(seed, backend, rows=6):
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(rows, 5)), generator.integers(3, size=rows)
    return Tensor(x, backend), Tensor(y, backend)


def gradients(loss, model):
    return GradientsParams.from_grads(loss.backward(), model)


def train_step(model, optim, lr, x, y):
    loss = nn.cross_entropy(model(x), y)
    return optim.step(lr, model, gradients(loss, model)), loss


def assert_same_state(got, wanted, tolerance=1e-5):
    got, wanted = got.into_record(), wanted.into_record()
    assert list(got) == list(wanted)
    for path in wanted:
        np.testing.assert_allclose(got[path], wanted[path], tolerance, tolerance, err_msg=path)


def count_traces(monkeypatch):
    """A list that grows whenever a function is traced, whether or not that gives a new plan."""
    trace, traced = compiled.trace, []
    monkeypatch.setattr(compiled, "trace", lambda *args: traced.append(None) or trace(*args))
    return traced
