"""The resident memory of a rank in each stage of ZeRO: `python -m benchmarks.sharded_memory`.

The model is a deep MLP with AdamW and a small batch, so nearly all memory is weights, gradients and
state. Figures are the largest over the ranks, above what the imports and kernels take, in units of
the weights' size. This reads /proc, and so needs Linux.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from .distributed import mpiexec
from .harness import machine, peak_megabytes, print_table

LAYERS, WIDTH = 32, 1024
STAGES = ("0", "1", "2", "3", "3, compiled")


def resident_megabytes() -> float:
    """What is resident now, once the pool is idle. The peak starts again from there."""
    time.sleep(4)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_megabytes()


def work(name: str) -> None:
    import ruda
    from ruda import Tensor, nn
    from ruda.distributed import MpiCollective, replicate, shard

    from .workloads.ruda_models import train_step

    collective, backend, stage = MpiCollective(), ruda.Autodiff(ruda.NumpyBackend()), int(name[0])
    batch = Tensor.ones((8, WIDTH), backend), Tensor.arange(8, backend)

    def trained(layers: int) -> tuple[float, float, int]:
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, backend=backend) for _ in range(layers)))
        model = (shard if stage == 3 else replicate)(model, collective)
        optim = ruda.optim.AdamW().init(sharded=stage % 3)
        step = ruda.compile(train_step, enabled="compiled" in name)
        resident_megabytes()
        for _ in range(6):
            model, _ = step(model, optim, 1e-3, *batch)
        return peak_megabytes(), resident_megabytes(), model.num_params()

    trained(2)
    base, (peak, stays, count) = resident_megabytes(), trained(LAYERS)
    found = collective.all_gather_object([(x - base) / (count * 4 / 1024e3) for x in (stays, peak)])
    if collective.rank == 0:
        print(json.dumps([max(column) for column in zip(*found)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    args = parser.parse_args()
    print(machine("cpu") + "\n")
    rows = [{"stage": stage} for stage in STAGES]
    for row in rows:
        for ranks in args.ranks:
            command = [
                *mpiexec(ranks),
                sys.executable,
                "-m",
                __spec__.name,
                "--worker",
                row["stage"],
            ]
            stays, peak = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
            row[f"{ranks} ranks: between steps, peak"] = f"{stays:.2f}, {peak:.2f}"
    print_table(rows)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
