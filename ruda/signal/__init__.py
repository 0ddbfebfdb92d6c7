"""Fourier transforms and windows. A spectrum is a pair of real tensors: (real, imaginary)."""

from .fourier import fft, ifft, irfft, rfft
from .short_time import istft, stft
from .windows import blackman_window, hamming_window, hann_window

__all__ = [
    "blackman_window",
    "fft",
    "hamming_window",
    "hann_window",
    "ifft",
    "irfft",
    "istft",
    "rfft",
    "stft",
]
