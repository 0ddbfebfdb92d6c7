"""The CTC loss and its gradient, beside PyTorch: `python -m benchmarks.ctc --help`."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .harness import Worker, alternate, machine, milliseconds, print_table, serve

CASES = [  # frames, batch, classes, labels
    (50, 1, 30, 10),
    (50, 16, 30, 10),
    (200, 32, 100, 40),
    (1000, 1, 30, 200),
    (1000, 64, 30, 200),
    (50, 64, 5000, 10),
    (1000, 1, 5000, 200),
    (400, 32, 5000, 100),
]
CONTENDERS = "eager", "compiled", "PyTorch"
Step = Callable[[], tuple[Any, Any]]  # gives the loss and its gradient


def inputs(frames: int, batch: int, classes: int, labels: int) -> list[np.ndarray]:
    """The first sequence has the full lengths, and the others at least three quarters of them."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((frames, batch, classes), np.float32)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    shares = np.linspace(1, 0.75, batch)
    lengths = [(shares * most).astype(np.int64) for most in (frames, labels)]
    return [logits, rng.integers(1, classes, (batch, labels)), *lengths]


def in_ruda(arrays: list[np.ndarray], is_compiled: bool) -> Step:
    import ruda

    backend = ruda.Autodiff(ruda.NumpyBackend())
    tensors = [ruda.Tensor(x, backend) for x in arrays]

    def step(log_probs: ruda.Tensor, *rest: ruda.Tensor) -> tuple[Any, Any]:
        log_probs = log_probs.require_grad()
        loss = ruda.nn.ctc_loss(log_probs, *rest)
        return loss.detach(), log_probs.grad(loss.backward())

    function = ruda.compile(step) if is_compiled else step
    return lambda: function(*tensors)


def in_torch(arrays: list[np.ndarray]) -> Step:
    import torch

    log_probs, *rest = map(torch.tensor, arrays)
    log_probs.requires_grad_()

    def step() -> tuple[Any, Any]:
        loss = torch.nn.functional.ctc_loss(log_probs, *rest)
        return loss.detach(), torch.autograd.grad(loss, log_probs)[0]

    return step


def work(contender: str, *sizes: str) -> None:
    arrays = inputs(*map(int, sizes))
    step = in_torch(arrays) if contender == "PyTorch" else in_ruda(arrays, contender == "compiled")

    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    serve(timed, step()[0].item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rows = parser.parse_args().rounds, []
    for case in CASES:
        workers = {name: Worker(__spec__.name, [name, *case]) for name in CONTENDERS}
        losses = [worker.ready for worker in workers.values()]
        np.testing.assert_allclose(losses, losses[-1], rtol=1e-4)
        times = alternate(workers, rounds)
        row = {"frames, batch, classes, labels": ", ".join(map(str, case))}
        row |= {f"{name}, ms": milliseconds(seconds) for name, seconds in times.items()}
        row |= {f"{x} / PyTorch": f"{times[x] / times['PyTorch']:.2f}" for x in CONTENDERS[:2]}
        rows.append(row)
        for worker in workers.values():
            worker.close()
    print(machine("cpu") + "\n")
    print_table(rows)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
