"""Passes over a loader that change no weight, and move neither it nor the random stream."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from .. import trees
from ..data import DataLoader
from ..data.order import IndexedEpoch
from ..module import Module
from ..tensor import random_state, set_random_state
from ..tensor.protocol import Array
from .display import Display, length_of
from .metrics import Metric
from .outputs import joined, on_host
from .ranks import Ranks
from .steps import Steps, on_device, sharded_over
from .tally import Tally

BatchFunction = Callable[[Any, Any], Any]


@contextmanager
def unmoved_random_stream() -> Iterator[None]:
    """Training then goes on the same, however much was drawn in between."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)


def result_of(function: BatchFunction, model: Module, batch: Any, size: int, ranks: Ranks) -> Any:
    """`function(model, batch)`, or None where this rank has no samples."""
    if sharded_over(model) is not None:
        result = function(model, on_device(ranks.some_batch(batch, size), model))
        return result if size else None
    return function(model, on_device(batch, model)) if size else None


def results_of(
    function: BatchFunction, model: Module, loader: DataLoader, ranks: Ranks
) -> Generator[Any]:
    """`result_of` each step of a whole epoch."""
    position = loader.to_record()
    loader.set_epoch(loader.epoch)
    try:
        with unmoved_random_stream(), closing(iter(loader)) as batches:
            for batch in batches:
                yield result_of(function, model, batch, loader.last_size, ranks)
    finally:
        loader.load_record(position)


class Evaluator:
    """Every rank makes each call, and gets the result of all."""

    def __init__(
        self, steps: Steps, metrics: Mapping[str, Metric], ranks: Ranks, display: Display
    ) -> None:
        self._steps, self._metrics, self._ranks, self._display = steps, metrics, ranks, display

    def tally(
        self, model: Module, loader: DataLoader, title: str, is_stopped: Callable[[], bool]
    ) -> Tally:
        tally = Tally(self._metrics, self._ranks)
        results = results_of(self._steps.measure, model.valid(), loader, self._ranks)
        with self._display.phase(title, length_of(loader)) as advance, closing(results):
            for step, values in enumerate(results):
                if loader.last_size:
                    tally.add(values, loader.last_size, step)
                advance(tally.sums)
                if is_stopped():
                    break
        return tally

    def predict(self, model: Module, loader: DataLoader, function: BatchFunction | None) -> Any:
        order, own = _order_of(loader), []
        results = results_of(function or self._predict_by_loss, model.valid(), loader, self._ranks)
        with self._display.phase("predict", length_of(loader)) as advance, closing(results):
            for result in results:
                has_rows = loader.last_size > 0
                own.append([on_host("Learner.predict", "predictions", result)] if has_rows else [])
                advance({})
        steps = zip(*self._ranks.gather(own))
        rows = joined("Learner.predict", [x for step in steps for part in step for x in part])
        if order is None:
            return rows
        return trees.map_leaves(lambda x: _sorted(x, order), rows, lambda x: isinstance(x, list))

    def _predict_by_loss(self, model: Module, batch: Any) -> Any:
        try:
            return self._steps.predict(model, batch)
        except Exception as error:
            error.add_note(
                "Learner.predict: this came from the loss function. To predict without it, as for "
                "data without targets, give function=lambda model, batch: model(batch)"
            )
            raise


def _order_of(loader: DataLoader) -> Array | None:
    """The index of each sample in turn, or None if they come in the data set's order."""
    problem = None
    if loader._drop_last:
        problem = "drop_last=True"
    elif loader._shuffle or loader._sampler is not None:
        epoch = loader._current()
        if not isinstance(epoch, IndexedEpoch):
            problem = "a shuffled stream"
        elif np.array_equal(np.sort(epoch.order.indices), np.arange(loader._source.length or 0)):
            return epoch.order.indices
        else:
            problem = "a sampler that repeats samples or leaves some out"
    if problem:
        raise ValueError(
            f"Learner.predict: it gives a row for each sample in the data set's order, which it "
            f"cannot with {problem}; use DataLoader(dataset, batch_size)"
        )
    return None


def _sorted(rows: Array | list[Array], order: Array) -> Array | list[Array]:
    if len(rows) != len(order):
        raise ValueError(
            f"Learner.predict: {len(rows)} predictions cannot be put in the order of "
            f"{len(order)} samples; return a row for each, or use no shuffle and no sampler"
        )
    places = np.argsort(order)
    return [rows[at] for at in places] if isinstance(rows, list) else rows[places]
