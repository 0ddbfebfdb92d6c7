"""The numerical rank, and the inverse on the directions that count towards it."""

from collections.abc import Sequence

from ..settings import NOT_NEGATIVE, check_value
from ..tensor import Tensor, shapes, where
from ..tensor.dispatch import apply
from ..tensor.tracing import Placeholder
from .matrices import divided_unless, epsilon_of, gradient_carrier, product, widened
from .spectra import SVDVALS, reduced_svd


def _negligible(name: str, a: Tensor, values: Tensor, rtol: float | Tensor | None) -> Tensor:
    """Which singular values of `a` count as 0."""
    if rtol is None:
        rtol = max(a.shape[-2:]) * epsilon_of(a)
    elif isinstance(rtol, Tensor):
        if shapes.broadcast(name, rtol.shape, a.shape[:-2]) != a.shape[:-2]:
            raise ValueError(f"{name}: rtol of shape {rtol.shape} does not fit shape {a.shape}")
        rtol = rtol[..., None]
    elif not isinstance(rtol, Placeholder):
        check_value(name, "rtol", rtol, NOT_NEGATIVE)
    return (values <= values[..., :1] * rtol) | (values == 0)


def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """The number of singular values above `rtol` times the largest, as int64.

    `rtol` may hold a value for each matrix. By default it is max(m, n) times the epsilon of
    float32, or of float64 for such matrices.
    """
    a, name = widened("matrix_rank", x)[0].detach(), "matrix_rank"
    return (~_negligible(name, a, apply(SVDVALS, a, name=name), rtol)).sum(-1)


def _pinv_pullback(
    grads: Sequence[Tensor], results: Sequence[Tensor], value: Tensor, a: Tensor
) -> list[Tensor | None]:
    """At a constant rank (Golub and Pereyra, 1973). No product is larger than the tall `a`."""
    (grad,), (inverse,) = grads, results
    inverse_t, grad_t = inverse.mT, grad.mT
    left = product(grad_t, product(inverse, inverse_t))
    right = product(inverse_t, product(inverse, grad_t))
    left, right = (
        left - product(a, product(inverse, left)),
        right - product(right, product(inverse, a)),
    )
    return [None, left + right - product(inverse_t, product(grad, inverse_t))]


PINV = gradient_carrier("pinv", _pinv_pullback)


def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """The Moore-Penrose inverse [..., n, m] of matrices [..., m, n].

    The singular values that `matrix_rank` does not count are taken to be 0. `pinv(x) @ y` is the
    shortest of the least-squares solutions.
    """
    a, dtype = widened("pinv", x)
    if a.shape[-2] < a.shape[-1]:
        return pinv(x.mT, rtol=rtol).mT
    u, s, vh = reduced_svd("pinv", a)
    is_dropped = _negligible("pinv", a, s, rtol)
    scaled = vh.mT * divided_unless(is_dropped, 1.0, s)[..., None, :]
    if rtol is not None:  # what is dropped may be more than rounding, and moves with `a`
        a = a - product(u * where(is_dropped, s, 0.0)[..., None, :], vh)
    return apply(PINV, product(scaled, u.mT).detach(), a).astype(dtype)
