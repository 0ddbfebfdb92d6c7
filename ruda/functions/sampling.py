"""Random choices, and the vectors that stand for a choice."""

import math

from ..settings import WHOLE, check_value
from ..tensor import Backend, Distribution, Tensor, dispatch, dtypes, indexing, shapes, where
from ..tensor.dtypes import FLOAT64, INT64, DTypeLike


def categorical(logits: Tensor) -> Tensor:
    """A random class for each row of `logits` [..., classes], with probabilities softmax(logits).

    The result is int64 [...]. A class whose logit is -inf is never drawn. A row with a NaN, or
    with nothing but -inf, raises IndexError.
    """
    x = dispatch.expect_tensor("categorical", logits).detach()
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"categorical: logits must be floats, got {x.dtype}")
    if not x.shape or not x.shape[-1]:
        raise ValueError(f"categorical: logits of shape {x.shape} have no classes")
    x, classes = x.astype(dtypes.working(x.dtype)), x.shape[-1]
    weights = where(x == math.inf, 0.0, x - x.max(-1, keepdims=True)).exp()
    # In float64, a rare class keeps its share however many others come before it.
    ends = weights.astype(FLOAT64).cumsum(-1)
    draw = Tensor.random((*x.shape[:-1], 1), Distribution.Default, x.backend, FLOAT64)
    is_past = (ends > draw * ends[..., -1:]) & (weights > 0.0)
    chosen = where(is_past, Tensor.arange(classes, x.backend), classes).min(-1)
    return indexing.checked("categorical: a row has a NaN or only -inf", chosen, classes)


def one_hot(indices: Tensor, num_classes: int, dtype: DTypeLike = None, axis: int = -1) -> Tensor:
    """1 at each index along a new `axis` of size `num_classes`, and 0 elsewhere.

    As in JAX, an index outside [0, num_classes), such as -1 for padding, gives only zeros. The
    result has the backend's float dtype unless `dtype` is given.
    """
    indices = indexing.as_indices("one_hot", dispatch.expect_tensor("one_hot", indices), indices)
    check_value("one_hot", "num_classes", num_classes, WHOLE, TypeError)
    axis, backend = shapes.axis_of("one_hot", axis, indices.shape, extra=1), indices.backend
    classes = Tensor.arange(num_classes, backend).reshape(num_classes, *[1] * (indices.ndim - axis))
    is_hot = indices.astype(INT64).expand_dims(axis) == classes
    return is_hot.astype(backend.float_dtype if dtype is None else dtype)


def permutation(x: int | Tensor, backend: Backend | None = None, *, axis: int = 0) -> Tensor:
    """The integers below `x` in a random order on `backend`, or the tensor `x` shuffled along
    `axis`."""
    if isinstance(x, Tensor):
        if backend is not None:
            raise TypeError("permutation: a tensor stays on its backend; name the axis as axis=")
        size = x.shape[shapes.axis_of("permutation", axis, x.shape)]
        return x.take(permutation(size, x.backend), axis)
    check_value("permutation", "the count", x, WHOLE, TypeError)
    if backend is None:
        raise TypeError("permutation: a count needs a backend, as in permutation(5, backend)")
    backend = dispatch.place("permutation", backend)
    return Tensor.random(x, Distribution.Default, backend, FLOAT64).argsort()
