"""Whether small state trains as well: `python -m benchmarks.small_state_quality TEXT_FILE`.

The models and settings are those of `examples/fashion_mnist.py` and `examples/char_gpt.py`. A seed
gives each form of state the same first weights, batches and dropout masks.
"""

import argparse
import importlib
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ruda
from ruda import Autodiff, NumpyBackend, nn
from ruda.data import DataLoader
from ruda.optim import AdamW, CosineLr, GradientClipping
from ruda.train import Learner, accuracy

from .harness import print_table

BACKEND, CONTEXT = Autodiff(NumpyBackend()), 64


def example(name: str) -> Any:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    return importlib.import_module(name)


def fashion_accuracy(data: Any, state_dtype: str | None) -> float:
    def loss(model: Any, batch: Any) -> dict[str, Any]:
        logits = model(batch[0])
        return {"loss": nn.cross_entropy(logits, batch[1]), "accuracy": accuracy(logits, batch[1])}

    model, train = example("fashion_mnist").mlp(BACKEND), DataLoader(data[0], 128, shuffle=True)
    optim, lr = AdamW().init(state_dtype=state_dtype), CosineLr(2e-3, 10 * len(train))
    learner = Learner(model, optim, lr, loss, quiet=True, compile=True)
    learner.fit(train, epochs=10)
    return learner.evaluate(DataLoader(data[1], 1000))["accuracy"]


def gpt_loss(tokens: Any, state_dtype: str | None) -> float:
    gpt, parts = example("char_gpt"), np.split(tokens, [len(tokens) - len(tokens) // 10])
    train, valid = (sliding_window_view(x, CONTEXT + 1) for x in parts)
    loader = DataLoader(train[:: CONTEXT // 4], 16, shuffle=True)
    model, steps = gpt.Gpt(int(tokens.max()) + 1, CONTEXT, 128, 4, BACKEND), 2 * len(loader)
    clipping, lr = GradientClipping.global_norm(1.0), CosineLr(3e-3, steps).with_warmup(steps // 20)
    optim = AdamW(weight_decay=0.1).init(grad_clipping=clipping, state_dtype=state_dtype)
    learner = Learner(model, optim, lr, gpt.next_letter_loss, quiet=True, compile=True)
    learner.fit(loader, epochs=2)
    return learner.evaluate(DataLoader(valid[::CONTEXT], 16))["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="of which the first 200,000 bytes are used")
    parser.add_argument("--seeds", type=int, default=3)
    example("fashion_data").add_arguments(parser)
    args = parser.parse_args()
    tokens = np.unique(list(args.text.read_bytes()[:200_000]), return_inverse=True)[1]
    tasks = {
        "Fashion-MNIST, test accuracy": (fashion_accuracy, example("fashion_data").load(args)),
        "character GPT, validation loss": (gpt_loss, tokens),
    }
    rows = []
    for state_dtype in (None, "bfloat16", "int8"):
        rows.append(row := {"state": state_dtype or "float32"})
        for name, (train, data) in tasks.items():
            scores = []
            for seed in range(args.seeds):
                ruda.seed(seed)
                scores.append(train(data, state_dtype))
            row[name] = f"{statistics.mean(scores):.4f} ({', '.join(f'{x:.4f}' for x in scores)})"
    print_table(rows)


if __name__ == "__main__":
    main()
