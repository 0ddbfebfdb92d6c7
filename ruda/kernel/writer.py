"""What the CPU and CUDA emitters share: which instruction is written where."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..tensor.sizes import FloatOfSize, for_any_size
from .expression import REDUCTIONS, Instruction, Kernel


class KernelWriter(ABC):
    """The lines of one kernel, in which `v3` is instruction 3."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.varies, self.stages = kernel, kernel.varies(), kernel.stages()
        self.lines: list[str] = []
        self.known: set[int] = set()  # the instructions that are in scope
        self.depth, self.words = 1, 0

    @abstractmethod
    def value(self, at: int) -> str:
        """The expression of an instruction whose arguments are known."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth, known = self.depth + 1, set(self.known)
        yield
        self.depth, self.known = self.depth - 1, known

    def define(self, at: int, value: str) -> None:
        self.line(f"v{at} = {value}")
        self.known.add(at)

    def compute(self, roots: Sequence[int]) -> None:
        for at in self.kernel.needed(roots, self.known):
            self.define(at, self.value(at))

    def hoist(self, stage: int, axes: Collection[int]) -> None:
        """Compute now all that is ready and does not change along `axes`."""
        ready = [at for at, needs in enumerate(self.stages) if needs <= stage]
        self.compute([at for at in ready if self.varies[at].isdisjoint(axes)])

    def reductions(self, stage: int) -> dict[int, Instruction]:
        """Those that the pass with this number computes."""
        listed = enumerate(self.kernel.instructions)
        return {at: x for at, x in listed if x.op in REDUCTIONS and self.stages[at] == stage + 1}

    def carried(self) -> list[int]:
        """What the second pass along the last axis needs of the first.

        A multi-tensor kernel cannot compute these again, since it writes over its inputs.
        """
        last, pairs = len(self.kernel.reduced) - 1, zip(self.kernel.instructions, self.stages)
        later = [x for x, stage in pairs if stage and x.op not in REDUCTIONS]
        wanted = {arg for x in later for arg in x.args if not self.stages[arg]}
        return sorted(at for at in wanted if last in self.varies[at])

    def stores_of_blocks(self) -> list[list[tuple[int, int]]]:
        """The stores of the first pass over a block, of the second, and those once a block."""
        stores: list[list[tuple[int, int]]] = [[], [], []]
        for at, operand in self.kernel.stores:
            stores[self.stages[at] if self.kernel.operands[operand].moves[-1] else 2] += [
                (at, operand)
            ]
        return stores


def constant_words(constants: Sequence[float]) -> list[int]:
    return list(map(_word, constants))


def _word(x: Any) -> int:
    if type(x) is FloatOfSize:
        return _float_bits(x.size)
    return _float_bits(x) if type(x) is float else int(x)


@for_any_size
def _float_bits(x: Any) -> int:
    return int(np.float64(x).view(np.int64))
