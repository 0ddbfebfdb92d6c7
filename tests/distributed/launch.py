"""Starts real MPI jobs, with all ranks on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIMEOUT = 240
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")),
    reason="MPI is not installed; pip install mpi4py mpich",
)


def start(ranks, arguments, variables, **streams):
    """Start Python on `ranks` ranks, or without mpiexec if that is None."""
    command = [sys.executable, "-W", "error:::ruda", *map(str, arguments)]
    command = [MPIEXEC, "-n", str(ranks), *command] if ranks else command
    inherited = {k: x for k, x in os.environ.items() if not k.endswith("_NUM_THREADS")}
    return subprocess.Popen(command, text=True, cwd=ROOT, env=inherited | variables, **streams)


def launch(ranks, *arguments, timeout=TIMEOUT, **variables):
    """Run a job to its end."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start(ranks, arguments, variables, **streams) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # which mpiexec passes on to its ranks
            pytest.fail(f"the job hung:\n{job.communicate(timeout=30)}")
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


class Checker:
    """A job that runs one check after another, since a start takes longer than most checks.

    A failed check ends the job, and the next check starts a new one.
    """

    def __init__(self, ranks, folder):
        self._ranks, self._folder, self._job = ranks, folder, None
        self._log = folder / "output.txt"

    def run(self, name):
        """Fail with the job's output, unless the check passes on every rank."""
        if self._job is None:
            with open(self._log, "w") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                arguments = ["-m", "tests.distributed.ranks", self._folder]
                self._job = start(self._ranks, arguments, {}, **streams)
        print(name, file=self._job.stdin, flush=True)
        result, deadline = self._folder / f"{name}.done", time.monotonic() + TIMEOUT
        while not result.exists():
            if self._job.poll() is not None or time.monotonic() > deadline:
                event = "hung" if self._job.poll() is None else "failed"
                self._job.terminate()
                self._end()
                pytest.fail(f"the job {event}:\n{self._log.read_text()}", pytrace=False)
            time.sleep(0.01)

    def close(self):
        if self._job is not None:
            assert self._end() == 0, self._log.read_text()

    def _end(self):
        job, self._job = self._job, None
        try:
            job.communicate(timeout=60)  # the end of its input ends the job
        finally:
            job.terminate()
        return job.returncode
