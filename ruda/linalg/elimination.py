"""The two routines of LAPACK that NumPy does not expose: triangular solves, and LU.

Both halve the matrix recursively, so that nearly all their work is done by matrix products.
"""

import math

import numpy as np

from ..tensor.protocol import Array

_LEAF = 32  # the size up to which a triangle goes to LAPACK whole


def substituted(a: Array, b: Array, lower: bool) -> Array:
    """The x of a·x = b, for triangular matrices without a zero on the diagonal."""
    x = np.array(b, order="C")
    _substitute(a, x, lower)
    return x


def _substitute(a: Array, x: Array, lower: bool) -> None:
    size = a.shape[-1]
    if size <= _LEAF:
        # LAPACK exchanges no rows of an upper triangle, so its solve is back substitution.
        # A lower triangle is an upper one when it is read backwards.
        order = slice(None, None, -1 if lower else 1)
        x[..., order, :] = np.linalg.solve(a[..., order, order], x[..., order, :])
        return
    head, tail = slice(None, size // 2), slice(size // 2, None)
    first, second = (head, tail) if lower else (tail, head)
    _substitute(a[..., first, first], x[..., first, :], lower)
    x[..., second, :] -= a[..., second, first] @ x[..., first, :]
    _substitute(a[..., second, second], x[..., second, :], lower)


def packed_lu(a: Array) -> tuple[Array, Array]:
    """L below the diagonal and U from it on, and the row of `a` that each row of L·U is."""
    count, (height, width) = math.prod(a.shape[:-2]), a.shape[-2:]
    packed = a.reshape(count, height, width).copy()
    rows = np.tile(np.arange(height, dtype=np.int64), (count, 1))
    if packed.size:
        _factor_columns(packed, rows, 0, min(height, width))
        if width > height:
            _eliminate(packed, 0, height, width)
    return packed.reshape(a.shape), rows.reshape(a.shape[:-1])


def _factor_columns(a: Array, rows: Array, start: int, stop: int) -> None:
    if stop - start > 1:
        middle = (start + stop) // 2
        _factor_columns(a, rows, start, middle)
        _eliminate(a, start, middle, stop)
        _factor_columns(a, rows, middle, stop)
        return
    each, largest = np.arange(len(a)), start + np.abs(a[:, start:, start]).argmax(axis=1)
    for x in (a, rows):
        x[each, largest], x[:, start] = x[:, start].copy(), x[each, largest]
    pivot = a[:, start, start, None]
    a[:, stop:, start] /= np.where(pivot == 0, 1, pivot)  # below a pivot of 0 all is 0 already


def _eliminate(a: Array, start: int, middle: int, stop: int) -> None:
    """Apply the factored columns from `start` to `middle` to those from `middle` to `stop`."""
    done, rest = slice(start, middle), slice(middle, stop)
    if middle - start > 1:
        triangle = np.tril(a[:, done, done], -1) + np.eye(middle - start, dtype=a.dtype)
        _substitute(triangle, a[:, done, rest], lower=True)
    a[:, middle:, rest] -= a[:, middle:, done] @ a[:, done, rest]
