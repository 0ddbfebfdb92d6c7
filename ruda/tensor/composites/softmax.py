"""Softmax, and the loss and the attention weights that are made of it."""

import math

from ..dtypes import BOOL
from ..functions import finite_peak, where
from ..ops import composite
from ..tensor import Tensor


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - x.detach().max(axis, keepdims=True)


def _softmax(x: Tensor, axis: int) -> Tensor:
    powers = _shifted(x, axis).exp()
    return powers * (1.0 / powers.sum(axis, keepdims=True))


def _softmax_backward(grad: Tensor, y: Tensor, axis: int, scale: float = 1.0) -> Tensor:
    result = y * (grad - (grad * y).sum(axis, keepdims=True))
    return result if scale == 1.0 else result * scale


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    return shifted - shifted.exp().sum(axis, keepdims=True).log()


def _log_softmax_backward(grad: Tensor, y: Tensor, axis: int) -> Tensor:
    return grad - y.exp() * grad.sum(axis, keepdims=True)


def _is_target(logits: Tensor, targets: Tensor) -> Tensor:
    return Tensor.arange(logits.shape[-1], logits.backend) == targets.expand_dims(-1)


def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of each row, with the classes on the last axis."""
    peak = logits.detach().max(-1, keepdims=True)
    shifted = logits - peak
    log_total = shifted.exp().sum(-1, keepdims=True).log()
    picked = where(_is_target(logits, targets), shifted, 0.0).sum(-1, keepdims=True)
    return (log_total - picked).squeeze(-1), peak, log_total


def _cross_entropy_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, peak: Tensor, log_total: Tensor
) -> Tensor:
    chances = (logits - peak - log_total).exp()
    return where(_is_target(logits, targets), chances - 1.0, chances) * grad.expand_dims(-1)


def _attention_weights(scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """softmax(scores·scale + mask) over the keys, with zeros for a query that may see none.

    Under `causal` the last query lines up with the last key, as a key-value cache needs.
    """
    scores = scores * scale
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    if causal:
        queries, keys = (Tensor.arange(size, scores.backend, "int32") for size in scores.shape[-2:])
        last_key = queries.expand_dims(1) + (len(keys) - len(queries))
        scores = where(keys <= last_key, scores, -math.inf)
    powers = (scores - finite_peak(scores, -1, 0.0)).exp()
    total = powers.sum(-1, keepdims=True)
    return powers * (1.0 / where(total == 0.0, 1.0, total))


SOFTMAX, SOFTMAX_BACKWARD = composite(_softmax), composite(_softmax_backward)
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = composite(_log_softmax), composite(_log_softmax_backward)
CROSS_ENTROPY = composite(_cross_entropy)
CROSS_ENTROPY_BACKWARD = composite(_cross_entropy_backward)
ATTENTION_WEIGHTS = composite(_attention_weights)
