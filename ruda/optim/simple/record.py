"""The records of an optimizer and of one parameter's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ... import trees
from ...module import ParamId
from ...module.records import parse_id
from ...record import RecorderError
from ...record.errors import warn
from ...record.plain import field_of, tree_of
from ...record.split import ARRAYS
from ...tensor import Backend, Tensor
from ...tensor.shapes import Shape
from ..base import map_tensors, tensors_in

_TYPE = "@type"  # marks the dict that stands for a dataclass or a named tuple
# In the states of Burn's rules: each sum or average of g², and the averages of g that it divides.
_MEANS_BESIDE_SQUARES = {
    "moment_2": ["moment_1"],
    "exp_avg_sq": ["exp_avg"],
    "square_avg": ["grad_avg", "buf"],
    "sum": [],
}


class BranchMismatchError(RecorderError):
    """State of the other side of an `OptimizerChoice`. `record` is the input, untouched."""

    def __init__(self, message: str, record: Any = None) -> None:
        super().__init__(message)
        self.record = record


@dataclass(frozen=True)
class OptimizerChoiceState:
    """A state, tagged with the side of the `OptimizerChoice` that made it."""

    side: str
    state: Any

    @staticmethod
    def left(state: Any) -> OptimizerChoiceState:
        """`state` as the left rule's."""
        return OptimizerChoiceState("left", state)

    @staticmethod
    def right(state: Any) -> OptimizerChoiceState:
        """`state` as the right rule's."""
        return OptimizerChoiceState("right", state)


def untagged(state: Any) -> tuple[Any, tuple[str, ...]]:
    """A state without its tags, and those from the outermost."""
    sides = []
    while isinstance(state, OptimizerChoiceState):
        sides.append(state.side)
        state = state.state
    return state, tuple(sides)


def tagged(state: Any, sides: tuple[str, ...]) -> Any:
    for side in reversed(sides):
        state = OptimizerChoiceState(side, state)
    return state


@dataclass(frozen=True, eq=False)
class AdaptorRecord:
    """One parameter's state, tagged with its rank, and with what is known of its origin.

    `master` is the float32 copy of a half-precision parameter.
    """

    state: Any
    rank: int
    rule: str | None = None
    path: str | None = None
    shape: Shape | None = None
    master: Any = None
    version: ClassVar[int]

    @staticmethod
    def from_state(state: Any, rank: int | None = None) -> AdaptorRecord:
        """A record in the newest version. The rank defaults to the highest in `state`."""
        ranks = [tensor.ndim for tensor in tensors_in(state)]
        return AdaptorRecordV1(state, max(ranks, default=0) if rank is None else rank)

    def into_state(self, backend: Backend | None = None) -> Any:
        """The state. That of a record from a file holds arrays, unless `backend` is given."""
        if backend is None:
            return self.state
        return map_tensors(lambda x: Tensor(x, backend, x.dtype), self.state)

    def to_tree(self) -> dict[str, Any]:
        """The record as plain data."""
        state, sides = untagged(self.state)
        tree = {"version": self.version, "rank": self.rank, "rule": self.rule, "path": self.path}
        extras = {"shape": self.shape, "master": self.master, "branch": list(sides) or None}
        tree |= {name: value for name, value in extras.items() if value is not None}
        result: dict[str, Any] = to_plain(tree | {"state": state})
        return result

    @staticmethod
    def from_tree(tree: Any) -> AdaptorRecord:
        """The record in a plain tree."""
        if isinstance(tree, AdaptorRecord):
            return tree
        if (version := field_of(tree, "version", int)) != 1:
            raise RecorderError(f"optimizer state of version {version} needs a newer ruda")
        shape = field_of(tree, "shape", tuple, list, None)
        sides = field_of(tree, "branch", list, None)
        if not all(isinstance(side, str) for side in sides or ()):
            raise RecorderError("the record's 'branch' must be a list of 'left' and 'right'")
        return AdaptorRecordV1(
            tagged(tree.get("state"), tuple(sides or ())),
            field_of(tree, "rank", int),
            field_of(tree, "rule", str, None),
            field_of(tree, "path", str, None),
            None if shape is None else tuple(shape),
            field_of(tree, "master", *ARRAYS, None),
        )

    def _with_state(self, state: Any) -> AdaptorRecord:
        return dataclasses.replace(self, state=state)


class AdaptorRecordV1(AdaptorRecord):
    """Version 1 of `AdaptorRecord`."""

    version = 1


class OptimizerRecord(Mapping[ParamId, AdaptorRecord]):
    """An optimizer's state by parameter id.

    `groups` has the number of the group of each path, and `loss_scaler` and `average` the plain
    records of those options, or None. `schedules` has those of the groups, by their numbers.
    """

    schedules: Mapping[str, Any] = {}  # for a record that an earlier version pickled

    def __init__(
        self,
        records: Mapping[ParamId, AdaptorRecord],
        groups: Mapping[str, int] | None = None,
        loss_scaler: Any = None,
        average: Any = None,
        schedules: Mapping[str, Any] | None = None,
    ) -> None:
        self._records, self.groups = dict(records), dict(groups or {})
        self.loss_scaler, self.average, self.schedules = loss_scaler, average, dict(schedules or {})

    def __getitem__(self, id: ParamId) -> AdaptorRecord:
        return self._records[id]

    def __iter__(self) -> Iterator[ParamId]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def _with_records(self, records: Mapping[ParamId, AdaptorRecord]) -> OptimizerRecord:
        return OptimizerRecord(records, self.groups, self.loss_scaler, self.average, self.schedules)

    def to_tree(self) -> dict[str, Any]:
        """The record as plain data."""
        by_id = {str(id): record.to_tree() for id, record in self.items()}
        extras = {"groups": self.groups, "loss_scaler": self.loss_scaler, "average": self.average}
        extras["schedules"] = self.schedules
        return {"kind": "optimizer", "states": by_id} | {k: v for k, v in extras.items() if v}

    @staticmethod
    def from_tree(tree: Any) -> OptimizerRecord:
        """The record in a plain tree, or in a mapping from ids to `AdaptorRecord`s."""
        if isinstance(tree, OptimizerRecord):
            return tree
        if isinstance(tree, Mapping) and all(isinstance(key, ParamId) for key in tree):
            return OptimizerRecord({id: AdaptorRecord.from_tree(x) for id, x in tree.items()})
        tree = tree_of(tree, "optimizer")
        by_id = field_of(tree, "states", Mapping).items()
        records = {parse_id(id): AdaptorRecord.from_tree(record) for id, record in by_id}
        if lost := sum(_lost_squares(untagged(record.state)[0]) for record in records.values()):
            warn(
                f"the optimizer's state was saved in float16, where {lost:,} second moments "
                "underflowed to 0 or overflowed. A step divides by their root plus epsilon, so "
                "with epsilon=1e-8 it can move a weight by thousands of times the learning rate. "
                "Save it in Burn with FullPrecisionSettings, or start with a fresh optimizer"
            )
        return OptimizerRecord(
            records,
            field_of(tree, "groups", Mapping, None),
            tree.get("loss_scaler"),
            tree.get("average"),
            field_of(tree, "schedules", Mapping, None),
        )


def _lost_squares(state: object) -> int:
    """How many averages of g² float16 could not hold: they are inf, or 0 though g was not."""
    if not isinstance(state, dict):
        return 0
    lost = 0
    for square_name, mean_names in _MEANS_BESIDE_SQUARES.items():
        square = state.get(square_name)
        if isinstance(square, np.ndarray) and square.dtype == np.float16:
            is_lost = np.isinf(square)
            for mean in map(state.get, mean_names):
                if isinstance(mean, np.ndarray) and mean.shape == square.shape:
                    is_lost |= (square == 0) & (mean != 0)
            lost += int(np.count_nonzero(is_lost))
    return lost


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass or a named tuple, which plain data has no form for."""
    if dataclasses.is_dataclass(value) and not isinstance(value, ARRAYS):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def to_plain(state: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if (fields := _fields(leaf)) is not None:
            return {_TYPE: type(leaf).__name__, **to_plain(fields)}
        return leaf.numpy() if isinstance(leaf, Tensor) else leaf

    return trees.map_leaves(convert, state, is_leaf=lambda node: _fields(node) is not None)


def from_plain(plain: Any, example: Callable[[], Any]) -> Any:
    """Undo `to_plain`. Classes are taken from an example state, since a file may name no code."""
    if (items := trees.children(plain)) is None:
        return plain
    state = trees.rebuild(plain, [from_plain(item, example) for item in items.values()])
    if not isinstance(state, dict) or _TYPE not in state:
        return state
    name = state.pop(_TYPE)
    for model in trees.nodes(example()):
        if type(model).__name__ == name and (_fields(model) or {}).keys() == state.keys():
            own = _fields(model) if isinstance(model, tuple) else trees.children(model)
            return trees.rebuild(model, ((own or {}) | state).values())
    raise RecorderError(f"the rule has no state of type {name!r} with the fields {list(state)}")
