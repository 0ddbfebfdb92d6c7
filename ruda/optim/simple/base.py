"""The two ways to write an update rule."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...tensor import Backend, Tensor, dtypes
from ..base import TracedScalars, map_tensors
from .adaptor import OptimizerAdaptor


class Buffers:
    """Tensors by attribute."""

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, value: Tensor) -> None: ...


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
        return OptimizerAdaptor(self, **options)

    # An `OptimizerChoice` passes these on to its rule.

    def _is_elementwise(self) -> bool:
        """Whether `step` is that of `ElementwiseRule`, and can be traced into a kernel."""
        return False

    def _unwrapped(self) -> tuple[Any, tuple[str, ...]]:
        """The rule that does the arithmetic, and the sides with which its state is tagged."""
        return self, ()

    def _with_settings(self: Any, settings: dict[str, Any]) -> Any:
        return dataclasses.replace(self, **settings)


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

    def _is_elementwise(self) -> bool:
        return type(self).step is ElementwiseRule.step

    @property
    def _is_stateless(self) -> bool:
        return not self.state_names and type(self).scalars is ElementwiseRule.scalars

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        if grad.shape != tensor.shape:
            raise ValueError(f"step: a gradient of shape {grad.shape} for shape {tensor.shape}")
        param, names = tensor.astype(dtypes.working(tensor.dtype)), self.state_names
        backend, dtype = param.backend, param.dtype
        state = state or {"time": 0, **{name: param.zeros_like() for name in names}}
        time, buffers = state["time"] + 1, Buffers(**{name: state[name] for name in names})
        scalars: Any = lr
        if not (is_traced := isinstance(scalars, TracedScalars)):
            numbers = self.scalars(lr, time).items()
            scalars = {name: Tensor.full((), x, backend, dtype) for name, x in numbers}
        result = self.update(param, grad.astype(dtype), buffers, Buffers(**scalars))
        if not isinstance(result, Tensor) or len(vars(buffers)) != len(names):
            raise TypeError(
                f"{type(self).__name__}.update must return the new parameter, and assign only "
                f"the state_names {tuple(names)}"
            )
        state = {"time": time}
        for name, buffer in vars(buffers).items():  # a kernel spreads a scalar by itself
            buffer = Tensor(buffer, backend, dtype)
            state[name] = buffer if is_traced else buffer.broadcast_to(param.shape)
        return result.astype(tensor.dtype), None if self._is_stateless else state
