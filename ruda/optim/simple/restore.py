"""From a record to a parameter's live state: whether it fits, and its copy on the device."""

from typing import Any

from ...record import RecorderError
from ...tensor import Backend, Tensor, dtypes
from ...tensor.dtypes import DType
from ...tensor.random import Stream, call_using
from ..base import map_tensors, tensors_in
from ..options.groups import ResolvedGroup
from .record import AdaptorRecord, BranchMismatchError, from_plain, tagged, untagged


def private_copy(source: Any, backend: Backend, dtype: DType) -> Tensor:
    """Contiguous memory that nobody else holds, so that a kernel may update it in place."""
    if isinstance(source, Tensor):
        return backend._contiguous(backend._receive(source, dtype))
    return backend.from_numpy(source, dtype)


def restored(record: AdaptorRecord, group: ResolvedGroup, value: Tensor) -> Any:
    """The record's state, without tags, in private memory on the backend of `value`."""
    working = dtypes.working(value.dtype)

    def place(source: Any) -> Tensor:
        keeps = not dtypes.is_float(source.dtype) or source.dtype == working
        keeps = keeps or _is_by_design(group, value, "dtype", source.dtype)
        return private_copy(source, value.backend, source.dtype if keeps else working)

    state = from_plain(untagged(record.state)[0], lambda: _example(group, value))
    if any(isinstance(x, Tensor) and x.backend != value.backend for x in tensors_in(state)):
        state = untagged(group.rule.to_device(tagged(state, group.sides), value.backend))[0]
    return map_tensors(place, state)


def _example(group: ResolvedGroup, value: Tensor) -> Any:
    """The state that the rule makes for a tensor like `value`."""
    ones = Tensor.ones(value.shape, value.backend, dtypes.working(value.dtype))
    # A rule with noise must not move the run's stream.
    return call_using(Stream(0), group.inner.step, 0.0, ones, ones, None)[1]


def _is_by_design(group: ResolvedGroup, value: Tensor, trait: str, found: Any) -> bool:
    """Whether the rule itself makes state of this "shape" or "dtype", unlike the parameter's."""
    own = [] if group.is_elementwise else tensors_in(_example(group, value))
    return any(getattr(tensor, trait) == found for tensor in own)


def check_rule(record: AdaptorRecord, group: ResolvedGroup, path: str) -> None:
    """Raise unless the record is of this branch and rule, with the buffers that it now needs."""
    (state, sides), name = untagged(record.state), type(group.inner).__name__
    if sides != group.sides:
        found, wanted = (" ".join(x) or "no" for x in (sides, group.sides))
        problem = f"{path}: the state has {found} branch of OptimizerChoice, the optimizer {wanted}"
        raise BranchMismatchError(problem + " branch", record)
    if record.rule not in (None, name):
        raise RecorderError(f"{path}: the state is {record.rule}'s, but the rule is {name}")
    if group.is_elementwise:
        state = {} if state is None else state
        found_names = sorted(state.keys() - {"time"}) if isinstance(state, dict) else None
        if found_names != sorted(group.state_names):
            raise RecorderError(
                f"{path}: the state has {found_names}, but this {name} needs "
                f"{sorted(group.state_names)}; are its settings those of the saved run?"
            )
        time = state.get("time", None if state and record.rule else 0)  # Burn may keep no count
        if type(time) is not int or time < 0 or len(tensors_in(state)) != len(found_names):
            raise RecorderError(f"{path}: the state must hold tensors and a step count")


def check_fit(
    record: AdaptorRecord, group: ResolvedGroup, path: str, value: Tensor, is_saved: bool
) -> None:
    """Raise unless the record can be the state of `value`. Live state follows a change of dtype."""
    check_rule(record, group, path)
    tensors = tensors_in((record.state, record.master))
    wrong = [] if record.shape in (None, value.shape) else [record.shape]
    if group.is_elementwise or record.shape is None:
        odd = [tensor.shape for tensor in tensors if tensor.shape != value.shape]
        wrong += [shape for shape in odd if not _is_by_design(group, value, "shape", shape)]
    if wrong or record.rank != value.ndim:
        what = f"shape {wrong[0]}" if wrong else f"rank {record.rank}"
        raise RecorderError(
            f"{path}: the state has {what}, but the parameter has shape {value.shape}"
        )
    for tensor in tensors if is_saved else ():
        matters = group.is_elementwise or dtypes.is_float(tensor.dtype)
        differs = matters and dtypes.working(tensor.dtype) != dtypes.working(value.dtype)
        if differs and not _is_by_design(group, value, "dtype", tensor.dtype):
            raise RecorderError(
                f"{path}: the state has dtype {tensor.dtype}, but the parameter {value.dtype}; "
                "load it for a model of the saved dtype, and convert the model afterwards"
            )
    state = untagged(record.state)[0]
    if record.rule is None and not group.is_elementwise and isinstance(state, dict):
        example = _example(group, value)  # a file of Burn's does not name its rule
        if isinstance(example, dict) and not example.keys() <= state.keys():
            name = type(group.inner).__name__
            raise RecorderError(f"{path}: the state has {list(state)}, {name} has {list(example)}")
