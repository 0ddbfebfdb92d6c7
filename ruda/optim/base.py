"""What an optimizer is, and the two ways to write an update rule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..module import Module
from ..tensor import Backend, Tensor, dtypes
from .states import map_tensors

if TYPE_CHECKING:
    from .adaptor import OptimizerAdaptor
    from .gradients import GradientsParams, MultiGradientsParams
    from .schedules import LrScheduler

M = TypeVar("M", bound=Module)


class Buffers:
    """Tensors by attribute."""

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

        def __setattr__(self, name: str, value: Tensor) -> None: ...


class Optimizer(ABC):
    """Updates a whole module."""

    @abstractmethod
    def step(self, lr: float | LrScheduler, module: M, grads: GradientsParams) -> M:
        """The module after one update. `grads` is consumed, and `module` stays as it is."""

    @abstractmethod
    def step_multi(self, lr: float | LrScheduler, module: M, grads: MultiGradientsParams) -> M:
        """The module after one update with the sum of gradients from several devices."""

    @abstractmethod
    def to_record(self) -> Any:
        """A snapshot of the state, which later steps do not change."""

    @abstractmethod
    def load_record(self, record: Any, module: Module | None = None) -> Self:
        """Take the state of a record, and return this optimizer."""


class SimpleOptimizer(ABC):
    """A rule that updates one tensor. `init` makes an optimizer of it."""

    @abstractmethod
    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The new tensor and state. The first state is None, as is that of a stateless rule.

        A state is made of tensors, numbers and strings in dicts, lists, tuples and dataclasses.
        """

    def to_device(self, state: Any, backend: Backend) -> Any:
        """The state on another backend, in the same dtypes."""
        return map_tensors(lambda tensor: tensor._move(backend, tensor.dtype), state)

    def init(self, **options: Any) -> OptimizerAdaptor:
        """`OptimizerAdaptor(self, **options)`."""
        from .adaptor import OptimizerAdaptor  # which imports this module

        return OptimizerAdaptor(self, **options)


class ElementwiseRule(SimpleOptimizer):
    """A rule in which each element depends only on itself. The adaptor runs it as one kernel.

    Subclass it as a frozen dataclass. Its state is a dict of `state_names` and the count "time".
    """

    @property
    def state_names(self) -> Sequence[str]:
        """The rule's buffers. Each has the parameter's shape and starts at 0."""
        return ()

    def scalars(self, lr: float, time: int) -> dict[str, float]:
        """What `update` needs of the rate and the step count, which starts at 1.

        This is plain Python in float64. It returns the same keys every time.
        """
        return {"lr": lr}

    @abstractmethod
    def update(self, param: Tensor, grad: Tensor, state: Any, scalars: Any) -> Tensor:
        """The new parameter. Read `scalars.name`, and read and assign `state.name`."""

    @property
    def _is_stateless(self) -> bool:
        return not self.state_names and type(self).scalars is ElementwiseRule.scalars

    def _first_state(self, tensor: Tensor) -> dict[str, Any]:
        return {"time": 0, **{name: tensor.zeros_like() for name in self.state_names}}

    def _apply(
        self, param: Tensor, grad: Tensor, buffers: Sequence[Tensor], scalars: dict[str, Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        state = Buffers(**dict(zip(self.state_names, buffers)))
        result = self.update(param, grad, state, Buffers(**scalars))
        if not isinstance(result, Tensor) or len(vars(state)) != len(buffers):
            raise TypeError(
                f"{type(self).__name__}.update must return the new parameter, and assign only "
                f"the state_names {tuple(self.state_names)}"
            )
        values = [Tensor(getattr(state, name), param.backend, param.dtype) for name in vars(state)]
        return result.astype(param.dtype), values

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        if grad.shape != tensor.shape:
            raise ValueError(f"step: a gradient of shape {grad.shape} for shape {tensor.shape}")
        param = tensor.astype(dtypes.working(tensor.dtype))
        state = state or self._first_state(param)
        time, buffers = state["time"] + 1, [state[name] for name in self.state_names]
        numbers = self.scalars(lr, time).items()
        scalars = {name: Tensor.full((), x, param.backend, param.dtype) for name, x in numbers}
        param, buffers = self._apply(param, grad.astype(param.dtype), buffers, scalars)
        buffers = [buffer.broadcast_to(param.shape) for buffer in buffers]
        state = {"time": time, **dict(zip(self.state_names, buffers))}
        return param.astype(tensor.dtype), None if self._is_stateless else state
