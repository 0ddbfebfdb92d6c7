"""The files in which ranks store their shares of a record's split arrays.

A part is an ordinary file of ruda's, which lists one flat array for each split one. Parts lie in a
folder with a name of its own, and count only once the record's file names that folder.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from ruda.record.arrays import Array, dtype_named, element_count
from ruda.record.errors import RESTORE, RecorderError, attempting, brief
from ruda.record.files import make_folder, most_private, open_regular
from ruda.record.native.array_loader import ArrayLoader
from ruda.record.native.frames import FrameReader, Position
from ruda.record.packing import unpack
from ruda.record.split import SplitArray

_FOLDER = re.compile(r"([^/\\]+)\.[0-9a-f]{12}\.parts")
_HEAD_BYTES = 1024  # within which a record's file names its folder


def new_folder(target: Path, like: Iterable[Path]) -> Path:
    """For the parts of `target`. It is closed to those who may not read a file `like` it."""
    folder = target.with_name(f"{target.name}.{os.urandom(6).hex()}.parts")
    make_folder(folder)
    if (old := most_private(like)) is not None:
        closed = (0 if old.st_mode & 0o040 else 0o070) | (0 if old.st_mode & 0o004 else 0o007)
        with suppress(OSError):
            folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~closed)
    return folder


def part_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}.ruda"


def part_tree(folder: Path, rank: int, arrays: Iterable[SplitArray]) -> dict[str, Any]:
    shares = [x.read(x.bounds[rank], x.bounds[rank + 1]) for x in arrays]
    return {"kind": "part", "folder": folder.name, "rank": rank, "arrays": shares}


def remove_unused(parent: Path, names: re.Pattern[str]) -> None:
    """Delete the folders of parts that were made for such files, and that no file names now."""
    entries = list(parent.iterdir()) if os.access(parent, os.R_OK) else []
    found = [
        x for x in entries if (match := _FOLDER.fullmatch(x.name)) and names.fullmatch(match[1])
    ]
    unused = set(found)
    for file in filter(Path.is_file, entries) if unused else ():
        try:
            with open(file, "rb") as opened:
                head = opened.read(_HEAD_BYTES)
        except OSError:  # it may be one that needs them
            return
        unused = {x for x in unused if os.fsencode(x.name) not in head}
    for folder in unused:
        shutil.rmtree(folder, ignore_errors=True)


class PartFiles:
    """The parts of one record. Each array is read, and verified, when it is asked for."""

    def __init__(self, parent: Path, name: Any, ranks: Any) -> None:
        if (
            type(name) is not str
            or not _FOLDER.fullmatch(name)
            or type(ranks) is not int
            or ranks < 1
        ):
            raise RecorderError(
                f"it has {brief(ranks)} parts in {brief(name)}, so ruda did not write it"
            )
        self.folder, self.ranks = parent / name, ranks
        self._forms: list[tuple[str, list[int]]] = []  # each array's dtype and bounds
        self._positions: dict[int, list[Position]] = {}  # of the arrays in each part

    def split_array(self, description: Any) -> SplitArray:
        """The next one, from its dtype, its shape and its bounds."""
        if type(description) is not list or len(description) != 3:
            raise RecorderError(f"{brief(description)} is not a dtype, a shape and bounds")
        name, shape, bounds = description
        fits = type(bounds) is list and len(bounds) == self.ranks + 1
        fits = fits and all(type(x) is int for x in bounds) and bounds == sorted(bounds)
        if not fits or [bounds[0], bounds[-1]] != [0, element_count(shape)]:
            raise RecorderError(f"the bounds {brief(bounds)} do not cut shape {brief(shape)}")
        self._forms.append((name, bounds))
        return SplitArray(
            tuple(shape), dtype_named(name), bounds, _Share(self, len(self._forms) - 1)
        )

    def verify(self, ranks: Iterable[int]) -> None:
        """Read these parts through, with one array at a time in memory."""
        for rank in ranks:
            for number in range(len(self._forms)):
                self.read(rank, number)

    def read(self, rank: int, number: int) -> Array:
        with self._opened(rank) as reader:
            if rank not in self._positions:
                self._positions[rank] = self._scan(reader, rank)
            reader.go_to(self._positions[rank][number])
            array = (loader := ArrayLoader(reader)).allocate(self._share_forms(rank, number))
            loader.fill()
        return array

    def _share_forms(self, rank: int, number: int) -> list[Any]:
        name, bounds = self._forms[number]
        return [name, [bounds[rank + 1] - bounds[rank]]]

    @contextmanager
    def _opened(self, rank: int) -> Iterator[FrameReader]:
        path = part_path(self.folder, rank)
        with attempting(f"read its part {str(path)!r}"):
            if not path.exists():
                raise RecorderError(
                    "it is missing. A sharded record needs the folder beside its file, also "
                    "after it was loaded, and a later save may have deleted that"
                )
            with open_regular(path) as file:
                yield FrameReader(file)

    def _scan(self, reader: FrameReader, rank: int) -> list[Position]:
        forms = [self._share_forms(rank, number) for number in range(len(self._forms))]
        arrays = [msgpack.ExtType(1, msgpack.packb(form)) for form in forms]
        expected = {"kind": "part", "folder": self.folder.name, "rank": rank, "arrays": arrays}
        if unpack(reader.read()) != expected:
            raise RecorderError(f"it belongs to another save or another rank; {RESTORE}")
        positions = []
        for name, (count,) in forms:
            positions.append(reader.position())
            reader.skip(count * dtype_named(name).itemsize)
        reader.finish()
        return positions


@dataclass(frozen=True)
class _Share:
    parts: PartFiles
    number: int

    def __call__(self, rank: int) -> Array:
        return self.parts.read(rank, self.number)
