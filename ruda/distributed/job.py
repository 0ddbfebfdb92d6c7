"""This process's part in an MPI job. Left to itself, MPI would wait for ever for a failed rank."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from typing import Any

import numpy as np

from ..kernel.cpu.program import share_cores
from ..optim import CollectiveError
from ..tensor import Backend

# What a rank tells the others that it is about to do.
CALLS = (
    "exit",
    "barrier",
    "all_gather_object",
    "all_reduce",
    "all_gather",
    "broadcast",
    "reduce_scatter",
)
# The variables in which launchers give the number of processes. SLURM_NTASKS is not one of them:
# a batch script has it too, before it has launched anything.
LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's launcher",
    "PMI_SIZE": "MPICH's mpiexec or srun",
    "SLURM_STEP_NUM_TASKS": "srun",
    "WORLD_SIZE": "torchrun or a launcher like it",
}
_offer_core = getattr(os, "sched_yield", lambda: None)


@functools.cache
def library() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise ImportError(
            "MpiCollective: MPI is missing; install ruda with its extra `mpi`, or run: "
            "pip install mpi4py mpich"
        ) from error
    if MPI.COMM_WORLD.size == 1:
        _check_launched_alone(MPI.get_vendor()[0])
    else:
        _end_job_on_failure(MPI.COMM_WORLD)
    return MPI


def _check_launched_alone(vendor: str) -> None:
    for variable, launcher in LAUNCHERS.items():
        count = os.environ.get(variable, "").strip()
        if count.isdecimal() and int(count) > 1:
            raise CollectiveError(
                f"MpiCollective: {count} processes were launched, but this one is alone: "
                f"{variable}={count} comes from {launcher}. Use the mpiexec that belongs to "
                f"{vendor}, the MPI that mpi4py has loaded, or srun with an --mpi= that it "
                f"supports. If each process is meant to train alone, unset {variable}"
            )


def wait(request: Any) -> None:
    """MPI's own wait keeps the core from a rank that needs it, and Python from its signals."""
    while not request.Test():
        _offer_core()


class Group:
    """A private copy of a communicator, on which every call starts with a header."""

    def __init__(self, communicator: Any) -> None:
        self.last_backend: Backend | None = None
        self.nccl: tuple[int, Any] | None = None  # a GPU's number and its communicator
        self.source, self.communicator = communicator, communicator.Dup()
        self.rank, self.size = int(communicator.rank), int(communicator.size)
        machine = self.communicator.Split_type(library().COMM_TYPE_SHARED)
        self.local_rank = int(machine.rank)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        share_cores(sum(bool(cores & other) for other in machine.allgather(cores)))
        machine.Free()

    def announce(self, call: str, number: int = 0) -> tuple[Any, Any]:
        """The request that exchanges the headers, and the array that they arrive in."""
        headers = np.empty((self.size, 2), np.int64)
        headers[self.rank] = CALLS.index(call), number
        return self.communicator.Iallgather(library().IN_PLACE, headers), headers

    def meet(self, call: str, number: int = 0) -> list[int]:
        """Each rank's `number`, once all have come to the same call."""
        request, headers = self.announce(call, number)
        wait(request)
        calls, numbers = headers.T.tolist()
        if problem := _mismatch(call, calls):
            raise CollectiveError(problem)
        return list(numbers)


def _mismatch(call: str, calls: list[int]) -> str | None:
    for rank, other in enumerate(calls):
        if CALLS[other] != call:
            doing = "has exited" if CALLS[other] == "exit" else f"is in {CALLS[other]}"
            return (
                f"{call}: rank {rank} {doing}. Every rank must make the same calls in the same "
                "order, and so take the same number of steps"
            )
    return None


_groups: list[Group] = []


def group_of(communicator: Any) -> Group:
    if not isinstance(communicator, library().Intracomm) or not communicator:
        raise TypeError(f"MpiCollective: expected an mpi4py communicator, got {communicator!r}")
    for group in _groups:
        if group.source == communicator:
            return group
    _groups.append(Group(communicator))
    return _groups[-1]


def _end_job_on_failure(world: Any) -> None:
    process, report = os.getpid(), sys.excepthook

    def is_rank() -> bool:  # a forked worker inherits these hooks
        return os.getpid() == process and not library().Is_finalized()

    def abort() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        time.sleep(0.2)  # mpiexec drops the output that it has not passed on yet
        world.Abort(1)

    def on_exception(*exception: Any) -> None:
        try:
            report(*exception)
        finally:
            if is_rank():
                print(f"ruda: rank {world.rank} failed, which ends the job", file=sys.stderr)
                abort()

    def on_exit() -> None:
        exit_requests = [group.announce("exit") for group in _groups] if is_rank() else []
        while exit_requests:
            time.sleep(0.001)
            for at, (request, headers) in reversed(list(enumerate(exit_requests))):
                if request.Test():
                    del exit_requests[at]
                    if problem := _mismatch("exit", headers[:, 0].tolist()):
                        print(f"ruda: rank {world.rank} is at its {problem}", file=sys.stderr)
                        abort()

    sys.excepthook = on_exception
    atexit.register(on_exit)
