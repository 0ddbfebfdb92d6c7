"""`compile`: traces a step, and replays it as fused kernels."""

from ..tensor.tracing import CaptureError
from .compiled import Compiled, RetraceWarning, compile

__all__ = ["CaptureError", "Compiled", "RetraceWarning", "compile"]
