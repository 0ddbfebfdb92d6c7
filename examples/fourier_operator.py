"""A Fourier neural operator (Li et al., 2021) learns how a field drifts, spreads and grows.

It is trained on one grid, and then tested on one that is twice as fine.
"""

import argparse

import numpy as np

import ruda
from ruda import Autodiff, CupyBackend, Module, NumpyBackend, Tensor, nn, signal
from ruda.optim import AdamW, CosineLr, GradientsParams

MODES = 4  # the frequencies 0 to 3 of each axis have weights


class FourierLayer(Module):
    """Mixes the channels of [batch, height, width, channels] at each place and low frequency."""

    def __init__(self, channels, backend):
        shape, start = (2 * MODES - 1, MODES, channels, channels), nn.Initializer.normal(0, 0.02)
        self.re, self.im = start.init(shape, backend), start.init(shape, backend)
        self.local = nn.Linear(channels, channels, backend=backend)

    def forward(self, x):
        def mixed(part, weight):
            # The negative frequencies of the first axis lie at its end. The second has none.
            low = ruda.concat([part[:, :MODES, :MODES], part[:, 1 - MODES :, :MODES]], 1)
            y = ruda.einsum("bhwi,hwio->bhwo", low, weight.value)
            gap = Tensor.zeros((len(y), x.shape[1] - y.shape[1], *y.shape[2:]), y.backend)
            return ruda.concat([y[:, :MODES], gap, y[:, MODES:]], 1)

        re, im = signal.rfft(x, axis=(1, 2))
        re, im = mixed(re, self.re) - mixed(im, self.im), mixed(re, self.im) + mixed(im, self.re)
        return nn.gelu(signal.irfft(re, im, n=x.shape[1:3], axis=(1, 2)) + self.local(x))


def fields(count, size, random):
    """Smooth periodic fields u at times 0 and 1, where du/dt = 0.05·Δu - du/dx + sin u."""
    rows, columns = np.fft.fftfreq(size, 1 / size)[:, None], np.fft.rfftfreq(size, 1 / size)
    squares = rows**2 + columns**2
    noise = np.fft.rfft2(random.normal(size=(count, size, size)))
    u = first = np.fft.irfft2(noise * np.exp(-squares / 4)) * size / 3
    for _ in range(20):
        spectrum = np.fft.rfft2(u + 0.05 * np.sin(u))
        u = np.fft.irfft2(spectrum * np.exp(0.05 * (-0.05 * squares - 1j * columns)))
    return first[..., None], u[..., None]


@ruda.compile
def train_step(model, optim, lr, x, y):
    loss = nn.mse_loss(model(x), y)
    return optim.step(lr, model, GradientsParams.from_grads(loss.backward(), model)), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--size", type=int, default=16, help="of the grid; even, and at least 8")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()

    backend = Autodiff(CupyBackend(0) if args.backend == "cuda" else NumpyBackend())
    ruda.seed(0)
    random = np.random.RandomState(0)
    model = nn.Sequential(
        nn.Linear(1, 12, backend=backend),
        *(FourierLayer(12, backend) for _ in range(args.layers)),
        nn.Linear(12, 1, backend=backend),
    )
    optim, lr = AdamW().init(), CosineLr(0.02, args.steps)
    for step in range(args.steps):
        x, y = (Tensor(u, backend) for u in fields(8, args.size, random))
        model, loss = train_step(model, optim, lr, x, y)
        if step % 100 == 0:
            print(f"step {step:3}  loss {loss.item():.5f}", flush=True)

    for size in (args.size, 2 * args.size):
        x, y = (Tensor(u, backend.inner) for u in fields(8, size, random))
        error = (model.valid()(x) - y).norm() / y.norm()
        print(f"relative error {error:.4f} on a grid of {size} by {size}")


if __name__ == "__main__":
    main()
