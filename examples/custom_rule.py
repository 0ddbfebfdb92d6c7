"""AdaBelief (Zhuang et al., 2020) as a rule of your own. It runs as one kernel, on CPU or GPU."""

from dataclasses import dataclass

from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.optim import ElementwiseRule, GradientsParams


@dataclass(frozen=True)
class AdaBelief(ElementwiseRule):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-16
    state_names = ("mean", "spread")

    def scalars(self, lr, time):  # plain Python, on the host
        return {"step": lr / (1 - self.beta_1**time), "unbias": 1 / (1 - self.beta_2**time)}

    def update(self, param, grad, state, scalars):  # traced once, and compiled
        state.mean = self.beta_1 * state.mean + (1 - self.beta_1) * grad
        surprise = (grad - state.mean) ** 2
        state.spread = self.beta_2 * state.spread + (1 - self.beta_2) * surprise + self.epsilon
        scale = (state.spread * scalars.unbias).sqrt() + self.epsilon
        return param - scalars.step * state.mean / scale


if __name__ == "__main__":
    backend = Autodiff(NumpyBackend())
    model, optim = nn.Linear(1, 1, backend=backend), AdaBelief().init()
    x = Tensor([[-1.0], [0.0], [1.0]], backend)
    for _ in range(300):
        loss = nn.mse_loss(model(x), 2 * x + 1)
        model = optim.step(0.05, model, GradientsParams.from_grads(loss.backward(), model))
    print(f"y = {model.weight.value.item():.2f} x + {model.bias.value.item():.2f}")
