"""`UpdateQueue`: one kernel for all the parameters that share an element-wise rule.

`_step_now` is Burn's update of one parameter. The rest of this file is its optimization: the same
`rule.step`, traced once, and launched over many parameters at the end of the step.
"""

import copy
import operator
import struct
from collections import defaultdict
from itertools import repeat
from sys import getrefcount
from typing import Any

import numpy as np

from ... import trees
from ...kernel import multi_tensor
from ...module import ParamId
from ...tensor import Tensor, dtypes, random, where
from ...tensor.dtypes import DType
from ...tensor.references import ONE_HOLDER
from ...tensor.shapes import Shape
from ...transaction import Transaction
from ..base import M, TracedScalars
from ..options.groups import ResolvedGroup
from ..options.norms import GradientScale
from .record import tagged, untagged
from .state import ParamState

_TRACES = 8  # of a user's rule, so that even a coin that it tosses in Python is likely to show


def take_over(grads: dict[ParamId, Tensor]) -> tuple[dict[ParamId, Tensor], set[ParamId]]:
    """The gradients, contiguous, and the ids of those whose memory may take the new weights."""
    spare = {
        id
        for id in grads
        if getrefcount(grads[id]) == ONE_HOLDER and grads[id].backend._is_private(grads[id])
    }
    own = dict(grads)
    for id in grads.keys() - spare if len(spare) < len(grads) else ():
        own[id] = grads[id].backend._contiguous(grads[id])
        if own[id] is not grads[id]:
            spare.add(id)
    return own, spare


def _rule_inputs(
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

    def numbers(self, lr: float, time: int, unscale: float) -> bytes:
        """The kernel's scalars for one row, as float64."""
        scalars = self.group.inner.scalars(lr * self.group.lr_factor, time)
        own = map(scalars.__getitem__, self.scalar_names)
        return self.row.pack(*own, unscale) if self.group.unscales else self.row.pack(*own)


def fused_rule(group: ResolvedGroup, value: Tensor, grad_dtype: DType) -> FusedRule | None:
    """The kernel for a parameter like `value`, or None if it needs `rule.step` itself."""
    if not (group.is_elementwise and value.backend._has_kernels and value.size):
        return None
    # A user's rule may read the shape. Shapes that give equal traces share a kernel.
    is_own = type(group.inner).__module__.startswith("ruda.")
    shape, kind = (2,) if is_own else value.shape, (value.backend, value.dtype, grad_dtype)
    if (kind, shape) not in group.kernels:
        traces = {_trace(group, shape, *kind[1:]) for _ in range(1 if is_own else _TRACES)}
        if len(traces) > 1:
            raise TypeError(
                f"{type(group.inner).__name__}.update is traced once, but does something else on "
                "each call. Draw noise with Tensor.random, and compute what changes in scalars()"
            )
        if (traced := traces.pop()) is not None and (kind, traced) not in group.kernels:
            group.kernels[kind, traced] = FusedRule(group, value, grad_dtype, traced)
        group.kernels[kind, shape] = group.kernels.get((kind, traced))
    result: FusedRule | None = group.kernels[kind, shape]
    return result


def _trace(
    group: ResolvedGroup, shape: Shape, dtype: DType, grad_dtype: DType
) -> multi_tensor.Traced | None:
    """`rule.step` on one row. None if it draws random numbers, which a kernel would not renew."""
    working, names = dtypes.working(dtype), list(group.inner.scalars(1.0, 1))
    masters = [] if working == dtype else [working]

    def update(tensors: list[Tensor], scalars: list[Tensor]) -> dict[int, Tensor]:
        value, grad, _, *buffers = tensors
        master = buffers.pop() if masters else None
        value, grad = _rule_inputs(group, value, grad, master, scalars[len(names) :])
        rate: Any = TracedScalars(zip(names, [scalar.astype(working) for scalar in scalars]))
        state = tagged({"time": 0, **dict(zip(group.state_names, buffers))}, group.sides)
        value, state = group.rule.step(rate, value, grad, state)
        buffers = [untagged(state)[0][name] for name in group.state_names]
        return dict(enumerate([value.astype(dtype), *buffers, *(value for _ in masters)], 2))

    row = [dtype, grad_dtype, dtype, *(working for _ in group.state_names), *masters]
    scalars, probe = len(names) + group.unscales + group.clips_by_norm, random.Stream(0)
    try:
        with random.using(probe):
            return multi_tensor.trace(update, row, scalars, shape)
    except TypeError:
        if probe.draws:
            return None
        raise


def _new_batch() -> tuple[list[ParamState], list[Tensor]]:
    return [], []


class UpdateQueue:
    """Collects the updates of a step. Nothing changes before its transaction is committed."""

    def __init__(
        self, lr: float, scale: GradientScale, spare: set[ParamId], transaction: Transaction
    ) -> None:
        self.lr, self.scale, self.spare, self.transaction = lr, scale, spare, transaction
        # For each kernel: the parameters' states, and their rows end to end.
        self._batches: dict[FusedRule, tuple[list[ParamState], list[Tensor]]]
        self._batches = defaultdict(_new_batch)
        self.stream: random.Stream | None = None  # a copy for the rules to draw from

    def add(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        """The new value. On the fused path it is the memory that the launch will fill."""
        fused, result = state.fused, grad
        if fused is None:
            return self._step_now(value, grad, state)
        if not (fused.fits_gradient and state.id in self.spare):
            result = grad.backend._empty(value.shape, value.dtype)
        states, tensors = self._batches[fused]
        states.append(state)
        tensors += value, grad, result
        tensors += state.buffers
        return result

    def _step_now(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        group, dtype = state.group, value.dtype
        factors: list[Any] = [self.scale.unscale] if group.unscales else []
        if group.clips_by_norm:
            factors.append(self.scale.clip_scales([state.id], grad.backend).reshape(()))
        value, grad = _rule_inputs(group, value, grad, state.master, factors)
        self.stream = self.stream or copy.copy(random.stream())
        draws, lr = self.stream.draws, self.lr * group.lr_factor
        try:  # on a copy of the containers, in case the rule assigns to them and then fails
            with random.using(self.stream):
                result, new_state = group.rule.step(lr, value, grad, trees.copied(state.state))
        except ValueError as error:
            raise ValueError(f"step: {state.path}: {error}") from error
        fits = isinstance(result, Tensor) and result.shape == value.shape
        if not fits or result.backend != value.backend:
            name = type(group.inner).__name__
            raise ValueError(
                f"step: for {state.path} of shape {value.shape}, {name} gave {result!r}"
            )
        result = result.astype(value.dtype)
        if new_state is not None or not group.is_elementwise:
            self.transaction.add(setattr, state, "state", new_state)
        if state.master is not None:
            self.transaction.add(setattr, state, "master", result)
        if self.stream.draws != draws:
            self.transaction.add(setattr, random.stream(), "draws", self.stream.draws)
        return result.astype(dtype)

    def finish(self, module: M) -> M:
        """Compile the launches and add them to the transaction. Returns the step's module."""
        self._prepare_launches(self.transaction)
        return module

    def _prepare_launches(self, transaction: Transaction) -> None:
        for fused, (states, tensors) in self._batches.items():
            group, fields, scales = fused.group, [state.fields for state in states], None
            times = [own["time"] + 1 for own in fields]
            rows = {time: fused.numbers(self.lr, time, self.scale.unscale) for time in set(times)}
            table = b"".join(map(rows.__getitem__, times))
            numbers = np.ndarray((len(times), fused.row.size // 8), np.float64, table)
            if group.clips_by_norm:
                scales = self.scale.clip_scales([state.id for state in states], fused.backend)
            fused.kernel.prepare(transaction, tensors, numbers, scales)
            transaction.add(list, map(operator.setitem, fields, repeat("time"), times))
        self._batches.clear()


class ImmediateQueue(UpdateQueue):
    """For a module with a `map` of its own, which may read the new weights before it returns."""

    def add(self, value: Tensor, grad: Tensor, state: ParamState) -> Tensor:
        self.spare, draft, launch = set(), copy.copy(state), Transaction()
        draft.fused = state.fused
        result = super().add(value, grad, draft)
        self._prepare_launches(launch)
        launch.commit()  # which writes only to new memory
        self.transaction.add(vars(state).update, vars(draft))
        return result
