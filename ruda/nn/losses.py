"""Losses. Each takes `reduction`: "mean", "sum", or "none" for the loss of every element.

Half precision is computed in float32 and rounded at the end: one element's loss may overflow it
although the mean does not. Only `cross_entropy` first rounds the loss of each integer target,
which spares it a float32 copy of the logits. Under `Autocast` a loss stays float32.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ..tensor import Tensor, dispatch, dtypes, indexing, ops, where
from ..tensor.composites.softmax import CROSS_ENTROPY
from ..tensor.dtypes import DType
from . import checks
from .activations import log_softmax, softplus

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Weights: TypeAlias = Tensor | Sequence[float]


def _reduced(name: str, losses: Tensor, reduction: str, dtype: DType) -> Tensor:
    if reduction == "mean":
        return losses.mean().astype(dtype)
    checks.choice(name, "reduction", reduction, "mean", "sum", "none")
    return (losses.sum() if reduction == "sum" else losses).astype(dtype)


def _paired(name: str, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, DType]:
    """Both in the dtype to compute in, and the dtype of the loss."""
    predictions, targets = checks.floats(name, predictions), dispatch.expect_tensor(name, targets)
    dtype = dtypes.promote(predictions.dtype, targets.dtype)
    # Widened first, since an integer target would be rounded to half precision.
    predictions, targets = checks.operands(name, predictions.astype(dtypes.working(dtype)), targets)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"{name}: predictions of shape {predictions.shape} and targets of shape "
            f"{targets.shape} differ; reshape one, since broadcasting would compare every pair"
        )
    return predictions, targets, predictions.backend._sum_dtype(dtype)


def _beside(name: str, weights: Any, like: Tensor) -> Tensor:
    wide = dtypes.working(like.dtype)
    if not isinstance(weights, Tensor):
        return Tensor(weights, like.backend, wide)
    result: Tensor = dispatch.unify(name, (like, weights))[1][1].astype(wide)
    return result


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    weights: Weights | None = None,
    smoothing: float = 0.0,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """-ln softmax(logits)[target], for logits of [..., classes] and integer targets of [...].

    Float targets of [..., classes] are probabilities. `weights` has one factor for each class,
    and `smoothing` moves that share of each target to the uniform distribution. With integer
    targets the mean divides by the total weight of those that are not `ignore_index`, and is 0 if
    there are none. The logits of an ignored target are never read.
    """
    name = "cross_entropy"
    logits, targets = checks.floats(name, logits), dispatch.expect_tensor(name, targets)
    is_soft = dtypes.is_float(targets.dtype)
    if not logits.shape or not logits.shape[-1]:
        raise checks.shape_error(name, logits, ..., "classes", what="logits")
    if targets.shape != (logits.shape if is_soft else logits.shape[:-1]):
        raise ValueError(
            f"{name}: logits of shape {logits.shape}, with the classes last, need integer targets "
            f"of shape {logits.shape[:-1]} or probabilities of their own shape; got "
            f"{targets.dtype} of shape {targets.shape}"
        )
    classes, factors = logits.shape[-1], None
    if smoothing != 0:
        smoothing = checks.number(name, "smoothing", smoothing, 0, 1)
    if weights is not None:
        factors = checks.shaped(name, _beside(name, weights, logits), classes, what="weights")
    if not is_soft:
        return _by_class(logits, targets, factors, smoothing, ignore_index, reduction)
    if ignore_index is not None:
        raise ValueError(f"{name}: ignore_index needs integer targets, got {targets.dtype}")
    logits, shares, dtype = _paired(name, logits, targets)
    shares = shares * (1 - smoothing) + smoothing / classes if smoothing else shares
    shares = shares if factors is None else shares * factors
    return _reduced(name, -_weighted(shares, log_softmax(logits)).sum(-1), reduction, dtype)


def _weighted(shares: Tensor, logs: Tensor) -> Tensor:
    """shares · logs, where 0 · -inf is 0."""
    return shares * where((shares == 0.0) & (logs == -math.inf), 0.0, logs)


def _by_class(
    logits: Tensor,
    targets: Tensor,
    factors: Tensor | None,
    smoothing: float,
    ignore_index: int | None,
    reduction: str,
) -> Tensor:
    name, classes = "cross_entropy", logits.shape[-1]
    targets, kept = indexing.as_indices(name, targets, logits), None
    if ignore_index is not None:
        targets = targets.astype(dtypes.INT64)
        kept = targets != checks.count(name, "ignore_index", ignore_index, -(2**63))
        targets = where(kept, targets, 0)
        logits = where(kept.expand_dims(-1), logits, 0.0)  # an ignored row may be NaN or -inf
    targets = indexing.checked(name, targets, classes, wrap=False)
    _, inputs = dispatch.unify(name, (logits, targets))
    losses: Tensor = dispatch.apply_all(CROSS_ENTROPY, *inputs)[0]
    counts, dtype = None, losses.backend._sum_dtype(logits.dtype)
    if factors is not None:
        counts = dispatch.apply(ops.TAKE, factors, targets)
        losses = losses * counts
    if smoothing:
        logs = log_softmax(logits.astype(dtypes.working(logits.dtype)))
        logs = logs if factors is None else _weighted(factors, logs)
        losses = losses * (1 - smoothing) - logs.mean(-1) * smoothing
    if kept is not None:
        losses = where(kept, losses, 0.0)
        counts = kept if counts is None else where(kept, counts, 0.0)
    if counts is None or reduction != "mean":
        return _reduced(name, losses, reduction, dtype)
    wide = dtypes.working(losses.dtype)
    total = counts.astype(wide).sum()
    return (losses.astype(wide).sum() / where(total == 0.0, 1.0, total)).astype(dtype)


def binary_cross_entropy_with_logits(
    logits: Tensor,
    targets: Tensor,
    *,
    weights: Weights | None = None,
    positive_weights: Weights | float | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """-w · (p · t · ln σ(x) + (1 - t) · ln σ(-x)), for targets t in [0, 1] of the logits' shape.

    w is `weights` and p is `positive_weights`; both broadcast to that shape.
    """
    name = "binary_cross_entropy_with_logits"
    logits, targets, dtype = _paired(name, logits, targets)

    def fitted(given: Any) -> Tensor:
        factors = _beside(name, given, logits)
        if not checks.broadcasts(factors.shape, logits.shape):
            raise ValueError(f"{name}: weights {factors.shape} do not broadcast to {logits.shape}")
        return factors

    positive = targets if positive_weights is None else targets * fitted(positive_weights)
    losses = positive * softplus(-logits) + (1.0 - targets) * softplus(logits)
    return _reduced(name, losses if weights is None else losses * fitted(weights), reduction, dtype)


def mse_loss(predictions: Tensor, targets: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """(prediction - target)², for two tensors of one shape."""
    predictions, targets, dtype = _paired("mse_loss", predictions, targets)
    return _reduced("mse_loss", (predictions - targets) ** 2, reduction, dtype)


def l1_loss(predictions: Tensor, targets: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """|prediction - target|, for two tensors of one shape."""
    predictions, targets, dtype = _paired("l1_loss", predictions, targets)
    return _reduced("l1_loss", (predictions - targets).abs(), reduction, dtype)


def huber_loss(
    predictions: Tensor, targets: Tensor, *, delta: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """e² / 2 for an error e up to `delta`, and delta · (e - delta / 2) beyond."""
    predictions, targets, dtype = _paired("huber_loss", predictions, targets)
    error = (predictions - targets).abs()
    limited = error.clip(max=checks.number("huber_loss", "delta", delta))
    return _reduced("huber_loss", limited * (error - limited * 0.5), reduction, dtype)


def kl_div_loss(
    log_predictions: Tensor,
    targets: Tensor,
    *,
    log_target: bool = False,
    reduction: Reduction | Literal["batchmean"] = "mean",
) -> Tensor:
    """t · (ln t - log_prediction), for probabilities t, or their logarithms if `log_target`.

    "mean" is over all elements. "batchmean" divides the sum by the size of axis 0, which gives
    the mean divergence of [batch, classes].
    """
    name = "kl_div_loss"
    checks.choice(name, "reduction", reduction, "mean", "batchmean", "sum", "none")
    log_predictions, targets, dtype = _paired(name, log_predictions, targets)
    shares = targets.exp() if log_target else targets
    logs = targets if log_target else where(targets == 0.0, 1.0, targets).log()
    losses = shares * where(shares == 0.0, 0.0, logs - log_predictions)
    if reduction == "batchmean":
        return losses.sum(range(1, losses.ndim)).mean().astype(dtype)
    return _reduced(name, losses, reduction, dtype)
