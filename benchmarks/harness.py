"""Times contenders in processes of their own, in turns, so that their thread pools never meet."""

import functools
import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

TURN_SECONDS, SETTLE_SECONDS = 0.4, 0.15


class Worker:
    """`python -m MODULE --worker ARGS...`, which calls `serve`."""

    def __init__(
        self,
        module: str,
        args: Sequence[object],
        environment: Mapping[str, str] = {},
        waits: bool = True,
    ) -> None:
        command = [sys.executable, "-m", module, "--worker", *map(str, args)]
        pipe, env = subprocess.PIPE, os.environ | dict(environment)
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)
        if waits:  # so that its start has the machine to itself
            _ = self.ready

    @functools.cached_property
    def ready(self) -> Any:
        """What it said first."""
        return self._answer()

    def _answer(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"{' '.join(self._process.args)} failed")
        return json.loads(line)

    def turn(self) -> float:
        time.sleep(SETTLE_SECONDS)  # until the previous contender's threads stop spinning
        print("time", file=self._process.stdin, flush=True)
        return self._answer()

    def close(self) -> float:
        """End the process, and return its peak resident memory in MB."""
        self._process.stdin.close()
        peak = self._answer()
        self._process.wait()
        return peak


def serve(timed: Callable[[], float], ready: Any = None, mean_of: int = 0) -> None:
    """Answer each turn with the median of `timed()`, which returns seconds, or with the mean of
    `mean_of` calls."""
    print(json.dumps(ready), flush=True)
    for _ in sys.stdin:
        seconds = statistics.mean(timed() for _ in range(mean_of)) if mean_of else _median(timed)
        print(seconds, flush=True)
    print(peak_megabytes(), flush=True)


def _median(timed: Callable[[], float]) -> float:
    times, end = [timed()], time.perf_counter() + TURN_SECONDS
    while len(times) < 4 or time.perf_counter() < end:
        times.append(timed())
    return statistics.median(times[1:])


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux `ru_maxrss` starts from the parent's
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def alternate(
    workers: Mapping[str, Worker],
    rounds: int,
    average: Callable[[Iterable[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each worker's average over the rounds, in seconds."""
    for worker in workers.values():
        _ = worker.ready
    turns = [{name: worker.turn() for name, worker in workers.items()} for _ in range(rounds)]
    return {name: average(turn[name] for turn in turns) for name in workers}


def machine(device: str) -> str:
    if device == "cuda":
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True).splitlines()[0]
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """As Markdown."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(x, "") for x in columns] for row in rows)]
    for line in lines:
        print_row(*line)
    print(flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"
