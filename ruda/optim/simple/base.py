"""The two ways to write an update rule."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ...tensor import Backend, Tensor, dtypes
from ..base import TracedScalars, map_tensors
from .adaptor import OptimizerAdaptor

# The numbers in an element-wise rule's state: "time", and whatever else it adds up on the host.
Counters: TypeAlias = dict[str, Any]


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

    def _nested_rules(self) -> "list[SimpleOptimizer]":
        """This rule, and those that it wraps."""
        return [self]


class ElementwiseRule(SimpleOptimizer):
    """A rule in which each element depends only on itself. The adaptor runs it as one kernel.

    Subclass it as a frozen dataclass. Its state is a dict of `state_names` and the count "time".
    """

    # What goes wrong, if anything, for a row of a sparse embedding in the steps that it misses.
    _on_missed_steps = ""

    @property
    def state_names(self) -> Sequence[str]:
        """The rule's buffers. Each has the parameter's shape."""
        return ()

    def init_state(self, param: Tensor) -> Mapping[str, Tensor | float]:
        """The first value of each buffer that does not start at 0, by name."""
        return {}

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

    @property
    def _has_init_state(self) -> bool:
        return type(self).init_state is not ElementwiseRule.init_state

    @property
    def _has_evaluation_weights(self) -> bool:
        return type(self)._for_evaluation is not ElementwiseRule._for_evaluation

    def _for_evaluation(self, param: Tensor, state: Any) -> Tensor:
        """The weights to evaluate, which for most rules are those that are trained."""
        return param

    @property
    def _wide_buffers(self) -> Sequence[str]:
        """Those that `state_dtype` must leave alone, besides copies of the weights."""
        return ()

    def _first_counters(self) -> Counters:
        return {"time": 0}

    def _counters_after(self, lr: float, counters: Counters) -> Counters:
        return {"time": counters["time"] + 1}

    def _scalars_for(self, lr: float, counters: Counters) -> dict[str, float]:
        return self.scalars(lr, counters["time"])

    def _first_buffers(self, param: Tensor) -> dict[str, Tensor]:
        """What `init_state` gives, checked, and like `param`."""
        given, name = self.init_state(param), f"{type(self).__name__}.init_state"
        if not isinstance(given, Mapping) or not given.keys() <= set(self.state_names):
            found = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise TypeError(
                f"{name} must return a dict with some of the state_names "
                f"{tuple(self.state_names)}, got {found}"
            )
        buffers = {key: Tensor(x, param.backend, param.dtype) for key, x in given.items()}
        for key, x in buffers.items():
            if x.shape not in ((), param.shape):
                raise ValueError(f"{name} gave {key} shape {x.shape}, for shape {param.shape}")
        return {key: x.broadcast_to(param.shape) for key, x in buffers.items()}

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        if grad.shape != tensor.shape:
            raise ValueError(f"step: a gradient of shape {grad.shape} for shape {tensor.shape}")
        param, names = tensor.astype(dtypes.working(tensor.dtype)), self.state_names
        backend, dtype = param.backend, param.dtype
        if not state:
            state = {name: param.zeros_like() for name in names} | self._first_buffers(param)
            state = self._first_counters() | state
        buffers = Buffers(**{name: state[name] for name in names})
        scalars: Any = lr
        counters = {}
        if not (is_traced := isinstance(scalars, TracedScalars)):
            counters = self._counters_after(lr, state)
            numbers = self._scalars_for(lr, counters).items()
            scalars = {name: Tensor.full((), x, backend, dtype) for name, x in numbers}
        result = self.update(param, grad.astype(dtype), buffers, Buffers(**scalars))
        if not isinstance(result, Tensor) or len(vars(buffers)) != len(names):
            raise TypeError(
                f"{type(self).__name__}.update must return the new parameter, and assign only "
                f"the state_names {tuple(names)}"
            )
        state = counters
        for name, buffer in vars(buffers).items():  # a kernel spreads a scalar by itself
            buffer = Tensor(buffer, backend, dtype)
            state[name] = buffer if is_traced else buffer.broadcast_to(param.shape)
        return result.astype(tensor.dtype), None if self._is_stateless else state
