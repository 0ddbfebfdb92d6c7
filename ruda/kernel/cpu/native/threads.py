"""The loops that share a program's tasks among threads.

The caller publishes a job and works on it too. Each thread has its own run of tasks, so that it
keeps finding the same data in its cache, and steals from the others when that is done. The caller
waits only for tasks that were claimed, so a worker that is asleep or gone delays nothing.
"""

from typing import Any

from llvmlite import ir

from ..machine import AWAKE
from .calls import Inlined, Intrinsic
from .intrinsics import set_word, word
from .memory import pointer
from .vectors import I32, I64
from .waiting import nap, now, pause, yield_core

# Words of the pool's state. Those that different threads write lie on cache lines of their own.
THREADS, OWNER, EPOCH, OPEN, KERNEL, ARGS, ARRAYS, TASKS, SHARES = 0, 8, 9, 16, 17, 18, 19, 20, 21
RUNNING = 10  # how many programs
WORKING, CLAIMED, LINE = 24, 32, 16
SPIN_TIME = 1_500_000  # nanoseconds: longer than the Python between two ops
LONG_WAIT = 20_000_000  # nanoseconds, after which the caller sleeps between looks at the workers
FIRST_SPINS = 1024  # some microseconds. The launches of a plan often follow each other sooner
SPINS_PER_TURN = 64  # between two offers of the core to other threads


def _slot(builder: Any, state: Any, index: Any) -> Any:
    return builder.gep(pointer(builder, state, I64), [index])


@Intrinsic
def read(builder: Any, state: Any, index: Any) -> Any:
    return builder.load_atomic(_slot(builder, state, index), "seq_cst", 8)


@Intrinsic
def swap(builder: Any, state: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _slot(builder, state, index), value, "seq_cst")


@Intrinsic
def fetch_add(builder: Any, state: Any, index: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", _slot(builder, state, index), value, "seq_cst")


@Intrinsic
def invoke(builder: Any, kernel: Any, args: Any, arrays: Any, task: Any) -> None:
    with builder.goto_entry_block():
        unused = builder.alloca(I64)
    signature = ir.FunctionType(I32, [unused.type, unused.type, I64, I64, I64])
    builder.call(pointer(builder, kernel, signature), [unused, unused, args, arrays, task])


@Inlined
def _drain(state: int, thread: int) -> None:
    tasks, shares = word(state, TASKS), word(state, SHARES)
    for turn in range(shares):
        share = (thread + turn) % shares
        first, end = tasks * share // shares, tasks * (share + 1) // shares
        while first + read(state, CLAIMED + share * LINE) < end:
            task = first + fetch_add(state, CLAIMED + share * LINE, 1)
            if task < end:
                invoke(word(state, KERNEL), word(state, ARGS), word(state, ARRAYS), task)


def run(program: int, arrays: int, state: int) -> None:
    """Run a program: its length, then (kernel, args, tasks, is shared) for each launch."""
    fetch_add(state, RUNNING, 1)
    for at in range(1, 1 + 4 * word(program, 0), 4):
        kernel, args, tasks = word(program, at), word(program, at + 1), word(program, at + 2)
        if tasks < 0:  # a loop, which runs programs itself
            invoke(kernel, args, arrays, state)
            continue
        shares = min(word(state, THREADS), tasks) if word(program, at + 3) else 1
        if shares < 2 or swap(state, OWNER, 1):  # another Python thread may have the pool
            for task in range(tasks):
                invoke(kernel, args, arrays, task)
            continue
        for index, value in ((KERNEL, kernel), (ARGS, args), (ARRAYS, arrays)):
            set_word(state, index, value)
        set_word(state, TASKS, tasks)
        set_word(state, SHARES, shares)
        for share in range(shares):
            set_word(state, CLAIMED + share * LINE, 0)
        swap(state, OPEN, fetch_add(state, EPOCH, 1) + 1)
        _drain(state, 0)
        swap(state, OPEN, 0)
        spins, deadline = 0, 0
        while read(state, WORKING):
            pause()
            spins += 1
            if spins >= FIRST_SPINS and spins % SPINS_PER_TURN == 0:
                deadline = deadline or now() + LONG_WAIT
                if now() < deadline:
                    yield_core()
                else:
                    nap()
        swap(state, OWNER, 0)
    fetch_add(state, RUNNING, -1)


def run_each(jobs: int, count: int, state: int) -> None:
    """Run several programs. A job is the address of `run`, a program and its arrays."""
    for at in range(0, 3 * count, 3):
        invoke(word(jobs, at), word(jobs, at + 1), word(jobs, at + 2), state)


def work(thread: int, unused: int, state: int) -> None:
    """Help with jobs, and return when there has been none for a while.

    Only Python can wake a worker, so none leaves in the middle of a program.
    """
    finished, spins, deadline = 0, 0, 0
    while True:
        job = read(state, OPEN)
        if job == 0 or job == finished:
            pause()
            spins += 1
            if spins >= FIRST_SPINS and spins % SPINS_PER_TURN == 0:
                deadline = deadline or now() + SPIN_TIME
                if now() >= deadline and not read(state, RUNNING):
                    swap(state, AWAKE, 0)
                    return
                if now() < deadline + LONG_WAIT:
                    yield_core()
                else:
                    nap()
            continue
        fetch_add(state, WORKING, 1)
        if read(state, OPEN) == job:  # still open, so the caller will wait for this thread
            _drain(state, thread)
        fetch_add(state, WORKING, -1)
        finished, spins, deadline = job, 0, 0
