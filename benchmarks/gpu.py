"""The GPU's benchmarks in one command, the most important first: `python -m benchmarks.gpu`.

Each job prints its row when it ends. One that fails does not stop the others, and those for which
no time is left are listed. PyTorch runs eagerly, with the same precision of products.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time

from . import optimizer, training
from .harness import machine, milliseconds, print_row
from .workloads.specs import PRECISIONS

CONTENDERS = ["ruda eager", "ruda.compile", "PyTorch eager"]
COLUMNS = ["work", "products", *(f"{x}, ms" for x in CONTENDERS), "eager ratio", "compiled ratio"]
FIRST = ["gpt-large", "mlp-large", "cnn-large"]
LATER = ["gpt", "long-large", "mobile-large", "resnet", "lstm", "vocabulary", "tiny", "table"]
UPDATE = "AdamW"  # the optimizer's step alone
LONGEST_JOB = 150  # seconds, so that one that hangs leaves time for others
PROBE_GPU = ", ruda; ruda.CupyBackend(); torch.cuda.init()"
JOBS = [
    *((name, precision) for name in FIRST for precision in ("bfloat16", "float32")),
    (UPDATE, "float32"),
    *((name, "tf32") for name in FIRST),
    *((name, precision) for precision in ("bfloat16", "float32", "tf32") for name in LATER),
]


def seconds_of(name: str, precision: str, device: str) -> dict[str, float]:
    args = argparse.Namespace(
        device=device, precision=precision, rounds=3, cold=False, together=True
    )
    if name == UPDATE:
        times = optimizer.seconds_of(name, next(iter(optimizer.LAYOUTS)), args)
        return {"ruda eager": times["ruda"], "PyTorch eager": times["fused"]}
    results = training.measure(name, CONTENDERS, args)
    return {contender: result["time"] for contender, result in results.items()}


def run(name: str, precision: str, device: str, limit: float) -> list[str]:
    """The cells of a row. The job has a process group, so that its workers end with it."""
    command = [sys.executable, "-m", __spec__.name, "--job", name, precision, device]
    folder = tempfile.TemporaryDirectory()  # a job that is killed cannot remove its own files
    variables = os.environ | {"TMPDIR": folder.name}
    job = subprocess.Popen(command, stdout=subprocess.PIPE, env=variables, start_new_session=True)
    with folder, job:
        try:
            output, _ = job.communicate(timeout=limit)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    times = json.loads(output)
    cells = [milliseconds(times[x]) if x in times else "" for x in CONTENDERS]
    peer = times["PyTorch eager"]
    return cells + [f"{times[x] / peer:.3g}" if x in times else "" for x in CONTENDERS[:2]]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(dict.fromkeys(name for name, _ in JOBS))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--minutes", type=float, default=9, help="for all jobs; default: 9")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a trial")
    args = parser.parse_args(arguments)
    deadline, failed, left, has_rows = time.monotonic() + args.minutes * 60, [], [], False
    # In a process of its own, so that this one holds no memory on the GPU.
    probe = "import torch" + PROBE_GPU * (args.device == "cuda")
    found = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if found.returncode:
        parser.exit(1, "".join(found.stderr.splitlines(keepends=True)[-1:]))
    print(machine(args.device) + "\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    for name, precision in JOBS:
        is_possible = (args.device, precision) != ("cpu", "tf32")
        if name not in args.only or precision not in args.precisions or not is_possible:
            continue
        if (limit := deadline - time.monotonic()) <= 0:
            left.append(f"{name} in {precision}")
            continue
        try:
            print_row(name, precision, *run(name, precision, args.device, min(limit, LONGEST_JOB)))
            has_rows = True
        except subprocess.SubprocessError as error:
            is_late = isinstance(error, subprocess.TimeoutExpired) and limit < LONGEST_JOB
            (left if is_late else failed).append(f"{name} in {precision}")
    for title, jobs in (("Failed", failed), ("No time was left for", left)):
        if jobs:
            print(f"\n{title}: {', '.join(jobs)}.")
    return 0 if has_rows and not failed else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(seconds_of(*sys.argv[2:])))
    else:
        sys.exit(main())
