"""The examples' models in onnxruntime. Run with `-m slow -s` to see the differences."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from tests.examples.test_pretrained import example
from tests.export.helpers import Exported
from tests.oracles import normal


def test_the_cnn(backend, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    model = importlib.import_module("fashion_cnn").cnn(backend)
    exported = Exported(tmp_path, model, backend, [normal(1, 1, 28, 28)], {0: {0: "batch"}})
    stage, dense = ["Conv", "Relu", "MaxPool"], ["Reshape", "Gemm", "Relu", "Gemm", "Identity"]
    assert exported.operators == stage * 2 + dense
    print(f"CNN: largest difference {exported.check(normal(5, 1, 28, 28)):.1e}")


@pytest.mark.slow
def test_resnet(device, tmp_path):
    model = example("resnet", "PIL").load(device)
    axes = {0: {0: "batch", 2: "height", 3: "width"}}
    exported = Exported(tmp_path, model, device, [normal(1, 3, 224, 224)], axes)
    for shape in [(3, 3, 224, 224), (2, 3, 97, 160), (1, 3, 32, 17)]:
        print(f"ResNet: largest difference {exported.check(normal(*shape), tolerance=1e-3):.1e}")


@pytest.mark.slow
def test_gpt2(backend, tmp_path):
    gpt2 = example("gpt2", "tokenizers")
    ids, axes = np.array(gpt2.load_tokenizer().encode(gpt2.TEXT).ids), {0: {0: "batch", 1: "seq"}}
    exported = Exported(tmp_path, gpt2.load(backend), backend, [ids[None, :8]], axes)
    assert exported.operators.count("Attention") == 6
    assert exported.path.stat().st_size < 1.01 * 4 * exported.module.num_params()
    for batch, seq in [(1, 1), (3, 17), (1, 300)]:
        difference = exported.check(ids[: batch * seq].reshape(batch, seq), tolerance=1e-3)
        print(f"GPT-2: largest difference {difference:.1e}")
