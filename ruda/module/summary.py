"""A module as printed: its layers, with shapes and parameter counts."""

import math
from collections.abc import Iterator
from typing import Any

from .param import Param, RunningState
from .walker import Branch, flatten, join


def summary(module: Any) -> str:
    layout, leaves = flatten(module)

    def describe(at: int, path: str) -> str:
        leaf = leaves[at]
        if layout.path(at) != path:
            return f"tied to {layout.path(at)}"
        tensor = leaf._value if isinstance(leaf, Param | RunningState) else leaf
        note = " running state" if isinstance(leaf, RunningState) else " constant"
        shape = tensor.shape
        if isinstance(leaf, Param):
            shape, note = leaf._shape, "" if leaf.is_trainable else " frozen"
        return f"{list(shape)} {tensor.dtype}{note}"

    def lines(branch: Branch, path: str, label: str, depth: int) -> Iterator[str]:
        below = {child for _, child in branch.walk() if isinstance(child, int)}
        count = sum(math.prod(leaves[at]._shape) for at in below if type(leaves[at]) is Param)
        title = f"{branch.name}({_settings(branch)})" if branch.is_module else branch.name
        yield "  " * depth + label + title + (f"  {count:,} parameters" if count else "")
        for key, child in branch.children:
            if isinstance(child, int):
                yield "  " * (depth + 1) + f"{key}: {describe(child, join(path, key))}"
            else:
                yield from lines(child, join(path, key), f"{key}: ", depth + 1)

    return "\n".join(lines(layout.root, "", "", 0))


def _settings(branch: Branch) -> str:
    plain = (bool, int, float, str, tuple)
    shown = {key: value for key, value in branch.items.items() if isinstance(value, plain)}
    return ", ".join(f"{k}={v!r}" for k, v in shown.items() if k[0] != "_" and k != "training")
