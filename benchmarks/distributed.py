"""A data-parallel step in ruda and in PyTorch on gloo: `python -m benchmarks.distributed`.

Each rank has one thread and a whole batch of its own. Every turn is a fresh job on this machine,
and a time counts only if the losses agree.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .harness import machine, milliseconds, print_table
from .training import save_weights
from .workloads.specs import EPSILON, LR, SPECS, WEIGHT_DECAY, Spec

# Each table ends with its peer.
TABLES = {
    "replicated": (
        "ruda eager",
        "ruda.compile",
        "compiled, stage 1",
        "compiled, stage 2",
        "PyTorch DDP",
    ),
    "sharded": ("eager, stage 3", "compiled, stage 3", "PyTorch FSDP"),
}
WARM_UP, TIMED = 4, 30
# The cost model's network: seconds for a message, and bytes a second.
LATENCY, BANDWIDTH = 2e-6, 12.5e9


def ruda_rank(contender: str, spec: Spec) -> tuple[int, Callable[..., float]]:
    import ruda
    from ruda.distributed import MpiCollective, replicate, shard

    from .workloads.ruda_models import build, train_step

    collective, backend = MpiCollective(), ruda.Autodiff(ruda.NumpyBackend())
    stage = int(contender.partition("stage")[2] or 0)
    model = (shard if stage == 3 else replicate)(build(spec, backend), collective)
    rule = ruda.optim.AdamW(epsilon=EPSILON, weight_decay=WEIGHT_DECAY)
    optim = rule.init(sharded=stage % 3)
    step = ruda.compile(train_step, enabled="compile" in contender)

    def train(*batch: np.ndarray) -> float:
        nonlocal model
        model, loss = step(model, optim, LR, *(ruda.Tensor(x, backend) for x in batch))
        return loss.item()

    return collective.rank, train


def torch_rank(contender: str, spec: Spec, folder: Path) -> tuple[int, Callable[..., float]]:
    import torch

    from .workloads.torch_models import build

    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    store = torch.distributed.FileStore(str(folder / f"store {os.environ['TURN']}"), size)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = build(spec, np.load(folder / "weights.npz"))
    if "FSDP" in contender:  # by blocks, as its manual advises
        from torch.distributed.fsdp import fully_shard

        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        mesh = torch.distributed.init_device_mesh("cpu", (size,))
        for part in (*getattr(model, "blocks", ()), model):
            fully_shard(part, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    settings = {"eps": EPSILON, "weight_decay": WEIGHT_DECAY, "fused": True}
    optim = torch.optim.AdamW(model.parameters(), LR, **settings)

    def train(*batch: np.ndarray) -> float:
        x, y = map(torch.from_numpy, batch)
        optim.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        optim.step()
        return loss.item()

    return rank, train


def work(contender: str, workload: str, folder: str) -> None:
    spec, is_peer = SPECS[workload], "PyTorch" in contender
    rank, train = (
        torch_rank(contender, spec, Path(folder)) if is_peer else ruda_rank(contender, spec)
    )
    batches = itertools.cycle([spec.data(8 * rank + seed) for seed in range(8)])
    losses, times = [], []
    for x, y in itertools.islice(batches, WARM_UP + TIMED):
        start = time.perf_counter()
        losses.append(train(x, y.ravel()))
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps([statistics.median(times[WARM_UP:]), losses[:WARM_UP]]), flush=True)
    if is_peer:
        sys.modules["torch"].distributed.barrier()
        os._exit(0)  # gloo sometimes aborts while Python shuts down


def mpiexec(ranks: int) -> list[str]:
    return [
        shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec",
        "-n",
        str(ranks),
    ]


def turn(contender: str, workload: str, folder: str, ranks: int, number: int) -> Any:
    command = [sys.executable, "-m", __spec__.name, "--worker", contender, workload, folder]
    environment = os.environ | dict.fromkeys(["RUDA_NUM_THREADS", "OMP_NUM_THREADS"], "1")
    if "PyTorch" in contender:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {
            "GLOO_SOCKET_IFNAME": loopback,
            "WORLD_SIZE": str(ranks),
            "TURN": str(number),
        }
        launches = [(command, environment | {"RANK": str(rank)}) for rank in range(ranks)]
    else:
        launches = [([*mpiexec(ranks), *command], environment)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen(words, env=env, **streams) for words, env in launches]
    try:
        outputs = [job.communicate(timeout=600)[0] for job in jobs]
    finally:
        for job in jobs:
            job.terminate()
    if any(job.returncode for job in jobs):
        raise RuntimeError(f"{contender} failed on {workload}")
    return json.loads(outputs[0])


def measure(workload: str, contenders: Sequence[str], ranks: int, rounds: int) -> dict[str, str]:
    peer = contenders[-1]
    with tempfile.TemporaryDirectory() as folder:
        save_weights(workload, Path(folder, "weights.npz"))
        turns = [
            {name: turn(name, workload, folder, ranks, number) for name in contenders}
            for number in range(rounds)
        ]
    for results, name in itertools.product(turns, contenders):
        pair = results[name][1], results[peer][1]
        np.testing.assert_allclose(*pair, rtol=1e-4, err_msg=f"{workload}: {name} disagrees")
    times = {name: statistics.median(x[name][0] for x in turns) for name in contenders}
    cells = {name: f"{milliseconds(x)} ({x / times[peer]:.2f})" for name, x in times.items()}
    return {f"step, ms (ratio to {peer})": workload} | cells


def cost_model(workload: str) -> dict[str, str]:
    """Arithmetic, not a measurement. The buckets are those that a step would use."""
    import ruda
    from ruda.distributed.buckets import buckets_of

    from .workloads.ruda_models import build

    values = [x.value for _, x in build(SPECS[workload], ruda.NumpyBackend()).named_params()]
    size = sum(x.size * x.dtype.itemsize for x in values)
    row = {"cost model": f"{workload}, {size / 1e6:.2f} MB"}
    for ranks in (2, 8, 64, 512):
        buckets = len(buckets_of(tuple((x.size, x.dtype) for x in values), ranks))
        doublings, sent = (ranks - 1).bit_length(), 2 * size * (ranks - 1) / ranks
        messages = 2 * doublings + buckets * (ranks - 1 + 2 * doublings)
        seconds = messages * LATENCY + sent / BANDWIDTH
        row[f"{ranks} ranks"] = f"{sent / 1e6:.2f} MB, {buckets}, {milliseconds(seconds)} ms"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "gpt"], help=", ".join(SPECS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(SPECS):
        parser.error(f"unknown workload {min(unknown)}")
    print(f"{args.ranks} ranks on {machine('cpu')}\n")
    for contenders in TABLES.values():
        print_table([measure(x, contenders, args.ranks, args.rounds) for x in args.workloads])
    print("A model, not a measurement: bytes that a rank sends in a step, buckets, and time\n")
    print_table([cost_model(workload) for workload in args.workloads])


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
