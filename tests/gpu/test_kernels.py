"""The CUDA kernels give NumPy's values, and compile for real GPUs."""

import math

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Distribution, NumpyBackend, Tensor, nn
from ruda.kernel.cuda import attention, launches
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
        ((32749,), (0,)),  # the largest block
        ((70001,), (0,)),  # ragged runs along memory
        ((1201, 31), (0,)),  # and across it
        ((3, 211, 5, 13), (1, 2)),  # of an axis that merges with a whole one
        ((67, 3, 7, 29), (0, 2)),  # and of one that does not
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


@pytest.mark.parametrize("bits", [32, 64])
def test_a_quotient_by_magic_is_exact(bits):
    top = 2 ** (bits - 1) - 1
    divisors = [1, 2, 3, 7, 641, 2**16 + 1, top // 2, top // 2 + 1, top // 2 + 2, top]
    for divisor in divisors + random(0).integers(1, top, 200).tolist():
        magic, shift = launches.magic_and_shift(divisor, bits)
        for n in (0, divisor - 1, divisor, top // divisor * divisor - 1, top):
            assert (((n * (magic % 2**bits) >> bits) + n) % 2**bits) >> shift == n // divisor


VIEWS = {
    "whole": lambda x: x,
    "an unaligned start": lambda x: x[..., 1:],
    "a ragged end of each row": lambda x: x[..., :37],
    "one row with a ragged end": lambda x: x.reshape(-1)[:1003],
    "every other": lambda x: x[:, ::2],
    "transposed": lambda x: x.swapaxes(1, 2),
    "transposed and flipped": lambda x: x[:, ::-1, ::-1].swapaxes(1, 2),
    "transposed across an axis": lambda x: x.swapaxes(0, 1).swapaxes(0, 2),
}


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_vectors_and_tiles_on_every_kind_of_view(gpu, dtype, is_wide, monkeypatch):
    if is_wide:
        monkeypatch.setattr(launches, "NARROW_LIMIT", 0)
        monkeypatch.setattr(launches, "MOST_BLOCKS", 2)
    array = random(0).integers(-9, 9, (2, 35, 48)).astype(dtype)

    def function(dense, x, column):
        return [dense + x * column + Tensor.arange(x.shape[-1], x.backend, dtype)]

    for name, view in VIEWS.items():
        x = view(array)
        dense, column = np.ascontiguousarray(x[::-1]), np.ascontiguousarray(x[..., :1])
        (got,) = gpu._fuse(function)(
            Tensor(dense, gpu, dtype), view(Tensor(array, gpu, dtype)), Tensor(column, gpu, dtype)
        )
        assert_same(got, dense + x * column + np.arange(x.shape[-1]).astype(dtype), name, False)


def test_the_gpus_compiler_makes_one_access_of_a_vector(gpu, counts):
    if nvrtc.why_unavailable():
        pytest.skip(nvrtc.why_unavailable())
    form = (6, 5, 64), np.dtype("float32")
    plan = gpu._compile(lambda x, y: [x + y], [(*form, (1280, 256, 4)), (*form, (256, 1536, 4))])
    code = nvrtc.ptx(launches.launch_call(*plan.plan.steps, None).source)
    assert (code.count("ld.global.v4.f32"), code.count("st.global.v4.f32")) == (2, 1)
    assert "div." not in code and "rem." not in code and ".local" not in code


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


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_top_k_is_the_start_of_a_stable_sort(gpu, dtype, largest):
    dtype = resolve(dtype)
    for length, k in [(8, 2), (65, 1), (67, 4), (200, 199), (1009, 7), (1500, 90)]:
        few = random(k).choice(edge_values(dtype), length)
        rising = np.sort(random(k).integers(0, 250, length)).astype(dtype)
        rows = np.stack([few, rising, rising[::-1], random(k).permutation(rising)], 1)
        _, wanted = Tensor(rows, NumpyBackend(), dtype).topk(k, 0, largest)
        assert_same(Tensor(rows, gpu, dtype).topk(k, 0, largest)[1], wanted.numpy())


@pytest.mark.parametrize("mask", [None, "padding", "learned"])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_several_blocks(gpu, monkeypatch, causal, mask):
    monkeypatch.setattr(attention, "BLOCK", 4)
    monkeypatch.setattr(attention, "FEWEST_SCORES", 1)
    shapes = [(2, 9, 4, 8), (2, 11, 2, 8), (2, 11, 2, 6), (1, 9, 4, 11)][: 3 + (mask == "learned")]

    def results(device):
        ruda.seed(0)
        xs = [
            Tensor(random(at).normal(size=shape), Autodiff(device), "float64").require_grad()
            for at, shape in enumerate(shapes)
        ]
        given = [x.swapaxes(1, 2) for x in xs]
        given += [Tensor(random(0).random((2, 1, 1, 11)) < 0.7, device)] * (mask == "padding")
        y = nn.attention(*given, causal=causal, dropout=0.25)
        grads = y.sin().backward()
        return y.detach(), *(x.grad(grads) for x in xs)

    monkeypatch.setattr(gpu, "_op_plans", type(gpu._op_plans)(gpu))  # no plan of another size
    for got, wanted in zip(results(gpu), results(NumpyBackend()), strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-11, atol=1e-13)


def test_a_bad_index_inside_a_scan_raises_at_the_next_read(gpu):
    table, places = Tensor([1.0, 2.0], gpu), Tensor([0, 2, 1], gpu)
    total, _ = ruda.scan(lambda total, at: (total + table[at] * 0.5, None), 0.0, places)
    with pytest.raises(IndexError, match="index 2 is out of range for size 2"):
        total.item()


@pytest.mark.parametrize("count", [1, 64, 65, 128, 300, 5000])
def test_repeated_rows_add_up_in_order(gpu, count):
    rows = random(0).choice([-5, -1, 0, 2, 3], count, p=[0.01, 0.6, 0.3, 0.04, 0.05])
    values = random(1).standard_normal((count, 7), "float32")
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
