"""`optim.step` as a whole, beside PyTorch's: `python -m benchmarks.optimizer --help`.

Gradients are made, and spent buffers freed, outside the timed part on both sides. PyTorch runs
its fused form of a rule where it has one, and otherwise the faster of its other two.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .harness import Worker, alternate, machine, milliseconds, print_table, serve

LR = 1e-3
LAYOUTS = {"32 of 2^20": (32, 2**20), "300 of 4,096": (300, 4096)}
# ruda's settings, PyTorch's class and settings, and whether PyTorch has it fused.
RULES: dict[str, tuple[dict[str, Any], str | None, dict[str, Any], bool]] = {
    "AdamW": ({"weight_decay": 0.01}, "AdamW", {"eps": 1e-5}, True),
    "AdamW, global clip": ({"weight_decay": 0.01}, "AdamW", {"eps": 1e-5}, True),
    "Adam": ({}, "Adam", {"eps": 1e-5}, True),
    "Sgd": ({}, "SGD", {}, True),
    "Sgd, momentum": ({"momentum": 0.9}, "SGD", {"momentum": 0.9}, True),
    "AdaGrad": ({}, "Adagrad", {"eps": 1e-5}, True),
    "RmsProp": ({}, "RMSprop", {"eps": 1e-5, "momentum": 0.9}, False),
    "NAdam": ({}, "NAdam", {}, False),
    "RAdam": ({}, "RAdam", {}, False),
    "Adamax": ({}, "Adamax", {}, False),
    "Adadelta": ({}, "Adadelta", {}, False),
    "Lion": ({}, None, {}, False),
    "Adan": ({}, None, {}, False),
}
Step = tuple[Callable[[], float], Callable[[], Any]]  # a timed step, and the first parameter


def ruda_optimizer(rule: str) -> Any:
    from ruda import optim

    clipping = optim.GradientClipping.global_norm(1.0) if "clip" in rule else None
    return getattr(optim, rule.split(",")[0])(**RULES[rule][0]).init(grad_clipping=clipping)


def ruda_step(optimizer: Any, values: list[Any], grad: Any, device: str) -> Step:
    import ruda
    from ruda import Module, Param, Tensor, optim

    backend = ruda.Autodiff(ruda.CupyBackend() if device == "cuda" else ruda.NumpyBackend())

    class Bag(Module):
        def __init__(self) -> None:
            self.params = [Param(Tensor(value, backend)) for value in values]

    model, source = Bag(), Tensor(grad, backend)
    wait = backend.inner.synchronize

    def timed() -> float:
        nonlocal model
        grads = optim.GradientsParams()
        for param in model.params:
            grads.register(param.id, source)
        wait()
        start = time.perf_counter()
        stepped = optimizer.step(LR, model, grads)
        wait()
        seconds = time.perf_counter() - start
        model = stepped
        return seconds

    return timed, lambda: model.params[0].value.numpy()


def torch_step(rule: str, values: list[Any], grad: Any, device: str, form: str) -> Step:
    import torch

    from .torch_rules import Adan, Lion

    params = [torch.tensor(value, device=device, requires_grad=True) for value in values]
    _, name, settings, _ = RULES[rule]
    if name is None:
        optimizer = {"Lion": Lion, "Adan": Adan}[rule](params, LR, form == "foreach")
    else:
        forms = {"fused": {"fused": True}, "foreach": {"foreach": True}, "loop": {"foreach": False}}
        optimizer = getattr(torch.optim, name)(params, LR, **settings, **forms[form])
    source = torch.tensor(grad, device=device)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timed() -> float:
        for param in params:
            param.grad = source.clone()
        wait()
        start = time.perf_counter()
        if "clip" in rule:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        wait()
        return time.perf_counter() - start

    return timed, lambda: params[0].detach().cpu().numpy()


def work(form: str, rule: str, layout: str, device: str) -> None:
    (count, size), generator = LAYOUTS[layout], np.random.default_rng(0)
    value, grad = generator.standard_normal((2, size), np.float32)
    arguments = [value * 0.01] * count, grad, device
    if form == "ruda":
        timed, first = ruda_step(ruda_optimizer(rule), *arguments)
    else:
        timed, first = torch_step(rule, *arguments, form)
    for _ in range(7):  # also past the steps in which RAdam does less
        timed()
    serve(timed, (first()[:64] - value[:64] * 0.01).tolist())


def seconds_of(rule: str, layout: str, args: argparse.Namespace) -> dict[str, float]:
    forms = ["ruda", "fused"] if RULES[rule][3] else ["ruda", "foreach", "loop"]
    workers = {form: Worker(__spec__.name, [form, rule, layout, args.device]) for form in forms}
    times = alternate(workers, args.rounds)
    for worker in workers.values():
        np.testing.assert_allclose(worker.ready, workers["ruda"].ready, rtol=1e-2, atol=1e-7)
        worker.close()
    return times


def measure(rule: str, layout: str, args: argparse.Namespace) -> dict[str, str]:
    times = seconds_of(rule, layout, args)
    best = min(times.keys() - {"ruda"}, key=times.get)
    return {
        f"{layout}: ruda, ms": milliseconds(times["ruda"]),
        f"PyTorch, ms ({LAYOUTS[layout][0]})": f"{milliseconds(times[best])} {best}",
        f"ratio ({LAYOUTS[layout][0]})": f"{times['ruda'] / times[best]:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES), metavar="RULE")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(machine(args.device) + "\n")
    rows = [{"rule": rule} for rule in args.rules]
    for row in rows:
        for layout in LAYOUTS:
            row |= measure(row["rule"], layout, args)
    print_table(rows)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
