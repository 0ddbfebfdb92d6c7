"""Paths as people type them. Python's own calls take a leading `~` for a folder of that name."""

import os
from pathlib import Path

from ruda.record.errors import RecorderError, warn

FilePath = str | os.PathLike[str]


def expanded(path: FilePath) -> Path:
    """The path with a leading `~` or `~user` replaced by that home folder."""
    text = os.path.expanduser(path)
    if text.startswith("~") and Path(text).parts[0] == "~":  # `Path` also makes that of "./~"
        raise RecorderError("there is no home folder for `~`; give the whole path, or set HOME")
    return Path(text)


def located(path: FilePath) -> Path:
    """`expanded`, unless the file or folder is only where ruda 0.1.0 put it: in a folder `~`."""
    literal = Path(path)
    if str(literal).startswith("~") and os.path.exists(literal):
        meant = Path(os.path.expanduser(path))
        if meant == literal:
            return literal
        if not os.path.exists(meant):
            warn(
                f"{str(meant)!r} does not exist, so {str(literal.absolute())!r} is used, where "
                "ruda 0.1.0 put it; move it to the home folder"
            )
            return literal.absolute()
    return expanded(path)
