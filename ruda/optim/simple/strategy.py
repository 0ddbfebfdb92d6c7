"""Where a step may differ on several ranks. `ruda.distributed` has the other strategies."""

from ...module import Module, ParamId
from ...module.module import overrides_map
from ...module.visitors import params_of
from ...tensor.partial import Gradient
from ..base import M
from ..collective import distributed
from ..grads import GradientsParams, summed
from .fused import ImmediateQueue, StepInputs, UpdateQueue
from .state import OptimizerState


class Strategy:
    """The default, for one process. Each method leaves the step as it is."""

    stage = 0  # of ZeRO

    def states(self, states: OptimizerState) -> OptimizerState:
        """The state in the form in which this rank keeps it."""
        return states

    def reduce(
        self,
        module: Module,
        parts: list[GradientsParams],
        rates: tuple[float, ...],
        unscale: float,
        measures: bool,
    ) -> dict[ParamId, Gradient]:
        """The gradient of each id."""
        return summed(parts, module)

    def queue(self, module: Module, inputs: StepInputs) -> UpdateQueue:
        return ImmediateQueue(inputs) if overrides_map(module) else UpdateQueue(inputs)

    def finish(self, module: M) -> M:
        """The step's result, whose weights are not to be read yet."""
        return module


def strategy_for(module: Module, stage: int) -> Strategy:
    if not (stage or any(param.is_distributed for param in params_of(module))):
        return Strategy()
    strategy: Strategy = distributed().strategy_for(module, stage)
    return strategy
