"""Time for each op, and for each kernel of a compiled function."""

import contextlib
import copy
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..kernel.cpu import runner as cpu
from ..kernel.plan import describe
from ..tensor import Op, Tensor
from .device import Device, Fused


class Timing(NamedTuple):
    """The total for one op on inputs of one shape."""

    name: str
    calls: int
    seconds: float


class Profile:
    """What `profile` measured. It prints as a table."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of the whole block, Python included
        self._totals: dict[str, list[Any]] = defaultdict(lambda: [0, 0.0])
        self._thread, self._is_timing = threading.get_ident(), False

    @property
    def timings(self) -> list[Timing]:
        """Every op and kernel, the costliest first."""
        rows = (Timing(name, *total) for name, total in self._totals.items())
        return sorted(rows, key=lambda row: -row.seconds)

    def __str__(self) -> str:
        rest = Timing("Python between ops", 1, self.seconds - sum(x.seconds for x in self.timings))
        lines = [f"{'ms':>10} {'share':>6} {'calls':>7} {'µs/call':>9}  op"]
        for name, calls, seconds in [*self.timings, rest]:
            numbers = f"{seconds * 1e3:10.3f} {seconds / (self.seconds or 1):6.1%} {calls:7}"
            lines.append(f"{numbers} {seconds / calls * 1e6:9.1f}  {name}")
        return "\n".join(lines)

    def _time(self, name: str, device: Device, function: Callable[..., Any], *args: Any) -> Any:
        if self._is_timing or threading.get_ident() != self._thread:
            return function(*args)  # part of an op that is being timed, or not this thread's
        self._is_timing, start = True, time.perf_counter()
        try:
            return function(*args)
        finally:
            device.synchronize()
            self._totals[name][0] += 1
            self._totals[name][1] += time.perf_counter() - start
            self._is_timing = False


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time what this thread computes inside the block. Warm up first, or it times compilation.

    with ruda.profile() as result:
        model, loss = step(model, optim, lr, x, y)
    print(result)
    """
    result, apply, plan_for, sweep = Profile(), Device.apply, Fused.plan_for, Device._run_sweep

    def timed_apply(self: Device, op: Op, *inputs: Any, **attrs: Any) -> Any:
        shapes = " ".join(str(x.shape) for x in inputs if isinstance(x, Tensor))
        call = functools.partial(apply, **attrs)
        return result._time(f"{op.name} {shapes}", self, call, self, op, *inputs)

    @functools.cache
    def timed_plan(self: Fused, signature: Any) -> Any:
        run, timed = plan_for(self, signature), result._time
        if not isinstance(run, cpu.Runner):
            return functools.partial(timed, "compiled plan", self.device, run)
        run = copy.copy(run)
        steps = zip(map(describe, run.plan.steps), map(run.stage, run.launches))
        run.stages = [functools.partial(timed, name, self.device, stage) for name, stage in steps]
        return run

    def timed_sweep(self: Device, *args: Any) -> Any:
        return result._time("optimizer kernel", self, sweep, self, *args)

    # Swapping methods costs nothing while no profile is open.
    swaps: list[Any] = [
        (Device, "apply", apply, timed_apply),
        (Device, "_run_sweep", sweep, timed_sweep),
    ]
    swaps.append((Fused, "plan_for", plan_for, timed_plan))
    for owner, name, _, timed in swaps:
        setattr(owner, name, timed)
    start = time.perf_counter()
    try:
        yield result
    finally:
        result.seconds = time.perf_counter() - start
        for owner, name, original, _ in swaps:
            setattr(owner, name, original)
