"""Train a CNN on Fashion-MNIST with the Learner. With --folder, stop it and run it again."""

import argparse

import fashion_data

import ruda
from ruda import Autodiff, CupyBackend, NumpyBackend, nn
from ruda.data import DataLoader
from ruda.optim import AdamW, CosineLr
from ruda.train import Learner, accuracy


def cnn(backend):
    layers = []
    for c_in, c_out in [(1, 32), (32, 64)]:
        layers += [
            nn.Conv2d(c_in, c_out, 3, padding=1, backend=backend),
            nn.Relu(),
            nn.MaxPool2d(2),
        ]
    layers += [nn.Flatten(), nn.Linear(64 * 7 * 7, 128, backend=backend), nn.Relu()]
    return nn.Sequential(*layers, nn.Linear(128, 10, backend=backend))


def classify(model, batch):
    images, labels = batch
    logits = model(images)
    return {"loss": nn.cross_entropy(logits, labels), "accuracy": accuracy(logits, labels)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--folder", help="keep checkpoints and metrics here, and resume from it")
    parser.add_argument("--plot", help="draw the curves into this image file")
    parser.add_argument("--compile", action="store_true", help="use ruda.compile")
    fashion_data.add_arguments(parser)
    args = parser.parse_args()

    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)
    train_set, test_set = fashion_data.load(args)
    train, test = DataLoader(train_set, 64, shuffle=True), DataLoader(test_set, 250)

    model, optim, lr = cnn(backend), AdamW().init(), CosineLr(2e-3, args.epochs * len(train))
    learner = Learner(model, optim, lr, classify, folder=args.folder, compile=args.compile)
    learner.fit(train, test, epochs=args.epochs)
    print(f"test accuracy {learner.history[-1]['valid_accuracy']:.4f}")
    if args.plot:
        learner.plot(args.plot)


if __name__ == "__main__":
    main()
