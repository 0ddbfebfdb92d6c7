"""Products and diagonals. Integers stay integers."""

import math
from collections.abc import Sequence

from ..tensor import Tensor, dtypes, shapes, stack
from ..tensor.dtypes import BOOL, DTypeLike
from .matrices import dot_products, expect_matrices, one_dtype, paired_vectors


def _expect_numbers(name: str, a: Tensor) -> None:
    if a.dtype == BOOL:
        raise TypeError(f"{name}: not defined for bool; convert with astype")


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 @ x2`"""
    return Tensor.__matmul__(x1, x2)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """The last two axes exchanged."""
    return expect_matrices("matrix_transpose", x).mT


def matvec(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Matrices [..., m, n] times vectors [..., n]. Their batches broadcast."""
    a, b = one_dtype("matvec", expect_matrices("matvec", x1), x2)
    _expect_numbers("matvec", a)
    if a.shape[-1:] != b.shape[-1:]:
        raise ValueError(f"matvec: the last sizes of shapes {a.shape} and {b.shape} do not match")
    shapes.broadcast("matvec", a.shape[:-2], b.shape[:-1])
    return (a @ b[..., None])[..., 0]


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Σ x1·x2 along `axis`. The other axes broadcast."""
    a, b = paired_vectors("vecdot", x1, x2, axis)
    _expect_numbers("vecdot", a)
    wide = (x.astype(dtypes.working(x.dtype)) for x in (a, b))
    return dot_products(*wide).astype(a.backend._sum_dtype(a.dtype))


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """out[..., i, j] = x1[..., i]·x2[..., j]. The batches broadcast."""
    a, b = one_dtype("outer", x1, x2)
    if not a.ndim or not b.ndim:
        raise ValueError(f"outer: needs vectors, got shapes {a.shape} and {b.shape}")
    shapes.broadcast("outer", a.shape[:-1], b.shape[:-1])
    return a[..., None] * b[..., None, :]


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of 3 elements along `axis`. The other axes broadcast."""
    a, b = paired_vectors("cross", x1, x2, axis)
    _expect_numbers("cross", a)
    if a.shape[-1] != 3:
        raise ValueError(f"cross: axis {axis} of shape {x1.shape} must have size 3")
    dtype = a.dtype
    a, b = (x.astype(dtypes.working(dtype)) for x in (a, b))
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis).astype(dtype)


def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """The sum of products over pairs of axes. The other axes of `x1` come before those of `x2`.

    `axes` lists those of `x1` and their partners in `x2`. A number n pairs the last n axes of `x1`
    with the first n of `x2`.
    """
    name, (a, b) = "tensordot", one_dtype("tensordot", x1, x2)
    _expect_numbers(name, a)
    problem = (
        f"{name}: axes {axes} do not pair axes of equal size in shapes {a.shape} and {b.shape}"
    )
    if not isinstance(axes, Sequence):
        (count,) = shapes.integers(name, [axes])
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise ValueError(problem)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(problem)
    (left, a_summed, a_kept), (right, b_summed, b_kept) = map(_as_matrix, (a, b), axes)
    if a_summed != b_summed:
        raise ValueError(problem)
    return (left @ right.T).reshape((*a_kept, *b_kept))


def _as_matrix(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, shapes.Shape, shapes.Shape]:
    """A matrix whose rows run over `axes`, the sizes of those, and the sizes of the other axes."""
    name = "tensordot"
    others = [axis for axis in range(x.ndim) if axis not in shapes.axes_of(name, axes, x.shape)]
    moved = x.transpose([*others, *shapes.integers(name, axes)])
    kept, summed = moved.shape[: len(others)], moved.shape[len(others) :]
    return moved.reshape(math.prod(kept), math.prod(summed)), summed, kept


def _diagonal(name: str, x: Tensor, offset: int) -> Tensor:
    height, width = expect_matrices(name, x).shape[-2:]
    (offset,) = shapes.integers(name, [offset])
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(height - row, width - column), 0)
    return x.flatten(-2)[..., row * width + column :: width + 1][..., :length]


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """out[..., i] = x[..., i, i + offset]. A negative offset is below the main diagonal."""
    return _diagonal("diagonal", x, offset)


def trace(x: Tensor, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """The sum of `diagonal(x, offset=offset)`, which is first converted to `dtype` if given."""
    values = _diagonal("trace", x, offset)
    return values.sum(-1) if dtype is None else values.astype(dtype).sum(-1).astype(dtype)
