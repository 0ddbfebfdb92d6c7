"""Transforms and compiled parts, beside PyTorch: `python -m benchmarks.transforms --help`."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ruda
from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.optim import GradientsParams

from .harness import Worker, alternate, machine, milliseconds, print_table, serve
from .workloads import ruda_models
from .workloads.specs import MAIN

# Each job gives the gradient of every parameter.
JOBS = {
    "per-sample gradients of `cnn`": ("each", "cnn"),
    "per-sample gradients of `gpt`": ("each", "gpt"),
    "`grad` of `cnn`": ("grad", "cnn"),
    "`grad` of `gpt`": ("grad", "gpt"),
    "`grad` of `lstm-short`": ("grad", "lstm-short"),
    "`backward` through `tiny`": ("backward", "tiny"),
    "`backward` through `gpt`": ("backward", "gpt"),
}
CONTENDERS = ("PyTorch", "eager", "eager, on a tape", "compiled", "compiled, on a tape")


def in_ruda(contender: str, job: str, name: str) -> Callable[[], Any]:
    is_taped = contender.endswith("tape")
    backend = Autodiff(NumpyBackend()) if is_taped or job == "backward" else NumpyBackend()
    model = ruda_models.build(MAIN[name], backend)
    x, y = (Tensor(array, backend) for array in MAIN[name].data())
    is_compiled = contender.startswith("compiled")

    def loss(model: ruda.Module, x: Tensor, y: Tensor) -> Tensor:
        return nn.cross_entropy(model(x), y.flatten())

    if job == "backward":
        forward = ruda.compile(loss, enabled=is_compiled)
        return lambda: GradientsParams.from_grads(forward(model, x, y).backward(), model).items()
    function = ruda.grad(loss)
    if job == "each":
        function, x = ruda.vmap(function, (None, 0, 0)), x[:, None]
    function = ruda.compile(function, enabled=is_compiled)
    return lambda: function(model, x, y).items()


def in_torch(job: str, name: str) -> Callable[[], Any]:
    import torch

    from .workloads import torch_models

    weights = ruda_models.pytorch_weights(ruda_models.build(MAIN[name], NumpyBackend()))
    model = torch_models.build(MAIN[name], weights)
    x, y = map(torch.from_numpy, MAIN[name].data())
    params = {path: value.detach() for path, value in model.named_parameters()}

    def loss(params: Any, x: Any, y: Any) -> Any:
        logits = torch.func.functional_call(model, params, (x,))
        return torch.nn.functional.cross_entropy(logits, y.flatten())

    if job == "each":
        each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
        return lambda: each(params, x[:, None], y).items()

    def gradients() -> Any:  # which is faster than torch.func.grad
        value = torch.nn.functional.cross_entropy(model(x), y.flatten())
        return enumerate(torch.autograd.grad(value, list(model.parameters())))

    return gradients


def work(contender: str, case: str) -> None:
    is_peer = contender == "PyTorch"
    function = in_torch(*JOBS[case]) if is_peer else in_ruda(contender, *JOBS[case])

    def timed() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    serve(timed, sum(np.square(x.numpy(), dtype="float64").sum() for _, x in function()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the jobs whose names contain this")
    options, rows = parser.parse_args(), []
    for case in (case for case in JOBS if options.only in case):
        is_on_tape = JOBS[case][0] == "backward"
        names = [x for x in CONTENDERS if not is_on_tape or x not in ("eager", "compiled")]
        workers = {name: Worker(__spec__.name, [name, case]) for name in names}
        for worker in workers.values():
            np.testing.assert_allclose(worker.ready, workers["PyTorch"].ready, rtol=1e-3)
        times = alternate(workers, options.rounds)
        ratios = {x: f"{times[x] / times['PyTorch']:.2f}" if x in times else "" for x in CONTENDERS}
        rows.append({"": case} | ratios | {"PyTorch": f"{milliseconds(times['PyTorch'])} ms"})
        for worker in workers.values():
            worker.close()
    print(machine("cpu") + "\n")
    print_table(rows)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
