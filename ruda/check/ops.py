"""Compares ops and their gradients with the reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import linalg, nn, signal
from ..autodiff import Autodiff
from ..capture import compile
from ..nn import functional
from ..tensor import Backend, Tensor, dispatch, dtypes, random, where
from ..tensor.composites.quantized import QUANTIZED_PRODUCT
from ..tensor.protocol import Array
from ..tensor.shapes import Shape
from ..transforms import scan
from ..transforms.mapping import vmap
from .reference import Reference, compare


class Case(NamedTuple):
    """A function of normal draws of `shapes`. Sizes are odd, which is where kernels go wrong."""

    function: Callable[..., Tensor]
    shapes: list[Shape]


def _element_wise(x: Tensor, y: Tensor) -> Tensor:
    return where(x > y, x.exp() / (y * y + 1.0).sqrt(), nn.gelu(x) * y.tanh() + x.sin())


def _conv(stride: int, groups: int) -> Callable[[Tensor, Tensor], Tensor]:
    geometry = functional.Geometry((stride, stride), ((1, 1), (1, 1)), (1, 1), groups)
    return lambda x, weight: functional.conv(x, weight, None, geometry)


def _integers(x: Tensor, count: int) -> Tensor:
    """One below `count` for each row of `x`, with many repeats."""
    return Tensor.arange(len(x), x.backend) ** 2 % count


def _cache(old: Tensor, new: Tensor) -> Tensor:
    """The cache of generation has no gradient, so the inputs get theirs past it."""
    length, places = Tensor(3, old.backend), Tensor([3, 4], old.backend)
    return functional.append("cache", old.detach(), new.detach(), length, places) * old + new.sum()


def _recurrence(xs: Tensor, weight: Tensor) -> Tensor:
    states: Tensor = scan(lambda h, x: ((h @ weight * 0.2 + x).tanh(), h), xs[0], xs)[1]
    return states


def _away_from_singular(x: Tensor) -> Tensor:
    """Square matrices whose singular values are far from 0 and from one another."""
    size = x.shape[-1]
    return x * 0.1 + Tensor.eye(size, x.backend) * (Tensor.arange(size, x.backend) + 1)


def _solves(x: Tensor, b: Tensor) -> Tensor:
    a = _away_from_singular(x)
    return linalg.solve(a, b) + linalg.cholesky_solve(linalg.cholesky(a), b)


def _spectra(x: Tensor) -> Tensor:
    """Of the results, those whose signs do not depend on the library."""
    a = _away_from_singular(x)
    return linalg.eigvalsh(a) + linalg.svdvals(a) + linalg.diagonal(linalg.qr(a).R).abs()


def _filtered(x: Tensor, gain: Tensor) -> Tensor:
    re, im = signal.fft(*signal.rfft(x), axis=0)
    return signal.irfft(re * gain, im, n=x.shape[-1])


def _ctc(x: Tensor) -> Tensor:
    targets = Tensor([[1, 2, 2], [4, 3, 1], [2, 1, 4]], x.backend)
    return nn.ctc_loss(nn.log_softmax(x), targets, [13, 9, 11], [3, 1, 2], reduction="none")


def _quantized(x: Tensor, scales: Tensor) -> Tensor:
    codes = _integers(Tensor.arange(scales.size * 24, x.backend), 251).astype("uint8")
    parts = codes.reshape(*scales.shape, 24), scales / 16, scales.cos()
    return dispatch.apply(QUANTIZED_PRODUCT, x, *parts, bits=4, width=x.shape[1], by_rows=True)


CASES = {
    "element-wise ops": Case(_element_wise, [(37, 128), (128,)]),
    "strided copies": Case(lambda x, y: x.T + y[::-1, 1:], [(67, 45), (45, 68)]),
    "long sums": Case(lambda x: x * x.mean() + x.sum(0), [(1999, 37)]),
    "running sums": Case(lambda x: x.cumsum(1), [(3, 301)]),
    "products": Case(lambda a, b: a @ b.swapaxes(1, 2), [(3, 35, 67), (3, 41, 67)]),
    "quantized products": Case(_quantized, [(3, 131), (37, 3)]),
    "convolution": Case(_conv(2, 1), [(2, 7, 11, 13), (9, 7, 3, 3)]),
    "depthwise convolution": Case(_conv(1, 19), [(2, 19, 9, 7), (19, 1, 3, 3)]),
    "max pooling": Case(nn.MaxPool2d(3, 2), [(2, 5, 9, 11)]),
    "layer norm": Case(
        lambda x, gamma: functional.normalize(x, (1,), gamma, None, 1e-5, center=True)[0],
        [(33, 131), (131,)],
    ),
    "cross-entropy": Case(lambda x: nn.cross_entropy(x, _integers(x, 1031)), [(9, 1031)]),
    "attention": Case(
        lambda q, k, v: nn.attention(q, k, v, causal=True),
        [(2, 4, 37, 24), (2, 2, 37, 24), (2, 2, 37, 24)],
    ),
    "key-value cache": Case(_cache, [(2, 7, 3, 5), (2, 2, 3, 5)]),
    "embedding": Case(lambda table, x: table[_integers(x, 11)] * x, [(11, 19), (301, 19)]),
    "top k": Case(lambda x: x.topk(7)[0], [(3, 1009)]),
    "dropout": Case(lambda x: functional.dropout(x, 0.3), [(31, 67)]),
    "scan": Case(_recurrence, [(9, 5, 17), (17, 17)]),
    "indexed updates": Case(lambda x, v: x.at[_integers(v, 11)].max(v), [(11, 19), (37, 19)]),
    "vmap": Case(vmap(_conv(1, 1)), [(3, 2, 5, 7, 9), (3, 3, 5, 3, 3)]),
    "linear solves": Case(_solves, [(3, 7, 7), (3, 7, 5)]),
    "factorizations": Case(_spectra, [(3, 7, 7)]),
    "Fourier transforms": Case(_filtered, [(5, 21), (11,)]),
    "CTC": Case(_ctc, [(13, 3, 5)]),
}


def check(case: Case, backend: Backend, tolerance: float = 2e-5) -> None:
    """Compiled, since the CPU would otherwise leave small tensors to NumPy."""
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal(shape, "float32") for shape in case.shapes]

    def with_gradients(*xs: Tensor) -> list[Tensor | None]:
        tracked = [x.require_grad() for x in xs]
        y = case.function(*tracked)
        y = y.astype(dtypes.working(y.dtype))
        grads = (y * y).sum().backward()
        return [y.inner(), *(x.grad(grads) for x in tracked)]

    def results(function: Callable[..., list[Tensor | None]], on: Backend) -> list[Array]:
        with random.using(random.Stream(0)):
            found = function(*(Tensor(x, Autodiff(on)) for x in arrays))
        return [np.zeros(0) if x is None else x.numpy() for x in found]

    names = ["the result", *(f"the gradient of input {at}" for at in range(len(arrays)))]
    wanted = results(with_gradients, Reference())
    for name, *pair in zip(names, results(compile(with_gradients), backend), wanted):
        compare(name, pair[0], pair[1], tolerance)
