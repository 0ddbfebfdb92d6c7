"""Calls NumPy or CuPy, and finds the matrix of a batch on which it fails."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar

import numpy as np

from ..tensor.protocol import Array

Result = TypeVar("Result")


class LinAlgError(np.linalg.LinAlgError):
    """A matrix is singular, is not positive definite, or has NaN or infinite values.

    It is a `ValueError`, and NumPy's error of the same name.
    """


def expect_finite(xp: ModuleType, name: str, a: Array) -> None:
    """On NaN, LAPACK and cuSOLVER may return anything, or never return."""

    def fails(a: Array) -> bool:
        return not xp.isfinite(a).all()

    if fails(a):
        raise LinAlgError(f"{name}: {_first_that(fails, [a])} has NaN or infinite values")


def guarded(
    xp: ModuleType, name: str, problem: str, function: Callable[..., Result], *arrays: Array
) -> Result:
    """`function(*arrays)`, which factors the first. `problem` says what its failure means."""

    def fails(*parts: Array) -> bool:
        try:
            function(*parts)
        except np.linalg.LinAlgError:
            return True
        return False

    expect_finite(xp, name, arrays[0])
    try:
        return function(*arrays)
    except np.linalg.LinAlgError:
        raise LinAlgError(f"{name}: {_first_that(fails, arrays)} {problem}") from None


def _first_that(fails: Callable[..., bool], arrays: Sequence[Array]) -> str:
    """Neither library says which matrix failed. Bisection costs about one more call."""
    batch = arrays[0].shape[:-2]
    if not batch:
        return "the matrix"
    start, stop = 0, math.prod(batch)
    rows = [x.reshape(stop, *x.shape[-2:]) for x in arrays]
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if fails(*(x[start:middle] for x in rows)) else (middle, stop)
    return f"matrix {list(map(int, np.unravel_index(start, batch)))} of the batch"
