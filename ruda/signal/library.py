"""The FFTs of NumPy and CuPy as ops on the last axis.

Along that axis a spectrum has its real and imaginary parts in turn. That is how complex numbers
lie in memory, so the libraries read and write it without a conversion.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from ..tensor import Tensor, where
from ..tensor.dispatch import apply
from ..tensor.library import LibraryOp
from ..tensor.protocol import Array

# The adjoint of a transform goes the other way, and has the same scale.
ADJOINT_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _complex(z: Array) -> Array:
    return z.view(np.result_type(z.dtype, np.complex64))


def _fft(xp: ModuleType, z: Array, is_inverse: bool, norm: str) -> list[Array]:
    function = xp.fft.ifft if is_inverse else xp.fft.fft
    return [function(_complex(z), norm=norm).view(z.dtype)]


def _fft_pullback(
    grads: Sequence[Tensor], results: Sequence[Tensor], z: Tensor, is_inverse: bool, norm: str
) -> list[Tensor]:
    return [apply(FFT, grads[0], is_inverse=not is_inverse, norm=ADJOINT_NORM[norm])]


def _counts(z: Tensor, size: int) -> Tensor:
    """How often each number of a half spectrum stands in the whole one.

    Most bins have a mirror image. The first, and the middle one of an even size, are their own, and
    so have no imaginary part.
    """
    places = Tensor.arange(z.shape[-1], z.backend)
    bins = places >> 1
    return where((bins == 0) | (bins * 2 == size), 1 - (places & 1), 2).astype(z.dtype)


def real_signal(z: Tensor, size: int, norm: str) -> Tensor:
    # NumPy ignores the imaginary parts that must be 0, but cuFFT promises nothing for them.
    return apply(IRFFT, where(_counts(z, size) == 0, 0.0, z), size=size, norm=norm)


def _rfft_pullback(
    grads: Sequence[Tensor], results: Sequence[Tensor], x: Tensor, norm: str
) -> list[Tensor]:
    (grad,), size = grads, x.shape[-1]
    return [real_signal(grad / _counts(grad, size).clip(min=1), size, ADJOINT_NORM[norm])]


def _irfft_pullback(
    grads: Sequence[Tensor], results: Sequence[Tensor], z: Tensor, size: int, norm: str
) -> list[Tensor]:
    return [apply(RFFT, grads[0], norm=ADJOINT_NORM[norm]) * _counts(z, size)]


FFT = LibraryOp("fft", _fft, lambda z, **_: [(z.shape, z.dtype)], _fft_pullback, runs_on_gpu=True)
RFFT = LibraryOp(
    "rfft",
    lambda xp, x, norm: [xp.fft.rfft(x, norm=norm).view(x.dtype)],
    lambda x, norm: [((*x.shape[:-1], x.shape[-1] // 2 * 2 + 2), x.dtype)],
    _rfft_pullback,
    runs_on_gpu=True,
)
IRFFT = LibraryOp(
    "irfft",
    lambda xp, z, size, norm: [xp.fft.irfft(_complex(z), size, norm=norm)],
    lambda z, size, norm: [((*z.shape[:-1], size), z.dtype)],
    _irfft_pullback,
    runs_on_gpu=True,
)
