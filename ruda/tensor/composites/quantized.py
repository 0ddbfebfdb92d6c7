"""Matrices whose elements are code · scale + offset, with codes of 8 or 4 bits.

A row is cut into groups, each with its own scale and offset. `scales` and `offsets` are [rows,
groups], and `codes` are uint8 [rows, groups, bytes]. With 4 bits, the low halves of a group's bytes
hold its first half, and the high halves the rest, so that one load gives two whole vectors.
"""

from .. import dispatch
from ..functions import concat, zero_padded
from ..linalg import contract, leading
from ..ops import composite
from ..tensor import Tensor


def packed(levels: Tensor, bits: int) -> Tensor:
    """The codes for uint8 `levels` of [rows, groups, group size]."""
    if bits == 8:
        return levels
    low, high = levels.split(2, -1)
    return low | (high << 4)


def unpacked(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else concat([codes & 15, codes >> 4], -1)


def _dequantize(codes: Tensor, scales: Tensor, offsets: Tensor, bits: int) -> Tensor:
    """The matrix, as [rows, groups · group size]."""
    levels = unpacked(codes, bits).astype(scales.dtype)
    return (levels * scales.expand_dims(-1) + offsets.expand_dims(-1)).flatten(-2)


def _quantized_product(x: Tensor, *parts: Tensor, bits: int, width: int, by_rows: bool) -> Tensor:
    """With W the first `width` columns of the matrix: x @ W.T if `by_rows`, or else x @ W.

    It is one op so that a tape keeps the codes, and not the matrix.
    """
    matrix, batch = dispatch.apply(DEQUANTIZE, *parts, bits=bits), leading(x.ndim - 1)
    own = "nk" if by_rows else "kn"
    return contract(f"{batch}k,{own}->{batch}n", x, matrix._narrow(1, 0, width))


def matrix_gradient(along_rows: Tensor, along_columns: Tensor, codes: Tensor, bits: int) -> Tensor:
    """The sum of the outer products of [..., rows] and [..., width], cut into groups."""
    batch, (rows, groups, size) = leading(along_rows.ndim - 1), codes.shape
    whole, size = contract(f"{batch}n,{batch}k->nk", along_rows, along_columns), size * 8 // bits
    padding = [(0, 0), (0, groups * size - whole.shape[1])]
    return zero_padded(whole, padding)._reshape((rows, groups, size))


DEQUANTIZE, QUANTIZED_PRODUCT = composite(_dequantize), composite(_quantized_product)
# A plan would keep every matrix in floats from the forward pass to the backward one.
QUANTIZED_PRODUCT.shares_work = False
