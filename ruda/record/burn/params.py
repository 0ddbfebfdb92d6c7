"""A module's parameters as both of Burn's formats hold them: a tie stands in each of its places."""

from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from ruda.record.arrays import Array, StoredArray
from ruda.record.burn import values
from ruda.record.deferred import are_identical
from ruda.record.errors import RecorderError, brief
from ruda.record.modules import add_settings, module_parts, module_tree

MAX_PATH = 1024

Value = TypeVar("Value", Array, StoredArray)


class Identified(NamedTuple, Generic[Value]):
    """A tensor with the printed id of its parameter, if it has one."""

    id: str | None
    value: Value


def params_by_path(tree: dict[str, Any]) -> dict[str, Identified[StoredArray]]:
    """The parameter in each place of a prepared module tree."""
    layout, params, ties = module_parts(tree)
    if layout == "pytorch":
        raise RecorderError("the tree has PyTorch's layout; load it into a module and save that")
    places = {path: Identified(param.get("id"), param["value"]) for path, param in params.items()}
    for alias, first in ties.items():
        if places[first].id is None:  # only a shared id marks a tie
            places[first] = Identified(values.random_id(), places[first].value)
        places[alias] = places[first]
    return places


def tree_of_params(
    places: Iterable[tuple[str, Identified[Array]]], ruda_metadata: dict[str, Any]
) -> dict[str, Any]:
    """The module tree of the parameters at these distinct paths."""
    params: dict[str, Any] = {}
    ties: dict[str, str] = {}
    first_paths: dict[str, str] = {}
    for path, (param_id, value) in places:
        first = first_paths.setdefault(param_id, path) if param_id else path
        # Burn can leave two values under one id. Both are kept, for the module to judge.
        if first != path and are_identical(params[first]["value"], value):
            ties[path] = first
        else:
            params[path] = {"id": param_id, "value": value}
    add_settings(params, ruda_metadata)
    return module_tree("burn", params, ties)


def check_path(path: str) -> None:
    """Raise if a path is longer than any module needs."""
    if len(path) > MAX_PATH:
        raise RecorderError(f"the path {brief(path)} is over the limit of {MAX_PATH} characters")
