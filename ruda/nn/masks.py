"""Masks of attention: their checks, and what they hide."""

import math

from ..tensor import Tensor, where
from . import checks, functional


def hidden_as_zeros(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, length: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """k and v with zeros for what no query sees, and the mask with four axes.

    With a `length`, only so many keys exist.
    """
    if mask is not None:
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        (batch, shared, keys, _), queries = k.shape, q.shape[2]
        if mask.dtype == bool and not functional.is_padding(mask.shape, q.shape[1] // shared):
            seen, count = mask, keys if length is None else length
            if causal:
                last = Tensor.arange(queries, q.backend) + (count - queries)
                seen = mask & (Tensor.arange(keys, q.backend) <= last[:, None])
            is_seen = seen.any(2).broadcast_to(batch, q.shape[1], keys)
            is_seen = is_seen.reshape(batch, shared, q.shape[1] // shared, keys, 1).any(2)
            k, v = where(is_seen, k, 0.0), where(is_seen, v, 0.0)
    return k, v, mask


def used(mask: Tensor, causal: bool, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """Which queries see a key, and which keys a query sees, as [batch, heads, seq] or less."""
    mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    if not causal:
        return mask.any(3), mask.any(2)
    mask = mask.broadcast_to(*mask.shape[:3], keys)
    if mask.shape[2] == 1:  # padding, for which no [queries, keys] need be built
        first_key = (mask.cumsum(3) == 0).sum(3)
        return first_key <= Tensor.arange(queries, mask.backend) + (keys - queries), mask.any(2)
    mask = mask.tril(keys - queries)
    return mask.any(3), mask.any(2)


def check(name: str, mask: Tensor, shape: tuple[int, ...]) -> None:
    if checks.tensor(name, mask).dtype.kind in "iu":
        raise TypeError(
            f"{name}: a mask is bool (True may attend) or float (added), got {mask.dtype}; "
            "use mask != 0"
        )
    if not checks.broadcasts(mask.shape, shape):
        raise ValueError(
            f"{name}: a mask of shape {mask.shape} does not broadcast to (batch, heads, queries, "
            f"keys) = {shape}; for padding of (batch, keys) use mask[:, None, None], or a "
            "layer's padding_mask"
        )


def check_for_layer(name: str, mask: Tensor, shape: tuple[int, ...]) -> None:
    if isinstance(mask, Tensor) and mask.ndim == 3 and mask.shape[0] > 1:
        raise ValueError(
            f"{name}: axis 0 of a mask of shape {mask.shape} could be the batch or the "
            "heads; use mask[:, None] for the batch, or mask[None] for the heads"
        )
    check(name, mask, shape)


def with_padding(
    name: str, mask: Tensor | None, padding_mask: Tensor | None, shape: tuple[int, ...]
) -> Tensor | None:
    """A mask for scores of `shape` that also hides the keys where `padding_mask` is False or 0."""
    if padding_mask is None:
        return mask
    real = checks.shaped(name, padding_mask, shape[0], shape[3], what="a padding mask")
    if real.dtype.kind not in "biu":
        raise TypeError(
            f"{name}: a padding mask is True or 1 for a real element, and False or 0 for padding, "
            f"got {real.dtype}; floats to add to the scores go in `mask`"
        )
    if real.dtype != bool:  # other integers may be scores to add, or the numbers of packed texts
        real = functional.checked_places(
            f"{name}: a padding mask holds 0 and 1, got {{index}}", real, 2
        )
    real = real.astype(bool).reshape(shape[0], 1, 1, shape[3])
    if mask is None:
        return real
    check_for_layer(name, mask, shape)
    return mask & real if mask.dtype == bool else where(real, mask, -math.inf)
