"""Model-agnostic meta-learning (Finn et al., 2017): weights from which one step fits a new sine."""

import argparse
import math

import ruda
from ruda import Autodiff, Distribution, NumpyBackend, Tensor, nn
from ruda.optim import Adam

TASKS, POINTS, INNER_LR = 16, 10, 0.01


def draw_tasks(backend):
    """For each task, points to adapt on and points to test on, as x and y of [2, POINTS, 1]."""

    def uniform(shape, low, high):
        return Tensor.random(shape, Distribution.uniform(low, high), backend)

    x = uniform((TASKS, 2, POINTS, 1), -5, 5)
    return x, uniform((TASKS, 1, 1, 1), 0.1, 5) * (x + uniform((TASKS, 1, 1, 1), 0, math.pi)).sin()


def error(model, x, y):
    return nn.mse_loss(model(x), y)


def error_after_a_step(model, x, y):
    grads = ruda.grad(error)(model, x[0], y[0])
    values = {p.id: p.value - INNER_LR * grads.get(p.id) for _, p in model.named_params()}
    return error(model.with_values(values), x[1], y[1])


def meta_loss(model, x, y):
    return ruda.vmap(error_after_a_step, in_axes=(None, 0, 0))(model, x, y).mean()


@ruda.compile
def train_step(model, optim, x, y):
    loss, grads = ruda.value_and_grad(meta_loss)(model, x, y)  # through the inner gradient too
    return optim.step(3e-3, model, grads), loss


def main(steps):
    ruda.seed(0)
    backend = Autodiff(NumpyBackend())
    model = nn.Sequential(
        *(nn.Linear(1, 40, backend=backend), nn.relu),
        *(nn.Linear(40, 40, backend=backend), nn.relu),
        nn.Linear(40, 1, backend=backend),
    )
    optim = Adam().init()
    for _ in range(steps):
        model, _ = train_step(model, optim, *draw_tasks(backend))
    tasks = [draw_tasks(backend) for _ in range(10)]
    before = sum(error(model, *task).item() for task in tasks) / len(tasks)
    after = sum(meta_loss(model, *task).item() for task in tasks) / len(tasks)
    print(f"error on new sines: {before:.2f} before a step, {after:.2f} after it")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    main(parser.parse_args().steps)
