"""The two kinds of state in a module: `Param` is trained, and `RunningState` is not."""

from __future__ import annotations

import base64
import functools
import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, cast

from ..tensor import Backend, Tensor, dispatch, ops
from ..tensor.decorator import on_base
from ..tensor.dtypes import DType, is_float
from ..tensor.interop import is_tracked
from ..tensor.partial import Gradient
from ..tensor.shapes import Shape
from ..tensor.tracing import Function, LoopScope, current, refused_in_scan
from . import lazy


class ParamId(int):
    """64 random bits that name a parameter through every step, move and save.

    They do not come from the random stream, so two models built from one seed never collide.
    """

    __slots__ = ()

    def __new__(cls, value: int | None = None) -> ParamId:
        if value is not None and not 0 <= value < 2**64:
            raise ValueError(f"ParamId: {value} does not fit 64 bits")
        return super().__new__(cls, secrets.randbits(64) if value is None else value)

    @staticmethod
    def parse(text: str) -> ParamId:
        """The id that `str` printed as `text`."""
        try:
            data = base64.b32hexdecode(text.upper() + "===")
        except (ValueError, AttributeError):
            data = b""
        if len(data) != 8:
            raise ValueError(f"ParamId: {text!r} is not 13 base32hex digits")
        return ParamId(int.from_bytes(data, "little"))

    def __str__(self) -> str:
        return base64.b32hexencode(self.to_bytes(8, "little")).decode().rstrip("=").lower()

    def __repr__(self) -> str:
        return f"ParamId({self})"


class ParamMapper(NamedTuple):
    """All of a parameter besides its id and value."""

    load: Callable[[Tensor], Tensor] | None = None
    save: Callable[[Tensor], Tensor] | None = None
    is_trainable: bool = True
    collective: Any = None  # the ranks across which `step` averages its gradient
    is_lowered: bool = False  # valid() took it off an Autodiff backend
    cut: Any = None  # the `distributed.pieces.Cut` of a sharded parameter, which stores one piece
    stays_frozen: bool = False  # even under require_grad(), as the scales of a quantized weight do


class _Donated:
    """Takes the place of the value of a parameter that a step has consumed."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)

    def __getattr__(self, name: str) -> NoReturn:
        self.refuse()

    @staticmethod
    def refuse() -> NoReturn:
        raise RuntimeError(
            "this module was consumed by a step with donate=True; use the module that step "
            "returned. To keep weights, take clone(), valid() or into_record() before the step"
        )


donated = functools.lru_cache(maxsize=1024)(_Donated)


def _stays_lazy(method: Function) -> Function:
    """For a method that gives a parameter of the same shape. If the value has not been computed
    yet, the method runs on a sample now, and on the value when that is first used."""

    @functools.wraps(method)
    def wrapper(self: Param, *args: Any) -> Any:
        recipe = lazy.recipe_of(tensor := self._value)
        if recipe is None or not lazy.can_wait(tensor.backend):
            return method(self, *args)
        like = method(sample := make_param(self._id, recipe.sample, self._mapper), *args)
        if like._value is not recipe.sample:
            own = make_param(self._id, tensor, self._mapper)  # which no step can consume
            tensor = lazy.later(
                lambda: method(own, *args)._stored, tensor.shape, like._value, recipe.depth + 1
            )
        return self if like is sample else make_param(like._id, tensor, like._mapper)

    return cast(Function, wrapper)


class Param:
    """A tensor with an identity. It is trainable if it holds floats, and it never changes.

    `Param(tensor)` is a new leaf: no gradient flows back to what `tensor` was computed from. For
    that, use `Module.with_values`.
    """

    __slots__ = ("_id", "_mapper", "_value")
    _id: ParamId
    _value: Tensor
    _mapper: ParamMapper

    def __new__(cls, tensor: Tensor) -> Param:
        return Param.from_mapped_value(ParamId(), tensor, ParamMapper())

    @staticmethod
    def from_mapped_value(id: ParamId, tensor: Tensor, mapper: ParamMapper) -> Param:
        """The inverse of `consume`. The value is cut from any tape that computed it."""
        backend = dispatch.expect_tensor("Param", tensor).backend
        if mapper.cut is None:
            return new_leaf(id, backend._at_hand(tensor), mapper)
        cut = mapper.cut.with_shape(tensor.shape)
        return new_leaf(id, cut.to_store(tensor), mapper._replace(cut=cut))

    @property
    def id(self) -> ParamId:
        """The identity under which gradients and optimizer state are kept."""
        return self._id

    @property
    def value(self) -> Tensor:
        """The tensor to compute with."""
        tensor = self._value
        if current.capture is None and self._mapper.cut is None and type(tensor) is Tensor:
            return tensor
        return self._stored if self._mapper.cut is None else self._mapper.cut.deferred(self._stored)

    @property
    def _stored(self) -> Tensor:
        """The value, or of a sharded parameter this rank's piece. The tape ends here."""
        if type(self._value) is not Tensor and type(lazy.computed(self._value)) is not Tensor:
            _Donated.refuse()
        if current.capture is not None:
            current.capture.check_owned(self._value, "Param")
        return self._value

    @property
    def _form(self) -> Tensor:
        """`value`, to read only its shape, dtype and backend. First weights are not drawn."""
        return self._value if type(self._value) is lazy.LazyTensor else self.value

    @property
    def _shape(self) -> Shape:
        shape: Shape = (self._value if self._mapper.cut is None else self._mapper.cut).shape
        return shape

    @property
    def is_trainable(self) -> bool:
        """False if it is frozen or holds no floats. `valid()` does not change this."""
        return self._mapper.is_trainable and self._value.dtype.kind in "fV"

    @property
    def is_distributed(self) -> bool:
        """Whether `step` averages its gradient across ranks."""
        return self._mapper.collective is not None

    def consume(self) -> tuple[ParamId, Tensor, ParamMapper]:
        """The id, the value, and the flags and mappers."""
        return self._id, self.value, self._mapper

    def map(self, function: Callable[[Tensor], Tensor]) -> Param:
        """The parameter with the value `function(value)`, and the same id, flags and mappers.

        A new value is a new leaf. `Module.with_values` keeps its tape instead.
        """
        tensor = function(value := self.value)
        return self if tensor is value else Param.from_mapped_value(self._id, tensor, self._mapper)

    def _with_stored(self, values: Tensor) -> Param:
        """With other values in place of `_stored`, on its backend and in its dtype."""
        old = self._value if type(self._value) is lazy.LazyTensor else self._stored
        return new_leaf(self._id, values._move(old.backend, old.dtype), self._mapper)

    def no_grad(self) -> Param:
        """The parameter, frozen."""
        return self._with_trainable(False)

    def require_grad(self) -> Param:
        """The parameter, unfrozen, unless it is a part of a quantized weight."""
        return self._with_trainable(not self._mapper.stays_frozen)

    @_stays_lazy
    def _with_trainable(self, flag: bool) -> Param:
        # A frozen parameter is tracked only if `with_values` gave it a tape.
        if flag == self._mapper.is_trainable and (flag or not is_tracked(self._value)):
            return self
        mapper = self._mapper._replace(is_trainable=flag)
        return (linked if flag else new_leaf)(self._id, self._stored, mapper)

    def set_distributed(self, collective: Any) -> Param:
        """The parameter, marked so that `step` averages its gradient over `collective`.

        None removes the mark. `ruda.distributed.replicate` also makes the ranks' values equal.
        """
        if collective is not None and not hasattr(collective, "all_gather_object"):
            raise TypeError(f"set_distributed: expected a collective or None, got {collective!r}")
        mapper = self._mapper._replace(collective=collective, cut=None)
        if self._mapper.cut is not None:  # its pieces mean nothing on other ranks
            return Param.from_mapped_value(self._id, self.value, mapper)
        return make_param(self._id, self._value, mapper)

    def load_mapper(self, function: Callable[[Tensor], Tensor]) -> Param:
        """The parameter with a function that turns a recorded tensor into its value."""
        return make_param(self._id, self._value, self._mapper._replace(load=function))

    def save_mapper(self, function: Callable[[Tensor], Tensor]) -> Param:
        """The parameter with a function that turns its value into the tensor to record."""
        return make_param(self._id, self._value, self._mapper._replace(save=function))

    @_stays_lazy
    def _with_id(self, id: ParamId) -> Param:
        return new_leaf(id, self._stored, self._mapper)

    @_stays_lazy
    def _moved(self, backend: Backend, keep_link: bool) -> Param:
        tensor, mapper = self._stored.to_device(backend), self._mapper._replace(is_lowered=False)
        return (linked if keep_link else new_leaf)(self._id, tensor, mapper)

    @_stays_lazy
    def _astype(self, dtype: DType) -> Param:
        tensor = self._stored
        return linked(
            self._id, tensor.astype(dtype) if is_float(tensor.dtype) else tensor, self._mapper
        )

    def _with_value(self, path: str, tensor: Tensor) -> Param:
        name, old, shape = f"with_values: {path}", lazy.computed(self._value), self._shape
        if dispatch.expect_tensor(name, tensor).shape != shape:
            raise ValueError(f"{name} has shape {shape}, but its new value has {tensor.shape}")
        if tensor.dtype != old.dtype:
            raise TypeError(
                f"{name} has dtype {old.dtype}, but its new value has {tensor.dtype}; "
                "convert it with astype"
            )
        backend, (_, tensor) = dispatch.unify(name, (old, tensor.backend._at_hand(tensor)))
        is_lowered = self._mapper.is_lowered and backend.tapes == old.backend.tapes
        # A node of its own keeps its gradient apart from that of the tensor's other uses.
        own = tensor._apply(ops.RESHAPE, shape=tensor.shape)
        return linked(self._id, own, self._mapper._replace(is_lowered=is_lowered, cut=None))

    def _at_hand(self) -> Param:
        """With its whole value in memory, through which gradients still reach a piece."""
        value = self.value
        return make_param(self._id, value.backend._at_hand(value), self._mapper._replace(cut=None))

    @_stays_lazy
    def _lowered(self) -> Param:
        backend = self._value.backend
        if self._mapper.is_lowered or not (backend.is_autodiff or backend._level):
            return self
        mapper = self._mapper._replace(is_lowered=True)
        return make_param(self._id, self._stored.inner().detach(), mapper)

    @_stays_lazy
    def _raised(self) -> Param:
        if self._value.backend.is_autodiff and not self._mapper.is_lowered:
            return self
        mapper = self._mapper._replace(is_lowered=False)
        return linked(self._id, Tensor.from_inner(self._stored), mapper)

    def __repr__(self) -> str:
        frozen = "" if self.is_trainable else ", frozen"
        return f"Param({self._shape}, {self._value.dtype}, id={self._id}{frozen})"

    def __hash__(self) -> int:
        return hash(self._id)  # so that a set of them has the same order in every trace

    def __reduce__(self) -> tuple[Any, ...]:
        return Param.from_mapped_value, (self._id, self.value, self._mapper)

    def __deepcopy__(self, memo: Any) -> Param:
        return self._with_id(ParamId())


_new = object.__new__


def make_param(id: ParamId, tensor: Tensor, mapper: ParamMapper) -> Param:
    param = _new(Param)
    param._id, param._value, param._mapper = id, tensor, mapper
    return param


def new_leaf(id: ParamId, stored: Tensor, mapper: ParamMapper) -> Param:
    """A parameter that stores this tensor, cut from any tape that computed it."""
    if stored.backend.tapes:
        learns = mapper.is_trainable and is_float(stored.dtype) and not stored.backend._level
        stored = stored.backend._leaf(on_base(stored)) if learns else stored.detach()
    return make_param(id, stored, mapper)


def lazy_param(
    compute: Callable[[], Tensor], shape: Shape, backend: Backend, dtype: DType | None = None
) -> Param:
    """`Param(compute())` for a pure function, which the first use calls. By default it gives the
    backend's floats."""
    sample = Param(Tensor([0.0], backend, dtype))
    tensor = lazy.later(lambda: Param(compute())._value, shape, sample._value)
    return make_param(sample._id, tensor, sample._mapper)


@_stays_lazy
def map_lazily(param: Param, function: Callable[[Tensor], Tensor]) -> Param:
    """`param.map` with a pure function that keeps the shape, and also takes a single element."""
    return param.map(function)


def held_by(leaf: Param | RunningState) -> Gradient:
    """The values on the device. Those of a sharded parameter are this rank's `Piece`."""
    if isinstance(leaf, RunningState):
        return on_base(leaf.value)
    values, cut = on_base(leaf._stored), leaf._mapper.cut
    return values if cut is None else cut.holding(values)


def linked(id: ParamId, tensor: Tensor, mapper: ParamMapper) -> Param:
    """A parameter whose gradient flows on to what `tensor` was computed from, on every tape."""
    if tensor.backend._level:
        return make_param(id, tensor, mapper)
    if not is_tracked(tensor):
        return new_leaf(id, tensor, mapper)
    return make_param(id, tensor.require_grad() if mapper.is_trainable else tensor, mapper)


class RunningState:
    """State that `forward` updates and no optimizer trains, such as a batch norm's statistics.

    An update is pending until the next `step`, which hands it to the new module and takes it back
    from the old one. So a module that you kept still has its own statistics.
    """

    __slots__ = ("_base", "_id", "_pending")
    _mapper = None  # unlike a `Param`, it has no flags

    def __init__(self, tensor: Tensor) -> None:
        self._id, self._base = ParamId(), dispatch.expect_tensor("RunningState", tensor).detach()
        self._pending: Tensor | None = None

    @property
    def id(self) -> ParamId:
        """The identity under which it is recorded."""
        return self._id

    @property
    def _value(self) -> Tensor:
        return self._base if self._pending is None else self._pending

    @property
    def value(self) -> Tensor:
        """The latest value."""
        if current.capture is not None:
            current.capture.check_owned(self._base, "RunningState")
        return self._value

    def update(self, tensor: Tensor) -> None:
        """Set the value. It keeps its shape, dtype and backend, and gets no gradient."""
        if isinstance(current.capture, LoopScope):
            raise refused_in_scan("update running statistics, as a BatchNorm in training does")
        for level in current.levels:
            level.note_effect()
        old = self.value
        if dispatch.expect_tensor("RunningState.update", tensor).shape != old.shape:
            raise ValueError(f"RunningState.update: shape {tensor.shape} is not {old.shape}")
        new = tensor.detach()._move(old.backend, old.dtype)
        if new.backend._level and new.backend != old.backend:
            raise ValueError(
                "vmap: each example would give one RunningState another value, as a BatchNorm in "
                "training does. Use with_training(False), or a norm without statistics"
            )
        self._pending = new

    def map(self, function: Callable[[Tensor], Tensor]) -> RunningState:
        """A state of its own with the value `function(value)`, and the same id."""
        return RunningState._of(self._id, function(self.value))

    def _with_stored(self, values: Tensor) -> RunningState:
        return RunningState._of(self._id, values)

    def _copy(self) -> RunningState:
        """A state of its own with the same id and value, and the same update pending."""
        state = object.__new__(RunningState)
        state._id, state._base, state._pending = self._id, self._base, self._pending
        return state

    def _with_id(self, id: ParamId) -> RunningState:
        return RunningState._of(id, self.value)

    @staticmethod
    def _of(id: ParamId, tensor: Tensor) -> RunningState:
        state = object.__new__(RunningState)
        state._id, state._pending = id, None
        state._base = dispatch.expect_tensor("RunningState", tensor).detach()
        return state

    def __repr__(self) -> str:
        return f"RunningState({self._base.shape}, {self._base.dtype}, id={self._id})"

    def __deepcopy__(self, memo: Any) -> RunningState:
        return self._with_id(ParamId())
