"""A training step on `CupyBackend` gives the CPU's weights and never makes the host wait."""

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Module, NumpyBackend, Tensor, nn
from ruda.optim import AdamW, GradientClipping, GradientsParams, ParamGroup, Sgd

TOKENS = np.random.default_rng(0).integers(0, 11, (4, 16))
TARGETS = np.array([0, 2, 1, 2])
CLIPPINGS = [None, GradientClipping.global_norm(0.1)]


class Net(Module):
    def __init__(self, backend):
        self.embedding = nn.Embedding(11, 4, backend=backend)
        self.norm = nn.LayerNorm(4, backend=backend)
        self.convolution = nn.Conv2d(4, 2, 3, padding=1, backend=backend)
        self.pool, self.dropout = nn.MaxPool2d(2), nn.Dropout(0.25)
        self.out = nn.Linear(8, 3, backend=backend)

    def forward(self, tokens):
        image = self.norm(self.embedding(tokens)).reshape(-1, 4, 4, 4).moveaxis(-1, 1)
        return self.out(self.dropout(self.pool(nn.gelu(self.convolution(image))).flatten(1)))


def gradients(model, backend):
    loss = nn.cross_entropy(model(Tensor(TOKENS, backend)), Tensor(TARGETS, backend))
    return GradientsParams.from_grads(loss.backward(), model)


def test_training_follows_the_cpu(gpu):
    def train(backend):
        ruda.seed(1)
        model, optim = Net(backend), Sgd(momentum=0.9).init(grad_clipping=CLIPPINGS[1])
        for _ in range(3):
            model = optim.step(0.5, model, gradients(model, backend))
        return [param.value.numpy() for _, param in model.named_params()]

    for ours, theirs in zip(train(Autodiff(gpu)), train(Autodiff(NumpyBackend())), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("groups", [[], [ParamGroup("*.bias", weight_decay=0)]], ids=len)
@pytest.mark.parametrize("clipping", CLIPPINGS, ids=["plain", "global_norm"])
def test_a_step_never_waits_and_updates_a_group_in_one_launch(make_gpu, counts, clipping, groups):
    backend = Autodiff(make_gpu(1))
    model, optim = Net(backend), AdamW().init(grad_clipping=clipping, groups=groups)
    counts.clear()
    model = optim.step(0.1, model, gradients(model, backend))
    assert counts["waits"] == 0
    counts.clear()
    grads = gradients(model, backend)
    assert counts["uploads"] == 2  # the tokens and the targets
    assert counts["waits"] == counts["loads"] == 0
    counts.clear()
    model = optim.step(0.05, model, grads)
    assert counts["waits"] == counts["loads"] == 0
    # A sweep is one launch and one upload, of its addresses. Clipping adds one for the norms.
    assert counts["uploads"] == (1 + len(groups)) * (1 + bool(clipping))
    assert counts["launches"] == 1 + len(groups) or clipping


def test_the_launches_of_clipping_do_not_grow_with_the_parameters(gpu, counts):
    def launches(layers):
        backend, optim = Autodiff(gpu), AdamW().init(grad_clipping=CLIPPINGS[1])
        model = nn.Sequential(*(nn.Linear(2, 2, backend=backend) for _ in range(layers)))
        for _ in range(2):
            grads = GradientsParams.from_grads(
                model(Tensor.ones((3, 2), backend)).backward(), model
            )
            counts.clear()
            model = optim.step(0.1, model, grads)
        return counts["launches"]

    assert launches(1) == launches(9)
