"""What `CupyBackend` asks of the CUDA runtime: libraries, contexts, streams and host memory."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Tensor
from ruda.kernel.cuda import gpu as gpu_module
from ruda.optim import AdamW
from tests.capture.helpers import Net, batch, train_step
from tests.gpu import stand_in

pytestmark = pytest.mark.usefixtures("counts")


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def train(device):
    backend = Autodiff(device)
    model, optim = Net(backend), AdamW().init()
    for step in (train_step, ruda.compile(train_step)):
        model, loss = step(model, optim, 0.1, *batch(0, backend))
    return loss.item()


@pytest.mark.parametrize(("extra", "major"), [("cuda", 13), ("cuda12", 12)])
def test_the_extras_bring_the_libraries(extra, major):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = {
        f"cupy-cuda{major}x>=14",
        f"cuda-toolkit[nvrtc,cublas,cudart,cufft,cusolver]=={major}.*",
    }
    assert wanted <= set(project["optional-dependencies"][extra])


@pytest.mark.parametrize(
    ("owner", "name", "kind", "message"),
    [
        (stand_in.cuda.nvrtc, "getVersion", ImportError, "NVRTC.* cannot be loaded .*`cuda12`"),
        (stand_in.cuda, "cublas", ImportError, "cuBLAS cannot be loaded .*`cuda12`"),
        (stand_in.cuda, "get_cublas_handle", RuntimeError, "GPU 0 cannot be used"),
        (stand_in.cuda, "Module", RuntimeError, "no kernel can be built for sm_80"),
    ],
)
def test_the_constructor_tries_each_library(monkeypatch, owner, name, kind, message):
    monkeypatch.delattr(owner, name)
    with pytest.raises(kind, match=f"CupyBackend: {message}"):
        gpu_module.Gpu(stand_in.cupy, 0)


def test_a_rank_opens_a_context_on_its_own_gpu_only(make_gpu, monkeypatch):
    monkeypatch.setattr(gpu_module, "find_gpu", gpu_module.Gpu)  # a new one
    monkeypatch.setattr(stand_in, "contexts", set())
    device = in_a_new_thread(lambda: make_gpu(1))
    in_a_new_thread(lambda: train(device))
    assert stand_in.contexts == {1}


def test_the_callers_device_is_current_again(make_gpu):
    def work():
        stand_in.setDevice(0)
        train(make_gpu(1))
        return stand_in.getDevice()

    assert in_a_new_thread(work) == 0


def test_work_stays_on_the_default_stream(gpu, make_gpu):
    """The stand-in refuses work on any other, since nothing would order it."""

    def work(stream):
        stream.use()
        ruda.seed(0)
        moved = Tensor([1, 2], make_gpu(1)).to_device(gpu) + 1
        assert moved.tolist() == [2, 3]
        return train(gpu), stand_in.get_current_stream(0)

    def on(stream):
        return in_a_new_thread(lambda: stand_in.setDevice(0) or work(stream))

    own = stand_in.Stream(non_blocking=True)
    assert on(own) == (on(stand_in.Stream.null)[0], own)
    assert stand_in.get_current_stream().ptr == 0


def test_a_large_upload_pins_no_memory(gpu, counts, monkeypatch):
    monkeypatch.setattr(gpu_module, "LARGEST_PINNED", 64)
    monkeypatch.delattr(stand_in.cupy, "array")  # which stages all of it in pinned memory
    array = np.arange(40.0).reshape(4, 10)
    for source in (array, array.astype("float32"), array.astype("float32").T):
        wanted, tensor = source.tolist(), Tensor(source, gpu)
        source += 1
        assert tensor.tolist() == wanted


def test_dlpack_refuses_to_share_with_another_device(gpu):
    x = Tensor([1.0], gpu)
    with pytest.raises(BufferError, match="cannot be shared with another device"):
        x.__dlpack__(copy=False, dl_device=(2, 1))
    assert x.__dlpack__(copy=False, dl_device=x.__dlpack_device__(), max_version=(1, 0))


def test_dlpack_does_not_hand_out_the_result_of_a_bad_index(gpu):
    picked = Tensor([1, 2], gpu)[Tensor([2], gpu) + 0]
    with pytest.raises(IndexError, match="index 2 is out of range"):
        np.from_dlpack(picked)


def test_temporaries_reach_cublas_aligned_like_arrays_of_their_own(gpu, monkeypatch):
    addresses, real = [], stand_in._matrices
    monkeypatch.setattr(stand_in, "_matrices", lambda *x: addresses.append(x[0]) or real(*x))
    gpu._fuse(lambda x: [(x + 1) @ (x * 2) @ (x - 3) + 1])(Tensor.ones((3, 3), gpu))
    assert len(addresses) == 6 and not any(address % 256 for address in addresses)
