"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from typing import Any, Self

from ...record import RecorderError
from ...record.plain import field_of, tree_of
from ...settings import COUNT, POSITIVE, check_value
from ...tensor import Tensor, dtypes, tracing
from ...tensor.stateful import Stateful
from ...transaction import Transaction

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64  # so that the scale never reaches 0 or overflows


class LossScaler(Stateful):
    """Pass it to `init(loss_scaler=...)`, and call `scaler.scale(loss).backward()`.

    The optimizer divides the scale out again. A step with non-finite gradients is skipped and
    halves the scale, and `growth_interval` clean steps in a row double it.
    """

    def __init__(self, initial_scale: float = 65536.0, growth_interval: int = 2000) -> None:
        check_value("LossScaler", "initial_scale", initial_scale, POSITIVE)
        self.growth_interval = check_value("LossScaler", "growth_interval", growth_interval, COUNT)
        self._scale, self._clean_steps = float(initial_scale), 0

    @property
    @tracing.effect(tracing.a_float)
    def loss_scale(self) -> float:
        """The current scale."""
        return self._scale

    @tracing.traceable
    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the current scale, in at least float32."""
        return loss.astype(dtypes.working(loss.dtype)) * self.loss_scale

    def _observe(self, is_finite: bool, transaction: Transaction) -> None:
        scale, clean_steps = self._scale, self._clean_steps + 1
        if not is_finite:
            scale, clean_steps = max(scale / 2, _SMALLEST), 0
        elif clean_steps >= self.growth_interval:
            scale, clean_steps = min(scale * 2, _LARGEST), 0
        transaction.add(vars(self).update, {"_scale": scale, "_clean_steps": clean_steps})

    def to_record(self) -> dict[str, Any]:
        """The state, as plain data."""
        return {"kind": "loss_scaler", "scale": self._scale, "clean_steps": self._clean_steps}

    def load_record(self, record: Any) -> Self:
        """Take the state of a record, and return this scaler."""
        tree = tree_of(record, "loss_scaler")
        scale, clean_steps = field_of(tree, "scale", float), field_of(tree, "clean_steps", int)
        if not POSITIVE.holds(scale) or clean_steps < 0:
            raise RecorderError(f"the record has loss scale {scale} and {clean_steps} clean steps")
        self._scale, self._clean_steps = scale, clean_steps
        return self
