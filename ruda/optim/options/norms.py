"""The stage of a step that measures the gradients: their norm, the guard, and clip scales."""

import functools
import math
from collections.abc import Callable, Sequence

from ...module import Module, ModuleVisitor, Param, ParamId
from ...module.records import abridged
from ...module.visitors import visit
from ...tensor import Backend, Tensor, concat
from ...tensor.decorator import moved_to
from ...tensor.dtypes import FLOAT64, DType
from ...tensor.partial import Gradient, whole
from ..squares import roots, square_sums
from .groups import Groups, ResolvedGroup


class NonFiniteError(FloatingPointError):
    """A gradient held NaN or an infinity. Nothing was changed."""


class StepReport:
    """Whether the step was `skipped` for non-finite gradients, and its learning rate `lr`."""

    __slots__ = ("_norm", "lr", "skipped")

    def __init__(self, skipped: bool, lr: float, norm: Tensor | None) -> None:
        self.skipped, self.lr, self._norm = skipped, lr, norm

    @property
    def grad_norm(self) -> float | None:
        """The norm of all gradients, unscaled and before clipping.

        It costs a pass over them, so it is None unless the optimizer clips by norm, has a guard
        or was made with `report_norm=True`.
        """
        return None if self._norm is None else float(self._norm)

    def __repr__(self) -> str:
        return f"StepReport(skipped={self.skipped}, lr={self.lr}, grad_norm={self.grad_norm})"


class GradientScale:
    """What gradients are multiplied by: `unscale`, and then a clip scale for each."""

    def __init__(self, unscale: float) -> None:
        self.unscale = unscale
        self.norm: Tensor | None = None  # of all gradients, if they were measured
        self._clip_scales: dict[tuple[ParamId, ...], Tensor] = {}

    def clip_scales(self, ids: Sequence[ParamId], backend: Backend) -> Tensor:
        """One float64 for each id. Mostly they were measured together, and nothing is computed."""
        if (scales := self._clip_scales.get(tuple(ids))) is not None:
            return scales
        joined, places = self._joined
        return moved_to(backend, joined[[places[id] for id in ids]])

    @functools.cached_property
    def _joined(self) -> tuple[Tensor, dict[ParamId, int]]:
        parts, ids = list(self._clip_scales.values()), [id for x in self._clip_scales for id in x]
        joined = concat([moved_to(parts[0].backend, part) for part in parts])
        return joined, {id: at for at, id in enumerate(ids)}

    def measure(self, module: Module, grads: dict[ParamId, Gradient], groups: Groups) -> None:
        """Read the contiguous `grads` once. The results stay on the device."""
        visit(module, sorter := _BatchSorter(grads, groups))
        if not sorter.batches:
            return
        batches = {kind: list(by_id.values()) for kind, by_id in sorter.batches.items()}
        backend = next(iter(batches.values()))[0].backend
        sums = [moved_to(backend, x) for batch in batches.values() for x in square_sums(batch)]
        plan = _norm_plan(backend, tuple([kind[:2] for kind in batches]))
        self.norm, *scales = plan(self.unscale, *sums)
        for kind, scale in zip([kind for kind in batches if kind[0].clips_by_norm], scales):
            self._clip_scales[tuple(sorter.batches[kind])] = moved_to(
                batches[kind][0].backend, scale
            )

    def guard_skips(
        self, guard: str | None, module: Module, grads: dict[ParamId, Gradient]
    ) -> bool:
        """Whether the guard skips this step. The guard "raise" raises instead."""
        if guard is None or self.norm is None or math.isfinite(self.norm):
            return False
        if guard == "raise":
            found = [(path, grads.get(x.id)) for path, x in module.named_params() if x.is_trainable]
            paths = [path for path, x in found if x is not None and not whole(x).isfinite().all()]
            raise NonFiniteError(f"step: non-finite gradients in {abridged(paths)}")
        return True


class _BatchSorter(ModuleVisitor):
    """Sorts the gradients of trainable parameters by group, dtype, backend and kind."""

    def __init__(self, grads: dict[ParamId, Gradient], groups: Groups) -> None:
        self.grads, self.groups = grads, groups.by_id
        self.batches: dict[tuple[ResolvedGroup, DType, int, type], dict[ParamId, Gradient]] = {}

    def visit_float(self, param: Param) -> None:
        grad = self.grads.get(param._id)
        if grad is not None and param._mapper.is_trainable:
            kind = self.groups[param._id], grad.dtype, id(grad.backend), type(grad)
            self.batches.setdefault(kind, {})[param._id] = grad


@functools.lru_cache(maxsize=64)
def _norm_plan(
    backend: Backend, batches: tuple[tuple[ResolvedGroup, DType], ...]
) -> Callable[..., Sequence[Tensor]]:
    """From the batches' sums of squares to the whole norm and the clip scales, in one call."""

    def joint_norm(norms: list[Tensor]) -> Tensor:
        joined = norms[0] if len(norms) == 1 else concat(norms)
        can_overflow = any(dtype == FLOAT64 for _, dtype in batches)
        return joined.norm() if can_overflow else (joined * joined).sum().sqrt()

    def function(unscale: float, *sums: Tensor) -> list[Tensor]:
        rest, norms = iter(sums), []
        # A global norm spans the groups that share the optimizer's clipping, or else one group.
        scopes = [group if group.has_own_clipping else None for group, _ in batches]
        for _, dtype in batches:
            norms.append(roots(next(rest), next(rest) if dtype == FLOAT64 else None) * unscale)
        joint = {x: joint_norm([n for n, s in zip(norms, scopes) if s is x]) for x in scopes}
        results = [joint_norm(norms)]
        for (group, _), scope, norm in zip(batches, scopes, norms):
            if group.clipping is not None and group.clips_by_norm:
                scale = group.clipping._scale(
                    norm if group.clipping.kind == "norm" else joint[scope]
                )
                results.append(scale.broadcast_to(norm.shape))
        return results

    return backend._fuse(function)
