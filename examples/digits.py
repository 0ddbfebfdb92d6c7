"""Train a small network on scikit-learn's handwritten digits, save it, reload it and test it."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import ruda
from ruda import Autodiff, CupyBackend, Module, NumpyBackend, Tensor, nn
from ruda.data import DataLoader
from ruda.optim import AdamW, CosineLr, GradientClipping, GradientsParams
from ruda.train import accuracy


class Mlp(Module):
    def __init__(self, backend):
        self.hidden = nn.Linear(64, 128, backend=backend)
        self.out = nn.Linear(128, 10, backend=backend)

    def forward(self, x):
        return self.out(nn.relu(self.hidden(x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", type=Path, help="keep the model in this file")
    args = parser.parse_args()

    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)
    pixels, labels = load_digits(return_X_y=True)
    is_test = np.arange(len(labels)) % 5 == 0
    is_train = ~is_test
    batches = DataLoader((pixels[is_train] / 16, labels[is_train]), 32, shuffle=True)

    model = Mlp(backend)
    optim = AdamW(weight_decay=0.01).init(grad_clipping=GradientClipping.global_norm(1.0))
    lr = CosineLr(1e-2, args.epochs * len(batches))
    print(f"training {model.num_params():,} parameters on {sum(is_train):,} images", flush=True)
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for x, y in batches:
            loss = nn.cross_entropy(model(Tensor(x, backend)), Tensor(y, backend))
            grads = GradientsParams.from_grads(loss.backward(), model)
            model = optim.step(lr, model, grads)
            total += loss.item() * len(y)
        print(f"epoch {epoch:2}/{args.epochs}  loss {total / sum(is_train):.4f}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        path = args.out or Path(folder, "digits.ruda")
        model.save_file(path)
        reloaded = Mlp(backend).load_file(path).valid()
        print(f"saved and reloaded {path.name} ({path.stat().st_size:,} bytes)")
    logits = reloaded(Tensor(pixels[is_test] / 16, backend.inner))
    score = accuracy(logits, Tensor(labels[is_test], backend.inner)).item()
    print(f"test accuracy {score:.4f} on {sum(is_test)} images")


if __name__ == "__main__":
    main()
