"""`Subject`: the module with its example inputs, which can be traced at other sizes."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import trees
from ..module import Module, ModuleMapper, Param, RunningState
from ..module.visitors import named_leaves, params_of, running_states, with_weights_at_hand
from ..tensor import Tensor, shapes
from ..tensor.shapes import Shape
from ..tensor.tracing import captured_by
from .constants import Constants
from .errors import refusal
from .program import Form, Program
from .tracer import Recording

DynamicAxes: TypeAlias = Mapping[int, Mapping[int, str]]
Sizes: TypeAlias = tuple[int, ...]  # one for each of `Subject.axes`


class Input(NamedTuple):
    """A tensor among the arguments. `axes` has the names of its dynamic axes."""

    name: str
    example: Tensor
    axes: dict[int, str]


class Trace(NamedTuple):
    """`length` is the number of values that the run made."""

    program: Program
    output_names: tuple[str, ...]
    length: int


class Subject:
    def __init__(
        self, module: Module, arguments: Sequence[object], dynamic_axes: DynamicAxes | None
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(
                f"save_onnx: expected a Module, got {type(module).__name__}; to export a function "
                "or a method, call it in the forward of one"
            )
        if type(arguments) not in (tuple, list):
            raise TypeError(
                f"save_onnx: inputs must be a tuple with the arguments of forward, got "
                f"{type(arguments).__name__}; for a single one write (x,)"
            )
        self.module, self.constants = with_weights_at_hand(module.valid()), Constants()
        self._arguments = trees.map_leaves(_for_inference, tuple(arguments))
        named = named_leaves(self.module)
        self._paths = {_key(leaf): paths[0] for paths, leaf in named}
        self._draw_first_weights()
        self.inputs = list(self._inputs(_checked_axes(dynamic_axes, len(arguments))))
        if not self.inputs:
            raise ValueError("save_onnx: inputs has no tensor; give an example of each argument")
        sizes = _example_sizes(self.inputs)
        self.axes, self.example = list(sizes), tuple(sizes.values())

    def _draw_first_weights(self) -> None:
        """In a trace, `hints` would take the integers of that work for the module's."""
        for param in params_of(self.module):
            _ = param.value

    def _inputs(self, dynamic_axes: DynamicAxes) -> Iterator[Input]:
        taken = set(self._paths.values())
        names = _argument_names(self.module, len(self._arguments))
        for position, (argument, name) in enumerate(zip(self._arguments, names)):
            tensors = [x for x in _named_leaves(argument, name) if type(x[1]) is Tensor]
            axes = dynamic_axes.get(position, {})
            if axes and not tensors:
                raise ValueError(f"save_onnx: input {position} has dynamic axes, but is no tensor")
            widest = max((x.shape for _, x in tensors), key=len, default=())
            for axis in axes:
                shapes.axis_of(f"save_onnx: input {position}", axis, widest)
            for path, x in tensors:
                yield Input(_unique(path, taken), x, _axes_of(path, x, axes))

    def shapes_at(self, sizes: Sizes) -> list[Shape]:
        by_name = dict(zip(self.axes, sizes))
        return [
            tuple(
                by_name[x.axes[at]] if at in x.axes else n for at, n in enumerate(x.example.shape)
            )
            for x in self.inputs
        ]

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(f"{name} = {size}" for name, size in zip(self.axes, sizes))

    def call(self, module: Module, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """The outputs by name, with `tensors` in the places of the examples."""
        given = iter(tensors)
        arguments = trees.map_leaves(
            lambda x: next(given) if type(x) is Tensor else x, self._arguments
        )
        result = module(*arguments)
        is_plain = type(result) in (tuple, list) or trees.children(result) is None
        taken = {*self._paths.values(), *(x.name for x in self.inputs)}
        outputs = {}
        for path, leaf in _named_leaves(result, "output" if is_plain else ""):
            if type(leaf) is not Tensor:
                raise refusal(
                    f"the module's result {path} is of type {type(leaf).__name__}",
                    "return tensors, or tuples, lists, dicts or dataclasses of them",
                )
            outputs[_unique(path, taken)] = leaf
        if not outputs:
            raise refusal("the module returns no tensor", "return what the graph is to compute")
        return outputs

    def trace(self, sizes: Sizes, most_steps: float = math.inf) -> Trace:
        recording = Recording(self.constants, most_steps)
        try:
            trace: Trace = captured_by(recording, self._recorded, (recording, sizes), {})
        finally:
            recording.is_open = False
            if recording.refusals:
                raise recording.refusals[0]
        return trace

    def _recorded(self, recording: Recording, sizes: Sizes) -> Trace:
        module = self.module.map(_OnTracer(recording, self._paths))
        tensors = [
            recording.input(x.example.backend, Form(shape, x.example.dtype))
            for x, shape in zip(self.inputs, self.shapes_at(sizes))
        ]
        before = [state.value for state in running_states(module)]
        outputs = self.call(module, tensors)
        for state, value in zip(running_states(module), before):
            if state.value is not value:
                raise refusal(
                    f"the module updates {self._paths[state.id]} although it is not in training",
                    "take that state as an input, and return the new one",
                )
        return Trace(recording.program(list(outputs.values())), tuple(outputs), recording.count)


class _OnTracer(ModuleMapper):
    """Replaces each tensor with the constant that has its path."""

    def __init__(self, recording: Recording, paths: Mapping[object, str]) -> None:
        self._recording, self._paths = recording, paths

    def _constant(self, leaf: Param | RunningState | Tensor, tensor: Tensor) -> Tensor:
        constant = self._recording.constants.named(self._paths[_key(leaf)], tensor)
        return self._recording.tensor(tensor.backend, constant, Form(tensor.shape, tensor.dtype))

    def map_float(self, param: Param) -> Param:
        return param.map(lambda value: self._constant(param, value))

    map_int = map_bool = map_float

    def map_state(self, state: RunningState) -> RunningState:
        return state.map(lambda value: self._constant(state, value))

    def map_constant(self, tensor: Tensor) -> Tensor:
        return self._constant(tensor, tensor)


def _key(leaf: Param | RunningState | Tensor) -> object:
    return leaf if isinstance(leaf, Tensor) else leaf.id


def _for_inference(leaf: object) -> object:
    if isinstance(leaf, np.ndarray):
        raise TypeError("save_onnx: an input is a NumPy array; wrap it: Tensor(data, backend)")
    return leaf.inner().detach() if isinstance(leaf, Tensor) else leaf


def _checked_axes(dynamic_axes: DynamicAxes | None, count: int) -> DynamicAxes:
    if dynamic_axes is None:
        return {}
    is_table = isinstance(dynamic_axes, Mapping) and all(
        type(position) is int
        and isinstance(axes, Mapping)
        and all(type(at) is int and type(name) is str and name for at, name in axes.items())
        for position, axes in dynamic_axes.items()
    )
    if not is_table:
        raise TypeError(
            "save_onnx: dynamic_axes must be {input position: {axis: name}}, such as "
            f"{{0: {{0: 'batch'}}}}, got {dynamic_axes!r}"
        )
    for position in dynamic_axes:
        if not 0 <= position < count:
            raise ValueError(
                f"save_onnx: dynamic_axes names input {position}, but there are {count} inputs, "
                "which count from 0"
            )
    return dynamic_axes


def _axes_of(path: str, x: Tensor, axes: Mapping[int, str]) -> dict[int, str]:
    """Those that `x` has, counted from its first."""
    own: dict[int, str] = {}
    for at, name in axes.items():
        if -x.ndim <= at < x.ndim and (first := own.setdefault(at % x.ndim, name)) != name:
            raise ValueError(
                f"save_onnx: axis {at % x.ndim} of {path} is named both {first!r} and {name!r}; "
                "count the axes from one end"
            )
    return own


def _example_sizes(inputs: Sequence[Input]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x in inputs:
        for axis, name in x.axes.items():
            size = x.example.shape[axis]
            if size == 0:
                raise ValueError(f"save_onnx: the axis {name!r} is empty; give a longer example")
            if sizes.setdefault(name, size) != size:
                raise ValueError(
                    f"save_onnx: the axis {name!r} is both {sizes[name]} and {size} in the "
                    "inputs; give axes that may differ names of their own"
                )
    return sizes


def _argument_names(module: Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names + [f"input_{at}" for at in range(len(names), count)]


def _named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """In the order of `trees.leaves`, each with its dotted path after `name`."""
    items = trees.children(tree)
    if items is None:
        if tree is not None:
            yield name, tree
        return
    for key, item in zip(getattr(tree, "_fields", items), items.values()):
        yield from _named_leaves(item, f"{name}.{key}" if name else str(key))


def _unique(name: str, taken: set[str]) -> str:
    """Inputs, outputs and initializers share one space of names."""
    while name in taken or not name:
        name += "_"
    taken.add(name)
    return name
