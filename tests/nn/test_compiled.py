"""Layers give the same results inside `ruda.compile`."""

import re

import numpy as np

import ruda
from ruda import Tensor, nn
from ruda.module import checkpoint
from ruda.optim import GradientsParams, Sgd
from tests.oracles import assert_close, normal


def test_training_with_checkpoints_and_dropout(backend):
    def step(model, optim, x, targets):
        logits = checkpoint(model, x)
        loss = nn.cross_entropy(logits, targets, weights=[1, 2], ignore_index=9)
        return optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model)), loss

    start, outcomes = nn.Sequential(nn.BatchNorm(2, backend=backend), nn.Dropout(0.3)), []
    batch = Tensor(normal(4, 2), backend), Tensor([0, 1, 1, 9], backend)
    for function in (step, ruda.compile(step)):
        ruda.seed(1)
        model, optim = start, Sgd().init()
        for _ in range(3):
            model, loss = function(model, optim, *batch)
        outcomes.append([loss, *model.into_record().values()])
    for pair in zip(*outcomes, strict=True):
        assert_close(*pair)


def test_a_plan_does_not_keep_checkpointed_activations(backend):
    def block(layer, x):
        return layer(layer(layer(layer(x))))

    def buffer_bytes(wrap):
        @ruda.compile
        def gradient(layer, x):
            for _ in range(8):
                x = wrap(block, layer, x)
            return layer.weight.value.grad(x.backward())

        gradient(nn.Linear(4, 4, False, backend=backend), Tensor(normal(200, 4), backend))
        return int(re.findall(r"([\d,]+) bytes", gradient.explain())[0].replace(",", ""))

    assert buffer_bytes(checkpoint) < buffer_bytes(lambda function, *args: function(*args)) / 2


def test_every_token_replays_one_trace(device):
    layer = nn.MultiHeadAttention(2, 1, rotary=nn.RotaryEncoding(2), backend=device)
    x, outputs = normal(1, 4, 2), []

    @ruda.compile
    def step(layer, x, cache):
        return layer.forward_cached(x, cache)

    cache = layer.new_cache(1, 4)
    for token in np.split(x, 4, 1):
        y, cache = step(layer, Tensor(token, device), cache)
        outputs.append(y)
    assert_close(ruda.concat(outputs, 1), layer(Tensor(x, device), causal=True))
    assert step.traces == 1
