"""What the Learner does with one batch. Each function can be compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from .. import trees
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

OUTPUTS = ("predictions", "targets")  # the loss function's results that are not means


def on_device(batch: Any, model: Module) -> Any:
    backend = model.named_params()[0][1]._stored.backend
    return map_arrays(lambda array: Tensor(array, backend), batch)


def sharded_over(model: Module) -> Any:
    """The collective across which some of the model's weights are cut, or None."""
    return next((cut.collective for cut in cuts_of(model).values()), None)


def _checked(result: Any, has_metrics: bool) -> Values:
    """The loss function's result as a dict, which has the outputs only if metrics need them."""
    values = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(values.get("loss"), Tensor):
        raise TypeError(
            "Learner: the loss function must return a Tensor, or a dict with one as "
            f"'loss'; got {type(result).__name__} with {type(values.get('loss')).__name__}"
        )
    # Without metrics, a single number under one of these names is a mean like any other.
    names = [x for x in OUTPUTS if x in values and (has_metrics or not _is_scalar(values[x]))]
    outputs = {name: values.pop(name) for name in names}
    if has_metrics and len(outputs) == 1:
        raise ValueError(
            "Learner: metrics need both 'predictions' and 'targets', but the loss function "
            f"returned only {names[0]!r}"
        )
    for name, value in values.items():
        if isinstance(value, Tensor) and value.size != 1:
            raise ValueError(
                f"Learner: {name!r} has shape {value.shape}; return its mean over the batch, "
                "or name it 'predictions' or 'targets'"
            )
        if not isinstance(value, Tensor | Real | Placeholder):
            kind = type(value).__name__
            raise TypeError(f"Learner: {name!r} is a {kind}; return a tensor or a number")
    return values | outputs if has_metrics else values


def _is_scalar(value: object) -> bool:
    return isinstance(value, Real | Placeholder) or (isinstance(value, Tensor) and not value.shape)


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) else value


class Steps:
    def __init__(self, loss_function: LossFunction, compiled: bool, has_metrics: bool) -> None:
        def measure(model: Module, batch: Any) -> Values:
            return _checked(loss_function(model, batch), has_metrics)

        def predict(model: Module, batch: Any) -> Any:
            result = loss_function(model, batch)
            if not isinstance(result, Mapping) or "predictions" not in result:
                raise ValueError(
                    "Learner.predict: the loss function must return a dict with 'predictions'"
                )
            return result["predictions"]

        def forward(model: Module, optim: Optimizer, batch: Any) -> tuple[Tensor, Values]:
            values, scaler = measure(model, batch), getattr(optim, "loss_scaler", None)
            loss = scaler.scale(values["loss"]) if scaler else values["loss"]
            return loss, trees.map_leaves(_detached, values)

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

        steps: list[Callable[..., Any]] = [measure, predict, update, accumulate, accumulate_sharded]
        steps = [compile(step) if compiled else step for step in steps]
        self.measure, self.predict, self.update, self.accumulate, self.accumulate_sharded = steps
        self.measure_eagerly = measure
