"""What `CupyBackend` promises besides values: no waits, the right device, and clear errors."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.kernel.cuda import gpu as gpu_module
from ruda.kernel.multi_tensor import trace
from ruda.transaction import Transaction
from tests.gpu import stand_in

random = np.random.default_rng


def test_without_cupy_it_says_what_to_install():
    program = "import sys; sys.modules['cupy'] = None; import ruda; ruda.CupyBackend()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: CupyBackend: CuPy is missing" in done.stderr
    assert "`cuda`" in done.stderr and "`cuda12`" in done.stderr


def test_without_a_gpu_it_says_so(monkeypatch):
    def no_driver():
        raise stand_in.CUDARuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(stand_in.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match=r"CupyBackend: found no GPU .*NumpyBackend"):
        gpu_module.Gpu(stand_in.cupy, 0)


def test_arguments(make_gpu):
    with pytest.raises(ValueError, match="CupyBackend: there is no device 99"):
        make_gpu(99)
    with pytest.raises(TypeError, match="tf32 must be True or False"):
        make_gpu(tf32="yes")
    fast = make_gpu(0, "float16", tf32=True)
    assert repr(fast) == "CupyBackend(0, float_dtype='float16', tf32=True)"
    assert pickle.loads(pickle.dumps(fast)) == fast != make_gpu(0, "float16")


def test_a_bad_index_from_the_host_raises_at_once(gpu, counts):
    table = Tensor.ones((5, 2), gpu)
    with pytest.raises(IndexError, match="index 5 is out of range for size 5"):
        table[Tensor([[0, 5]], gpu, "int32").T]
    assert table[Tensor([4, 5], gpu)[:1]].shape == (1, 2)
    assert not counts["waits"]


@pytest.mark.parametrize(("dtype", "index"), [("int64", 5), ("int8", -6), ("uint64", 2**64 - 1)])
def test_a_computed_bad_index_raises_at_the_next_read(gpu, dtype, index):
    table = Tensor([10, 11, 12, 13, 14], gpu)
    picked = table[Tensor(np.array([2, index], dtype), gpu) + 0]
    with pytest.raises(IndexError, match=f"index {index} is out of range for size 5"):
        table.numpy()
    assert picked.tolist() == [12, 10]


def test_a_read_copies_once(gpu, counts):
    x = Tensor(np.arange(6).reshape(2, 3), gpu)
    x.T.numpy()
    counts.clear()
    assert x.T.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert counts == {"launches": 1, "downloads": 1, "waits": 1}


def test_tensors_move_between_gpus_without_the_host(gpu, make_gpu, counts):
    other = Autodiff(make_gpu(1))
    x = Tensor([[1.0, 2.0], [3.0, 4.0]], Autodiff(gpu)).require_grad()
    counts.clear()
    moved = x.T.to_device(other)
    grad = x.grad((moved @ moved).backward())
    assert counts["peer copies"] == 2 and not counts["uploads"] + counts["waits"]
    assert grad.backend == gpu and grad.tolist() == [[7, 11], [9, 13]]
    assert moved.to_device(NumpyBackend()).tolist() == [[1, 3], [2, 4]]
    with pytest.raises(ValueError, match=r"CupyBackend\(0\).*CupyBackend\(1\)"):
        x + moved


def test_a_bad_index_follows_its_tensor_to_another_gpu(gpu, make_gpu, counts):
    moved = Tensor([1, 2], gpu)[Tensor([2], gpu) + 0].to_device(make_gpu(1))
    with pytest.raises(IndexError, match="index 2 is out of range for size 2"):
        moved.numpy()


def test_dlpack_shares_memory_only_on_request(make_gpu, counts):
    gpu = make_gpu(1)
    x = Tensor([[1.0, 2.0], [3.0, 4.0]], gpu)
    assert np.from_dlpack(x.T).tolist() == [[1, 3], [2, 4]]
    assert gpu._is_private(x)
    assert np.from_dlpack(x.flip(0)).strides == (8, 4)
    shared = np.from_dlpack(x, copy=False)
    assert shared.ctypes.data == x._value.address and not gpu._is_private(x)
    assert not counts["waits"]


def test_another_librarys_gpu_array_stays_off_the_host(gpu, make_gpu, counts):
    theirs = Tensor([[1, 2, 3], [4, 5, 6]], make_gpu(1)).T
    source = SimpleNamespace(
        __dlpack_device__=lambda: (2, 1),
        __dlpack__=lambda **options: theirs.__dlpack__(**options | {"copy": False}),
    )
    counts.clear()
    ours = Tensor.from_dlpack(source, Autodiff(gpu))
    assert counts["uploads"] == counts["downloads"] == 0
    assert ours.backend == Autodiff(gpu) and ours.tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_second_process_compiles_nothing(gpu, make_gpu, counts, monkeypatch):
    (Tensor([1.0], gpu) + 1).numpy()
    monkeypatch.delattr(stand_in.cuda.compiler, "compile_using_nvrtc")
    monkeypatch.setattr(gpu_module, "find_gpu", gpu_module.Gpu)  # one with no kernel in memory
    fresh = make_gpu()
    counts.clear()
    assert (Tensor([1.0], fresh) + 1).item() == 2 and counts["loads"] == 1


def test_views_make_memory_shared(gpu):
    x = Tensor.ones((2, 3), gpu)
    assert gpu._is_private(x)
    view = x.T
    assert not gpu._is_private(x)
    del x
    assert not gpu._is_private(view) and gpu._is_private(gpu._contiguous(view))


def test_a_product_copies_no_transposed_or_strided_operand(gpu, counts):
    a, b = random(0).integers(-4, 4, (2, 3, 6, 8)).astype("float32")
    left, right = Tensor(a, gpu)[:, :, :5], Tensor(b, gpu)[:, ::2, 3:].swapaxes(1, 2)
    counts.clear()
    result = left @ right
    assert counts == {"products": 1, "float32 products": 1}
    np.testing.assert_array_equal(result.numpy(), a[:, :, :5] @ b[:, ::2, 3:].swapaxes(1, 2))


def test_half_precision_goes_to_cublas_as_it_is(gpu, make_gpu, counts):
    x = Tensor.full((2, 4096), 1, gpu, "float16")  # adding in float16 would stop at 2048
    assert (x @ x.T).tolist() == [[4096, 4096]] * 2
    assert counts["float16 products"] == 1
    layer = nn.Conv2d(2, 3, 3, padding=1, backend=Autodiff(make_gpu(0, "float16")))
    layer(Tensor.ones((1, 2, 4, 4), layer.weight.value.backend).require_grad()).backward()
    assert counts["float16 products"] == counts["products"] == 4


def test_tf32_is_used_only_on_request(gpu, make_gpu, counts):
    def product(backend):
        return (Tensor([[1 + 2.0**-15]], backend) @ Tensor([[1.0]], backend)).item()

    assert product(gpu) == product(make_gpu(0, "float64", tf32=True)) == 1 + 2.0**-15
    assert product(make_gpu(tf32=True)) == 1


def test_multi_tensor_kernels_leave_sums_and_scales_on_the_device(gpu, counts):
    arrays = [random(size).standard_normal(size, "float32") for size in (0, 1, 4096, 9001)]
    tensors, kinds = [Tensor(x, gpu) for x in arrays], [np.dtype("float32")]
    squares = gpu._multi_tensor_kernel(trace(lambda x, _: x[0] * x[0], kinds, 0))
    update = gpu._multi_tensor_kernel(
        trace(lambda x, n: {0: (x[0] * n[1] + n[0]).astype("float32")}, kinds, 2)
    )
    sums = squares.sums(tensors, np.zeros((4, 0)))
    counts.clear()
    update.prepare(launch := Transaction(), tensors, np.arange(4.0)[:, None], sums)
    launch.commit()
    assert (counts["launches"], counts["waits"]) == (1, 0)
    expected = [(x * x).sum(dtype="float64") for x in arrays]
    np.testing.assert_allclose(sums.numpy(), expected, rtol=1e-13)
    for row, (tensor, x) in enumerate(zip(tensors, arrays)):
        wanted = x.astype("float64") * sums.numpy()[row] + row
        np.testing.assert_array_equal(tensor.numpy(), wanted.astype("float32"))


def test_a_fused_function_runs_again_without_uploads_or_compiling(gpu, counts):
    fused, x = gpu._fuse(lambda x, rate: [(x * rate + 0.25).sum()]), Tensor([1.0, 2.0], gpu)
    fused(x, 0.5)
    counts.clear()
    (result,) = fused(x, 3.0)
    assert counts == {"launches": 1}
    assert result.item() == 9.5
