"""Tensors in NumPy's functions, in Python's protocols and through DLPack."""

import inspect
import math
import operator
import warnings
from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ruda
from ruda import Autodiff, Distribution, Tensor, nn

VALUES = np.float32([[2, 1], [0.5, 3]])

COMPUTING = {
    "ufunc": np.exp,
    "ufunc of two": lambda x: np.maximum(VALUES.T, x),
    "ufunc on a scalar": lambda x: np.exp(x[0, 0]),
    "ufunc on a masked array": lambda x: np.add(np.ma.masked_less(VALUES, 1), x),
    "reduce": np.add.reduce,
    "slogdet": np.linalg.slogdet,
    "norm": np.linalg.norm,
    "solve": lambda x: np.linalg.solve(VALUES, x),
    "concatenate": lambda x: np.concatenate([VALUES, x]),
    "where": lambda x: np.where(VALUES > 1, x, 0),
    "einsum": lambda x: np.einsum("ij,jk", x, x),
    "keyword": lambda x: np.average(a=x),
    "take": lambda x: np.take(x, 1),
    "clip": lambda x: np.clip(x, 0, 1),
    "fft": np.fft.fft,
    "sum with a dtype": lambda x: np.sum(x, dtype="float64"),
}
READING = {
    "asarray": np.asarray,
    "array of several": lambda x: np.array([x, x]),
    "less": lambda x: np.less(x, 1),
    "isnan": np.isnan,
    "allclose": lambda x: np.allclose(x, VALUES),
    "array_equal": lambda x: np.array_equal(x, VALUES),
    "assert_allclose": lambda x: assert_allclose(x, VALUES),
    "argmax": np.argmax,
    "nonzero": np.nonzero,
    "shape": np.shape,
    "round": lambda x: np.round(x[0, 0], 2),
    "zeros_like": np.zeros_like,
    "histogram": np.histogram,
    "float": lambda x: float(x[0, 0]),
}


@pytest.fixture(autouse=True)
def _warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture
def x(backend):
    return Tensor(VALUES, backend).require_grad()


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("name", COMPUTING)
def test_numpy_warns_once_where_a_gradient_stops(x, name):
    function = COMPUTING[name]
    for tracked in (x, x * 1, Tensor.from_inner(x)):
        with pytest.warns(UserWarning, match=r"gradient stops here.*detach\(\)") as caught:
            assert_same(function(tracked), function(VALUES))
        assert [warning.filename for warning in caught] == [__file__]
    for constant in (x.detach(), x.inner()):
        assert_same(function(constant), function(VALUES))


@pytest.mark.parametrize("name", READING)
def test_reading_is_quiet(x, name):
    assert_same(READING[name](x), READING[name](VALUES))


def test_a_loss_that_ran_backward_has_no_gradient_to_lose(x):
    loss = x.mean()
    loss.backward()
    assert np.exp(loss) == pytest.approx(math.exp(VALUES.mean()))


def test_plotting_is_quiet(x):
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    (line,) = axes.plot(x[0], x[1])
    axes.scatter(x[0], x[1])
    axes.bar(x[0], x[1])
    axes.hist(x[0])
    axes.imshow(x)
    axes.fill_between(x[0], x[1])
    assert_array_equal(line.get_xydata(), VALUES.T)


def test_an_array_on_the_left_keeps_the_gradient(x):
    y = np.float32(2) * (VALUES * x)
    assert_array_equal(x.grad(y.backward()), 2 * VALUES)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: Tensor([s, s * 2], s.backend),
        lambda s: Tensor([[1.0, 2.0], (3.0, s)], s.backend),
        lambda s: Tensor(deque([s]), s.backend),
        lambda s: Tensor(s, s.backend),
        lambda s: s.detach() * [s, 1.0],
        lambda s: Tensor.full(3, s, s.backend),
        lambda s: s.full_like(s),
        lambda s: Tensor.linspace(0, s, 3, s.backend),
        lambda s: Tensor.ones(2, s.backend).pad(1, s),
        lambda s: Distribution.normal(s, 1),
        lambda s: Distribution.uniform(0, s),
        lambda s: nn.cross_entropy(Tensor([0.0], s.backend), Tensor(0, s.backend), weights=[s]),
    ],
)
def test_a_tracked_tensor_as_plain_data_warns(backend, function):
    s = Tensor(2.0, backend).require_grad()
    with pytest.warns(UserWarning, match="gradient stops here") as caught:
        function(s)
    assert [warning.filename for warning in caught] == [__file__]
    function(s.detach())


def test_a_copy_that_could_have_no_gradient_is_quiet(x):
    assert Tensor([x[0], x[1]], x.backend.inner).tolist() == VALUES.tolist()
    assert Tensor(x, x.backend, "int32").tolist() == [[2, 1], [0, 3]]


@pytest.mark.parametrize("name", "sum prod mean var std max min amax amin any all".split())  # noqa: SIM905
def test_numpys_reductions_are_the_tensors(x, name):
    function = getattr(np, name)
    for args, options in (((), {}), ((1,), {}), ((), {"axis": 0, "keepdims": True, "out": None})):
        result = function(x, *args, **options)
        assert type(result) is Tensor
        assert_allclose(result, function(VALUES, *args, **options), rtol=1e-6, strict=True)


def test_numpys_defaults_may_be_passed_on(x):
    _, *options = inspect.signature(np.sum).parameters.values()
    result = np.sum(x, **{option.name: option.default for option in options})
    assert type(result) is Tensor and result.tolist() == VALUES.sum()


def test_numpys_reductions_keep_the_gradient_and_compile(x):
    assert_allclose(x.grad(np.sum(x * x).backward()), 2 * VALUES)
    assert_allclose(ruda.compile(lambda x: np.var(x, ddof=1))(x.inner()), VALUES.var(ddof=1), 1e-6)
    assert np.max(x.inner(), initial=7) == 7
    assert np.sum(VALUES, where=x > 1) == 5


@pytest.mark.parametrize("size", [4, 2**15 + 4])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [operator.lshift, operator.rshift, divmod])
def test_operators_with_a_number_on_either_side(device, function, size, compiled):
    values = np.arange(size, dtype="int32") % 7 + 1
    both = ruda.compile(lambda x: [function(100, x), function(x, 3)], enabled=compiled)
    expected = [function(100, values), function(values, 3)]
    assert_array_equal(np.array(both(Tensor(values, device))), np.array(expected), strict=True)


def test_an_integer_of_no_axes_is_an_index(backend):
    two = Tensor([1, 1], backend, "uint8").sum()
    assert (list(range(two)), "abc"[two], "abc"[:two]) == ([0, 1], "c", "ab")
    assert Tensor.arange(5, backend)[:two].reshape(1, two).shape == (1, 2)
    assert Tensor.zeros(two, backend).shape == (2,)
    for wrong in (2.0, [2], True):
        with pytest.raises(TypeError, match="is not an integer"):
            range(Tensor(wrong, backend))


def test_membership_and_rounding(x):
    assert 3 in x and 4 not in x and None not in x
    assert (round(x.mean(), 1), round(x.mean())) == (1.6, 2)


def test_a_flipped_tensor_is_exported_only_as_a_copy(x):
    with pytest.raises(BufferError, match="leave out copy=False"):
        np.from_dlpack(x.flip(0), copy=False, device="cpu")
    copy = np.from_dlpack(x.flip(0), device="cpu")
    assert min(copy.strides) > 0 and copy.tolist() == VALUES[::-1].tolist()


def test_pytorch_gets_an_error_for_negative_strides_and_shares_other_views(torch):
    x = Tensor(VALUES, ruda.NumpyBackend())
    for flipped in (x.flip(0), x[:, ::-1], x[::-1][:1], x.flip()[:0]):
        try:
            shared = torch.from_dlpack(flipped, copy=False)
        except BufferError:
            assert min(flipped.numpy().strides) < 0
        else:
            assert shared.numel() == 0
    for view in (x.T, x[:1].broadcast_to(3, 2)):
        assert torch.from_dlpack(view, copy=False).tolist() == view.tolist()


def test_bfloat16_through_dlpack_names_the_remedy():
    cpu = ruda.NumpyBackend()
    x = Tensor(VALUES, cpu, "bfloat16")
    with pytest.raises(BufferError, match=r'bfloat16; export astype\("float32"\)'):
        np.from_dlpack(x)
    assert Tensor.from_dlpack(x, Autodiff(cpu), "bfloat16").tolist() == VALUES.tolist()


def test_pytorchs_bfloat16_names_the_remedy(torch):
    theirs, cpu = torch.tensor(VALUES).bfloat16(), ruda.NumpyBackend()
    with pytest.raises(TypeError, match="convert the source to float32"):
        Tensor.from_dlpack(theirs, cpu)
    assert Tensor.from_dlpack(theirs.float(), cpu, "bfloat16").tolist() == VALUES.tolist()
