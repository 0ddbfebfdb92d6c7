"""Checks of what `init` is given, and of what a record has for those options."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ...record import RecorderError
from ...record.split import record_of
from ...settings import check_value
from .average import ExponentialMovingAverage
from .groups import ParamGroup, StepOptions
from .loss_scaler import LossScaler
from .small_state import STATE_DTYPES


def check_parts(
    groups: Sequence[Any], non_finite: str | None, loss_scaler: Any, average: Any
) -> None:
    guards = (None, "skip") if loss_scaler else (None, "skip", "raise")
    check_value("init", "non_finite", non_finite, guards)
    options = [(loss_scaler, LossScaler), (average, ExponentialMovingAverage)]
    for value, kind in options + [(group, ParamGroup) for group in groups]:
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"init: expected a {kind.__name__}, got {value!r}")


def flag(name: str, value: Any) -> bool:
    return bool(check_value("init", name, value, (False, True)))


def step_options(loss_scaler: Any, maximize: Any, state_dtype: Any) -> StepOptions:
    # A NumPy type or dtype does as well as its name.
    name: Any = getattr(state_dtype, "__name__", None) or getattr(state_dtype, "name", state_dtype)
    check_value("init", "state_dtype", name, STATE_DTYPES)
    return StepOptions(bool(loss_scaler), flag("maximize", maximize), name)


def zero_stage(sharded: Any) -> int:
    if sharded not in (None, 0, 1, 2):
        raise ValueError(
            f"init: sharded must be False, True (ZeRO stage 1) or 2, got {sharded!r}; for stage 3, "
            "call model = ruda.distributed.shard(model, collective)"
        )
    return int(sharded or 0)


def saved_parts(
    scaler: Any, average: Any, schedules: Mapping[str, Any], is_split: bool
) -> tuple[Any, Any, dict[str, Any]]:
    """The records of the options with state."""
    positions = {number: schedule.to_record() for number, schedule in schedules.items()}
    return scaler and scaler.to_record(), average and record_of(average, is_split), positions


def load_parts(record: Any, scaler: Any, average: Any, schedules: Mapping[str, Any]) -> None:
    """Give the options with state their parts of an optimizer's record: all of them, or none."""
    pairs = []
    for name, part in (("loss_scaler", scaler), ("average", average)):
        if (tree := getattr(record, name)) is not None:
            if part is None:
                raise RecorderError(f"the record has a {name}; pass one to init({name}=...) too")
            copy.copy(part).load_record(tree)
            pairs.append((part, tree))
    for number, tree in record.schedules.items():
        if number not in schedules:
            raise RecorderError(
                f"the record has a schedule for group {number}; give that ParamGroup one too"
            )
        copy.deepcopy(schedules[number]).load_record(tree)
        pairs.append((schedules[number], tree))
    for part, tree in pairs:
        part.load_record(tree)
