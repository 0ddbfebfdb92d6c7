"""Losses. Each takes `reduction`: "mean", "sum", or "none" for the loss of every element.

Half precision is computed in float32 and rounded at the end: one element's loss may overflow it
although the mean does not. Only `cross_entropy` first rounds the loss of each integer target,
which spares it a float32 copy of the logits. Under `Autocast` a loss stays float32.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ..settings import POSITIVE, check_value
from ..tensor import Tensor, dispatch, dtypes, indexing, ops, where
from ..tensor.composites import ctc
from ..tensor.composites.softmax import CROSS_ENTROPY
from ..tensor.dtypes import DType
from . import checks
from .activations import log_softmax, relu, softplus

Reduction: TypeAlias = Literal["mean", "sum", "none"]
Weights: TypeAlias = Tensor | Sequence[float]
Integers: TypeAlias = Tensor | Sequence[int] | Sequence[Sequence[int]]
_STEEPEST = 1e12  # of a logarithm in `binary_cross_entropy`, as in PyTorch
_SHORTEST = 1e-6  # a shorter vector counts as this long in a cosine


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


def _fitted(name: str, weights: Weights | float, like: Tensor) -> Tensor:
    factors = _beside(name, weights, like)
    if not checks.broadcasts(factors.shape, like.shape):
        raise ValueError(f"{name}: weights {factors.shape} do not broadcast to {like.shape}")
    return factors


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
    positive = targets
    if positive_weights is not None:
        positive = targets * _fitted(name, positive_weights, logits)
    losses = positive * softplus(-logits) + (1.0 - targets) * softplus(logits)
    losses = losses if weights is None else losses * _fitted(name, weights, logits)
    return _reduced(name, losses, reduction, dtype)


def binary_cross_entropy(
    probabilities: Tensor,
    targets: Tensor,
    *,
    weights: Weights | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """-w · (t · ln p + (1 - t) · ln(1 - p)), for probabilities p and targets t of one shape.

    w is `weights`, which broadcast to that shape. A logarithm counts as at least -100, and its
    slope as at most 1e12. A p outside [0, 1] gives NaN. After a sigmoid,
    `binary_cross_entropy_with_logits` is more exact.
    """
    name = "binary_cross_entropy"
    p, targets, dtype = _paired(name, probabilities, targets)
    is_low, is_high = p < 1 / _STEEPEST, 1.0 - p < 1 / _STEEPEST
    log_yes = where(is_low, _log_near_zero(p), where(is_low, 1.0, p).log())
    log_no = where(is_high, _log_near_zero(1.0 - p), where(is_high, 0.0, -p).log1p())
    losses = (targets - 1.0) * log_no - targets * log_yes
    losses = losses if weights is None else losses * _fitted(name, weights, p)
    return _reduced(name, losses, reduction, dtype)


def _log_near_zero(x: Tensor) -> Tensor:
    """With a finite value and a finite slope. The second term is 0, and only gives the slope."""
    return x.detach().log().clip(min=-100.0) + (x - x.detach()) * _STEEPEST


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
    losses = _huber(predictions - targets, checks.number("huber_loss", "delta", delta))
    return _reduced("huber_loss", losses, reduction, dtype)


def _huber(error: Tensor, delta: float, divisor: float = 1.0) -> Tensor:
    limited = error.clip(-delta, delta)  # `abs` would lose the second derivative at 0
    return limited / divisor * (error - limited * 0.5)


def smooth_l1_loss(
    predictions: Tensor, targets: Tensor, *, beta: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """e² / (2 · beta) for an error e up to `beta`, and e - beta / 2 beyond."""
    name = "smooth_l1_loss"
    predictions, targets, dtype = _paired(name, predictions, targets)
    error, beta = predictions - targets, checks.number(name, "beta", beta)
    return _reduced(name, _huber(error, beta, beta) if beta else error.abs(), reduction, dtype)


def lp_loss(
    predictions: Tensor, targets: Tensor, *, p: float, reduction: Reduction = "mean"
) -> Tensor:
    """|prediction - target|ᵖ for a `p` above 0, with no root. An error of 0 has a gradient of 0."""
    name = "lp_loss"
    p = float(check_value(name, "p", p, POSITIVE, TypeError))
    predictions, targets, dtype = _paired(name, predictions, targets)
    error = predictions - targets
    if p == 2:  # whose second derivative at 0 is not 0
        return _reduced(name, error * error, reduction, dtype)
    is_exact = error == 0.0
    losses = where(is_exact, 0.0, where(is_exact, 1.0, error).abs() ** p)
    return _reduced(name, losses, reduction, dtype)


def poisson_nll_loss(
    predictions: Tensor,
    targets: Tensor,
    *,
    log_input: bool = True,
    full: bool = False,
    epsilon: float = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor:
    """λ - t · ln λ, for counts t from Poisson distributions with the rates λ.

    `predictions` are ln λ. Without `log_input` they are λ, and `epsilon` is added under the
    logarithm. `full` adds Stirling's approximation of ln t! where t is above 1.
    """
    name = "poisson_nll_loss"
    epsilon = checks.number(name, "epsilon", epsilon)
    predictions, targets, dtype = _paired(name, predictions, targets)
    if checks.flag(name, "log_input", log_input):
        losses = predictions.exp() - _weighted(targets, predictions)
    else:
        rates = predictions + epsilon
        losses = predictions - targets * where((targets == 0.0) & (rates == 0.0), 1.0, rates).log()
    if checks.flag(name, "full", full):
        counts = targets.clip(min=1.0)
        stirling = (counts + 0.5) * counts.log() - counts + math.log(2 * math.pi) / 2
        losses = losses + where(targets > 1.0, stirling, 0.0)
    return _reduced(name, losses, reduction, dtype)


def cosine_embedding_loss(
    first: Tensor,
    second: Tensor,
    targets: Tensor,
    *,
    margin: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """1 - cos where the target is 1, and max(cos - margin, 0) where it is -1.

    cos is the cosine between the vectors of `first` and `second`, which are [..., features].
    `targets` is [...], and any other value in it raises IndexError.
    """
    name = "cosine_embedding_loss"
    margin = checks.number(name, "margin", margin, -1, 1)
    first, second = checks.floats(name, first), checks.tensor(name, second)
    if not first.ndim:
        raise checks.shape_error(name, first, ..., "features")
    checks.shaped(name, second, *first.shape, what="a second input")
    targets = checks.shaped(name, targets, *first.shape[:-1], what="targets")
    first, second, dtype = _paired(name, first, second)
    first, second = (x / x.norm(-1, keepdims=True).clip(min=_SHORTEST) for x in (first, second))
    cosines, signs = (first * second).sum(-1), targets.detach().astype(first.dtype)
    wrong = (signs.abs() != 1.0).astype(dtypes.INT64).sum()
    message = name + ": each target must be 1 or -1, and {index} of them are not"
    # The checked 0 is added because a plan drops a check whose result is not used.
    is_similar = signs + indexing.checked(message, wrong, 1) > 0.0
    losses = where(is_similar, 1.0 - cosines, relu(cosines - margin))
    return _reduced(name, losses, reduction, dtype)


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


def ctc_loss(
    log_probs: Tensor,
    targets: Integers,
    input_lengths: Integers,
    target_lengths: Integers,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """Connectionist temporal classification: -ln of the total probability of all the ways to spell
    a target with one class in each frame, where repeats are merged and blanks are then dropped.

    A target that cannot be spelled, as with too few frames, has an infinite loss and a gradient of
    0. Frames and labels past their lengths may hold anything. A length that is out of range, and a
    label that is no class or is the blank, raise IndexError.

    Args:
        log_probs: [time, batch, classes], as from `log_softmax`.
        targets: [batch, labels], padded at the end.
        input_lengths: [batch], the number of frames in each sequence.
        target_lengths: [batch], the number of labels in each target.
        blank: the class that stands for no label. A negative one counts from the end.
        zero_infinity: whether an infinite loss counts as 0.
        reduction: "mean" first divides each loss by its target's length, or by 1 if that is 0.
    """
    name = "ctc_loss"
    log_probs = checks.floats(name, log_probs)
    if log_probs.ndim != 3:
        raise checks.shape_error(name, log_probs, "time", "batch", "classes", what="log_probs")
    (_, batch, classes), dtype = log_probs.shape, log_probs.dtype
    if not -classes <= (blank := checks.count(name, "blank", blank, -(2**63))) < classes:
        raise ValueError(f"{name}: blank is {blank}, but log_probs has {classes} classes")
    settings = ctc.Settings(
        blank % classes,
        checks.choice(name, "reduction", reduction, "mean", "sum", "none"),
        checks.flag(name, "zero_infinity", zero_infinity),
    )

    def integers(what: str, given: Integers, *shape: int | str) -> Tensor:
        if isinstance(given, list | tuple) and len({np.shape(row) for row in given}) > 1:
            raise ValueError(f"{name}: the rows of {what} differ in length; pad them at the end")
        indices = indexing.as_indices(f"{name}: {what}", given, log_probs)
        return checks.shaped(name, indices, *shape, what=what)

    inputs = (
        log_probs.astype(dtypes.working(dtype)),
        integers("targets", targets, batch, "labels"),
        integers("input_lengths", input_lengths, batch),
        integers("target_lengths", target_lengths, batch),
    )
    _, lifted = dispatch.unify(name, inputs)
    loss: Tensor = dispatch.apply_all(ctc.CTC, *lifted, settings=settings)[0]
    return loss.astype(loss.backend._sum_dtype(dtype))
