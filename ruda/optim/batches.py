"""The update of all parameters that share a rule, dtypes and a backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..tensor import Backend, Tensor, concat, dtypes, stack, where
from ..tensor.dtypes import FLOAT64, DType
from .groups import Treatment
from .slots import Slot
from .states import map_tensors

Prepared = tuple[list[Tensor], Callable[[], None]]
_SHRINK = 2.0**-600  # keeps the squares of the largest float64 values finite


class Batch:
    """`prepare` does all that can fail and changes nothing. What it returns does the writes."""

    def __init__(self, treatment: Treatment, value: Tensor, grad: Tensor) -> None:
        self.treatment, self.backend = treatment, grad.backend
        self.dtype, self.grad_dtype = value.dtype, grad.dtype
        # For each parameter: its place among the leaves, its slot, its value, its gradient, and
        # whether the gradient's memory may take the new value.
        self.rows: list[tuple[int, Slot, Tensor, Tensor, bool]] = []
        self.kernel: Any = None  # the sweep and the names of its scalars, once `prepare` fused it
        self.scales: Tensor | None = None  # from clipping by norm, float64, one for each row

    def norms(self) -> Tensor:
        """The norm of each gradient, in float64 on the device."""
        grads, sweep = [row[3] for row in self.rows], _square_sum(self.backend, self.grad_dtype)
        if sweep is None:
            return stack([grad.astype(FLOAT64).norm() for grad in grads])
        norms: Tensor = sweep(grads, np.ones((len(grads), 1))).sqrt()
        if self.grad_dtype != FLOAT64:
            return norms
        shrunk = sweep(grads, np.full((len(grads), 1), _SHRINK)).sqrt()
        return where(norms.isfinite(), norms, shrunk / _SHRINK)

    def prepare(self, lr: float, unscale: float) -> Prepared:
        """The new values, which hold their contents only after the returned function has run."""
        lr *= self.treatment.lr_factor
        if self.treatment.is_elementwise:
            key = (self.backend, self.dtype, self.grad_dtype, unscale != 1)
            if (kernel := self.treatment.kernels.get(key, False)) is False:
                kernel = self.treatment.kernels[key] = self._compile(unscale != 1)
            if kernel is not None:
                self.kernel = kernel
                return self._prepare_fused(kernel, lr, unscale)
        return self._prepare_each(lr, unscale)

    def _inputs(
        self, value: Tensor, grad: Tensor, master: Any, factors: Sequence[Any]
    ) -> tuple[Tensor, Tensor]:
        """The parameter and the unscaled, clipped gradient, as the rule sees them."""
        working, clipping = dtypes.working(self.dtype), self.treatment.clipping
        if master is not None:  # stale wherever the user has changed the weights
            value = where(master.astype(self.dtype) == value, master, value.astype(working))
        grad = grad.astype(working)
        for factor in factors:
            grad = grad * (factor.astype(working) if isinstance(factor, Tensor) else factor)
        if clipping and clipping.kind == "value":
            grad = clipping.clip_gradient(grad)
        return value, grad

    def _compile(self, unscales: bool) -> Any:
        rule, working = self.treatment.rule, dtypes.working(self.dtype)
        names, has_master = list(rule.scalars(1.0, 1)), working != self.dtype
        count = len(self.treatment.state_names)

        def update(tensors: list[Tensor], scalars: list[Tensor]) -> dict[int, Tensor]:
            value, grad, _, *buffers = tensors
            master = buffers.pop() if has_master else None
            value, grad = self._inputs(value, grad, master, scalars[len(names) :])
            named = {name: scalar.astype(working) for name, scalar in zip(names, scalars)}
            value, buffers = rule._apply(value, grad, buffers, named)
            return dict(enumerate([value.astype(self.dtype), *buffers, *[value] * has_master], 2))

        row = [self.dtype, self.grad_dtype, self.dtype, *[working] * (count + has_master)]
        sweep = self.backend._sweep(update, row, len(names) + unscales + (self.scales is not None))
        return sweep and (sweep, names)

    def _prepare_fused(self, kernel: Any, lr: float, unscale: float) -> Prepared:
        (sweep, names), backend, rule = kernel, self.backend, self.treatment.rule
        state_names, can_reuse = self.treatment.state_names, self.dtype == self.grad_dtype
        tensors: list[Tensor] = []
        results, times = [], []
        for _, slot, value, grad, is_owned in self.rows:
            result = grad if is_owned and can_reuse else backend._empty(value.shape, value.dtype)
            state = slot.state
            tensors += (
                backend._contiguous(value),
                grad,
                result,
                *[state[name] for name in state_names],
            )
            if slot.master is not None:
                tensors.append(slot.master)
            results.append(result)
            times.append(state["time"] + 1)
        by_time = {}
        for time in set(times):
            scalars = rule.scalars(lr, time)
            by_time[time] = [scalars[name] for name in names] + [unscale] * (unscale != 1)
        if len(by_time) == 1:
            numbers = np.array([by_time[times[0]]], np.float64).repeat(len(times), axis=0)
        else:
            numbers = np.array([by_time[time] for time in times], np.float64)

        def write() -> None:
            sweep(tensors, numbers, self.scales)
            for row, time in zip(self.rows, times):
                row[1].state["time"] = time

        return results, write

    def _prepare_each(self, lr: float, unscale: float) -> Prepared:
        rule, name, updates = self.treatment.rule, type(self.treatment.rule).__name__, []
        for number, (_, slot, value, grad, _) in enumerate(self.rows):
            factors: list[Any] = [unscale] * (unscale != 1)
            factors += [] if self.scales is None else [self.scales[number]]
            value, grad = self._inputs(value, grad, slot.master, factors)
            try:  # on a copy of the containers, in case the rule assigns to them and then fails
                result, state = rule.step(lr, value, grad, map_tensors(lambda x: x, slot.state))
            except ValueError as error:
                raise ValueError(f"step: {slot.path}: {error}") from error
            fits = isinstance(result, Tensor) and result.shape == value.shape
            if not fits or result.backend != value.backend:
                raise ValueError(
                    f"step: for {slot.path} of shape {value.shape}, {name} gave {result!r}"
                )
            updates.append((slot, result.astype(value.dtype), state))

        def write() -> None:
            for slot, result, state in updates:
                if state is not None or not self.treatment.is_elementwise:
                    slot.state = state
                slot.master = None if slot.master is None else result

        return [result.astype(self.dtype) for _, result, _ in updates], write


@functools.lru_cache(maxsize=64)
def _square_sum(backend: Backend, dtype: DType) -> Any:
    def squares(tensors: list[Tensor], scalars: list[Tensor]) -> Tensor:
        wide = tensors[0].astype(FLOAT64)
        return (wide * scalars[0] if dtype == FLOAT64 else wide) ** 2

    return backend._sweep(squares, [dtype], 1)


def joint_norm(batches: Sequence[Batch], norms: Sequence[Tensor]) -> Tensor:
    """The norm over several batches, on the first one's backend."""
    moved = [part._move(norms[0].backend, FLOAT64) for part in norms]
    joined = moved[0] if len(moved) == 1 else concat(moved)
    can_overflow = any(batch.grad_dtype == FLOAT64 for batch in batches)
    return joined.norm() if can_overflow else (joined * joined).sum().sqrt()


def set_clip_scales(batches: Sequence[Batch], norms: Sequence[Tensor], total: Tensor) -> None:
    """A global norm spans all the groups that share the optimizer's clipping, or else one group."""
    scopes: dict[Any, list[int]] = {}
    for number, batch in enumerate(batches):
        treatment, clipping = batch.treatment, batch.treatment.clipping
        if clipping and clipping.kind == "norm":
            batch.scales = clipping._scale(norms[number])
        elif clipping and clipping.kind == "global_norm":
            scope = clipping, treatment.has_own_clipping and treatment
            scopes.setdefault(scope, []).append(number)
    for (clipping, _), numbers in scopes.items():
        members = [batches[number] for number in numbers]
        is_all = len(members) == len(batches)
        scale = clipping._scale(
            total if is_all else joint_norm(members, [norms[n] for n in numbers])
        )
        for batch in members:
            batch.scales = scale._move(batch.backend, FLOAT64).broadcast_to(len(batch.rows))
