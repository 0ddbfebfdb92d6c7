"""The CUDA kernels give NumPy's values, and compile for real GPUs."""

import math

import numpy as np
import pytest

import ruda
from ruda import Distribution, Tensor
from ruda.kernel.cuda import launches
from ruda.tensor import dispatch, dtypes, ops
from tests.gpu import nvrtc, stand_in

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64"]
UNARY = "negative abs sign invert floor ceil rint sqrt exp expm1 log log1p sin cos tanh erf"
ROUNDED = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "power"}
random = np.random.default_rng


@pytest.fixture(scope="module", autouse=True)
def _every_kernel_compiles_with_nvrtc():
    before = set(stand_in.compiled)
    yield
    if not nvrtc.why_unavailable():
        assert not nvrtc.complaints([x for x in stand_in.compiled if x not in before])


def test_nvrtc_reports_an_error():
    if nvrtc.why_unavailable():
        pytest.skip(nvrtc.why_unavailable())
    assert len(nvrtc.complaints([nvrtc.PRELUDE + "KERNEL(1) { op::cosh(1.0); }"])) == 2


def resolve(dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    return dtypes.resolve(dtype)


def edge_values(dtype):
    if dtypes.is_float(dtype):
        values = [0.0, -0.0, 1, -1, 0.5, 2.5, -7.25, 0.1, 90, 1e-40, math.inf, -math.inf, math.nan]
        return np.array(values).astype(dtype)
    span = dtypes.integer_range(dtype)
    values = [0, 1, -1, 2, -3, 7, 8, 33, 64, 100, span[0], span[-1]]
    return np.array([value for value in values if value in span], dtype)


def applies(op, dtype):
    if op.kind != "elementwise" or op in (ops.CAST, ops.WHERE):
        return False
    if dtypes.is_float(dtype):
        return op not in dispatch._NOT_FLOAT
    refused = dispatch._FLOAT_ONLY | {ops.FLOOR, ops.CEIL, ops.RINT}
    return op not in (refused | dispatch._NOT_BOOL if dtype == "bool" else refused)


def in_numpy(op, a, b):
    if op is ops.ERF:
        return np.vectorize(math.erf)(a).astype(a.dtype)
    return getattr(np, op.name)(*[a] if op.name in UNARY.split() else [a, b])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_on_every_pair_of_edge_values(gpu, dtype):
    dtype = resolve(dtype)
    chosen = [op for op in ops.PRIMITIVES.values() if applies(op, dtype)]
    if dtypes.is_half(dtype):  # computed in float32, so a few show that they load and store
        chosen = [ops.ADD, ops.DIVIDE, ops.LESS]
    a, b = (x.ravel() for x in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    exponent = b if dtypes.is_float(dtype) else b & dtype.type(63)  # NumPy refuses negative ones

    def function(a, b, exponent):
        pairs = [(op, [a, exponent if op is ops.POWER else b]) for op in chosen]
        results = [dispatch.apply(op, *x[: 2 - (op.name in UNARY.split())]) for op, x in pairs]
        return one_kernel([*results, ruda.where(a < b, a, b)])

    *results, picked, _ = gpu._fuse(function)(*(Tensor(x, gpu, dtype) for x in (a, b, exponent)))
    with np.errstate(all="ignore"):
        assert_same(picked, np.where(a < b, a, b))
        for op, result in zip(chosen, results, strict=True):
            expected = in_numpy(op, a, exponent if op is ops.POWER else b)
            if op.name in ROUNDED and dtypes.is_float(dtype):  # CUDA documents up to 4 ulps
                unit = np.finfo(dtype)
                limits = {"rtol": 4 * unit.eps, "atol": 4 * unit.smallest_subnormal}
                np.testing.assert_allclose(result.numpy(), expected, err_msg=op.name, **limits)
            else:
                assert_same(result, expected, op.name, op not in (ops.MAXIMUM, ops.MINIMUM))


def one_kernel(results):
    """A common consumer makes the results one kernel, which is quicker to build than thirty."""
    return [*results, sum(result.astype("bool") for result in results)]


def assert_same(tensor, expected, name="", signed_zeros=True):
    actual, expected = tensor.numpy(), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if dtypes.is_float(actual.dtype):
        actual, expected = actual.astype("float64"), expected.astype("float64")
        if signed_zeros:
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), name
    np.testing.assert_array_equal(actual, expected, name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_cast(gpu, dtype):
    values = np.array([0, 1, 2.5, 100.75, 127]).astype(resolve(dtype))
    cast = gpu._fuse(lambda x: one_kernel([x.astype(resolve(to)) for to in DTYPES]))
    for result, to in zip(cast(Tensor(values, gpu, dtype)), DTYPES):
        assert_same(result, values.astype("float64").astype(to))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rounds_to_even(gpu, dtype):
    bits = random(0).integers(0, 2**32, 4000, "uint32")
    values = np.concatenate([bits, bits & 0xFFFFF000, bits & 0xFFFF8000]).view("float32")
    with np.errstate(all="ignore"):
        assert_same(Tensor(values, gpu).astype(resolve(dtype)), values.astype(dtype))


def test_products_are_rounded_before_they_are_added(gpu):
    a, b, c = random(0).standard_normal((3, 1000), "float32")
    (result,) = gpu._fuse(lambda a, b, c: [a * b + c])(*(Tensor(x, gpu) for x in (a, b, c)))
    assert_same(result, a * b + c)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *[((301, length), (1,)) for length in (2, 5, 33)],  # parts of a warp, and a warp
        ((5, 2500), (1,)),  # a block
        ((70001,), (0,)),  # the largest block
        ((2**16,), (0,)),  # two stages
        ((640, 37), (0,)),  # a thread for each column
        ((1009, 3), (0,)),  # a team across memory
        ((6, 5, 70), (0, 2)),
    ],
)
def test_reductions_in_teams_of_every_size(gpu, shape, axes):
    x = random(0).integers(-9, 9, shape).astype("float32")
    x[(0,) * len(shape)] = math.nan if len(shape) > 1 else 0

    def function(x):
        shifted = x - x.max(axes, keepdims=True)
        return [shifted - shifted.sum(axes, keepdims=True)]

    assert_same(gpu._fuse(function)(Tensor(x, gpu))[0], function(x)[0])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64"])
def test_small_and_wide_integers_cross_a_warp(gpu, dtype):
    x = random(0).choice(edge_values(np.dtype(dtype))[1:], (9, 40))
    assert_same(Tensor(x, gpu).min(1), x.min(1))


def test_wide_offsets_and_a_grid_that_loops(gpu, monkeypatch):
    monkeypatch.setattr(launches, "NARROW_LIMIT", 1000)
    monkeypatch.setattr(launches, "MOST_BLOCKS", 2)
    x = random(0).integers(0, 9, (77, 61))
    results = gpu._fuse(lambda x: [x.flip(0).T + x.T, x.sum(1), x.cumsum(0)])(Tensor(x, gpu))
    for result, expected in zip(results, [x[::-1].T + x.T, x.sum(1), x.cumsum(0)]):
        assert_same(result, expected)


def test_a_view_that_reaches_far_gets_wide_offsets(gpu, counts):
    """Three elements, 2**31 apart: only the source is looked at, and nothing is launched."""
    before = set(stand_in.compiled)
    gpu._compile(lambda x: [x.sin() + x], [((3,), np.dtype("float32"), (2**33,))])
    (source,) = set(stand_in.compiled) - before
    assert "typedef int64 offset" in source


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((3, 64), 1), ((65, 3), 0), ((4500,), 0)])
def test_sort_scan_and_argmax(gpu, shape, axis):
    x = random(0).choice(edge_values(np.dtype("float32")), shape)
    assert_same(Tensor(x, gpu).argsort(axis), x.argsort(axis, kind="stable"))
    assert_same(Tensor(x, gpu).argmax(axis), x.argmax(axis))
    whole = random(0).integers(-9, 9, shape)
    assert_same(Tensor(whole, gpu).cumsum(axis), whole.cumsum(axis))


def test_repeated_rows_add_up_in_order(gpu):
    rows, values = random(0).integers(-5, 5, 300), random(1).standard_normal((300, 7), "float32")
    table = Tensor.zeros((9, 7), ruda.Autodiff(gpu)).require_grad()
    expected = np.zeros((9, 7), "float64")
    np.add.at(expected, rows, values)
    assert_same(table.grad((table[rows] * values).backward()), expected.astype("float32"))


def test_the_gpu_draws_the_cpus_bits_with_one_kernel(gpu):
    def draw(backend):
        ruda.seed(5)
        return [Tensor.random((3, 50), Distribution.Default, backend) for _ in range(3)]

    before = len(stand_in.compiled)
    for ours, theirs in zip(draw(gpu), draw(ruda.NumpyBackend())):
        assert_same(ours, theirs.numpy())
    assert len(stand_in.compiled) - before <= 3  # the draw and two fills, whatever the key
