"""Sharpness-aware minimization (Foret et al., 2021): the gradient at the worst point nearby."""

import ruda
from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.optim import GradientsParams, Sgd


def sharpness_aware_gradients(model, loss_of, radius):
    grads = GradientsParams.from_grads(loss_of(model).backward(), model)
    uphill = dict((grads * (radius / (grads.norm() + 1e-12))).items())
    moved = {
        x.id: x.value.detach() + uphill[x.id] for _, x in model.named_params() if x.id in uphill
    }
    nearby = model.with_values(moved)
    return GradientsParams.from_grads(loss_of(nearby).backward(), nearby)  # under the same ids


@ruda.compile
def train_step(model, optim, x, y):
    grads = sharpness_aware_gradients(model, lambda model: nn.mse_loss(model(x), y), radius=0.01)
    return optim.step(0.02, model, grads)


if __name__ == "__main__":
    backend = Autodiff(NumpyBackend())
    model, optim = nn.Linear(1, 1, backend=backend), Sgd().init()
    x = Tensor([[-1.0], [0.0], [1.0]], backend)
    for _ in range(400):
        model = train_step(model, optim, x, 2 * x + 5)
    print(f"y = {model.weight.value.item():.2f} x + {model.bias.value.item():.2f}")
