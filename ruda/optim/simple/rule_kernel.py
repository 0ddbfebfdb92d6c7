"""An element-wise rule's `step`, traced into a kernel for many parameters."""

import struct
from typing import Any

import numpy as np

from ...kernel import multi_tensor
from ...settings import is_built_in
from ...tensor import Tensor, dtypes, random, where
from ...tensor.dtypes import FLOAT64, DType
from ...tensor.protocol import Array
from ...tensor.shapes import Shape
from ..base import TracedScalars
from ..options.groups import ResolvedGroup
from .record import tagged, untagged

_TRACES = 8  # a user's rule is traced this often, so that a random choice in Python shows
_ANY_SHAPE = (2,)  # for a rule that does not read the shape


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
    return value, grad


class FusedRule:
    """A group's rule as a kernel over rows of (parameter, gradient, result, *buffers)."""

    def __init__(self, group: ResolvedGroup, value: Tensor, grad_dtype: DType, traced: Any) -> None:
        self.group, self.backend = group, value.backend
        self.kernel = value.backend._multi_tensor_kernel(traced)
        self.scalar_names = list(group.inner.scalars(1.0, 1))
        self.row = struct.Struct(f"{len(self.scalar_names) + group.unscales}d")
        self.fits_gradient = value.dtype == grad_dtype  # whether the result can take its memory

    def numbers(self, lr: float, times: list[int], unscale: float) -> Array:
        """The kernel's scalars as float64, with a row for each step count. Mostly all are equal."""
        if times.count(times[0]) == len(times):
            table = self._row(lr, times[0], unscale) * len(times)
        else:
            rows = {time: self._row(lr, time, unscale) for time in set(times)}
            table = b"".join([rows[time] for time in times])
        return np.ndarray((len(times), self.row.size // 8), FLOAT64, table)

    def _row(self, lr: float, time: int, unscale: float) -> bytes:
        scalars = self.group.inner.scalars(lr * self.group.lr_factor, time)
        own = map(scalars.__getitem__, self.scalar_names)
        return self.row.pack(*own, unscale) if self.group.unscales else self.row.pack(*own)


def fused_rule(group: ResolvedGroup, value: Tensor, grad_dtype: DType) -> FusedRule | None:
    """The kernel for a parameter like `value`, or None if it needs `rule.step` itself."""
    if not (group.is_elementwise and value.backend._has_kernels and value.size):
        return None
    # A user's rule may read the shape. Shapes that give equal traces share a kernel.
    is_trusted = is_built_in(type(group.inner))
    shape = _ANY_SHAPE if is_trusted else value.shape
    by_shape, by_trace = group.kernels.setdefault(
        (value.backend, value.dtype, grad_dtype), ({}, {})
    )
    if shape not in by_shape:
        count = 1 if is_trusted else _TRACES
        traces = {_trace(group, shape, value.dtype, grad_dtype) for _ in range(count)}
        if len(traces) > 1:
            raise TypeError(
                f"{type(group.inner).__name__}.update is traced once, but does something else on "
                "each call. Draw noise with Tensor.random, and compute what changes in scalars()"
            )
        if (traced := traces.pop()) is not None and traced not in by_trace:
            by_trace[traced] = FusedRule(group, value, grad_dtype, traced)
        by_shape[shape] = by_trace.get(traced)
    result: FusedRule | None = by_shape[shape]
    return result


def _trace(
    group: ResolvedGroup, shape: Shape, dtype: DType, grad_dtype: DType
) -> multi_tensor.Traced | None:
    """`rule.step` on one row. None if it draws random numbers, or fuses only for vectors."""
    working, names = dtypes.working(dtype), list(group.inner.scalars(1.0, 1))
    masters = [] if working == dtype else [working]

    def update(tensors: list[Tensor], scalars: list[Tensor]) -> dict[int, Tensor]:
        value, grad, _, *buffers = tensors
        master = buffers.pop() if masters else None
        value, grad = rule_inputs(group, value, grad, master, scalars[len(names) :])
        rate: Any = TracedScalars(zip(names, [scalar.astype(working) for scalar in scalars]))
        state = tagged({"time": 0, **dict(zip(group.state_names, buffers))}, group.sides)
        value, state = group.rule.step(rate, value, grad, state)
        buffers = [untagged(state)[0][name] for name in group.state_names]
        return dict(enumerate([value.astype(dtype), *buffers, *(value for _ in masters)], 2))

    row = [dtype, grad_dtype, dtype, *(working for _ in group.state_names), *masters]
    scalars, probe = len(names) + group.unscales + group.clips_by_norm, random.Stream(0)
    try:
        return random.call_using(probe, multi_tensor.trace, update, row, scalars, shape)
    except TypeError:
        if not probe.draws:
            if shape == _ANY_SHAPE:
                raise
            _trace(group, _ANY_SHAPE, dtype, grad_dtype)  # raises if it is not element-wise at all
        return None
