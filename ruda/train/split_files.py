"""Saving and loading a record of which each rank holds, and writes, its own part."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import trees
from ..record import MsgpackRecorder, RecorderError
from ..record.errors import attempting
from ..record.native import parts
from ..record.paths import FilePath, expanded
from ..record.split import SplitArray
from .ranks import Ranks


def split_arrays(tree: Any) -> list[SplitArray]:
    return [x for x in trees.nodes(tree) if isinstance(x, SplitArray)]


def save(tree: Any, path: FilePath, ranks: Ranks, like: Iterable[Path] = ()) -> None:
    """Every rank writes its part. Rank 0 then writes the file that names them, which is the moment
    at which the whole set takes the place of the last."""
    arrays, recorder = split_arrays(tree), MsgpackRecorder()
    with attempting(f"save {os.fspath(path)!r}"):
        forms = ranks.gather([(x.shape, x.dtype.name, x.bounds) for x in arrays])
        if forms.count(forms[0]) < len(forms):
            raise RecorderError(
                "it is sharded, so every rank must make this call, with the same record"
            )
        target = ranks.on_first(lambda: Path(os.path.realpath(expanded(path))))
        folder = ranks.on_first(lambda: _new_folder(target, like))
        own = parts.part_path(folder, ranks.rank)
        try:
            ranks.on_all(lambda: recorder.save(parts.part_tree(folder, ranks.rank, arrays), own))
            ranks.on_first(lambda: _check_seen(folder, ranks.size))
        except RecorderError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    ranks.on_first(lambda: _publish(tree, target, folder, ranks.size))


def _new_folder(target: Path, like: Iterable[Path]) -> Path:
    with attempting("make a folder for the parts"):
        return parts.new_folder(target, [target, *like])


def _check_seen(folder: Path, count: int) -> None:
    written = set(os.listdir(folder))  # a listing, since a network share may remember an absence
    for rank in range(count):
        if parts.part_path(folder, rank).name not in written:
            raise RecorderError(
                f"rank 0 does not see the part of rank {rank}; use a folder that all ranks share"
            )


def _publish(tree: Any, target: Path, folder: Path, count: int) -> None:
    try:
        MsgpackRecorder()._save_split(tree, target, folder.name, count)
    finally:
        remove_old_parts(target)


def remove_old_parts(path: FilePath) -> None:
    target = Path(os.path.realpath(expanded(path)))
    parts.remove_unused(target.parent, re.compile(re.escape(target.name)))


def load(path: FilePath, ranks: Ranks) -> Any:
    """The tree in a file, on every rank. The ranks share the verifying of any parts."""
    tree, files = ranks.on_first(lambda: MsgpackRecorder()._load_split(path))
    if files is not None:
        with attempting(f"load {os.fspath(path)!r}"):
            ranks.on_all(lambda: files.verify(range(ranks.rank, files.ranks, ranks.size)))
    return tree
