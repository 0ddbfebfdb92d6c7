"""Opening files to read, and replacing them so that a crash leaves the old or the new one."""

import errno
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import BufferedReader, BufferedWriter, FileIO
from pathlib import Path
from typing import Any

from ruda.record.errors import RecorderError
from ruda.record.paths import FilePath as FilePath
from ruda.record.paths import expanded

_WRITEBACK_BYTES = 2**23
_STAGING = re.compile(r"\.ruda-[0-9a-f]{12}\.tmp")
_RETRY_SECONDS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.ENOTTY


def open_regular(path: Path) -> BufferedReader:
    """Open a file to read. A pipe or a device could block for ever, so it is refused."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        raise RecorderError(
            "it is a folder, not a regular file; give the path of a file in it, such as a "
            "checkpoint or the .index.json of shards"
        )
    if not stat.S_ISREG(mode):
        raise RecorderError("it is not a regular file; give the path of a file")
    return open(path, "rb")


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path, whose file takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(expanded(path)))
    if target.exists() and not target.is_file():
        raise RecorderError("it exists and is not a regular file; give the path of a file")
    old = most_private([target])
    with staging(target.parent, is_private=old is not None) as token:
        temporary = staging_folder(target.parent, token) / "record"
        yield temporary
        publish(temporary, target, old)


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


def most_private(paths: Iterable[Path]) -> os.stat_result | None:
    """The status of the file that grants other users the least, or None if none exists."""
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            found.append(path.stat())
    return min(found, key=lambda status: status.st_mode & 0o077, default=None)


def publish(temporary: Path, target: Path, old: os.stat_result | None) -> None:
    """Make a staged file durable, and then visible as `target` with the permissions of `old`."""
    with open(temporary, "r+b") as file:
        if old is not None and sys.platform != "win32":
            # Anyone may pass a file to a group of their own, but only root to another user.
            with suppress(OSError):
                os.chown(temporary, -1, old.st_gid)
                os.chown(temporary, old.st_uid, -1)
        # A library may have made the file private; its folder has the user's default mode.
        with suppress(OSError):
            default = temporary.parent.stat().st_mode & 0o666
            temporary.chmod(default if old is None else stat.S_IMODE(old.st_mode))
        _sync(file.fileno())
    retrying(lambda: os.replace(temporary, target), target)
    _sync_folder(target.parent)


def retrying(change: Callable[[], None], target: Path) -> None:
    """Replace or delete `target`, which Windows and its shares deny while the file is open.

    Virus scanners and other readers hold a file only briefly, so this waits a little.
    """
    waits = list(_RETRY_SECONDS)
    while True:
        try:
            return change()
        except PermissionError as error:
            if error.errno == errno.EPERM or target.is_dir():
                raise
            if not waits:
                if target.exists() and not target.stat().st_mode & stat.S_IWUSR:
                    raise RecorderError("it is read-only; make it writable") from error
                raise RecorderError(
                    "another program or thread has it open, and Windows lets no open file be "
                    "replaced or deleted; close it there, or use another name"
                ) from error
        time.sleep(waits.pop(0))


def staging_folder(folder: Path, token: str) -> Path:
    """Where the save with this token keeps its unfinished files."""
    return folder / f".ruda-{token}.tmp"


@contextmanager
def staging(folder: Path, is_private: bool) -> Iterator[str]:
    """Hold a fresh staging folder inside `folder`, and yield its token.

    It holds a lock that dies with the process, which tells a killed save from a running one.
    It is a folder because the safetensors library makes temporary files of its own.
    `is_private` keeps other users out, for files that get their permissions only once written.
    """
    from filelock import FileLock  # which would add a tenth to `import ruda`

    make_folder(folder)
    _remove_abandoned(folder, FileLock)
    while True:
        token = os.urandom(6).hex()
        stage = staging_folder(folder, token)
        stage.mkdir()
        lock = FileLock(stage / "lock")
        with suppress(OSError, NotImplementedError):  # a file system without locks still saves
            lock.acquire()
        if (stage / "lock").exists() or (stage.exists() and not lock.is_locked):
            break  # otherwise another save took it for abandoned before it was locked
        lock.release()
    try:
        if is_private:
            with suppress(OSError):
                stage.chmod(stat.S_IMODE(stage.stat().st_mode) & ~0o077)
        yield token
    finally:
        lock.release()
        shutil.rmtree(stage, ignore_errors=True)


def _remove_abandoned(folder: Path, lock: Callable[..., AbstractContextManager[object]]) -> None:
    for name in filter(_STAGING.fullmatch, os.listdir(folder)):
        # A lock that is taken raises Timeout, which is an OSError.
        with suppress(OSError, NotImplementedError), lock(folder / name / "lock", 0):
            shutil.rmtree(folder / name, ignore_errors=True)


def make_folder(folder: Path) -> None:
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        # On macOS, fsync leaves the data in the drive's cache, where a power cut loses it.
        if hasattr(fcntl, "F_FULLFSYNC"):
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on some network file systems
                raise
        finally:
            os.close(descriptor)
