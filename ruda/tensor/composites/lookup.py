"""The lookup of a sparse embedding."""

from .. import dispatch, ops
from ..ops import composite
from ..tensor import Tensor


def _sparse_take(table: Tensor, rows: Tensor, padding: int | None) -> Tensor:
    """`take`, whose gradient has only the rows that were taken, and not the row `padding`."""
    return dispatch.apply(ops.TAKE, table, rows)


SPARSE_TAKE = composite(_sparse_take)
SPARSE_TAKE.widens = False  # which would convert the whole table
