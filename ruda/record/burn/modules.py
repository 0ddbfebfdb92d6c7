"""Module trees to and from Burn's nested maps."""

import os
import re
from collections.abc import Iterator
from typing import Any

from ruda.record.arrays import Array, byte_view
from ruda.record.burn import values
from ruda.record.errors import RecorderError, attempting, brief, expect
from ruda.record.modules import add_settings, module_parts, module_tree
from ruda.record.plain import MAX_DEPTH

MAX_FIELDS = 2**18
MAX_PATH = 1024

_POSITION = re.compile(r"0|[1-9][0-9]{0,4}")


class _Branch(dict[str, Any]):
    """A map that paths lead through, as opposed to a parameter or a constant."""


def write_module(tree: dict[str, Any]) -> Any:
    """Burn's item for a prepared module tree. A tie is repeated in each of its places."""
    layout, params, ties = module_parts(tree)
    if layout == "pytorch":
        raise RecorderError("the tree has PyTorch's layout; load it into a module and save that")
    leaves: dict[str, Any] = {
        path: {
            "id": param.get("id") or values.print_id(os.urandom(8)),
            "param": values.write_tensor(param["value"]),
        }
        for path, param in params.items()
    }
    leaves |= {alias: leaves[first] for alias, first in ties.items()}
    constants = expect(tree.get("constants", {}), dict, "the constants of a module")
    for path, constant in constants.items():
        if not _is_constant(constant):
            raise RecorderError(f"constant {brief(path)} must be None or a list of None")
    root = _Branch()
    for path, leaf in (*leaves.items(), *constants.items()):
        _place(root, path, leaf)
    # An empty map would be read back as an optimizer that has taken no step.
    return _with_lists(root) if root else None


def _place(branch: Any, path: str, leaf: Any) -> None:
    *parents, last = path.split(".")
    if len(parents) >= MAX_DEPTH or len(path) > MAX_PATH:
        raise RecorderError(f"the path {brief(path)} is too long; use MsgpackRecorder")
    for name in parents:
        branch = branch.setdefault(name, _Branch()) if type(branch) is _Branch else None
    if type(branch) is not _Branch or last in branch:
        raise RecorderError(f"the path {brief(path)} overlaps another one; rename one of them")
    branch[last] = leaf


def _with_lists(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    if all(map(_POSITION.fullmatch, node)):
        # A position without an entry is a layer without parameters.
        return [_with_lists(node.get(str(index))) for index in range(max(map(int, node)) + 1)]
    return {name: _with_lists(child) for name, child in node.items()}


def read_module(item: Any, metadata: dict[str, Any]) -> dict[str, Any]:
    """The module tree of Burn's item."""
    params: dict[str, Any] = {}
    ties: dict[str, str] = {}
    constants: dict[str, Any] = {}
    first_paths: dict[str, str] = {}
    for count, (path, leaf) in enumerate(_leaves(item, ()) if item is not None else ()):
        if count >= MAX_FIELDS:
            raise RecorderError(f"it has more than the limit of {MAX_FIELDS} fields")
        if path in params or path in ties or path in constants:
            raise RecorderError(f"two of its fields have the path {brief(path)}")
        if _is_constant(leaf):
            constants[path] = leaf
            continue
        with attempting(f"read {brief(path)}"):
            param_id = values.read_id(leaf["id"]) if "id" in leaf else None
            value = values.read_tensor(leaf.get("param", leaf), metadata)
        first = first_paths.setdefault(param_id, path) if param_id else path
        # Burn can leave two values under one id. Both are kept, for the module to judge.
        if first != path and _same_bits(params[first]["value"], value):
            ties[path] = first
        else:
            params[path] = {"id": param_id, "value": value}
    add_settings(params, expect(metadata.get("ruda", {}), dict, "ruda's metadata"))
    return {**module_tree("burn", params, ties), "constants": constants}


def _leaves(node: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    path = ".".join(names)
    if len(names) > MAX_DEPTH:
        raise RecorderError(f"it is nested more than the limit of {MAX_DEPTH} deep")
    if len(path) > MAX_PATH:
        raise RecorderError(f"the path {brief(path)} is over the limit of {MAX_PATH} characters")
    if _is_constant(node) or _is_param(node) or values.is_tensor(node):
        yield path, node
    elif type(node) is dict:
        for name, child in node.items():
            yield from _leaves(child, (*names, name))
    elif type(node) is list:
        for index, child in enumerate(node):
            yield from _leaves(child, (*names, str(index)))
    else:
        raise RecorderError(
            f"{brief(path)} is {brief(node)}, which is not a parameter or a module; "
            "only the records of modules and optimizers can be read"
        )


def _is_param(node: Any) -> bool:
    # A module may have fields of these names too, but none of its fields is a string.
    return type(node) is dict and node.keys() == {"id", "param"} and type(node["id"]) is str


def _is_constant(node: Any) -> bool:
    if type(node) is list:
        return all(item is None for item in node)
    return node is None or (type(node) is dict and not node)


def _same_bits(left: Array, right: Array) -> bool:
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    return byte_view(left) == byte_view(right)
