"""Bad input gets an error that starts with the operation and gives the values."""

import math
import re

import pytest

import ruda
from ruda import Distribution, Tensor

# Each function takes a float32 tensor of shape (2, 3).
BAD = [
    (lambda x: x + x.T, ValueError, "add: shapes (2, 3) and (3, 2)"),
    (lambda x: x * "2", TypeError, "multiply: expected a Tensor, got str"),
    (lambda x: x & x, TypeError, "bitwise_and: not defined for float32"),
    (lambda x: -(x > 0), TypeError, "negative: not defined for bool"),
    (lambda x: x.astype("uint8") + 256, OverflowError, "add: 256 does not fit uint8"),
    (lambda x: x.astype("int32") ** -1, ValueError, "power: int32 has no power -1"),
    (lambda x: x @ x, ValueError, "matmul: the inner sizes of shapes (2, 3) and (2, 3)"),
    (
        lambda x: x[:, None] @ x.T[..., None].broadcast_to(3, 2, 3).swapaxes(1, 2),
        ValueError,
        "matmul: the batch axes",
    ),
    (lambda x: x @ 2, TypeError, "matmul: both operands"),
    (lambda x: ruda.einsum("ij,jk->ik", x, x), ValueError, "einsum: 'ij,jk->ik' does not fit"),
    (lambda x: ruda.einsum("ij", x), ValueError, "einsum: 'ij' does not fit"),
    (lambda x: x.sum((0, -2)), ValueError, "sum: axes (0, -2) repeat"),
    (lambda x: x.sum(0.5), TypeError, "sum: expected integers, got 0.5"),
    (lambda x: x[:0].max(), ValueError, "max: shape (0, 3) has no values"),
    (lambda x: x[:0].argmin(0), ValueError, "argmin: shape (0, 3) has no values"),
    (lambda x: x.topk(4), ValueError, "topk: k = 4"),
    (lambda x: x.topk(1.5), TypeError, "topk: expected integers"),
    (lambda x: x.reshape(4, -1), ValueError, "reshape: cannot give shape (2, 3) the shape (4, -1)"),
    (lambda x: x[None].transpose(1, 2), ValueError, "transpose: axes (1, 2)"),
    (lambda x: x.squeeze(0), ValueError, "squeeze: axis 0 of shape (2, 3)"),
    (lambda x: x.broadcast_to(3), ValueError, "broadcast_to: shape (2, 3)"),
    (lambda x: x.repeat(-1), ValueError, "repeat: shape (-1,)"),
    (lambda x: x.split(2, 1), ValueError, "split: axis 1 of (2, 3)"),
    (lambda x: x.pad(-1), ValueError, "pad: widths must be integers of at least 0, got -1"),
    (lambda x: x[0].tril(), ValueError, "tril: needs at least two axes"),
    (lambda x: ruda.concat([x, x.T]), ValueError, "concat: shapes (2, 3) and (3, 2)"),
    (lambda x: ruda.stack([x, x.T]), ValueError, "stack: shapes (2, 3) and (3, 2)"),
    (lambda x: ruda.stack([]), ValueError, "stack: needs at least one"),
    (lambda x: ruda.where(x, x, x), TypeError, "where: the condition must be bool, got float32"),
    (lambda x: x[2], IndexError, "index: axis 0 of (2, 3): index 2"),
    (lambda x: x[:, [0, -4]].numpy(), IndexError, "index: index -4 is out of range for size 3"),
    (lambda x: x[0, 0, 0], IndexError, "index: too many indices for shape (2, 3)"),
    (lambda x: x[[True] * 3], IndexError, "index: a mask of shape (3,)"),
    (lambda x: x[x], TypeError, "index: indices must be integers, got float32"),
    (lambda x: x[:1.5], TypeError, "index: slice(None, 1.5, None)"),
    (lambda x: x[::0], ValueError, "index: slice(None, None, 0)"),
    (lambda x: x.gather([[3]]).numpy(), IndexError, "gather: index 3 is out of range for size 3"),
    (lambda x: x.gather([0]), ValueError, "gather: indices of shape (1,)"),
    (lambda x: x.scatter_add([[0]], x), ValueError, "scatter_add: values (2, 3)"),
    (lambda x: x.item(), ValueError, "item: a tensor of shape (2, 3)"),
    (bool, ValueError, "a tensor of shape (2, 3) is not one bool"),
    (lambda x: x.__setitem__(0, 1), TypeError, "a Tensor is immutable"),
    (lambda x: x.astype("complex64"), TypeError, "dtype complex64 is not supported"),
    (lambda x: x.to_device("cpu"), TypeError, "to_device: expected a backend"),
    (lambda x: x + x.to_device(ruda.NumpyBackend(1)), ValueError, "add: tensors are on"),
    (lambda x: Tensor([[1], [1, 2]], x.backend), ValueError, "Tensor: the data is not a rect"),
    (lambda x: Tensor([1, 300], x.backend, "uint8"), OverflowError, "Tensor: 300 does not fit"),
    (lambda x: Tensor("one", x.backend), TypeError, "Tensor: expected real numbers"),
    (lambda x: Tensor([1], type(x.backend)), TypeError, "Tensor: expected a backend"),
    (lambda x: Tensor.zeros((2, -1), x.backend), ValueError, "full: shape (2, -1)"),
    (lambda x: Tensor.full(2, None, x.backend), TypeError, "full: expected a number, got None"),
    (lambda x: Tensor.full(2, math.nan, x.backend, int), OverflowError, "full: nan does not fit"),
    (lambda x: Tensor.eye(-1, x.backend), ValueError, "eye: shape (-1,)"),
    (lambda x: Tensor.linspace(0, 1, 2.5, x.backend), TypeError, "linspace: expected integers"),
    (lambda x: Tensor.random(2, "normal", x.backend), TypeError, "random: expected"),
    (
        lambda x: Tensor.random(2, Distribution.normal(), x.backend, int),
        TypeError,
        "random: a normal",
    ),
    (lambda x: Distribution.uniform(1, 0), ValueError, "uniform: needs finite low <= high"),
    (lambda x: Distribution.normal(0, -1), ValueError, "normal: needs"),
    (lambda x: Distribution.bernoulli(2), ValueError, "bernoulli: p must be in [0, 1], got 2"),
    (lambda x: ruda.seed(0.5), TypeError, "seed: expected integers"),
    (lambda x: ruda.set_random_state({}), ValueError, "not a state of the random stream"),
    (lambda x: ruda.set_num_threads(0), ValueError, "set_num_threads: needs at least 1, got 0"),
    (lambda x: ruda.NumpyBackend(-1), ValueError, "NumpyBackend: device"),
    (lambda x: ruda.NumpyBackend(0, "int32"), TypeError, "NumpyBackend: float_dtype"),
    (lambda x: ruda.Autodiff(ruda.NumpyBackend), TypeError, "Autodiff: expected a backend"),
    (lambda x: x.inner().require_grad(), TypeError, "require_grad: the tensor is on"),
    (lambda x: (x > 0).require_grad(), TypeError, "require_grad: only floats have gradients"),
    (lambda x: x.backward(), RuntimeError, "backward: the tensor depends on nothing"),
    (lambda x: x.grad(x), TypeError, "grad: expected what backward() returned, got Tensor"),
]
TAKE_AN_AXIS = """sum mean max min var std norm logsumexp prod any all argmax argmin cumsum cumprod
    sort argsort flip squeeze expand_dims flatten"""


@pytest.mark.parametrize(("function", "error", "start"), BAD, ids=[row[2][:40] for row in BAD])
def test_bad_input(backend, function, error, start):
    state = ruda.random_state()
    with pytest.raises(error, match="^" + re.escape(start)):
        function(Tensor.ones((2, 3), backend))
    assert ruda.random_state() == state


@pytest.mark.parametrize("name", TAKE_AN_AXIS.split())
def test_a_bad_axis(backend, name):
    with pytest.raises(ValueError, match=rf"^{name}: axis 5 is out of range for shape \(2, 3\)"):
        getattr(Tensor.ones((2, 3), backend), name)(5)
