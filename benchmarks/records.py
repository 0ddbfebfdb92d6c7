"""Saving and loading a module: ruda's format against torch.save and torch.load.

    python benchmarks/records.py [--megabytes 100 1000] [--rounds 5] [--folder DIR]

Every measurement runs in a fresh process, and the frameworks take turns. A save includes the sync
to disk. A load reads from the page cache. Linux only: memory is read from /proc.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TENSOR_SHAPE = (1000, 1000)  # 4 MB of float32
FRAMEWORKS = ("ruda", "torch", "raw")


def ruda_functions(weights):
    from ruda.record import MsgpackRecorder

    params = {
        path: {"id": f"{index:012}0", "value": value}
        for index, (path, value) in enumerate(weights.items())
    }
    tree = {"kind": "module", "layout": "ruda", "params": params, "ties": {}}
    recorder = MsgpackRecorder()

    def load(path):
        return [param["value"] for param in recorder.load(path)["params"].values()]

    return lambda path: recorder.save(tree, path), load


def torch_functions(weights):
    import torch

    state = {path: torch.from_numpy(value) for path, value in weights.items()}

    def save(path):
        torch.save(state, path)
        sync(path)

    return save, lambda path: [value.numpy() for value in torch.load(path).values()]


def raw_functions(weights):
    """The bare bytes, to show what the disk allows."""

    def save(path):
        with open(path, "wb") as file:
            file.writelines(weights.values())
        sync(path)

    def load(path):
        values = [np.empty_like(value) for value in weights.values()]
        with open(path, "rb") as file:
            for value in values:
                file.readinto(value)
        return values

    return save, load


def sync(path):
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(framework, megabytes, folder):
    functions = {"ruda": ruda_functions, "torch": torch_functions, "raw": raw_functions}[framework]
    random = np.random.default_rng(0)
    weights = {
        f"layers.{index}.weight": random.random(TENSOR_SHAPE, np.float32)
        for index in range(max(1, megabytes // 4))
    }
    save, load = functions({"warm_up": np.ones(4, np.float32)})
    save(folder / "warm_up")
    load(folder / "warm_up")

    save, load = functions(weights)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of peak memory
    before = memory("VmRSS")
    start = time.perf_counter()
    save(folder / "record")
    saved = time.perf_counter()
    extra = memory("VmHWM") - before
    start_load = time.perf_counter()
    loaded = load(folder / "record")
    end = time.perf_counter()
    if not all(np.array_equal(*pair) for pair in zip(loaded, weights.values(), strict=True)):
        raise SystemExit(f"{framework} did not load what it saved")
    return {"save": saved - start, "load": end - start_load, "extra": extra}


def measure_in_new_process(framework, megabytes, folder):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.sync()  # so that no run pays for the writes and deletions of the one before
        arguments = ["--worker", framework, "--megabytes", str(megabytes), "--folder", scratch]
        return json.loads(subprocess.check_output([sys.executable, __file__, *arguments]))


def report(megabytes, runs):
    def median(framework, key):
        return statistics.median(run[key] for run in runs[framework])

    for framework in FRAMEWORKS:
        cells = [f"{megabytes} MB", framework]
        for key in ("save", "load"):
            times = [1000 * run[key] for run in runs[framework]]
            middle = statistics.median(times)
            cells.append(f"{middle:.0f} ({min(times):.0f} to {max(times):.0f})")
            cells.append(f"{median(framework, key) / median('torch', key):.2f}")
        cells.append(f"{max(run['extra'] for run in runs[framework]) / 1e6:.1f}")
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--worker", choices=FRAMEWORKS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options.worker, options.megabytes[0], options.folder)))
        return
    print("| Size | Format | Save, ms | vs torch | Load, ms | vs torch | Extra MB to save |")
    print("|---|---|---|---|---|---|---|")
    for megabytes in options.megabytes:
        runs = {framework: [] for framework in FRAMEWORKS}
        for turn in range(options.rounds):
            for framework in FRAMEWORKS[:: -1 if turn % 2 else 1]:
                runs[framework].append(measure_in_new_process(framework, megabytes, options.folder))
        report(megabytes, runs)


if __name__ == "__main__":
    main()
