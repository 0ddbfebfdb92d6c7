"""Parameter groups: other settings for some of a module's parameters."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from ...module import Module, Param, ParamId
from ...module.records import abridged
from ...module.visitors import paths_by_id
from ...module.walker import matches
from ...settings import NOT_NEGATIVE, check_value
from ..base import UpdateRule
from ..grad_clipping import GradientClipping

Selector: TypeAlias = str | ParamId | Param | Callable[[str, Param], bool]


class ParamGroup:
    """Some parameters, and what differs for them. A parameter is in the first group that wants it.

    `select` is a path pattern, an id, a `Param`, a function of (path, param), or a list of these.
    `rule` and `grad_clipping` default to the optimizer's, and `settings` change fields of the rule:

        ParamGroup(["*.bias", "*.gamma", "*.beta"], weight_decay=0)
    """

    def __init__(
        self,
        select: Selector | Sequence[Selector],
        rule: UpdateRule | None = None,
        *,
        lr_factor: float = 1.0,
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
        self._settings = settings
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


class ResolvedGroup:
    """A group with the optimizer's defaults filled in: all that decides its parameters' update."""

    def __init__(
        self, group: ParamGroup, rule: UpdateRule, clipping: GradientClipping | None, unscales: bool
    ) -> None:
        rule, settings = rule if group.rule is None else group.rule, group._settings
        if not isinstance(rule, UpdateRule) or isinstance(rule, type):
            raise TypeError(f"expected a rule such as AdamW(), got {rule!r}")
        inner = rule._unwrapped()[0]
        if unknown := settings.keys() - getattr(inner, "__dataclass_fields__", {}).keys():
            raise TypeError(
                f"{group}: {type(inner).__name__} has no setting {min(unknown)!r}; a group takes "
                "its rule's fields, rule, lr_factor and grad_clipping"
            )
        self.rule: UpdateRule = rule._with_settings(settings) if settings else rule
        self.inner, sides = self.rule._unwrapped()
        self.sides: tuple[str, ...] = sides
        self.lr_factor, self.unscales = group.lr_factor, unscales
        self.has_own_clipping = group.grad_clipping is not ...
        self.clipping = group.grad_clipping if self.has_own_clipping else clipping
        if not isinstance(self.clipping, GradientClipping | None):
            raise TypeError(f"expected, say, GradientClipping.norm(1.0), got {self.clipping!r}")
        self.clips_by_norm = self.clipping is not None and self.clipping.kind != "value"
        self.is_elementwise = self.rule._is_elementwise()
        self.state_names = tuple(self.inner.state_names) if self.is_elementwise else ()
        self.kernels: dict[Hashable, Any] = {}  # kept here by `simple.rule_kernel`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernels": {}}  # compiled code cannot be pickled


class Groups:
    """An optimizer's groups, and the group of each parameter of the module that it last saw."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        rule: UpdateRule,
        clipping: GradientClipping | None,
        unscales: bool,
    ) -> None:
        self._groups = groups
        self._asks_functions = any(callable(x) for group in groups for x in group._selectors)
        self.resolved = [ResolvedGroup(x, rule, clipping, unscales) for x in [*groups, _THE_REST]]
        self.needs_norms = any(group.clips_by_norm for group in self.resolved)
        self.paths: dict[ParamId, list[str]] = {}
        self.by_id: dict[ParamId, ResolvedGroup] = {}
        self.members: dict[str, int] = {}  # the number of each path's group, for the record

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
