"""Pauses the garbage collector, so that a cycle counts as a leak and no callback runs."""

import contextlib
import gc


@contextlib.contextmanager
def without_collections():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
