"""The transformer's encoder and decoder (Vaswani et al., 2017), on [batch, seq, d_model]."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from ..module import ForeignLayout, Module
from ..tensor import Backend, Tensor
from . import checks
from .activations import gelu
from .dropout import Dropout
from .feed_forward import Activation, PositionWiseFeedForward
from .initializer import Initializer
from .multi_head import KeyValueCache, MultiHeadAttention
from .norms import LayerNorm
from .positions import RotaryEncoding


class _Layer(Module):
    """Sublayers on a residual path. `norm_i` belongs to the i-th of them."""

    pwff: PositionWiseFeedForward
    norm_1: LayerNorm
    norm_2: LayerNorm

    def __init__(self, norm_first: bool, dropout: Dropout, **parts: Module) -> None:
        self.norm_first, self.dropout = norm_first, dropout
        self._norms = sum(name.startswith("norm_") for name in parts)
        vars(self).update(parts)

    def _enter(self, norm: LayerNorm, x: Tensor) -> Tensor:
        return norm.forward(x) if self.norm_first else x

    def _leave(self, norm: LayerNorm, x: Tensor, change: Tensor) -> Tensor:
        x = x + self.dropout(change)
        return x if self.norm_first else norm.forward(x)

    def _attend_self(
        self, mha: MultiHeadAttention, x: Tensor, mask: Tensor | None, causal: bool, cache: Any
    ) -> tuple[Tensor, Any]:
        inner = self._enter(self.norm_1, x)
        if cache is None:
            change = mha(inner, mask=mask, causal=causal)
        else:
            change, cache = mha.forward_cached(inner, cache, mask=mask)
        return self._leave(self.norm_1, x, change), cache

    def _feed(self, norm: LayerNorm, x: Tensor) -> Tensor:
        return self._leave(norm, x, self.pwff(self._enter(norm, x)))

    def foreign_layout(self, layout: str) -> ForeignLayout:
        if layout != "burn" or not self.norm_first:
            return ForeignLayout()
        # Burn numbers a norm by the sublayer that it follows, so its last one comes first.
        names = [f"norm_{at + 1}" for at in range(self._norms)]
        return ForeignLayout(dict(zip(names, names[-1:] + names)))


class _EncoderLayer(_Layer):
    mha: MultiHeadAttention

    def forward(self, x: Tensor, *, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        return self._step(x, None, mask, causal)[0]

    def _step(self, x: Tensor, cache: Any, mask: Tensor | None, causal: bool) -> tuple[Tensor, Any]:
        x, cache = self._attend_self(self.mha, x, mask, causal, cache)
        return self._feed(self.norm_2, x), cache


class _DecoderLayer(_Layer):
    cross_attn: MultiHeadAttention
    self_attn: MultiHeadAttention
    norm_3: LayerNorm

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        causal: bool = True,
    ) -> Tensor:
        return self._step(x, (None, *self._recall(memory)), mask, memory_mask, causal)[0]

    def _recall(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.cross_attn._keys_and_values(memory, memory, 0)

    def _step(
        self, x: Tensor, cache: Any, mask: Tensor | None, memory_mask: Tensor | None, causal: bool
    ) -> tuple[Tensor, Any]:
        own, keys, values = cache
        x, own = self._attend_self(self.self_attn, x, mask, causal, own)
        inner = self._enter(self.norm_2, x)
        change = self.cross_attn._attend(inner, keys, values, memory_mask, False, 0)
        return self._feed(self.norm_3, self._leave(self.norm_2, x, change)), (own, keys, values)


class _Stack(Module):
    _layer: ClassVar[type[_Layer]]
    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        n_heads: int,
        n_layers: int,
        dropout: float = 0.1,
        norm_first: bool = False,
        *,
        activation: Activation = gelu,
        epsilon: float = 1e-5,
        rotary: RotaryEncoding | None = None,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        options: dict[str, Any] = {"initializer": initializer, "backend": backend}
        attention = functools.partial(MultiHeadAttention, d_model, n_heads, dropout, **options)

        def layer() -> _Layer:
            parts: dict[str, Module] = {
                name: attention(rotary=None if name == "cross_attn" else rotary)
                for name in self._attentions
            }
            parts["pwff"] = PositionWiseFeedForward(
                d_model, d_ff, dropout, activation=activation, **options
            )
            for at in range(len(parts)):
                parts[f"norm_{at + 1}"] = LayerNorm(d_model, epsilon, backend=backend)
            return self._layer(norm_first, Dropout(dropout), **parts)

        count = checks.count(type(self).__name__, "n_layers", n_layers)
        self.layers: list[Any] = [layer() for _ in range(count)]
        self.d_model = int(d_model)

    def _checked(self, x: Tensor, batch: int | str = "batch", what: str = "input") -> Tensor:
        return checks.shaped(type(self).__name__, x, batch, "seq", self.d_model, what=what)

    def _cached(self, x: Tensor, cache: Sequence[Any], *masks: Any) -> tuple[Tensor, list[Any]]:
        if not isinstance(cache, list | tuple) or len(cache) != len(self.layers):
            raise ValueError(f"{type(self).__name__}: expected the cache that its new_cache made")
        x, extended = self._checked(x), []
        for layer, entry in zip(self.layers, cache):
            x, entry = layer._step(x, entry, *masks, True)
            extended.append(entry)
        return x, extended


class TransformerEncoder(_Stack):
    """`n_layers` of self-attention and feed-forward. With `causal` it is the body of a GPT.

    `norm_first` normalizes each sublayer's input instead of the sum. No norm follows the stack.
    """

    _layer, _attentions = _EncoderLayer, ("mha",)

    def forward(self, x: Tensor, *, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        """For the masks see `attention`."""
        x = self._checked(x)
        for layer in self.layers:
            x = layer(x, mask=mask, causal=causal)
        return x

    def new_cache(self, batch: int, capacity: int) -> list[KeyValueCache]:
        """An empty cache for each layer."""
        return [layer.mha.new_cache(batch, capacity) for layer in self.layers]

    def forward_cached(
        self, x: Tensor, cache: Sequence[KeyValueCache], *, mask: Tensor | None = None
    ) -> tuple[Tensor, list[KeyValueCache]]:
        """The causal output for the next elements `x`, and the cache with them added."""
        return self._cached(x, cache, mask)


class TransformerDecoder(_Stack):
    """`n_layers` of self-attention, attention to an encoder's `memory`, and feed-forward."""

    _layer, _attentions = _DecoderLayer, ("cross_attn", "self_attn")

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        causal: bool = True,
    ) -> Tensor:
        """`mask` and `causal` are for self-attention, and `memory_mask` for the memory."""
        self._checked(memory, self._checked(x).shape[0], "memory")
        for layer in self.layers:
            x = layer(x, memory, mask=mask, memory_mask=memory_mask, causal=causal)
        return x

    def new_cache(self, memory: Tensor, capacity: int) -> list[Any]:
        """For each layer an empty cache, and the keys and values of `memory`."""
        batch = self._checked(memory, what="memory").shape[0]
        return [(x.self_attn.new_cache(batch, capacity), *x._recall(memory)) for x in self.layers]

    def forward_cached(
        self,
        x: Tensor,
        cache: Sequence[Any],
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> tuple[Tensor, list[Any]]:
        """The causal output for the next elements `x`, and the cache with them added."""
        return self._cached(x, cache, mask, memory_mask)
