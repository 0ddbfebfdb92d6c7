"""Every op agrees with onnxruntime, or is refused by its name."""

import operator

import numpy as np
import pytest

import ruda
from ruda import Tensor, trees
from ruda.export import ExportError
from ruda.export.operators import OPERATORS
from ruda.tensor import ops
from tests.export.helpers import Exported, Function, tensors
from tests.oracles import assert_close, normal
from tests.tensor.cases import CASES, seeded_call
from tests.tensor.formulas import GROUPS

REFUSED = {"dropout": "random stream", "on_host": "on_host"}
REFUSED |= {name: name for name in ("solve", "cholesky", "inv", "slogdet", "qr", "lu", "svd")}
REFUSED |= {name: name for name in ("eigh", "eigvalsh", "svdvals")}
REFUSED |= {"solve_triangular": "solve", "cholesky_solve": "solve", "pinv": "svd"}
REFUSED |= {"matrix_rank": "svdvals", "matrix_norm": "svdvals", "matrix_power": "inv"}


def check(folder, device, function, arrays, tolerance=1e-4):
    arrays = [x.astype("float32") if x.dtype == "float64" else x for x in map(np.asarray, arrays)]
    exported = Exported(folder, Function(function), device, arrays)
    expected = trees.leaves(function(*tensors(arrays, device)))
    for actual, wanted in zip(exported.run(*arrays), expected, strict=True):
        assert_close(actual, wanted.numpy(), tolerance)


def test_every_primitive_has_an_operator():
    assert set(ops.PRIMITIVES.values()) <= set(OPERATORS)


@pytest.mark.parametrize("group", GROUPS)
def test_the_formulas(group, device, tmp_path):
    for formula in GROUPS[group].values():
        check(tmp_path, device, formula.ours, formula.arrays)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_cases(name, device, tmp_path):
    refusals = []
    for seed in range(6):
        ours, _, arrays = seeded_call(name, seed)
        try:
            check(tmp_path, device, ours, arrays)
        except ExportError as error:
            refusals.append(str(error))
    assert bool(refusals) == (name in REFUSED)
    assert all(REFUSED[name] in text for text in refusals)


def on_integers(x, y):
    nonzero, counts = ruda.where(y == 0, 1, y), y % 70
    binary = operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor
    binary += operator.lt, operator.ge, operator.eq, operator.ne, ruda.maximum, ruda.minimum
    results = [f(x, y) for f in binary] + [x // nonzero, x % nonzero, x << counts, x >> counts]
    results += [x >> 4, x << 3, ~x, -x, x.abs(), x.sign(), (x % 4) ** 3, x @ y.T, x.astype("bool")]
    results += [x.sum(0), x.max(1), x.min(0), x.argmax(1), x.argsort(), x.topk(2), x.cumsum(1)]
    return results + moved(x, y)


def moved(x, y):
    results = [x.T, x[::-1, 1::2], x.pad(1, 1), ruda.concat([x, y]), x.at[::2, 1].set(y[0, 0])]
    return [*results, x[[2, 0]], x[:, None].broadcast_to(3, 2, 5), x.ones_like(), x.tril()]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_integers(dtype, device, tmp_path):
    draws = np.random.RandomState(0).randint(-128, 128, (2, 3, 5))
    check(tmp_path, device, on_integers, draws.astype(dtype))


def test_booleans(device, tmp_path):
    def function(x, y):
        results = [x & y, x | y, x ^ y, ~x, x + y, x * y, x < y, x == y, ruda.where(x, y, ~y)]
        return [*results, x.any(0), x.all(1), x.max(0), x.argmax(1), x.sum(), *moved(x, y)]

    check(tmp_path, device, function, normal(2, 3, 5) > 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_rounded_after_each_op(dtype, device, tmp_path):
    def function(x, y):
        x, y = x.astype(dtype), y.astype(dtype)
        results = [x * y + 1, x.exp(), x @ y.T, x.mean(1), x.max(0), x.sort(), *moved(x, y)]
        return [result.astype("float32") for result in results]

    check(tmp_path, device, function, normal(2, 3, 5), 2e-3 if dtype == "float16" else 2e-2)


def test_small_arguments_of_expm1_and_log1p_keep_their_digits(device, tmp_path):
    x = np.array([0, 1e-20, -1e-9, 1e-4, -0.5, 30, np.inf], "float32")
    exported = Exported(tmp_path, Function(lambda x: (x.expm1(), x.log1p())), device, [x])
    for actual, function in zip(exported.run(x), (np.expm1, np.log1p)):
        np.testing.assert_allclose(actual, function(x), rtol=1e-5)


def test_an_index_that_ruda_refuses_fails_in_the_runtime_too(device, tmp_path):
    table = Tensor(normal(4, 3), device)
    embedding = ruda.nn.Embedding(4, 2, backend=device)
    module = Function(lambda layer, i, j: (layer(i), table[i, j]), embedding)
    exported = Exported(tmp_path, module, device, [np.array([0]), np.array([0])])
    exported.check(np.array([3]), np.array([-3]))
    for i, j in [(-1, 0), (4, 0), (0, 3), (1, -4)]:
        with pytest.raises(Exception, match="out of data bounds"):
            exported.run(np.array([i]), np.array([j]))
