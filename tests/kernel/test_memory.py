"""The buffer pool, ownership of memory, and the sweeps that write into it."""

import random

import numpy as np
import pytest

from ruda import NumpyBackend, Tensor
from ruda.kernel.cpu import buffers
from ruda.kernel.multi_tensor import trace
from ruda.tensor.dtypes import FLOAT32, resolve
from ruda.tensor.functions import windows
from ruda.transaction import Transaction
from tests.oracles import assert_close, normal

SIZE = 50_000
VIEWS = {
    "numpy": lambda x: x.numpy()[3:],
    "slice": lambda x: x[::-2],
    "reshape": lambda x: x.reshape(2, -1).T,
    "broadcast": lambda x: x.broadcast_to(2, *x.shape),
    "windows": lambda x: windows(x, (2,), (2,), (1,)),
    "buffer": lambda x: memoryview(x.numpy()),
    "dlpack": lambda x: np.from_dlpack(x.backend._export(x)),
}


@pytest.fixture
def pool(monkeypatch):
    """An empty pool, and a function that counts the bytes it holds."""
    buffers._free.clear()
    monkeypatch.setattr(buffers, "_peak", 0)
    return lambda: sum(size * len(blocks) for (size, _), blocks in buffers._free.items())


@pytest.mark.parametrize("name", VIEWS)
def test_memory_is_reused_only_after_its_last_view_is_gone(pool, name):
    device = NumpyBackend()
    view = VIEWS[name](Tensor(np.ones(SIZE), device))
    others = [Tensor(np.zeros(SIZE), device) for _ in range(3)]
    assert np.asarray(view).min() == 1
    assert pool() == 0
    del view
    assert pool() >= SIZE * 4
    others.append(Tensor(np.zeros(SIZE), device))
    assert pool() == 0


def test_the_pool_stays_bounded_when_sizes_keep_changing(pool):
    rng, live, most = random.Random(0), [], 0
    outside = sum(len(x.memory) for x in buffers._leases.values() if x() is not None)
    for _ in range(2000):
        live.append(buffers.empty((rng.randint(10_000, 3_000_000),), FLOAT32))
        most, live = max(most, sum(array.nbytes for array in live)), live[-4:]
        assert pool() <= 2 * (most + outside)


@pytest.mark.parametrize("size", [10, SIZE])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_ends_privacy(name, size):
    device = NumpyBackend()
    x = Tensor(np.ones(size), device)
    assert device._is_private(x)
    view = VIEWS[name](x)
    assert not device._is_private(x)
    assert not (isinstance(view, Tensor) and device._is_private(view))
    del view
    assert device._is_private(x)


@pytest.mark.parametrize("size", [10, SIZE])
def test_only_whole_contiguous_memory_is_private(device, size):
    for derive, expected in [
        (lambda x: x.reshape(-1), True),
        (lambda x: device._contiguous(x.T), True),
        (lambda x: x.T, False),
        (lambda x: x[0], False),
        (lambda x: x.broadcast_to(2, 2, size), False),
    ]:
        derived = derive(Tensor(np.ones((2, size)), device))
        assert device._is_private(derived) == expected


ROWS = [(), (0,), (7,), (3, 11), (70_001,)]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_multi_tensor_kernel_writes_in_place(device, dtype):
    def momentum(tensors, scalars):
        weight, grad, velocity = (x.astype("float32") for x in tensors)
        rate, scale = (x.astype("float32") for x in scalars)
        velocity = velocity * 0.9 + grad * scale
        return {1: (weight - velocity * rate).astype(dtype), 2: velocity}

    dtypes = [dtype, dtype, "float32"]
    rows = [[normal(*shape, dtype=d, seed=at) for at, d in enumerate(dtypes)] for shape in ROWS]
    tensors = [Tensor(x, device, x.dtype) for row in rows for x in row]
    rates, scales = np.linspace(0.1, 0.5, len(rows)), np.linspace(1, 2, len(rows))
    kernel = device._multi_tensor_kernel(trace(momentum, list(map(resolve, dtypes)), 2))
    kernel.prepare(
        launch := Transaction(), tensors, rates[:, None], Tensor(scales, device, "float64")
    )
    assert_close(tensors[-1], rows[-1][-1])
    launch.commit()
    for at, (weight, grad, velocity) in enumerate(rows):
        velocity = (velocity * 0.9 + grad * scales[at]).astype("float32")
        expected = [weight, (weight - velocity * rates[at]).astype(dtype), velocity]
        for tensor, array in zip(tensors[3 * at :], expected):
            assert_close(tensor, array)


def test_a_multi_tensor_kernel_sums_each_row_in_float64(device):
    rows = [normal(*shape) * np.float32(1e25) for shape in ROWS]
    kernel = device._multi_tensor_kernel(
        trace(lambda xs, _: xs[0].astype("float64") ** 2, [FLOAT32], 0)
    )
    sums = kernel.sums([Tensor(x, device) for x in rows], np.zeros((len(rows), 0)))
    np.testing.assert_allclose(sums, [(x.astype("float64") ** 2).sum() for x in rows], rtol=1e-12)


def test_a_multi_tensor_kernel_refuses_what_is_not_element_wise():
    with pytest.raises(TypeError, match="not an element-wise op"):
        trace(lambda xs, _: {0: xs[0] / xs[0].sum()}, [FLOAT32], 0)
