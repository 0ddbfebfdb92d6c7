"""`donate=True`, which is Rust's move: a step consumes the parameters that it updates."""

from collections.abc import Mapping
from sys import getrefcount
from typing import Any

from ...module import Module, ModuleMapper, Param, ParamId
from ...module.param import donated
from ...module.visitors import params_of, transform
from ...tensor.references import ONE_HOLDER
from ...transaction import Transaction
from ..base import M


def private_weights(module: Module, states: Mapping[ParamId, Any]) -> set[ParamId]:
    """The parameters whose memory nobody can see once they are consumed."""
    return {x.id for x in params_of(module) if _is_private(x, states.get(x.id))}


def _is_private(param: Param, state: Any) -> bool:
    holder: Any = param
    while type(holder) is Param or holder.backend.depth:
        # The optimizer remembers the last step's result, with and without its decorators.
        remembered = state and sum(
            holder._value is x for x in (state.last_tensor, state.last_value)
        )
        if getrefcount(holder._value) != ONE_HOLDER + (remembered or 0):
            return False
        holder = holder._value
    return bool(holder.backend._is_private(holder))


def consume(module: Module, result: Module, transaction: Transaction) -> None:
    """Take their values from the parameters that the step's `result` does not share."""
    kept = set(map(id, params_of(result)))
    for param in params_of(module):
        if id(param) not in kept:
            transaction.add(
                setattr, param, "_value", donated(param._value.shape, param._value.dtype)
            )


class _OwnParams(ModuleMapper):
    def map_float(self, param: Param) -> Param:
        return param._with_id(param.id)


def kept(module: M) -> M:
    """A copy with running state of its own, and with parameters that no step consumes."""
    result: M = transform(module, _OwnParams())
    return result
