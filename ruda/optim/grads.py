"""Gradients by parameter id."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..autodiff import Gradients
from ..module import Module, ParamId, list_param_ids
from ..module.records import abridged
from ..module.visitors import paths_by_id
from ..tensor import Backend, Tensor, dispatch, dtypes, tracing
from ..tensor.decorator import on_base
from ..transaction import Transaction
from .collective import Collective, ReduceOperation, distributed
from .grads_record import GradientsParamsRecord, in_background
from .visitor import GradientsParamsChangeDevice, GradientsParamsConverter, visit_all


def _predict_reduction(self: GradientsParams, *args: Any, **kwargs: Any) -> GradientsParams:
    self._by_id = unknown_gradients()._by_id
    return self


class GradientsParams:
    """The gradient of each parameter, by id. `step` and `accumulate` consume it."""

    _weight: float | None = None  # of the window whose mean they are
    _is_reduced = False

    def __init__(self) -> None:
        # Once the gradients are gone, this is the error that says why.
        self._by_id: dict[ParamId, Tensor] | Exception = {}

    @staticmethod
    def _of(by_id: dict[ParamId, Tensor] | Exception) -> GradientsParams:
        grads = object.__new__(GradientsParams)
        grads._by_id = by_id
        return grads

    @property
    def _tensors(self) -> dict[ParamId, Tensor]:
        if isinstance(self._by_id, Exception):
            raise type(self._by_id)(*self._by_id.args)
        return self._by_id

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
        return self._tensors.get(_checked_id("get", id))

    def remove(self, id: ParamId) -> Tensor | None:
        """Take the gradient for `id` out, or return None."""
        if type(id) is ParamId and type(self._by_id) is dict:  # once for each parameter of a step
            return self._by_id.pop(id, None)
        return self._tensors.pop(_checked_id("remove", id), None)

    def register(self, id: ParamId, value: Tensor) -> None:
        """Set the gradient for `id` to a private copy of `value`."""
        value = on_base(dispatch.expect_tensor("register", value))
        if not dtypes.is_float(value.dtype):
            raise TypeError(f"register: a gradient holds floats, not {value.dtype}")
        self._tensors[_checked_id("register", id)] = value.backend._receive(value, value.dtype)

    def len(self) -> int:
        """The number of gradients."""
        return len(self._tensors)

    __len__ = len

    def is_empty(self) -> bool:
        """Whether there are none."""
        return not self._tensors

    def __iter__(self) -> Iterator[ParamId]:
        return iter(list(self._tensors))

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
        by_id = distributed().all_reduce(self._tensors, self._weight, collective, op)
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
        arrays = GradientsParamsRecord.from_tree(record)
        return GradientsParams._of({id: Tensor(x, base, x.dtype) for id, x in arrays.items()})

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


def unknown_gradients(*args: Any, **kwargs: Any) -> GradientsParams:
    """The prediction for an effect that returns gradients."""
    reason = "these gradients exist only when the compiled function runs; pass them on to step"
    return GradientsParams._of(tracing.CaptureError(reason))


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


def shape_error(name: str, path: str, value: Tensor, grad: Tensor) -> Exception | None:
    """Why `grad` cannot be the gradient of `value`. That of a half tensor may be float32."""
    if grad.shape != value.shape:
        return ValueError(f"{name}: {path} has shape {value.shape}, its gradient {grad.shape}")
    if grad.dtype not in (value.dtype, dtypes.working(value.dtype)):
        return TypeError(f"{name}: {path} has dtype {value.dtype}, its gradient {grad.dtype}")
    return None


def check_gradients(name: str, module: Module, grads: dict[ParamId, Tensor]) -> None:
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

    def _shares(self, id: ParamId) -> list[Tensor]:
        """The gradients for `id`. The first is the owner's, counting from `id % n`."""
        start = id % max(len(self.grads), 1)
        shares = [part.get(id) for part in self.grads[start:] + self.grads[:start]]
        return [share for share in shares if share is not None]

    def _sum(self, id: ParamId, path: str) -> Tensor | None:
        found = [x.astype(dtypes.working(x.dtype)) for x in self._shares(id)]
        for share in found[1:]:
            if problem := shape_error("step_multi", path, found[0], share):
                raise problem
            found[0] = found[0] + share._move(found[0].backend, share.dtype)
        return found[0] if found else None

    def remove(self, id: ParamId) -> tuple[Tensor, Backend] | None:
        """Take out the summed gradient for `id` with the backend that owns it, or return None."""
        total = self._sum(id, str(id))
        for part in self.grads:
            part.remove(id)
        return None if total is None else (total, total.backend)


def parts_of(grads: GradientsParams | MultiGradientsParams) -> list[GradientsParams]:
    if not isinstance(grads, (GradientsParams, MultiGradientsParams)):
        raise TypeError(
            f"expected GradientsParams, got {type(grads).__name__}; "
            "use GradientsParams.from_grads(loss.backward(), model)"
        )
    return [grads] if isinstance(grads, GradientsParams) else grads.grads


def summed(parts: list[GradientsParams], module: Module) -> dict[ParamId, Tensor]:
    """One gradient for each id, with the parts left as they are."""
    if len(parts) == 1:
        return parts[0]._tensors
    multi, paths = MultiGradientsParams(parts), paths_by_id(module)
    ids = dict.fromkeys(id for part in parts for id in part)
    sums = {id: multi._sum(id, paths[id][0] if id in paths else str(id)) for id in ids}
    return {id: total for id, total in sums.items() if total is not None}


def consume_traced(grads: GradientsParams | MultiGradientsParams) -> None:
    """Leave a trace's gradients as the effect that takes them will leave the real ones."""
    for part in parts_of(grads):
        part._by_id = CONSUMED
