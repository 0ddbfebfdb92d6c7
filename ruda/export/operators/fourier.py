"""The FFTs. Along the last axis a spectrum has its real and imaginary parts in turn."""

import math

from ...signal.library import FFT, IRFFT, RFFT
from ...signal.short_time import COVERAGE, LEAST_COVERAGE
from ...tensor.dtypes import DType
from ..formulas import Size, applied
from ..graph import Graph, Wire
from ..program import Form
from .table import writes

_POWERS = {"ortho": 0.5, "forward": 1.0}  # of the size that divides an FFT


def _transformed(
    graph: Graph, rows: str, dtype: DType, size: Size, norm: str, inverse: bool, onesided: int = 0
) -> str:
    """Of [rows, size, parts]. `DFT` has the norm "backward"."""
    y = graph.add("DFT", rows, inverse=int(inverse), onesided=onesided)
    if norm == "backward":
        return y
    scale = applied("power", size, _POWERS[norm] if inverse else -_POWERS[norm])
    return graph.add("Mul", y, graph.operand(scale, dtype))


def _rows(graph: Graph, x: Wire, size: Size, parts: int) -> str:
    return graph.add("Reshape", x, graph.sizes([-1, size, parts]))


@writes(FFT)
def _fft(graph: Graph, result: Form, z: Wire, is_inverse: bool, norm: str) -> str:
    size = z.shape[-1] // 2
    y = _transformed(graph, _rows(graph, z, size, 2), z.dtype, size, norm, is_inverse)
    return graph.reshape(y, z.shape)


@writes(RFFT)
def _rfft(graph: Graph, result: Form, x: Wire, norm: str) -> str:
    size = x.shape[-1]
    y = _transformed(graph, _rows(graph, x, size, 1), x.dtype, size, norm, False, onesided=1)
    return graph.reshape(y, (*x.shape[:-1], size // 2 * 2 + 2))


@writes(IRFFT)
def _irfft(graph: Graph, result: Form, z: Wire, size: int, norm: str) -> str:
    """The real part of the inverse of the whole spectrum, whose second half mirrors the first."""
    bins = z.shape[-1] // 2
    half = _rows(graph, z, bins, 2)
    mirrored = graph.add("Gather", half, graph.arange(size - bins, 0, -1), axis=1)
    conjugate = graph.add("Mul", mirrored, graph.array([1, -1], z.dtype))
    y = _transformed(graph, graph.add("Concat", half, conjugate, axis=1), z.dtype, size, norm, True)
    return graph.reshape(graph.add("Gather", y, graph.array(0), axis=2), (*z.shape[:-1], size))


@writes(COVERAGE)
def _coverage(graph: Graph, result: Form, x: Wire) -> str:
    """A sample for which `istft` would raise becomes NaN."""
    is_lost = graph.add("Less", x, graph.array(LEAST_COVERAGE, x.dtype))
    return graph.add("Where", is_lost, graph.array(math.nan, x.dtype), x)
