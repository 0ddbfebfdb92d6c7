"""`Learner`: the training loop, with metrics, checkpoints and exact resume."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ..data import DataLoader
from ..module import Module
from ..optim import LrScheduler, Optimizer
from ..record import RecorderError
from ..record.files import FilePath
from ..settings import COUNT, check_value
from . import logs
from .arguments import check_loader, check_parts, checked_callbacks, checked_metrics
from .best import evaluated, saved_weights
from .checkpoints import Checkpoints
from .display import Display, describe, length_of
from .evaluation import Evaluator, unmoved_random_stream
from .metrics import Metric
from .metrics.function import MetricFunction
from .monitor import Monitor, plateaus
from .names import NameCheck, no_outputs_error
from .progress import Progress, is_progress
from .ranks import Ranks
from .record import TrainingRecord
from .signals import Signals, ending
from .steps import LossFunction, Steps, sharded_over
from .tally import means, merged, prefixed
from .updates import Updates

if TYPE_CHECKING:
    from ..distributed import Collective

M = TypeVar("M", bound=Module)


class _Limits(NamedTuple):
    """What ends one call of `fit`."""

    epochs: int
    steps: float
    signals: Signals


class Learner(Generic[M]):
    """Trains a model. With a `folder`, the same program resumes where it was stopped.

    Args:
        lr: a float or a schedule. A `PlateauLr` sees the monitored value of each row of `history`.
        loss_function: `(model, batch) -> loss`, with the batch's arrays as tensors. It may
            return a dict of "loss" and other means. Its "count" is what they were averaged
            over, and defaults to the number of samples. Its "predictions" and "targets" go to
            the `metrics`.
        accumulate: the batches in one update. An epoch's end also closes the window.
        monitor: the mean or metric that decides the best model: on validation data, if there is
            any. The log's names, such as "train_loss", work too.
        mode: "min" or "max", whichever is better. It is known for the loss and for a `Metric`.
        patience: stop after this many rows of `history` without a new best.
        folder: where checkpoints and `metrics.jsonl` go.
        keep: how many recent checkpoints stay, besides the best.
        checkpoint_every: also save after this many batches, not only after each epoch.
        log_every: the batches in one step row of the log.
        tensorboard: also log for TensorBoard, in the folder.
        quiet: show nothing.
        compile: run the steps through `ruda.compile`.
        collective: the ranks that train together. Each of them makes every call.
        metrics: by name, each a `Metric` or a function `(predictions, targets)` of NumPy arrays.
            They are computed over the whole data set.
        callbacks: functions `(learner, row)`, which get each row of the log with its "kind".
        eval_every: also validate after this many batches, not only after each epoch.
    """

    def __init__(
        self,
        model: M,
        optim: Optimizer,
        lr: float | LrScheduler,
        loss_function: LossFunction,
        *,
        accumulate: int = 1,
        monitor: str = "loss",
        mode: str | None = None,
        patience: int | None = None,
        folder: FilePath | None = None,
        keep: int = 2,
        checkpoint_every: int | None = None,
        log_every: int = 50,
        tensorboard: bool = False,
        quiet: bool = False,
        compile: bool = False,
        collective: Collective | None = None,
        metrics: Mapping[str, Metric | MetricFunction] | None = None,
        callbacks: Iterable[Callable[[Learner[M], dict[str, Any]], object]] = (),
        eval_every: int | None = None,
    ) -> None:
        self._ranks = Ranks(collective)
        check_parts(model, optim, lr, loss_function, self._ranks.size)
        counts = {"accumulate": accumulate, "keep": keep, "log_every": log_every}
        optional = {"patience": patience, "checkpoint_every": checkpoint_every}
        optional |= {"eval_every": eval_every}
        for name, value in (counts | {k: x for k, x in optional.items() if x is not None}).items():
            check_value("Learner", name, value, COUNT)
        self._metrics, self._callbacks = checked_metrics(metrics), checked_callbacks(callbacks)
        self._monitor = Monitor(monitor, mode, patience, self._metrics)
        mode = self._monitor.mode
        if any(schedule.mode != mode for schedule in plateaus(lr, optim)):
            raise ValueError(f"Learner: PlateauLr will see {monitor!r}, so give it mode={mode!r}")
        if folder is None and (checkpoint_every or tensorboard):
            raise ValueError("Learner: checkpoint_every and tensorboard need a folder")
        self._model, self._best, self._optim, self._lr = model, model, optim, lr
        steps = Steps(loss_function, compile, bool(self._metrics))
        is_sharded = sharded_over(model) is not None
        self._updates = Updates(steps, optim, lr, accumulate, self._ranks, is_sharded)
        self._names = NameCheck(self._monitor, self._metrics, steps, self._ranks)
        self._progress = Progress(self._metrics, self._ranks)
        self._folder = None if folder is None else Path(folder)
        self._checkpoints = self._folder and Checkpoints(
            self._folder, keep=keep, mode=mode, background=True, collective=collective
        )
        self._checkpoint_every, self._log_every = checkpoint_every, log_every
        self._eval_every, self._tensorboard = eval_every, tensorboard
        self._log: logs.MetricsLog | None = None
        self._display = Display(not quiet and self._ranks.rank == 0)
        self._evaluator = Evaluator(steps, self._metrics, self._ranks, self._display)
        self._loaders: dict[str, DataLoader] = {}
        self._is_mid_epoch, self._is_told_to_stop = False, False

    @property
    def model(self) -> M:
        """The latest model, also after an interruption."""
        return self._model

    @property
    def history(self) -> list[dict[str, Any]]:
        """Rows of "epoch", "step", "lr", "train_loss", "valid_loss" and so on.

        There is one for each epoch, and for each validation or stop inside an epoch.
        """
        return [dict(row) for row in self._progress.history]

    def best_model(self) -> M:
        """The model of the row of `history` that was best by `monitor`."""
        record = self._checkpoints.best() if self._checkpoints else None
        if record is None and self._monitor.best(self._progress.history) is None:
            name = self._monitor.name
            raise ValueError(f"Learner.best_model: no epoch has a finite {name!r} yet")
        if record is None and self._checkpoints:
            raise RecorderError(f"Learner.best_model: its checkpoint is gone from {self._folder}")
        return self._best if record is None else saved_weights(record, self._model, self._optim)

    def plot(self, path: FilePath) -> None:
        """Draw each metric in `history`, in the image format that the suffix names."""
        self._ranks.on_first(lambda: logs.plot(self._progress.history, path, self._row_unit()))

    def evaluate(self, loader: DataLoader, model: M | None = None) -> dict[str, float]:
        """Each mean and metric over all the loader's data, for `model` or the latest."""
        check_loader(loader, self._ranks)
        model = evaluated(self._model, self._optim) if model is None else model
        values = self._evaluator.tally(model, loader, "evaluate", lambda: False).values()
        if not self._metrics.keys() <= values.keys():
            raise no_outputs_error()
        return values

    def predict(
        self,
        loader: DataLoader,
        model: M | None = None,
        *,
        function: Callable[[M, Any], Any] | None = None,
    ) -> Any:
        """The loss function's "predictions" as a NumPy array, in the data set's order.

        It is a list of rows if the batches differ in shape, as with dynamic padding. A tuple or a
        dict of tensors gives a tuple or a dict of such results.

        Args:
            model: by default the latest.
            function: `(model, batch) -> predictions`, in place of the loss function.
        """
        check_loader(loader, self._ranks)
        model = evaluated(self._model, self._optim) if model is None else model
        if not isinstance(model, Module):
            raise TypeError(
                f"Learner.predict: model must be a Module, got a {type(model).__name__}; "
                "pass a function as function="
            )
        return self._evaluator.predict(model, loader, function)

    def fit(
        self,
        train: DataLoader,
        valid: DataLoader | None = None,
        *,
        epochs: int,
        max_steps: int | None = None,
    ) -> M:
        """Train until `epochs` epochs are done in all, and return the last model.

        With `max_steps` it also ends once that many batches are done in all, as on an endless
        stream. It then closes the window, validates and saves.

        Ctrl-C and SIGTERM finish the batch and save a checkpoint. Then they raise
        `KeyboardInterrupt` or `SystemExit`.
        """
        check_value("Learner.fit", "epochs", epochs, COUNT)
        check_value("Learner.fit", "max_steps", 1 if max_steps is None else max_steps, COUNT)
        loaders = {"train": train} | ({} if valid is None else {"valid": valid})
        for loader in loaders.values():
            check_loader(loader, self._ranks)
        if train is valid:
            raise ValueError("Learner.fit: train and valid are one loader; make a second one")
        if self._eval_every and valid is None:
            raise ValueError("Learner.fit: eval_every needs a loader to validate on; give valid")
        self._resume(loaders)
        self._names.start(loaders, self._progress.history)
        self._is_told_to_stop, progress = False, self._progress
        with ExitStack() as stack:
            limits = _Limits(epochs, max_steps or math.inf, stack.enter_context(Signals()))
            if self._checkpoints:
                self._ranks.on_first(lambda: self._open_log(stack))
                stack.enter_context(self._checkpoints)
            while progress.epochs < epochs and not self._monitor.has_stalled(progress.history):
                if not self._run_epoch(limits):
                    if self._signal(limits):
                        self._save()
                    break
        if number := self._signal(limits):
            saved = f"; {self._folder} has its checkpoint" if self._folder else ""
            self._display.say(f"stopped at step {progress.step}{saved}")
            raise ending(number)
        if progress.epochs < epochs and self._monitor.has_stalled(progress.history):
            best, unit = self._monitor.best(progress.history), self._row_unit()
            at = 0 if best is None else progress.history[best][unit]
            self._display.say(f"stopped early: {unit} {at} was the best")
        return self._model

    def stop(self) -> None:
        """End `fit` after the current batch, as `max_steps` does. One rank's call is enough."""
        self._is_told_to_stop = True

    # The loop

    def _run_epoch(self, limits: _Limits) -> bool:
        """Go on with the current epoch, and tell whether it was finished."""
        progress, train = self._progress, self._loaders["train"]
        is_over = any(self._ranks.gather(self._is_done(limits)))
        if is_over and progress.step == progress.last_row_step:
            return False  # before a stream is opened, or read up to the position, for nothing
        if train.epoch == progress.epochs:  # otherwise only its validation is left
            self._is_mid_epoch = True
            if not self._run_batches(train, limits):
                return False
            self._close_window()  # a resume with larger steps and drop_last may have had no batch
            train.set_epoch(progress.epochs + 1)
        return self._add_row("epoch", limits)

    def _run_batches(self, train: DataLoader, limits: _Limits) -> bool:
        """Train on the rest of the epoch, and tell whether its end was reached."""
        progress, total = self._progress, length_of(train)
        done = progress.steps_in_epoch if total is None else total - train.remaining
        phase = self._display.phase(self._title(limits), total, done)
        with phase as advance, closing(iter(train)) as batches:
            while train.remaining:
                own = limits.signals.received, self._is_done(limits)
                is_signalled, is_over = map(any, zip(*self._ranks.gather(own)))
                if is_signalled:
                    return False
                if self._is_row_due(is_over):
                    self._close_window()
                    is_added = self._add_row("eval", limits)
                    if not is_added or self._monitor.has_stalled(progress.history):
                        return False
                elif is_over:
                    return False
                else:
                    self._train_batch(next(batches), train)
                    advance(progress.trained.sums)
        return True

    def _is_done(self, limits: _Limits) -> bool:
        """Whether this rank has reached `max_steps` or was told to `stop`."""
        return self._is_told_to_stop or self._progress.step >= limits.steps

    def _is_row_due(self, is_over: bool) -> bool:
        step, last, every = self._progress.step, self._progress.last_row_step, self._eval_every
        if is_over:
            return step > last
        # Inside a window the weights are no newer, and the ranks' running statistics differ.
        if every is None or self._updates.is_window_open:
            return False
        return step // every > last // every

    def _signal(self, limits: _Limits) -> int:
        """The number of a signal that any rank has received, or 0."""
        return max(self._ranks.gather(limits.signals.received))

    def _train_batch(self, batch: Any, train: DataLoader) -> None:
        progress, size, row = self._progress, train.last_size, None
        self._names.before_batch(self._model, batch, size)
        self._model, values = self._updates.learn(self._model, batch, size)
        sums = progress.trained.add(values, size, progress.step) if values else {}
        if self._updates.is_window_full or not train.remaining:
            self._close_window()
        progress.step += 1
        progress.recent_sums = merged([progress.recent_sums, sums])
        self._names.after_batch(self._model, values)
        if progress.step % self._log_every == 0:
            row = self._row(means(merged(self._ranks.gather(progress.recent_sums))), {})
            self._write_row("step", row)
            progress.recent_sums = {}
        if self._checkpoint_every and progress.step % self._checkpoint_every == 0:
            self._save()
        if row:
            self._call_back("step", row)

    def _close_window(self) -> None:
        self._model = self._updates.close_window(self._model)

    # Rows

    def _add_row(self, kind: str, limits: _Limits) -> bool:
        """Validate, add to `history` and save. Tell whether that was done before any signal."""
        progress, title = self._progress, self._title(limits)
        row = self._measured_row(limits)
        if row is None:
            return False
        score = self._monitor.score(row)
        for schedule in plateaus(self._lr, self._optim):
            schedule.observe(score)
        row["lr"] = self._updates.next_rate  # which a plateau has just lowered
        progress.history.append(row)
        if kind == "epoch":
            progress.epochs, self._is_mid_epoch = progress.epochs + 1, False
        if kind == "epoch" or length_of(self._loaders["train"]) is None:  # a stream may never end
            progress.trained.clear()
        self._write_row(kind, row)
        self._display.say(f"{title}  {describe({k: row[k] for k in row if k != 'epoch'})}")
        is_best = self._monitor.best(progress.history) == len(progress.history) - 1
        if is_best and not self._checkpoints:
            self._best = evaluated(self._model, self._optim)
        self._save(score)
        self._call_back(kind, row)
        return True

    def _measured_row(self, limits: _Limits) -> logs.Row | None:
        """The values of training and of a validation, or None after a signal."""
        progress, valid, validated = self._progress, self._loaders.get("valid"), None
        if valid is not None:
            valid.set_epoch(progress.epochs)
            model, title = evaluated(self._model, self._optim), f"{self._title(limits)} valid"
            # A batch may fail on one rank alone, and the others would never join its save.
            with self._saving_on_error(self._ranks.size == 1):
                validated = self._evaluator.tally(
                    model, valid, title, lambda: self._signal(limits) > 0
                )
        if self._signal(limits):
            return None
        with self._saving_on_error(True):
            row = self._row(progress.trained.values(), validated.values() if validated else {})
            if not any(map(self._monitor.is_among, [row, *progress.history[-1:]])):
                raise self._monitor.missing_error(row)
        return row

    @contextmanager
    def _saving_on_error(self, can_save: bool) -> Iterator[None]:
        """So that a slip in a metric does not cost the training before it."""
        try:
            yield
        except Exception:
            if can_save:
                self._save()
            raise

    def _row(self, trained: Mapping[str, float], validated: Mapping[str, float]) -> logs.Row:
        progress = self._progress
        row = {"epoch": progress.epochs + 1, "step": progress.step, "lr": self._updates.next_rate}
        return row | prefixed("train", trained) | prefixed("valid", validated)

    def _write_row(self, kind: str, row: logs.Row) -> None:
        self._ranks.on_first(lambda: self._log.write(kind, row) if self._log else None)
        self._progress.logged_rows += 1

    def _call_back(self, kind: str, row: logs.Row) -> None:
        for callback in self._callbacks:
            with unmoved_random_stream():
                callback(self, {"kind": kind, **row})

    def _title(self, limits: _Limits) -> str:
        return f"epoch {self._progress.epochs + 1}/{limits.epochs}"

    def _row_unit(self) -> str:
        """What tells the rows of `history` apart."""
        return "step" if len(self._progress.history) > self._progress.epochs else "epoch"

    # Files

    def _open_log(self, stack: ExitStack) -> None:
        assert self._folder
        rows, step = self._progress.logged_rows, self._progress.step
        log = logs.MetricsLog(self._folder, rows, step, self._tensorboard)
        self._log = stack.enter_context(closing(log))

    def _parts(self, loaders: dict[str, DataLoader]) -> dict[str, Any]:
        return self._updates.parts() | loaders | {"collective": self._ranks.collective}

    def _save(self, score: float | None = None) -> None:
        if self._checkpoints:
            data = self._progress.to_data()
            record = TrainingRecord(self._model, data=data, **self._parts(self._loaders))
            self._checkpoints.save(record, score)

    def _resume(self, loaders: dict[str, DataLoader]) -> None:
        record, progress = self._checkpoints.latest() if self._checkpoints else None, self._progress
        if record is not None:
            if not is_progress(record.data):
                raise RecorderError(f"Learner: {self._folder} has checkpoints of another program")
            self._model = record.restore(self._model, **self._parts(loaders))
            progress.load(record.data)
            self._display.say(
                f"resumed {self._folder} at step {progress.step}, epochs done: {progress.epochs}"
            )
        elif loaders["train"] is not self._loaders.get("train") or not self._is_mid_epoch:
            loaders["train"].set_epoch(progress.epochs)
            progress.trained.clear()
        self._loaders = loaders
