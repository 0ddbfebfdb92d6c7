"""Runs every check on every rank of one job: `mpiexec -n 2 python -m tests.distributed.ranks DIR`.

A check is a function `check_*(collective, folder)`. The first failure ends the job.
"""

import sys
from pathlib import Path

import ruda
from ruda.distributed import MpiCollective
from tests.distributed import (
    checks_collective,
    checks_gpu,
    checks_learner,
    checks_sharding,
    checks_step,
)

CHECKS = {
    name.removeprefix("check_"): check
    for module in (checks_collective, checks_step, checks_sharding, checks_learner, checks_gpu)
    for name, check in vars(module).items()
    if name.startswith("check_")
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CHECKS:
        ruda.set_random_state({"seed": 0, "lane": "", "draws": 0})
        collective = MpiCollective()
        outcome = CHECKS[name](collective, Path(sys.argv[1], name))
        collective.barrier()
        if collective.rank == 0:
            print(f"{name}: {outcome or 'passed'}", flush=True)
