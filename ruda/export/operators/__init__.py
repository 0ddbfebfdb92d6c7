"""How each op is written with the operators of ONNX, by topic."""

from . import elementwise, fourier, layers, loops, movement, products, reductions, windows
from .table import OPERATORS, check_exportable, write

__all__ = [
    "OPERATORS",
    "check_exportable",
    "elementwise",
    "fourier",
    "layers",
    "loops",
    "movement",
    "products",
    "reductions",
    "windows",
    "write",
]
