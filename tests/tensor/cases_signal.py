"""The functions of `ruda.signal`. The two parts of a spectrum are stacked along a last axis."""

import numpy as np

import ruda
from ruda import signal
from tests.oracles import normal
from tests.tensor.drawing import Call, case, shape_of, some_of


def _transform(draw, least=1):
    """A shape, and the arguments for ruda and for PyTorch."""
    shape = draw.integers(least, 5, draw.integer(1, 3))
    axes = some_of(draw, range(len(shape))) or [-1]
    sizes = draw.pick(None, draw.integers(1, 6, len(axes)))
    norm = draw.pick("backward", "ortho", "forward")
    ours = (
        {"n": sizes, "axis": axes} if len(axes) > 1 else {"n": sizes and sizes[0], "axis": axes[0]}
    )
    return shape, ours | {"norm": norm}, {"s": sizes, "dim": axes, "norm": norm}


def _complex_transform(name):
    def drawn(draw):
        shape, ours, theirs = _transform(draw)
        return Call(
            lambda re, im: ruda.stack(getattr(signal, name)(re, im, **ours), -1),
            lambda t, re, im: t.view_as_real(getattr(t.fft, f"{name}n")(re + 1j * im, **theirs)),
            [normal(*shape) / 4, normal(*shape, seed=1) / 4],
        )

    return drawn


case(_complex_transform("fft"), "fft")
case(_complex_transform("ifft"), "ifft")


@case
def rfft(draw):
    shape, ours, theirs = _transform(draw)
    return Call(
        lambda x: ruda.stack(signal.rfft(x, **ours), -1),
        lambda t, x: t.view_as_real(t.fft.rfftn(x, **theirs)),
        [normal(*shape) / 4],
    )


@case
def irfft(draw):
    shape, ours, theirs = _transform(draw, least=2)
    return Call(
        lambda re, im: signal.irfft(re, im, **ours),
        lambda t, re, im: t.fft.irfftn(re + 1j * im, **theirs),
        [normal(*shape) / 4, normal(*shape, seed=1) / 4],
    )


def _framing(draw):
    """The sizes, the options, and a window that is nowhere near 0."""
    n_fft = draw.integer(2, 7)
    options = {"center": draw.flag(), "normalized": draw.flag(), "onesided": draw.flag()}
    width = n_fft - draw.integer(0, n_fft // 3) * options["center"]
    window = 1 + np.tanh(normal(width, seed=2)) / 2
    return (n_fft, draw.integer(1, max(width // 2, 1)), width), options, window


@case
def stft(draw):
    sizes, options, window = _framing(draw)
    options["pad_mode"] = draw.pick("reflect", "constant")
    return Call(
        lambda x, w: ruda.stack(signal.stft(x, *sizes, w, **options), -1),
        lambda t, x, w: t.view_as_real(t.stft(x, *sizes, w, **options, return_complex=True)),
        [normal(*shape_of(draw, 0, 1, 1), sizes[0] + draw.integer(0, 6)) / 4, window],
    )


@case
def istft(draw):
    (n_fft, hop, width), options, window = _framing(draw)
    bins, frames = n_fft // 2 + 1 if options["onesided"] else n_fft, draw.integer(2, 4)
    options["length"] = draw.pick(None, draw.integer(1, hop * (frames - 1)))
    shape = (*shape_of(draw, 0, 1, 1), bins, frames)
    return Call(
        lambda re, im, w: signal.istft(re, im, n_fft, hop, width, w, **options),
        lambda t, re, im, w: t.istft(re + 1j * im, n_fft, hop, width, w, **options),
        [normal(*shape), normal(*shape, seed=1), window],
    )
