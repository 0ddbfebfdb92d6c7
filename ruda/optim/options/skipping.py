"""The stage of a step that a guard has skipped."""

from ...module import ModuleMapper, ParamId, RunningState
from ...module.module import overrides_map
from ...module.visitors import running_states, transform
from ...tensor.partial import Gradient
from ..base import M
from ..grads import check_gradients


def skipped(module: M, grads: dict[ParamId, Gradient]) -> M:
    """The module as it was before this batch."""
    check_gradients("step", module, grads)
    result = module.map(rewind := _DropPendingState(running_states(module)))
    if overrides_map(module):  # which may have left some out
        result = transform(result, rewind)
    return result


class _DropPendingState(ModuleMapper):
    """A skipped step also forgets what its batch did to the running statistics."""

    def __init__(self, running: list[RunningState]) -> None:
        self.before = {state.id: state._base for state in running}

    def map_state(self, state: RunningState) -> RunningState:
        return state.map(lambda _: self.before[state.id])
