"""`detect_nan`: find the op that makes the first NaN.

It swaps a checking `apply` into the backend classes while it is on, so it costs nothing when off.
"""

import contextlib
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from ..tensor import Backend, Op, Tensor, dtypes
from ..tensor.tracing import CaptureError, current
from .tape import Patch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Watch(threading.local):
    is_on = False
    origin: str | None = None  # set inside an op or its backward, whose parts are not checked


watch, _lock = _Watch(), threading.Lock()
_users: list[None] = []
_originals: dict[Any, Callable[..., Any]] = {}


@contextlib.contextmanager
def detect_nan() -> Iterator[None]:
    """Within this block, raise FloatingPointError where a NaN first appears, forward or backward.

    The error names the op and your line that called it. Every result is read back, which is slow.
    It watches the current thread, and does not see inside a compiled function.
    """
    with _lock:
        for kind in _descendants(Backend):
            if "apply" in vars(kind) and kind not in _originals:
                _originals[kind] = kind.apply
                kind.apply = _checking(kind.apply)
        _users.append(None)
    was_on, watch.is_on = watch.is_on, True
    try:
        yield
    finally:
        watch.is_on = was_on
        with _lock:
            _users.pop()
            while _originals and not _users:
                kind, apply = _originals.popitem()
                kind.apply = apply


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@contextlib.contextmanager
def _inside(origin: str) -> Iterator[None]:
    before, watch.origin = watch.origin, origin
    try:
        yield
    finally:
        watch.origin = before


def _checking(apply: Callable[..., Any]) -> Callable[..., Any]:
    def checked(backend: Backend, op: Op, *inputs: Any, **attrs: Any) -> Any:
        if not watch.is_on or current.capture is not None:
            return apply(backend, op, *inputs, **attrs)
        is_outermost, origin = watch.origin is None, watch.origin or _describe(op, inputs)
        with _inside(origin):
            outputs = apply(backend, op, *inputs, **attrs)
        result = outputs[0] if type(outputs) is tuple else outputs
        if is_outermost and _has_nan(result):
            how = "an input of" if any(map(_has_nan, inputs)) else "the result of"
            raise FloatingPointError(f"detect_nan: NaN in {how} {origin}")
        node = result._node
        if node is not None and node.parents and isinstance(node.pullbacks, Sequence):
            node.pullbacks = _checking_backward(node.pullbacks, origin)
        return outputs

    return checked


def _checking_backward(pullbacks: Sequence[Any], origin: str) -> Callable[[Tensor], list[Any]]:
    def checked(grad: Tensor) -> list[Any]:
        with _inside(origin):
            shares = [pullback and pullback(grad) for pullback in pullbacks]
        if any(_has_nan(share.grad if type(share) is Patch else share) for share in shares):
            raise FloatingPointError(f"detect_nan: NaN in the backward of {origin}")
        return shares

    return checked


def _has_nan(value: Any) -> bool:
    if type(value) is not Tensor or not dtypes.is_float(value.dtype):
        return False
    try:
        return bool(np.isnan(value.numpy()).any())
    except CaptureError:  # a kernel is being planned, so there are no values yet
        return False


def _describe(op: Op, inputs: Sequence[Any]) -> str:
    """The op, the innermost of ruda's layers around it, and the user's line."""
    shapes = ", ".join(str(x.shape) for x in inputs if type(x) is Tensor)
    frame: FrameType = sys._getframe()
    layer = ""
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        if not layer and frame.f_code.co_name == "forward":
            layer = f" in {type(frame.f_locals.get('self')).__name__}"
        frame = frame.f_back
    path, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(path, line).strip()
    return f'{op.name} of [{shapes}]{layer}, from\n  File "{path}", line {line}\n    {source}'
