"""Gradient clipping."""

from dataclasses import dataclass
from typing import Annotated

from ..settings import Checked, Positive
from ..tensor import Tensor, dtypes


@dataclass(frozen=True)
class GradientClipping(Checked):
    """Limits gradients by `value`, by `norm` or by `global_norm`."""

    kind: Annotated[str, ("value", "norm", "global_norm")]
    limit: Positive

    @staticmethod
    def value(limit: float) -> "GradientClipping":
        """Clamp each element to [-limit, limit]."""
        return GradientClipping("value", limit)

    @staticmethod
    def norm(limit: float) -> "GradientClipping":
        """Scale each tensor by min(1, limit/‖g‖), as Burn does."""
        return GradientClipping("norm", limit)

    @staticmethod
    def global_norm(limit: float) -> "GradientClipping":
        """Scale all tensors by min(1, limit/(‖all‖ + 1e-6)), as PyTorch does."""
        return GradientClipping("global_norm", limit)

    def _scale(self, norm: Tensor) -> Tensor:
        return (self.limit / (norm if self.kind == "norm" else norm + 1e-6)).clip(max=1.0)

    def clip_gradient(self, grad: Tensor) -> Tensor:
        """One gradient, clipped as if it were the only one."""
        if self.kind == "value":
            return grad.clip(-float(self.limit), float(self.limit))
        wide = grad.astype(dtypes.FLOAT64)
        return (wide * self._scale(wide.norm())).astype(grad.dtype)
