"""Starts real MPI jobs, with all ranks on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")),
    reason="MPI is not installed; pip install mpi4py mpich",
)


def launch(ranks, *arguments, timeout=240, **variables):
    """Run Python on `ranks` ranks, or without mpiexec if that is None."""
    command = [sys.executable, "-W", "error:::ruda", *map(str, arguments)]
    command = [MPIEXEC, "-n", str(ranks), *command] if ranks else command
    inherited = {k: x for k, x in os.environ.items() if not k.endswith("_NUM_THREADS")}
    pipe, environment = subprocess.PIPE, inherited | variables
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, cwd=ROOT,
        env=environment,
    ) as job:  # fmt: skip
        try:
            output, errors = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # which mpiexec passes on to its ranks
            pytest.fail(f"the job hung:\n{job.communicate(timeout=30)}")
    return subprocess.CompletedProcess(command, job.returncode, output, errors)
