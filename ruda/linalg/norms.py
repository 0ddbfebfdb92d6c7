"""Norms of vectors and matrices, and what is divided by one."""

import math
import numbers
from typing import Literal

from ..settings import check_value
from ..tensor import Tensor, dispatch, shapes, where
from ..tensor.dispatch import apply
from ..tensor.shapes import Axes, Shape
from .matrices import dot_products, paired_vectors, widened
from .spectra import SVDVALS

_MATRIX_ORDERS = ("fro", "nuc", 1, 2, math.inf, -1, -2, -math.inf)


def _norm(name: str, x: Tensor, axis: Axes, order: float) -> Tensor:
    """The norm of float32 or float64 values, with its axes kept."""
    if not isinstance(order, numbers.Real) or math.isnan(order):
        raise ValueError(f"{name}: ord must be a number, got {order!r}")
    axes = shapes.axes_of(name, axis, x.shape)
    if x._count(name, axes) == 0:
        return x.sum(axes, keepdims=True) + (math.inf if order < 0 else 0.0)
    if order == 0:
        return (x != 0).astype(x.dtype).sum(axes, keepdims=True)
    if order == 1:
        return x.abs().sum(axes, keepdims=True)
    if order == 2:
        return x.norm(axes, keepdims=True)
    extreme = (Tensor.max if order > 0 else Tensor.min)(x.abs(), axes, True)
    return extreme if math.isinf(order) else _power_norm(x, axes, float(order), extreme.detach())


def _power_norm(x: Tensor, axes: Shape, order: float, extreme: Tensor) -> Tensor:
    """Relative to the element with the largest term, so that no power overflows.

    If that element is 0, infinite or NaN, it is the norm. A term of 0 gets no gradient.
    """
    is_regular = extreme.isfinite() & (extreme != 0)
    scale, counts = where(is_regular, extreme, 1.0), is_regular & x.isfinite() & (x != 0)
    terms = where(counts, where(counts, x.abs() / scale, 1.0) ** order, 0.0)
    total = where(is_regular, terms.sum(axes, keepdims=True), 1.0)
    return where(is_regular, total ** (1 / order) * scale, extreme)


def vector_norm(
    x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """(Σ|x|^ord)^(1/ord) over the given axes, or over all.

    `ord` is any number. With inf it is the largest |x|, with -inf the smallest, and with 0 the
    number of elements that are not 0. The gradient of a norm of 0 is 0.
    """
    x, dtype = dispatch.expect_tensor("vector_norm", x)._precise()
    norm = _norm("vector_norm", x, axis, ord).astype(dtype)
    return norm if keepdims else norm.squeeze(axis)


def matrix_norm(
    x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """The norm of each matrix.

    `ord` is "fro" for √Σx², "nuc" for the sum of the singular values, 2 for the largest of them,
    1 for the largest Σ|x| of a column, and inf for that of a row. With a minus sign, the last three
    give the smallest.
    """
    name, (a, dtype) = "matrix_norm", widened("matrix_norm", x)
    check_value(name, "ord", ord, _MATRIX_ORDERS)
    if ord == "fro":
        norm = a.norm((-2, -1))
    elif ord == "nuc":
        norm = apply(SVDVALS, a, name=name).sum(-1)
    else:
        is_spectral = abs(ord) == 2
        values = (
            apply(SVDVALS, a, name=name)
            if is_spectral
            else a.abs().sum(-2 if abs(ord) == 1 else -1)
        )
        norm = _norm(name, values, -1, math.copysign(math.inf, ord))[..., 0]
    return (norm[..., None, None] if keepdims else norm).astype(dtype)


def _unit(name: str, x: Tensor, axis: Axes, order: float, epsilon: float) -> Tensor:
    return x / _norm(name, x, axis, order).clip(min=epsilon)


def vector_normalize(
    x: Tensor, /, *, axis: Axes = -1, ord: float = 2, epsilon: float = 1e-12
) -> Tensor:
    """x / max(‖x‖, epsilon), with the norm of order `ord` along `axis`."""
    x, dtype = dispatch.expect_tensor("vector_normalize", x)._precise()
    return _unit("vector_normalize", x, axis, ord, epsilon).astype(dtype)


def cosine_similarity(
    x1: Tensor, x2: Tensor, /, *, axis: int = -1, epsilon: float = 1e-8
) -> Tensor:
    """x1·x2 / (max(‖x1‖, epsilon)·max(‖x2‖, epsilon)) along `axis`. The other axes broadcast."""
    name = "cosine_similarity"
    a, b = paired_vectors(name, x1, x2, axis)
    (a, dtype), (b, _) = a._precise(), b._precise()
    a, b = (_unit(name, x, -1, 2, epsilon) for x in (a, b))
    return dot_products(a, b).astype(dtype)
