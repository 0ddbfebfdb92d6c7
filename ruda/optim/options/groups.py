"""Parameter groups: other settings for some of a module's parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...module import Module, Param, ParamId
from ...module.records import abridged
from ...module.visitors import paths_by_id
from ...module.walker import matches
from ...settings import NOT_NEGATIVE, check_value, is_built_in
from ..base import UpdateRule
from ..grad_clipping import GradientClipping
from ..lr_scheduler import LrScheduler, rate_of

Selector: TypeAlias = str | ParamId | Param | Callable[[str, Param], bool]


class ParamGroup:
    """Some parameters, and what differs for them. A parameter is in the first group that wants it.

    `select` is a path pattern, an id, a `Param`, a function of (path, param), or a list of these.
    `rule` and `grad_clipping` default to the optimizer's, and `settings` change fields of the rule:

        ParamGroup(["*.bias", "*.gamma", "*.beta"], weight_decay=0)

    A `schedule` takes the place of the rate that `step` is given. The optimizer advances and saves
    it. `lr_factor` multiplies either.
    """

    def __init__(
        self,
        select: Selector | Sequence[Selector],
        rule: UpdateRule | None = None,
        *,
        lr_factor: float = 1.0,
        schedule: LrScheduler | Any | None = ...,
        grad_clipping: GradientClipping | Any | None = ...,
        **settings: Any,
    ) -> None:
        given: Any = select if isinstance(select, list | tuple | set) else [select]
        self._selectors = [item.id if isinstance(item, Param) else item for item in given]
        for item in self._selectors:
            if not (isinstance(item, str | ParamId) or callable(item)) or hasattr(item, "forward"):
                raise TypeError(
                    f"ParamGroup: cannot select by {type(item).__name__}; "
                    "give a path pattern, a Param, an id or a function of (path, param)"
                )
        self.rule, self.lr_factor, self.grad_clipping = rule, lr_factor, grad_clipping
        # A rule of the user's may have a field of this name, which only the rule can tell.
        self._settings = settings if schedule is ... else settings | {"schedule": schedule}
        check_value("ParamGroup", "lr_factor", lr_factor, NOT_NEGATIVE)

    def _wants(self, paths: Sequence[str], param: Param, was_member: bool) -> bool:
        def wants(selector: Any) -> Any:
            if isinstance(selector, ParamId):  # a loaded model has other ids than a fresh one
                return selector == param.id or was_member
            return (
                matches(selector, paths) if isinstance(selector, str) else selector(paths[0], param)
            )

        return any(map(wants, self._selectors))

    def __repr__(self) -> str:
        return f"ParamGroup({self._selectors})"


class StepOptions(NamedTuple):
    """Those options of `init` that change the update in every group."""

    unscales: bool = False
    maximize: bool = False
    state_dtype: str | None = None


class ResolvedGroup:
    """A group with the optimizer's defaults filled in: all that decides its parameters' update."""

    def __init__(
        self,
        group: ParamGroup,
        rule: UpdateRule,
        clipping: GradientClipping | None,
        options: StepOptions,
    ) -> None:
        rule, settings = rule if group.rule is None else group.rule, dict(group._settings)
        if not isinstance(rule, UpdateRule) or isinstance(rule, type):
            raise TypeError(f"expected a rule such as AdamW(), got {rule!r}")
        nested = rule._unwrapped()[0]._nested_rules()
        kinds = [type(x).__name__ for x in nested]
        self.rule_name = "(".join(kinds) + ")" * (len(kinds) - 1)
        fields = {name for x in nested for name in getattr(x, "__dataclass_fields__", ())}
        self.schedule = None if "schedule" in fields else settings.pop("schedule", None)
        if not isinstance(self.schedule, LrScheduler | None):
            raise TypeError(f"{group}: schedule must be, say, CosineLr(...), got {self.schedule!r}")
        if unknown := settings.keys() - fields:
            raise TypeError(
                f"{group}: {self.rule_name} has no setting {min(unknown)!r}; a group takes "
                "its rule's fields, rule, lr_factor, schedule and grad_clipping"
            )
        self.rule: UpdateRule = rule._with_settings(settings) if settings else rule
        self.inner, sides = self.rule._unwrapped()
        self.sides: tuple[str, ...] = sides
        self.is_built_in = all(is_built_in(type(x)) for x in nested)
        self.lr_factor = group.lr_factor
        self.unscales, self.maximize, self.state_dtype = options
        self.has_own_clipping = group.grad_clipping is not ...
        self.clipping = group.grad_clipping if self.has_own_clipping else clipping
        if not isinstance(self.clipping, GradientClipping | None):
            raise TypeError(f"expected, say, GradientClipping.norm(1.0), got {self.clipping!r}")
        self.clips_by_norm = self.clipping is not None and self.clipping.kind != "value"
        self.is_elementwise = self.rule._is_elementwise()
        if self.state_dtype and not self.is_elementwise:
            raise ValueError(
                f"init: state_dtype converts the buffers of element-wise rules, but "
                f"{self.rule_name} keeps state in a form of its own; give its parameters to a "
                "second optimizer, with GradientsParams.partition"
            )
        self.state_names = tuple(self.inner.state_names) if self.is_elementwise else ()
        self.counters = self.inner._first_counters() if self.is_elementwise else {}
        self.has_evaluation_weights = getattr(nested[-1], "_has_evaluation_weights", False)
        self.kernels: dict[Hashable, Any] = {}  # kept here by `simple.rule_kernel`

    def rate(self, lr: float) -> float:
        """The group's rate in a step that was given `lr`."""
        return (lr if self.schedule is None else rate_of(self.schedule)) * self.lr_factor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernels": {}}  # compiled code cannot be pickled


class Groups:
    """An optimizer's groups, and the group of each parameter of the module that it last saw."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        rule: UpdateRule,
        clipping: GradientClipping | None,
        options: StepOptions,
    ) -> None:
        self._groups, self.options = groups, options
        self._asks_functions = any(callable(x) for group in groups for x in group._selectors)
        self.resolved = [ResolvedGroup(x, rule, clipping, options) for x in [*groups, _THE_REST]]
        self.schedules = {str(at): x.schedule for at, x in enumerate(self.resolved) if x.schedule}
        self.have_evaluation_weights = any(x.has_evaluation_weights for x in self.resolved)
        self.needs_norms = any(group.clips_by_norm for group in self.resolved)
        self.paths: dict[ParamId, list[str]] = {}
        self.by_id: dict[ParamId, ResolvedGroup] = {}
        self.members: dict[str, int] = {}  # the number of each path's group, for the record

    def rates(self, lr: float) -> tuple[float, ...]:
        """`lr`, and the rate of each schedule."""
        return (lr, *map(rate_of, self.schedules.values())) if self.schedules else (lr,)

    def schedules_beside(self, lr: Any) -> list[LrScheduler]:
        """The groups' schedules, and `lr` if it is one. Each comes once."""
        if type(lr) is float and not self.schedules:
            return []
        rates = lr, *self.schedules.values()
        return list({id(x): x for x in rates if isinstance(x, LrScheduler)}.values())

    def with_members(self, members: Mapping[str, int]) -> Groups:
        other = copy.copy(self)
        other.paths, other.by_id, other.members = {}, {}, dict(members)
        return other

    def following(self, module: Module) -> Groups:
        """These groups for `module`. Only a function can choose otherwise for the same paths."""
        if (paths := paths_by_id(module)) is self.paths and not self._asks_functions:
            return self
        other, numbers = self.with_members({}), set()
        for path, param in module.named_params():
            number = self._first_group(paths[param.id], param)
            other.by_id[param.id] = self.resolved[number]
            if number < len(self._groups):
                other.members[path] = number
                numbers.add(number)
        for number, group in enumerate(self._groups):
            if number not in numbers:
                listed = abridged([path for path, _ in module.named_params()])
                raise ValueError(
                    f"{group} matches nothing that no earlier group took, among {listed}"
                )
        other.paths = paths
        return other

    def _first_group(self, paths: Sequence[str], param: Param) -> int:
        for number, group in enumerate(self._groups):
            if group._wants(paths, param, was_member=self.members.get(paths[0]) == number):
                return number
        return len(self._groups)


_THE_REST = ParamGroup("*")
