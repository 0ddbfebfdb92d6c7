"""Watching what one thread computes, as `detect_nan` and `profile` do."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .ops import Op
from .protocol import Backend

Compute = Callable[[], Any]


class Observer:
    """Each method stands around a piece of work, and returns what `compute()` does."""

    needs_eager = False  # whether compiled functions must run op by op

    def op(self, backend: Backend, op: Op, inputs: Sequence[Any], compute: Compute) -> Any:
        """Called for each op, and then for those that it is decomposed into."""
        return compute()

    def kernel(self, backend: Backend, name: str, compute: Compute) -> Any:
        """Called for each launch that belongs to no op: of a plan, or of the optimizer."""
        return compute()


class _Thread(threading.local):
    observers: tuple[Observer, ...] = ()
    plans_small_ops = False  # so that they round as they would in a compiled function


thread = _Thread()


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show this thread's work to `observer`. Blocks may nest, and may end in any order."""
    try:
        thread.observers += (observer,)
        yield
    finally:
        thread.observers = tuple(other for other in thread.observers if other is not observer)


def observe_op(backend: Backend, op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    if not thread.observers or backend.base._is_symbolic:
        return backend.apply(op, *inputs, **attrs)
    compute: Compute = functools.partial(backend.apply, op, *inputs, **attrs)
    for observer in thread.observers:
        compute = functools.partial(observer.op, backend, op, inputs, compute)
    return compute()


def observe_kernel(backend: Backend, name: str, compute: Compute) -> Any:
    for observer in thread.observers:
        compute = functools.partial(observer.kernel, backend, name, compute)
    return compute()
