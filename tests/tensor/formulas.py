"""Every op of the tables beside a formula in NumPy, which shares no code with ruda.

Rows have 19 elements, so a kernel with 8 or 16 lanes has both whole vectors and a tail.
"""

import itertools
import math
import operator
import statistics
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import ruda
import ruda.functions.updates
from ruda import Tensor
from ruda.functions import elementary, gamma
from ruda.functions.normal import NORMAL_QUANTILE
from ruda.tensor import ops, random
from ruda.tensor.composites import (
    activations,
    attention,
    convolution,
    ctc,
    lookup,
    norms,
    quantized,
    reductions,
    softmax,
)
from ruda.tensor.composites.scan import DETACH
from ruda.tensor.dispatch import apply
from ruda.tensor.linalg import contract
from tests.oracles import normal


class Formula(NamedTuple):
    """`ours` takes a tensor for each of `arrays`, and `exact` takes them with floats in float64."""

    ours: Any
    exact: Any
    arrays: list


def values(*shape, seed=0):
    """Odd multiples of 1/64: exact in half precision, and away from the kinks at 0 and 1/2."""
    return (np.floor(normal(*shape, dtype="float64", seed=seed).clip(-3, 3) * 32) * 2 + 1) / 64


def distinct(*shape):
    """Values without ties. The largest of a row is often negative, unlike an unused lane's zero."""
    ranks = normal(math.prod(shape)).argsort().reshape(shape)
    return (ranks - ranks.size + 2.5) / 32


X, Y = values(3, 19), values(3, 19, seed=1)
POSITIVE = np.abs(Y) + 0.5
# Where two values tie, central differences give each of them half of the gradient, as ruda does.
PARTLY_X = np.where(np.arange(19) % 3 == 0, X, Y)
TIED = np.concatenate([distinct(3, 11), distinct(3, 11)[:, :8]], axis=1)
ROWS = np.array([2, 0, -1, 2, 1])
TARGETS = np.array([18, 0, 7])
erf = np.vectorize(math.erf)


def of(op, **attrs):
    """The op itself, and of several results the first."""

    def ours(*inputs):
        result = apply(op, *inputs, **attrs)
        return result[0] if isinstance(result, tuple) else result

    return ours


def like_numpy(op, *arrays):
    return Formula(of(op), getattr(np, op.name), list(arrays))


def alike(function, *arrays):
    """For a function that is spelled alike for tensors and arrays."""
    return Formula(function, function, list(arrays))


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _digamma(x):
    far = x + 100
    steps = (1 / (x[..., None] + np.arange(100))).sum(-1)
    return np.log(far) - 1 / (2 * far) - 1 / (12 * far**2) + 1 / (120 * far**4) - steps


def _approximate_gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _attention(q, k, v, mask):
    scores = q @ k.swapaxes(2, 3)
    scores = np.where(mask, scores * 0.7, -np.inf) if mask.dtype == bool else scores * 0.7 + mask
    queries, keys = scores.shape[-2:]
    return _softmax(np.where(np.tri(queries, keys, keys - queries), scores, -np.inf), -1) @ v


def _dequantized(codes, scales, offsets, bits):
    levels = codes if bits == 8 else np.concatenate([codes % 16, codes // 16], -1)
    return (levels * scales[..., None] + offsets[..., None]).reshape(len(codes), -1)


def _quantized(bits, by_rows=None):
    """Two groups of 19 bytes for each of 5 rows. A product leaves out the last 3 columns."""
    codes = (np.arange(190).reshape(5, 2, 19) * 37 % 256).astype("uint8")
    parts, width = [codes, values(5, 2) / 2**bits, values(5, 2, seed=1)], 38 * 8 // bits - 3
    if by_rows is None:
        return Formula(
            of(quantized.DEQUANTIZE, bits=bits), lambda *x: _dequantized(*x, bits), parts
        )

    def exact(x, *parts):
        matrix = _dequantized(*parts, bits)[:, :width]
        return x @ (matrix.T if by_rows else matrix)

    ours = of(quantized.QUANTIZED_PRODUCT, bits=bits, width=width, by_rows=by_rows)
    return Formula(ours, exact, [values(3, width if by_rows else 5), *parts])


def _ctc(x, target):
    """For one whole sequence, by probabilities and not their logarithms."""
    states = np.insert(target[0], range(target.size + 1), 0)
    skips = np.append([False, False], states[2:] != states[:-2])
    paths = np.eye(states.size)[0]
    for frame in np.exp(x[:, 0]):
        paths = (paths + np.append(0, paths[:-1]) + skips * np.roll(paths, 2)) * frame[states]
    return -np.log(paths[-2:].sum())


def _normalize(axes, center):
    def exact(x, gamma, beta):
        x = x - x.mean(axes, keepdims=True) if center else x
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + 0.01) * gamma + beta

    ours = of(norms.NORMALIZE, axes=axes, epsilon=0.01, center=center)
    return Formula(ours, exact, [values(5, 19), values(19), values(19, seed=1)])


def _windows(x, size, stride, dilation):
    spans = [gap * (length - 1) + 1 for length, gap in zip(size, dilation)]
    view = sliding_window_view(x, spans, range(-len(size), 0))
    return view[(..., *(slice(None, None, step) for step in (*stride, *dilation)))]


def _fold(x, shape, **window):
    result = np.zeros(math.prod(shape))
    np.add.at(result, _windows(np.arange(result.size).reshape(shape), **window), x)
    return result.reshape(shape)


def _add_rows(x, rows):
    return np.eye(4)[rows].T @ x


def _convolution(stride, dilation, groups):
    geometry = convolution.Geometry(stride, ((1, 0), (1, 2)), dilation, groups)

    def exact(x, weight, bias):
        patches = _windows(np.pad(x, ((0, 0), (0, 0), *geometry.padding)), (2, 3), stride, dilation)
        pairs = zip(np.split(patches, groups, 1), np.split(weight, groups))
        parts = [np.einsum("ncxyij,ocij->noxy", *pair) for pair in pairs]
        return np.concatenate(parts, 1) + bias[:, None, None]

    arrays = [values(2, 4, 4, 5), values(18, 4 // groups, 2, 3), values(18)]
    return Formula(of(convolution.CONVOLUTION, geometry=geometry), exact, arrays)


def _transposed_convolution():
    geometry = convolution.Geometry((2,), ((1, 0),), (1,))

    def exact(x, weight):
        result = np.zeros((2, 3, 12))
        for at in range(5):
            result[..., 2 * at : 2 * at + 3] += np.einsum("no,oci->nci", x[..., at], weight)
        return result[..., 1:]

    ours = of(convolution.CONVOLUTION_INPUT_BACKWARD, shape=(2, 3, 11), geometry=geometry)
    return Formula(ours, exact, [values(2, 4, 5), values(4, 3, 3)])


def _max_pool(**window):
    def exact(x):
        return _windows(x, **window).max((-2, -1))

    return Formula(of(reductions.MAX_POOL, **window), exact, [distinct(1, 5, 19)])


KEY = [np.array(0x13198A2E, "uint32"), np.array(0x03707344, "uint32")]


def _threefry(count):
    """Threefry-2x32 of the counters 0 to count - 1, round by round as in the Random123 paper."""
    keys = [int(KEY[0]), int(KEY[1]), int(KEY[0]) ^ int(KEY[1]) ^ 0x1BD11BDA]
    low, high = np.arange(count, dtype="uint32") + keys[0], np.full(count, keys[1], "uint32")
    for at, turn in zip(range(1, 21), itertools.cycle([13, 15, 26, 6, 17, 29, 16, 24])):
        low += high
        high = (high << turn | high >> 32 - turn) ^ low
        if at % 4 == 0:
            low += keys[at // 4 % 3]
            high += keys[(at // 4 + 1) % 3] + at // 4
    return low / 2**32, high / 2**32


def _sample(kind, exact):
    def ours(*key):
        dtype = key[0].backend.float_dtype
        dtype = np.dtype("float32") if dtype.itemsize == 2 else dtype
        return apply(random.SAMPLE, *key, 0.5, 2.0, kind=kind, shape=(57,), dtype=dtype)

    return Formula(lambda *key: ours(*key).astype("float32"), lambda *_: exact(*_threefry(57)), KEY)


def _dropout(x, *key):
    return x * (_threefry(x.size)[0].reshape(x.shape) >= 0.3) / 0.7


OVERLAPPING = {"size": (2, 3), "stride": (1, 2), "dilation": (2, 1)}
APART = {"size": (2, 2), "stride": (2, 3), "dilation": (1, 1)}

# The formulas of a group share one plan, since compiling takes most of the time.
GROUPS = {
    "signs and rounding": {
        op.name: like_numpy(op, X)
        for op in (ops.NEGATIVE, ops.ABS, ops.SIGN, ops.FLOOR, ops.CEIL, ops.RINT)
    },
    "functions": {
        **{op.name: like_numpy(op, X) for op in (ops.EXP, ops.EXPM1, ops.SIN, ops.COS, ops.TANH)},
        **{op.name: like_numpy(op, POSITIVE) for op in (ops.SQRT, ops.LOG, ops.LOG1P)},
        "erf": Formula(of(ops.ERF), erf, [X]),
    },
    "arithmetic": {
        **{op.name: like_numpy(op, X, Y) for op in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY)},
        "divide": like_numpy(ops.DIVIDE, X, POSITIVE),
        "power": like_numpy(ops.POWER, POSITIVE, X),
        "numbers": alike(lambda x: (2.5 - x) * 3 / 7 + 1, X),
    },
    "division with a remainder": {
        op.name: like_numpy(op, X, np.ceil(POSITIVE) / 2)
        for op in (ops.FLOOR_DIVIDE, ops.REMAINDER)
    },
    "choices": {
        **{op.name: like_numpy(op, X, PARTLY_X) for op in (ops.MAXIMUM, ops.MINIMUM)},
        "where": Formula(ruda.where, np.where, [X < Y, X, Y]),
        "cast": Formula(lambda x: x.astype("float64").astype(x.dtype), operator.pos, [X]),
        "full and arange": Formula(
            lambda x: x * Tensor.arange(19, x.backend) + x.full_like(2.5),
            lambda x: x * np.arange(19) + 2.5,
            [X],
        ),
    },
    "activations": {
        "relu": Formula(of(activations.RELU), lambda x: np.maximum(x, 0), [X]),
        "sigmoid": Formula(of(activations.SIGMOID), lambda x: 1 / (1 + np.exp(-x)), [X]),
        "softplus": Formula(of(activations.SOFTPLUS), lambda x: np.logaddexp(0, x), [X]),
        "silu": Formula(of(activations.SILU), lambda x: x / (1 + np.exp(-x)), [X]),
        "gelu": Formula(
            of(activations.GELU, approximate=False), lambda x: x / 2 * (1 + erf(x / 2**0.5)), [X]
        ),
        "hard_sigmoid": Formula(ruda.nn.hard_sigmoid, lambda x: (x / 6 + 0.5).clip(0, 1), [X * 4]),
        "hard_swish": Formula(ruda.nn.hard_swish, lambda x: x * (x / 6 + 0.5).clip(0, 1), [X * 4]),
        "approximate gelu": Formula(of(activations.GELU, approximate=True), _approximate_gelu, [X]),
    },
    "reductions": {
        "sum": alike(lambda x: x.sum(1, keepdims=True), X),
        "any and all": alike(lambda x: (x > 1.5).any(1) ^ (x > -1.5).all(1), X),
        "mean as one op": Formula(
            lambda x: apply(reductions.SUM_AS, x, axes=(1,), dtype=x.dtype, is_mean=True),
            lambda x: x.mean(1, keepdims=True),
            [X],
        ),
        "max": alike(lambda x: x.max(1, keepdims=True), TIED),
        "min": alike(lambda x: x.min(1, keepdims=True), -TIED),
    },
    "scans and order": {
        "cumsum": alike(lambda x: x.cumsum(1), X),
        "cumprod": alike(lambda x: x.cumprod(0), X),
        "cumprod of integers": alike(lambda x: x.cumprod(0), TARGETS),
        "argmax": alike(lambda x: x.argmax(1), TIED),
        "argsort": Formula(lambda x: x.argsort(1), lambda x: x.argsort(1, kind="stable"), [TIED]),
    },
    "views": {
        "reshape": alike(lambda x: x.reshape(19, 3), X),
        "transpose": alike(lambda x: x.transpose(1, 2, 0).reshape(-1), values(2, 3, 19)),
        "slice": alike(lambda x: x[1:, ::-2], X),
        "broadcast": Formula(
            lambda x: x.broadcast_to(3, 19), lambda x: np.broadcast_to(x, (3, 19)), [X[:, :1]]
        ),
        "assemble": Formula(
            lambda a, b: ruda.concat([a, b], 1).pad((1, 2)),
            lambda a, b: np.pad(np.concatenate([a, b], 1), (1, 2)),
            [X, Y],
        ),
    },
    "windows": {
        "windows": Formula(
            of(ops.WINDOWS, **OVERLAPPING), lambda x: _windows(x, **OVERLAPPING), [values(4, 19)]
        ),
        "fold": Formula(
            of(ops.FOLD, shape=(4, 19), **APART),
            lambda x: _fold(x, (4, 19), **APART),
            [values(2, 6, 2, 2)],
        ),
    },
    "rows": {
        "take": alike(lambda x, rows: x[rows], X, ROWS),
        "sparse_take": Formula(
            of(lookup.SPARSE_TAKE, padding=None), lambda x, rows: x[rows], [X, ROWS % 3]
        ),
        "add_rows": Formula(of(ops.ADD_ROWS, shape=(4, 19)), _add_rows, [values(5, 19), ROWS % 3]),
    },
    "elementary functions": {
        **{
            op.name: Formula(of(op), getattr(np, op.name), arrays)
            for arrays, names in [
                ([X / 4], "TAN ASIN ACOS ATANH"),
                ([X], "ATAN SINH COSH ASINH"),
                ([POSITIVE + 1], "ACOSH LOG2 LOG10"),
                ([X, Y], "ATAN2 HYPOT LOGADDEXP"),
            ]
            for op in map(vars(elementary).get, names.split())
        },
        "rsqrt": Formula(of(elementary.RSQRT), lambda x: x**-0.5, [POSITIVE]),
    },
    "special functions": {
        "lgamma": Formula(of(gamma.LGAMMA), np.vectorize(math.lgamma), [POSITIVE]),
        "digamma": Formula(of(gamma.POLYGAMMA, order=0), _digamma, [POSITIVE]),
        "normal quantile": Formula(
            of(NORMAL_QUANTILE),
            np.vectorize(statistics.NormalDist().inv_cdf),
            [(np.floor(X * 8) + 32.5) / 64],
        ),
    },
    "updates": {
        "max at rows": Formula(
            lambda x, values: x.at[ROWS].max(values),
            lambda x, values: np.maximum(x, [values[at == ROWS % 3].max(0) for at in range(3)]),
            [X + 1 / 128, distinct(5, 19) + 1.5],
        ),
    },
    "contract": {
        "contract": Formula(
            lambda a, b, bias: contract("bik,bkj->bij", a, b, bias),
            lambda a, b, bias: a @ b + bias,
            [values(2, 7, 5), values(2, 5, 37), values(37)],
        ),
    },
    "softmax": {
        "softmax": Formula(of(softmax.SOFTMAX, axis=1), lambda x: _softmax(x, 1), [X]),
        "log_softmax": Formula(
            of(softmax.LOG_SOFTMAX, axis=1), lambda x: np.log(_softmax(x, 1)), [Y]
        ),
    },
    "softmax across rows": {
        "softmax": Formula(of(softmax.SOFTMAX, axis=0), lambda x: _softmax(x, 0), [X]),
    },
    "cross_entropy": {
        "cross_entropy": Formula(
            of(softmax.CROSS_ENTROPY),
            lambda x, targets: -np.log(_softmax(x, 1)[range(3), targets]),
            [X, TARGETS],
        ),
    },
    "ctc": {
        "ctc": Formula(
            lambda x, y: ruda.nn.ctc_loss(x, y, [30], [19], reduction="sum"),
            _ctc,
            [values(30, 1, 3) / 2, (Y[:1] > 0) + 1],
        ),
        # Devices without the kernels loop over these. The first result of each is the blanks'.
        "a step": Formula(
            lambda *xs: of(ctc.CTC_STEP)(*(x.detach() for x in xs)),
            lambda a, b, _, c, same: np.logaddexp(a, np.insert(b[:, :-1], 0, -np.inf, 1)) + c,
            [X, Y, X, Y[:, :1], X < Y],
        ),
        "a step back": Formula(
            lambda *xs: of(ctc.CTC_STEP_BACK)(*(x.detach() for x in xs)),
            lambda a, b, p, q, same: (a + b * q * ~same) * (1 - p) + b * q * same,
            [X, Y, Y / 4, X / 4, X < Y],
        ),
    },
    "attention": {
        name: Formula(
            lambda *inputs: ruda.nn.attention(*inputs, causal=True, scale=0.7),
            _attention,
            [values(1, 2, 3, 2), values(1, 1, 19, 2), values(1, 1, 19, 3), mask],
        )
        for name, mask in {"a mask that hides": Y > -0.5, "a mask that is added": Y}.items()
    },
    "append, scan and topk": {
        "append": Formula(
            of(attention.APPEND),
            lambda old, new, *_: np.hstack([old[:, :4], new, np.zeros((3, 13))]),
            [X, values(3, 2), np.array(4), np.array([4, 5])],
        ),
        "append without a gradient": Formula(
            of(attention.APPEND),
            lambda old, new, *_: np.hstack([old[:, :1], new, old[:, 2:] * 0]),
            [np.arange(6).reshape(2, 3), np.array([[7], [8]]), np.array(1), np.array([1])],
        ),
        "detach": Formula(lambda x: x * apply(DETACH, x).sign(), np.abs, [X]),
        "scan": Formula(
            lambda x, w: ruda.scan(lambda h, x: (h * w + x, h * h), x[0], x)[1],
            lambda x, w: np.stack([x[0], x[0] * w + x[0], (x[0] * w + x[0]) * w + x[1]]) ** 2,
            [X, values(19)],
        ),
        "topk": Formula(lambda x: x.topk(4)[0], lambda x: -np.sort(-x)[:, :4], [X]),
    },
    "normalize": {
        "layer norm": _normalize((1,), center=True),
        "root mean square across rows": _normalize((0,), center=False),
    },
    "quantized": {
        "8 bits": _quantized(8),
        "4 bits": _quantized(4),
        "a product with the rows": _quantized(4, by_rows=True),
        "a product with the columns": _quantized(8, by_rows=False),
    },
    "max_pool": {"max_pool": _max_pool(**OVERLAPPING)},
    "convolution": {
        "plain": _convolution((1, 1), (1, 1), 1),
        "transposed": _transposed_convolution(),
        "strided, dilated and grouped": _convolution((2, 1), (1, 2), 2),
    },
    "random": {
        "uniform": _sample("uniform", lambda low, high: 0.5 + 2 * low),
        "normal": _sample(
            "normal",
            lambda low, high: 0.5 + 2 * np.sqrt(-2 * np.log(low)) * np.cos(2 * np.pi * high),
        ),
        "dropout": Formula(of(random.DROPOUT, p=0.3), _dropout, [X, *KEY]),
    },
}
