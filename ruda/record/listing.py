"""A tree as lines of text for a terminal."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ruda.record.errors import brief
from ruda.record.modules import kind_of

_MAX_NAME = 200


def printable(text: str) -> str:
    """Text with control and invisible characters escaped, so that it cannot drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def lines(node: Any, label: str = "record", depth: int = 0) -> Iterator[str]:
    """One line for each container, parameter and other value, indented by depth."""
    shown = printable(label[:_MAX_NAME]) + ("..." if len(label) > _MAX_NAME else "")
    start = f"{'  ' * depth}{shown}:"
    if _is_param(node):
        param_id = "" if node["id"] is None else f"  id {printable(node['id'])}"
        yield f"{start} {_describe(node['value'])}{param_id}"
    elif isinstance(node, dict) and node:
        yield start + _summary(node)
        for key, child in node.items():
            yield from lines(child, key, depth + 1)
    elif isinstance(node, list | tuple) and any(map(_needs_a_line, node)):
        yield start
        for index, child in enumerate(node):
            yield from lines(child, str(index), depth + 1)
    else:
        yield f"{start} {_describe(node)}"


def _needs_a_line(node: Any) -> bool:
    return isinstance(node, dict | list | tuple | np.ndarray)


def _is_param(node: Any) -> bool:
    return (
        isinstance(node, dict)
        and node.keys() == {"id", "value"}
        and isinstance(node["id"], str | None)
        and isinstance(node["value"], np.ndarray)
    )


def _summary(node: dict[str, Any]) -> str:
    if kind_of(node) != "module" or not isinstance(node.get("params"), dict):
        return ""
    values = [param["value"] for param in node["params"].values() if _is_param(param)]
    return f" {len(values):,} tensors, {sum(value.size for value in values):,} values"


def _describe(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return printable(brief(value))
    with np.errstate(all="ignore"):
        not_finite = value.size - np.count_nonzero(np.isfinite(value))
    warning = f"  {not_finite:,} not finite" if not_finite else ""
    return f"{value.dtype} {list(value.shape)}{warning}"
