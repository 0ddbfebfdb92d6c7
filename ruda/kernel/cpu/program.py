"""A list of kernel launches that runs in one native call, on ruda's own pool of threads.

One pool does products and element-wise work alike. With two, such as BLAS's beside OpenMP's,
each spins on the cores that the other needs.
"""

import _thread
import array
import ctypes
import functools
import operator
import os
import struct
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

from ...tensor.protocol import Array
from ...transaction import Transaction
from . import cache
from .cores import usable_cores
from .isolation import KernelError
from .machine import AWAKE, immortal

MOST_THREADS = 256
LOOP = -1  # one call, which gets the pool in place of a task's number
_JOB = struct.Struct("3q")


class Native(NamedTuple):
    """One launch: `kernel(words, arrays, task)` for each of `tasks`, unless that is `LOOP`.

    The words of a loop come after the addresses of `run` and of the program of its `body`.
    """

    source: str
    words: Sequence[int]
    tasks: int
    is_shared: int = True  # whether it is worth more than one thread
    body: Sequence["Native"] = ()


def import_kernel(module: str, expression: str) -> str:
    """The source that takes a kernel from a file in `native`."""
    return f"from {__package__}.native import {module}\nkernel = {module}.{expression}\n"


_kernel_address = functools.cache(cache.address)  # for a source that `can_launch`


@functools.cache
def _address(name: str) -> int:
    return cache.address(import_kernel("threads", name))


@functools.cache
def _entry(name: str) -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)  # releases the GIL
    return functools.partial(signature(_address(name)), _UNUSED, _UNUSED)


def can_launch(source: str) -> bool:
    """Whether this kernel has machine code, which is built now if need be."""
    try:
        cache.address(source)
        _entry("run"), _entry("run_each"), _entry("work")
    except KernelError:
        return False
    return True


_UNUSED = ctypes.addressof(immortal(ctypes.c_int64()))


def threads_from_environment() -> int | None:
    for name in ("RUDA_NUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > 0:
            return int(value)
        if value and name == "RUDA_NUM_THREADS":
            raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return None


class _Pool:
    def __init__(self, threads: int = 0) -> None:
        self.state = immortal((ctypes.c_int64 * (64 + 16 * MOST_THREADS))())  # word 0: threads
        self.state[0], self.address = threads, ctypes.addressof(self.state)
        self.gates: list[SimpleQueue[None]] = []  # each worker sleeps on its own

    def threads(self) -> int:
        if not self.state[0]:
            self.state[0] = min(threads_from_environment() or usable_cores(), MOST_THREADS)
        count: int = self.state[0]
        return count

    def wake(self) -> None:
        """This takes no lock, so an interrupt can leave none taken."""
        work, transaction, workers = _entry("work"), Transaction(), self.threads() - 1
        # Set before any worker runs, since one that goes to sleep clears it.
        transaction.add(operator.setitem, self.state, AWAKE, 1)
        new: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(len(self.gates), workers)]
        for number, gate in enumerate([*self.gates, *new][:workers], 1):
            if gate in new:
                transaction.add(_thread.start_new_thread, self._serve, (number, work, gate))
                transaction.add(self.gates.append, gate)
            transaction.add(gate.put, None)
        try:
            transaction.commit()
        except RuntimeError:
            pass  # no more threads can start, so fewer do the work
        except BaseException:  # an interrupt in an audit hook, which the start of a thread runs
            self.state[AWAKE] = 0
            raise

    def _serve(self, number: int, work: Any, gate: SimpleQueue[None]) -> None:
        while True:
            gate.get()
            while not gate.empty():  # it may have been woken while it was still awake
                gate.get()
            work(number, 0, self.address)


_pool = _Pool()
_is_count_settled = False  # by the user, or by an earlier sharing of the cores


def _renew_pool() -> None:
    global _pool
    _pool = _Pool(_pool.state[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_pool)


def num_threads() -> int:
    """How many threads ruda's CPU kernels use."""
    return _pool.threads()


def set_num_threads(count: int) -> None:
    """Set how many threads ruda's CPU kernels use. Results do not depend on it.

    The default is `RUDA_NUM_THREADS`, or `OMP_NUM_THREADS`, or else every usable core.
    """
    global _is_count_settled
    if operator.index(count) < 1:
        raise ValueError(f"set_num_threads: needs at least 1, got {count}")
    _pool.state[0], _pool.state[AWAKE] = min(count, MOST_THREADS), 0
    _is_count_settled = True


def share_cores(processes: int) -> None:
    """Leave the other processes on these cores their share, unless a count has been chosen."""
    if processes > 1 and not _is_count_settled and threads_from_environment() is None:
        set_num_threads(max(usable_cores() // processes, 1))


class Program:
    def __init__(self, launches: Sequence[Native]) -> None:
        """Its memory is the table that `native.threads.run` reads, and then all the words."""
        self._bodies: list[Program] = []
        launches = [self._with_body(x) if x.tasks == LOOP else x for x in launches]
        self._memory = array.array("q", bytes(8 + 32 * len(launches)))
        for launch in launches:
            self._memory.extend(launch.words)
        self._address, self._run = self._memory.buffer_info()[0], _entry("run")
        table, words_at = [len(launches)], self._address + 8 + 32 * len(launches)
        for source, words, tasks, is_shared, _ in launches:
            table += [_kernel_address(source), words_at, tasks, is_shared]
            words_at += 8 * len(words)
        self._memory[: len(table)] = array.array("q", table)
        self._is_shared = any(x.is_shared and (x.tasks > 1 or x.tasks == LOOP) for x in launches)

    def _with_body(self, loop: Native) -> Native:
        self._bodies.append(body := Program(loop.body))
        words = [_address("run"), body._address, *loop.words]
        return loop._replace(words=words, is_shared=body._is_shared)

    def __call__(self, arrays: tuple[Array, ...]) -> None:
        if self._is_shared and not _pool.state[AWAKE]:
            _pool.wake()
        self._run(self._address, id(arrays), _pool.address)

    def prepare(self, transaction: Transaction, arrays: tuple[Array, ...]) -> None:
        """Add the call to `transaction`."""
        if self._is_shared and not _pool.state[AWAKE]:
            _pool.wake()
        job = _JOB.pack(_address("run"), self._address, id(arrays))
        transaction.add_job(_entry("run_each"), job, _pool.address)
        transaction.keep_alive(self, arrays)
