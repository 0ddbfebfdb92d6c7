"""Adam in the eigenvectors of Shampoo's preconditioner."""

import string
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from ... import linalg
from ...settings import Checked, Count, Decay, Flag, NotNegative, Positive, Range, Whole
from ...tensor import Tensor, einsum
from ...tensor.functions import in_c_order
from ...tensor.shapes import Shape
from ..simple.base import SimpleOptimizer
from .terms import average

# A square matrix for each preconditioned axis. Records need the keys to be strings.
Matrices: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Soap(SimpleOptimizer, Checked):
    """Vyas et al., 2024, with decoupled decay. For a matrix, with g' = Q_Lᵀ·g·Q_R:

    m = β₁m + (1-β₁)g;  v = β₂v + (1-β₂)g'²;  p -= lr·(Q_L·m̂'/(√v̂ + ε)·Q_Rᵀ + weight_decay·p);
    L = βL + (1-β)g·gᵀ;  R = βR + (1-β)gᵀ·g, where β is `shampoo_beta`, or else β₂.

    Q_L and Q_R start as the eigenvectors of L and R. Every `precondition_frequency` steps they
    follow them by one power iteration. The first step only finds them, and leaves p as it is.

    A tensor of any rank has such a pair for each axis of at most `max_precond_dim` elements.
    A vector has one only with `precondition_1d`.
    """

    beta_1: Decay = 0.95
    beta_2: Decay = 0.95
    shampoo_beta: Annotated[float | None, Range("in [0, 1)", lambda x: 0 <= x < 1)] = None
    epsilon: Positive = 1e-8
    weight_decay: NotNegative = 0.0
    precondition_frequency: Count = 10
    max_precond_dim: Whole = 10_000
    precondition_1d: Flag = False

    def step(self, lr: float, tensor: Tensor, grad: Tensor, state: Any) -> tuple[Tensor, Any]:
        axes = self._preconditioned_axes(tensor.shape)
        decay = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta
        if state is None:
            statistics = {axis: _gram(grad, axis) * (1 - decay) for axis in axes}
            bases = {axis: linalg.eigh(x).eigenvectors.flip(1) for axis, x in statistics.items()}
            return tensor, _state(0, grad.zeros_like(), grad.zeros_like(), statistics, bases)
        time, bases = state["time"] + 1, state["bases"]
        if set(bases) != set(axes):
            raise ValueError(
                f"Soap: the state preconditions axes [{', '.join(bases)}], but these settings ask "
                f"for [{', '.join(axes)}]; are they those of the saved run?"
            )
        bases = {axis: bases[axis] for axis in axes}  # in one order, whatever a record did to it
        moment_1 = average(state["moment_1"], grad, self.beta_1)
        moment_2 = average(state["moment_2"], _rotated(grad, bases) ** 2, self.beta_2)
        scale = (moment_2 / (1 - self.beta_2**time)).sqrt() + self.epsilon
        change = _rotated(_rotated(moment_1, bases) / scale, {k: q.T for k, q in bases.items()})
        result = tensor * (1 - lr * self.weight_decay) - change * (lr / (1 - self.beta_1**time))
        statistics = {x: average(state["statistics"][x], _gram(grad, x), decay) for x in axes}
        if time % self.precondition_frequency == 0:
            for axis in axes:
                bases[axis], order = _power_iteration(statistics[axis], bases[axis])
                moment_2 = moment_2.take(order, int(axis))
        return result, _state(time, moment_1, moment_2, statistics, bases)

    def _preconditioned_axes(self, shape: Shape) -> list[str]:
        if 0 in shape or (len(shape) == 1 and not self.precondition_1d):
            return []
        return [str(axis) for axis, size in enumerate(shape) if 1 < size <= self.max_precond_dim]


def _state(
    time: int, moment_1: Tensor, moment_2: Tensor, statistics: Matrices, bases: Matrices
) -> dict[str, Any]:
    """In C order, as a record gives it back. A product may round differently in another layout."""
    return {
        "time": time,
        "moment_1": in_c_order(moment_1),
        "moment_2": in_c_order(moment_2),
        "statistics": {axis: in_c_order(x) for axis, x in statistics.items()},
        "bases": {axis: in_c_order(x) for axis, x in bases.items()},
    }


def _labels(x: Tensor, axis: str) -> tuple[str, str, str]:
    """For `einsum`: those of all axes, that of `axis`, and all with Z in its place."""
    labels = string.ascii_letters[: x.ndim]
    return labels, labels[int(axis)], labels.replace(labels[int(axis)], "Z")


def _gram(x: Tensor, axis: str) -> Tensor:
    """The dot products of the slices of `x` along `axis`."""
    labels, own, renamed = _labels(x, axis)
    return einsum(f"{labels},{renamed}->{own}Z", x, x)


def _rotated(x: Tensor, bases: Matrices) -> Tensor:
    """The coordinates of `x` in the columns of each axis's basis."""
    for axis, basis in bases.items():
        labels, own, renamed = _labels(x, axis)
        x = einsum(f"{labels},{own}Z->{renamed}", x, basis)
    return x


def _power_iteration(statistic: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Better eigenvectors, and the column of `basis` that each of them comes from.

    QR draws its first column towards the largest eigenvalue. Sorting by the estimated eigenvalues
    keeps each vector near its own, so that its second moment stays valid.
    """
    image = statistic @ basis
    order = (basis * image).sum(0).argsort(descending=True)
    return linalg.qr(image.take(order, 1)).Q, order
