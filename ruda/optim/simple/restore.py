"""From a record to a parameter's live state: whether it fits, and its copy on the device."""

import zlib
from typing import Any

import numpy as np

from ...record import RecorderError
from ...tensor import Backend, Tensor, dtypes
from ...tensor.dtypes import DType
from ...tensor.partial import Gradient, whole
from ...tensor.random import Stream, call_using
from ..base import map_tensors, tensors_in
from ..options.groups import ResolvedGroup
from ..options.small_state import is_buffer, tensors_of
from .record import (
    AdaptorRecord,
    AdaptorRecordV1,
    BranchMismatchError,
    from_plain,
    tagged,
    untagged,
)


def private_copy(source: Any, backend: Backend, dtype: DType) -> Tensor:
    """Contiguous memory that nobody else holds, so that a kernel may update it in place."""
    if isinstance(source, Tensor):
        return backend._contiguous(backend._receive(source, dtype))
    return backend.from_numpy(np.asarray(source), dtype)


def first_record(group: ResolvedGroup, path: str, value: Gradient) -> AdaptorRecord | None:
    """The buffers that an element-wise rule's `init_state` gives, if it has one."""
    if not group.is_elementwise or not group.inner._has_init_state:
        return None
    param = whole(value).astype(dtypes.working(value.dtype))
    # Noise must be the same on all ranks, and must not move the run's stream before the commit.
    buffers = call_using(Stream(zlib.crc32(path.encode())), group.inner._first_buffers, param)
    return AdaptorRecordV1(tagged(group.counters | buffers, group.sides), len(value.shape))


def restored(record: AdaptorRecord, group: ResolvedGroup, value: Tensor) -> Any:
    """The record's state, without tags, in private memory on the backend of `value`."""
    working = dtypes.working(value.dtype)

    def place(source: Any) -> Tensor:
        keeps = not dtypes.is_float(source.dtype) or source.dtype == working
        keeps = keeps or _is_by_design(group, value, "dtype", source.dtype)
        return private_copy(source, value.backend, source.dtype if keeps else working)

    state = from_plain(untagged(record.state)[0], lambda: example_state(group, value))
    if any(isinstance(x, Tensor) and x.backend != value.backend for x in tensors_in(state)):
        state = untagged(group.rule.to_device(tagged(state, group.sides), value.backend))[0]
    return map_tensors(place, state)


def example_state(group: ResolvedGroup, value: Gradient) -> Any:
    """The state that the rule makes for a tensor like `value`."""
    ones = Tensor.ones(value.shape, value.backend, dtypes.working(value.dtype))
    # A rule with noise must not move the run's stream.
    return call_using(Stream(0), group.inner.step, 0.0, ones, ones, None)[1]


def _is_by_design(group: ResolvedGroup, value: Gradient, trait: str, found: Any) -> bool:
    """Whether the rule itself makes state of this "shape" or "dtype", unlike the parameter's."""
    own = [] if group.is_elementwise else tensors_in(example_state(group, value))
    return any(getattr(tensor, trait) == found for tensor in own)


def check_rule(record: AdaptorRecord, group: ResolvedGroup, path: str) -> None:
    """Raise unless the record is of this branch and rule, with the buffers that it now needs."""
    (state, sides), name = untagged(record.state), group.rule_name
    if sides != group.sides:
        found, wanted = (" ".join(x) or "no" for x in (sides, group.sides))
        problem = f"{path}: the state has {found} branch of OptimizerChoice, the optimizer {wanted}"
        raise BranchMismatchError(problem + " branch", record)
    if record.rule not in (None, name):
        raise RecorderError(f"{path}: the state is {record.rule}'s, but the rule is {name}")
    if group.is_elementwise:
        state = {} if state is None else state
        found_names = (
            sorted(state.keys() - group.counters.keys()) if isinstance(state, dict) else None
        )
        if found_names != sorted(group.state_names):
            raise RecorderError(
                f"{path}: the state has {found_names}, but this {name} needs "
                f"{sorted(group.state_names)}; are its settings those of the saved run?"
            )
        counters = state if state and record.rule else group.counters | state  # Burn may keep none
        are_counts = all(
            type(counters.get(key)) is type(first) and counters[key] >= 0
            for key, first in group.counters.items()
        )
        if not are_counts or not all(is_buffer(state[key]) for key in found_names):
            raise RecorderError(f"{path}: the state must hold tensors and a step count")


def check_fit(
    record: AdaptorRecord, group: ResolvedGroup, path: str, value: Gradient, is_saved: bool
) -> None:
    """Raise unless the record can be the state of `value`. Live state follows a change of dtype."""
    check_rule(record, group, path)
    tensors, state = tensors_in((record.state, record.master)), untagged(record.state)[0]
    small = []  # the buffers that suit a parameter of any dtype
    if group.is_elementwise:
        tensors = [tensors_of(state[name])[0] for name in group.state_names]
        small = [id(x) for x in tensors if x.dtype.name == "bfloat16"]
        small += [id(x["codes"]) for x in (state or {}).values() if isinstance(x, dict)]
        tensors += tensors_in(record.master)
    wrong = [] if record.shape in (None, value.shape) else [record.shape]
    if group.is_elementwise or record.shape is None:
        odd = [tensor.shape for tensor in tensors if tensor.shape != value.shape]
        wrong += [shape for shape in odd if not _is_by_design(group, value, "shape", shape)]
    if wrong or record.rank != len(value.shape):
        what = f"shape {wrong[0]}" if wrong else f"rank {record.rank}"
        raise RecorderError(
            f"{path}: the state has {what}, but the parameter has shape {value.shape}"
        )
    for tensor in tensors if is_saved else ():
        matters = id(tensor) not in small if group.is_elementwise else dtypes.is_float(tensor.dtype)
        differs = matters and dtypes.working(tensor.dtype) != dtypes.working(value.dtype)
        if differs and not _is_by_design(group, value, "dtype", tensor.dtype):
            raise RecorderError(
                f"{path}: the state has dtype {tensor.dtype}, but the parameter {value.dtype}; "
                "load it for a model of the saved dtype, and convert the model afterwards"
            )
    if record.rule is None and not group.is_elementwise and isinstance(state, dict):
        example = example_state(group, value)  # a file of Burn's does not name its rule
        if isinstance(example, dict) and not example.keys() <= state.keys():
            name = group.rule_name
            raise RecorderError(f"{path}: the state has {list(state)}, {name} has {list(example)}")
