"""Whole programs on the public API, each held to an answer that is known in closed form."""

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Distribution, Module, Tensor, nn
from ruda.optim import LBFGS, Adam, CosineLr, GradientsParams, Sgd

eager_and_compiled = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def mlp(d_input, d_output, backend):
    return nn.Sequential(
        nn.Linear(d_input, 12, backend=backend), nn.tanh, nn.Linear(12, d_output, backend=backend)
    )


def noise(shape, backend):
    return Tensor.random(shape, Distribution.normal(), backend)


def descend(model, optim, lr, loss):
    return optim.step(lr, model, GradientsParams.from_grads(loss.backward(), model))


class Vae(Module):
    """One latent variable, and Gaussian observations of deviation SIGMA."""

    SIGMA = 0.5

    def __init__(self, backend):
        self.encoder = mlp(3, 2, backend)
        self.decoder = nn.Linear(1, 3, backend=backend)

    def forward(self, x):
        mean, log_variance = self.encoder(x).split(2, axis=1)
        latent = mean + (log_variance / 2).exp() * noise(mean.shape, x.backend)
        error = nn.mse_loss(self.decoder(latent), x, reduction="sum") / (2 * self.SIGMA**2)
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + divergence) / len(x)


@eager_and_compiled
def test_a_vae_recovers_the_model_that_made_its_data(backend, compiled):
    def train(model, optim, lr, x):
        return descend(model, optim, lr, model(x))

    step, rng = ruda.compile(train, enabled=compiled), np.random.default_rng(0)
    direction = np.array([[1.0, -1.0, 0.5]])
    model, optim, lr = Vae(backend), Adam().init(), CosineLr(0.05, 300)
    for _ in range(300):
        x = rng.normal(size=(64, 1)) @ direction + rng.normal(0, Vae.SIGMA, (64, 3))
        model = step(model, optim, lr, Tensor(x, backend))

    learned = model.decoder.weight.value.numpy()
    np.testing.assert_allclose(learned * np.sign(learned[0, 0]), direction, atol=0.1)
    variance = model.valid().encoder(Tensor(x, backend.inner))[:, 1].exp().mean().item()
    assert variance == pytest.approx(1 / (1 + (direction**2).sum() / Vae.SIGMA**2), rel=0.2)


@eager_and_compiled
def test_a_gan_learns_a_gaussian(backend, compiled):
    def judged(critic, samples, label):
        logits = critic(samples)
        return nn.binary_cross_entropy_with_logits(logits, logits.full_like(label))

    def train(generator, critic, optims, lr, real):
        fake = generator(noise(real.shape, real.backend))
        loss = judged(critic, real, 1) + judged(critic, fake.detach(), 0)
        critic = descend(critic, optims[1], 4 * lr, loss)
        return descend(generator, optims[0], lr, judged(critic, fake, 1)), critic

    step = ruda.compile(train, enabled=compiled)
    generator, critic = nn.Linear(1, 1, backend=backend), mlp(1, 1, backend)
    optims, lr = [Adam(beta_1=0.5).init() for _ in range(2)], CosineLr(0.02, 400)
    for real in np.random.default_rng(0).normal(2, 0.5, (400, 64, 1)):
        generator, critic = step(generator, critic, optims, lr.step(), Tensor(real, backend))

    assert generator.bias.value.item() == pytest.approx(2, abs=0.1)
    assert abs(generator.weight.value.item()) == pytest.approx(0.5, abs=0.1)


def test_a_physics_informed_network_solves_an_oscillator(backend64):
    """u'' = -u with u(0) = 0 and u'(0) = 1 is the sine. The weights' gradient is of third order."""
    times = np.linspace(0, np.pi, 20)[:, None]

    def residual(model):
        t = Tensor(times, Autodiff(Autodiff(backend64))).require_grad()
        u = model(t)
        slope = t.grad(u.backward())
        curvature = t.grad(slope.backward())
        u, slope = u.inner().inner(), slope.inner()
        return ((curvature + u) ** 2).mean() + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2

    lbfgs = LBFGS(max_iter=60, line_search="strong_wolfe")
    model, _ = lbfgs.step(1.0, mlp(1, 1, backend64), residual)

    between = (times[1:] + times[:-1]) / 2
    np.testing.assert_allclose(model(Tensor(between, backend64)), np.sin(between), atol=0.01)


@eager_and_compiled
def test_a_gradient_penalty_reaches_the_weights(backend, compiled):
    """On x = 1 the loss w + (w - 1)² is least at w = 1/2."""

    def train(model, optim, x, lower=Tensor.inner):
        x = Tensor.from_inner(x).require_grad()
        score = model(x)
        slope = x.grad(score.backward(keep_tape=True))
        return descend(model, optim, 0.5, lower(score) + (slope - 1) ** 2)

    step, optim = ruda.compile(train, enabled=compiled), Sgd().init()
    model, x = nn.Linear(1, 1, bias=False, backend=backend), Tensor([[1.0]], backend)
    assert step(model, optim, x).weight.value.item() == pytest.approx(0.5)
    with pytest.raises(ValueError, match="from_grads"):
        step(model, optim, x, lower=lambda score: score)
