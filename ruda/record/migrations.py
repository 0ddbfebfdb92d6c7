"""The version of ruda's format, and the steps that bring older trees up to it."""

from collections.abc import Callable
from typing import Any

from ruda.record.errors import RecorderError

# Step n turns a tree of version n + 1 into one of version n + 2. Appending a step is what
# raises the version, so a new version cannot leave older files behind.
STEPS: list[Callable[[Any], Any]] = []


def current_version() -> int:
    """The version that is written."""
    return len(STEPS) + 1


def check_version(version: int) -> None:
    """Refuse a version that this release cannot read."""
    if version > current_version():
        raise RecorderError(
            f"it was written by a newer ruda (format version {version}, and this one reads up to "
            f"{current_version()}); upgrade ruda"
        )
    if version < 1:
        raise RecorderError(f"format version {version} does not exist, so ruda did not write it")


def migrate(tree: Any, version: int) -> Any:
    """Bring a tree of an earlier version up to the current one."""
    for step in STEPS[version - 1 :]:
        tree = step(tree)
    return tree
