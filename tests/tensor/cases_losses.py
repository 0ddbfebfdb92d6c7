"""CTC, sampling on a grid, and the activations and losses that are made of several ops."""

import functools

import numpy as np

from ruda import nn
from tests.oracles import normal
from tests.tensor.drawing import Call, along, case, positive, shape_of, with_axis

REDUCTIONS = "mean", "sum", "none"


def _activation(name, theirs, *settings):
    def drawn(draw):
        given = [draw.pick(*options) for options in settings]
        return Call(
            lambda x: getattr(nn, name)(x, *given),
            lambda t, x: theirs(t.nn.functional, x, *given),
            [np.asarray(normal(*shape_of(draw, max_dims=2)) * 3)],
        )

    case(drawn, name)


_activation("celu", lambda f, x, alpha: f.celu(x, alpha), (1.0, 0.4, -3.0))
_activation("selu", lambda f, x: f.selu(x))
_activation("softsign", lambda f, x: f.softsign(x))
_activation("hard_swish", lambda f, x: f.hardswish(x))
_activation("hard_sigmoid", lambda f, x, a, b: (x * a + b).clamp(0, 1), (0.2, -0.3), (0.5, 0.1))
_activation("hard_shrink", lambda f, x, at: f.hardshrink(x, at), (0.5, 2))
_activation("soft_shrink", lambda f, x, at: f.softshrink(x, at), (0.5, 2))
_activation(
    "shrink", lambda f, x, at, bias: (x - x.sign() * bias) * (x.abs() > at), (0.5, 2), (0.3, -1)
)
_activation("thresholded_relu", lambda f, x, at: f.threshold(x, at, 0), (1.0, -0.5))
case(
    lambda draw: Call(
        lambda x: nn.softplus(x, 2.5),
        lambda t, x: t.nn.functional.softplus(x, 2.5),
        [normal(*shape_of(draw, max_dims=2))],
    ),
    "softplus_with_beta",
)
case(along(nn.softmin, lambda t, x, axis: t.nn.functional.softmin(x, axis)), "softmin")
case(
    along(nn.quiet_softmax, lambda t, x, axis: x.exp() / (1 + x.exp().sum(axis, True))),
    "quiet_softmax",
)


@case
def glu(draw):
    x, axis = with_axis(draw, 1)
    return Call(
        lambda x: nn.glu(x, axis),
        lambda t, x: t.nn.functional.glu(x, axis),
        [np.concatenate([x, x + 1], axis)],
    )


def _loss(draw, name, arrays, peer_options=None, **options):
    reduction = draw.pick(*REDUCTIONS)
    return Call(
        functools.partial(getattr(nn, name), reduction=reduction, **options),
        lambda t, *xs: getattr(t.nn.functional, name)(
            *xs, reduction=reduction, **(options if peer_options is None else peer_options(t))
        ),
        arrays,
    )


def _two_alike(draw, min_dims=0):
    shape = shape_of(draw, min_dims, 1, 2)
    return [normal(*shape, seed=seed) for seed in range(2)]


@case
def smooth_l1_loss(draw):
    return _loss(draw, "smooth_l1_loss", _two_alike(draw), beta=draw.pick(1.0, 0.3, 0.0))


@case
def lp_loss(draw):
    p = draw.pick(0.7, 1, 2, 3, 1.5)
    return Call(
        lambda x, y: nn.lp_loss(x, y, p=p),
        lambda t, x, y: ((x - y).abs() ** p).mean(),
        _two_alike(draw),
    )


@case
def binary_cross_entropy(draw):
    arrays = [np.asarray(1 / (1 + np.exp(-x))) for x in _two_alike(draw, 1)]
    weights = draw.pick(None, positive(normal(arrays[0].shape[-1])))

    def peer_options(t):
        return {} if weights is None else {"weight": t.tensor(weights)}

    return _loss(draw, "binary_cross_entropy", arrays, peer_options, weights=weights)


@case
def poisson_nll_loss(draw):
    (x, counts), log_input = _two_alike(draw), draw.flag()
    arrays = [x if log_input else positive(x), positive(counts)]
    return _loss(draw, "poisson_nll_loss", arrays, log_input=log_input, full=draw.flag())


@case
def cosine_embedding_loss(draw):
    shape = (*draw.integers(1, 4, draw.integer(0, 1)), draw.integer(2, 4))
    targets = np.where(normal(*shape[:-1]) > 0, 1, -1)
    arrays = [normal(*shape), normal(*shape, seed=1), targets]
    return _loss(draw, "cosine_embedding_loss", arrays, margin=draw.pick(0.0, -0.5, 0.3))


@case
def ctc_loss(draw):
    """Through `log_softmax`, without which PyTorch's gradient is not that of its loss."""
    time, batch, classes, most = draw.integer(1, 4), draw.integer(1, 2), 3, draw.integer(1, 2)
    options = {"blank": draw.integer(0, 2), "reduction": draw.pick(*REDUCTIONS)}
    options["zero_infinity"] = True
    targets = np.reshape(draw.integers(1, 2, batch * most), (batch, most)) + options["blank"]
    lengths = [draw.integers(1, time, batch), draw.integers(0, most, batch)]
    return Call(
        lambda x, *rest: nn.ctc_loss(nn.log_softmax(x), *rest, **options),
        lambda t, x, *rest: t.nn.functional.ctc_loss(x.log_softmax(-1), *rest, **options),
        [normal(time, batch, classes), targets % classes, *map(np.array, lengths)],
    )


@case
def grid_sample(draw):
    rank, batch = draw.pick(2, 2, 3), draw.integer(1, 2)
    mode = draw.pick("bilinear", "nearest", *["bicubic"] * (rank == 2))
    options = mode, draw.pick("zeros", "border", "reflection"), draw.flag()
    space, points = draw.integers(1, 4, rank), draw.integers(1, 2, rank)
    return Call(
        lambda x, grid: nn.grid_sample(x, grid, *options),
        lambda t, x, grid: t.nn.functional.grid_sample(x, grid, *options),
        [normal(batch, draw.integer(1, 2), *space), normal(batch, *points, rank)],
    )


@case
def affine_grid(draw):
    rank, is_aligned = draw.integer(2, 3), draw.flag()
    shape = (draw.integer(1, 2), 1, *draw.integers(1 + is_aligned, 3, rank))
    return Call(
        lambda transform: nn.affine_grid(transform, shape, is_aligned),
        lambda t, transform: t.nn.functional.affine_grid(transform, shape, is_aligned),
        [normal(shape[0], rank, rank + 1)],
    )
