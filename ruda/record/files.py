"""Opening files to read, and replacing them so that a crash leaves the old or the new one."""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, BufferedWriter, FileIO
from pathlib import Path
from typing import Any

import filelock

from ruda.record.errors import RecorderError

FilePath = str | os.PathLike[str]

_WRITEBACK_BYTES = 2**23
_STAGING = re.compile(r"\.ruda-[0-9a-f]{12}\.tmp")


def open_regular(path: FilePath) -> BufferedReader:
    """Open a file to read. A pipe or a device could block for ever, so it is refused."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise RecorderError("it is not a regular file; give the path of a file")
    return open(path, "rb")


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path, whose file takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise RecorderError("it exists and is not a regular file; give the path of a file")
    with staging(target.parent) as token:
        temporary = staging_folder(target.parent, token) / "record"
        yield temporary
        publish(temporary, target)


class EagerWriter(BufferedWriter):
    """A new file that goes to the disk while it is written, so the final sync finds little."""

    def __init__(self, path: Path) -> None:
        super().__init__(FileIO(path, "wb"))
        self._sent = self._written = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._written += count
        if self._written - self._sent >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # On pages that are still dirty, this hint starts their write and does not wait.
            with suppress(OSError):
                os.posix_fadvise(self.fileno(), self._sent, 0, os.POSIX_FADV_DONTNEED)
            self._sent = self._written
        return count


def publish(temporary: Path, target: Path) -> None:
    """Make a staged file durable, and then visible as `target`."""
    with open(temporary, "r+b") as file:
        # A library may have made the file private; its folder has the user's default mode.
        with suppress(OSError):
            default = temporary.parent.stat().st_mode & 0o666
            temporary.chmod(stat.S_IMODE(target.stat().st_mode) if target.exists() else default)
        os.fsync(file.fileno())
    os.replace(temporary, target)
    _sync_folder(target.parent)


def staging_folder(folder: Path, token: str) -> Path:
    """Where the save with this token keeps its unfinished files."""
    return folder / f".ruda-{token}.tmp"


@contextmanager
def staging(folder: Path) -> Iterator[str]:
    """Hold a fresh staging folder inside `folder`, and yield its token.

    It holds a lock that dies with the process, which tells a killed save from a running one.
    It is a folder because the safetensors library makes temporary files of its own.
    """
    _make_folder(folder)
    _remove_abandoned(folder)
    while True:
        token = os.urandom(6).hex()
        stage = staging_folder(folder, token)
        stage.mkdir()
        lock = filelock.FileLock(stage / "lock")
        with suppress(OSError, NotImplementedError):  # a file system without locks still saves
            lock.acquire()
        if (stage / "lock").exists() or (stage.exists() and not lock.is_locked):
            break  # otherwise another save took it for abandoned before it was locked
        lock.release()
    try:
        yield token
    finally:
        lock.release()
        shutil.rmtree(stage, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    for name in filter(_STAGING.fullmatch, os.listdir(folder)):
        # A lock that is taken raises Timeout, which is an OSError.
        with suppress(OSError, NotImplementedError), filelock.FileLock(folder / name / "lock", 0):
            shutil.rmtree(folder / name, ignore_errors=True)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot sync a folder, and say so with these codes.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)
