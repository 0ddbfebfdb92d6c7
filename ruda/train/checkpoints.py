"""`Checkpoints`: a folder that always holds a good training record."""

from __future__ import annotations

import atexit
import functools
import math
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from ..record import RecorderError
from ..record.errors import attempting, warn
from ..record.files import retrying
from ..record.native import parts
from ..record.paths import FilePath, located
from ..settings import COUNT, check_value
from . import split_files
from .ranks import Ranks
from .record import TrainingRecord

if TYPE_CHECKING:
    from ..distributed import Collective

# Names hold all that pruning needs, so there is no index that a crash could leave out of step.
_NAME = re.compile(r"checkpoint-(\d+)(?:_score=(-?\d+(?:\.\d+)?(?:e[-+]\d+)?))?\.ruda")


class _File(NamedTuple):
    number: int
    score: float | None
    path: Path


class Checkpoints:
    """Numbered training records in a folder. It keeps the last `keep`, and the best.

    The best has the lowest score, or with `mode="max"` the highest. With `background`, `save`
    returns at once, and a failed write is raised by the next call or at the end of a `with`
    block. With a `collective`, every rank makes each call, and only rank 0 uses the disk.
    Of a sharded record each rank writes its own part, and `save` waits for that.
    """

    def __init__(
        self,
        folder: FilePath,
        *,
        keep: int = 2,
        mode: str = "min",
        background: bool = False,
        collective: Collective | None = None,
    ) -> None:
        check_value("Checkpoints", "keep", keep, COUNT)
        check_value("Checkpoints", "mode", mode, ("min", "max"))
        self._folder, self._keep = located(folder).absolute(), keep
        self._sign = 1 if mode == "min" else -1
        self._background, self._ranks = background, Ranks(collective)
        self._writing: Future[None] | None = None
        self._unreadable: set[Path] = set()

    def save(self, record: TrainingRecord, score: float | None = None) -> None:
        """Add a checkpoint and, once it is durable, delete those that are no longer kept."""
        if not isinstance(record, TrainingRecord):
            raise TypeError(
                f"Checkpoints.save: needs a TrainingRecord, got {type(record).__name__}"
            )
        suffix = f"_score={float(score)!r}" if score is not None and math.isfinite(score) else ""
        if record._writers:
            return self._write_split(record, suffix, record._writers)

        def start() -> None:
            self._finish()
            if not self._background:
                return self._write(record, suffix)
            pool = ThreadPoolExecutor(1, "ruda-checkpoint")
            self._writing = pool.submit(self._write, record, suffix)
            pool.shutdown(wait=False)
            atexit.register(self._finish)  # so that an error which nobody waits for is still shown
            return None

        return self._ranks.on_first(start)

    def wait(self) -> None:
        """Return when all is durable, or raise the error of a background write."""
        self._ranks.on_first(self._finish)

    def latest(self) -> TrainingRecord | None:
        """The newest good checkpoint, or None if there is no file. A bad file gives a warning."""
        return self._first_good(lambda files: files[::-1])

    def best(self) -> TrainingRecord | None:
        """The good checkpoint with the best score, or None if no file has a score."""
        return self._first_good(self._by_score)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.wait()
        else:  # the other ranks may not have failed, and would never answer
            self._finish()

    def _finish(self) -> None:
        if (writing := self._writing) is not None:
            writing.exception()  # Ctrl-C during this wait leaves the write to be waited for again
            self._writing = None
            atexit.unregister(self._finish)
            writing.result()

    def _files(self) -> list[_File]:
        with attempting(f"list {str(self._folder)!r}"):
            names = os.listdir(self._folder) if self._folder.exists() else []
        found = filter(None, map(_NAME.fullmatch, names))
        files = [
            _File(int(x[1]), float(x[2]) if x[2] else None, self._folder / x[0]) for x in found
        ]
        return sorted(files, key=lambda file: file.number)

    def _by_score(self, files: list[_File]) -> list[_File]:
        scored = [file for file in files if file.score is not None]
        return sorted(scored, key=lambda file: self._sign * (file.score or 0))

    def _write(self, record: TrainingRecord, suffix: str) -> None:
        path, last = self._next_path(suffix)
        record.save_file(path)
        self._prune(path, last)

    def _write_split(self, record: TrainingRecord, suffix: str, ranks: Ranks) -> None:
        ranks.on_first(self._finish)
        path, last = ranks.on_first(lambda: self._next_path(suffix))
        split_files.save(record.to_tree(), path, ranks, like=[last] if last else [])
        ranks.on_first(lambda: self._prune(path, last))

    def _next_path(self, suffix: str) -> tuple[Path, Path | None]:
        """Its path, and that of the last checkpoint."""
        last = next(reversed(self._files()), None)
        name = f"checkpoint-{last.number + 1 if last else 1:06}{suffix}.ruda"
        return self._folder / name, last.path if last else None

    def _prune(self, path: Path, last: Path | None) -> None:
        if last:  # which it will replace, though under another name
            with suppress(OSError):
                shutil.copymode(last, path)
        # A file that could not be read must not take the place of a good one.
        files = [file for file in self._files() if file.path not in self._unreadable]
        for file in set(files[: -self._keep]) - set(self._by_score(files)[:1]):
            try:
                with attempting(f"delete {str(file.path)!r}"):
                    retrying(functools.partial(file.path.unlink, missing_ok=True), file.path)
            except RecorderError as error:  # the new one is safe, so the run need not end
                warn(f"{error}. The next save will try again")
        parts.remove_unused(self._folder, _NAME)

    def _first_good(self, order: Callable[[list[_File]], list[_File]]) -> TrainingRecord | None:
        self.wait()
        problems: list[str] = []
        for file in self._ranks.on_first(lambda: order(self._files())):
            try:
                record = TrainingRecord._load(file.path, self._ranks)
            except RecorderError as error:
                self._unreadable.add(file.path)
                problems.append(str(error))
                continue
            for problem in () if self._ranks.rank else problems:
                warn(f"{problem}. Falling back to {file.path.name}")
            return record
        if problems:
            raise RecorderError(
                f"Checkpoints: no file is good: {'. '.join(problems)}. "
                "To start afresh, use an empty folder"
            )
        return None
