"""What the cases of all topics are made of. A case draws its arguments, and gives a `Call`."""

from typing import Any, NamedTuple

import numpy as np

from tests.oracles import normal

TABLE = {}


class Call(NamedTuple):
    """`theirs` takes the module `torch` and then the same tensors as `ours`."""

    ours: Any
    theirs: Any
    arrays: list


def case(function, name=None):
    TABLE[name or function.__name__] = function
    return function


def shape_of(draw, min_dims=0, min_side=0, max_dims=4):
    """One empty axis empties the whole tensor, so most shapes may have none."""
    min_side = draw.pick(max(min_side, 1), max(min_side, 1), min_side)
    return draw.integers(min_side, 4, draw.integer(min_dims, max_dims))


def some_of(draw, items):
    """Any subset, in any order."""
    rest = list(items)
    return [rest.pop(draw.integer(0, len(rest) - 1)) for _ in range(draw.integer(0, len(rest)))]


def broadcastable(draw, max_dims):
    whole = shape_of(draw, max_dims, 0, max_dims)
    tails = [whole[draw.integer(0, max_dims) :] for _ in range(2)]
    return [tuple(draw.pick(size, size, 1) for size in tail) for tail in tails]


def pair(draw):
    return [normal(*shape, seed=at) for at, shape in enumerate(broadcastable(draw, 3))]


def with_axis(draw, min_side=0):
    shape = shape_of(draw, 1, min_side)
    return normal(*shape), draw.integer(-len(shape), len(shape) - 1)


def positive(x):
    return np.asarray(np.abs(x) + np.float32(0.5))


def whole(x):
    return np.asarray(x * 20).astype("int32")


def unary(ours, theirs, prepare=np.asarray):
    return lambda draw: Call(ours, theirs, [prepare(normal(*shape_of(draw)))])


def method(name, prepare=np.asarray):
    return unary(lambda x: getattr(x, name)(), lambda t, x: getattr(t, name)(x), prepare)


def operator(function, first=np.asarray, second=np.asarray, theirs=None):
    def drawn(draw):
        a, b = pair(draw)
        operands = [first(a), second(b)]
        peer = theirs or (lambda t, *xs: function(*xs))
        form = "tensors" if theirs else draw.pick("tensors", "left", "right")
        if form == "tensors":
            return Call(function, peer, operands)
        number = operands.pop(form == "right").dtype.type(2.5).item()
        bound = (
            (lambda x: function(x, number)) if form == "right" else lambda x: function(number, x)
        )
        return Call(bound, lambda t, x: bound(x), operands)

    return drawn


def reduction(name, theirs, min_side=0, prepare=np.asarray):
    def drawn(draw):
        shape, keep = shape_of(draw, 0, min_side), draw.flag()
        axes = tuple(axis - len(shape) * draw.flag() for axis in some_of(draw, range(len(shape))))
        axes = axes or None
        every = tuple(range(len(shape))) if axes is None else axes
        return Call(
            lambda x: getattr(x, name)(axes, keep),
            lambda t, x: theirs(t, x, every, keep),
            [prepare(normal(*shape))],
        )

    return drawn


def along(ours, theirs, min_side=0):
    def drawn(draw):
        x, axis = with_axis(draw, min_side)
        return Call(lambda x: ours(x, axis), lambda t, x: theirs(t, x, axis), [x])

    return drawn
