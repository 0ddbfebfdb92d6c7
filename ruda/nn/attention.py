"""Scaled dot-product attention and `MultiHeadAttention`."""

import functools
import math
from typing import Literal, overload

from ..module import Module
from ..tensor import Backend, Tensor, where
from . import checks, functional, masks
from .cache import KeyValueCache as KeyValueCache
from .initializer import Initializer
from .linear import Linear
from .positions import RotaryEncoding

_NAME = "MultiHeadAttention"


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: Literal[False] = False,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(q·kᵀ · scale + mask) · v, on [batch, heads, seq, dim]. `scale` defaults to 1 / √dim.

    `mask` broadcasts to [batch, heads, queries, keys]: True means "may attend", and floats are
    added. A query that may see no key gives zeros. Under `causal` the last query lines up with the
    last key, as a key-value cache needs. k and v may have fewer heads than q, each shared by a
    group of q's. `dropout` is always applied to the weights, so pass 0 outside training.

    A key and value that a bool mask hides from every query are never read, so padding may be NaN.
    Half precision is computed in float32 and rounded once, except under `Autocast`.

    With `return_weights` the result is a pair: the output, and the weights [batch, heads, queries,
    keys] that gave it, after dropout. Memory then grows with queries·keys.
    """
    name = "attention"
    q, k, v = checks.operands(name, q, *(checks.tensor(name, x) for x in (k, v)), is_product=True)
    is_ranked = q.ndim == k.ndim == v.ndim == 4 and k.shape[1] > 0 and q.shape[3] > 0
    if (
        not is_ranked
        or k.shape[:3] != v.shape[:3]
        or q.shape[::3] != k.shape[::3]
        or q.shape[1] % k.shape[1]
    ):
        raise ValueError(
            f"{name}: q {q.shape}, k {k.shape} and v {v.shape} are not (batch, heads, queries, "
            "dim), (batch, heads, keys, dim) and (batch, heads, keys, dim_v)"
        )
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    scale = checks.number(name, "scale", scale, -math.inf)
    if dropout != 0:
        dropout = checks.number(name, "dropout", dropout, 0, 1)
    if mask is not None:
        masks.check(name, mask, (*q.shape[:3], k.shape[2]))
    settings = functional.Settings(scale, bool(causal), float(dropout))
    k, v, mask = masks.hidden_as_zeros(q, k, v, mask, None, settings.causal)
    if not return_weights:
        return functional.attention(q, k, v, mask, None, settings)
    if mask is None and causal and q.shape[2] > k.shape[2]:
        mask = Tensor.ones((1, 1, 1, k.shape[2]), q.backend, bool)
    if mask is not None:  # a weight of 0 would not keep a NaN in q from the keys' gradient
        may_attend = mask if mask.dtype == bool else mask != -math.inf
        sees, _ = masks.used(may_attend, settings.causal, q.shape[2], k.shape[2])
        q = where(sees.expand_dims(3), q, 0.0)
    return functional.attention_with_weights(q, k, v, mask, settings)


class MultiHeadAttention(Module):
    """`attention` between projections, from [batch, seq, d_model] to the same shape.

    Args:
        n_heads: the number of heads of the queries.
        dropout: acts on the weights.
        bias: whether the four projections have one.
        n_kv_heads: if it is below `n_heads`, groups of query heads share keys and values.
        d_context: the width of the sequence that gives the keys and values, if not `d_model`.
        d_head: the size of one head, if not d_model / n_heads. The field `d_k` holds it.
        rotary: turns the queries and keys, and has the size of one head.
        initializer: for the weights of the projections.
    """

    d_context = checks.Setting[int | None]("d_context", None)

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        n_kv_heads: int | None = None,
        d_context: int | None = None,
        d_head: int | None = None,
        rotary: RotaryEncoding | None = None,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        self.d_model = checks.count(_NAME, "d_model", d_model)
        self.n_heads = checks.count(_NAME, "n_heads", n_heads)
        shared = n_heads if n_kv_heads is None else n_kv_heads
        self.n_kv_heads = checks.count(_NAME, "n_kv_heads", shared)
        if d_head is None:
            checks.divides(_NAME, "n_heads", n_heads, "d_model", d_model)
            d_head = d_model // n_heads
        checks.divides(_NAME, "n_kv_heads", shared, "n_heads", n_heads)
        self.d_k = checks.count(_NAME, "d_head", d_head)
        self.dropout = checks.number(_NAME, "dropout", dropout, 0, 1)
        if d_context is not None:
            MultiHeadAttention.d_context.set(self, checks.count(_NAME, "d_context", d_context))
        if rotary is not None and getattr(rotary, "d", None) != self.d_k:
            raise ValueError(f"{_NAME}: rotary must be a RotaryEncoding({self.d_k}), got {rotary}")
        linear = functools.partial(Linear, bias=bias, initializer=initializer, backend=backend)
        self.query = linear(d_model, n_heads * d_head)
        self.key = linear(d_context or d_model, shared * d_head)
        self.value = linear(d_context or d_model, shared * d_head)
        self.output, self.rotary = linear(n_heads * d_head, d_model), rotary

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        causal: bool = False,
        positions: Tensor | None = None,
        return_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`key` defaults to `query`, and `value` to `key`.

        `padding_mask` is [batch, keys], and True or 1 for a real key. `positions` is [batch, seq]
        or [seq], and tells `rotary` where the elements of a self-attention stand. For `mask`,
        `causal` and the weights of each head that `return_weights` adds, see `attention`.
        """
        batch = checks.shaped(_NAME, query, "batch", "seq", self.d_model).shape[0]
        if key is None:
            self._check_attends_to_itself()
            key = query
        else:
            checks.shaped(
                _NAME,
                key,
                batch,
                "keys",
                MultiHeadAttention.d_context.of(self) or self.d_model,
                what="a key",
            )
        value = key if value is None else checks.shaped(_NAME, value, *key.shape, what="a value")
        scores = batch, self.n_heads, query.shape[1], key.shape[1]
        mask = masks.with_padding(_NAME, mask, padding_mask, scores)
        if isinstance(mask, Tensor) and mask.dtype == bool:
            # `attention` reads nothing that is hidden, but the projections' gradients would.
            masks.check_for_layer(_NAME, mask, scores)
            used = masks.used(mask, causal, query.shape[1], key.shape[1])
            sees, is_seen = (x.any(1).expand_dims(2) for x in used)
            query = where(sees, query, False)
            key, value = where(is_seen, key, False), where(is_seen, value, False)
        # Under `causal` the last query has the position of the last key.
        lead = key.shape[1] - query.shape[1] if causal else 0
        keys, values = self.keys_and_values(
            key, value, max(-lead, 0), **checks.given(positions=positions)
        )
        options = checks.given(positions=positions, return_weights=return_weights or None)
        return self.forward_projected(
            query, keys, values, mask=mask, causal=causal, start=max(lead, 0), **options
        )

    def new_cache(self, batch: int, capacity: int) -> KeyValueCache:
        """An empty cache for `batch` sequences of at most `capacity` elements."""
        sizes = checks.count(_NAME, "batch", batch), checks.count(_NAME, "capacity", capacity)
        like = self.key.named_params()[0][1].value  # of a quantized weight, its scales
        shape, dtype = (*sizes, self.n_kv_heads, self.d_k), functional.attention_dtype(like)
        # One tensor in both places would get a compiled plan of its own for the first token.
        keys, values = (Tensor.zeros(shape, like.backend, dtype) for _ in range(2))
        return KeyValueCache(keys, values, Tensor.zeros((), like.backend, "int64"))

    def forward_cached(
        self,
        x: Tensor,
        cache: KeyValueCache,
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, KeyValueCache]:
        """Causal self-attention of the next elements `x`, and the cache with them added.

        `mask` broadcasts to [batch, heads, seq, capacity], and `padding_mask` is [batch, capacity].
        The `positions` of `x` go on from the cache's length by default. A full cache raises
        IndexError.
        """
        if not isinstance(cache, KeyValueCache):
            raise TypeError(f"{_NAME}: expected a cache from new_cache, got {type(cache).__name__}")
        self._check_attends_to_itself()
        heads = self.n_kv_heads, self.d_k
        checks.shaped(_NAME, cache.keys, "batch", "capacity", *heads, what="a cache")
        batch, capacity = cache.keys.shape[:2]
        seq = checks.shaped(_NAME, x, batch, "seq", self.d_model).shape[1]
        start = Tensor.zeros((), x.backend, "int64") + cache.length  # which may be an int
        places = Tensor.arange(seq, x.backend) + start
        places = functional.checked_places(f"{_NAME}: the cache is full", places, capacity)
        new_keys, new_values = self.keys_and_values(
            x, x, start, **checks.given(positions=positions)
        )
        keys = functional.append(_NAME, cache.keys, new_keys, start, places)
        values = functional.append(_NAME, cache.values, new_values, start, places)
        scores = batch, self.n_heads, seq, capacity
        if (mask := masks.with_padding(_NAME, mask, padding_mask, scores)) is not None:
            masks.check_for_layer(_NAME, mask, scores)
        q, length = self._queries(x, start, positions), start + seq
        q, k, v = checks.operands(
            _NAME, q, keys.swapaxes(1, 2), values.swapaxes(1, 2), is_product=True
        )
        dropout = self.dropout if self.training else 0.0
        settings = functional.Settings(1 / math.sqrt(self.d_k), causal=True, p=dropout)
        k, v, mask = masks.hidden_as_zeros(q, k, v, mask, length, causal=True)
        y = self._merged(functional.attention(q, k, v, mask, length, settings))
        return y, KeyValueCache(keys, values, length)

    def keys_and_values(
        self,
        key: Tensor,
        value: Tensor,
        start: int | Tensor = 0,
        *,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The first half of `forward`: projections of [batch, seq, n_kv_heads, dim] to keep.

        `start` is the position of the first key, for `rotary`, unless `positions` gives all.
        """
        keys, values = self._heads(self.key(key)), self._heads(self.value(value))
        if self.rotary is not None or positions is not None:
            keys = self._turned(keys.swapaxes(1, 2), start, positions).swapaxes(1, 2)
        return keys, values

    def forward_projected(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        start: int | Tensor = 0,
        positions: Tensor | None = None,
        return_weights: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The second half, on what `keys_and_values` gave, for queries from position `start`."""
        q = self._queries(query, start, positions)
        k, v = keys.swapaxes(1, 2), values.swapaxes(1, 2)
        if mask is not None:
            masks.check_for_layer(_NAME, mask, (*q.shape[:3], k.shape[2]))
        dropout = self.dropout if self.training else 0
        if not return_weights:
            return self._merged(attention(q, k, v, mask, causal, dropout=dropout))
        mixed, weights = attention(q, k, v, mask, causal, dropout=dropout, return_weights=True)
        return self._merged(mixed), weights

    def _check_attends_to_itself(self) -> None:
        if (width := MultiHeadAttention.d_context.of(self)) not in (None, self.d_model):
            raise ValueError(
                f"{_NAME}: with d_context = {width} and d_model = {self.d_model} a "
                "sequence cannot attend to itself; call layer(query, context)"
            )

    def _merged(self, mixed: Tensor) -> Tensor:
        """The output, from that of each head."""
        batch, heads, seq, dim = mixed.shape
        result: Tensor = self.output(mixed.swapaxes(1, 2).reshape(batch, seq, heads * dim))
        return result

    def _queries(self, x: Tensor, start: int | Tensor, positions: Tensor | None) -> Tensor:
        return self._turned(self._heads(self.query(x)).swapaxes(1, 2), start, positions)

    def _turned(self, x: Tensor, start: int | Tensor, positions: Tensor | None) -> Tensor:
        if self.rotary is None and positions is not None:
            raise ValueError(f"{_NAME}: positions would have no effect, since it has no `rotary`")
        if self.rotary is None:
            return x
        y: Tensor = (
            self.rotary(x, start) if positions is None else self.rotary(x, positions=positions)
        )
        return y

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], x.shape[2] // self.d_k, self.d_k)
