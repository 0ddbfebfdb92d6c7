"""Opening a file to load a module from it, with as little of it in memory as its format allows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ruda.record.loading import format_of, load_any
from ruda.record.paths import FilePath
from ruda.record.safetensors import SafetensorsRecorder


@contextmanager
def opened(path: FilePath, recorder: Any, may_defer: bool = True) -> Iterator[Callable[[], Any]]:
    """Yield a function that gives the file's tree, whose arrays may be `DeferredArray`s.

    It is not the tree itself, because holding that would keep each array after it was loaded.
    """
    if not recorder and format_of(path) == "safetensors":
        recorder = SafetensorsRecorder()
    if may_defer and getattr(type(recorder), "load", None) is SafetensorsRecorder.load:
        with recorder._opened(path) as tree:
            yield lambda: tree
    else:
        yield lambda: recorder.load(path) if recorder else load_any(path)
