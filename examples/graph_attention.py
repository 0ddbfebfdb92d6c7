"""A graph attention network (Veličković et al., 2018) finds the communities of a random graph."""

import argparse
import math

import numpy as np

import ruda
from ruda import Autodiff, Module, NumpyBackend, Tensor, nn
from ruda.optim import Adam, GradientsParams

NODES, CLASSES, FEATURES, LABELLED = 600, 4, 16, 100


def make_graph(backend):
    """Most edges lie within a class, and a node's own features say little of its class."""
    rng = np.random.default_rng(0)
    labels = rng.integers(CLASSES, size=NODES)
    is_edge = rng.random((NODES, NODES)) < np.where(labels[:, None] == labels, 0.06, 0.004)
    sources, targets = np.nonzero(is_edge | np.eye(NODES, dtype=bool))
    features = rng.normal(size=(NODES, FEATURES)) + np.eye(CLASSES, FEATURES)[labels]
    return (Tensor(x, backend) for x in (features, sources, targets, labels))


def softmax_by_target(scores, targets, count):
    """Of [edges, heads], over the edges that end in each node."""
    empty = Tensor.zeros((count, scores.shape[1]), scores.backend)
    powers = (scores - (empty - math.inf).at[targets].max(scores.detach())[targets]).exp()
    return powers / empty.at[targets].add(powers)[targets]


class GraphAttention(Module):
    def __init__(self, d_input, heads, d_head, backend):
        self.linear = nn.Linear(d_input, heads * d_head, bias=False, backend=backend)
        self.attention = nn.Initializer.normal(0, 0.1).init((2, heads, d_head), backend)

    def forward(self, x, sources, targets):
        x = self.linear(x).reshape(len(x), *self.attention.value.shape[1:])
        as_source, as_target = ruda.einsum("nhd,shd->snh", x, self.attention.value)
        scores = nn.leaky_relu(as_source[sources] + as_target[targets], 0.2)
        weights = softmax_by_target(scores, targets, len(x))
        return x.zeros_like().at[targets].add(weights[..., None] * x[sources]).flatten(1)


class Network(Module):
    def __init__(self, backend):
        self.hidden = GraphAttention(FEATURES, 4, 8, backend)
        self.dropout, self.output = nn.Dropout(0.5), GraphAttention(32, 1, CLASSES, backend)

    def forward(self, x, *edges):
        return self.output(self.dropout(nn.elu(self.hidden(x, *edges))), *edges)


@ruda.compile
def train_step(model, optim, graph, labels):
    loss = nn.cross_entropy(model(*graph)[:LABELLED], labels[:LABELLED])
    return optim.step(0.01, model, GradientsParams.from_grads(loss.backward(), model))


def main(steps):
    ruda.seed(0)
    backend = Autodiff(NumpyBackend())
    *graph, labels = make_graph(backend)
    model, optim = Network(backend), Adam().init()
    for _ in range(steps):
        model = train_step(model, optim, graph, labels)
    accuracy = (model.valid()(*graph).argmax(-1) == labels)[LABELLED:].mean().item()
    print(f"accuracy on the nodes without a label: {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    main(parser.parse_args().steps)
