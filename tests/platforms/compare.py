"""Checks a platform's cold and warm run against each other, and against the native run.

python -m tests.platforms.compare FOLDER PLATFORM
"""

import json
import sys
from pathlib import Path

import numpy as np

from tests.platforms.train import SAVED_AFTER

# Platforms differ in the width of their vectors and in fused multiply-adds, so in their rounding.
TOLERANCES = {"float32": 1e-5, "float16": 2e-3}


def distances(native, cold, warm):
    """By dtype, the largest relative distance of a loss from the native run's. That includes the
    losses after resuming from the native run's checkpoint."""
    result = dict.fromkeys(TOLERANCES, 0.0)
    for case, run in cold["runs"].items():
        dtype, expected = case.split("-")[0], native["runs"][case]["losses"]
        losses = run["losses"] + warm["resumed"]["native-cold"][case]["losses"]
        errors = np.abs(np.divide(losses, expected + expected[SAVED_AFTER:]) - 1)
        result[dtype] = np.max([result[dtype], *errors])
    return result


def checks(name, native, cold, warm):
    """Pairs of what must hold and whether it does."""
    yield "the cold run compiles kernels", cold["compiled"] > 0
    yield "the warm run does not import numba", not warm["imported_numba"]
    yield "cold and warm training give the same bits", cold["runs"] == warm["runs"]
    yield "cold and warm t**t, sin and log1p agree", cold["c_library"] == warm["c_library"]
    yield "the draws are the native ones", cold["draws"] == warm["draws"] == native["draws"]
    for messages in (cold["warnings"], warm["warnings"]):
        is_expected = ["float16" in x for x in messages] == [True] * cold["lacks_float16"]
        yield f"the one warning is for a CPU without float16, got {messages}", is_expected
    for dtype, distance in distances(native, cold, warm).items():
        yield f"{dtype} losses are near the native ones", distance <= TOLERANCES[dtype]
    for case, run in cold["runs"].items():
        resumed = warm["resumed"][f"{name}-cold"][case]
        yield f"{case}: the loss falls", run["losses"][-1] < run["losses"][0]
        yield f"{case}: a resume has the losses", resumed["losses"] == run["losses"][SAVED_AFTER:]
        yield f"{case}: a resume ends with the weights", resumed["weights"] == run["weights"]
        if case.endswith("compiled"):
            traces = [run["traces"], resumed["traces"]]
            yield f"{case}: each run traces once, got {traces}", traces == [1, 1]


def main(folder, name):
    native, cold, warm = (
        json.loads(Path(folder, f"{run}.json").read_text())
        for run in ("native-cold", f"{name}-cold", f"{name}-warm")
    )
    apart = " and ".join(f"{x:.0e} in {key}" for key, x in distances(native, cold, warm).items())
    print(f"{name}: {cold['platform']}")
    print(f"{name}: {cold['compiled']} kernels; losses within {apart} of the native run")
    failures = [claim for claim, holds in checks(name, native, cold, warm) if not holds]
    for claim in failures:
        print(f"{name}: FAILED: {claim}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
