"""A tuned kernel is one entry in its device's table."""

import numpy as np
import pytest

import ruda
from ruda import NumpyBackend, Tensor
from ruda.kernel.cpu import kernels as cpu
from ruda.kernel.cpu.program import Native
from ruda.kernel.cuda import handwritten
from ruda.kernel.cuda import kernels as cuda
from ruda.tensor import Op, ops
from ruda.tensor.dispatch import apply_all

# Both add 1 to the second result, which tells them from the decomposition.
ON_CPU = """
def kernel(args, arrays, task):
    first, second, x = operand(args, 0, arrays), operand(args, 2, arrays), operand(args, 4, arrays)
    for at in range(0, word(args, 6), LANES):
        left = word(args, 6) - at
        value = load_float32(x + at * 4, left)
        store(add(value, value), first + at * 4, left)
        store(add(negative(value), number_float32(1)), second + at * 4, left)
"""
ON_GPU = """KERNEL(4) {
    T *first = (T *)words.at[1], *second = (T *)words.at[3];
    const T *x = (T *)words.at[2];
    EACH(at, words.at[0]) { first[at] = x[at] + x[at]; second[at] = 1 - x[at]; }
}"""


@pytest.fixture
def op(monkeypatch, kernels):
    """A composite with two results, and with kernels for float32."""
    op = Op("twice_and_minus", "composite", decompose=lambda x: (x + x, -x))

    def on_cpu(graph, x):
        if x.dtype != "float32":
            return None
        attrs = {"native": Native(ON_CPU, [x.size], tasks=1)}
        first = graph.call(op, [graph.contiguous(x)], attrs, x.shape, x.dtype)
        return first, graph.add_result(first, x.shape, x.dtype)

    def on_gpu(graph, x):
        if x.dtype != "float32":
            return None
        first = handwritten.launch(graph, op, ON_GPU, x.shape, x.dtype, x)
        second = graph.add_result(first, x.shape, x.dtype)
        first.attrs["calls"][0].words.append(second)
        return first, second

    monkeypatch.setitem(cpu.KERNELS, op, on_cpu)
    monkeypatch.setitem(cuda.KERNELS, op, on_gpu)
    return op


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(2, 3), (301, 7), (0, 2)])
@pytest.mark.parametrize(("dtype", "mark"), [("float32", 1), ("float16", 1), ("float64", 0)])
def test_the_kernel_is_tried_first_and_may_decline(device, op, compiled, shape, dtype, mark):
    x = np.arange(np.prod(shape)).reshape(shape) % 50
    both = ruda.compile(lambda x: apply_all(op, x.T), enabled=compiled)
    first, second = both(Tensor(x, device, dtype))
    assert first.dtype == dtype
    np.testing.assert_array_equal(first, 2 * x.T)
    np.testing.assert_array_equal(second, mark - x.T)


def test_each_result_can_feed_later_kernels_alone(device, op):
    def function(x):
        second = apply_all(op, x + 1)[1]
        return apply_all(op, second * 3)[1] + apply_all(op, x)[0].sum()

    x = np.arange(40.0)
    wanted = 1 - (1 - (x + 1)) * 3 + 2 * x.sum()
    np.testing.assert_array_equal(ruda.compile(function)(Tensor(x, device)), wanted)


def test_a_composite_reaches_the_plan_whole():
    compiled = ruda.compile(lambda x: x.cumprod(0))
    assert compiled(Tensor([1.0, 2.0, 3.0], NumpyBackend())).tolist() == [1, 2, 6]
    assert compiled.explain().endswith("cumprod (3,) -> (3,)")


def test_an_entry_for_an_op_that_numpy_has_runs_in_eager_code(monkeypatch):
    asked = []
    monkeypatch.setitem(cpu.KERNELS, ops.CUMSUM, lambda graph, x, axis: asked.append(x.shape))
    assert Tensor.ones(37, NumpyBackend(7)).cumsum(0).tolist()[-1] == 37
    assert asked == [(37,)]


def test_a_composite_of_a_package_that_loads_later_is_one_plan(monkeypatch):
    planned = []
    monkeypatch.setattr(NumpyBackend, "_apply_planned", lambda _, op, *rest: planned.append(op))
    ruda.array_api.asin(Tensor.zeros(64, NumpyBackend()))
    assert [op.name for op in planned] == ["asin"]
