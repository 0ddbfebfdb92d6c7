"""The cases of `ruda.functions`."""

import numpy as np

import ruda
import ruda.functions.updates
from ruda import array_api as xp
from ruda.functions.normal import NORMAL_QUANTILE
from ruda.tensor.dispatch import apply
from tests.oracles import normal
from tests.tensor.drawing import (
    TABLE,
    Call,
    along,
    case,
    method,
    operator,
    positive,
    shape_of,
    some_of,
    unary,
)


def _update(name, reduce):
    def drawn(draw):
        shape, count = (draw.integer(1, 4), *shape_of(draw, max_dims=2)), draw.integer(0, 6)
        rows = np.array(draw.integers(0, shape[0] - 1, count), "int64")

        def theirs(t, x, rows, values):
            if reduce is not None:
                at = rows.reshape(-1, *[1] * (x.ndim - 1)).expand(values.shape)
                return x.scatter_reduce(0, at, values, reduce)
            x = x.clone()
            for row, value in zip(rows, values):
                x[row] = value
            return x

        arrays = [normal(*shape), rows, normal(count, *shape[1:], seed=1)]
        return Call(lambda x, rows, values: getattr(x.at[rows], name)(values), theirs, arrays)

    return drawn


_REDUCTIONS = {"set": None, "add": "sum", "multiply": "prod", "min": "amin", "max": "amax"}
TABLE |= {f"at {name}": _update(name, reduce) for name, reduce in _REDUCTIONS.items()}


@case
def at_a_slice_and_a_mask(draw):
    x = normal(draw.integer(1, 5), draw.integer(1, 4))

    def ours(x, row, factor):
        return x.at[1::2].set(row).at[x > 0].multiply(factor)

    def theirs(t, x, row, factor):
        changed = x.clone()
        changed[1::2] = row
        return t.where(x > 0, changed * factor, changed)

    return Call(ours, theirs, [x, normal(x.shape[1], seed=1), normal(seed=2)])


@case
def one_hot(draw):
    indices = np.asarray(np.abs(normal(*shape_of(draw)) * 9).astype("int64") % 5)
    return Call(
        lambda x: ruda.one_hot(x, 5),
        lambda t, x: t.nn.functional.one_hot(x, 5).float(),
        [indices],
    )


def _within_one(x):
    return np.asarray(np.tanh(x) * np.float32(0.9))


def _off_the_poles(x):
    return np.asarray(np.round(x * 4) + _within_one(x * 9) / 4 + np.float32(0.5))


def _standard(name, prepare=np.asarray):
    return unary(getattr(xp, name), lambda t, x: getattr(t, name)(x), prepare)


def _standard_pair(name):
    return operator(getattr(xp, name), theirs=lambda t, a, b: getattr(t, name)(a, b))


TABLE |= {name: _standard(name) for name in ("atan", "sinh", "cosh", "asinh", "trunc")}
TABLE |= {name: _standard(name, _within_one) for name in ("tan", "asin", "acos", "atanh")}
TABLE |= {name: _standard(name, positive) for name in ("log2", "log10")}
TABLE |= {name: _standard_pair(name) for name in ("atan2", "hypot", "logaddexp", "copysign")}
TABLE |= {
    "acosh": _standard("acosh", lambda x: np.asarray(positive(x) + np.float32(1))),
    "rsqrt": method("rsqrt", positive),
    "lgamma": unary(ruda.lgamma, lambda t, x: x.double().lgamma().to(x), _off_the_poles),
    "normal quantile": unary(
        lambda p: apply(NORMAL_QUANTILE, p),
        lambda t, p: t.special.ndtri(p),
        lambda x: np.asarray(_within_one(x) / 2 + np.float32(0.5)),
    ),
    "cummax": along(ruda.cummax, lambda t, x, at: x.cummax(at)[0]),
    "cummin": along(ruda.cummin, lambda t, x, at: x.cummin(at)[0]),
    "median": along(ruda.median, lambda t, x, at: x.quantile(0.5, at), 1),
    "roll": along(lambda x, at: xp.roll(x, -5, axis=at), lambda t, x, at: x.roll(-5, at)),
    "tile": unary(lambda x: xp.tile(x, (2, 1, 3)), lambda t, x: x.tile((2, 1, 3))),
    "searchsorted": along(
        lambda x, at: xp.searchsorted(x.flatten().sort(), x.round()),
        lambda t, x, at: t.searchsorted(x.flatten().sort()[0], x.round()),
    ),
}


@case
def unfold(draw):
    size, step, axis = draw.integer(1, 4), draw.integer(1, 3), draw.integer(-2, 1)
    return Call(
        lambda x: ruda.unfold(x, size, step, axis=axis),
        lambda t, x: x.unfold(axis, size, step),
        [normal(*draw.integers(4, 6, 2))],
    )


@case
def pad_modes(draw):
    mode, name = draw.pick(("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular"))
    left, right, top, bottom = draw.integers(0, 2, 4)
    return Call(
        lambda x: x.pad([(0, 0), (top, bottom), (left, right)], mode=mode),
        lambda t, x: t.nn.functional.pad(x, (left, right, top, bottom), name),
        [normal(2, *draw.integers(3, 4, 2))],
    )


@case
def einsum_with_ellipses_and_diagonals(draw):
    sizes, batch = {label: draw.integer(1, 3) for label in "abc"}, draw.integers(1, 3, 2)
    terms, arrays = [], []
    for seed in range(draw.integer(1, 3)):
        labels = [draw.pick(*"abc") for _ in range(draw.integer(0, 3))]
        shape, at = [sizes[label] for label in labels], draw.integer(0, len(labels))
        if draw.flag():
            labels.insert(at, "...")
            shape[at:at] = [draw.pick(size, 1) for size in batch[draw.integer(0, 2) :]]
        terms.append("".join(labels))
        arrays.append(normal(*shape, seed=seed))
    output = [label for label in some_of(draw, "abc") if label in "".join(terms)]
    output.insert(draw.integer(0, len(output)), "...")
    equation = f"{','.join(terms)}->{''.join(output)}"
    return Call(
        lambda *xs: ruda.einsum(equation, *xs), lambda t, *xs: t.einsum(equation, *xs), arrays
    )
