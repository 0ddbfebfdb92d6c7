"""A parameter's live optimizer state, and its way to and from a record."""

from __future__ import annotations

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
        return backend.contiguous(backend.receive(source, dtype))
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
            dtype = working if dtypes.is_float(source.dtype) else source.dtype
            return private_copy(source, value.backend, dtype)

        self.master: Tensor | None = None
        self.state: Any = None
        if working != value.dtype:
            self.master = place(value if record is None or record.master is None else record.master)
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
                state, master = states.map_tensors(
                    lambda x: x.backend.receive(x, x.dtype), (state, master)
                )
        if state is None and master is None:
            return None
        state = tagged(state, self.treatment.sides)
        return AdaptorRecordV1(
            state, len(self.shape), type(rule).__name__, self.path, self.shape, master
        )


def _example(treatment: Treatment, value: Tensor) -> Any:
    """The state that the rule makes for a tensor like `value`."""
    ones = Tensor.ones(value.shape, value.backend, dtypes.working(value.dtype))
    return treatment.rule.step(0.0, ones, ones, None)[1]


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
        time = state.get("time", 0)
        if type(time) is not int or time < 0 or len(states.tensors_in(state)) != len(found_names):
            raise RecorderError(f"{path}: the state must hold tensors and a step count")


def check_fit(
    record: AdaptorRecord, treatment: Treatment, path: str, value: Tensor, is_saved: bool
) -> None:
    """Raise unless the record can be the state of `value`. Live state follows a change of dtype."""
    check_rule(record, treatment, path)
    tensors = states.tensors_in((record.state, record.master))
    found = [x.shape for x in tensors] if treatment.is_elementwise or record.rule is None else []
    if record.rank != value.ndim or any(
        s not in (None, value.shape) for s in (record.shape, *found)
    ):
        shape = next((s for s in (record.shape, *found) if s not in (None, value.shape)), None)
        what = f"rank {record.rank}" if shape is None else f"shape {shape}"
        raise RecorderError(
            f"{path}: the state has {what}, but the parameter has shape {value.shape}"
        )
    for tensor in tensors if is_saved else ():
        matters = treatment.is_elementwise or dtypes.is_float(tensor.dtype)
        if matters and dtypes.working(tensor.dtype) != dtypes.working(value.dtype):
            raise RecorderError(
                f"{path}: the state has dtype {tensor.dtype}, but the parameter {value.dtype}; "
                "load it for a model of the saved dtype, and convert the model afterwards"
            )
