"""Every operation, beside the same one in PyTorch.

A case draws its arguments: from hypothesis in `CASES[name](data.draw)`, or from a seed in
`seeded_call`, which gives the same ones in every version and so can have recorded results.
The files `cases_*.py` add those of further topics.
"""

import functools
import importlib
import math
from pathlib import Path
from random import Random

import numpy as np
from hypothesis import strategies as st

import ruda
from ruda.nn.functional import embedding
from ruda.tensor import random
from ruda.tensor.composites import activations, convolution, norms, reductions, softmax
from ruda.tensor.composites.attention import APPEND
from ruda.tensor.dispatch import apply
from tests.kernel.programs import convolution_case
from tests.oracles import Draws, normal
from tests.tensor.drawing import (
    TABLE,
    Call,
    along,
    broadcastable,
    case,
    method,
    operator,
    positive,
    reduction,
    shape_of,
    some_of,
    unary,
    whole,
    with_axis,
)


def _product(t, x, axes, keep):
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _on_tensor(function):
    """For a function that is spelled alike in both libraries."""
    return unary(function, lambda t, x: function(x))


for _name in "abs sign exp expm1 sin cos tanh erf floor ceil round isnan isfinite".split():  # noqa: SIM905
    case(method(_name), _name)
for _name in ("sqrt", "log", "log1p"):
    case(method(_name, positive), _name)
for _name in ("zeros_like", "ones_like"):
    case(method(_name), _name)

TABLE |= {
    "negative": _on_tensor(lambda x: -(+x)),
    "invert": unary(lambda x: ~x, lambda t, x: ~x, whole),
    "clip": _on_tensor(lambda x: x.clip(-0.5, 0.7) + x.clip(max=0.1)),
    "small powers": unary(
        lambda x: x**2 + x**3 + x**0.5 + x**-0.5 + x**0 + x**-1,
        lambda t, x: x**2 + x**3 + x**0.5 + x**-0.5 + x**0 + x**-1,
        positive,
    ),
    "astype": unary(
        lambda x: x.astype("float64") * x.astype("int8"), lambda t, x: x.double() * x.char()
    ),
    "add": operator(lambda a, b: a + b),
    "subtract": operator(lambda a, b: a - b),
    "multiply": operator(lambda a, b: a * b),
    "divide": operator(lambda a, b: a / b, second=positive),
    "power": operator(lambda a, b: a**b, positive),
    "remainder": operator(lambda a, b: a % b, second=positive, theirs=lambda t, a, b: a % b),
    "floor_divide": operator(
        lambda a, b: a // b,
        second=positive,
        theirs=lambda t, a, b: t.div(a, b, rounding_mode="floor"),
    ),
    "maximum": operator(ruda.maximum, theirs=lambda t, a, b: t.maximum(a, b)),
    "minimum": operator(ruda.minimum, theirs=lambda t, a, b: t.minimum(a, b)),
    "where": operator(
        lambda a, b: ruda.where(a > 0, a, b), theirs=lambda t, a, b: t.where(a > 0, a, b)
    ),
    "order": operator(lambda a, b: ((a < b) ^ (a >= 0)) | ((a > b) & (a <= 1))),
    "equality": operator(lambda a, b: (a == b) | (a != 3), whole, whole),
    "bits": operator(lambda a, b: (a & b) + (a | b) * (a ^ b), whole, whole),
    "shifts": unary(lambda x: (x << 3) + (x >> 2), lambda t, x: (x << 3) + (x >> 2), whole),
    "integer division": operator(
        lambda a, b: a // b + a % b + a / b, whole, lambda x: whole(positive(x))
    ),
    "sum": reduction("sum", lambda t, x, *how: x.sum(*how)),
    "integer sum": reduction("sum", lambda t, x, *how: x.sum(*how), prepare=whole),
    "mean": reduction("mean", lambda t, x, *how: x.mean(*how), 1),
    "max": reduction("max", lambda t, x, *how: x.amax(*how), 1),
    "min": reduction("min", lambda t, x, *how: x.amin(*how), 1),
    "var": reduction("var", lambda t, x, at, keep: x.var(at, correction=0, keepdim=keep), 1),
    "std": reduction("std", lambda t, x, at, keep: x.std(at, correction=0, keepdim=keep), 1),
    "norm": reduction("norm", lambda t, x, *how: t.linalg.vector_norm(x, 2, *how)),
    "logsumexp": reduction("logsumexp", lambda t, x, at, keep: x.exp().sum(at, keep).log(), 1),
    "prod": reduction("prod", _product),
    "any": reduction("any", lambda t, x, *how: x.any(*how), prepare=lambda x: np.asarray(x > 1)),
    "all": reduction("all", lambda t, x, *how: x.all(*how), prepare=lambda x: np.asarray(x < 1)),
    "argmax": along(lambda x, at: x.argmax(at), lambda t, x, at: x.argmax(at), 1),
    "argmin": along(lambda x, at: x.argmin(at, True), lambda t, x, at: x.argmin(at, True), 1),
    "cumsum": along(lambda x, at: x.cumsum(at), lambda t, x, at: x.cumsum(at)),
    "cumprod": along(lambda x, at: x.cumprod(at), lambda t, x, at: x.cumprod(at)),
    "sort": along(lambda x, at: x.sort(at), lambda t, x, at: x.sort(at)[0]),
    "argsort": along(
        lambda x, at: x.round().argsort(at, descending=True),
        lambda t, x, at: x.round().argsort(dim=at, descending=True, stable=True),
    ),
    "topk": along(lambda x, at: x.topk(2, at)[0], lambda t, x, at: x.topk(2, at)[0], 2),
    "smallest k": along(
        lambda x, at: x.topk(1, at, False)[1], lambda t, x, at: x.topk(1, at, False)[1], 1
    ),
    "reshape": _on_tensor(lambda x: x.reshape(tuple(x.shape)[::-1]).flatten()),
    "flatten": along(lambda x, at: x.flatten(at), lambda t, x, at: x.flatten(at)),
    "squeeze": _on_tensor(lambda x: x.squeeze()),
    "broadcast_to": _on_tensor(lambda x: x[..., None].broadcast_to((2, *x.shape, 3))),
    "transpose": unary(lambda x: x.T, lambda t, x: x.permute(tuple(range(x.ndim))[::-1])),
    "swapaxes": along(lambda x, at: x.swapaxes(0, at), lambda t, x, at: x.swapaxes(0, at)),
    "moveaxis": along(lambda x, at: x.moveaxis(at, -1), lambda t, x, at: x.moveaxis(at, -1)),
    "expand_dims": along(lambda x, at: x.expand_dims(at), lambda t, x, at: x.unsqueeze(at)),
    "flip": along(lambda x, at: x.flip(at), lambda t, x, at: x.flip(at)),
    "repeat": along(lambda x, at: x.repeat(3, at), lambda t, x, at: x.repeat_interleave(3, at)),
    "split and concat": along(
        lambda x, at: ruda.concat(x.split([1, 3], at)[::-1], at),
        lambda t, x, at: t.cat(x.tensor_split([1, 3], at)[::-1], at),
    ),
    "overlapping slices": along(
        lambda x, at: x[1:] * x[:-1] + x[:1], lambda t, x, at: x[1:] * x[:-1] + x[:1], 1
    ),
    "stack": along(
        lambda x, at: ruda.stack([x, x * x], at), lambda t, x, at: t.stack([x, x * x], at)
    ),
    "pad": along(
        lambda x, at: x.pad((1, 2), at),
        lambda t, x, at: t.nn.functional.pad(x, (1, 2) * x.ndim, value=at),
    ),
    "tril": along(lambda x, k: x[None].tril(k), lambda t, x, k: x[None].tril(k)),
    "triu": along(lambda x, k: x[None].triu(k), lambda t, x, k: x[None].triu(k)),
    "take": along(
        lambda x, at: x.take([0, -1, 0], at),
        lambda t, x, at: x.index_select(at, t.tensor([0, x.shape[at] - 1, 0])),
        1,
    ),
    "sparse_take": along(
        lambda x, at: embedding("", ruda.Tensor([0, len(x) - 1, 0], x.backend), x, sparse=True),
        lambda t, x, at: x[[0, -1, 0]],
        1,
    ),
    "relu": unary(lambda x: apply(activations.RELU, x), lambda t, x: x.relu()),
    "sigmoid": unary(lambda x: apply(activations.SIGMOID, x), lambda t, x: x.sigmoid()),
    "softplus": unary(
        lambda x: apply(activations.SOFTPLUS, x), lambda t, x: t.nn.functional.softplus(x)
    ),
    "silu": unary(ruda.nn.silu, lambda t, x: t.nn.functional.silu(x)),
    "gelu": unary(
        lambda x: apply(activations.GELU, x, approximate=False),
        lambda t, x: t.nn.functional.gelu(x),
    ),
    "approximate gelu": unary(
        lambda x: apply(activations.GELU, x, approximate=True),
        lambda t, x: t.nn.functional.gelu(x, approximate="tanh"),
    ),
    "softmax": along(
        lambda x, at: apply(softmax.SOFTMAX, x, axis=at), lambda t, x, at: x.softmax(at), 1
    ),
    "log_softmax": along(
        lambda x, at: apply(softmax.LOG_SOFTMAX, x, axis=at),
        lambda t, x, at: x.log_softmax(at),
        1,
    ),
}


def _indices(draw, x, axis):
    shape = list(x.shape)
    shape[axis] = draw.integer(0, 5)
    return Draws(0).indices(x.shape[axis], shape)


@case
def gather(draw):
    x, axis = with_axis(draw, 1)
    return Call(
        lambda x, at: x.gather(at, axis),
        lambda t, x, at: x.gather(axis, at),
        [x, _indices(draw, x, axis)],
    )


@case
def scatter_add(draw):
    x, axis = with_axis(draw, 1)
    indices = _indices(draw, x, axis)
    return Call(
        lambda x, at, values: x.scatter_add(at, values, axis),
        lambda t, x, at, values: x.scatter_add(axis, at, values),
        [x, indices, normal(*indices.shape, seed=1)],
    )


@case
def matmul(draw):
    (first, second), (rows, depth, columns) = broadcastable(draw, 2), draw.integers(0, 4, 3)
    left, right = (*first, rows, depth), (*second, depth, columns)
    shapes = [draw.pick(shape, shape, (depth,)) for shape in (left, right)]
    operands = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
    return Call(lambda a, b: a @ b, lambda t, a, b: a @ b, operands)


@case
def einsum(draw):
    terms = ["".join(some_of(draw, "abcd")) for _ in range(draw.integer(1, 3))]
    output = "".join(label for label in some_of(draw, "abcd") if label in "".join(terms))
    sizes = {label: draw.integer(0, 3) for label in "abcd"}
    equation = f"{','.join(terms)}->{output}"
    return Call(
        lambda *xs: ruda.einsum(equation, *xs),
        lambda t, *xs: t.einsum(equation, *xs),
        [normal(*map(sizes.get, term), seed=at) for at, term in enumerate(terms)],
    )


@case
def cross_entropy(draw):
    rows, classes = draw.integer(0, 5), draw.integer(1, 5)
    return Call(
        lambda x, targets: apply(softmax.CROSS_ENTROPY, x, targets)[0],
        lambda t, x, targets: t.nn.functional.cross_entropy(x, targets, reduction="none"),
        [normal(rows, classes), np.arange(rows) % classes],
    )


@case
def attention(draw):
    queries, causal = draw.integer(1, 3), draw.flag()
    keys, is_bool = queries + draw.integer(0, 2), draw.flag()
    mask = normal(queries, keys, seed=1)

    def theirs(t, q, k, v, mask):
        scores = q @ k.mT * 0.7
        scores = scores.masked_fill(~mask, -math.inf) if is_bool else scores + mask
        hidden = t.ones(queries, keys, dtype=t.bool).triu(1 + keys - queries) & causal
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v

    inputs = [normal(1, 2, queries, 3), normal(1, 1, keys, 3, seed=2), normal(1, 1, keys, 2)]
    return Call(
        lambda *inputs: ruda.nn.attention(*inputs, causal, scale=0.7),
        theirs,
        [*inputs, (mask > 0) | (np.arange(keys) == 0) if is_bool else mask],
    )


@case
def scan(draw):
    x, reverse = normal(draw.integer(2, 4), 3), draw.flag()

    def theirs(t, x):
        return (x.flip(0).cumsum(0).flip(0) if reverse else x.cumsum(0)).sin()

    def ours(x):
        return ruda.scan(lambda total, x: (total + x, (total + x).sin()), x[0] * 0, x, reverse)[1]

    return Call(ours, theirs, [x])


@case
def append(draw):
    length, count, spare = draw.integer(0, 2), draw.integer(1, 2), draw.integer(0, 2)
    old = normal(2, length + count + spare, 3)
    return Call(
        lambda *inputs: apply(APPEND, *inputs),
        lambda t, old, new, *_: t.cat([old[:, :length], new, t.zeros(2, spare, 3).to(new)], 1),
        [old, normal(2, count, 3, seed=1), np.array(length), np.arange(count) + length],
    )


@case
def normalize(draw):
    shape, center = shape_of(draw, 1, 3), draw.flag()
    axes = tuple(sorted(some_of(draw, range(len(shape))))) or (0,)

    def theirs(t, x, gamma=1, beta=0):
        x = x - x.mean(axes, True) if center else x
        return x * (x.square().mean(axes, True) + 1e-3).rsqrt() * gamma + beta

    def ours(x, gamma=None, beta=None):
        return apply(norms.NORMALIZE, x, gamma, beta, axes=axes, epsilon=1e-3, center=center)[0]

    operands = [normal(*shape), normal(shape[-1], seed=1), normal(shape[-1], seed=2)]
    return Call(ours, theirs, operands[: draw.integer(1, 3)])


@case
def max_pool(draw):
    size, stride, dilation = (draw.integers(1, 3, 2) for _ in range(3))
    return Call(
        lambda x: apply(reductions.MAX_POOL, x, size=size, stride=stride, dilation=dilation)[0],
        lambda t, x: t.nn.functional.max_pool2d(x, size, stride, 0, dilation),
        [normal(2, 2, 7, 8)],
    )


@case
def convolve(draw):
    sizes, geometry = convolution_case(Random(draw.integer(0, 2**32)), most=2)
    stride, padding, dilation, groups = geometry

    def theirs(t, x, weight, bias=None):
        padded = t.nn.functional.pad(x, [end for ends in padding[::-1] for end in ends])
        function = getattr(t.nn.functional, f"conv{len(stride)}d")
        return function(padded, weight, bias, stride, 0, dilation, groups)

    return Call(
        lambda x, w, bias=None: apply(convolution.CONVOLUTION, x, w, bias, geometry=geometry),
        theirs,
        [normal(*shape, seed=at) / 2 for at, shape in enumerate(sizes[: draw.integer(2, 3)])],
    )


@case
def transposed_convolution(draw):
    stride, pad = draw.integer(1, 3), draw.integer(0, 3)
    how = {
        "shape": (2, 4, 7 * stride + 3 - 2 * pad),
        "geometry": convolution.Geometry((stride,), ((pad, pad),), (1,), 2),
    }
    return Call(
        lambda x, w: apply(convolution.CONVOLUTION_INPUT_BACKWARD, x, w, **how),
        lambda t, x, w: t.nn.functional.conv_transpose1d(x, w, None, stride, pad, groups=2),
        [normal(2, 6, 8), normal(6, 2, 3)],
    )


@case
def dropout(draw):
    p, x = draw.pick(0.0, 0.3, 1.0), normal(draw.integer(0, 5), 3)

    def ours(x):
        ruda.seed(1)
        return apply(random.DROPOUT, x, *random.key_on(x.backend), p=p)[0]

    def theirs(t, x):
        ruda.seed(1)
        draws = ruda.Tensor.random(tuple(x.shape), ruda.Distribution.Default, ruda.NumpyBackend())
        return x * t.tensor(draws.numpy() >= p) * (1 / (1 - p) if p < 1 else 0)

    return Call(ours, theirs, [x])


class _HypothesisDraws(Draws):
    def __init__(self, draw):
        self.draw = draw

    def integer(self, low, high):
        return self.draw(st.integers(low, high))


def _drawn_call(name, draw):
    return TABLE[name](_HypothesisDraws(draw))


def seeded_call(name, seed):
    return TABLE[name](Draws([seed, *name.encode()]))


for _path in sorted(Path(__file__).parent.glob("cases_*.py")):
    importlib.import_module(f"tests.tensor.{_path.stem}")

CASES = {name: functools.partial(_drawn_call, name) for name in TABLE}
