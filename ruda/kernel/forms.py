"""The shapes and dtypes of an op's results, for a backend that only notes ops."""

import functools
from collections.abc import Sequence
from typing import Any

from ..tensor import Op, Tensor, tracing
from ..tensor.composites import scan
from ..tensor.dispatch import map_results
from ..tensor.dtypes import DType
from ..tensor.library import LibraryOp
from ..tensor.shapes import Shape
from . import strides
from .graph import Graph, KernelTable, Node


class Like:
    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype


def results_like(op: Op, float_dtype: DType, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """A `Like` for the result, or a tuple of them."""
    if op.infer is not None:
        return Like(*op.infer(*inputs, **attrs))
    if isinstance(op, LibraryOp):
        likes = [Like(*form) for form in op.forms(*inputs, **attrs)]
        return tuple(likes) if len(likes) > 1 else likes[0]
    if op is scan.SCAN:
        return tuple(Like(*form) for form in scan.result_forms(*inputs, **attrs))
    forms = [(x.shape, x.dtype) if type(x) is Tensor else _sample(x) for x in inputs]
    return _decomposed(op, float_dtype, tuple(forms), *attrs.items())


class _FormGraph(Graph):
    """A `scan` inside a composite is not unrolled here either."""

    kernels = KernelTable()


@_FormGraph.kernels.of(scan.SCAN)
def _scan(graph: Graph, *inputs: Any, **attrs: Any) -> tuple[Node, ...]:
    return tuple(graph.buffer(*form) for form in scan.result_forms(*inputs, **attrs))


def _sample(value: Any) -> Any:
    return 1.0 if isinstance(value, tracing.Placeholder) else value


@functools.lru_cache(maxsize=1024)
def _decomposed(op: Op, float_dtype: DType, forms: Any, *attrs: tuple[str, Any]) -> Any:
    graph = _FormGraph(float_dtype)
    inputs = [
        graph.input(x[0], x[1], strides.dense(x[0])) if type(x) is tuple else x for x in forms
    ]
    results = tracing.untraced(graph.apply, (op, *inputs), dict(attrs))
    return map_results(lambda x: Like(x.shape, x.dtype), results)
