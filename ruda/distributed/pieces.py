"""How a tensor is cut into one piece for each rank, and put together again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..optim import Collective, ReduceOperation
from ..optim.options.small_state import BLOCK
from ..record.split import SplitArray
from ..tensor import Tensor, ops, tracing
from ..tensor.decorator import on_base
from ..tensor.functions import zero_padded
from ..tensor.partial import Gradient, PartialTensor
from ..tensor.shapes import Shape
from ..trees import Opaque
from . import gathering
from .agreement import SAME_LAYERS, check_same, exchange
from .mpi import MpiCollective
from .weighting import weighted


@dataclass(frozen=True)
class Cut(Opaque):
    """The pieces of a flat tensor have `length` elements, until it runs out.

    That is a multiple of `grain`, so that no block of 8-bit state lies on two ranks.
    """

    name: str
    shape: Shape
    collective: Collective
    grain: int = BLOCK

    @functools.cached_property
    def length(self) -> int:
        return -(-math.prod(self.shape) // (self.collective.size * self.grain)) * self.grain

    @functools.cached_property
    def bounds(self) -> list[int]:
        size = math.prod(self.shape)
        return [min(rank * self.length, size) for rank in range(self.collective.size + 1)]

    @functools.cached_property
    def span(self) -> range:
        """This rank's elements."""
        return range(*self.bounds[self.collective.rank :][:2])

    def with_shape(self, shape: Shape) -> Cut:
        return dataclasses.replace(self, shape=shape)

    def of_blocks(self) -> Cut:
        """The cut of a tensor with one element for each `grain` of these."""
        return Cut(self.name, (-(-math.prod(self.shape) // self.grain),), self.collective, 1)

    def piece_of(self, whole: Any) -> Any:
        """This rank's piece of a tensor or an array, as a view."""
        if isinstance(whole, SplitArray):
            return whole.read(self.span.start, self.span.stop)
        if not isinstance(whole, Tensor):
            return whole.reshape(-1)[self.span.start : self.span.stop]
        return whole._reshape((whole.size,))._apply(ops.SLICE, region=(self.span,))

    def holding(self, values: Tensor) -> Piece:
        return Piece(values, self.shape, self)

    # All ranks send pieces of one length, padded with zeros.

    def padded(self, piece: Tensor) -> Tensor:
        return _padded(piece, self.length)

    def joined(self, pieces: Tensor) -> Tensor:
        """The tensor whose padded pieces are the rows of `pieces`."""
        return _first(pieces, math.prod(self.shape))._reshape(self.shape)

    def stacked(self, whole: Tensor) -> Tensor:
        """The inverse of `joined`."""
        ranks = self.collective.size
        return _padded(whole, ranks * self.length)._reshape((ranks, self.length))

    def trimmed(self, piece: Tensor) -> Tensor:
        """The inverse of `padded`."""
        return _first(piece, len(self.span))

    # For a sharded `Param`

    def deferred(self, stored: Tensor) -> Tensor:
        """What stands for the whole value until an op needs it. Its gradient goes to `stored`."""
        return gathering.deferred(stored, self.shape, self.gathered, self.scattered)

    def to_store(self, tensor: Tensor) -> Tensor:
        """This rank's piece, in memory of its own."""
        backend = gathering.plain(tensor.backend)
        piece = gathering.piece_behind(tensor, self.gathered)
        if piece is None:
            piece = backend.base._receive(self.piece_of(on_base(tensor)), tensor.dtype)
        return on_base(piece)._move(backend, tensor.dtype)

    def gathered(self, piece: Tensor) -> Tensor:
        """The whole tensor, from each rank's piece."""
        return _gathered(self, on_base(piece))

    def scattered(self, whole: Tensor) -> Tensor:
        """This rank's piece of the mean of the ranks' tensors, in at least float32."""
        return _scattered(self, weighted(on_base(whole)))


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.size == size else zero_padded(x.flatten(), [(0, size - x.size)])


def _first(x: Tensor, size: int) -> Tensor:
    return x if x.size == size else x._reshape((x.size,))._apply(ops.SLICE, region=(range(size),))


@contextlib.contextmanager
def _about(cut: Cut) -> Iterator[None]:
    """Checks that all ranks mean one parameter. Two of one shape would be mixed without a word."""
    collective = cut.collective
    if not isinstance(collective, MpiCollective):
        name = "a sharded model"
        check_same(name, "the parameter", exchange(collective, name, cut.name), SAME_LAYERS)
        yield
        return
    try:  # it compares a header before each call anyway, which saves two rounds of messages
        collective._subject = cut.name
        yield
    finally:
        collective._subject = None


def _predict_whole(cut: Cut, piece: Tensor) -> Tensor:
    return Tensor.zeros(cut.shape, piece.backend, piece.dtype)


def _predict_piece(cut: Cut, whole: Tensor) -> Tensor:
    return Tensor.zeros(len(cut.span), whole.backend, whole.dtype)


@tracing.effect(_predict_whole, is_barrier=True)
def _gathered(cut: Cut, piece: Tensor) -> Tensor:
    with _about(cut):
        return cut.joined(cut.collective.all_gather(cut.padded(piece)))


@tracing.effect(_predict_piece, is_barrier=True)
def _scattered(cut: Cut, whole: Tensor) -> Tensor:
    with _about(cut):
        return cut.trimmed(reduce_scatter(cut.collective, cut.stacked(whole), ReduceOperation.Mean))


def reduce_scatter(collective: Collective, tensor: Tensor, op: ReduceOperation) -> Tensor:
    """A collective of the user's need not have this method."""
    if hasattr(collective, "reduce_scatter"):
        return collective.reduce_scatter(tensor, op)
    return Collective.reduce_scatter(collective, tensor, op)


@dataclass(frozen=True, eq=False)
class Piece(PartialTensor):
    """This rank's piece of a tensor. As a gradient, it is already the mean over the ranks."""

    cut: Cut

    def whole(self) -> Tensor:
        return self.cut.gathered(self.values)

    def plus(self, other: Gradient) -> Gradient:
        if isinstance(other, Piece):
            return self.with_values(self.values + other.values)
        dense = other if isinstance(other, Tensor) else other.whole()
        return self.with_values(self.values + self.cut.scattered(dense))

    def same_part_of(self, other: Tensor) -> Piece:
        return self.with_values(self.cut.to_store(other))

    def total(self, sums: Tensor) -> Tensor:
        return self.cut.collective.all_reduce(sums, ReduceOperation.Sum)

    def on_host(self, is_split: bool) -> Any:
        if not is_split:
            return self.whole().numpy()
        rank = self.cut.collective.rank
        return SplitArray.holding(self.values.numpy(), self.shape, self.cut.bounds, rank)
