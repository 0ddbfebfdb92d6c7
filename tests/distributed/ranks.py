"""Runs checks on every rank of a job: `mpiexec -n 2 python -m tests.distributed.ranks DIR NAME...`.

Without names, it reads them from its input. A check is a function `check_*(collective, folder)`.
One that passes leaves the file DIR/NAME.done, and the first failure ends the job.
"""

import sys
from pathlib import Path

import ruda
from ruda.distributed import MpiCollective
from tests.distributed import (
    checks_collective,
    checks_gpu,
    checks_learner,
    checks_metrics,
    checks_sharding,
    checks_split_records,
    checks_step,
    checks_zero,
)

MODULES = checks_collective, checks_step, checks_sharding, checks_learner, checks_gpu
CHECKS = {
    name.removeprefix("check_"): check
    for module in (*MODULES, checks_zero, checks_split_records, checks_metrics)
    for name, check in vars(module).items()
    if name.startswith("check_")
}


def requested():
    """The lines of the input, which mpiexec gives to rank 0 alone."""
    world = MpiCollective()
    while name := world.all_gather_object(world.rank or sys.stdin.readline().strip())[0]:
        yield name


if __name__ == "__main__":
    for name in sys.argv[2:] or requested():
        ruda.set_random_state({"seed": 0, "lane": "", "draws": 0})
        collective, folder = MpiCollective(), Path(sys.argv[1], name)
        CHECKS[name](collective, folder)
        collective.barrier()
        if collective.rank == 0:
            folder.with_suffix(".done").touch()
