"""The step of differentially private SGD (Abadi et al., 2016), on scikit-learn's digits.

Each example's gradient is clipped, and noise is added to their sum. A privacy guarantee also needs
Poisson sampling, an accountant and a secure source of noise, which are not here.
"""

import argparse

from sklearn.datasets import load_digits

import ruda
from ruda import Autodiff, Distribution, NumpyBackend, Tensor, nn
from ruda.optim import Sgd

BATCH, MOST_NORM, NOISE = 128, 1.0, 1.0


def clipped_gradient(model, x, y):
    grads = ruda.grad(lambda model: nn.cross_entropy(model(x), y))(model)
    return grads * (MOST_NORM / grads.norm().clip(min=MOST_NORM))


def private_mean(grads):
    """From gradients of [batch, ...] to one noisy mean."""
    result = ruda.optim.GradientsParams()
    for id, each in grads.items():
        noise = Tensor.random(
            each.shape[1:], Distribution.normal(0, NOISE * MOST_NORM), each.backend
        )
        result.register(id, (each.sum(0) + noise) / len(each))
    return result


@ruda.compile
def train_step(model, optim, x, y):
    grads = ruda.vmap(clipped_gradient, in_axes=(None, 0, 0))(model, x, y)
    return optim.step(1.0, model, private_mean(grads))


def main(steps):
    ruda.seed(0)
    backend, digits = Autodiff(NumpyBackend()), load_digits()
    x, y = Tensor(digits.data / 16, backend), Tensor(digits.target, backend)
    model = nn.Sequential(
        nn.Linear(64, 32, backend=backend), nn.tanh, nn.Linear(32, 10, backend=backend)
    )
    optim = Sgd().init()
    for _ in range(steps):
        rows = ruda.permutation(1500, backend)[:BATCH]
        model = train_step(model, optim, x[rows], y[rows])
    accuracy = (model.valid()(x[1500:]).argmax(-1) == y[1500:]).mean().item()
    print(f"test accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    main(parser.parse_args().steps)
