"""The module tree, as the foreign formats take and return it."""

import re
from collections.abc import Mapping
from typing import Any

from ruda.record.arrays import StoredArray
from ruda.record.errors import RecorderError, brief, expect

LAYOUTS = ("ruda", "burn", "pytorch")
# 13 digits hold 65 bits, so the last one is even.
ID_PATTERN = re.compile(r"[0-9a-v]{12}[02468acegikmoqsu]")


def kind_of(tree: Any) -> str | None:
    """What a tree says that it is."""
    kind = tree.get("kind") if isinstance(tree, Mapping) else None
    return kind if type(kind) is str else None


def module_tree(layout: str, params: dict[str, Any], ties: dict[str, str]) -> dict[str, Any]:
    """A module tree from its parts."""
    return {"kind": "module", "layout": layout, "params": params, "ties": ties}


def module_parts(tree: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, str]]:
    """The checked layout, parameters and ties of a prepared module tree."""
    params = expect(tree.get("params"), dict, "the params of a module")
    for path, param in params.items():
        if type(param) is not dict or type(param.get("value")) is not StoredArray:
            raise RecorderError(f"parameter {brief(path)} must be a dict with an array as 'value'")
        check_id(param.get("id"))
    return (
        check_layout(tree.get("layout", "ruda")),
        params,
        check_ties(tree.get("ties", {}), params),
    )


def check_settings(settings: object) -> dict[str, float]:
    """Return the settings of a parameter's layer, if they are numbers by name."""
    items = expect(settings, dict, "the settings of a parameter").items()
    return {name: expect(value, float, f"the setting {brief(name)}") for name, value in items}


def settings_of(params: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The settings by path, as a foreign format keeps them in its metadata."""
    return {path: check_settings(x["settings"]) for path, x in params.items() if "settings" in x}


def add_settings(params: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Give the parameters the settings that ruda's metadata in a foreign file has for them."""
    for path, settings in expect(metadata.get("settings", {}), dict, "the settings").items():
        if path in params:
            params[path]["settings"] = check_settings(settings)


def check_layout(layout: Any) -> str:
    """Return a layout if it is a known one."""
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise RecorderError(f"layout {brief(layout)} is not one of {', '.join(LAYOUTS)}")
    return str(layout)


def check_id(param_id: Any) -> str | None:
    """Return an id if it is None or a printed `ParamId`."""
    if param_id is not None and not ID_PATTERN.fullmatch(expect(param_id, str, "an id")):
        raise RecorderError(f"{brief(param_id)} is not an id of 13 base32hex digits")
    return None if param_id is None else str(param_id)


def check_ties(ties: Any, params: dict[str, Any]) -> dict[str, str]:
    """Return ties if each leads from a path without a value to one with a value."""
    for alias, first in expect(ties, dict, "the ties of a module").items():
        if alias in params or expect(first, str, f"the tie of {brief(alias)}") not in params:
            raise RecorderError(
                f"{brief(alias)} is tied to {brief(first)}, so the second and not the first "
                "must be among the parameters"
            )
    return dict(ties)
