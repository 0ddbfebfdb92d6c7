"""Time for each op, and for each kernel of a compiled function."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..tensor import Backend, Op, Tensor
from ..tensor.observer import Compute, Observer, observing
from .device import Device


class Timing(NamedTuple):
    """The total for one op on inputs of one shape."""

    name: str
    calls: int
    seconds: float


class Profile:
    """What `profile` measured. It prints as a table."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of the whole block, Python included
        self._timings: dict[str, Timing] = {}

    @property
    def timings(self) -> list[Timing]:
        """Every op and kernel, the costliest first."""
        return sorted(self._timings.values(), key=lambda row: -row.seconds)

    def __str__(self) -> str:
        rest = Timing("Python between ops", 1, self.seconds - sum(x.seconds for x in self.timings))
        lines = [f"{'ms':>10} {'share':>6} {'calls':>7} {'µs/call':>9}  op"]
        for name, calls, seconds in [*self.timings, rest]:
            numbers = f"{seconds * 1e3:10.3f} {seconds / (self.seconds or 1):6.1%} {calls:7}"
            lines.append(f"{numbers} {seconds / calls * 1e6:9.1f}  {name}")
        return "\n".join(lines)


class _Timer(Observer):
    def __init__(self, timings: dict[str, Timing]) -> None:
        self._timings, self._is_timing = timings, False

    def op(self, backend: Backend, op: Op, inputs: Sequence[Any], compute: Compute) -> Any:
        shapes = " ".join(str(x.shape) for x in inputs if isinstance(x, Tensor))
        return self.kernel(backend, f"{op.name} {shapes}", compute)

    def kernel(self, backend: Backend, name: str, compute: Compute) -> Any:
        if self._is_timing:  # part of an op that is being timed
            return compute()
        self._is_timing, start = True, time.perf_counter()
        try:
            return compute()
        finally:
            self._is_timing = False
            if isinstance(backend.base, Device):
                backend.base.synchronize()
            _, calls, seconds = self._timings.get(name, Timing(name, 0, 0.0))
            self._timings[name] = Timing(name, calls + 1, seconds + time.perf_counter() - start)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time what this thread computes inside the block. Warm up first, or it times compilation.

    with ruda.profile() as result:
        model, loss = step(model, optim, lr, x, y)
    print(result)
    """
    result, start = Profile(), time.perf_counter()
    try:
        with observing(_Timer(result._timings)):
            yield result
    finally:
        result.seconds = time.perf_counter() - start
