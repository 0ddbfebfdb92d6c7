"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from typing import Any, Self

from ..record import RecorderError
from ..record.plain import field_of, tree_of
from ..settings import COUNT, POSITIVE, check, check_value
from ..tensor import Tensor, dtypes, tracing

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64  # so that the scale never reaches 0 or overflows


class LossScaler:
    """Pass it to `init(loss_scaler=...)`, and call `scaler.scale(loss).backward()`.

    The optimizer divides the scale out again. A step with non-finite gradients is skipped and
    halves the scale, and `growth_interval` clean steps in a row double it.
    """

    def __init__(self, initial_scale: float = 65536.0, growth_interval: int = 2000) -> None:
        check_value("LossScaler", "initial_scale", initial_scale, POSITIVE)
        self.growth_interval = growth_interval
        self._scale, self._clean_steps = float(initial_scale), 0
        check(self, growth_interval=COUNT)

    @property
    @tracing.effect(tracing.a_float)
    def loss_scale(self) -> float:
        """The current scale."""
        return self._scale

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the current scale, in at least float32."""
        return loss.astype(dtypes.working(loss.dtype)) * self.loss_scale

    def _observe(self, is_finite: bool) -> None:
        self._clean_steps = self._clean_steps + 1 if is_finite else 0
        if not is_finite:
            self._scale = max(self._scale / 2, _SMALLEST)
        elif self._clean_steps >= self.growth_interval:
            self._scale, self._clean_steps = min(self._scale * 2, _LARGEST), 0

    def to_record(self) -> dict[str, Any]:
        """The state, as plain data."""
        tracing.refuse("recording a loss scaler")
        return {"kind": "loss_scaler", "scale": self._scale, "clean_steps": self._clean_steps}

    def load_record(self, record: Any) -> Self:
        """Take the state of a record, and return this scaler."""
        tree = tree_of(record, "loss_scaler")
        scale, clean_steps = field_of(tree, "scale", float), field_of(tree, "clean_steps", int)
        if not POSITIVE.holds(scale) or clean_steps < 0:
            raise RecorderError(f"the record has loss scale {scale} and {clean_steps} clean steps")
        self._scale, self._clean_steps = scale, clean_steps
        return self
