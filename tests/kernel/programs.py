"""Seeded random programs, each run as one plan and op by op, and on the CPU in NumPy too."""

import itertools
import math
import random
from unittest import mock

import numpy as np

import ruda
from ruda.backend import numpy_backend
from ruda.tensor import dispatch, dtypes
from ruda.tensor.composites import convolution, reductions
from tests.oracles import LAYOUTS, assert_close, is_float, laid_out

FLOATS = ["float32", "float32", "float64", "float16", "bfloat16"]
DTYPES = [*FLOATS, "bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 67, 130]


def unplanned():
    """A context in which the CPU leaves to NumPy every op that NumPy has, whatever its size."""
    sizes = {op: size and math.inf for op, size in numpy_backend._PLANNED_FROM.items()}
    return mock.patch.multiple(numpy_backend, _PLANNED_FROM=sizes, _SEVERAL=math.inf)


def check_plan(device, function, arrays, layouts, tolerance=None):
    plain = [laid_out(x, device) for x in arrays]
    with unplanned():
        expected = function(*plain)
    tensors = [laid_out(x, device, layout) for x, layout in zip(arrays, itertools.cycle(layouts))]
    for results in (device._fuse(function)(*tensors), function(*plain)):
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted, tolerance)
    for tensor, array in zip(tensors, arrays):
        assert_close(tensor, array, 0)


def small_integers(rng, shape, dtype):
    """Values on which the order of a sum does not matter."""
    low = 0 if dtype[0] == "u" or dtype == "bool" else -4
    values = np.random.default_rng(rng.getrandbits(32)).integers(low, 5, shape)
    return np.asarray(values % 2 if dtype == "bool" else values).astype(dtypes.resolve(dtype))


def _some_axes(rng, x):
    return tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)


def _partner(rng, x, values):
    def fits(y):
        pairs = list(zip(x.shape[::-1], y.shape[::-1]))
        sizes = all(1 in pair or pair[0] == pair[1] for pair in pairs)
        return sizes and math.prod(np.broadcast_shapes(x.shape, y.shape)) < 200_000

    return rng.choice([y for y in values if fits(y)] or [x])


def _elementwise(rng, x, values):
    y = _partner(rng, x, values)
    choices = [
        lambda: x + y,
        lambda: x * y.clip(max=3),
        lambda: ruda.maximum(x, y),
        lambda: ruda.minimum(x, 2),
        lambda: ruda.where(x < y, x, y),
        lambda: ruda.where(x == y, 3, y),
        lambda: x >= y,
        lambda: x.abs() + x.full_like(1),
        lambda: x * 0.5 + 2,
        lambda: x.clip(0, 100).astype(rng.choice(DTYPES)),
    ]
    if "bool" not in (x.dtype, y.dtype):
        choices += [lambda: x - y, lambda: -x, x.sign, lambda: x % 3, lambda: x // (y * y + 1)]
    if is_float(x):
        choices += [x.floor, x.ceil, x.round, lambda: x / 4, x.isfinite]
    elif x.dtype != "bool" and not is_float(y):
        choices += [lambda: x & y, lambda: x ^ y, lambda: ~x | y, lambda: x << 2, lambda: x >> 1]
        choices += [lambda: x**2]
    return rng.choice(choices)()


def _reduction(rng, x, values):
    name = rng.choice(["sum", "sum", "any", "all", *["max", "min"] * bool(x.size)])
    x = x.clip(max=50).clip(min=-50) if is_float(x) else x
    return getattr(x, name)(_some_axes(rng, x), keepdims=rng.random() < 0.7)


def _view(rng, x, values):
    def piece(size):
        ends = (rng.choice([None, None, rng.randint(-size, size)]) for _ in range(2))
        return slice(*ends, rng.choice([1, 1, 2, 3, -1, -2]))

    return rng.choice(
        [
            lambda: x[tuple(map(piece, x.shape))],
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape(rng.sample(x.shape, x.ndim)),
            lambda: x.flip(_some_axes(rng, x)),
            lambda: x.expand_dims(rng.randint(0, x.ndim)),
            lambda: x.broadcast_to(2, *(3 if size == 1 else size for size in x.shape)),
            x.flatten,
        ]
    )()


def _along_an_axis(rng, x, values):
    x = x if x.ndim else x.flatten()
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    choices = [
        lambda: ruda.concat([x, *[y for y in values if y.shape == x.shape][:2]], axis),
        lambda: x.pad([(rng.randint(0, 2), rng.randint(0, 1)) for _ in x.shape], rng.randint(0, 1)),
        lambda: x.cumsum(axis),
        lambda: x.argsort(axis, rng.random() < 0.5),
        lambda: x.sort(axis),
        lambda: x[..., None].triu(rng.randint(-2, 2)),
        lambda: ruda.Tensor.arange(size, x.backend).reshape(size, *[1] * (x.ndim - axis - 1)) + x,
    ]
    if x.size:
        places = [rng.randrange(-size, size) for _ in range(rng.randint(0, 5))]
        first = x.argmax(axis, keepdims=True)
        choices += [
            lambda: x.take(places, axis),
            lambda: x.gather(first, axis),
            lambda: x.scatter_add(first.broadcast_to(x.shape), x, axis),
        ]
    if x.dtype != "bool" and x.ndim > 1 and x.size * x.shape[-2] < 200_000 * x.shape[-1]:
        small = x.clip(max=3).clip(min=-3 * (x.dtype.kind != "u"))
        choices.append(lambda: small @ small.swapaxes(-1, -2))
    return rng.choice(choices)()


def mixed(seed):
    """Element-wise ops, reductions, views and ops without a kernel, in any order."""
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(0, 4))]
    while math.prod(shape) > 30_000:
        shape.pop()
    shapes = [shape, *([rng.choice([n, n, 1]) for n in shape][rng.randint(0, 1) :] for _ in "ab")]
    dtype = rng.choice(DTYPES)
    arrays = [small_integers(rng, s, rng.choice([dtype, dtype, *DTYPES[:1]])) for s in shapes]
    kinds = [_elementwise] * 4 + [_reduction] * 2 + [_view] * 2 + [_along_an_axis]

    def function(*inputs):
        rng, values = random.Random(-seed), list(inputs)
        for _ in range(rng.randint(2, 10)):
            x = rng.choice([values[-1], values[-1], rng.choice(values)])
            x = x if x.size < 100_000 and x.ndim < 6 else inputs[0]
            values.append(rng.choice(kinds)(rng, x, values))
        return [values[-1], *rng.sample(values, rng.randint(0, 3))]

    return function, arrays, rng.choices(LAYOUTS, k=3)


def long_reduction(seed):
    """Lengths around those from which a reduction is cut into stages, and primes."""
    rng = random.Random(seed)
    long = rng.choice([65, 127, 128, 1009, 4096, 16385, 16411, 40_000, 65_537, 131_072])
    shape = [long, *(rng.choice([1, 2, 3, 9, 70]) for _ in range(rng.randint(0, 2)))]
    while math.prod(shape) > 700_000:
        shape.pop()
    rng.shuffle(shape)
    axes = tuple(axis for axis, size in enumerate(shape) if size == long or rng.random() < 0.4)
    first, second = rng.choices(["sum", "max", "min"], k=2)
    dtype = rng.choice(["float32", "float32", "float64", "int32", "int16"])

    def function(x, y):
        product = x * y
        total = getattr(product, first)(axes, keepdims=True)
        shifted = x - total.clip(-3, 3)
        return [total, getattr(shifted, second)(axes), shifted, product][: 1 + seed % 4]

    shapes = [shape, [rng.choice([1, size]) for size in shape]]
    return function, [small_integers(rng, s, dtype) for s in shapes], rng.choices(LAYOUTS, k=2)


def contraction(seed):
    rng = random.Random(seed)
    roles = rng.choices(["left", "right", "depth", "batch"], [3, 3, 3, 1], k=rng.randint(1, 5))
    sizes = [rng.choice([*SIZES, 265, 385, 530, 1601]) for _ in roles]
    while math.prod(sizes) > 20_000_000:
        sizes[sizes.index(max(sizes))] //= 3
    terms = []
    for absent in ("right", "left", "depth"):
        terms.append([at for at, role in enumerate(roles) if role != absent])
        rng.shuffle(terms[-1])
    equation = "{},{}->{}".format(*("".join("abcde"[at] for at in term) for term in terms))
    shapes = [[sizes[at] for at in term] for term in terms]
    shapes[2] = [rng.choice([1, 1, size]) for size in shapes[2][:-1]] + shapes[2][-1:]
    dtype = rng.choice(FLOATS)

    def function(a, b, bias):
        return [ruda.tensor.linalg.contract(equation, a, b, bias if seed % 2 else None)]

    return function, [small_integers(rng, s, dtype) for s in shapes], rng.choices(LAYOUTS, k=3)


def convolution_case(rng, most=9):
    """The shapes of an input, a weight and a bias, and a geometry that fits them."""
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    kernel, stride, dilation = (
        tuple(rng.choices(options, k=rank)) for options in ([1, 2, 3], [1, 1, 1, 2, 3], [1, 1, 2])
    )
    padding = tuple((rng.randint(0, 2), rng.randint(0, 2)) for _ in range(rank))
    space = [
        max(gap * (k - 1) + 1 - sum(ends), 1) + rng.randint(0, most // rank)
        for k, gap, ends in zip(kernel, dilation, padding)
    ]
    batch, c_in, c_out = rng.randint(1, 3), rng.randint(1, most), rng.randint(1, 2 * most)
    shapes = [(batch, c_in * groups, *space), (c_out * groups, c_in, *kernel), (c_out * groups,)]
    return shapes, convolution.Geometry(stride, padding, dilation, groups)


def convolution_and_pool(seed):
    rng = random.Random(seed)
    shapes, geometry = convolution_case(rng)

    def function(x, weight, bias):
        y = dispatch.apply(convolution.CONVOLUTION, x, weight, bias, geometry=geometry)
        results = [y]
        for op, saved, like in (
            (convolution.CONVOLUTION_INPUT_BACKWARD, weight, x),
            (convolution.CONVOLUTION_WEIGHT_BACKWARD, x, weight),
        ):
            results.append(dispatch.apply(op, y, saved, shape=like.shape, geometry=geometry))
        size = tuple(min(2, length) for length in y.shape[2:])
        window = {"size": size, "stride": geometry.stride, "dilation": (1,) * len(size)}
        pooled, first = dispatch.apply(reductions.MAX_POOL, y, **window)
        spread = dispatch.apply(
            reductions.MAX_POOL_BACKWARD, pooled, first, shape=y.shape, **window
        )
        return [*results, pooled, spread][: 3 if seed % 2 else 5]

    dtype = rng.choice(FLOATS[:3])
    return function, [small_integers(rng, s, dtype) for s in shapes], rng.choices(LAYOUTS, k=3)


KINDS = [mixed, long_reduction, contraction, convolution_and_pool]
