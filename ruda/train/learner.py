"""`Learner`: the training loop, with metrics, checkpoints and exact resume."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..data import DataLoader
from ..module import Module
from ..optim import (
    GradientsAccumulator,
    GradientsParams,
    LrScheduler,
    Optimizer,
    OptimizerAdaptor,
    PlateauLr,
)
from ..record import RecorderError
from ..record.files import FilePath
from ..settings import COUNT, NOT_NEGATIVE, check_value
from ..tensor import random_state, set_random_state
from . import logs
from .best import evaluated, saved_weights
from .checkpoints import Checkpoints
from .display import Display, describe
from .metrics import Sums, means, merged, weighted
from .ranks import Ranks
from .record import TrainingRecord
from .signals import Signals, ending
from .steps import LossFunction, Steps, Values, on_device, sharded_over

if TYPE_CHECKING:
    from ..distributed import Collective

M = TypeVar("M", bound=Module)


@dataclass
class _Progress:
    """The Learner's own part of a checkpoint."""

    step: int = 0
    logged_rows: int = 0
    history: list[logs.Row] = field(default_factory=list)
    epoch_sums: Sums = field(default_factory=dict)
    recent_sums: Sums = field(default_factory=dict)


class Learner(Generic[M]):
    """Trains a model. With a `folder`, the same program resumes where it was stopped.

    Args:
        lr: a float or a schedule. A `PlateauLr` sees the monitored metric after each epoch.
        loss_function: `(model, batch) -> loss`, with the batch's arrays as tensors. It may
            return a dict of "loss" and other means. Its "count" is what they were averaged
            over, and defaults to the number of samples.
        accumulate: the batches in one update. An epoch's end also closes the window.
        monitor: the metric that decides the best epoch: on validation data, if there is any.
        mode: "min" or "max", whichever is better. Any metric but "loss" needs it.
        patience: stop after this many epochs in a row without a new best.
        folder: where checkpoints and `metrics.jsonl` go.
        keep: how many recent checkpoints stay, besides the best.
        checkpoint_every: also save after this many batches, not only after each epoch.
        log_every: the batches in one step row of the log.
        tensorboard: also log for TensorBoard, in the folder.
        quiet: show nothing.
        compile: run the steps through `ruda.compile`.
        collective: the ranks that train together. Each of them makes every call.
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
    ) -> None:
        self._ranks = Ranks(collective)
        _check_arguments(model, optim, lr, loss_function, self._ranks.size)
        counts = {"accumulate": accumulate, "keep": keep, "log_every": log_every}
        optional = {"patience": patience, "checkpoint_every": checkpoint_every}
        for name, value in (counts | {k: x for k, x in optional.items() if x is not None}).items():
            check_value("Learner", name, value, COUNT)
        mode = mode or ("min" if monitor == "loss" else "")
        if mode not in ("min", "max"):
            raise ValueError(f'Learner: say with mode="min" or "max" which {monitor!r} is better')
        if any(schedule.mode != mode for schedule in _plateaus(lr, optim)):
            raise ValueError(f"Learner: PlateauLr will see {monitor!r}, so give it mode={mode!r}")
        if folder is None and (checkpoint_every or tensorboard):
            raise ValueError("Learner: checkpoint_every and tensorboard need a folder")
        self._model, self._best, self._optim, self._lr = model, model, optim, lr
        self._steps, self._progress = Steps(loss_function, compile), _Progress()
        self._window, self._window_size = GradientsAccumulator(), accumulate
        self._monitor, self._sign, self._patience = monitor, 1 if mode == "min" else -1, patience
        self._folder = None if folder is None else Path(folder)
        self._checkpoints = self._folder and Checkpoints(
            self._folder, keep=keep, mode=mode, background=True, collective=collective
        )
        self._checkpoint_every, self._log_every = checkpoint_every, log_every
        self._tensorboard = tensorboard
        self._log: logs.MetricsLog | None = None
        self._display = Display(not quiet and self._ranks.rank == 0)
        self._loaders: dict[str, DataLoader] = {}
        self._is_mid_epoch, self._is_sharded = False, sharded_over(model) is not None

    @property
    def model(self) -> M:
        """The latest model, also after an interruption."""
        return self._model

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each epoch: "epoch", "step", "lr", "train_loss", "valid_loss" and so on."""
        return [dict(row) for row in self._progress.history]

    def best_model(self) -> M:
        """The model of the epoch that was best by `monitor`."""
        record = self._checkpoints.best() if self._checkpoints else None
        if record is None and self._best_epoch() == 0:
            raise ValueError(f"Learner.best_model: no epoch has a finite {self._monitor!r} yet")
        if record is None and self._checkpoints:
            raise RecorderError(f"Learner.best_model: its checkpoint is gone from {self._folder}")
        return self._best if record is None else saved_weights(record, self._model, self._optim)

    def plot(self, path: FilePath) -> None:
        """Draw each metric over the epochs, in the image format that the suffix names."""
        self._ranks.on_first(lambda: logs.plot(self._progress.history, path))

    def evaluate(self, loader: DataLoader, model: M | None = None) -> dict[str, float]:
        """The mean of each metric over all the loader's data, for `model` or the latest."""
        self._check_loader(loader)
        model = evaluated(self._model, self._optim) if model is None else model
        return means(self._evaluate(loader, model, "evaluate", lambda: False))

    def fit(self, train: DataLoader, valid: DataLoader | None = None, *, epochs: int) -> M:
        """Train until `epochs` epochs are done in all, and return the last model.

        Ctrl-C and SIGTERM finish the batch and save a checkpoint. Then they raise
        `KeyboardInterrupt` or `SystemExit`.
        """
        check_value("Learner.fit", "epochs", epochs, COUNT)
        loaders = {"train": train} | ({} if valid is None else {"valid": valid})
        for loader in loaders.values():
            self._check_loader(loader)
        if train is valid:
            raise ValueError("Learner.fit: train and valid are one loader; make a second one")
        self._resume(loaders)
        with ExitStack() as stack:
            signals = stack.enter_context(Signals())
            if self._checkpoints:
                self._ranks.on_first(lambda: self._open_log(stack))
                stack.enter_context(self._checkpoints)

            def is_stopped() -> bool:
                return any(self._ranks.gather(signals.received))

            while len(self._progress.history) < epochs and not self._has_stalled():
                if not self._run_epoch(epochs, is_stopped):
                    self._save()
                    break
        if number := max(self._ranks.gather(signals.received)):
            saved = f"; {self._folder} has its checkpoint" if self._folder else ""
            self._display.say(f"stopped at step {self._progress.step}{saved}")
            raise ending(number)
        if len(self._progress.history) < epochs:
            self._display.say(f"stopped early: epoch {self._best_epoch()} was the best")
        return self._model

    # The loop

    def _run_epoch(self, epochs: int, is_stopped: Callable[[], bool]) -> bool:
        """Go on with the current epoch, and tell whether it was finished."""
        progress, train, valid = self._progress, self._loaders["train"], self._loaders.get("valid")
        title = f"epoch {len(progress.history) + 1}/{epochs}"
        if train.epoch == len(progress.history):  # otherwise only its validation is left
            self._is_mid_epoch = True
            with self._display.phase(title, len(train)), closing(iter(train)) as batches:
                while train.remaining and not is_stopped():
                    self._train_batch(next(batches), train)
                    self._display.advance(train.remaining, progress.epoch_sums)
                if train.remaining:
                    return False
            self._close_window()  # a resume with larger steps and drop_last may have had no batch
            train.set_epoch(len(progress.history) + 1)
        validated = {}
        if valid is not None:
            valid.set_epoch(len(progress.history))
            model = evaluated(self._model, self._optim)
            validated = self._evaluate(valid, model, f"{title} valid", is_stopped)
        if is_stopped():
            return False
        names = list(merged([validated, *self._ranks.gather(progress.epoch_sums)]))
        if self._monitor not in names:
            self._save()  # so that a slip in a name does not cost the epoch
            raise ValueError(f"Learner: monitor is {self._monitor!r}, but the metrics are {names}")
        row = self._row(progress.epoch_sums, validated)
        for schedule in _plateaus(self._lr, self._optim):
            schedule.observe(self._score(row))
        row["lr"] = self._next_rate()  # which a plateau has just lowered
        progress.history.append(row)
        progress.epoch_sums, self._is_mid_epoch = {}, False
        self._write_row("epoch", row)
        self._display.say(f"{title}  {describe({k: row[k] for k in row if k != 'epoch'})}")
        if self._best_epoch() == row["epoch"] and not self._checkpoints:
            self._best = evaluated(self._model, self._optim)
        self._save(self._score(row))
        return True

    def _train_batch(self, batch: Any, train: DataLoader) -> None:
        model, optim, window, progress = self._model, self._optim, self._window, self._progress
        size, values = float(train.last_size), {}
        if self._window_size == self._ranks.size == 1 and not window.count:
            model, values = self._steps.update(model, optim, self._lr, on_device(batch, model))
        elif self._is_sharded:
            batch = on_device(self._some_batch(batch, size), model)
            step = self._steps.accumulate_sharded
            model, values = step(model, optim, window, batch, size, 1.0 if size else 0.0)
        elif size:
            batch = on_device(batch, model)
            model, values = self._steps.accumulate(model, optim, window, batch, size)
        else:  # this rank has no samples, but takes part in the update
            window.accumulate(model, GradientsParams(), 0.0)
        self._model, sums = model, self._sums(values if size else {}, size)
        if window.count >= self._window_size or not train.remaining:
            self._close_window()
        progress.step += 1
        progress.epoch_sums = merged([progress.epoch_sums, sums])
        progress.recent_sums = merged([progress.recent_sums, sums])
        if progress.step % self._log_every == 0:
            self._write_row("step", self._row(progress.recent_sums, {}))
            progress.recent_sums = {}
        if self._checkpoint_every and progress.step % self._checkpoint_every == 0:
            self._save()

    def _some_batch(self, batch: Any, size: float) -> Any:
        """A sharded model needs every rank in each pass, so one without samples borrows a batch."""
        sizes = self._ranks.gather(size)
        if all(sizes):
            return batch
        lender = sizes.index(max(sizes))
        lent = self._ranks.gather(batch if self._ranks.rank == lender else None)[lender]
        return batch if size else lent

    def _close_window(self) -> None:
        if self._window.count:
            self._model = self._optim.step(self._lr, self._model, self._window.mean())

    def _evaluate(
        self, loader: DataLoader, model: M, title: str, is_stopped: Callable[[], bool]
    ) -> Sums:
        model, state, position = model.valid(), random_state(), loader.to_record()
        sums: Sums = {}
        is_sharded = sharded_over(model) is not None
        loader.set_epoch(loader.epoch)
        with self._display.phase(title, len(loader)), closing(iter(loader)) as batches:
            for batch in batches:
                batch = self._some_batch(batch, loader.last_size) if is_sharded else batch
                if loader.last_size or is_sharded:
                    values = self._steps.measure(model, on_device(batch, model))
                if loader.last_size:
                    sums = merged([sums, self._sums(values, loader.last_size)])
                self._display.advance(loader.remaining, sums)
                if is_stopped():
                    break
        set_random_state(state)  # training goes on the same, however much was evaluated
        loader.load_record(position)
        return merged(self._ranks.gather(sums))

    # Metrics

    def _sums(self, values: Values, size: float) -> Sums:
        numbers = {name: float(value) for name, value in values.items()}
        count = numbers.pop("count", size)
        check_value("Learner", "the loss function's count", count, NOT_NEGATIVE)
        return weighted(numbers, count)

    def _next_rate(self) -> float:
        return self._lr.rate if isinstance(self._lr, LrScheduler) else float(self._lr)

    def _row(self, trained: Sums, validated: Sums) -> logs.Row:
        progress = self._progress
        row = {"epoch": len(progress.history) + 1, "step": progress.step, "lr": self._next_rate()}
        return (
            row | means(merged(self._ranks.gather(trained)), "train_") | means(validated, "valid_")
        )

    def _write_row(self, kind: str, row: logs.Row) -> None:
        self._ranks.on_first(lambda: self._log.write(kind, row) if self._log else None)
        self._progress.logged_rows += 1

    def _score(self, row: logs.Row) -> float:
        keys = (f"valid_{self._monitor}", f"train_{self._monitor}")
        return next((row[key] for key in keys if key in row), math.nan)

    def _best_epoch(self) -> int:
        scores = [(self._sign * self._score(row), row["epoch"]) for row in self._progress.history]
        return int(min((x for x in scores if math.isfinite(x[0])), default=(0, 0))[1])

    def _has_stalled(self) -> bool:
        return len(self._progress.history) - self._best_epoch() >= (self._patience or math.inf)

    # Files

    def _open_log(self, stack: ExitStack) -> None:
        assert self._folder
        rows, step = self._progress.logged_rows, self._progress.step
        log = logs.MetricsLog(self._folder, rows, step, self._tensorboard)
        self._log = stack.enter_context(closing(log))

    def _parts(self, loaders: dict[str, DataLoader]) -> dict[str, Any]:
        schedule = {"lr": self._lr} if isinstance(self._lr, LrScheduler) else {}
        parts = {"optim": self._optim, "accumulator": self._window, **schedule, **loaders}
        return parts | {"collective": self._ranks.collective}

    def _save(self, score: float | None = None) -> None:
        if self._checkpoints:
            data = asdict(self._progress)
            data |= {name: self._ranks.gather(data[name]) for name in _SUMS}
            record = TrainingRecord(self._model, data=data, **self._parts(self._loaders))
            self._checkpoints.save(record, score)

    def _resume(self, loaders: dict[str, DataLoader]) -> None:
        record = self._checkpoints.latest() if self._checkpoints else None
        if record is not None:
            if not isinstance(record.data, dict) or record.data.keys() != vars(_Progress()).keys():
                raise RecorderError(f"Learner: {self._folder} has checkpoints of another program")
            sums: Any = {name: merged(self._ranks.share(record.data[name])) for name in _SUMS}
            self._model = record.restore(self._model, **self._parts(loaders))
            self._progress = progress = _Progress(**record.data | sums)
            done = len(progress.history)
            self._display.say(
                f"resumed {self._folder} at step {progress.step}, epochs done: {done}"
            )
        elif loaders["train"] is not self._loaders.get("train") or not self._is_mid_epoch:
            loaders["train"].set_epoch(len(self._progress.history))
        self._loaders = loaders

    def _check_loader(self, loader: DataLoader) -> None:
        if not isinstance(loader, DataLoader):
            raise TypeError(
                f"Learner: needs a ruda.data.DataLoader, got a {type(loader).__name__}; "
                "use DataLoader(dataset, batch_size)"
            )
        if (size := Ranks(loader.collective).size) != self._ranks.size:
            raise ValueError(
                f"Learner: it has {self._ranks.size} ranks and the loader {size}; "
                "give both the same collective"
            )


_SUMS = ("epoch_sums", "recent_sums")


def _check_arguments(model: Any, optim: Any, lr: Any, loss_function: Any, ranks: int) -> None:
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


def _plateaus(lr: Any, optim: Optimizer) -> list[PlateauLr]:
    """Each one among the rate and the schedules of the optimizer's groups, once."""
    rates: list[Any] = [lr]
    if isinstance(optim, OptimizerAdaptor):
        rates += optim._groups.schedules.values()
    for rate in rates:
        rates += getattr(rate, "schedulers", ())
    return list({id(x): x for x in rates if isinstance(x, PlateauLr)}.values())
