"""`generate`: the continuations that a language model gives a batch of prompts."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .capture import compile as compiled
from .functions import categorical
from .module import Module
from .nn import softmax
from .settings import COUNT, NOT_NEGATIVE, WHOLE, Range, check_value
from .tensor import Tensor, dtypes, where
from .tensor.protocol import Array

_NAME = "generate"
_SHARE = Range("in (0, 1]", lambda x: 0 < x <= 1)
_CAPACITY_STEP = 256  # so that calls of similar lengths share a compiled plan


def generate(
    model: Module,
    prompts: Sequence[Sequence[int]] | Tensor | Array,
    max_new_tokens: int,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    stop_tokens: int | Iterable[int] = (),
    compile: bool = False,
) -> list[list[int]]:
    """The new tokens for each prompt. Prompts are lists of tokens, of any lengths.

    The model runs as `model.valid()`, through two methods of its own:

        new_cache(batch, capacity) -> cache
        forward_cached(ids, cache, *, positions, padding_mask) -> (logits, cache)

    `ids` and `positions` are [batch, seq]. Shorter prompts are padded on the left, and then
    `padding_mask` is [batch, capacity]; otherwise it is None. The logits are those of the next
    token, as [batch, tokens], or those of every position.

    Args:
        temperature: divides the logits. At 0 each token is the likeliest one.
        top_k: draw only from so many of the likeliest tokens.
        top_p: of those, draw only from the likeliest ones that have this much probability together.
            Tokens that tie with the last one are kept, here and for `top_k`.
        stop_tokens: a continuation ends with the first of these that it gets.
        compile: run the model under `ruda.compile` from the second token on.
    """
    check_value(_NAME, "max_new_tokens", max_new_tokens, WHOLE, TypeError)
    check_value(_NAME, "temperature", temperature, NOT_NEGATIVE, TypeError)
    check_value(_NAME, "top_p", top_p, _SHARE, TypeError)
    if top_k is not None:
        check_value(_NAME, "top_k", top_k, COUNT, TypeError)
    stops = list(stop_tokens) if isinstance(stop_tokens, Iterable) else [stop_tokens]
    for token in stops:
        check_value(_NAME, "a stop token", token, WHOLE, TypeError)
    rows, decoder = _checked_prompts(prompts), _checked_model(model)
    results: list[list[int]] = [[] for _ in rows]
    if not rows or not max_new_tokens:
        return results

    backend, longest = decoder.named_params()[0][1].value.backend, max(map(len, rows))
    capacity = longest + max_new_tokens
    capacity += -capacity % _CAPACITY_STEP if compile else 0
    padding = np.array([longest - len(row) for row in rows])[:, None]
    ids = np.stack([np.pad(row, (longest - len(row), 0), "edge") for row in rows])
    positions = (np.arange(longest) - padding).clip(0)
    mask = Tensor(np.arange(capacity) >= padding, backend) if padding.any() else None
    cache, is_running = decoder.new_cache(len(rows), capacity), np.ones(len(rows), bool)
    for count in range(max_new_tokens):
        step = _compiled_step if compile and count else _step
        logits, cache = step(decoder, Tensor(ids, backend), cache, Tensor(positions, backend), mask)
        tokens = _chosen(logits, temperature, top_k, top_p).numpy()
        if (tokens[is_running] < 0).any():
            raise FloatingPointError(
                f"{_NAME}: the logits of new token {count} have a NaN or only -inf"
            )
        for row in np.flatnonzero(is_running):
            results[row].append(int(tokens[row]))
        is_running &= ~np.isin(tokens, stops)
        if not is_running.any():
            break
        # A row that has ended stays at its position, which may be the last that the model has.
        ids, positions = tokens.clip(0)[:, None], positions[:, -1:] + is_running[:, None]
    return results


def _step(
    model: Any, ids: Tensor, cache: Any, positions: Tensor, mask: Tensor | None
) -> tuple[Tensor, Any]:
    logits, cache = model.forward_cached(ids, cache, positions=positions, padding_mask=mask)
    if logits.shape[:-1] not in (ids.shape, ids.shape[:1], (len(ids), 1)):
        raise ValueError(
            f"{_NAME}: for ids of shape {ids.shape}, forward_cached gave logits of shape "
            f"{logits.shape}, and not (batch, tokens) or (batch, seq, tokens)"
        )
    logits = logits[:, -1] if logits.ndim == 3 else logits
    return logits.astype(dtypes.working(logits.dtype)), cache


_compiled_step = compiled(_step)


def _chosen(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """A token for each row, or -1 where there is none to choose."""
    peak = logits.max(-1, keepdims=True)
    is_sound = peak > -math.inf  # which NaN is not
    if temperature == 0:
        return where(is_sound[:, 0], logits.argmax(-1), -1)
    logits = where((logits == peak) | ~is_sound, 0.0, (logits - peak) / temperature)
    if top_k is not None or top_p < 1:
        best = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))[0]
        if top_p < 1:
            shares = softmax(best).astype("float64")
            best = where(shares.cumsum(-1) - shares < top_p, best, math.inf)
        logits = where(logits < best.min(-1, keepdims=True), -math.inf, logits)
    return where(is_sound[:, 0], categorical(logits), -1)


def _checked_prompts(prompts: Sequence[Sequence[int]] | Tensor | Array) -> list[Array]:
    rows = [
        np.asarray(row) for row in (prompts.numpy() if isinstance(prompts, Tensor) else prompts)
    ]
    for at, row in enumerate(rows):
        if row.shape == (0,):
            raise ValueError(f"{_NAME}: prompt {at} is empty; give it the model's start token")
        if row.ndim != 1 or row.dtype.kind not in "iu":
            raise TypeError(
                f"{_NAME}: prompts are lists of integer tokens, such as [[1, 5]] for one prompt, "
                f"but prompt {at} has the shape {row.shape} and the dtype {row.dtype}"
            )
    return [row.astype("int64") for row in rows]


def _checked_model(model: Module) -> Any:
    methods = ("new_cache", "forward_cached")
    if not isinstance(model, Module) or not all(hasattr(model, name) for name in methods):
        raise TypeError(
            f"{_NAME}: expected a Module with new_cache(batch, capacity) and forward_cached(ids, "
            f"cache, *, positions, padding_mask), got {type(model).__name__}"
        )
    if not model.named_params():
        raise ValueError(f"{_NAME}: the model has no parameter that would show its backend")
    return model.valid()
