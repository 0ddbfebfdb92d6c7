"""An op that a library computes runs in CuPy or by way of the host, eager and in plans."""

import numpy as np
import pytest

import ruda
from ruda import Tensor
from ruda.tensor import library
from ruda.tensor.dispatch import apply_all
from tests.gpu import stand_in
from tests.oracles import LAYOUTS, assert_close, laid_out, normal


@pytest.fixture
def make_op(monkeypatch):
    monkeypatch.setattr(library, "LIBRARY", {})

    def make(compute, forms=lambda *xs: [(x.shape, x.dtype) for x in xs], runs_on_gpu=False):
        op = library.LibraryOp("trial", compute, forms, None, runs_on_gpu)
        return lambda *inputs: apply_all(op, *inputs)

    return make


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64", "bool"])
def test_arrays_visit_the_host(gpu, make_op, shape, dtype):
    def compute(xp, a, b):
        assert xp is np
        return [np.flip(a), b + 1]

    op, array = make_op(compute), np.abs(normal(*shape) * 3).astype(dtype)
    for function in (op, ruda.compile(op)):
        for layout in LAYOUTS:
            flipped, more = function(laid_out(array, gpu, layout), Tensor([1, 2], gpu))
            assert_close(flipped, np.flip(array))
            assert more.tolist() == [2, 3]


def test_cupy_works_on_the_plans_memory(gpu, make_op, counts):
    op = make_op(lambda xp, a: [xp.linalg.inv(a)], runs_on_gpu=True)

    def function(a):
        return op(a * 2) + op(a.swapaxes(-1, -2))

    array = normal(2, 3, 3)
    expected = np.linalg.inv(array * 2) + np.linalg.inv(array.mT)
    for run in (function, ruda.compile(function)):
        a = Tensor(array, gpu)
        counts.clear()
        result = run(a)
        assert (counts["library calls"], counts["uploads"], counts["downloads"]) == (2, 0, 0)
        assert_close(result, expected)


def test_it_runs_in_each_step_of_a_scan_and_on_the_second_device(make_gpu, make_op, counts):
    op = make_op(lambda xp, a: [xp.linalg.inv(a)], runs_on_gpu=True)
    xs, twice = Tensor(normal(3, 2, 2), make_gpu(1)), make_op(lambda xp, a: [a * 2])
    _, ys = ruda.scan(lambda carry, x: (carry, twice(op(x))), xs[0], xs)
    assert_close(ys, 2 * np.linalg.inv(normal(3, 2, 2)))


def test_cupy_raises_as_numpy_does(gpu, make_op):
    op = make_op(lambda xp, a: [xp.linalg.inv(a)], runs_on_gpu=True)
    with pytest.raises(np.linalg.LinAlgError):
        op(Tensor.zeros((2, 2), gpu))


def test_an_input_in_the_middle_of_an_allocation_is_aligned(gpu, make_op):
    def compute(xp, x):
        return [xp.fft.fft(x.view("complex64")).view("float32")]

    result = make_op(compute, runs_on_gpu=True)(Tensor(normal(9), gpu)[1:])
    assert_close(result, np.fft.fft(normal(9)[1:].view("complex64")).view("float32"))


def test_the_host_never_gets_what_a_bad_index_gave(gpu, make_op):
    seen = []
    op = make_op(lambda xp, a: seen.append(a) or [a])

    def function(x, at):
        return op(x[at + 5])

    for run in (function, ruda.compile(function)):
        with pytest.raises(IndexError, match="index 5"):
            run(Tensor([1.0, 2.0], gpu), Tensor([0], gpu))
    assert not seen


def test_a_missing_library_names_the_extra(gpu, make_op, counts, monkeypatch):
    def missing(a):
        raise ImportError("Failure finding libcusolver.so")

    monkeypatch.setattr(stand_in.cupy.linalg, "inv", missing)
    with pytest.raises(ImportError, match=r"trial: .*libcusolver.*`cuda12`"):
        make_op(lambda xp, a: [xp.linalg.inv(a)], runs_on_gpu=True)(Tensor.eye(2, gpu))
