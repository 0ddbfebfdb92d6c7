"""Running state inside an open window: each rank has its own, and a skipped step takes it back."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..module import Module, ModuleMapper, RunningState
from ..module.visitors import paths_by_id, running_states, transform
from ..record import RecorderError
from ..record.plain import field_of
from ..tensor import Tensor


def running_record(model: Module) -> dict[str, Any]:
    """For each state, its value after the last step and any update that is pending."""
    paths = paths_by_id(model)
    return {
        paths[state.id][0]: {
            "base": state._base.numpy(),
            "pending": None if state._pending is None else state._pending.numpy(),
        }
        for state in running_states(model)
    }


def with_running(model: Module, tree: Any) -> Module:
    class Restore(ModuleMapper):
        def map_state(self, state: RunningState) -> RunningState:
            # A tie may have been recorded under any of its paths.
            paths = paths_by_id(model)[state.id]
            path = next((path for path in paths if path in tree), paths[0])
            return _restored(state, path, field_of(tree, path, dict))

    result: Module = transform(model, Restore())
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
