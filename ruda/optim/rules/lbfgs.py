"""L-BFGS, which optimizes a whole module at once."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self

import numpy as np

from ...module import Module
from ...module.must_use import must_use
from ...module.visitors import replace_values
from ...record import RecorderError
from ...record.plain import field_of, tree_of
from ...settings import COUNT, Checked, Count, NotNegative
from ...tensor import Tensor, concat, dtypes, tracing
from ...tensor.decorator import on_base
from ...tensor.stateful import Stateful
from ..base import M, map_tensors
from ..grads import GradientsParams
from ..lr_scheduler import LrScheduler, rate_of
from ..options.norms import NonFiniteError
from ..simple.record import to_plain
from .line_search import Trial, strong_wolfe


def _trainable(module: Module) -> dict[str, list[int]]:
    """The shape of each trainable parameter, in the order of the flat vector."""
    params = sorted(module.named_params(), key=lambda pair: pair[0])
    return {path: list(param.value.shape) for path, param in params if param.is_trainable}


class _Problem(Generic[M]):
    """A module's loss as a function of one flat vector."""

    def __init__(self, module: M, closure: Callable[[M], Any]) -> None:
        params = dict(module.named_params())
        self.params = [params[path] for path in _trainable(module)]
        self.module, self.closure, self.evaluations = module, closure, 0
        if not self.params:
            raise ValueError("LBFGS: the module has no trainable parameter")

    def vector(self, tensors: list[Tensor]) -> Tensor:
        return concat([on_base(x).flatten().astype(dtypes.working(x.dtype)) for x in tensors])

    def module_at(self, point: Tensor, like: M) -> M:
        """`like` with the weights in `point`, and with running state of its own."""
        parts = point.split(list(itertools.accumulate(x.value.size for x in self.params))[:-1])
        values = {x.id: part.reshape(x.value.shape) for x, part in zip(self.params, parts)}
        return replace_values(like, values)

    def evaluate(self, point: Tensor) -> tuple[float, Tensor, M]:
        module = self.module_at(point, self.module)
        result = self.closure(module)
        if isinstance(result, Tensor):
            if any(param.is_distributed for param in self.params):
                raise ValueError(
                    "LBFGS: the module is replicated, so the closure must return the loss and the "
                    "gradients, each averaged with all_reduce; or the ranks would drift apart"
                )
            result = result, GradientsParams.from_grads(result.backward(), module)
        self.evaluations += 1
        found = [(result[1].get(param.id), param.value) for param in self.params]
        grad = self.vector([value.zeros_like() if x is None else x for x, value in found])
        return float(result[0]), grad, module


@dataclass(eq=False, kw_only=True)
class LBFGS(Stateful, Checked):
    """Limited-memory BFGS (Liu and Nocedal, 1989). `line_search` is None or "strong_wolfe".

    One `step` makes up to `max_iter` iterations and about `max_eval` calls of the closure, by
    default 5/4 as many.
    """

    max_iter: Count = 20
    history_size: Count = 100
    tolerance_grad: NotNegative = 1e-7
    tolerance_change: NotNegative = 1e-9
    max_eval: Annotated[int | None, COUNT] = None
    line_search: Annotated[str | None, (None, "strong_wolfe")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._state: dict[str, Any] = {"shapes": {}, "history": [], "last": None}

    def init(self) -> Self:
        """An optimizer with these settings and no state, as `init` gives for a rule."""
        return dataclasses.replace(self)

    @must_use
    @tracing.refusing
    def step(
        self, lr: float | LrScheduler, module: M, closure: Callable[[M], Any]
    ) -> tuple[M, float]:
        """The improved module, and its loss.

        `closure(module)` returns the loss, or `(loss, GradientsParams)`.
        """
        rate, problem = rate_of(lr), _Problem(module, closure)
        self._check(self._state, module, ValueError)
        point = problem.vector([param.value for param in problem.params])
        state = map_tensors(lambda x: Tensor(x, point.backend, point.dtype), self._state)
        budget = self.max_eval or self.max_iter * 5 // 4
        loss, grad, evaluated = problem.evaluate(point)
        for _ in range(self.max_iter):
            if float(grad.abs().max()) <= self.tolerance_grad:
                break
            is_first = state["last"] is None
            direction = self._direction(state, grad)
            length = rate * min(1.0, 1 / float(grad.abs().sum())) if is_first else rate
            slope, reach = float(grad @ direction), float(direction.abs().max())
            state["last"] = [grad, direction * length]
            if not math.isfinite(slope):
                raise NonFiniteError("LBFGS: the gradient is not finite")
            if slope > -self.tolerance_change:
                break
            old_loss, start = loss, Trial(0.0, loss, slope, (grad, evaluated))
            if self.line_search:
                along = functools.partial(_trial, problem, point, direction)
                found = strong_wolfe(
                    along, start, length, 1e-9 / reach, budget - problem.evaluations
                )
                length, loss, (grad, evaluated) = found.length, found.loss, found.payload
            state["last"][1] = direction * length
            point = point + state["last"][1]
            if not self.line_search:
                loss, grad, evaluated = problem.evaluate(point)
            has_stalled = (
                reach * length <= self.tolerance_change
                or abs(loss - old_loss) < self.tolerance_change
            )
            if problem.evaluations >= budget or has_stalled:
                break
        self._state = state | {"shapes": _trainable(module)}
        if isinstance(lr, LrScheduler):
            lr.step()
        return problem.module_at(point, evaluated), loss

    def _direction(self, state: dict[str, Any], grad: Tensor) -> Tensor:
        """The two-loop recursion, after the last move has joined the history."""
        if state["last"] is not None:
            move, change = state["last"][1], grad - state["last"][0]
            if (curvature := float(change @ move)) > 1e-10:
                history = [*state["history"], [move, change, curvature]]
                state["history"] = history[-self.history_size :]
        direction, weights = -grad, []
        for move, change, curvature in reversed(state["history"]):
            weights.append((move @ direction) / curvature)
            direction = direction - change * weights[-1]
        for _, change, curvature in state["history"][-1:]:
            direction = direction * (curvature / (change @ change))
        for move, change, curvature in state["history"]:
            direction = direction + move * (weights.pop() - (change @ direction) / curvature)
        return direction

    @staticmethod
    def _check(state: dict[str, Any], module: Module, error: type[Exception]) -> None:
        saved, given = state["shapes"], _trainable(module)
        for path in sorted(saved.keys() | given.keys()) if saved else ():
            if saved.get(path) != given.get(path):
                raise error(
                    f"LBFGS: its history has {path} as {saved.get(path, 'absent')}, the module as "
                    f"{given.get(path, 'absent or frozen')}; start a new LBFGS for other parameters"
                )

    def to_record(self) -> dict[str, Any]:
        """The history, as plain data."""
        return {"kind": "lbfgs", **to_plain(self._state)}

    def load_record(self, record: Any, module: Module | None = None) -> Self:
        """Take the history of a record, and return this optimizer."""
        tree = tree_of(record, "lbfgs")
        kinds = {"shapes": dict, "history": list}
        state = {name: field_of(tree, name, kind) for name, kind in kinds.items()}
        state["last"] = field_of(tree, "last", list, None)
        try:
            state["shapes"] = {
                path: list(map(operator.index, shape)) for path, shape in state["shapes"].items()
            }
            size = (sum(map(math.prod, state["shapes"].values())),)
            pairs = [
                [move, change] for move, change, curvature in state["history"] if curvature > 0
            ]
            pairs += [state["last"]] if state["last"] is not None else []
            is_whole = all([np.shape(x) for x in pair] == [size, size] for pair in pairs)
        except (TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise RecorderError("LBFGS: the record's history does not fit its shapes")
        if module is not None:
            self._check(state, module, RecorderError)
        self._state = state
        return self


def _trial(problem: _Problem[Any], point: Tensor, direction: Tensor, length: float) -> Trial:
    loss, grad, module = problem.evaluate(point + direction * length)
    return Trial(length, loss, float(grad @ direction), (grad, module))
