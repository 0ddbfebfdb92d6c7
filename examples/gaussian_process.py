"""Fit a Gaussian process to noisy samples of a curve by its marginal likelihood, and predict."""

import argparse
import math

import numpy as np

from ruda import Autodiff, CupyBackend, Module, NumpyBackend, Param, Tensor, linalg
from ruda.optim import Adam, GradientsParams


class GaussianProcess(Module):
    """A squared-exponential kernel, and Gaussian noise. Logarithms keep the settings positive."""

    def __init__(self, backend):
        self.log_length = Param(Tensor(0.0, backend))
        self.log_amplitude = Param(Tensor(0.0, backend))
        self.log_noise = Param(Tensor(0.0, backend))

    def kernel(self, a, b):
        distances = (a[:, None] - b) / self.log_length.value.exp()
        return (2 * self.log_amplitude.value - distances**2 / 2).exp()

    def factor(self, x):
        noise = (2 * self.log_noise.value).exp() * Tensor.eye(len(x), x.backend)
        return linalg.cholesky(self.kernel(x, x) + noise)

    def forward(self, x, y):
        """The negative log marginal likelihood of each sample."""
        factor = self.factor(x)
        fit = y @ linalg.cholesky_solve(factor, y) / 2
        return (fit + linalg.diagonal(factor).log().sum()) / len(x) + math.log(2 * math.pi) / 2

    def predict(self, x, y, places):
        """The mean and the standard deviation of the curve at new places."""
        factor, between = self.factor(x), self.kernel(x, places)
        explained = (linalg.solve_triangular(factor, between, upper=False) ** 2).sum(0)
        variance = (2 * self.log_amplitude.value).exp() - explained
        return linalg.cholesky_solve(factor, y) @ between, variance.clip(min=0).sqrt()


def curve(x):
    return np.sin(3 * x) + x / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()

    # A kernel matrix is nearly singular, so float64 is worth its cost.
    device = (CupyBackend if args.backend == "cuda" else NumpyBackend)(0, float_dtype="float64")
    backend, random = Autodiff(device), np.random.RandomState(0)
    inputs = random.uniform(-3, 3, args.samples)
    x, y = (
        Tensor(inputs, device),
        Tensor(curve(inputs) + random.normal(0, 0.1, len(inputs)), device),
    )

    model, optim = GaussianProcess(backend), Adam(beta_2=0.9).init()
    for step in range(args.steps):
        loss = model(x, y)
        grads = GradientsParams.from_grads(loss.backward(), model)
        model = optim.step(0.2 * (1 - step / args.steps), model, grads)
        if step % 25 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    length, noise = model.log_length.value.exp(), model.log_noise.value.exp()
    print(f"length scale {length:.3f}, noise {noise:.3f} where the truth is 0.1")

    places = np.linspace(-3, 3, 100)
    mean, deviation = model.valid().predict(x, y, Tensor(places, device))
    errors = (mean - curve(places)).abs()
    print(f"mean error {errors.mean():.4f}; {(errors < 2 * deviation).mean():.0%} within 2 sigma")


if __name__ == "__main__":
    main()
