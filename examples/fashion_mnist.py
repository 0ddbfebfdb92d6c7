"""Train an MLP on Fashion-MNIST with a plain loop."""

import argparse

import fashion_data

import ruda
from ruda import Autodiff, CupyBackend, NumpyBackend, Tensor, nn
from ruda.data import DataLoader
from ruda.optim import AdamW, CosineLr, GradientsParams
from ruda.train import accuracy


def mlp(backend):
    layers = [nn.Flatten()]
    for d_input, d_output in [(784, 256), (256, 128), (128, 100)]:
        layers += [nn.Linear(d_input, d_output, backend=backend), nn.Relu()]
    return nn.Sequential(*layers, nn.Linear(100, 10, backend=backend))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", help="save the model in this file")
    fashion_data.add_arguments(parser)
    args = parser.parse_args()

    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)
    train, test = fashion_data.load(args)
    batches = DataLoader(train, 128, shuffle=True)
    test_x, test_y = (Tensor(array, backend.inner) for array in test)

    model, optim = mlp(backend), AdamW().init()
    lr = CosineLr(2e-3, args.epochs * len(batches))
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for x, y in batches:
            loss = nn.cross_entropy(model(Tensor(x, backend)), Tensor(y, backend))
            model = optim.step(lr, model, GradientsParams.from_grads(loss.backward(), model))
            total += loss.item() * len(y)
        mean, score = total / len(train[1]), accuracy(model.valid()(test_x), test_y).item()
        print(
            f"epoch {epoch}/{args.epochs}  loss {mean:.4f}  test accuracy {score:.4f}", flush=True
        )
    if args.out:
        model.save_file(args.out)


if __name__ == "__main__":
    main()
