"""How batches become updates: at once, or through a window of accumulated gradients."""

from __future__ import annotations

from typing import Any, TypeVar

from ..module import Module
from ..optim import GradientsAccumulator, GradientsParams, LrScheduler, Optimizer
from .ranks import Ranks
from .steps import Steps, Values, on_device

M = TypeVar("M", bound=Module)


class Updates:
    def __init__(
        self,
        steps: Steps,
        optim: Optimizer,
        lr: float | LrScheduler,
        window_size: int,
        ranks: Ranks,
        is_sharded: bool,
    ) -> None:
        self._steps, self._optim, self._lr, self._ranks = steps, optim, lr, ranks
        self._window, self._window_size = GradientsAccumulator(), window_size
        self._is_sharded = is_sharded

    @property
    def is_window_open(self) -> bool:
        return self._window.count > 0

    @property
    def is_window_full(self) -> bool:
        return self._window.count >= self._window_size

    @property
    def next_rate(self) -> float:
        return self._lr.rate if isinstance(self._lr, LrScheduler) else float(self._lr)

    def parts(self) -> dict[str, Any]:
        """Those of a `TrainingRecord`."""
        schedule = {"lr": self._lr} if isinstance(self._lr, LrScheduler) else {}
        return {"optim": self._optim, "accumulator": self._window, **schedule}

    def learn(self, model: M, batch: Any, size: int) -> tuple[M, Values | None]:
        """Update the model or add to the window. A rank without samples gets no values."""
        optim, window, values = self._optim, self._window, None
        if self._window_size == self._ranks.size == 1 and not window.count:
            model, values = self._steps.update(model, optim, self._lr, on_device(batch, model))
        elif self._is_sharded:
            batch = on_device(self._ranks.some_batch(batch, size), model)
            step = self._steps.accumulate_sharded
            model, values = step(model, optim, window, batch, float(size), 1.0 if size else 0.0)
        elif size:
            batch = on_device(batch, model)
            model, values = self._steps.accumulate(model, optim, window, batch, float(size))
        else:  # this rank has no samples, but takes part in the update
            window.accumulate(model, GradientsParams(), 0.0)
        return model, values if size else None

    def close_window(self, model: M) -> M:
        if not self._window.count:
            return model
        return self._optim.step(self._lr, model, self._window.mean())
