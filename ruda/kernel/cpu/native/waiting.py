"""What a thread needs of the CPU and the system to wait: a clock, and three ways to do nothing."""

import sys
import time
from typing import Any

from llvmlite import ir

from .. import machine
from .calls import Intrinsic
from .vectors import I32, I64, call

_VOID, _DOUBLE = ir.VoidType(), ir.DoubleType()
_ARCHITECTURE = machine.cpu()[0].partition("-")[0]


@Intrinsic
def now(builder: Any) -> Any:
    """Nanoseconds on a clock that never goes back."""
    with builder.goto_entry_block():
        first = builder.alloca(I64, 2)
    second = builder.gep(first, [I32(1)])
    if sys.platform == "win32":
        call(builder, "QueryPerformanceCounter", I32, [first])
        call(builder, "QueryPerformanceFrequency", I32, [second])
        ticks, rate = (builder.sitofp(builder.load(at), _DOUBLE) for at in (first, second))
        return builder.fptosi(builder.fmul(builder.fdiv(ticks, rate), _DOUBLE(1e9)), I64)
    call(builder, "clock_gettime", I32, [I32(time.CLOCK_MONOTONIC), first])
    return builder.add(builder.mul(builder.load(first), I64(10**9)), builder.load(second))


@Intrinsic
def pause(builder: Any) -> None:
    """Tell the CPU that this is a spin."""
    if _ARCHITECTURE == "x86_64":
        call(builder, "llvm.x86.sse2.pause", _VOID, [])
    elif _ARCHITECTURE in ("aarch64", "arm64"):  # most of these cores ignore the `yield` hint
        call(builder, "llvm.aarch64.isb", _VOID, [I32(15)])


@Intrinsic
def yield_core(builder: Any) -> None:
    """Offer the core to any thread that wants it."""
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32, [])


@Intrinsic
def nap(builder: Any) -> None:
    """The shortest sleep that is worth asking the system for."""
    if sys.platform == "win32":
        call(builder, "Sleep", _VOID, [I32(1)])
    else:
        call(builder, "usleep", I32, [I32(100)])
