"""The transformer's encoder and decoder (Vaswani et al., 2017), on [batch, seq, d_model]."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..module import ForeignLayout, Module
from ..tensor import Backend, Tensor
from . import checks, masks
from .activations import gelu
from .attention import MultiHeadAttention
from .cache import KeyValueCache
from .dropout import Dropout
from .feed_forward import Activation, GatedFeedForward, PositionWiseFeedForward
from .initializer import Initializer
from .norms import LayerNorm, RmsNorm
from .positions import RotaryEncoding

Make = Callable[..., Any]  # a constructor that has its settings


class _EncoderLayer(Module):
    def __init__(
        self, norm_first: bool, dropout: float, attention: Make, feed_forward: Make, norm: Make
    ) -> None:
        self.norm_first, self.dropout = norm_first, Dropout(dropout)
        self.mha, self.pwff = attention(), feed_forward()
        self.norm_1, self.norm_2 = norm(), norm()

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, causal: bool = False, **options: Any
    ) -> Any:
        """`options` are the attention's, such as `positions`."""
        if self.norm_first:
            x = x + self.dropout(self.mha(self.norm_1(x), mask=mask, causal=causal, **options))
            return x + self.dropout(self.pwff(self.norm_2(x)))
        x = self.norm_1(x + self.dropout(self.mha(x, mask=mask, causal=causal, **options)))
        return self.norm_2(x + self.dropout(self.pwff(x)))

    def forward_cached(
        self, x: Tensor, cache: Any, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, Any]:
        if self.norm_first:
            attended, cache = self.mha.forward_cached(self.norm_1(x), cache, mask=mask, **options)
            x = x + self.dropout(attended)
            return x + self.dropout(self.pwff(self.norm_2(x))), cache
        attended, cache = self.mha.forward_cached(x, cache, mask=mask, **options)
        x = self.norm_1(x + self.dropout(attended))
        return self.norm_2(x + self.dropout(self.pwff(x))), cache

    def foreign_layout(self, layout: str) -> ForeignLayout:
        # Burn numbers a norm by the sublayer that it follows, so its last one comes first.
        names = {"norm_1": "norm_2", "norm_2": "norm_1"}
        return ForeignLayout(names if layout == "burn" and self.norm_first else {})


class _DecoderLayer(Module):
    def __init__(
        self,
        norm_first: bool,
        dropout: float,
        attention: Make,
        feed_forward: Make,
        norm: Make,
        d_context: int | None,
    ) -> None:
        self.norm_first, self.dropout = norm_first, Dropout(dropout)
        self.cross_attn, self.self_attn = attention(rotary=None, d_context=d_context), attention()
        self.pwff = feed_forward()
        self.norm_1, self.norm_2, self.norm_3 = norm(), norm(), norm()

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        *,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        causal: bool = True,
        **options: Any,
    ) -> Any:
        """`options` are the self-attention's, such as `positions`."""
        if self.norm_first:
            attended = self.self_attn(self.norm_1(x), mask=mask, causal=causal, **options)
            x = x + self.dropout(attended)
            x = x + self.dropout(self.cross_attn(self.norm_2(x), memory, mask=memory_mask))
            return x + self.dropout(self.pwff(self.norm_3(x)))
        x = self.norm_1(x + self.dropout(self.self_attn(x, mask=mask, causal=causal, **options)))
        x = self.norm_2(x + self.dropout(self.cross_attn(x, memory, mask=memory_mask)))
        return self.norm_3(x + self.dropout(self.pwff(x)))

    def forward_cached(
        self, x: Tensor, cache: Any, mask: Tensor | None, memory_mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, Any]:
        own, *memory = cache
        if self.norm_first:
            attended, own = self.self_attn.forward_cached(self.norm_1(x), own, mask=mask, **options)
            x = x + self.dropout(attended)
            recalled = self.cross_attn.forward_projected(self.norm_2(x), *memory, mask=memory_mask)
            x = x + self.dropout(recalled)
            return x + self.dropout(self.pwff(self.norm_3(x))), (own, *memory)
        attended, own = self.self_attn.forward_cached(x, own, mask=mask, **options)
        x = self.norm_1(x + self.dropout(attended))
        recalled = self.cross_attn.forward_projected(x, *memory, mask=memory_mask)
        x = self.norm_2(x + self.dropout(recalled))
        return self.norm_3(x + self.dropout(self.pwff(x))), (own, *memory)

    def foreign_layout(self, layout: str) -> ForeignLayout:
        names = {"norm_1": "norm_3", "norm_2": "norm_1", "norm_3": "norm_2"}
        return ForeignLayout(names if layout == "burn" and self.norm_first else {})


class _Stack(Module):
    def __init__(
        self,
        d_model: int,
        d_ff: int,
        n_heads: int,
        n_layers: int,
        dropout: float = 0.1,
        norm_first: bool = False,
        *,
        n_kv_heads: int | None = None,
        d_head: int | None = None,
        bias: bool = True,
        norm: str = "layer",
        gated: bool = False,
        activation: Activation = gelu,
        epsilon: float = 1e-5,
        rotary: RotaryEncoding | None = None,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        name = type(self).__name__
        options: dict[str, Any] = {"bias": bias, "initializer": initializer, "backend": backend}
        heads: dict[str, Any] = {"n_kv_heads": n_kv_heads, "d_head": d_head, "rotary": rotary}
        is_rms = checks.choice(name, "norm", norm, "layer", "rms") == "rms"
        block = GatedFeedForward if checks.flag(name, "gated", gated) else PositionWiseFeedForward
        parts = (
            partial(MultiHeadAttention, d_model, n_heads, dropout, **heads, **options),
            partial(block, d_model, d_ff, dropout, activation=activation, **options),
            partial(RmsNorm if is_rms else LayerNorm, d_model, epsilon, backend=backend),
        )
        count = checks.count(name, "n_layers", n_layers)
        self.layers: list[Any] = [self._layer(norm_first, dropout, *parts) for _ in range(count)]
        self.d_model = int(d_model)

    def _layer(self, norm_first: bool, dropout: float, *parts: Make) -> Module:
        raise NotImplementedError

    def _checked(self, x: Tensor) -> Tensor:
        return checks.shaped(type(self).__name__, x, "batch", "seq", self.d_model)

    def _checked_cache(self, cache: Sequence[Any]) -> Sequence[Any]:
        if not isinstance(cache, list | tuple) or len(cache) != len(self.layers):
            raise ValueError(f"{type(self).__name__}: expected the cache that its new_cache made")
        return cache

    def _cached(
        self, x: Tensor, cache: Sequence[Any], *layer_masks: Tensor | None, **options: Any
    ) -> tuple[Tensor, list[Any]]:
        cache, x, extended = self._checked_cache(cache), self._checked(x), []
        options = checks.given(**options)
        for layer, entry in zip(self.layers, cache):
            x, entry = layer.forward_cached(x, entry, *layer_masks, **options)
            extended.append(entry)
        return x, extended


class TransformerEncoder(_Stack):
    """`n_layers` of self-attention and feed-forward. With `causal` it is the body of a GPT.

    Args:
        d_ff: the inner width of the feed-forward block.
        dropout: acts on attention's weights, in the feed-forward block and after each sublayer.
        norm_first: normalize each sublayer's input instead of the sum. No norm follows the stack.
        n_heads, n_kv_heads, d_head, rotary: as in `MultiHeadAttention`.
        bias: whether the projections have one.
        norm: "layer" for `LayerNorm`, or "rms" for `RmsNorm`, each with `epsilon`.
        gated: `GatedFeedForward` in place of `PositionWiseFeedForward`, with the same `activation`.
        initializer: for the weights of the projections.
    """

    def _layer(self, norm_first: bool, dropout: float, *parts: Make) -> Module:
        return _EncoderLayer(norm_first, dropout, *parts)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        causal: bool = False,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The options are those of `MultiHeadAttention.forward`."""
        x, options = self._checked(x), checks.given(padding_mask=padding_mask, positions=positions)
        for layer in self.layers:
            x = layer(x, mask=mask, causal=causal, **options)
        return x

    def new_cache(self, batch: int, capacity: int) -> list[KeyValueCache]:
        """An empty cache for each layer."""
        return [layer.mha.new_cache(batch, capacity) for layer in self.layers]

    def forward_cached(
        self,
        x: Tensor,
        cache: Sequence[KeyValueCache],
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, list[KeyValueCache]]:
        """The causal output for the next elements `x`, and the cache with them added.

        The options are those of `MultiHeadAttention.forward_cached`.
        """
        return self._cached(x, cache, mask, padding_mask=padding_mask, positions=positions)


class TransformerDecoder(_Stack):
    """`n_layers` of self-attention, attention to an encoder's `memory`, and feed-forward.

    The memory is [batch, length, d_context], and `d_context` defaults to `d_model`. The other
    arguments are those of `TransformerEncoder`.
    """

    d_context = checks.Setting[int | None]("d_context", None)

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        n_heads: int,
        n_layers: int,
        dropout: float = 0.1,
        norm_first: bool = False,
        *,
        d_context: int | None = None,
        n_kv_heads: int | None = None,
        d_head: int | None = None,
        bias: bool = True,
        norm: str = "layer",
        gated: bool = False,
        activation: Activation = gelu,
        epsilon: float = 1e-5,
        rotary: RotaryEncoding | None = None,
        initializer: Initializer | None = None,
        backend: Backend,
    ) -> None:
        if d_context is not None:
            TransformerDecoder.d_context.set(
                self, checks.count(type(self).__name__, "d_context", d_context)
            )
        super().__init__(
            d_model,
            d_ff,
            n_heads,
            n_layers,
            dropout,
            norm_first,
            n_kv_heads=n_kv_heads,
            d_head=d_head,
            bias=bias,
            norm=norm,
            gated=gated,
            activation=activation,
            epsilon=epsilon,
            rotary=rotary,
            initializer=initializer,
            backend=backend,
        )

    def _layer(self, norm_first: bool, dropout: float, *parts: Make) -> Module:
        attention, feed_forward, norm = parts
        return _DecoderLayer(
            norm_first,
            dropout,
            attention,
            feed_forward,
            norm,
            TransformerDecoder.d_context.of(self),
        )

    def _checked_memory(self, memory: Tensor, batch: int | str = "batch") -> Tensor:
        width = TransformerDecoder.d_context.of(self) or self.d_model
        return checks.shaped(type(self).__name__, memory, batch, "seq", width, what="memory")

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        memory_padding_mask: Tensor | None = None,
        causal: bool = True,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The two masks of the memory are for cross-attention. The rest is for self-attention."""
        self._checked_memory(memory, self._checked(x).shape[0])
        if memory_padding_mask is not None:
            memory_mask = self._hiding(memory_padding_mask, memory_mask, x, memory)
        options = checks.given(padding_mask=padding_mask, positions=positions)
        for layer in self.layers:
            x = layer(x, memory, mask=mask, memory_mask=memory_mask, causal=causal, **options)
        return x

    def new_cache(self, memory: Tensor, capacity: int) -> list[Any]:
        """For each layer an empty cache, and the keys and values of `memory`."""
        batch = self._checked_memory(memory).shape[0]
        return [
            (x.self_attn.new_cache(batch, capacity), *x.cross_attn.keys_and_values(memory, memory))
            for x in self.layers
        ]

    def forward_cached(
        self,
        x: Tensor,
        cache: Sequence[Any],
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        memory_padding_mask: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, list[Any]]:
        """The causal output for the next elements `x`, and the cache with them added."""
        if memory_padding_mask is not None:
            _, keys, _ = self._checked_cache(cache)[0]
            memory_mask = self._hiding(memory_padding_mask, memory_mask, self._checked(x), keys)
        return self._cached(
            x, cache, mask, memory_mask, padding_mask=padding_mask, positions=positions
        )

    def _hiding(
        self, padding: Tensor, mask: Tensor | None, x: Tensor, memory: Tensor
    ) -> Tensor | None:
        """The `mask` of the memory, which also hides its `padding`."""
        scores = x.shape[0], self.layers[0].cross_attn.n_heads, x.shape[1], memory.shape[1]
        return masks.with_padding(type(self).__name__, mask, padding, scores)
