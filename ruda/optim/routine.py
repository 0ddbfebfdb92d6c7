"""The step in the steady state, for models so small that Python is most of its cost."""

from __future__ import annotations

from collections.abc import Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from ..module import ParamId
from ..module.param import assemble, on_base
from ..tensor import Tensor
from .batches import Batch


class Routine:
    """Repeats a fused update of one batch, on the very leaves that the last step returned.

    Their shapes, flags and state are then known to fit, and only the gradients need a check.
    """

    def __init__(self, batch: Batch, kernel: Any, leaves: Sequence[Any]) -> None:
        self.leaves, self._treatment, self._backend = leaves, batch.treatment, batch.backend
        self._sweep, self._names = kernel
        self._states = [row[1].state for row in batch.rows]
        self._values = [on_base(leaves[row[0]]._value) for row in batch.rows]
        self._rows = [
            (at, leaves[at]._id, leaves[at]._mapper, leaves[at]._value.backend._leaf)
            for at, *_ in batch.rows
        ]
        names = batch.treatment.state_names
        self._buffers = [[state[name] for name in names] for state in self._states]

    @staticmethod
    def after(batches: list[Batch], leaves: Sequence[Any]) -> Routine | None:
        """The routine that repeats the step which gave `leaves`, if that was a plain one."""
        if len(batches) != 1 or not (kernel := batches[0].kernel):
            return None
        rows = batches[0].rows
        are_plain = all(
            x[1].master is None and leaves[x[0]]._value.backend.is_autodiff for x in rows
        )
        in_step = len({row[1].state["time"] for row in rows}) == 1
        return Routine(batches[0], kernel, leaves) if are_plain and in_step else None

    def run(self, lr: float, grads: dict[ParamId, Tensor]) -> list[Any] | None:
        """The new leaves, or None, with nothing changed, if these gradients need the full step."""
        if len(grads) != len(self._rows):
            return None
        backend, is_private, results = self._backend, self._backend._is_private, []
        tensors: list[Tensor] = []
        for row, value, buffers in zip(self._rows, self._values, self._buffers):
            if getrefcount(grads.get(row[1])) != 2:  # by the dict, and as this call's argument
                return None
            grad = grads[row[1]]
            fits = grad.shape == value.shape and grad.dtype is value.dtype
            if not (fits and grad.backend is backend and is_private(grad)):
                return None
            tensors += (value, grad, grad, *buffers)
            results.append(grad)
        time, treatment = self._states[0]["time"] + 1, self._treatment
        scalars = treatment.rule.scalars(lr * treatment.lr_factor, time)
        numbers = np.array([[scalars[name] for name in self._names]], np.float64)
        self._sweep(tensors, numbers.repeat(len(results), 0))
        leaves = list(self.leaves)
        for (at, id, mapper, as_leaf), result, state in zip(self._rows, results, self._states):
            leaves[at], state["time"] = assemble(id, as_leaf(result), mapper), time
        self.leaves, self._values = leaves, results
        return leaves
