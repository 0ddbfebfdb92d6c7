"""Checks of a layer against its PyTorch twin, in value and in every gradient."""

import numpy as np

from ruda import Tensor
from ruda.module import ModuleMapper
from tests.oracles import assert_close, is_float, normal

TOLERANCE = 1e-4


class Each(ModuleMapper):
    def __init__(self, function):
        self.function = function

    def map_float(self, param):
        return param.map(self.function)


def scrambled(layer, scale=0.5):
    """The layer with other values everywhere, so that no 0 or 1 hides a mistake."""
    draws = np.random.default_rng(0)
    return layer.map(Each(lambda x: Tensor(draws.normal(0, scale, x.shape), x.backend)))


def pytorch_arrays(layer):
    params = layer.into_record().to_foreign_tree("pytorch")["params"]
    return {name: np.array(param["value"]) for name, param in params.items()}


def gradients(layer, grads):
    """A module that holds the layer's gradients as its values."""
    return layer.map(Each(lambda x: x.grad(grads)))


def flat(result):
    return [x for item in result for x in flat(item)] if isinstance(result, tuple) else [result]


def check_layer(torch, backend, layer, peer, *arrays, ours=None, theirs=None, pack=dict, scale=0.5):
    """Give both the same weights and inputs. `pack` turns our arrays into PyTorch's."""
    layer = scrambled(layer, scale)
    peer.load_state_dict({k: torch.tensor(v) for k, v in pack(pytorch_arrays(layer)).items()})
    inputs = [
        Tensor(x, backend).require_grad() if is_float(x) else Tensor(x, backend) for x in arrays
    ]
    twins = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    results = flat(ours(layer, *inputs) if ours else layer(*inputs))
    expected = flat(theirs(peer, *twins) if theirs else peer(*twins))
    loss = peer_loss = 0
    for at, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_close(result, wanted.detach(), TOLERANCE)
        weights = normal(*result.shape, seed=50 + at)
        loss += (result * Tensor(weights, backend)).sum()
        peer_loss += (wanted * torch.tensor(weights)).sum()
    grads = loss.backward()
    peer_loss.backward()
    for x, twin in zip(inputs, twins):
        if twin.requires_grad:
            assert_close(x.grad(grads), twin.grad, TOLERANCE)
    found = pack(pytorch_arrays(gradients(layer, grads)))
    for name, param in peer.named_parameters():
        assert_close(found[name], param.grad, TOLERANCE)
    return layer


class Draws:
    """Seeded random settings, as plain Python values."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def integer(self, low, high):
        return int(self.generator.integers(low, high + 1))

    def integers(self, low, high, count):
        return tuple(self.integer(low, high) for _ in range(count))

    def flag(self):
        return bool(self.integer(0, 1))

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def mask(self, *shape):
        return self.generator.random(shape) < 0.7
