"""Scaled dot-product attention."""

import math

from ..tensor import Tensor, composites, dispatch, dtypes
from ..tensor.linalg import contract
from . import checks
from .dropout import drop


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    *,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(q·kᵀ · scale + mask) · v, on [batch, heads, seq, dim]. `scale` defaults to 1 / √dim.

    `mask` broadcasts to [batch, heads, queries, keys]: True means "may attend", and floats are
    added. A query that may see no key gives zeros. Under `causal` the last query lines up with the
    last key, as a key-value cache needs. k and v may have fewer heads than q, each shared by a
    group of q's. `dropout` is always applied to the weights, so pass 0 outside training.
    """
    name = "attention"
    q, k, v = checks.operands(name, q, *(dispatch.expect_tensor(name, x) for x in (k, v)))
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
    if scale is not None:
        scale = checks.number(name, "scale", scale, -math.inf)
    if dropout != 0:
        dropout = checks.number(name, "dropout", dropout, 0, 1)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return attend(name, q, k, v, mask, causal, scale, dropout).swapaxes(1, 2)


def attend(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout: float,
) -> Tensor:
    """`attention` on [batch, seq, heads, dim], the order in which projections leave them."""
    batch, queries, heads, dim = q.shape
    if k.shape[2] != heads:
        k, v = (x.repeat(heads // x.shape[2], 2) for x in (k, v))
    if mask is not None:
        mask = checked_mask(name, mask, (batch, heads, queries, k.shape[1]))
        mask = mask if mask.dtype == dtypes.BOOL else mask.astype(q.dtype)
    weights = contract("bqhd,bkhd->bhqk", q, k)
    if k.shape[1]:
        backend, inputs = dispatch.unify(name, (weights, mask))
        scale = 1 / math.sqrt(dim) if scale is None else scale
        op = composites.ATTENTION_WEIGHTS
        weights = backend.apply(op, *inputs, scale=scale, causal=bool(causal))
    return contract("bhqk,bkhd->bqhd", drop(weights, dropout), v)


def checked_mask(name: str, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    if dtypes.is_integer(dispatch.expect_tensor(name, mask).dtype):
        raise TypeError(
            f"{name}: a mask is bool (True may attend) or float (added), got {mask.dtype}; "
            "use mask != 0"
        )
    if not checks.broadcasts(mask.shape, shape):
        raise ValueError(
            f"{name}: a mask of shape {mask.shape} does not broadcast to (batch, heads, queries, "
            f"keys) = {shape}; for padding of (batch, keys) use mask[:, None, None]"
        )
    return mask
