"""Running state inside an open window: each rank has its own, and a skipped step takes it back."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..module import Module, RunningState
from ..module.walker import flatten
from ..record import RecorderError
from ..record.plain import field_of
from ..tensor import Tensor


def running_record(model: Module) -> dict[str, Any]:
    """For each state, its value after the last step and any update that is pending."""
    layout, leaves = flatten(model)
    return {
        layout.path(at): {
            "base": leaves[at]._base.numpy(),
            "pending": None if leaves[at]._pending is None else leaves[at]._pending.numpy(),
        }
        for at in layout.states
    }


def with_running(model: Module, tree: Any) -> Module:
    layout, leaves = flatten(model)
    restored = list(leaves)
    for at in layout.states:
        # A tie may have been recorded under any of its paths.
        path = next((path for path in layout.places[at] if path in tree), layout.path(at))
        restored[at] = _restored(leaves[at], path, field_of(tree, path, dict))
    result: Module = layout.build(restored)
    return result


def _restored(state: RunningState, path: str, saved: dict[str, Any]) -> RunningState:
    def tensor(name: str, like: Tensor) -> Tensor:
        if (array := field_of(saved, name, np.ndarray)).shape != like.shape:
            raise RecorderError(
                f"{path} has shape {array.shape}, but the module needs {like.shape}"
            )
        return Tensor(array, like.backend, like.dtype)

    state = state.map(lambda value: tensor("base", value))
    if saved.get("pending") is not None:
        state.update(tensor("pending", state.value))
    return state
