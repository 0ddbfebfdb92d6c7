"""A whole training step in ruda, PyTorch and JAX: `python -m benchmarks.training --help`.

A step takes a NumPy batch, runs forward, cross-entropy, backward and AdamW, and returns the loss
as a float; `decode` and `policy` only run forward. All start from the same weights, and a time
counts only if the losses agree.
"""

import argparse
import importlib
import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from .harness import Worker, alternate, machine, milliseconds, peak_megabytes, print_table, serve
from .workloads.specs import MAIN, PRECISIONS, SETS, SPECS

CONTENDERS = {
    "ruda eager": ("ruda", False),
    "ruda.compile": ("ruda", True),
    "PyTorch eager": ("torch", False),
    "torch.compile": ("torch", True),
    "jax.jit": ("jax", True),
}
RATIOS = "eager / PyTorch eager", "compiled / fastest peer"
# How many losses are compared, if not all four. Under so many batch norms Adam magnifies rounding:
# by the fourth step PyTorch's two memory layouts differ from each other by 0.6%.
COMPARED = {"deep": 2, "mobile": 2}
RAGGED_STEPS = 40  # in a turn. Their mean counts, since the stalls at new lengths are the cost


def work(contender: str, workload: str, weights_file: str, device: str, precision: str) -> None:
    (library, compiled), spec = CONTENDERS[contender], SPECS[workload]
    models = importlib.import_module(f"{__package__}.workloads.{library}_models")
    # Several batches, so that the model does not memorize one and reach denormal gradients.
    batches = itertools.cycle([spec.data(seed) for seed in range(8)])
    if spec.is_ragged:
        batches = map(spec.data, itertools.count())
    imported, start = peak_megabytes(), time.perf_counter()
    train = models.trainer(spec, np.load(weights_file), device, compiled, precision)
    losses = [train(*next(batches))]
    first_call = time.perf_counter() - start
    losses += [train(*next(batches)) for _ in range(3)]

    def timed() -> float:
        batch, start = next(batches), time.perf_counter()
        train(*batch)
        return time.perf_counter() - start

    ready = {"losses": losses, "first": first_call, "imported": imported}
    serve(timed, ready, mean_of=RAGGED_STEPS if spec.is_ragged else 0)


def save_weights(workload: str, path: Path) -> None:
    import ruda

    from .workloads import ruda_models

    model = ruda_models.build(SPECS[workload], ruda.NumpyBackend())
    np.savez(path, **ruda_models.pytorch_weights(model))


def measure(workload: str, contenders: list[str], args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        save_weights(workload, weights := Path(folder, "weights.npz"))

        def start(name: str) -> Worker:
            variables = ("RUDA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR") * args.cold
            caches = dict.fromkeys(variables, f"{folder}/{name.replace(' ', '')}")
            arguments = [name, workload, weights, args.device, args.precision]
            return Worker(__spec__.name, arguments, caches, waits=not args.together)

        results: dict[str, Any] = {name: {} for name in contenders}
        for name in contenders if args.cold else ():
            worker = start(name)
            results[name]["cold"] = worker.ready["first"]
            worker.turn()  # other lengths may need other kernels, and the timed run is a warm one
            worker.close()
        workers = {name: start(name) for name in contenders}
        average = statistics.mean if SPECS[workload].is_ragged else statistics.median
        for name, seconds in alternate(workers, args.rounds, average).items():
            results[name] |= workers[name].ready | {"time": seconds, "peak": workers[name].close()}
    count = COMPARED.get(SPECS[workload].kind)
    for name in contenders:
        pair = (results[x]["losses"][:count] for x in (name, contenders[0]))
        problem = f"{workload}: {name} disagrees"
        np.testing.assert_allclose(*pair, rtol=PRECISIONS[args.precision], err_msg=problem)
    return results


def peak_flops() -> float:
    """The best rate of NumPy's BLAS on a large product."""
    (left, right, out), times = np.ones((3, 2048, 2048), np.float32), []
    for _ in range(12):
        start = time.perf_counter()
        np.matmul(left, right, out=out)
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def ratios(by_name: dict[str, Any]) -> dict[str, float]:
    times, found = {name: result["time"] for name, result in by_name.items()}, {}
    if {"ruda eager", "PyTorch eager"} <= times.keys():
        found[RATIOS[0]] = times["ruda eager"] / times["PyTorch eager"]
    peers = [seconds for name, seconds in times.items() if "ruda" not in name]
    if peers and "ruda.compile" in times:
        found[RATIOS[1]] = times["ruda.compile"] / min(peers)
    return found


def report(results: dict[str, Any], rate: float | None) -> None:
    from .workloads.torch_models import flops

    rows = []
    for workload, by_name in results.items():
        times = {name: result["time"] for name, result in by_name.items()}
        row = {"step, ms": workload} | {name: milliseconds(x) for name, x in times.items()}
        if rate:
            row["floor"] = milliseconds(flops(SPECS[workload]) / rate)
        rows.append(row | {title: f"{x:.2f}" for title, x in ratios(by_name).items()})
    print_table(rows)
    cells = {
        "first call, s (cold cache)": lambda x: (
            f"{x['first']:.2f}" + (f" ({x['cold']:.1f})" if "cold" in x else "")
        ),
        "peak MB (above imports)": lambda x: f"{x['peak']:.0f} ({x['peak'] - x['imported']:.0f})",
    }
    for title, cell in cells.items():
        print_table(
            [{title: key} | {n: cell(x) for n, x in r.items()} for key, r in results.items()]
        )


def draw(results: dict[str, Any], path: str, caption: str) -> None:
    from matplotlib.figure import Figure

    names = [name for name in results if not name.endswith("-odd")]
    figure = Figure(figsize=(9, 0.33 * len(names) + 1.3), layout="constrained")
    for panel, title in zip(figure.subplots(1, 2, sharey=True), RATIOS):
        for suffix, shift, colour in (("", -0.2, "#d9480f"), ("-odd", 0.2, "#ffc9a3")):
            found = {
                at: ratios(results[x + suffix])[title]
                for at, x in enumerate(names)
                if x + suffix in results
            }
            label = "at odd sizes" if suffix else "at round sizes"
            bars = panel.barh(
                np.add([*found], shift), found.values(), 0.4, color=colour, label=label
            )
            panel.bar_label(bars, fmt="%.2f", padding=2, size=7)
        panel.axvline(1, color="#495057", linewidth=0.8)
        panel.set(
            title=title, yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6)
        )
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.supxlabel(f"Time of one step on {caption}. Below 1, ruda is faster.", size=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["main"], help=", ".join([*SETS, *SPECS]))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="of products")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="also time first calls on empty caches")
    parser.add_argument("--chart", help="an image file to draw the times in")
    parser.set_defaults(together=False)  # whether the contenders start at the same time
    args = parser.parse_args()
    if (args.device, args.precision) == ("cpu", "tf32"):
        parser.error("tf32 needs --device cuda")
    workloads = [name for given in args.workloads for name in SETS.get(given, [given])]
    if unknown := set(workloads) - set(SPECS):
        parser.error(f"unknown workload {min(unknown)}")
    is_plain = (args.device, args.precision) == ("cpu", "float32")
    has_jax = is_plain and importlib.util.find_spec("optax")
    rate = peak_flops() if is_plain else None
    print(machine(args.device) + (f", floor at {rate / 1e9:.0f} GFLOP/s\n" if rate else "\n"))
    results = {}
    for workload in workloads:
        is_in_jax = workload.removesuffix("-odd").removesuffix("-x10") in MAIN
        skipped = [] if has_jax and is_in_jax else ["jax.jit"]
        results[workload] = measure(workload, [x for x in args.only if x not in skipped], args)
    report(results, rate)
    if args.chart:
        draw(results, args.chart, machine(args.device))


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
