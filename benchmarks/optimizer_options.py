"""What `init`'s options cost: `python -m benchmarks.optimizer_options --help`.

small: the step of AdamW with small state, or inside Lookahead, beside the plain float32 step.
sparse: a lookup, its backward pass and Adam's step on a table, beside PyTorch's SparseAdam.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .harness import Worker, alternate, machine, milliseconds, print_table, serve
from .optimizer import LAYOUTS, LR, ruda_step

FORMS = ("float32", "bfloat16", "int8", "Lookahead")
WIDTH, LOOKUPS, EPSILON = 64, 4096, 1e-12  # the two differ in where epsilon stands
HEIGHTS = (100_000, 1_000_000, 4_000_000)
SPARSE = ("ruda, donated", "ruda, not donated", "SparseAdam")
Timed = Callable[[], tuple[float, float]]  # the seconds of all the work, and of the step alone


def small_work(form: str, layout: str) -> None:
    from ruda import optim

    (count, size), generator = LAYOUTS[layout], np.random.default_rng(0)
    value, grad = generator.standard_normal((2, size), np.float32)
    rule = optim.Lookahead(optim.AdamW()) if form == "Lookahead" else optim.AdamW()
    optimizer = rule.init(state_dtype=form if form in ("bfloat16", "int8") else None)
    timed, _ = ruda_step(optimizer, [value * 0.01] * count, grad, "cpu")
    for _ in range(3):
        timed()
    states = [record.state for record in optimizer.to_record().values()]
    serve(
        timed, sum(x.size * x.dtype.itemsize for x in optim.base.tensors_in(states)) / count / size
    )


def small(rounds: int) -> None:
    rows = {form: {"AdamW": form} for form in FORMS}
    for layout in LAYOUTS:
        workers = {form: Worker(__spec__.name, ["small", form, layout]) for form in FORMS}
        times = alternate(workers, rounds)
        for form, worker in workers.items():
            rows[form]["bytes of state a parameter"] = f"{worker.ready:.2f}"
            ratio = times[form] / times["float32"]
            rows[form][f"{layout}, ms"] = f"{milliseconds(times[form])} ({ratio:.2f})"
            worker.close()
    print_table(list(rows.values()))


def ruda_table(
    table: Any, batches: Any, target: Any, donate: bool
) -> tuple[Timed, Callable[[], Any]]:
    import ruda
    from ruda import Tensor, nn, optim

    backend = ruda.Autodiff(ruda.NumpyBackend())
    model = nn.Embedding(1, WIDTH, sparse=True, backend=backend)
    model = model.replace(weight=ruda.Param(Tensor(table, backend)))
    optimizer, wanted = optim.Adam(epsilon=EPSILON).init(donate=donate), Tensor(target, backend)

    def timed() -> tuple[float, float]:
        nonlocal model
        indices = Tensor(next(batches), backend)
        start = time.perf_counter()
        loss = ((model(indices) - wanted) ** 2).sum()
        grads = optim.GradientsParams.from_grads(loss.backward(), model)
        middle = time.perf_counter()
        model = optimizer.step(LR, model, grads)
        return (end := time.perf_counter()) - start, end - middle

    return timed, lambda: model.weight.value.numpy()


def torch_table(table: Any, batches: Any, target: Any) -> tuple[Timed, Callable[[], Any]]:
    import torch

    model = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    optimizer, wanted = (
        torch.optim.SparseAdam(model.parameters(), LR, eps=EPSILON),
        torch.tensor(target),
    )

    def timed() -> tuple[float, float]:
        indices = torch.from_numpy(next(batches))
        optimizer.zero_grad()
        start = time.perf_counter()
        ((model(indices) - wanted) ** 2).sum().backward()
        middle = time.perf_counter()
        optimizer.step()
        return (end := time.perf_counter()) - start, end - middle

    return timed, lambda: model.weight.detach().numpy()


def sparse_work(contender: str, height: str, part: str) -> None:
    generator = np.random.default_rng(0)
    table, target = (
        generator.standard_normal((n, WIDTH), np.float32) for n in (int(height), LOOKUPS)
    )
    batches = (generator.integers(len(table), size=LOOKUPS) for _ in iter(int, 1))
    if contender == "SparseAdam":
        timed, weights = torch_table(table, batches, target)
    else:
        timed, weights = ruda_table(table, batches, target, donate=contender == "ruda, donated")
    for _ in range(10):
        timed()
    moved = np.abs(weights()[:20_000] - table[:20_000]).max(1)
    serve(lambda: timed()[part == "step"], moved.tolist())


def sparse(rounds: int) -> None:
    rows = []
    for height, part in ((height, part) for part in ("whole", "step") for height in HEIGHTS):
        workers = {name: Worker(__spec__.name, ["sparse", name, height, part]) for name in SPARSE}
        times = alternate(workers, rounds)
        for worker in workers.values():
            np.testing.assert_allclose(worker.ready, workers["SparseAdam"].ready, atol=1e-5)
            worker.close()
        cells = {k: f"{milliseconds(x)} ({x / times['SparseAdam']:.2f})" for k, x in times.items()}
        rows.append({"rows": f"{height:,}", "timed": part} | cells)
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["small", "sparse"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(machine("cpu") + "\n")
    {"small": small, "sparse": sparse}[args.table](args.rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        {"small": small_work, "sparse": sparse_work}[sys.argv[2]](*sys.argv[3:])
    else:
        main()
