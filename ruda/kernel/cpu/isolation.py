"""Keeps the compiler's failures from the program, and Ctrl-C from the compiler."""

import _thread
import atexit
import functools
import logging  # noqa: F401 (see the hooks for a fork)
import os
import threading
import warnings
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class KernelError(Exception):
    """A kernel cannot be built or loaded here, so NumPy has to do its work."""


class _Thread(threading.local):
    is_compiling = False


_lock, _this_thread = threading.RLock(), _Thread()
_has_warned = False


def isolated(function: Callable[[*Arguments], Result]) -> Callable[[*Arguments], Result]:
    """For a function that uses LLVM or numba. Its results and its failures are remembered.

    It runs on a thread of its own, where Python raises no interrupt. So Ctrl-C ends only the wait
    for it, and leaves nothing half imported. Any failure is a `KernelError`, with one warning.
    """
    outcomes: dict[tuple[*Arguments], Result | KernelError] = {}

    def attempt(args: tuple[*Arguments]) -> None:
        try:
            if args not in outcomes:  # another thread may have been first
                outcomes[args] = function(*args)
        except MemoryError:
            raise
        except Exception as error:
            kind = "" if isinstance(error, KernelError) else f"{type(error).__name__}: "
            outcomes[args] = KernelError(kind + " ".join(str(error).strip().splitlines()[:2]))

    @functools.wraps(function)
    def wrapper(*args: *Arguments) -> Result:
        if os.environ.get("RUDA_JIT") == "0":
            raise KernelError("RUDA_JIT=0")
        if args not in outcomes:
            _uninterrupted(functools.partial(attempt, args))
        if isinstance(outcome := outcomes[args], KernelError):
            _warn_once(outcome)
            raise KernelError(str(outcome))
        return outcome

    return wrapper


def _warn_once(error: KernelError) -> None:
    global _has_warned
    if not _has_warned and not _this_thread.is_compiling:
        warnings.warn(
            f"ruda cannot build or load a CPU kernel ({error}), and computes with NumPy in its "
            "place, which is slower. RUDA_JIT=0 chooses NumPy throughout, without this warning",
            RuntimeWarning,
            stacklevel=1,
        )
        _has_warned = True


def _uninterrupted(function: Callable[[], None]) -> None:
    if _this_thread.is_compiling:
        function()
        return
    done: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        try:
            with _lock:
                _this_thread.is_compiling = True
                function()
            done.put(None)
        except BaseException as error:
            done.put(error)
        finally:
            _this_thread.is_compiling = False

    try:  # `threading.Thread.start` takes locks that an interrupt could leave taken
        _thread.start_new_thread(work, ())
    except RuntimeError:  # the process has all the threads it may have, or is exiting
        work()
    if (error := done.get()) is not None:
        raise error


@atexit.register
def _wait_for_compiler() -> None:
    """LLVM must not be at work while the process takes it apart."""
    with _lock:
        pass


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


# A child must not inherit a half-loaded kernel, so a fork waits for the compiler. The last hook to
# be registered runs first, and this one must run before `logging`'s takes a lock that numba needs.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_renew_lock,
    )
