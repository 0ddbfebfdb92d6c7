"""`detect_nan`: find the op that makes the first NaN."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from ..tensor import Backend, Op, Tensor, dtypes
from ..tensor.observer import Compute, Observer, observing
from .tape import Patch, pulled_back

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Set inside an op or its backward, whose parts are not checked.
_origin: ContextVar[str | None] = ContextVar("origin", default=None)


@contextlib.contextmanager
def detect_nan() -> Iterator[None]:
    """Within this block, raise FloatingPointError where a NaN first appears, forward or backward.

    The error names the op and your line that called it. Every result is read back, which is slow.
    It watches the current thread, where compiled functions then run eagerly.
    """
    with observing(_NanDetector()):
        yield


class _NanDetector(Observer):
    needs_eager = True

    def op(self, backend: Backend, op: Op, inputs: Sequence[Any], compute: Compute) -> Any:
        is_outermost, origin = _origin.get() is None, _origin.get() or _describe(op, inputs)
        outputs = _inside(origin, compute)
        result = outputs[0] if type(outputs) is tuple else outputs
        if is_outermost and _has_nan(result):
            how = "an input of" if any(map(_has_nan, inputs)) else "the result of"
            raise FloatingPointError(f"detect_nan: NaN in {how} {origin}")
        while result.backend.tapes:
            node = result._node
            if node is not None and node.parents and not isinstance(node.pullbacks, _Checked):
                node.pullbacks = _Checked(node.pullbacks, origin)
            result = result._value
        return outputs


def _inside(origin: str, compute: Compute) -> Any:
    token = _origin.set(origin)
    try:
        return compute()
    finally:
        _origin.reset(token)


class _Checked:
    """A node's pullbacks, which raise if they give a NaN."""

    def __init__(self, pullbacks: Any, origin: str) -> None:
        self._pullbacks, self._origin = pullbacks, origin

    def __call__(self, grad: Tensor) -> Any:
        shares = _inside(self._origin, lambda: pulled_back(self._pullbacks, grad))
        if any(_has_nan(share.grad if type(share) is Patch else share) for share in shares):
            raise FloatingPointError(f"detect_nan: NaN in the backward of {self._origin}")
        return shares


def _has_nan(value: Any) -> bool:
    is_float = type(value) is Tensor and dtypes.is_float(value.dtype)
    while is_float and value.backend._level:  # under `vmap`, all examples at once
        value = value._value
    return is_float and bool(np.isnan(value.numpy()).any())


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
