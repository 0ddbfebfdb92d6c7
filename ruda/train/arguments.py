"""Checks of what a Learner is given, so that a slip shows before any training."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from ..data import DataLoader
from ..module import Module
from ..optim import LrScheduler, Optimizer
from ..settings import NOT_NEGATIVE, check_value
from .metrics import Accuracy, FunctionMetric, Metric, accuracy
from .metrics.function import MetricFunction
from .ranks import Ranks
from .steps import sharded_over

Callback = TypeVar("Callback")


def check_parts(model: Any, optim: Any, lr: Any, loss_function: Any, ranks: int) -> None:
    if not (isinstance(model, Module) and isinstance(optim, Optimizer) and callable(loss_function)):
        found = ", ".join(type(x).__name__ for x in (model, optim, lr, loss_function))
        raise TypeError(
            "Learner: needs a Module, an optimizer such as AdamW().init(), a rate and a loss "
            f"function; got {found}"
        )
    if not isinstance(lr, LrScheduler):
        check_value("Learner", "lr", lr, NOT_NEGATIVE)
    params = [param for _, param in model.named_params() if param.is_trainable]
    if not any(param._stored.is_require_grad for param in params):
        raise ValueError(
            "Learner: no parameter can learn; build the model on Autodiff(backend), or undo "
            "valid() with train()"
        )
    if ranks == 1 and sharded_over(model) is not None:
        raise ValueError("Learner: the model is sharded, so give the Learner its collective too")
    if ranks > 1 and not all(param.is_distributed for param in params):
        raise ValueError(
            f"Learner: the {ranks} ranks would train apart; "
            "first call model = ruda.distributed.replicate(model, collective)"
        )


def checked_metrics(metrics: Mapping[str, Metric | MetricFunction] | None) -> dict[str, Metric]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            'Learner: metrics must be a dict by name, such as {"f1": FBeta()}, '
            f"got a {type(metrics).__name__}"
        )
    if "loss" in metrics:
        raise ValueError("Learner: 'loss' is the loss function's; give the metric another name")
    return {name: _as_metric(name, metric) for name, metric in metrics.items()}


def _as_metric(name: str, metric: Metric | MetricFunction) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if metric is accuracy:  # which takes tensors, and need not keep them
        return Accuracy()
    if isinstance(metric, type) or not callable(metric):
        raise TypeError(
            f"Learner: the metric {name!r} must be an object such as FBeta(), or a function "
            f"(predictions, targets); got {metric!r}"
        )
    return FunctionMetric(name, metric)


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else None
    if listed is None or any(isinstance(x, type) or not callable(x) for x in listed):
        raise TypeError(
            f"Learner: callbacks must be a list of functions (learner, row), got {callbacks!r}"
        )
    return listed


def check_loader(loader: DataLoader, ranks: Ranks) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Learner: needs a ruda.data.DataLoader, got a {type(loader).__name__}; "
            "use DataLoader(dataset, batch_size)"
        )
    if (size := Ranks(loader.collective).size) != ranks.size:
        raise ValueError(
            f"Learner: it has {ranks.size} ranks and the loader {size}; "
            "give both the same collective"
        )
