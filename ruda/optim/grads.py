"""Gradients by parameter id."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..autodiff import Gradients
from ..module import Module, Param, ParamId, list_param_ids
from ..module.recompute import Change, TensorHolder
from ..module.records import abridged
from ..module.visitors import paths_by_id
from ..tensor import Backend, Tensor, dispatch, dtypes, tracing
from ..tensor.decorator import moved_to, on_base
from ..tensor.partial import Gradient, added, held, map_held, whole
from ..tensor.tracing import Function, Placeholder
from ..transaction import Transaction
from .collective import Collective, ReduceOperation, distributed
from .grads_record import GradientsParamsRecord, in_background
from .squares import joint_norm
from .visitor import GradientsParamsChangeDevice, GradientsParamsConverter, visit_all


def _predict_reduction(self: GradientsParams, *args: Any, **kwargs: Any) -> GradientsParams:
    self._by_id = unknown_gradients()._by_id
    return self


def unknown_gradients(*args: Any, **kwargs: Any) -> GradientsParams:
    """The prediction for an effect that returns gradients."""
    return GradientsParams._of(
        tracing.CaptureError(
            "these gradients exist only when the compiled function runs. Scale, add, partition or "
            "merge them, and pass them on to step; to read them, make them an argument"
        )
    )


def _effect_if_unknown(predict: Callable[..., Any]) -> Callable[[Function], Function]:
    """A trace computes with the gradients that it knows, and leaves the others to each replay."""

    def decorate(function: Function) -> Function:
        as_effect = tracing.effect(predict)(function)

        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            contents = [x._by_id for x in args if isinstance(x, GradientsParams)]
            is_unknown = any(isinstance(x, tracing.CaptureError) for x in contents)
            return (as_effect if is_unknown else function)(*args)

        return cast(Function, wrapper)

    return decorate


class GradientsParams(TensorHolder):
    """The gradient of each parameter, by id. `step` and `accumulate` consume it.

    `a + b`, `a - b`, `a * number` and `a / number` give new gradients in at least float32, and
    leave their operands as they are. A gradient that one side lacks counts as zero.

    They are on the device. Only those from `ruda.grad` stay on the module's tape.
    """

    _weight: float | None = None  # of the window whose mean they are
    _is_reduced = False
    __array_ufunc__ = None  # so that `numpy_number * grads` is left to this class

    def __init__(self) -> None:
        # Once the gradients are gone, this is the error that says why.
        self._by_id: dict[ParamId, Gradient] | Exception = {}

    @classmethod
    def _of(
        cls,
        by_id: dict[ParamId, Gradient] | Exception,
        weight: float | None = None,
        is_reduced: bool = False,
    ) -> GradientsParams:
        grads = object.__new__(cls)
        grads._by_id, grads._weight, grads._is_reduced = by_id, weight, is_reduced
        return grads

    def _derived(
        self, by_id: dict[ParamId, Gradient], other: GradientsParams | None = None
    ) -> GradientsParams:
        """Gradients that count across ranks as do these, from which they were computed."""
        other = self if other is None else other
        weight = other._weight if self._weight is None else self._weight
        return GradientsParams._of(by_id, weight, self._is_reduced and other._is_reduced)

    @property
    def _tensors(self) -> dict[ParamId, Gradient]:
        if isinstance(self._by_id, Exception):
            raise type(self._by_id)(*self._by_id.args)
        return self._by_id

    def _held(self) -> list[Tensor]:
        grads = () if isinstance(self._by_id, Exception) else self._by_id.values()
        return list(map(held, grads))

    def _with_held(self, change: Change) -> GradientsParams:
        if isinstance(self._by_id, Exception):
            return self
        return self._derived({id: map_held(change, x) for id, x in self._by_id.items()})

    def _consume(self, transaction: Transaction) -> None:
        transaction.add(setattr, self, "_by_id", CONSUMED)

    @staticmethod
    def from_grads(grads: Gradients, module: Module) -> GradientsParams:
        """The module's gradients from `loss.backward()`, which are consumed."""
        result = GradientsParams.from_module(grads, module)
        if result.is_empty() and any(param.is_trainable for _, param in module.named_params()):
            raise ValueError(
                f"from_grads: no parameter of this {type(module).__name__} has a gradient. "
                "Was the loss computed with this very module, and not with one from before a step? "
                "Under nested Autodiff, bring the loss to the module's backend with inner()."
            )
        grads._consume()
        return result

    @staticmethod
    def from_module(grads: Gradients, module: Module) -> GradientsParams:
        """Take only this module's share out of `grads`."""
        return _take(grads, module, None)

    @staticmethod
    def from_params(grads: Gradients, module: Module, params: Iterable[ParamId]) -> GradientsParams:
        """Take only the share of the given ids out of `grads`."""
        own, ids = set(list_param_ids(module)), list(params)
        if unknown := [str(id) for id in ids if id not in own]:
            raise ValueError(f"from_params: the module has no parameter {abridged(unknown)}")
        return _take(grads, module, set(ids))

    def get(self, id: ParamId) -> Tensor | None:
        """The gradient for `id`, or None. No step changes it."""
        grad = self._tensors.get(_checked_id("get", id))
        return None if grad is None else whole(grad)

    def remove(self, id: ParamId) -> Tensor | None:
        """Take the gradient for `id` out, or return None."""
        grad = self._tensors.pop(_checked_id("remove", id), None)
        return None if grad is None else whole(grad)

    def register(self, id: ParamId, value: Tensor) -> None:
        """Set the gradient for `id` to a private copy of `value`."""
        if not dtypes.is_float(dispatch.expect_tensor("register", value).dtype):
            raise TypeError(f"register: a gradient holds floats, not {value.dtype}")
        if not value.backend._level:
            value = value.backend.base._receive(on_base(value), value.dtype)
        self._tensors[_checked_id("register", id)] = value

    def len(self) -> int:
        """The number of gradients."""
        return len(self._tensors)

    __len__ = len

    def is_empty(self) -> bool:
        """Whether there are none."""
        return not self._tensors

    def __iter__(self) -> Iterator[ParamId]:
        return iter(list(self._tensors))

    def items(self) -> list[tuple[ParamId, Tensor]]:
        """Each id with its gradient."""
        return [(id, whole(grad)) for id, grad in self._tensors.items()]

    def map(self, function: Callable[[Tensor], Tensor]) -> GradientsParams:
        """New gradients: `function(grad)` for each, in the same shape.

        `function` always gets a whole tensor. Of its result, a sparse embedding's gradient keeps
        the rows that it had, and a sharded parameter's this rank's piece.
        """

        def mapped(grad: Gradient) -> Gradient:
            new = function(whole(grad))
            new = _like(grad, dispatch.expect_tensor("map: the function's result", new))
            if new.shape != grad.shape:
                raise ValueError(f"map: the function turned shape {grad.shape} into {new.shape}")
            if not dtypes.is_float(new.dtype):
                raise TypeError(f"map: a gradient holds floats, not {new.dtype}")
            return new if isinstance(grad, Tensor) else grad.same_part_of(new)

        return self._derived({id: mapped(grad) for id, grad in self._tensors.items()})

    def norm(self) -> Tensor:
        """The Euclidean norm of all gradients together, in at least float32. It does not overflow.

        Without any gradient there is no backend either, and it is NumPy's zero.
        """
        return joint_norm(self._tensors.values()) if self else cast(Tensor, np.float32(0))

    def partition(self, ids: Iterable[ParamId | Param]) -> tuple[GradientsParams, GradientsParams]:
        """The gradients of these ids or parameters, and the rest."""
        return self._split(
            [x.id if isinstance(x, Param) else _checked_id("partition", x) for x in ids]
        )

    @_effect_if_unknown(lambda *_: (unknown_gradients(), unknown_gradients()))
    def _split(self, ids: list[ParamId]) -> tuple[GradientsParams, GradientsParams]:
        wanted, items = set(ids), self._tensors.items()
        chosen = {id: grad for id, grad in items if id in wanted}
        return self._derived(chosen), self._derived({id: x for id, x in items if id not in wanted})

    def merge(self, other: GradientsParams) -> GradientsParams:
        """These gradients and those of `other`, which must be of other parameters."""
        if not isinstance(other, GradientsParams):
            raise TypeError(f"merge: expected GradientsParams, got {type(other).__name__}")
        return self._joined(other)

    @_effect_if_unknown(unknown_gradients)
    def _joined(self, other: GradientsParams) -> GradientsParams:
        if both := [str(id) for id in other._tensors if id in self._tensors]:
            raise ValueError(f"merge: both have gradients for {abridged(both)}; to add them, use +")
        return self._derived(self._tensors | other._tensors, other)

    @_effect_if_unknown(unknown_gradients)
    def __add__(self, other: GradientsParams) -> GradientsParams:
        if not isinstance(other, GradientsParams):
            return NotImplemented
        sums = dict(self._tensors)
        for id, grad in other._tensors.items():
            sums[id] = _sum("+", str(id), [sums[id], grad]) if id in sums else grad
        return self._derived(sums, other)

    def __radd__(self, other: int) -> GradientsParams:
        """For `sum`, which starts from 0."""
        return self + GradientsParams._of({}, None, True) if other == 0 else NotImplemented

    def __sub__(self, other: GradientsParams) -> GradientsParams:
        return self + -other if isinstance(other, GradientsParams) else NotImplemented

    def __neg__(self) -> GradientsParams:
        return self * -1.0

    @_effect_if_unknown(unknown_gradients)
    def __mul__(self, factor: float | Tensor) -> GradientsParams:
        if not isinstance(factor, numbers.Real | Placeholder | Tensor):
            return NotImplemented
        if isinstance(factor, Tensor) and factor.size != 1:
            raise ValueError(f"gradients are scaled by one number, not by shape {factor.shape}")

        def scaled(grad: Gradient) -> Gradient:
            grad = grad.astype(dtypes.working(grad.dtype))
            if not isinstance(factor, Tensor):
                return grad * factor
            own = moved_to(grad.backend.base, _like(grad, factor))
            return grad * own.astype(grad.dtype).reshape(())

        return self._derived({id: scaled(grad) for id, grad in self._tensors.items()})

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> GradientsParams:
        return self * (1 / divisor)

    def to_device(self, backend: Backend, module: Module) -> GradientsParams:
        """Move the gradients of the module's parameters, and return this object."""
        base = dispatch.place("to_device", backend).base
        visit_all(module, visitor := GradientsParamsChangeDevice(base, self._tensors))
        self._tensors.update(visitor.moved)
        return self

    @tracing.effect(_predict_reduction)
    def all_reduce(self, collective: Collective, op: ReduceOperation | str) -> GradientsParams:
        """Replace each gradient with its "sum" or "mean" over the ranks, and return this object.

        A gradient that a rank lacks counts as zero. Those from an accumulator's `mean` count by
        its weight, and half precision becomes float32. `step` does not reduce them again.
        """
        by_id = distributed().all_reduce(parts_of(self)[0]._tensors, self._weight, collective, op)
        if collective.size > 1:
            self._by_id, self._weight, self._is_reduced = by_id, None, True
        return self

    def to_record(self) -> GradientsParamsRecord:
        """A snapshot on the host."""
        return GradientsParamsRecord._of(self._tensors)

    try_to_record = to_record

    def to_record_async(self) -> Awaitable[GradientsParamsRecord]:
        """A snapshot as of this call. The copy to the host does not block the event loop."""
        return in_background(GradientsParamsRecord._of, dict(self._tensors))

    @staticmethod
    def from_record(record: Any, backend: Backend) -> GradientsParams:
        """The gradients of a record, on `backend`, in their recorded dtypes."""
        base = dispatch.place("from_record", backend).base
        return GradientsParams._of(GradientsParamsRecord.from_tree(record)._on(base))

    def __copy__(self) -> GradientsParams:
        # With a shared dict, a step would take the tensors for its own and write over them.
        other = GradientsParams()
        vars(other).update(vars(self), _by_id=dict(self._tensors))
        return other

    def __repr__(self) -> str:
        count = "consumed" if isinstance(self._by_id, Exception) else len(self._by_id)
        return f"GradientsParams({count})"


CONSUMED = RuntimeError(
    "these gradients were consumed by a step or an accumulator; compute new ones"
)


def _like(grad: Gradient, tensor: Tensor) -> Tensor:
    """`tensor` on the device, unless that would cut a derivative that `ruda.grad` has kept."""
    return tensor if grad.backend.depth or tensor.backend._level else on_base(tensor)


def _checked_id(name: str, id: ParamId) -> ParamId:
    if not isinstance(id, ParamId):
        raise TypeError(f"{name}: expected a ParamId such as param.id, got {type(id).__name__}")
    return id


def _take(grads: Gradients, module: Module, only: set[ParamId] | None) -> GradientsParams:
    if not isinstance(module, Module):
        raise TypeError(f"expected a Module, got {type(module).__name__}")
    if not isinstance(grads, Gradients):
        raise TypeError(f"expected the result of loss.backward(), got {type(grads).__name__}")
    if grads._is_partial:
        raise ValueError(
            "from_grads: the loss mixes tensors of Autodiff(Autodiff(...)) with tracked ones of "
            "the inner Autodiff, such as a derivative, whose share these gradients would lack. "
            "Use loss.inner().backward()"
        )
    visit_all(module, visitor := GradientsParamsConverter(grads, only))
    return GradientsParams._of(visitor.by_id)


def shape_error(name: str, path: str, value: Gradient, grad: Gradient) -> Exception | None:
    """Why `grad` cannot be the gradient of `value`. That of a half tensor may be float32."""
    if grad.shape != value.shape:
        return ValueError(f"{name}: {path} has shape {value.shape}, its gradient {grad.shape}")
    if grad.dtype not in (value.dtype, dtypes.working(value.dtype)):
        return TypeError(f"{name}: {path} has dtype {value.dtype}, its gradient {grad.dtype}")
    return None


def _sum(name: str, path: str, shares: Sequence[Gradient]) -> Gradient:
    """In at least float32, on the backend of the first."""
    total, *others = (x.astype(dtypes.working(x.dtype)) for x in shares)
    for share in others:
        if problem := shape_error(name, path, total, share):
            raise problem
        total = added(total, share)
    return total


def check_gradients(name: str, module: Module, grads: dict[ParamId, Gradient]) -> None:
    """Raise unless each gradient is of a parameter of the module, and fits it."""
    params = {param.id: (path, param) for path, param in module.named_params()}
    if unknown := [str(id) for id in grads if id not in params]:
        raise ValueError(
            f"{name}: this {type(module).__name__} has no parameter with the ids "
            f"{abridged(unknown)}. Are these another model's gradients? To take one module's "
            "share, use GradientsParams.from_module"
        )
    for id, grad in grads.items():
        if error := shape_error(name, params[id][0], params[id][1].value, grad):
            raise error


@dataclass(init=False, repr=False, eq=False)
class MultiGradientsParams:
    """The gradients of one module from several devices. They are summed, not averaged."""

    grads: list[GradientsParams]

    def __init__(self, grads: Sequence[GradientsParams] = ()) -> None:
        self.grads = list(grads)
        if not all(isinstance(part, GradientsParams) for part in self.grads):
            raise TypeError("MultiGradientsParams: expected a list of GradientsParams")

    def _shares(self, id: ParamId) -> list[Gradient]:
        """The gradients for `id`. The first is the owner's, counting from `id % n`."""
        start = id % max(len(self.grads), 1)
        shares = [part._tensors.get(id) for part in self.grads[start:] + self.grads[:start]]
        return [share for share in shares if share is not None]

    def remove(self, id: ParamId) -> tuple[Tensor, Backend] | None:
        """Take out the summed gradient for `id` with the backend that owns it, or return None."""
        shares = self._shares(_checked_id("remove", id))
        total = whole(_sum("step_multi", str(id), shares)) if shares else None
        for part in self.grads:
            part._tensors.pop(id, None)
        return None if total is None else (total, total.backend)


def parts_of(grads: GradientsParams | MultiGradientsParams) -> list[GradientsParams]:
    if not isinstance(grads, (GradientsParams, MultiGradientsParams)):
        raise TypeError(
            f"expected GradientsParams, got {type(grads).__name__}; "
            "use GradientsParams.from_grads(loss.backward(), model)"
        )
    parts = [grads] if isinstance(grads, GradientsParams) else grads.grads
    for by_id in [part._by_id for part in parts if type(part._by_id) is dict]:
        for id, grad in by_id.items():
            if grad.backend.depth:  # it is from `ruda.grad`, and its tape ends here
                by_id[id] = map_held(on_base, grad)
    return parts


def summed(parts: list[GradientsParams], module: Module) -> dict[ParamId, Gradient]:
    """One gradient for each id, with the parts left as they are."""
    if len(parts) == 1:
        return parts[0]._tensors
    multi, paths = MultiGradientsParams(parts), paths_by_id(module)
    ids = dict.fromkeys(id for part in parts for id in part)
    return {id: _sum("step_multi", paths.get(id, [str(id)])[0], multi._shares(id)) for id in ids}


def consume_traced(grads: GradientsParams | MultiGradientsParams) -> None:
    """Leave a trace's gradients as the effect that takes them will leave the real ones."""
    for part in parts_of(grads):
        part._by_id = CONSUMED
