"""Running results of any associative function, and reductions of rows that share an index."""

import math
from collections.abc import Callable, Sequence

from ..autodiff.rules import RULES
from ..kernel.cpu.kernels import KERNELS, row_tasks
from ..kernel.cpu.program import Native, import_kernel
from ..kernel.graph import Graph, Node
from ..tensor import Tensor, concat, dtypes, maximum, minimum, ops, shapes, where
from ..tensor.dispatch import apply
from ..tensor.dtypes import INT64
from ..tensor.functions import assemble
from ..tensor.ops import composite

Parts = Sequence[Tensor]


def associative_scan(combine: Callable[[Parts, Parts], Parts], parts: Parts) -> Parts:
    """The running results of `combine(earlier, later)` along the first axis of all `parts`.

    Neighbours are combined, the pairs are scanned, and the gaps are filled in. That is linear work
    in log n rounds.
    """
    length = len(parts[0])
    if length < 2:
        return parts
    odd = associative_scan(combine, combine([x[:-1:2] for x in parts], [x[1::2] for x in parts]))
    even = combine([x[: (length - 1) // 2] for x in odd], [x[2::2] for x in parts])
    places = range(1), range(1, length, 2), range(2, length, 2)
    return [
        assemble([x[:1], *rest], [shapes.region_along(x.shape, 0, at) for at in places], x.shape)
        for x, *rest in zip(parts, odd, even)
    ]


def per_row(flags: Tensor, like: Tensor) -> Tensor:
    """One value for each row, in a shape that broadcasts to `like`."""
    return flags.reshape(len(flags), *[1] * (like.ndim - 1))


def reduce_rows(
    table: Tensor, rows: Tensor, values: Tensor, combine: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """`table` with each values[i] combined into row rows[i], in an order that `rows` decides.

    `combine(condition, a, b)` gives `b` where the condition does not hold.
    """

    def within_a_row(earlier: Parts, later: Parts) -> Parts:
        return later[0], combine(per_row(earlier[0] == later[0], values), earlier[1], later[1])

    order = rows.argsort()
    rows, values = apply(ops.TAKE, rows, order), apply(ops.TAKE, values, order)
    running = associative_scan(within_a_row, (rows, values))[1]
    is_last = rows != concat([rows[1:], Tensor.full(1, -1, rows.backend, INT64)])
    counts = where(is_last, Tensor.arange(len(rows), rows.backend) + 1, 0)
    ends = apply(ops.ADD_ROWS, counts, rows, shape=table.shape[:1])
    return combine(per_row(ends > 0, table), apply(ops.TAKE, running, maximum(ends - 1, 0)), table)


def _extreme_rows(table: Tensor, rows: Tensor, values: Tensor, largest: bool) -> Tensor:
    """The largest or smallest of each row of `table` and the `values` that `rows` sends there."""
    extreme = maximum if largest else minimum
    y = reduce_rows(table, rows, values, lambda holds, a, b: where(holds, extreme(a, b), b))
    if not (table.backend.tapes and dtypes.is_float(y.dtype)):
        return y
    # Pair by pair, three equal values would not get equal shares of the gradient.
    own, given, count = _hits(y, table, rows, values)
    moved = apply(ops.ADD_ROWS, where(given, values - values.detach(), 0.0), rows, shape=y.shape)
    moved = moved + where(own, table - table.detach(), 0.0)
    return where(y.isfinite(), y.detach() + moved / count, y)


def _hits(y: Tensor, table: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which elements of `table` and of `values` are the extremes, and how many share each."""
    own, given = (table == y) | table.isnan(), (values == apply(ops.TAKE, y, rows)) | values.isnan()
    count = apply(ops.ADD_ROWS, given.astype(dtypes.working(y.dtype)), rows, shape=y.shape)
    return own, given, count + own


def _extreme_rows_rule(
    y: Tensor, table: Tensor, rows: Tensor, values: Tensor, largest: bool
) -> Callable[[Sequence[bool], Tensor], list[Tensor | None]]:
    def pullback(wanted: Sequence[bool], g: Tensor) -> list[Tensor | None]:
        own, given, count = _hits(y, table, rows, values)
        share = (g / count).astype(g.dtype)
        for_table = where(own, share, 0.0) if wanted[0] else None
        for_values = where(given, apply(ops.TAKE, share, rows), 0.0) if wanted[2] else None
        return [for_table, None, for_values]

    return pullback


EXTREME_ROWS = composite(_extreme_rows)
RULES[EXTREME_ROWS] = _extreme_rows_rule


@KERNELS.of(EXTREME_ROWS)
def _on_cpu(graph: Graph, table: Node, rows: Node, values: Node, largest: bool) -> Node:
    """One pass over the values, where the decomposition sorts them."""
    dtype, height = table.dtype, table.shape[0]
    tasks = row_tasks(table.size * dtype.itemsize, 16)
    words = [rows.size, math.prod(table.shape[1:]) * dtype.itemsize, tasks, height]
    source = import_kernel("extremes", f"extreme_rows({dtype.name!r}, {largest})")
    inputs = [graph.contiguous(x) for x in (table, rows, values)]
    attrs = {"native": Native(source, words, tasks)}
    return graph.call(EXTREME_ROWS, inputs, attrs, table.shape, dtype)
