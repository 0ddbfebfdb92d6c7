"""Making tensors, their dtypes, and getting values in and out."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest

import ruda
from ruda import Tensor
from tests.oracles import assert_agrees, assert_close, normal
from tests.recording import optional

SHARED_DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]


def test_data_is_copied_and_floats_take_the_backends_dtype(backend, backend64):
    source = np.ones(3, "float32")
    x = Tensor(source, backend)
    source[:] = 7
    assert x.tolist() == [1, 1, 1]
    assert Tensor(np.ones(2), backend).dtype == Tensor(0.5, backend).dtype == "float32"
    assert Tensor(source, backend64).dtype == Tensor([1], backend, "float64").dtype == "float64"
    assert (Tensor([1], backend).dtype, Tensor([True], backend).dtype) == ("int64", "bool")
    assert_close(Tensor(np.arange(3, dtype=">i4"), backend), np.arange(3, dtype="int32"))
    with pytest.warns(UserWarning, match="gradient stops here"):
        assert not Tensor(x.require_grad(), backend).is_require_grad


def test_creation(backend):
    assert_close(Tensor.zeros((2, 0), backend), np.zeros((2, 0), "float32"))
    assert_close(Tensor.ones(2, backend, "int8"), np.ones(2, "int8"))
    assert_close(Tensor.full((), 2.5, backend), np.float32(2.5))
    assert_close(Tensor.arange(range(7, -2, -3), backend), np.arange(7, -2, -3))
    assert_close(Tensor.linspace(0, 1, 5, backend), np.linspace(0, 1, 5, dtype="float32"))
    assert_close(Tensor.eye(3, backend), np.eye(3, dtype="float32"))


def test_promotion_is_that_of_torch(device):
    def results(one):
        for first, second in itertools.product(SHARED_DTYPES, repeat=2):
            a, b = one(first), one(second)
            yield from (a * b, a / b, a * 2, 2.5 * a, a * True, a.sum(), a.sqrt())

    def theirs():
        return list(results(lambda dtype: torch.tensor(np.ones(1, dtype))))

    torch = optional("torch")
    assert_agrees(torch, results(lambda dtype: Tensor([1], device, dtype)), theirs)


def test_promotion_where_torch_has_no_answer(device):
    pytest.importorskip("ml_dtypes")
    for first, second, common in [
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "int64", "bfloat16"),
        ("uint64", "int8", "int64"),
        ("uint32", "int32", "int64"),
    ]:
        assert (Tensor([1], device, first) + Tensor([1], device, second)).dtype.name == common


def test_numpy_operands(backend):
    half = Tensor([1.0], backend, "float16")
    for result in (half * np.float64(2), np.float32(2) * half, np.int64(2) * half):
        assert_close(result, np.float16([2]))
    assert isinstance(np.ones(1) + half, Tensor)
    assert isinstance(np.ones((2, 1)) @ half, Tensor)
    assert (Tensor([0.0], backend, "float64") + np.array([0.1])).item() == 0.1


def test_einsum_keeps_an_integer_dtype(device):
    x = np.arange(6, dtype="int32").reshape(2, 3)
    assert_close(
        ruda.einsum("ij,ik->j", Tensor(x, device), Tensor(x, device)), np.einsum("ij,ik->j", x, x)
    )


def test_numpy_is_read_only_and_never_changes(backend):
    x = Tensor(normal(3), backend)
    for array in (x.numpy(), np.asarray(x)):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    np.array(x)[:] = 0
    before, x = x.numpy(), x + 1
    assert_close(before, normal(3), 0)
    assert np.asarray(x, "float64").dtype == "float64"


def test_python_protocols(backend):
    x = Tensor([[1.5, 2.0], [3.0, 4.0]], backend)
    assert (len(x), x.ndim, x.size) == (2, 2, 4)
    assert [row.tolist() for row in x] == [[1.5, 2], [3, 4]]
    assert (float(x[0, 0]), int(x[0, 0]), bool(x[0, 0]), f"{x[0, 0]:.2f}") == (1.5, 1, True, "1.50")
    assert [part.tolist() for part in x.split(2, 1)] == [[[1.5], [3]], [[2], [4]]]
    assert x not in [None]


def test_repr(backend):
    x = Tensor([1.0, 2.5], backend)
    assert repr(x) == f"Tensor([1. , 2.5], shape=(2,), float32, Autodiff({backend.inner}))"
    assert repr(x.require_grad()).endswith(", tracked)")
    assert len(repr(Tensor.zeros((500, 500), backend))) < 600


def test_dlpack_gives_and_takes_a_copy(backend, torch):
    x = Tensor(normal(2, 3), backend).flip(1)
    peer = torch.from_dlpack(x)
    assert_close(peer.cpu().numpy(), x.numpy(), 0)
    back = Tensor.from_dlpack(peer, backend)
    peer.zero_()
    for unchanged in (x, back):
        assert_close(unchanged, normal(2, 3)[:, ::-1], 0)


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "bool"])
def test_pickling(backend, dtype):
    x = Tensor(np.eye(2, 3), backend, dtype).T
    back = pickle.loads(pickle.dumps(x))
    assert back.backend == backend
    assert_close(back, x, 0)
    assert_close(copy.deepcopy(x), x, 0)


def test_backends_with_equal_arguments_are_one_device(make_backend):
    assert len({make_backend(), make_backend(0, "float32"), make_backend(0, np.float32)}) == 1
    assert make_backend() != make_backend(0, "float64") != ruda.Autodiff(make_backend(0, "float64"))
    first, second = (Tensor([1.0], ruda.Autodiff(make_backend())) for _ in range(2))
    assert (first + second).item() == 2


def test_a_million_small_terms_add_up(device):
    x = Tensor.full(1_000_000, 1 / 255, device)
    assert x.sum().item() == pytest.approx(3921.57, abs=0.005)
    assert x.reshape(-1, 2).sum(0).tolist() == pytest.approx([3921.57 / 2] * 2, abs=0.005)


def test_statistics_do_not_overflow(device):
    assert Tensor([3e20, 4e20], device).norm().item() == pytest.approx(5e20)
    assert Tensor([60000, 60000], device, "float16").mean().item() == 60000
    assert Tensor([1000.0, 1000.0], device).logsumexp().item() == pytest.approx(1000 + math.log(2))
    assert Tensor([1, 2, 3], device).var(ddof=1).item() == 1
    assert Tensor([-math.inf], device).logsumexp().item() == -math.inf
    assert Tensor.zeros((2, 0), device).logsumexp(1).tolist() == [-math.inf] * 2


@pytest.mark.parametrize("size", [2, 2**15 + 3])
@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_nan_and_infinity_are_noticed(device, odd, size):
    x = Tensor([1.0] * (size - 1) + [odd], device)
    assert not x.isfinite().all()
    assert_close(x.max(), np.float32(odd))
    assert_close(x.clip(min=0)[-1], np.float32(odd))
    assert x.argmax().item() == x.argsort()[-1].item() == size - 1
