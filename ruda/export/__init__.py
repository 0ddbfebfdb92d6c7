"""Models for other runtimes.

The module is traced at many sizes of its dynamic axes (`tracer`, `probes`). The numbers that differ
between the traces become formulas of those sizes (`general`, `fitting`). The result is written with
ONNX's operators (`operators`), and is run at sizes where the module took another path (`checking`).
"""

from .errors import ExportError
from .save import save_onnx

__all__ = ["ExportError", "save_onnx"]
