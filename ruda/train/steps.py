"""What the Learner does with one batch. Each function can be compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from ..capture import compile
from ..data.collate import map_arrays
from ..distributed.weighting import weighted_backward
from ..module import Module
from ..module.visitors import cuts_of
from ..optim import GradientsAccumulator, GradientsParams, Optimizer
from ..tensor import Tensor
from ..tensor.tracing import Placeholder

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Any]]
Values = dict[str, Any]


def on_device(batch: Any, model: Module) -> Any:
    backend = model.named_params()[0][1]._stored.backend
    return map_arrays(lambda array: Tensor(array, backend), batch)


def sharded_over(model: Module) -> Any:
    """The collective across which some of the model's weights are cut, or None."""
    return next((cut.collective for cut in cuts_of(model).values()), None)


class Steps:
    def __init__(self, loss_function: LossFunction, compiled: bool) -> None:
        def measure(model: Module, batch: Any) -> Values:
            result = loss_function(model, batch)
            values = dict(result) if isinstance(result, Mapping) else {"loss": result}
            if not isinstance(values.get("loss"), Tensor):
                raise TypeError(
                    "Learner: the loss function must return a Tensor, or a dict with one as "
                    f"'loss'; got {type(result).__name__} with {type(values.get('loss')).__name__}"
                )
            for name, value in values.items():
                if isinstance(value, Tensor) and value.size != 1:
                    raise ValueError(
                        f"Learner: {name!r} has shape {value.shape}; return its mean over the batch"
                    )
                if not isinstance(value, Tensor | Real | Placeholder):
                    kind = type(value).__name__
                    raise TypeError(f"Learner: {name!r} is a {kind}; return a tensor or a number")
            return values

        def forward(model: Module, optim: Optimizer, batch: Any) -> tuple[Tensor, Values]:
            values, scaler = measure(model, batch), getattr(optim, "loss_scaler", None)
            loss = scaler.scale(values["loss"]) if scaler else values["loss"]
            return loss, {k: x.detach() if isinstance(x, Tensor) else x for k, x in values.items()}

        def backward(model: Module, optim: Optimizer, batch: Any) -> tuple[GradientsParams, Values]:
            loss, values = forward(model, optim, batch)
            return GradientsParams.from_grads(loss.backward(), model), values

        def update(model: Module, optim: Optimizer, lr: Any, batch: Any) -> tuple[Module, Values]:
            grads, values = backward(model, optim, batch)
            return optim.step(lr, model, grads), values

        def accumulate(
            model: Module, optim: Optimizer, window: GradientsAccumulator, batch: Any, size: float
        ) -> tuple[Module, Values]:
            grads, values = backward(model, optim, batch)
            window.accumulate(model, grads, values.get("count", size))
            return model, values

        def accumulate_sharded(
            model: Module,
            optim: Optimizer,
            window: GradientsAccumulator,
            batch: Any,
            size: float,
            share: float,
        ) -> tuple[Module, Values]:
            """`share` is 0 for a batch that is another rank's, and otherwise 1."""
            loss, values = forward(model, optim, batch)
            weight = values.get("count", size) * share
            grads, mean_weight = weighted_backward(loss, model, weight, sharded_over(model))
            window.accumulate(model, grads, mean_weight)
            return model, values

        steps: list[Callable[..., Any]] = [measure, update, accumulate, accumulate_sharded]
        steps = [compile(step) if compiled else step for step in steps]
        self.measure, self.update, self.accumulate, self.accumulate_sharded = steps
