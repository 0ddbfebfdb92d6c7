"""Each tuned kernel agrees with its decomposition and with PyTorch, on seeded random shapes."""

import math

import numpy as np
import pytest

import ruda
from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.kernel.cpu.attention import FEW_QUERIES
from ruda.kernel.cpu.kernels import KERNELS
from ruda.nn import functional
from ruda.tensor.composites.attention import ATTENTION, ATTENTION_BACKWARD
from tests.kernel import programs
from tests.oracles import (
    LAYOUTS,
    Draws,
    assert_close,
    check_against_torch,
    check_derivatives,
    is_float,
    laid_out,
    normal,
)


def seeds(quick, count=150):
    marked = [pytest.param(x, marks=[pytest.mark.slow] * (x >= quick)) for x in range(count)]
    return pytest.mark.parametrize("seed", marked)


def with_gradients(function, tensors):
    leaves = [x.detach().require_grad() if is_float(x) else x for x in tensors]
    y = function(*leaves)
    grads = y.backward(gradient=normal(*y.shape, seed=9))
    return [y.inner(), *(x.grad(grads) for x in leaves if is_float(x))]


def attention_call(seed, dtype="float32", has_few_queries=False):
    """Arrays for q, k, v and maybe a mask, and whether it is causal."""
    draw = Draws(seed)
    batch, shared, group = draw.integer(1, 2), draw.integer(1, 3), draw.pick(1, 1, 2, 3)
    queries, keys = (draw.integer(1, draw.pick(3, 40, 300, 600)) for _ in range(2))
    dim, dim_v = (draw.integer(1, draw.pick(8, 40, 140)) for _ in range(2))
    heads = shared * group
    queries = draw.integer(1, FEW_QUERIES // group) if has_few_queries else queries
    shapes = (heads, queries, dim), (shared, keys, dim), (shared, keys, dim_v)
    arrays = [normal(batch, *shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]
    shape = [draw.pick(1, size) for size in (batch, heads, queries)] + [draw.pick(1, keys, keys)]
    masks = draw.pick([], [draw.mask(*shape)], [draw.mask(*shape)], [normal(*shape, dtype=dtype)])
    return arrays + masks, draw.flag()


@seeds(12)
@pytest.mark.parametrize("has_few_queries", [False, True])
def test_attention_against_torch(backend, torch, seed, has_few_queries):
    dtype = "float64" if seed % 12 == 11 else "float32"
    arrays, causal = attention_call(seed, dtype, has_few_queries)
    queries, keys = arrays[0].shape[2], arrays[1].shape[2]

    def theirs(q, k, v, mask=torch.tensor(True)):  # noqa: B008
        seen = torch.ones(queries, keys, dtype=bool).tril(keys - queries if causal else keys)
        mask = mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    def ours(q, k, v, mask=None):
        return nn.attention(q, k, v, mask, causal)

    check_against_torch(torch, backend, ours, theirs, *arrays, layout=LAYOUTS[seed % 8 // 2])


@seeds(8)
def test_attention_with_dropout_against_its_decomposition(monkeypatch, seed):
    arrays, causal = attention_call(seed + 1000)
    results = []
    for number in (8, 9):  # each device has plans of its own
        ruda.seed(seed)
        q, k, v, *mask = (laid_out(x, Autodiff(NumpyBackend(number))) for x in arrays)
        results.append(
            with_gradients(
                lambda *xs, m=mask: nn.attention(*xs, *m, causal=causal, dropout=0.3), [q, k, v]
            )
        )
        for op in (ATTENTION, ATTENTION_BACKWARD):
            monkeypatch.delitem(KERNELS, op, raising=False)
    for tuned, decomposed in zip(*results, strict=True):
        assert_close(tuned, decomposed)


def test_attention_drops_the_weights_that_a_dropout_layer_would(backend):
    q, k, v = (Tensor(normal(2, 2, 300, 8, seed=at), backend) for at in range(3))
    ruda.seed(5)
    expected = nn.Dropout(0.4)(nn.softmax(q @ k.swapaxes(2, 3))) @ v
    ruda.seed(5)
    assert_close(nn.attention(q, k, v, scale=1, dropout=0.4), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 1, 130), (2, 4, 1, 130), (2, 1, 130, 130)])
def test_attention_does_not_read_padding(backend, compiled, shape):
    is_real = np.arange(130) >= np.array([[0], [101]])
    mask = Tensor(np.broadcast_to(is_real[:, None, None], shape), backend)
    arrays = [normal(2, heads, 130, 9, seed=at) for at, heads in enumerate((4, 2, 2))]
    function = ruda.compile(
        lambda *xs: with_gradients(lambda *xs: nn.attention(*xs, mask, True), xs), enabled=compiled
    )
    clean, dirty = (
        function(*(Tensor(np.where(is_real[:, None, :, None], x, fill), backend) for x in arrays))
        for fill in (0, math.nan)
    )
    for actual, expected in zip(dirty, clean):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_query_does_not_read_padding(device, dtype):
    is_real = np.arange(130) >= np.array([[0], [101], [130]])
    q, k, v = (normal(3, 2, 130, 70, seed=at).astype(dtype) for at in range(3))
    k, v = (np.where(is_real[:, None, :, None], x, math.nan).astype(dtype) for x in (k, v))
    q, k, v, mask = (laid_out(x, device) for x in (q, k, v, is_real[:, None, None]))
    assert_close(nn.attention(q[:, :, -1:], k, v, mask), nn.attention(q, k, v, mask)[:, :, -1:])


@pytest.mark.parametrize("low", [-1e9, float(np.finfo("float32").min)])
def test_a_query_whose_keys_all_have_a_huge_penalty_takes_their_mean(backend, low):
    q, k, v = (Tensor(normal(1, 1, 200, 4, seed=at), backend) for at in range(3))
    mask = Tensor.full((), low, backend)
    y, _, _, for_v = with_gradients(lambda *xs: nn.attention(*xs, mask), [q, k, v])
    assert_close(y, np.broadcast_to(v.numpy().mean(2, keepdims=True), y.shape))
    assert_close(for_v, np.broadcast_to(normal(*y.shape, seed=9).mean(2, keepdims=True), y.shape))


def test_second_derivatives_of_attention_over_several_blocks():
    arrays = [normal(1, heads, 270, 2, seed=at) for at, heads in enumerate((2, 1, 1))]
    device = NumpyBackend(float_dtype="float64")
    check_derivatives(device, lambda *xs: nn.attention(*xs, causal=True), *arrays)


@pytest.mark.parametrize("is_tuned", [True, False])
def test_the_memory_of_attention_grows_with_the_length_and_no_faster(monkeypatch, is_tuned):
    for op in () if is_tuned else (ATTENTION, ATTENTION_BACKWARD):
        monkeypatch.delitem(KERNELS, op)

    def gradients(*inputs):
        leaves = map(Tensor.from_inner, inputs)
        return with_gradients(lambda *xs: nn.attention(*xs, causal=True), leaves)

    def arena(length):
        signature = [((1, 2, length, 8), np.dtype("float32"), (0, length * 32, 32, 4))] * 3
        return NumpyBackend()._compile(gradients, signature).plan.arena_bytes

    assert arena(8192) <= 8.5 * arena(1024)


@seeds(16)
def test_grouped_and_strided_convolutions_against_torch(backend, torch, seed):
    draw = Draws(seed)
    rank, groups = draw.pick(1, 2, 2), draw.pick(1, 2, 8, 19, 40)
    inputs, outputs = (groups * draw.pick(1, 1, 2, 3, 9) for _ in range(2))
    size, stride, dilation = (draw.integers(1, most, rank) for most in (5, 3, draw.pick(1, 3)))
    padding = draw.integers(0, 3, rank)
    space = [gap * (k - 1) + draw.integer(1, 14) for k, gap in zip(size, dilation)]
    geometry = functional.Geometry(stride, tuple((x, x) for x in padding), dilation, groups)
    peer = getattr(torch.nn.functional, f"conv{rank}d")
    is_last = draw.flag()  # whether the channels are adjacent in memory
    check_against_torch(
        torch,
        backend,
        lambda x, *rest: functional.conv(x.moveaxis(-1, 1) if is_last else x, *rest, geometry),
        lambda x, *rest: peer(
            x.movedim(-1, 1) if is_last else x, *rest, stride, padding, dilation, groups
        ),
        normal(3, *space, inputs) if is_last else normal(3, inputs, *space),
        normal(outputs, inputs // groups, *size, seed=1),
        normal(outputs),
    )


def test_second_derivatives_of_a_depthwise_convolution():
    geometry = functional.Geometry((2, 1), ((1, 1), (2, 2)), (1, 1), 9)
    check_derivatives(
        NumpyBackend(float_dtype="float64"),
        lambda x, weight: functional.conv(x, weight, None, geometry),
        normal(2, 9, 7, 6),
        normal(9, 1, 3, 3),
    )


@seeds(24)
def test_products_of_whole_numbers_are_exact(device, seed):
    draw, dtype = Draws(seed), "float64" if seed % 12 == 11 else "float32"
    batch, m = draw.pick((), (), (3,)), draw.integer(1, draw.pick(2, 9, 9, 300))
    k, n = (draw.integer(1, draw.pick(40, 700, 5000 if m < 10 else 700)) for _ in range(2))
    k = min(k, 10**6 // n)
    a, b, bias = (draw.indices(7, shape) - 3 for shape in ((*batch, m, k), (*batch, k, n), n))
    left, right = (laid_out(x.astype(dtype), device, draw.pick(*LAYOUTS)) for x in (a, b))
    if batch:
        assert_close(left @ right, (a.astype(dtype) @ b.astype(dtype)), 0)
    else:
        actual = functional.linear("", left, right, Tensor(bias, device, dtype))
        assert_close(actual, a.astype(dtype) @ b.astype(dtype) + bias.astype(dtype), 0)


@seeds(12)
def test_products_in_a_scan_are_exact_on_any_number_of_threads(seed):
    """Their weight is packed before the loop, and their rows may be several runs in memory."""
    draw, before = Draws(seed), ruda.num_threads()
    runs, run = draw.integer(1, 9), draw.pick(1, 5, 6, 36, 48)
    k, n = draw.pick(7, 192, 300), draw.pick(5, 64, 131)
    xs, weight = (draw.indices(7, shape) - 3.0 for shape in ((2, runs, k, run), (k, n)))
    try:
        for count in (1, 2, 5):
            ruda.set_num_threads(count)
            w = Tensor(weight, NumpyBackend(20 + count))
            _, ys = ruda.scan(
                lambda _, x, w=w: (None, x.swapaxes(1, 2) @ w), None, Tensor(xs, w.backend)
            )
            np.testing.assert_array_equal(ys, xs.swapaxes(2, 3) @ weight)
    finally:
        ruda.set_num_threads(before)


def test_a_norm_of_nothing_gives_gamma_a_gradient_of_zeros(backend):
    layer = nn.GroupNorm(2, 8, backend=backend)
    grads = layer(Tensor.ones((2, 8, 0, 3), backend)).sum().backward()
    assert layer.gamma.value.grad(grads).tolist() == [0] * 8


@seeds(10)
def test_topk_is_the_start_of_a_stable_sort(device, seed):
    draw = Draws(seed)
    dtype = ("float32", "int64", "float16", "uint64", "bool", "float64", "int8")[seed // 2 % 7]
    shape = [draw.integer(1, 4), draw.integer(1, 4), draw.integer(300, 3000)]
    x = (draw.indices(draw.pick(3, 100, 10**4), shape) - 2).astype(dtype)
    if is_float(x):
        x = np.where(draw.indices(50, shape), x, draw.pick(math.nan, -0.0, -math.inf)).astype(dtype)
    axis, k, largest = draw.integer(0, 2), draw.pick(1, 7, 60, 300), seed % 2 == 0
    tensor = laid_out(x.swapaxes(2, axis), device, draw.pick(*LAYOUTS))
    values, places = tensor.topk(k, axis, largest)
    with programs.unplanned():
        expected = tensor.argsort(axis, largest).numpy().take(range(k), axis)
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(tensor.numpy(), expected, axis))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_caches_that_branch_and_go_back_keep_their_values(device, compiled, dtype):
    layer = nn.MultiHeadAttention(32, 4, n_kv_heads=2, backend=type(device)(0, dtype))
    step = ruda.compile(lambda layer, x, cache: layer.forward_cached(x, cache), enabled=compiled)
    draw, backend = Draws(0), layer.key.weight.value.backend
    kept = [(np.zeros((3, 0, 32)), layer.new_cache(3, 200), None)]
    for turn in range(40):
        past, cache, _ = draw.pick(*kept)
        if draw.flag() and past.shape[1]:
            past, cache = past[:, :-1], cache._replace(length=cache.length - 1)
        past = np.hstack([past, normal(3, draw.pick(1, 9), 32, seed=turn)])
        y, new = step(layer, Tensor(past[:, int(cache.length) :], backend), cache)
        assert_close(y, layer(Tensor(past, backend), causal=True)[:, int(cache.length) :])
        assert not new.keys.numpy()[:, past.shape[1] :].any()
        kept = [*kept[-3:], (past, new, new.keys.numpy().copy())]
        for _, old, values in kept[1:]:
            np.testing.assert_array_equal(old.keys, values)


def test_results_of_tuned_kernels_do_not_depend_on_the_number_of_threads():
    def everything(backend):
        q, k, v = (Tensor(normal(1, 3, 700, 20, seed=at), backend) for at in range(3))
        x, weight = Tensor(normal(9, 40, 31, 31), backend), Tensor(normal(40, 1, 3, 3), backend)
        row, matrix = Tensor(normal(3, 900), backend), Tensor(normal(900, 2100), backend)
        geometry = functional.Geometry((2, 2), ((1, 1), (1, 1)), (1, 1), 40)
        results = with_gradients(lambda *xs: nn.attention(*xs, causal=True), [q, k, v])
        results += with_gradients(lambda *xs: functional.conv(*xs, None, geometry), [x, weight])
        results += with_gradients(Tensor.__matmul__, [row, matrix])
        results += with_gradients(Tensor.__matmul__, [matrix, matrix.T])
        return [y.numpy().tobytes() for y in results]

    before, results = ruda.num_threads(), []
    try:
        for count in (1, 2, 5):
            ruda.set_num_threads(count)
            results.append(everything(Autodiff(NumpyBackend(20 + count))))  # with new plans
    finally:
        ruda.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@seeds(10)
def test_quantized_products_against_their_codes(device, seed):
    draw = Draws(seed)
    bits, group = draw.pick(4, 8), draw.pick(2, 6, 16, 32, 50, 64, 128, 4096)
    m = draw.pick(1, 1, 2, 3, 7, 32, 33, 70)
    k, n = (draw.integer(1, draw.pick(20, 300, 1500)) for _ in range(2))
    dtype, axis = "float64" if seed % 5 == 4 else "float32", draw.integer(0, 1)
    matrix, x = (
        normal(k, n, dtype=dtype),
        laid_out(normal(m, k, dtype=dtype), device, draw.pick(*LAYOUTS)),
    )
    weight = nn.QuantizedWeight(laid_out(matrix, device), bits, group, axis)
    codes, scales, offsets = (weight.into_record()[name] for name in ("codes", "scales", "offsets"))
    levels = codes if bits == 8 else np.concatenate([codes % 16, codes // 16], -1)
    rows = (levels * scales[..., None].astype("float64") + offsets[..., None]).reshape(
        len(codes), -1
    )
    exact = rows[:, :n] if axis else rows[:, :k].T
    bias = laid_out(normal(n, dtype=dtype), device)
    expected = (x.numpy() @ exact + bias.numpy()).astype(dtype)
    assert_close(weight.value, exact.astype(dtype))
    assert_close(nn.linear(x, weight, bias), expected)
    assert_close(ruda.compile(lambda w, x, b: nn.linear(x, w.value, b))(weight, x, bias), expected)


def test_a_few_rows_read_the_codes_also_through_the_value(kernels):
    table = nn.Embedding(300, 40, backend=NumpyBackend()).map(nn.Quantize(4, 16))
    for function in (lambda table, x: table.project(x), lambda table, x: x @ table.weight.value.T):
        compiled = ruda.compile(function)
        compiled(table, Tensor(normal(2, 1, 40), NumpyBackend()))
        assert "quantized_product" in compiled.explain() and "dequantize" not in compiled.explain()
