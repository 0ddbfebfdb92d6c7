"""Windows that taper a frame, each a sum of cosines."""

from collections.abc import Sequence

import numpy as np

from ..tensor import Backend, Tensor, dispatch, dtypes, shapes
from ..tensor.dtypes import DTypeLike


def _cosines(
    name: str,
    weights: Sequence[float],
    size: int,
    backend: Backend,
    dtype: DTypeLike,
    periodic: bool,
) -> Tensor:
    (size,) = shapes.as_shape(name, [size])
    if dtype is not None and not dtypes.is_float(dtypes.resolve(dtype)):
        raise TypeError(f"{name}: dtype must be a float dtype, got {dtypes.resolve(dtype)}")
    values = np.ones(size)
    if size > 1:
        angles = np.linspace(0, 2 * np.pi, size, endpoint=not periodic)
        values = np.cos(np.outer(angles, range(len(weights)))) @ weights
    # Rounding leaves -1e-17 at the ends of a Blackman window, whose square root would be NaN.
    return Tensor(values.clip(min=0), dispatch.place(name, backend), dtype)


def hann_window(
    size: int, backend: Backend, dtype: DTypeLike = None, *, periodic: bool = True
) -> Tensor:
    """w[j] = 0.5 - 0.5·cos(2πj/N), or [1] for a size of 1.

    N is `size`, as `stft` needs. Without `periodic` it is size - 1, and the window is symmetric.
    """
    return _cosines("hann_window", (0.5, -0.5), size, backend, dtype, periodic)


def hamming_window(
    size: int, backend: Backend, dtype: DTypeLike = None, *, periodic: bool = True
) -> Tensor:
    """w[j] = 0.54 - 0.46·cos(2πj/N), with the arguments of `hann_window`."""
    return _cosines("hamming_window", (0.54, -0.46), size, backend, dtype, periodic)


def blackman_window(
    size: int, backend: Backend, dtype: DTypeLike = None, *, periodic: bool = True
) -> Tensor:
    """w[j] = 0.42 - 0.5·cos(2πj/N) + 0.08·cos(4πj/N), with the arguments of `hann_window`."""
    return _cosines("blackman_window", (0.42, -0.5, 0.08), size, backend, dtype, periodic)
