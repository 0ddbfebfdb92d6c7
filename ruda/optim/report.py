"""What the last step did."""

from ..tensor import Tensor


class NonFiniteError(FloatingPointError):
    """A gradient held NaN or an infinity. Nothing was changed."""


class StepReport:
    """Whether the step was `skipped` for non-finite gradients, and its learning rate `lr`."""

    __slots__ = ("_norm", "lr", "skipped")

    def __init__(self, skipped: bool, lr: float, norm: Tensor | None) -> None:
        self.skipped, self.lr, self._norm = skipped, lr, norm

    @property
    def grad_norm(self) -> float | None:
        """The norm of all gradients, unscaled and before clipping.

        It costs a pass over them, so it is None unless the optimizer clips by norm, has a guard
        or was made with `report_norm=True`.
        """
        return None if self._norm is None else float(self._norm)

    def __repr__(self) -> str:
        return f"StepReport(skipped={self.skipped}, lr={self.lr}, grad_norm={self.grad_norm})"
