"""Module trees to and from Burn's nested maps."""

import re
from collections.abc import Iterator
from typing import Any

from ruda.record.arrays import Array
from ruda.record.burn import values
from ruda.record.burn.params import MAX_PATH, Identified, check_path, params_by_path, tree_of_params
from ruda.record.errors import RecorderError, attempting, brief, expect
from ruda.record.plain import MAX_DEPTH

MAX_FIELDS = 2**18

_POSITION = re.compile(r"0|[1-9][0-9]{0,4}")


class _Branch(dict[str, Any]):
    """A map that paths lead through, as opposed to a parameter or a constant."""


def write_module(tree: dict[str, Any]) -> Any:
    """Burn's item for a prepared module tree. A tie is repeated in each of its places."""
    leaves = {
        path: {"id": param_id or values.random_id(), "param": values.write_tensor(stored)}
        for path, (param_id, stored) in params_by_path(tree).items()
    }
    constants = expect(tree.get("constants", {}), dict, "the constants of a module")
    for path, constant in constants.items():
        if not _is_constant(constant):
            raise RecorderError(
                f"Burn has no form for {brief(constant)} at {brief(path)}, since a constant must "
                "be None or a list of None; use BurnpackRecorder or MsgpackRecorder"
            )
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
    params: dict[str, Identified[Array]] = {}
    constants: dict[str, Any] = {}
    for count, (path, leaf) in enumerate(_leaves(item, ()) if item is not None else ()):
        if count >= MAX_FIELDS:
            raise RecorderError(f"it has more than the limit of {MAX_FIELDS} fields")
        if path in params or path in constants:
            raise RecorderError(f"two of its fields have the path {brief(path)}")
        if _is_constant(leaf):
            constants[path] = leaf
            continue
        with attempting(f"read {brief(path)}"):
            param_id = values.read_id(leaf["id"]) if "id" in leaf else None
            value = values.read_tensor(leaf.get("param", leaf), metadata)
        params[path] = Identified(param_id, value)
    ours = expect(metadata.get("ruda", {}), dict, "ruda's metadata")
    return {**tree_of_params(params.items(), ours), "constants": constants}


def _leaves(node: Any, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    path = ".".join(names)
    if len(names) > MAX_DEPTH:
        raise RecorderError(f"it is nested more than the limit of {MAX_DEPTH} deep")
    check_path(path)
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
