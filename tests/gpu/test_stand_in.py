"""The stand-in catches the faults that it is there to catch."""

import numpy as np
import pytest

from ruda import Tensor
from tests.gpu import stand_in

pytestmark = pytest.mark.usefixtures("counts")
WRITE = "KERNEL(1) { ((float *)words.at[0])[threadIdx.x] = 1; }"


def test_it_refuses_memory_that_is_not_the_devices(gpu, make_gpu):
    own, other = (Tensor.zeros(4, backend)._value for backend in (gpu, make_gpu(1)))
    host, freed = np.zeros(4, "float32"), Tensor.zeros(4, gpu)._value.address
    for address, threads, problem in [
        (own.address, 5, "illegal address"),
        (host.ctypes.data, 4, "illegal address"),
        (freed, 4, "illegal address"),
        (own.address + 1, 1, "misaligned"),
        (other.address, 4, "another device"),
    ]:
        with pytest.raises(stand_in.CUDARuntimeError, match=problem):
            gpu._gpu.launch(WRITE, [address], 1, threads)
    gpu._gpu.launch(WRITE, [own.address], 1, 3)
    assert gpu._wrap(own).tolist() == [1, 1, 1, 0]


def test_it_refuses_a_vector_that_is_not_aligned(gpu):
    x, kernel = Tensor.zeros(8, gpu), "KERNEL(1) { *(Vector<float, 4> *)words.at[0] = {1}; }"
    with pytest.raises(stand_in.CUDARuntimeError, match="misaligned"):
        gpu._gpu.launch(kernel, [x._value.address + 8], 1, 1)


@pytest.mark.parametrize(("gap", "sectors"), [(1, 4), (2, 8), (8, 32)])
def test_it_counts_the_sectors_that_a_warp_asks_for(gpu, gap, sectors):
    x = Tensor.zeros(256, gpu)
    kernel = """KERNEL(2) {
        for (int at = 0; at < 2; ++at) ((float *)words.at[0])[threadIdx.x * words.at[1]] = 1;
    }"""
    with stand_in.metered() as costs:
        gpu._gpu.launch(kernel, [x._value.address, gap], 1, 32)
    assert [costs[name] for name in stand_in.COSTS] == [32 * sectors, 64 * sectors, 64, 2]


def test_it_finds_a_barrier_that_some_threads_miss(gpu):
    with pytest.raises(stand_in.CUDARuntimeError, match="deadlock"):
        gpu._gpu.launch("KERNEL(1) { if (threadIdx.x) __syncthreads(); }", [0], 1, 64)


def test_its_arrays_do_not_mix_with_numpys():
    array = stand_in.array(np.zeros(2))
    with pytest.raises(TypeError):
        np.ones(2) + array
    with pytest.raises(TypeError):
        stand_in.array(array)
