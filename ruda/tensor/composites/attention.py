"""Attention in blocks of queries, so that its memory grows with the length and not its square.

q is [batch, heads, queries, dim], and k and v are [batch, shared heads, keys, dim]. `mask` has four
axes. `length` is None, or an int64 scalar: the number of keys that exist, of those that are stored.
`first` and `second` are the key of the dropout, or None.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .. import dispatch, ops, random
from ..dtypes import BOOL, FLOAT64, working
from ..functions import assemble, concat, finite_peak, sum_to, where
from ..linalg import contract
from ..ops import composite
from ..shapes import Region, Shape, region_along
from ..tensor import Tensor

BLOCK = 256


class Settings(NamedTuple):
    """Under `causal` the last query lines up with the last key. `p` is the rate of dropout."""

    scale: float
    causal: bool
    p: float


def is_padding(mask_shape: Shape, group: int) -> bool:
    """Whether a bool mask hides the same keys from all queries that share them. Those keys and
    their values are then not read."""
    return mask_shape[2] == 1 and 1 in (mask_shape[1], group)


class _Block(NamedTuple):
    """Some queries, and the keys before `end`, which are all that these may see."""

    queries: range
    end: int

    def rows(self, x: Tensor) -> Tensor:
        return x._narrow(2, self.queries.start, self.queries.stop)

    def keys(self, x: Tensor) -> Tensor:
        return x._narrow(2, 0, self.end)


class Attention:
    """If q is in half precision, both factors of each product are rounded to that."""

    block_size = BLOCK

    def __init__(self, *inputs: Tensor | None, settings: Settings) -> None:
        q, k, v, self.mask, self.length, first, second = inputs
        assert q is not None and k is not None and v is not None
        self.settings, self.shared = settings, k.shape[1]
        self.key = None if first is None or second is None else (first, second)
        self.shape = (*q.shape[:3], k.shape[2])  # of all scores
        self.places = Tensor.arange(k.shape[2], q.backend, "int32")
        for is_read in self._keys_to_read(q):
            k, v = where(is_read, k, 0.0), where(is_read, v, 0.0)
        self.q, self.k, self.v = q, k, v

    def _keys_to_read(self, q: Tensor) -> Iterator[Tensor]:
        mask, group = self.mask, self.shape[1] // self.shared
        if mask is not None and mask.dtype == BOOL and is_padding(mask.shape, group):
            yield mask.swapaxes(2, 3)
        if self.length is not None:
            yield self.places.expand_dims(1) < self.length

    def blocks(self) -> Iterator[_Block]:
        """From the last and largest, so that each fits the memory of the one before."""
        queries, keys = self.shape[2:]
        for start in reversed(range(0, max(queries, 1), self.block_size)):
            stop = min(start + self.block_size, queries)
            end = max(stop + keys - queries, 1) if self.settings.causal else keys
            yield _Block(range(start, stop), min(end, keys))

    def product(self, equation: str, a: Tensor, b: Tensor) -> Tensor:
        """A contraction in which `g` splits the heads into the groups that share keys."""
        factors, dtype, wide = [], self.q.dtype, working(self.q.dtype)
        is_narrowed = a.backend._dtype_for(ops.CONTRACT, wide) != wide  # as `Autocast` would
        for x, term in zip((a, b), equation.split("->")[0].split(",")):
            grouped = (len(x), self.shared, x.shape[1] // self.shared, *x.shape[2:])
            x = x.astype(dtype)._reshape(grouped if "g" in term else x.shape)
            # Wide, so that the result is not rounded.
            factors.append(x.astype(FLOAT64 if is_narrowed else wide))
        result = contract(equation, *factors).astype(wide)
        return result.flatten(1, 2) if result.ndim == 5 else result

    def mask_of(self, block: _Block) -> Tensor | None:
        if self.mask is None:
            return None
        mask = self.mask if self.mask.shape[2] == 1 else block.rows(self.mask)
        return mask._narrow(3, 0, block.end)

    def scores(self, block: _Block, q: Tensor) -> Tensor:
        """With -inf for what is hidden."""
        scores = self.product("bhgqd,bhkd->bhgqk", q, block.keys(self.k)) * self.settings.scale
        if (mask := self.mask_of(block)) is not None:
            scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
        keys = self.places._narrow(0, 0, block.end)
        count = self.shape[3] if self.length is None else self.length.astype("int32")
        if self.settings.causal:
            queries = Tensor.arange(block.queries, q.backend, "int32").expand_dims(1)
            return where(keys <= queries + (count - self.shape[2]), scores, -math.inf)
        return scores if self.length is None else where(keys < count, scores, -math.inf)

    def dropped_out(self, block: _Block, x: Tensor) -> Tensor:
        """The same draws as dropout on all weights at once would make."""
        if self.key is None:
            return x
        (batch, heads, queries, keys), backend = self.shape, x.backend
        planes = Tensor.arange(batch * heads, backend)._reshape((batch, heads, 1, 1))
        rows = planes * queries + Tensor.arange(block.queries, backend).expand_dims(1)
        places = rows * keys + self.places._narrow(0, 0, block.end)
        return random.dropped_out(x, self.key, places, self.settings.p)[0]

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and for each query the `peak` and the `share` with which its weights are
        exp(scores - peak)·share. The share is 0 for a query that may see no key."""
        ys, peaks, shares = [], [], []
        for block in self.blocks():
            scores = self.scores(block, q := block.rows(self.q))
            if q.backend.tapes and self.mask is not None:  # 0·NaN would reach the keys' gradient
                sees = (scores != -math.inf).any(-1, keepdims=True)
                scores = self.scores(block, where(sees, q, 0.0))
            peak = finite_peak(scores, -1, 0.0) if block.end else scores.sum(-1, keepdims=True)
            powers = (scores - peak).exp()
            total = powers.sum(-1, keepdims=True)
            share = where(total == 0.0, 0.0, 1.0 / where(total == 0.0, 1.0, total))
            weights = self.dropped_out(block, powers * share)
            y = self.product("bhgqk,bhkd->bhgqd", weights, block.keys(self.v))
            ys.append(y.astype(q.dtype))
            peaks.append(peak)
            shares.append(share)
        return _joined(ys), _joined(peaks), _joined(shares)

    def backward(self, grad: Tensor, *saved: Tensor, for_mask: bool) -> tuple[Tensor, ...]:
        """The gradients of q, k and v, and with `for_mask` that of the mask. `saved` are the
        results of `forward`."""
        (y, peak, share), k, v, mask = saved, self.k, self.v, self.mask
        q = where(share == 0.0, 0.0, self.q)
        mean = (grad.astype(share.dtype) * y).sum(-1, keepdims=True)
        for_q: list[Tensor] = []
        totals: dict[str, Tensor] = {}

        def add(name: str, part: Tensor, like: Tensor, start: int = 0) -> None:
            region = region_along(part.shape, 2, range(start, start + part.shape[2]))
            totals[name] = self.added(totals.get(name), part, region, like.shape)

        for block in self.blocks():
            rows, g = block.rows(q), block.rows(grad)
            weights = (self.scores(block, rows) - block.rows(peak)).exp() * block.rows(share)
            weights = weights.astype(q.dtype)
            for_weights = self.product("bhgqd,bhkd->bhgqk", g, block.keys(v))
            for_scores = weights * (self.dropped_out(block, for_weights) - block.rows(mean))
            add("k", self.product("bhgqk,bhgqd->bhkd", for_scores, rows), k)
            add("v", self.product("bhgqk,bhgqd->bhkd", self.dropped_out(block, weights), g), v)
            unscaled = self.product("bhgqk,bhkd->bhgqd", for_scores, block.keys(k))
            for_q.append((unscaled * self.settings.scale).astype(q.dtype))
            if for_mask and mask is not None and (part := self.mask_of(block)) is not None:
                start = block.queries.start if mask.shape[2] > 1 else 0
                add("mask", sum_to(for_scores, part.shape), mask, start)
        grads = _joined(for_q), totals["k"] * self.settings.scale, totals["v"]
        return (*grads, totals["mask"]) if for_mask else grads

    def added(self, total: Tensor | None, part: Tensor, region: Region, shape: Shape) -> Tensor:
        """`total`, which is zeros of `shape` if it is None, with `part` added to a region."""
        whole = part if part.shape == shape else assemble([part], [region], shape)
        return whole if total is None else _apart(total + whole)


def _joined(blocks: list[Tensor]) -> Tensor:
    return concat(blocks[::-1], 2) if len(blocks) > 1 else blocks[0]


def _apart(x: Tensor) -> Tensor:
    """A new view of `x`. A plan puts off no work across one."""
    return x._apply(ops.BROADCAST, shape=x.shape)


def _attention(*inputs: Tensor | None, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    return Attention(*inputs, settings=settings).forward()


def _attention_backward(
    grad: Tensor,
    y: Tensor,
    peak: Tensor,
    share: Tensor,
    *inputs: Tensor | None,
    settings: Settings,
    for_mask: bool,
) -> tuple[Tensor, ...]:
    return Attention(*inputs, settings=settings).backward(grad, y, peak, share, for_mask=for_mask)


def _append(old: Tensor, new: Tensor, length: Tensor, places: Tensor) -> Tensor:
    """Along axis 1: the first `length` of `old`, then `new`, and then zeros. `places` are the
    positions of `new`, and have passed `check_index`."""
    capacity, rest = old.shape[1], old.shape[2:]
    is_old = (Tensor.arange(capacity, old.backend) < length)._reshape((capacity, *[1] * len(rest)))
    shape = (capacity, len(old), *rest)
    spread = dispatch.apply(ops.ADD_ROWS, new.swapaxes(0, 1), places, shape=shape)
    return where(is_old, old, spread.swapaxes(0, 1))


ATTENTION, ATTENTION_BACKWARD = composite(_attention), composite(_attention_backward)
# A plan would keep the masks and scores of all blocks, for the gradient or for the next layer.
ATTENTION.shares_work = ATTENTION_BACKWARD.shares_work = False
APPEND = composite(_append)
