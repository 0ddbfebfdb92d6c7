"""What the table of cases does not draw: windows, long and empty signals, dtypes and errors."""

import numpy as np
import pytest

import ruda
from ruda import Tensor, signal
from tests.oracles import assert_close, normal

CPU = ruda.NumpyBackend()


@pytest.mark.parametrize("size", [0, 1, 2, 7, 16])
@pytest.mark.parametrize(
    ("ours", "symmetric"),
    [
        (signal.hann_window, np.hanning),
        (signal.hamming_window, np.hamming),
        (signal.blackman_window, np.blackman),
    ],
)
def test_windows(device, ours, symmetric, size):
    assert_close(ours(size, device, "float64", periodic=False), symmetric(size))
    periodic = symmetric(size + 1)[:-1] if size > 1 else np.ones(size)
    assert_close(ours(size, device), periodic.astype("float32"))
    assert (ours(size, device).numpy() >= 0).all()


def test_a_long_signal_of_prime_length(device):
    x = normal(1009)
    re, im = signal.fft(Tensor(x, device))
    assert_close(np.stack([re, im], -1), np.fft.fft(x).view("float32").reshape(-1, 2))
    assert_close(signal.irfft(*signal.rfft(Tensor(x, device)), n=1009), x)


@pytest.mark.parametrize("onesided", [True, False])
def test_istft_undoes_stft_eager_and_compiled(device, onesided):
    def round_trip(x):
        how = {"window": signal.hann_window(12, x.backend), "onesided": onesided}
        return signal.istft(*signal.stft(x, 16, **how), 16, **how, length=x.shape[-1])

    x = normal(2, 1, 45)
    for function in (round_trip, ruda.compile(round_trip)):
        assert_close(function(Tensor(x, device)), x)


def test_istft_pads_to_a_length_beyond_the_last_frame(device):
    spectrum = signal.stft(Tensor.ones(8, device), 4, 4, center=False)
    assert signal.istft(*spectrum, 4, 4, center=False, length=10).tolist() == [1] * 8 + [0] * 2


def test_istft_refuses_windows_that_lose_a_sample(device):
    def inverse(re):
        return signal.istft(re, re, 8, window=signal.hann_window(8, re.backend), center=False)

    for function in (inverse, ruda.compile(inverse)):
        with pytest.raises(ValueError, match=r"^istft: the windows are 0 at some sample"):
            function(Tensor.ones((5, 3), device))


def test_empty_batches_and_signals(backend):
    x = Tensor.zeros((0, 6), backend).require_grad()
    y = signal.istft(*signal.stft(x, 4), 4) + signal.irfft(*signal.fft(x), n=6)
    assert x.grad(y.backward()).shape == y.shape == (0, 6)
    assert signal.rfft(Tensor.zeros(0, backend), n=4)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16"])
def test_half_precision_and_integers_are_computed_in_float32(device, dtype):
    """The first of the two transforms would overflow float16."""
    x = Tensor([[30000] * 4, [-30000] * 3 + [-29000]], device, dtype)
    for ours, wide in zip(*(signal.rfft(y, axis=(0, 1)) for y in (x, x.astype("float32")))):
        assert_close(ours, wide.astype("float32" if dtype == "int16" else dtype), 0)


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("rfft", [()], {}, "out of range"),
        ("rfft", [(0,)], {}, "at least one point"),
        ("rfft", [(4,)], {"norm": "unit"}, "norm must be one of"),
        ("rfft", [(4, 4)], {"axis": (0, -2)}, "repeat"),
        ("rfft", [(4, 4)], {"axis": ()}, "needs an axis"),
        ("fft", [(4, 4)], {"axis": (0, 1), "n": 4}, "one size for each"),
        ("ifft", [(4,), (3,)], {}, "the real part has shape"),
        ("irfft", [(1,), (1,)], {}, "at least one point"),
        ("stft", [(4,)], {"n_fft": 8}, "too short"),
        ("stft", [(4,)], {"n_fft": 8, "center": False}, "holds no frame"),
        ("stft", [(9,)], {"n_fft": 4, "hop_length": 0}, "hop_length must be"),
        ("stft", [(9,)], {"n_fft": 4, "win_length": 5}, "does not fit"),
        ("stft", [(9,)], {"n_fft": 4, "window": Tensor.ones((2, 2), CPU)}, "must have shape"),
        ("istft", [(4, 2), (4, 2)], {"n_fft": 4}, r"\(\.\.\., 3, frames\)"),
    ],
)
def test_bad_arguments(name, shapes, options, message):
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        getattr(signal, name)(*(Tensor.ones(shape, CPU) for shape in shapes), **options)
