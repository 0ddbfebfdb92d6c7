"""The one exception of this package."""

from ..tensor.tracing import CaptureError


class ExportError(CaptureError):
    """A module does something that the exported graph could not repeat."""


def refusal(cause: str, remedy: str, line: str = "") -> ExportError:
    """`line` is the place in the module's source, if that is known."""
    return ExportError(f"save_onnx: {cause}{f' (at {line})' if line else ''}; {remedy}")
