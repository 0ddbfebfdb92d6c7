"""Each example's model and rule train alike compiled and eager."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import ruda
from ruda import Tensor, nn
from ruda.optim import Sgd
from tests.capture.helpers import assert_same_state, train_step
from tests.oracles import normal

TOKENS = np.arange(12).reshape(2, 6) % 7
GPT2 = {"n_embd": 8, "n_head": 2, "n_layer": 2, "vocab_size": 7, "n_positions": 6}
NEEDS = {"gpt2": ["huggingface_hub", "tokenizers"], "resnet": ["huggingface_hub", "PIL"]}


def gpt2_with_lora(example, backend):
    def drawn(values):
        return Tensor.random(values.shape, ruda.Distribution.normal(0, 0.3), values.backend)

    class Randomize(ruda.module.ModuleMapper):
        def map_float(self, param):
            return param.map(drawn)

    model = example.Gpt2(GPT2 | {"layer_norm_epsilon": 1e-5}, backend)
    return model.map(Randomize()).map(nn.Lora(2, 4, targets=["*.query"]))


def linear(example, backend):
    return nn.Linear(3, 4, backend=backend)


# The model, its input, and the name of the example's own rule.
CASES = {
    "digits": (lambda example, b: example.Mlp(b), normal(4, 64), None),
    "fashion_mnist": (lambda example, b: example.mlp(b), normal(4, 1, 28, 28), None),
    "fashion_cnn": (lambda example, b: example.cnn(b), normal(2, 1, 28, 28), None),
    "char_gpt": (lambda example, b: example.Gpt(7, 6, 8, 2, b), TOKENS, None),
    "gpt2": (gpt2_with_lora, TOKENS, None),
    "resnet": (lambda example, b: example.ResNet18(b), normal(2, 3, 64, 64), None),
    "custom_rule": (linear, normal(4, 3), "AdaBelief"),
    "tensor_rule": (linear, normal(4, 3), "Lars"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_two_steps_agree(backend64, name, monkeypatch):
    for needed in NEEDS.get(name, []):
        pytest.importorskip(needed)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    (build, data, rule), example, models = CASES[name], importlib.import_module(name), []
    x = Tensor(data, backend64)
    y = Tensor(data if data is TOKENS else np.arange(len(data)), backend64)
    for enabled in (True, False):
        ruda.seed(0)
        first = model = build(example, backend64)
        optim = (getattr(example, rule) if rule else Sgd)().init()
        step = ruda.compile(train_step, enabled=enabled)
        for _ in range(2):
            model, _ = step(model, optim, 0.01, x, y)
        models.append(model)
    assert_same_state(*models, tolerance=1e-9)
    before, after = first.into_record(), model.into_record()
    assert any(np.abs(after[path] - before[path]).max() > 1e-7 for path in after)
