"""Modules and optimizers in burnpack files."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from ruda.memory import with_room
from ruda.record.burnpack import container, trees
from ruda.record.errors import attempting
from ruda.record.files import EagerWriter, open_regular, replacing
from ruda.record.paths import FilePath, located
from ruda.record.plain import PRECISIONS, Precision, prepare
from ruda.settings import Checked


@dataclass(frozen=True)
class BurnpackRecorder(Checked):
    """Reads the modules and optimizers in `.bpk` files of Burn 0.19 to 0.22, and writes 0.22's.

    It needs the package cbor2, which is the extra `burnpack`.

    Args:
        precision: "full" keeps every dtype. The other settings convert the float parameters of a
            module, and nothing else.
    """

    precision: Annotated[Precision, PRECISIONS] = "full"

    def save(self, record: object, path: FilePath) -> None:
        """Write a module or an optimizer. On failure, `path` is as it was."""
        with attempting(f"save {os.fspath(path)!r}"):
            pieces = self._pieces(record)
            with replacing(path) as temporary, EagerWriter(temporary) as file:
                for piece in pieces:
                    file.write(piece)

    @with_room
    def load(self, path: FilePath) -> Any:
        """The module tree or optimizer tree in a `.bpk` file."""
        with attempting(f"load {os.fspath(path)!r}"), open_regular(located(path)) as file:
            return trees.tree_of(container.read(file))

    def dumps(self, record: object) -> bytes:
        """The bytes of a `.bpk` file."""
        with attempting("encode the record"):
            file = io.BytesIO()
            file.writelines(self._pieces(record))
            return file.getvalue()

    @with_room
    def loads(self, data: bytes) -> Any:
        """The tree in the bytes of a `.bpk` file."""
        with attempting("decode the record"):
            return trees.tree_of(container.read(io.BytesIO(data)))

    def _pieces(self, record: object) -> Iterator[bytes | memoryview]:
        return container.pieces(trees.pack_of(prepare(record, self.precision, "burn")))
