"""How each op is written with the operators of ONNX, by topic."""

from . import attention, elementwise, fourier, loops, movement, norms, products, reductions, windows
from .table import OPERATORS, check_exportable, write

__all__ = [
    "OPERATORS",
    "attention",
    "check_exportable",
    "elementwise",
    "fourier",
    "loops",
    "movement",
    "norms",
    "products",
    "reductions",
    "windows",
    "write",
]
