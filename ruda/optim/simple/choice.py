"""`OptimizerChoice`: one of two rules, chosen at run time."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from ...module import ParamId
from ...settings import Checked
from ...tensor import Backend, Tensor
from .base import SimpleOptimizer
from .record import AdaptorRecord, BranchMismatchError, OptimizerChoiceState, OptimizerRecord

Records: TypeAlias = Mapping[ParamId, AdaptorRecord]


def _untag(side: str, state: Any, whole: Any, path: str | None = None) -> Any:
    if not isinstance(state, OptimizerChoiceState) or state.side != side:
        found = (
            f"the {state.side} branch" if isinstance(state, OptimizerChoiceState) else "no branch"
        )
        where = f" of {path}" if path else ""
        raise BranchMismatchError(f"the state{where} is of {found}, not of the {side} one", whole)
    return state.state


def _wrap(side: str, record: AdaptorRecord) -> AdaptorRecord:
    return record._with_state(OptimizerChoiceState(side, record.state))


def _unwrap(side: str, record: AdaptorRecord, whole: Any) -> AdaptorRecord:
    return record._with_state(_untag(side, record.state, whole, record.path))


def _wrap_all(side: str, records: Records) -> OptimizerRecord:
    source = OptimizerRecord.from_tree(records)
    return source._with_records({id: _wrap(side, record) for id, record in source.items()})


def _unwrap_all(side: str, records: Records) -> OptimizerRecord:
    source = OptimizerRecord.from_tree(records)
    return source._with_records({id: _unwrap(side, x, records) for id, x in source.items()})


@dataclass(frozen=True)
class OptimizerChoice(SimpleOptimizer, Checked):
    """Holds one rule, tagged "left" or "right", and tags its state alike.

    The wrap and unwrap functions change only the tag: no tensor is read, copied or cast.
    """

    side: Annotated[str, ("left", "right")]
    rule: SimpleOptimizer

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rule, SimpleOptimizer):
            raise TypeError(f"OptimizerChoice: expected a rule such as Adam(), got {self.rule!r}")

    @staticmethod
    def left(rule: SimpleOptimizer) -> "OptimizerChoice":
        """`rule` as the left choice."""
        return OptimizerChoice("left", rule)

    @staticmethod
    def right(rule: SimpleOptimizer) -> "OptimizerChoice":
        """`rule` as the right choice."""
        return OptimizerChoice("right", rule)

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        own = None if state is None else _untag(self.side, state, state)
        tensor, own = self.rule.step(lr, tensor, grad, own)
        return tensor, None if own is None else OptimizerChoiceState(self.side, own)

    def to_device(self, state: Any, backend: Backend) -> Any:
        moved = self.rule.to_device(_untag(self.side, state, state), backend)
        return OptimizerChoiceState(self.side, moved)

    def _is_elementwise(self) -> bool:
        return type(self).step is OptimizerChoice.step and self.rule._is_elementwise()

    def _unwrapped(self) -> tuple[Any, tuple[str, ...]]:
        rule, sides = self.rule._unwrapped()
        return rule, (self.side, *sides)

    def _with_settings(self, settings: dict[str, Any]) -> Any:
        return dataclasses.replace(self, rule=self.rule._with_settings(settings))

    @staticmethod
    def wrap_left_record(record: AdaptorRecord) -> AdaptorRecord:
        """A plain rule's record as the left choice's."""
        return _wrap("left", record)

    @staticmethod
    def wrap_right_record(record: AdaptorRecord) -> AdaptorRecord:
        """A plain rule's record as the right choice's."""
        return _wrap("right", record)

    @staticmethod
    def try_unwrap_left_record(record: AdaptorRecord) -> AdaptorRecord:
        """The record without its left tag, or a `BranchMismatchError`."""
        return _unwrap("left", record, record)

    @staticmethod
    def try_unwrap_right_record(record: AdaptorRecord) -> AdaptorRecord:
        """The record without its right tag, or a `BranchMismatchError`."""
        return _unwrap("right", record, record)

    @staticmethod
    def wrap_left_records(records: Records) -> OptimizerRecord:
        """A whole optimizer's record as the left choice's."""
        return _wrap_all("left", records)

    @staticmethod
    def wrap_right_records(records: Records) -> OptimizerRecord:
        """A whole optimizer's record as the right choice's."""
        return _wrap_all("right", records)

    @staticmethod
    def try_unwrap_left_records(records: Records) -> OptimizerRecord:
        """All records without their left tags, or a `BranchMismatchError`."""
        return _unwrap_all("left", records)

    @staticmethod
    def try_unwrap_right_records(records: Records) -> OptimizerRecord:
        """All records without their right tags, or a `BranchMismatchError`."""
        return _unwrap_all("right", records)
