"""A parameter's live optimizer state, and its way to and from a record."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from ..record import RecorderError
from ..tensor import Backend, Tensor, dtypes
from ..tensor.dtypes import DType
from . import states
from .choice import BranchMismatchError
from .groups import Treatment
from .records import AdaptorRecord, AdaptorRecordV1, tagged, untagged


def private_copy(source: Any, backend: Backend, dtype: DType) -> Tensor:
    """Contiguous memory that nobody else holds, so that a kernel may update it in place."""
    if isinstance(source, Tensor):
        return backend._contiguous(backend._receive(source, dtype))
    return backend.from_numpy(source, dtype)


class Slot:
    """The state of one parameter, fitted to its rule, shape, dtype and backend."""

    __slots__ = ("backend", "dtype", "master", "path", "shape", "state", "treatment")

    def __init__(
        self, treatment: Treatment, path: str, value: Tensor, record: AdaptorRecord | None
    ) -> None:
        self.treatment, self.path = treatment, path
        self.shape, self.dtype, self.backend = value.shape, value.dtype, value.backend
        working = dtypes.working(value.dtype)

        def place(source: Any) -> Tensor:
            keeps = not dtypes.is_float(source.dtype) or source.dtype == working
            keeps = keeps or _is_by_design(treatment, value, "dtype", source.dtype)
            return private_copy(source, value.backend, source.dtype if keeps else working)

        self.master: Tensor | None = None
        self.state: Any = None
        if working != value.dtype:
            master = value if record is None or record.master is None else record.master
            self.master = private_copy(master, value.backend, working)
        if record is not None:
            self.state = _restored(treatment, value, untagged(record.state)[0], place)
        if treatment.is_elementwise:  # some of Burn's records have no count
            first = {"time": 0, **dict.fromkeys(treatment.state_names, value)}
            self.state = {"time": 1} | (
                self.state or states.map_tensors(lambda x: place(x.zeros_like()), first)
            )

    def to_record(self, copy: bool = True) -> AdaptorRecord | None:
        rule, state, master = self.treatment.rule, self.state, self.master
        if self.treatment.is_elementwise:
            state = None if rule._is_stateless else dict(state)
            if copy:  # the kernel will write to these
                state, master = _copied((state, master))
        if state is None and master is None:
            return None
        state = tagged(state, self.treatment.sides)
        return AdaptorRecordV1(
            state, len(self.shape), type(rule).__name__, self.path, self.shape, master
        )

    def __deepcopy__(self, memo: Any) -> Slot:
        # A tensor's deep copy is the tensor itself, and two optimizers would then write to it.
        twin = object.__new__(Slot)
        for name in self.__slots__:
            setattr(twin, name, _copied(deepcopy(getattr(self, name), memo)))
        return twin


def _copied(state: Any) -> Any:
    return states.map_tensors(lambda x: private_copy(x, x.backend, x.dtype), state)


def _example(treatment: Treatment, value: Tensor) -> Any:
    """The state that the rule makes for a tensor like `value`."""
    ones = Tensor.ones(value.shape, value.backend, dtypes.working(value.dtype))
    return treatment.rule.step(0.0, ones, ones, None)[1]


def _is_by_design(treatment: Treatment, value: Tensor, trait: str, found: Any) -> bool:
    """Whether the rule itself makes state of this "shape" or "dtype", unlike the parameter's."""
    own = [] if treatment.is_elementwise else states.tensors_in(_example(treatment, value))
    return any(getattr(tensor, trait) == found for tensor in own)


def _restored(treatment: Treatment, value: Tensor, state: Any, place: Any) -> Any:
    state = states.from_plain(state, lambda: _example(treatment, value))
    on_device = [x for x in states.tensors_in(state) if isinstance(x, Tensor)]
    if any(tensor.backend != value.backend for tensor in on_device):
        state = treatment.rule.to_device(state, value.backend)
    return states.map_tensors(place, state)


def check_rule(record: AdaptorRecord, treatment: Treatment, path: str) -> None:
    """Raise unless the record is of this branch and rule, with the buffers that it now needs."""
    (state, sides), name = untagged(record.state), type(treatment.rule).__name__
    if sides != treatment.sides:
        found, wanted = (" ".join(x) or "no" for x in (sides, treatment.sides))
        problem = f"{path}: the state has {found} branch of OptimizerChoice, the optimizer {wanted}"
        raise BranchMismatchError(problem + " branch", record)
    if record.rule not in (None, name):
        raise RecorderError(f"{path}: the state is {record.rule}'s, but the rule is {name}")
    if treatment.is_elementwise:
        state = {} if state is None else state
        found_names = sorted(state.keys() - {"time"}) if isinstance(state, dict) else None
        if found_names != sorted(treatment.state_names):
            raise RecorderError(
                f"{path}: the state has {found_names}, but this {name} needs "
                f"{sorted(treatment.state_names)}; are its settings those of the saved run?"
            )
        time = state.get("time", None if state and record.rule else 0)  # Burn may keep no count
        if type(time) is not int or time < 0 or len(states.tensors_in(state)) != len(found_names):
            raise RecorderError(f"{path}: the state must hold tensors and a step count")


def check_fit(
    record: AdaptorRecord, treatment: Treatment, path: str, value: Tensor, is_saved: bool
) -> None:
    """Raise unless the record can be the state of `value`. Live state follows a change of dtype."""
    check_rule(record, treatment, path)
    tensors = states.tensors_in((record.state, record.master))
    wrong = [] if record.shape in (None, value.shape) else [record.shape]
    if treatment.is_elementwise or record.shape is None:
        odd = [tensor.shape for tensor in tensors if tensor.shape != value.shape]
        wrong += [shape for shape in odd if not _is_by_design(treatment, value, "shape", shape)]
    if wrong or record.rank != value.ndim:
        what = f"shape {wrong[0]}" if wrong else f"rank {record.rank}"
        raise RecorderError(
            f"{path}: the state has {what}, but the parameter has shape {value.shape}"
        )
    for tensor in tensors if is_saved else ():
        matters = treatment.is_elementwise or dtypes.is_float(tensor.dtype)
        differs = matters and dtypes.working(tensor.dtype) != dtypes.working(value.dtype)
        if differs and not _is_by_design(treatment, value, "dtype", tensor.dtype):
            raise RecorderError(
                f"{path}: the state has dtype {tensor.dtype}, but the parameter {value.dtype}; "
                "load it for a model of the saved dtype, and convert the model afterwards"
            )
    state = untagged(record.state)[0]
    if record.rule is None and not treatment.is_elementwise and isinstance(state, dict):
        example = _example(treatment, value)  # a file of Burn's does not name its rule
        if isinstance(example, dict) and not example.keys() <= state.keys():
            name = type(treatment.rule).__name__
            raise RecorderError(f"{path}: the state has {list(state)}, {name} has {list(example)}")
