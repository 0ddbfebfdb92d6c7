"""LARS (You et al., 2017) on plain tensors. It takes norms, so it is no element-wise rule."""

from dataclasses import dataclass

from ruda import Autodiff, NumpyBackend, Tensor, nn, where
from ruda.optim import CosineLr, GradientsParams, SimpleOptimizer


@dataclass(frozen=True)
class Lars(SimpleOptimizer):
    momentum: float = 0.9
    trust: float = 0.001

    def step(self, lr, tensor, grad, state):  # the state is the velocity, and None at first
        size, length = tensor.norm(), grad.norm()
        change = lr * where((size > 0) & (length > 0), self.trust * size / length, 1.0) * grad
        velocity = change if state is None else self.momentum * state + change
        return tensor - velocity, velocity


if __name__ == "__main__":
    backend = Autodiff(NumpyBackend())
    model = nn.Linear(1, 1, initializer=nn.Initializer.ones(), backend=backend)
    optim, schedule = Lars(trust=0.1).init(), CosineLr(0.03, 300)
    x = Tensor([[-1.0], [0.0], [1.0]], backend)
    for _ in range(300):
        loss = nn.mse_loss(model(x), 2 * x + 3)
        model = optim.step(schedule, model, GradientsParams.from_grads(loss.backward(), model))
    print(f"y = {model.weight.value.item():.2f} x + {model.bias.value.item():.2f}")
