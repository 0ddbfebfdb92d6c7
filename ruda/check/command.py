"""Runs the checks, and prints a line for each."""

import importlib.util
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

from ..backend import Autocast, CupyBackend, NumpyBackend
from ..tensor import Backend, random
from . import machine, ops, training
from .reference import Mismatch

Check = Callable[[], str | None]  # it may have something to say
# What rounding to 10 and to 7 bits of mantissa may cost, with a margin of about five.
_TOLERANCES = {"tf32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}


def run(name: str) -> int:
    """Check the backend "cpu" or "cuda", and return the exit status."""
    _say(*machine.software(with_gpu=name == "cuda"))
    for switch in ["RUDA_COMPILE"] if name == "cuda" else ["RUDA_COMPILE", "RUDA_JIT"]:
        if os.environ.get(switch) == "0":
            return _failed(f"{switch}=0 turns off what is to be checked; unset it")
    with warnings.catch_warnings(), random.using(random.Stream(0)):
        # It would go on with NumPy, and compare that with itself.
        warnings.filterwarnings("error", "ruda cannot build or load a CPU kernel")
        try:
            device = CupyBackend() if name == "cuda" else NumpyBackend()
            _say(*machine.card(device) if isinstance(device, CupyBackend) else machine.processor())
        except Exception as error:
            return _failed(_cause(error))
        _say("")
        causes = {title: _attempt(title, check) for title, check in _checks(device).items()}
    if failures := [f"{title}: {cause}" for title, cause in causes.items() if cause]:
        return _failed(f"{len(failures)} of {len(causes)} checks failed, first {failures[0]}")
    _say("", f"All {len(causes)} checks passed on {device}.")
    return 0


def _checks(device: Backend) -> dict[str, Check]:
    checks: dict[str, Check] = {x: partial(ops.check, ops.CASES[x], device) for x in ops.CASES}
    products = partial(ops.check, ops.CASES["products"])
    if isinstance(device, CupyBackend):
        checks["products in tf32"] = partial(products, CupyBackend(tf32=True), _TOLERANCES["tf32"])
    halves = ["float16", "bfloat16"] if importlib.util.find_spec("ml_dtypes") else ["float16"]
    for dtype in halves:
        checks[f"products in {dtype}"] = partial(_narrow, "products", device, dtype)
    checks[f"attention in {halves[-1]}"] = partial(_narrow, "attention", device, halves[-1])
    return checks | {
        "eager training": partial(training.check_steps, device, is_compiled=False),
        "compiled training": partial(training.check_steps, device, is_compiled=True),
        "exact resume": partial(training.check_resume, device),
        "time of a step": partial(training.time_step, device),
    }


def _narrow(case: str, device: Backend, dtype: str) -> None:
    ops.check(ops.CASES[case], Autocast(device, dtype), _TOLERANCES[dtype])


def _attempt(title: str, check: Check) -> str | None:
    """The cause of a failure. The title comes first, so that a crash shows where it happened."""
    print(f"{title:<24}", end="", flush=True)
    start, cause = time.perf_counter(), None
    try:
        remark = check()
    except Exception as error:
        remark = cause = _cause(error)
    seconds = time.perf_counter() - start
    _say(f"{'FAILED' if cause else 'ok':<6} {seconds:5.1f} s  {remark or ''}".rstrip())
    return cause


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    is_own = isinstance(error, Mismatch) or text.startswith(("CupyBackend", "ruda "))
    return text if is_own else f"{type(error).__name__}: {text}"


def _failed(cause: str) -> int:
    print(f"ruda check: {cause}", file=sys.stderr)
    return 1


def _say(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)
