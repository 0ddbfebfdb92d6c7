"""Parameter groups: other settings for some of a module's parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ..module import Param, ParamId
from ..module.records import abridged
from ..module.walker import Layout, matches
from ..settings import NOT_NEGATIVE, check
from .base import ElementwiseRule, SimpleOptimizer
from .choice import OptimizerChoice
from .clipping import GradientClipping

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
        rule: SimpleOptimizer | None = None,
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
        check(self, lr_factor=NOT_NEGATIVE)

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


class Treatment:
    """All that decides the update of a group's parameters."""

    def __init__(self, group: ParamGroup, rule: Any, clipping: GradientClipping | None) -> None:
        rule, sides = rule if group.rule is None else group.rule, []
        if not isinstance(rule, SimpleOptimizer):
            raise TypeError(f"expected a rule such as AdamW(), got {rule!r}")
        while type(rule) is OptimizerChoice:  # only its records differ from its rule's
            sides.append(rule.side)
            rule = rule.rule
        if unknown := group._settings.keys() - getattr(rule, "__dataclass_fields__", {}).keys():
            raise TypeError(
                f"{group}: {type(rule).__name__} has no setting {min(unknown)!r}; a group takes "
                "its rule's fields, rule, lr_factor and grad_clipping"
            )
        self.rule: Any = dataclasses.replace(rule, **group._settings) if group._settings else rule
        self.sides, self.lr_factor = tuple(sides), group.lr_factor
        self.has_own_clipping = group.grad_clipping is not ...
        self.clipping = group.grad_clipping if self.has_own_clipping else clipping
        if not isinstance(self.clipping, GradientClipping | None):
            raise TypeError(f"expected, say, GradientClipping.norm(1.0), got {self.clipping!r}")
        self.is_elementwise = type(self.rule).step is ElementwiseRule.step
        self.state_names = tuple(self.rule.state_names) if self.is_elementwise else ()
        self.kernels: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernels": {}}  # compiled code cannot be pickled


def assign(
    groups: Sequence[ParamGroup], layout: Layout, leaves: Sequence[Any], saved: Mapping[str, int]
) -> list[int]:
    """For each parameter, the number of its group; `len(groups)` if it is in none."""

    def first_group(at: int) -> int:
        for number, group in enumerate(groups):
            if group._wants(layout.places[at], leaves[at], saved.get(layout.path(at)) == number):
                return number
        return len(groups)

    numbers = [first_group(at) for at in layout.params]
    for number, group in enumerate(groups):
        if number not in numbers:
            paths = abridged([layout.path(at) for at in layout.params])
            raise ValueError(f"{group} matches nothing that no earlier group took, among {paths}")
    return numbers
