"""Softmax, and the loss that is made of it."""

from ..functions import where
from ..ops import composite
from ..tensor import Tensor


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - x.detach().max(axis, keepdims=True)


def _softmax(x: Tensor, axis: int) -> Tensor:
    powers = _shifted(x, axis).exp()
    return powers * (1.0 / powers.sum(axis, keepdims=True))


def _softmax_backward(grad: Tensor, y: Tensor, axis: int) -> Tensor:
    return y * (grad - (grad * y).sum(axis, keepdims=True))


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


SOFTMAX, SOFTMAX_BACKWARD = composite(_softmax), composite(_softmax_backward)
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = composite(_log_softmax), composite(_log_softmax_backward)
CROSS_ENTROPY = composite(_cross_entropy)
CROSS_ENTROPY_BACKWARD = composite(_cross_entropy_backward)
