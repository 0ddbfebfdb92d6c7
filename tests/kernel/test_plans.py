"""A plan of fused kernels computes what the ops compute one by one."""

import importlib.util
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda
from ruda import Tensor
from ruda.tensor.composites import activations, norms, softmax
from ruda.tensor.dispatch import apply
from tests.kernel import programs
from tests.oracles import assert_close, check_against_torch, is_float, laid_out, normal
from tests.tensor.cases import CASES

needs_bfloat16 = pytest.mark.skipif(
    not importlib.util.find_spec("ml_dtypes"), reason="bfloat16 needs ml_dtypes"
)
QUICK = {"mixed": 8, "long_reduction": 3, "contraction": 6, "convolution_and_pool": 2}


@needs_bfloat16
@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[pytest.mark.slow] * (seed >= quick))
        for kind, quick in QUICK.items()
        for seed in range(100)
    ],
)
def test_random_programs(device, kind, seed):
    programs.check_plan(device, *getattr(programs, kind)(seed))


@needs_bfloat16
@pytest.mark.parametrize("kind", programs.KINDS)
def test_no_kernel_computes_what_random_programs_expect(monkeypatch, kind):
    device = ruda.NumpyBackend()
    monkeypatch.setattr(
        ruda.NumpyBackend, "_apply_planned", lambda _, op, *rest: pytest.fail(op.name)
    )
    for function, arrays, _ in map(kind, range(8)):
        with programs.unplanned():
            function(*(laid_out(x, device) for x in arrays))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "dropout"])
def test_every_op_and_its_gradient_in_one_plan(device, name):
    @settings(max_examples=4)
    @given(st.data())
    def check(data):
        function, _, arrays = CASES[name](data.draw)

        def both(*inputs):
            leaves = [Tensor.from_inner(x) for x in inputs]
            leaves = [x.require_grad() if is_float(x) else x for x in leaves]
            y = function(*leaves)
            if y._node is None:
                return [y.inner()]
            grads = (y * y).backward()
            return [y.inner(), *(grads.get(x) for x in leaves if grads.get(x) is not None)]

        programs.check_plan(device, both, arrays, ["transposed", "reversed", "strided"])

    check()


def test_large_inputs_against_torch(backend, torch):
    def ours(x, weight, gamma, targets):
        hidden = apply(activations.GELU, x @ weight, approximate=False)
        how = {"axes": (1,), "epsilon": 1e-5, "center": True}
        logits = apply(norms.NORMALIZE, hidden, gamma, None, **how)[0]
        return apply(softmax.CROSS_ENTROPY, logits, targets)[0]

    def theirs(x, weight, gamma, targets):
        functional = torch.nn.functional
        logits = functional.layer_norm(functional.gelu(x @ weight), gamma.shape, gamma)
        return functional.cross_entropy(logits, targets, reduction="none")

    arrays = [normal(131, 67), normal(67, 259) / 8, normal(259), np.arange(131)]
    check_against_torch(torch, backend, ours, theirs, *arrays)


def test_floats_are_inputs_and_results_are_new_memory(device):
    traces = []

    def function(x, scale):
        traces.append(scale)
        return [x * scale, x]

    fused, x = device._fuse(function), Tensor([1.0, 2.0], device)
    results = [fused(x, scale) for scale in (2.0, -0.5, math.inf)]
    assert [scaled.tolist() for scaled, _ in results] == [[2, 4], [-0.5, -1], [math.inf] * 2]
    assert len(traces) == 1
    assert device._is_private(results[0][1])


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_a_bad_index_inside_a_plan(device, dtype):
    fused = device._fuse(lambda table, rows: [table[rows] * 2.0])
    table = Tensor(normal(5, 3), device)
    with pytest.raises(IndexError, match="index: index 1000000000 is out of range for size 5"):
        fused(table, Tensor([0, 10**9], device, dtype))[0].numpy()
    assert_close(fused(table, Tensor([0, 4], device, dtype))[0], normal(5, 3)[[0, 4]] * 2)


def test_reading_a_value_inside_a_plan_is_refused(device):
    with pytest.raises(RuntimeError, match="cannot read a tensor's values"):
        device._fuse(lambda x: [x if x.sum() > 0 else -x])(Tensor([1.0], device))


@needs_bfloat16
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_value_converts_exactly(device, dtype):
    halves = np.arange(2**16, dtype="uint16").view(ruda.tensor.dtypes.resolve(dtype))
    with np.errstate(all="ignore"):
        singles = halves.astype("float32")
        between = singles[1:] / 2 + singles[:-1] / 2  # the ties, which round to even
        expected = between.astype(halves.dtype).astype("float32")
    np.testing.assert_array_equal(laid_out(halves, device).astype("float32"), singles)
    rounded = laid_out(between, device).astype(dtype).astype("float32")
    np.testing.assert_array_equal(rounded, expected)


def test_results_do_not_depend_on_the_number_of_threads():
    device = ruda.NumpyBackend()
    x, rows = Tensor(normal(40, 30_000), device), np.arange(20_000) % 997

    def everything():
        ruda.seed(0)
        table = Tensor.zeros((997, 64), ruda.Autodiff(device)).require_grad()
        scattered = table.grad((table[rows] * normal(20_000, 64)).backward())
        noise = Tensor.random(300_000, ruda.Distribution.Default, device)
        return [y.numpy().tobytes() for y in (x.sum(), x.sum(0), x @ x.T, scattered, noise)]

    before, results = ruda.num_threads(), []
    try:
        for count in (1, 2, 5):
            ruda.set_num_threads(count)
            results.append(everything())
    finally:
        ruda.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("m", "k", "n"), [(7, 129, 130), (149, 300, 257), (293, 1601, 131)])
def test_products_with_a_transposed_left_operand(device, dtype, m, k, n):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (k, m)), rng.integers(-3, 4, (k, n))
    assert_close(Tensor(a, device, dtype).T @ Tensor(b, device, dtype), (a.T @ b).astype(dtype), 0)
