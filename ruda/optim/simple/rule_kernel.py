"""An element-wise rule's `step`, traced into a kernel for many parameters."""

import operator
import struct
from typing import Any

import numpy as np

from ...kernel import multi_tensor, strides
from ...kernel.graph import Graph
from ...tensor import Tensor, dtypes, random, where
from ...tensor.dtypes import FLOAT64, DType
from ...tensor.partial import Gradient
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from ...tensor.tracing import CaptureError
from ..base import TracedScalars
from ..options.groups import ResolvedGroup
from ..options.small_state import Storage, block_for, dither
from .record import tagged, untagged

_TRACES = 8  # a user's rule is traced this often, so that a random choice in Python shows
_ANY_SHAPE = (2,)  # for a rule that does not read the shape
_WHOLE = Storage()


def rule_inputs(
    group: ResolvedGroup, value: Tensor, grad: Tensor, master: Tensor | None, factors: list[Any]
) -> tuple[Tensor, Tensor]:
    """The parameter and the unscaled, clipped gradient, as the rule sees them."""
    working = dtypes.working(value.dtype)
    if master is not None:  # stale wherever the user has changed the weights
        value = where(master.astype(value.dtype) == value, master, value.astype(working))
    grad = grad.astype(working)
    for factor in factors:
        grad = grad * (factor.astype(working) if isinstance(factor, Tensor) else factor)
    if group.clipping and not group.clips_by_norm:
        grad = group.clipping.clip_gradient(grad)
    return value, -grad if group.maximize else grad


def _scalar_names(group: ResolvedGroup) -> list[str]:
    return list(group.inner._scalars_for(1.0, group.inner._counters_after(1.0, group.counters)))


def _traced_shape(group: ResolvedGroup, value: Gradient) -> Shape:
    return _ANY_SHAPE if group.is_built_in else value.shape  # a user's rule may read the shape


def storage_for(group: ResolvedGroup, value: Gradient, by_rows: bool) -> Storage:
    """How the buffers of a parameter like `value` are kept."""
    if not (group.state_dtype and group.state_names):
        return _WHOLE
    key = "small", _traced_shape(group, value), dtypes.working(value.dtype)
    if key not in group.kernels:
        group.kernels[key] = _small_buffers(group, *key[1:])
    if not (small := group.kernels[key]):
        return _WHOLE
    block = block_for(value.shape, by_rows) if group.state_dtype == "int8" else 0
    return Storage(group.state_dtype, small, block)


def _small_buffers(group: ResolvedGroup, shape: Shape, dtype: DType) -> tuple[str, ...]:
    """All but those that start from the weights, and so need as many digits as weights do."""
    graph = Graph(dtype)
    param = graph.input(shape, dtype, strides.dense(shape))
    try:
        first = random.call_using(random.Stream(0), group.inner._first_buffers, param)
    except CaptureError as error:
        raise TypeError(
            f"with state_dtype, {group.rule_name}.init_state may not read a tensor's values"
        ) from error
    weights = [
        name for name, x in first.items() if param._value in multi_tensor.sources(graph, [x])
    ]
    return tuple(
        name for name in group.state_names if name not in (*weights, *group.inner._wide_buffers)
    )


class FusedRule:
    """A group's rule as a kernel over rows of (parameter, gradient, result, *buffers)."""

    def __init__(
        self, group: ResolvedGroup, value: Gradient, grad_dtype: DType, traced: Any, dithers: bool
    ) -> None:
        self.group, self.backend, self.dithers = group, value.backend, dithers
        self.kernel = value.backend._multi_tensor_kernel(traced)
        self.scalar_names = _scalar_names(group)
        self.counters_of = operator.itemgetter(*group.counters)
        self.row = struct.Struct(f"{len(self.scalar_names) + dithers + group.unscales}d")
        self.fits_gradient = value.dtype == grad_dtype  # whether the result can take its memory

    def numbers(self, lr: float, counters: list[dict[str, Any]], unscale: float) -> Array:
        """The kernel's scalars as float64, with a row for each parameter. Mostly all are equal."""
        if counters.count(counters[0]) == len(counters):
            table = self._row(lr, counters[0], unscale) * len(counters)
        else:
            distinct = {tuple(own.values()): own for own in counters}
            rows = {key: self._row(lr, own, unscale) for key, own in distinct.items()}
            table = b"".join([rows[tuple(own.values())] for own in counters])
        return np.ndarray((len(counters), self.row.size // 8), FLOAT64, table)

    def _row(self, lr: float, counters: dict[str, Any], unscale: float) -> bytes:
        scalars = self.group.inner._scalars_for(lr, counters)
        numbers = [scalars[name] for name in self.scalar_names]
        if self.dithers:
            numbers.append(dither(counters["time"]))
        return self.row.pack(*numbers, unscale) if self.group.unscales else self.row.pack(*numbers)


def fused_rule(
    group: ResolvedGroup, value: Gradient, grad_dtype: DType, storage: Storage
) -> FusedRule | None:
    """The kernel for a parameter like `value`, or None if it needs `rule.step` itself."""
    if not (group.is_elementwise and value.backend._has_kernels and value.size):
        return None
    # Shapes that give equal traces share a kernel.
    shape, form = _traced_shape(group, value), (value.dtype, grad_dtype, storage)
    by_shape, by_trace = group.kernels.setdefault((value.backend, *form), ({}, {}))
    if shape not in by_shape:
        traces = {_trace(group, shape, *form) for _ in range(1 if group.is_built_in else _TRACES)}
        if len(traces) > 1:
            raise TypeError(
                f"{group.rule_name}.update is traced once, but does something else on "
                "each call. Draw noise with Tensor.random, and compute what changes in scalars()"
            )
        if (traced := traces.pop()) is not None and traced not in by_trace:
            by_trace[traced] = FusedRule(group, value, grad_dtype, traced, bool(storage.small))
        by_shape[shape] = by_trace.get(traced)
    result: FusedRule | None = by_shape[shape]
    return result


def _trace(
    group: ResolvedGroup, shape: Shape, dtype: DType, grad_dtype: DType, storage: Storage
) -> multi_tensor.Traced | None:
    """`rule.step` on one row. None if it draws random numbers, or fuses only for vectors."""
    working, names = dtypes.working(dtype), _scalar_names(group)
    masters = [] if working == dtype else [working]
    operands = {name: storage.operands(name, working) for name in group.state_names}
    own_scalars = len(names) + bool(storage.small)

    def update(tensors: list[Tensor], scalars: list[Tensor]) -> dict[int, Tensor]:
        value, grad, _, *buffers = tensors
        master, rest = buffers.pop() if masters else None, iter(buffers)
        value, grad = rule_inputs(group, value, grad, master, scalars[own_scalars:])
        numbers = [scalar.astype(working) for scalar in scalars[:own_scalars]]
        state = {k: storage.load([next(rest) for _ in x], working) for k, x in operands.items()}
        rate: Any = TracedScalars(zip(names, numbers))
        value, state = group.rule.step(
            rate, value, grad, tagged(group.counters | state, group.sides)
        )
        threshold, state = numbers[-1] if storage.small else None, untagged(state)[0]
        buffers = [x for name in operands for x in storage.store(name, state[name], threshold)]
        return dict(enumerate([value.astype(dtype), *buffers, *(value for _ in masters)], 2))

    row = [dtype, grad_dtype, dtype, *(x for own in operands.values() for x in own), *masters]
    scalars, probe = own_scalars + group.unscales + group.clips_by_norm, random.Stream(0)
    try:
        return random.call_using(
            probe, multi_tensor.trace, update, row, scalars, shape, storage.block
        )
    except TypeError:
        if not probe.draws:
            if shape == _ANY_SHAPE:
                raise
            _trace(
                group, _ANY_SHAPE, dtype, grad_dtype, storage
            )  # raises if it is not element-wise
        return None
