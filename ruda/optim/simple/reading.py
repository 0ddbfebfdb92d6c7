"""What a user reads of an optimizer's state: a parameter's own, and the weights to evaluate."""

from typing import Any

from ... import trees
from ...module import Module, ModuleMapper, Param
from ...module.param import held_by
from ...module.visitors import transform
from ...tensor import Tensor, dtypes, tracing
from ...tensor.decorator import on_base
from ...tensor.partial import whole
from ..base import M, map_tensors
from ..options.donation import kept
from ..options.groups import Groups
from ..options.small_state import is_buffer, widened
from .record import untagged
from .restore import example_state, private_copy
from .state import OptimizerState


def state(optim: Any, param: Param) -> Any:
    if not isinstance(param, Param):
        raise TypeError(f"state: expected a Param such as model.weight, got {type(param).__name__}")
    if tracing.current.capture is not None:
        return _traced_state(optim, optim._groups, param)
    return _state_of(optim._states, param)


def _state_of(states: OptimizerState, param: Param) -> Any:
    """A copy of the state as the rule takes it, or None."""
    if param.id in states.live:
        state = states.whole(states.live[param.id])
        return map_tensors(lambda x: private_copy(x, x.backend, x.dtype), state)
    if param.id not in states.waiting:
        return None
    value = held_by(param)
    state = untagged(states.waiting[param.id].into_state(value.backend))[0]
    if not isinstance(state, dict):
        return state
    working = dtypes.working(value.dtype)
    return {name: widened(x, working) if _is_small(x) else x for name, x in state.items()}


def _is_small(x: Any) -> bool:
    return is_buffer(x) and (isinstance(x, dict) or x.dtype.name == "bfloat16")


def _traced_state(optim: Any, groups: Groups, param: Param) -> Any:
    """Stand-ins for what each replay of a compiled function finds."""
    possible = [groups.by_id[param.id]] if param.id in groups.by_id else groups.resolved
    if len({(group.rule_name, group.state_names) for group in possible}) > 1:
        raise tracing.CaptureError(
            "state: which group's rule a parameter has is known only after a step; "
            "take the first step outside the compiled function"
        )
    example = tracing.inlined(example_state, (possible[0], held_by(param)), {}) or {"time": 0}
    changing = list(filter(_changes, trees.leaves(example)))
    found = iter(
        _read_state(optim, param, repr(list(map(_form, trees.leaves(example)))), *changing)
    )
    return trees.map_leaves(lambda x: next(found) if _changes(x) else x, example)


def _changes(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or type(leaf) in (int, float)


def _form(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype.name
    return "a number" if _changes(leaf) else leaf


def _predict_state(optim: Any, param: Param, form: str, *examples: Any) -> tuple[Any, ...]:
    return tuple(x if isinstance(x, Tensor) else tracing.a_float() for x in examples)


@tracing.effect(_predict_state)
def _read_state(optim: Any, param: Param, form: str, *examples: Any) -> tuple[Any, ...]:
    leaves = trees.leaves(optim.state(param))
    if repr(list(map(_form, leaves))) != form:
        raise tracing.CaptureError(
            "state: the parameter has no state yet, or none like that of its first step. In a "
            "compiled function read it after the step, or else read it outside"
        )
    return tuple(x if isinstance(x, Tensor) else float(x) for x in leaves if _changes(x))


def for_evaluation(states: OptimizerState, groups: Groups, module: M) -> M:
    if groups.have_evaluation_weights:
        module = transform(module, _EvaluationWeights(states, groups.following(module), module))
    return kept(module)


class _EvaluationWeights(ModuleMapper):
    def __init__(self, states: OptimizerState, groups: Groups, module: Module) -> None:
        self.states, self.groups = states, groups
        known = states.live.keys() | states.waiting.keys()
        if known and known.isdisjoint(groups.by_id):
            raise ValueError(
                f"eval_module: the optimizer has state for no parameter of this "
                f"{type(module).__name__}; give the module that its last step returned"
            )

    def map_float(self, param: Param) -> Param:
        group = self.groups.by_id[param.id]
        if not group.has_evaluation_weights or not (state := _state_of(self.states, param)):
            return param
        trained = whole(held_by(param))
        weights = group.inner._for_evaluation(trained.astype(dtypes.working(trained.dtype)), state)
        return param.map(lambda old: on_base(weights)._move(old.backend, old.dtype))
