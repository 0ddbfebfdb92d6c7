"""Checks of a layer against its PyTorch twin, in value and in every gradient."""

import re

import numpy as np

from ruda import Tensor
from ruda.module import ModuleMapper
from tests.oracles import assert_agrees, is_float, normal

TOLERANCE = 1e-4


class Each(ModuleMapper):
    def __init__(self, function):
        self.function = function

    def map_float(self, param):
        return param.map(self.function)


def scrambled(layer, scale=0.5):
    """The layer with other values everywhere, so that no 0 or 1 hides a mistake."""
    draws = np.random.RandomState(0)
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
    """Give both the same weights and inputs. `pack` turns our arrays into PyTorch's.

    `peer` is the twin, or a function that builds it. Only with the latter may `torch` be None.
    """
    layer = scrambled(layer, scale)
    state = pack(pytorch_arrays(layer))
    names = sorted(name for name in state if not re.search("running_|num_batches", name))
    inputs = [
        Tensor(x, backend).require_grad() if is_float(x) else Tensor(x, backend) for x in arrays
    ]
    results = flat(ours(layer, *inputs) if ours else layer(*inputs))
    actual = [result.numpy() for result in results]
    grads = weighted_sum(results, lambda weights: Tensor(weights, backend)).backward()
    found = pack(pytorch_arrays(gradients(layer, grads)))
    actual += [*(x.grad(grads) for x in inputs if is_float(x)), *(found[name] for name in names)]

    def ask():
        twin = peer if isinstance(peer, torch.nn.Module) else peer()
        twin.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
        inputs = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
        expected = flat(theirs(twin, *inputs) if theirs else twin(*inputs))
        weighted_sum(expected, torch.tensor).backward()
        params = dict(twin.named_parameters())
        assert sorted(params) == names
        tracked = [*(x for x in inputs if x.requires_grad), *map(params.get, names)]
        return [*(x.detach() for x in expected), *(x.grad for x in tracked)]

    assert_agrees(torch, actual, ask, TOLERANCE)
    return layer


def weighted_sum(results, as_tensor):
    weights = [as_tensor(normal(*x.shape, seed=50 + at)) for at, x in enumerate(results)]
    return sum((result * weight).sum() for result, weight in zip(results, weights))
