"""The spectra of overlapping frames, and the signal that they came from."""

from collections.abc import Sequence
from types import ModuleType
from typing import Literal

from ..settings import COUNT, WHOLE, check_value
from ..tensor import Tensor, dispatch, ops
from ..tensor.dispatch import apply
from ..tensor.functions import windows
from ..tensor.library import LibraryOp
from ..tensor.protocol import Array
from .fourier import Spectrum, fft, irfft, resized, rfft, widened_spectrum

LEAST_COVERAGE = 1e-11  # as in PyTorch


def _window_and_hop(
    name: str,
    like: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
) -> tuple[Tensor, int]:
    """The window in the middle of `n_fft` places, in the dtype of `like`, and the hop."""
    check_value(name, "n_fft", n_fft, COUNT)
    hop = max(n_fft // 4, 1) if hop_length is None else hop_length
    check_value(name, "hop_length", hop, COUNT)
    if win_length is not None:
        check_value(name, "win_length", win_length, COUNT)
    if window is None:
        window = Tensor.ones(win_length or n_fft, like.backend, like.dtype)
    if dispatch.expect_tensor(name, window).shape != (win_length or window.size,):
        wanted = win_length or "win_length"
        raise ValueError(f"{name}: the window must have shape ({wanted},), got {window.shape}")
    if not 0 < window.size <= n_fft:
        raise ValueError(f"{name}: a window of {window.size} does not fit n_fft = {n_fft}")
    before = (n_fft - window.size) // 2
    return window.astype(like.dtype).pad((before, n_fft - window.size - before)), int(hop)


def _centered(x: Tensor, margin: int, mode: str) -> Tensor:
    if mode == "reflect" and margin >= x.shape[-1]:
        raise ValueError(
            f"stft: a signal of {x.shape[-1]} samples is too short to reflect {margin} at each "
            'end; use pad_mode="constant" or a smaller n_fft'
        )
    return x.pad([(0, 0)] * (x.ndim - 1) + [(margin, margin)], mode=mode)


def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    *,
    center: bool = True,
    pad_mode: Literal["reflect", "constant"] = "reflect",
    normalized: bool = False,
    onesided: bool = True,
) -> Spectrum:
    """The short-time Fourier transform of [..., samples]: two tensors [..., bins, frames].

    Args:
        n_fft: the length of a frame.
        hop_length: the distance between frames; by default n_fft // 4.
        win_length: the length of the window; by default that of `window`, or `n_fft`.
        window: multiplies the middle of each frame, and the rest is 0. By default it is all ones.
        center: pads n_fft // 2 samples at each end, so that frame t is around sample t·hop_length.
        pad_mode: whether that padding reflects the signal, or is zeros.
        normalized: divides by √n_fft.
        onesided: keeps only the n_fft // 2 + 1 bins of `rfft`.
    """
    x, dtype = dispatch.expect_tensor("stft", x)._precise()
    window, hop = _window_and_hop("stft", x, n_fft, hop_length, win_length, window)
    check_value("stft", "pad_mode", pad_mode, ("reflect", "constant"))
    padded = _centered(x, n_fft // 2, pad_mode) if center and x.ndim else x
    if not x.ndim or padded.shape[-1] < n_fft:
        raise ValueError(f"stft: a signal of shape {x.shape} holds no frame of n_fft = {n_fft}")
    frames = windows(padded, window.shape, (hop,), (1,)) * window
    re, im = (rfft if onesided else fft)(frames, norm="ortho" if normalized else "backward")
    return re.mT.astype(dtype), im.mT.astype(dtype)


def _expect_covered(xp: ModuleType, coverage: Array) -> Sequence[Array]:
    if (coverage < LEAST_COVERAGE).any():
        raise ValueError(
            "istft: the windows are 0 at some sample, so it cannot be recovered; use a shorter "
            "hop_length, center=True, or a window that does not fall to 0"
        )
    return [coverage]


# The check is an op, so that a compiled or transformed function needs no value to make it.
COVERAGE = LibraryOp(
    "istft_coverage", _expect_covered, lambda x: [(x.shape, x.dtype)], lambda grads, *_: grads
)


def _overlap_added(frames: Tensor, hop: int) -> Tensor:
    *batch, count, size = frames.shape
    shape = (*batch, size + hop * (count - 1))
    return apply(ops.FOLD, frames, shape=shape, size=(size,), stride=(hop,), dilation=(1,))


def istft(
    re: Tensor,
    im: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    *,
    center: bool = True,
    normalized: bool = False,
    onesided: bool = True,
    length: int | None = None,
) -> Tensor:
    """The real signal [..., samples] whose `stft` with these arguments is nearest to (re, im).

    `length` cuts it, or pads it with zeros, to that many samples. Pass the original length to get
    back the samples after the last whole hop. Without `onesided` the upper half of the bins is
    taken to mirror the lower, and is not read.
    """
    (re, im), dtype = widened_spectrum("istft", re, im)
    window, hop = _window_and_hop("istft", re, n_fft, hop_length, win_length, window)
    size, bins = window.size, window.size // 2 + 1 if onesided else window.size
    if re.ndim < 2 or re.shape[-2] != bins or not re.shape[-1]:
        raise ValueError(
            f"istft: n_fft = {n_fft} and onesided={onesided} need a spectrum of shape "
            f"(..., {bins}, frames) with at least one frame, got {re.shape}"
        )
    re, im = re.mT, im.mT
    frames = irfft(re, im, n=size, norm="ortho" if normalized else "backward") * window
    total = _overlap_added(frames, hop)
    coverage = _overlap_added((window * window).broadcast_to(frames.shape[-2:]), hop)
    start = size // 2 if center else 0
    if length is None:
        length = total.shape[-1] - 2 * start
    kept = slice(start, start + check_value("istft", "length", length, WHOLE))
    return resized(total[..., kept] / apply(COVERAGE, coverage[kept]), length).astype(dtype)
