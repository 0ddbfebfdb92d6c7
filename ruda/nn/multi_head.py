"""`MultiHeadAttention` and its key-value cache."""

import functools
import math
from typing import NamedTuple

from ..module import Module
from ..tensor import Backend, Tensor, dispatch, dtypes, indexing, ops, where
from . import checks
from .dot_product import attend, checked_mask
from .initializer import Initializer
from .linear import Linear
from .positions import RotaryEncoding

_NAME = "MultiHeadAttention"


class KeyValueCache(NamedTuple):
    """The keys and values so far, as [batch, capacity, heads, dim] with zeros after `length`.

    Its shapes never change and `length` is a tensor, so every step runs the same kernels.
    """

    keys: Tensor
    values: Tensor
    length: Tensor


class MultiHeadAttention(Module):
    """`attention` between projections, from [batch, seq, d_model] to the same shape.

    With `n_kv_heads` below `n_heads`, groups of query heads share keys and values. `rotary` turns
    the queries and keys, and has the size of one head. `dropout` acts on the weights.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        n_kv_heads: int | None = None,
        rotary: RotaryEncoding | None = None,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.d_model = checks.count(_NAME, "d_model", d_model)
        self.n_heads = checks.count(_NAME, "n_heads", n_heads)
        shared = n_heads if n_kv_heads is None else n_kv_heads
        self.n_kv_heads = checks.count(_NAME, "n_kv_heads", shared)
        checks.divides(_NAME, "n_heads", n_heads, "d_model", d_model)
        checks.divides(_NAME, "n_kv_heads", shared, "n_heads", n_heads)
        self.d_k, self.dropout = d_model // n_heads, checks.number(_NAME, "dropout", dropout, 0, 1)
        if rotary is not None and getattr(rotary, "d", None) != self.d_k:
            raise ValueError(f"{_NAME}: rotary must be a RotaryEncoding({self.d_k}), got {rotary}")
        linear = functools.partial(
            Linear, d_model, bias=bias, initializer=initializer, backend=backend
        )
        self.query = linear(d_model)
        self.key, self.value = linear(shared * self.d_k), linear(shared * self.d_k)
        self.output, self.rotary = linear(d_model), rotary

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        """`key` defaults to `query`, and `value` to `key`. For the masks see `attention`."""
        batch = checks.shaped(_NAME, query, "batch", "seq", self.d_model).shape[0]
        if key is not None:
            checks.shaped(_NAME, key, batch, "keys", self.d_model, what="a key")
        key = query if key is None else key
        value = key if value is None else checks.shaped(_NAME, value, *key.shape, what="a value")
        # Under `causal` the last query has the position of the last key.
        lead = key.shape[1] - query.shape[1] if causal else 0
        keys, values = self._keys_and_values(key, value, max(-lead, 0))
        return self._attend(query, keys, values, mask, causal, max(lead, 0))

    def new_cache(self, batch: int, capacity: int) -> KeyValueCache:
        """An empty cache for `batch` sequences of at most `capacity` elements."""
        sizes = checks.count(_NAME, "batch", batch), checks.count(_NAME, "capacity", capacity)
        like = self.key.weight.value
        zeros = Tensor.zeros((*sizes, self.n_kv_heads, self.d_k), like.backend, like.dtype)
        return KeyValueCache(zeros, zeros, Tensor.zeros((), like.backend, dtypes.INT64))

    def forward_cached(
        self, x: Tensor, cache: KeyValueCache, *, mask: Tensor | None = None
    ) -> tuple[Tensor, KeyValueCache]:
        """Causal self-attention of the next elements `x`, and the cache with them added.

        `mask` broadcasts to [batch, heads, seq, capacity]. A full cache raises IndexError.
        """
        if not isinstance(cache, KeyValueCache):
            raise TypeError(f"{_NAME}: expected a cache from new_cache, got {type(cache).__name__}")
        heads = self.n_kv_heads, self.d_k
        checks.shaped(_NAME, cache.keys, "batch", "capacity", *heads, what="a cache")
        batch, capacity = cache.keys.shape[:2]
        seq = checks.shaped(_NAME, x, batch, "seq", self.d_model).shape[1]
        places = Tensor.arange(seq, x.backend) + cache.length
        places = indexing.checked(f"{_NAME}: the cache is full", places, capacity, wrap=False)
        new = self._keys_and_values(x, x, cache.length)
        keys, values = (_written(old, part, places) for old, part in zip(cache, new))
        seen = Tensor.arange(capacity, x.backend) <= places.expand_dims(1)
        if mask is not None:
            mask = checked_mask(_NAME, mask, (batch, self.n_heads, seq, capacity))
            seen = seen & mask if mask.dtype == dtypes.BOOL else where(seen, mask, -math.inf)
        y = self._attend(x, keys, values, seen, False, cache.length)
        return y, KeyValueCache(keys, values, cache.length + seq)

    def _heads(self, x: Tensor, start: int | Tensor | None) -> Tensor:
        """[batch, seq, heads, dim], turned if there is a `start`."""
        x = x._reshape((*x.shape[:2], x.shape[2] // self.d_k, self.d_k))
        if self.rotary is None or start is None:
            return x
        return self.rotary.forward(x.swapaxes(1, 2), start).swapaxes(1, 2)

    def _keys_and_values(
        self, key: Tensor, value: Tensor, start: int | Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._heads(self.key(key), start), self._heads(self.value(value), None)

    def _attend(
        self,
        x: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        start: int | Tensor,
    ) -> Tensor:
        if isinstance(mask, Tensor) and mask.ndim == 3 and mask.shape[0] > 1:
            raise ValueError(
                f"{_NAME}: axis 0 of a mask of shape {mask.shape} could be the batch or the "
                "heads; use mask[:, None] for the batch, or mask[None] for the heads"
            )
        q, k, v = checks.operands(_NAME, self._heads(self.query(x), start), k, v)
        mixed = attend(_NAME, q, k, v, mask, causal, None, self.dropout if self.training else 0)
        result: Tensor = self.output(mixed._reshape(x.shape))
        return result


def _written(old: Tensor, new: Tensor, places: Tensor) -> Tensor:
    """`old`, which is zero at `places` of axis 1, with `new` there."""
    backend, inputs = dispatch.unify(_NAME, (new.swapaxes(0, 1), places))
    spread = backend.apply(ops.ADD_ROWS, *inputs, shape=old.shape[1::-1] + old.shape[2:])
    return old + spread.swapaxes(0, 1)  # type: ignore[no-any-return]
