"""Train on scikit-learn's handwritten digits with several processes.

One machine:   mpiexec -n 2 python examples/distributed.py
Several:       mpiexec -hosts node1,node2 -ppn 8 python examples/distributed.py --backend cuda

With --folder, the same command resumes a stopped run, on any number of ranks.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import ruda
from ruda import Autodiff, CupyBackend, NumpyBackend, nn
from ruda.data import DataLoader
from ruda.distributed import MpiCollective, NcclCollective, replicate
from ruda.optim import AdamW
from ruda.train import Learner, accuracy


def loss_function(model, batch):
    pixels, labels = batch
    logits = model(pixels)
    return {"loss": nn.cross_entropy(logits, labels), "accuracy": accuracy(logits, labels)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--sharded", action="store_true", help="share out the optimizer's state")
    parser.add_argument("--folder", type=Path, help="keep checkpoints here")
    args = parser.parse_args()

    collective = NcclCollective() if args.backend == "cuda" else MpiCollective()
    device = CupyBackend(collective.local_rank) if args.backend == "cuda" else NumpyBackend()
    backend = Autodiff(device)
    ruda.seed(0)
    hidden, out = nn.Linear(64, 128, backend=backend), nn.Linear(128, 10, backend=backend)
    model = replicate(nn.Sequential(hidden, nn.relu, out), collective)

    pixels, labels = load_digits(return_X_y=True)
    is_test = np.arange(len(labels)) % 5 == 0
    batch_size = max(48 // collective.size, 1)  # of one rank
    train, test = (
        DataLoader((pixels[x] / 16, labels[x]), batch_size, shuffle=True, collective=collective)
        for x in (~is_test, is_test)
    )

    optim = AdamW(weight_decay=0.01).init(sharded=args.sharded)
    learner = Learner(model, optim, 1e-2, loss_function, folder=args.folder, collective=collective)
    learner.fit(train, epochs=args.epochs)
    score = learner.evaluate(test)["accuracy"]  # every rank takes part, and gets the same number
    if collective.rank == 0:
        print(f"test accuracy {score:.4f} on {sum(is_test)} images, {collective.size} ranks")


if __name__ == "__main__":
    main()
