"""The rows of a table's weights and state that a sparse gradient has."""

from typing import Any

from ... import trees
from ...record.errors import warn
from ...tensor import Tensor
from ...tensor.partial import Rows
from ..base import map_tensors, tensors_in
from ..options.groups import ResolvedGroup


def warn_of_missed_steps(group: ResolvedGroup, path: str) -> None:
    if group.is_elementwise and (problem := group.inner._on_missed_steps):
        warn(
            f"{path} is a sparse embedding, and {group.rule_name} needs every step of every row: "
            f"for a row that is seldom looked up, {problem}. Give the table another rule in a "
            "ParamGroup, or use sparse=False"
        )


def as_table(x: Tensor, grad: Rows) -> Tensor:
    """A buffer, or the flat scales of its blocks, with one row for each row of the parameter."""
    return x if x.shape == grad.shape else x.reshape(grad.shape[0], -1)


def rows_of(tree: Any, grad: Rows) -> Any:
    """The tree with only those rows of each tensor."""

    def taken(x: Tensor) -> Tensor:
        (rows,) = grad.taken_from([as_table(x, grad)])
        return rows if x.shape == grad.shape else rows.flatten()

    return map_tensors(taken, tree)


def with_rows(tree: Any, grad: Rows, rows: Any) -> Any:
    """The inverse of `rows_of`, in new memory. All that is not a tensor comes from `rows`."""
    tables = iter(tensors_in(tree))

    def put(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        table = as_table(old := next(tables), grad)
        return grad.put_into(table, x.reshape(len(grad.values), *table.shape[1:])).reshape(
            old.shape
        )

    return trees.map_leaves(put, rows)
