"""Each operation has PyTorch's value, dtype and gradient."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda
from ruda import Tensor
from ruda.tensor import ops
from ruda.tensor.library import LIBRARY
from ruda.tensor.tensor import make
from tests.oracles import (
    LAYOUTS,
    TOLERANCES,
    assert_close,
    check_against_torch,
    is_float,
    laid_out,
    normal,
)
from tests.recording import optional
from tests.tensor.cases import CASES, seeded_call

torch = optional("torch")


def check_call(call, backend, layout):
    ours, theirs, arrays = call
    check_against_torch(
        torch, backend, ours, functools.partial(theirs, torch), *arrays, layout=layout
    )


@pytest.mark.parametrize("name", CASES)
def test_against_torch(name, backend):
    for seed, layout in enumerate(LAYOUTS * 3):
        check_call(seeded_call(name, seed), backend, layout)


@pytest.mark.slow
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", CASES)
def test_against_torch_with_arguments_from_hypothesis(name, backend):
    @given(st.data(), st.sampled_from(LAYOUTS))
    def check(data, layout):
        check_call(CASES[name](data.draw), backend, layout)

    check()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    [
        "multiply",
        "exp",
        "mean",
        "matmul",
        "softmax",
        "normalize",
        "convolve",
        "gather",
        "max_pool",
        "cumsum",
        "pad",
    ],
)
def test_half_precision_follows_float32(name, dtype, backend):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")

    def run(function, arrays, working):
        tensors = [laid_out(x, backend) for x in arrays]
        tensors = [
            x.astype(dtype).astype(working).require_grad() if is_float(x) else x for x in tensors
        ]
        y = function(*tensors)
        grads = (y * laid_out(normal(*y.shape), backend).astype(working)).backward()
        results = [y, *(x.grad(grads) for x in tensors if is_float(x))]
        assert {x.dtype.name for x in results} == {working}
        return [x.astype("float32").numpy() for x in results]

    @given(st.data())
    def check(data):
        function, _, arrays = CASES[name](data.draw)
        for half, single in zip(run(function, arrays, dtype), run(function, arrays, "float32")):
            assert_close(half, single, TOLERANCES[dtype])

    check()


class Spy(ruda.Backend):
    """A backend with only the required methods. It notes ops, and holds `infer` to the result."""

    def __init__(self, device):
        self.device, self.float_dtype, self.seen = device, device.float_dtype, set()

    key = property(id)

    def wrap(self, tensor):
        return make(self, tensor, tensor.shape, tensor.dtype)

    def from_numpy(self, array, dtype):
        return self.wrap(self.device.from_numpy(array, dtype))

    def to_numpy(self, tensor):
        return tensor._value.numpy()

    def apply(self, op, *inputs, **attrs):
        self.seen.add(op)
        if op.decompose:
            return op.decompose(*inputs, **attrs)
        values = [x._value if isinstance(x, Tensor) else x for x in inputs]
        result = self.device.apply(op, *values, **attrs)
        assert op.infer(*inputs, **attrs) == (result.shape, result.dtype), op
        return self.wrap(result)


def test_the_cases_reach_every_op_and_infer_is_right(device):
    spy = Spy(device)
    backend = ruda.Autodiff(spy)
    for drawn in CASES.values():

        @given(st.data(), st.just(drawn))
        def run(data, drawn):
            function, _, arrays = drawn(data.draw)
            tensors = [laid_out(x, backend) for x in arrays]
            function(*tensors)  # untracked, so that a composite without a rule arrives whole
            y = function(*(x.require_grad() if is_float(x) else x for x in tensors))
            if y._node is not None:
                y.backward()

        settings(max_examples=6)(run)()
    Tensor.random(3, ruda.Distribution.normal(), backend)
    assert spy.seen == {*ops.PRIMITIVES.values(), *ops.COMPOSITES.values(), *LIBRARY.values()}


def test_the_checker_catches_a_wrong_value_dtype_or_gradient(backend):
    for wrong in (
        lambda x: x * x + 0.01,
        lambda x: (x * x).astype("float64"),
        lambda x: x * x.detach(),
    ):
        with pytest.raises(AssertionError):
            check_against_torch(torch, backend, wrong, lambda x: x * x, normal(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.abs(),
        lambda x: x ** x.detach().abs(),
        lambda x: x.detach().abs() ** (x * x),
        lambda x: x.clip(min=0.5) * x.clip(max=1),
    ],
)
def test_gradients_at_kinks(function, backend):
    check_against_torch(torch, backend, function, function, np.float32([0, 1, 1, 2]))


def test_equal_values_share_the_gradient(backend):
    x = np.float32([[1, 3, 3], [2, 2, 2]])
    check_against_torch(torch, backend, lambda x: x.max(1), lambda x: x.amax(1), x)
    check_against_torch(
        torch, backend, ruda.maximum, lambda a, b: a.maximum(b), x, np.float32([1, 2, 3])
    )
