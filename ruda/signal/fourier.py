"""Discrete Fourier transforms over one axis or several."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from ..settings import check_value
from ..tensor import Tensor, dispatch, shapes, stack
from ..tensor.dispatch import apply
from ..tensor.dtypes import DType
from ..tensor.shapes import Shape
from .library import ADJOINT_NORM, FFT, RFFT, real_signal

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Integers: TypeAlias = int | Sequence[int]
Spectrum: TypeAlias = tuple[Tensor, Tensor]


def widened_spectrum(name: str, re: Tensor, im: Tensor | None) -> tuple[Spectrum, DType]:
    """Both parts in float32 or float64, and the dtype of the result."""
    dispatch.expect_tensor(name, re)
    im = re.zeros_like() if im is None else dispatch.expect_tensor(name, im)
    if re.shape != im.shape:
        raise ValueError(f"{name}: the real part has shape {re.shape}, the imaginary {im.shape}")
    (re, dtype), (im, _) = (x._precise() for x in dispatch.promoted(name, (re, im)))
    return (re, im), dtype


def resized(x: Tensor, size: int) -> Tensor:
    """With the last axis cut short, or continued with zeros."""
    x = x[..., :size]
    return x.pad([(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])


def _axes_and_sizes(
    name: str, shape: Shape, n: Integers | None, axis: Integers, norm: Norm, is_half: bool = False
) -> list[tuple[int, int]]:
    """The checked axes with the length of each transform. `is_half` is for a half spectrum."""
    check_value(name, "norm", norm, tuple(ADJOINT_NORM))
    if not shapes.axes_of(name, axis, shape):
        raise ValueError(f"{name}: needs an axis to transform, got {axis}")
    axes = [shapes.axis_of(name, at, shape) for at in shapes.integers(name, axis)]
    sizes = [shape[at] for at in axes] if n is None else list(shapes.integers(name, n))
    if len(sizes) != len(axes):
        raise ValueError(f"{name}: n needs one size for each of the axes {axis}, got {n}")
    if is_half and n is None:
        sizes[-1] = 2 * (sizes[-1] - 1)
    if min(sizes) < 1:
        raise ValueError(f"{name}: needs at least one point, but n is {sizes} for shape {shape}")
    return list(zip(axes, sizes))


def _interleaved(spectrum: Spectrum, axis: int, size: int) -> Tensor:
    return stack([resized(x.moveaxis(axis, -1), size) for x in spectrum], -1).flatten(-2)


def _parts(z: Tensor, axis: int) -> Spectrum:
    return z[..., 0::2].moveaxis(-1, axis), z[..., 1::2].moveaxis(-1, axis)


def _transformed(
    spectrum: Spectrum, steps: Sequence[tuple[int, int]], is_inverse: bool, norm: Norm
) -> Spectrum:
    for axis, size in steps:
        z = apply(FFT, _interleaved(spectrum, axis, size), is_inverse=is_inverse, norm=norm)
        spectrum = _parts(z, axis)
    return spectrum


def _rounded(spectrum: Spectrum, dtype: DType) -> Spectrum:
    return spectrum[0].astype(dtype), spectrum[1].astype(dtype)


def fft(
    re: Tensor,
    im: Tensor | None = None,
    *,
    n: Integers | None = None,
    axis: Integers = -1,
    norm: Norm = "backward",
) -> Spectrum:
    """The (real, imaginary) parts of X[k] = Σⱼ x[j]·exp(-2πi·jk/n), where x = re + i·im.

    Args:
        im: of the shape of `re`. None stands for zeros.
        n: the length to which the input is first cut, or padded with zeros. One for each axis.
        axis: one axis, or several for a transform in several dimensions.
        norm: "backward" divides the inverse by n, "forward" divides this transform, and "ortho"
            divides both by √n.
    """
    spectrum, dtype = widened_spectrum("fft", re, im)
    steps = _axes_and_sizes("fft", re.shape, n, axis, norm)
    return _rounded(_transformed(spectrum, steps, False, norm), dtype)


def ifft(
    re: Tensor,
    im: Tensor | None = None,
    *,
    n: Integers | None = None,
    axis: Integers = -1,
    norm: Norm = "backward",
) -> Spectrum:
    """The inverse of `fft`, with the same arguments."""
    spectrum, dtype = widened_spectrum("ifft", re, im)
    steps = _axes_and_sizes("ifft", re.shape, n, axis, norm)
    return _rounded(_transformed(spectrum, steps, True, norm), dtype)


def rfft(
    x: Tensor, *, n: Integers | None = None, axis: Integers = -1, norm: Norm = "backward"
) -> Spectrum:
    """The first n // 2 + 1 bins of `fft(x)`. For a real signal the others mirror them.

    Of several axes, the last in `axis` is the one that is halved.
    """
    x, dtype = dispatch.expect_tensor("rfft", x)._precise()
    *steps, (last, size) = _axes_and_sizes("rfft", x.shape, n, axis, norm)
    z = apply(RFFT, resized(x.moveaxis(last, -1), size), norm=norm)
    return _rounded(_transformed(_parts(z, last), steps, False, norm), dtype)


def irfft(
    re: Tensor,
    im: Tensor,
    *,
    n: Integers | None = None,
    axis: Integers = -1,
    norm: Norm = "backward",
) -> Tensor:
    """The real signal of length `n` whose `rfft` is (re, im).

    By default `n` is 2·(bins - 1), so an odd length must be given. Missing bins count as 0, and
    those beyond n // 2 are left out.
    """
    spectrum, dtype = widened_spectrum("irfft", re, im)
    *steps, (last, size) = _axes_and_sizes("irfft", re.shape, n, axis, norm, is_half=True)
    z = _interleaved(_transformed(spectrum, steps, True, norm), last, size // 2 + 1)
    return real_signal(z, size, norm).moveaxis(-1, last).astype(dtype)
