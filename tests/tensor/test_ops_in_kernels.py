"""Every op and its gradient in the CPU's kernels, against NumPy.

An op on a small tensor runs in NumPy, so the other tests of ops say little about the kernels.
Here each one is part of a plan, and the last test fails if an op of the tables is left out.
"""

import collections
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import pytest

from ruda import NumpyBackend, Tensor
from ruda.autodiff.rules import RULES
from ruda.kernel.cpu.kernels import CpuGraph
from ruda.kernel.expression import ADJACENT, FIXED, REDUCTIONS, STRIDED
from ruda.kernel.fusion import Launch
from ruda.kernel.plan import Plan
from ruda.tensor import dtypes, ops
from ruda.tensor.dispatch import apply
from tests.oracles import LAYOUTS, TOLERANCES, assert_close, is_float, laid_out, normal
from tests.tensor.formulas import GROUPS, erf

# ruda warns where NumPy stands in for a kernel that it could not build.
pytestmark = pytest.mark.filterwarnings("error")

FLOATS = list(TOLERANCES)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, "bool"]


class Program(NamedTuple):
    """`function` maps the tensors to a dict of results, which are all computed by one plan."""

    function: Any
    tensors: list

    def traced(self, *inputs):
        """The results, and for each shape their sum, which draws them into one kernel."""
        results, by_shape = self.function(*inputs), collections.defaultdict(list)
        for result in results.values():
            by_shape[result.shape].append(result.astype("float32"))
        sums = [sum(alike[1:], alike[0]) for alike in by_shape.values() if len(alike) > 1]
        return list(results), [*results.values(), *sums]

    def run(self):
        names = []

        def function(*inputs):
            names[:], results = self.traced(*inputs)
            return results

        results = self.tensors[0].backend._fuse(function)(*self.tensors)
        return {name: result.numpy() for name, result in zip(names, results)}


def tensors(*arrays):
    return [laid_out(array, NumpyBackend()) for array in arrays]


def assert_equal(actual, expected, name, ulps=0):
    """Each element is within `ulps` of its own value, so that a small one counts too."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if not is_float(expected):
        np.testing.assert_array_equal(actual, expected, err_msg=str(name))
        return
    limits = pytest.importorskip("ml_dtypes").finfo(expected.dtype)
    relative, absolute = ulps * float(limits.eps), ulps * float(limits.smallest_subnormal)
    with np.errstate(all="ignore"):
        actual, expected = actual.astype("float64"), expected.astype("float64")
        np.testing.assert_allclose(actual, expected, relative, absolute, err_msg=str(name))


# Element-wise ops on every dtype

ELEMENTWISE = [op for op in ops.PRIMITIVES.values() if op.kind == "elementwise"]
# Units in the last place, of ruda's function and of NumPy's together. All others are exact.
APPROXIMATE = dict.fromkeys([ops.EXP, ops.EXPM1, ops.LOG, ops.LOG1P, ops.SIN, ops.COS], 3)
APPROXIMATE |= {ops.TANH: 3, ops.POWER: 3, ops.ERF: 6}
FLOAT_ONLY = {*APPROXIMATE, ops.DIVIDE, ops.SQRT, ops.FLOOR, ops.CEIL, ops.RINT} - {ops.POWER}
SHIFTS = {ops.LEFT_SHIFT, ops.RIGHT_SHIFT}
NOT_FLOAT = {*SHIFTS, ops.AND, ops.OR, ops.XOR, ops.INVERT}
NOT_BOOL = {*SHIFTS, ops.NEGATIVE, ops.SUBTRACT, ops.SIGN, ops.POWER}
NOT_BOOL |= {ops.FLOOR_DIVIDE, ops.REMAINDER}


def edge_values(dtype):
    dtype = dtypes.resolve(dtype)
    if dtypes.is_float(dtype):
        values = [0.0, 1e-40, 1e-7, 0.003, 0.1, 0.5, 0.75, 1, 1.5, 2.5, 7.25, 90, 6e4, math.inf]
        return np.array([*values, *(-x for x in values), math.nan]).astype(dtype)
    span = dtypes.integer_range(dtype)
    values = [0, 1, -1, 2, -3, 7, 8, 33, -100, 100, span[-1] // 3, span[0], span[-1]]
    return np.array([value for value in values if value in span], dtype)


def pairs(dtype):
    """Every pair of edge values, and one more where that would leave a kernel no tail."""
    grids = [x.ravel() for x in np.meshgrid(edge_values(dtype), edge_values(dtype))]
    return [np.resize(x, max(x.size | 1, 19)) for x in grids]


def calls(dtype, a, b, exponent):
    """The element-wise ops that take `dtype`, with their arguments."""
    refused = NOT_FLOAT if dtype in FLOATS else FLOAT_ONLY
    refused = refused | NOT_BOOL if dtype == "bool" else refused
    special = {ops.WHERE: (a < b, a, b), ops.POWER: (a, exponent), ops.ERF: (a,)}
    special |= dict.fromkeys(SHIFTS, (a, 3))
    return {
        op: special[op] if op in special else (a, b)[: getattr(np, op.name).nin]
        for op in ELEMENTWISE
        if op not in refused and op is not ops.CAST
    }


def elementwise_program(dtype):
    a, b = pairs(dtype)
    exponent = b if dtype not in INTEGERS else b & 7  # NumPy refuses negative ones

    def function(*inputs):
        return {op: apply(op, *arguments) for op, arguments in calls(dtype, *inputs).items()}

    return Program(function, tensors(a, b, exponent))


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ops_on_every_pair_of_edge_values(dtype):
    program = elementwise_program(dtype)
    results, arrays = program.run(), [x.numpy() for x in program.tensors]
    with np.errstate(all="ignore"):
        for op, arguments in calls(dtype, *arrays).items():
            function = erf if op is ops.ERF else getattr(np, op.name)
            if dtype in FLOATS and op is not ops.WHERE:
                working = "float64" if op in APPROXIMATE or dtype == "float64" else "float32"
                expected = function(*(x.astype(working) for x in arguments))
                expected = expected.astype(arrays[0].dtype) if is_float(expected) else expected
            else:
                expected = function(*arguments)
            ulps = min(APPROXIMATE.get(op, 0), 1 if arrays[0].itemsize == 2 else math.inf)
            assert_equal(results[op], expected, op, ulps)


# Conversions, and the ways to load and store


def conversion_program(dtype):
    """Each conversion reads memory in one of three ways, and one result is written with gaps."""
    x = np.resize(edge_values(dtype), 37)
    # A float outside of an integer's range has no defined conversion.
    small = np.resize([0, 0.75, 1, 2.5, 99.5, 127], 37).astype(x.dtype)
    signed = np.where(np.arange(37) % 4, small, -small) if dtype in FLOATS else x

    def function(x, small, signed, spaced, single):
        sources = dict.fromkeys(DTYPES, x)
        if dtype in FLOATS:
            sources |= {name: small if name[0] == "u" else signed for name in INTEGERS}
        results = {name: source.astype(name) for name, source in sources.items()}
        return results | {"strided": spaced.astype("bool") ^ single.astype("bool")}

    strided = laid_out(x, NumpyBackend(), "strided")
    return Program(function, [*tensors(x, small, signed), strided, *tensors(x[1])])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_conversion(dtype):
    program = conversion_program(dtype)
    with np.errstate(all="ignore"):
        expected = program.function(*(x.numpy() for x in program.tensors))
    for name, result in program.run().items():
        assert_equal(result, expected[name], name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_precision_number_and_every_tie_between_two(dtype):
    halves = np.arange(2**16, dtype="uint16").view(dtypes.resolve(dtype))
    with np.errstate(all="ignore"):
        singles = halves.astype("float32")
        ties = singles[:-1] / 2 + singles[1:] / 2
        around = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
        # A NaN that has only low bits set must not round to infinity, nor one with all to zero.
        around[:2] = np.uint32([0x7F800001, 0xFFFFFFFF]).view("float32")
        rounded = around.astype(halves.dtype)

    def function(halves, around):
        return {"widened": halves.astype("float32"), "rounded": around.astype(dtype)}

    results = Program(function, tensors(halves, around)).run()
    assert_equal(results["widened"], singles, "widened")
    assert_equal(results["rounded"], rounded, "rounded")


# Reductions on every dtype


def reduction_program(x, axis):
    def function(x):
        names = ["max", "min"] if x.dtype == "bool" else ["sum", "max", "min"]
        return {name: getattr(x, name)(axis, keepdims=True) for name in names}

    return Program(function, tensors(x))


def rows_to_reduce(dtype, length):
    """Rows of one sign, in which an unused lane's zero would win, and rows with one odd element."""
    steps = np.arange(length) % 5 + 1
    rows = [steps, -steps, steps * 0]
    odd = [100, -100, *([math.nan, math.inf, -math.inf] if dtype in FLOATS else [0])]
    for value, at in itertools.product(odd, [0, length // 2, length - 1]):
        rows.append(np.where(np.arange(length) == at, value, steps))
    return np.array(rows).astype(dtypes.resolve(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_every_length_of_tail(dtype, axis):
    for length in range(2, 35):
        x = rows_to_reduce(dtype, length)
        x = np.ascontiguousarray(np.resize(x, (19, length)).T) if axis == 0 else x
        for name, result in reduction_program(x, axis).run().items():
            with np.errstate(all="ignore"):
                wide = x.astype("float64") if dtype in FLOATS else x
                expected = getattr(wide, name)(axis, keepdims=True).astype(result.dtype)
            assert_equal(result, expected, (name, length))


# Values and gradients


def weights_for(name, shape):
    """The gradient that a result gets. Its elements differ, so that their order matters."""
    return np.round(normal(*shape, dtype="float64", seed=len(name)) * 8) / 8


def formula_program(group, dtype="float32", layout="contiguous"):
    device, formulas, arrays = NumpyBackend(float_dtype=dtype), GROUPS[group], []
    for name, (_, exact, given) in formulas.items():
        arrays += [*given, weights_for(name, exact(*given).shape)]

    def function(*inputs):
        results, remaining = {}, iter(inputs)
        for name, (ours, _, given) in formulas.items():
            *arguments, weights = itertools.islice(remaining, len(given) + 1)
            leaves = [Tensor.from_inner(x) for x in arguments]
            leaves = [x.require_grad() if is_float(x) else x for x in leaves]
            y = ours(*leaves)
            results[name, "value"] = y.inner()
            if y._node is not None:
                grads = (y * weights).backward()
                results |= {(name, at): x.grad(grads) for at, x in enumerate(leaves) if is_float(x)}
        return results

    arrays = [x.astype(device.float_dtype) if is_float(x) else x for x in arrays]
    return Program(function, [laid_out(x, device, layout) for x in arrays])


@functools.cache
def exact_result(group, name, which):
    """A formula's value, or the gradient for its argument number `which` by central differences."""
    _, exact, arrays = GROUPS[group][name]
    if which == "value":
        return exact(*arrays)
    x, step, weights = arrays[which], 1e-6, weights_for(name, exact(*arrays).shape)

    def at(point):
        return exact(*arrays[:which], point, *arrays[which + 1 :])

    moves = np.eye(x.size).reshape(x.size, *x.shape) * step
    slopes = [((at(x + move) - at(x - move)) * weights).sum() / (2 * step) for move in moves]
    return np.reshape(slopes, x.shape)


def check_formulas(group, dtype, layout="contiguous"):
    for (name, which), result in formula_program(group, dtype, layout).run().items():
        expected = exact_result(group, name, which)
        is_difference = result.dtype == "float64" and which != "value"
        try:
            assert is_float(result) == is_float(expected)
            assert_close(result, expected.astype(result.dtype), 1e-8 if is_difference else None)
        except AssertionError as error:
            error.add_note(f"in {name}: {which if which == 'value' else f'gradient {which}'}")
            raise


@pytest.mark.parametrize("group", GROUPS)
def test_values_and_gradients(group):
    check_formulas(group, "float32")


@pytest.mark.parametrize("group", ["contract", "rows"])
def test_the_kernels_that_are_written_for_each_dtype(group):
    check_formulas(group, "float64")


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("dtype", "layout"), list(zip(FLOATS, LAYOUTS)))
def test_values_and_gradients_in_other_dtypes_and_layouts(group, dtype, layout):
    check_formulas(group, dtype, layout)


# Nothing is left out


def test_these_tests_reach_every_op_rule_and_expression(kernels, monkeypatch):
    from ruda.kernel.cpu.native.functions import OPERATIONS

    applied, differentiated, emitted, loads = set(), set(), set(), set()

    class Spy(CpuGraph):
        def apply(self, op, *inputs, **attrs):
            applied.add(op)
            return super().apply(op, *inputs, **attrs)

    def spy_on(op, rule):
        return lambda *inputs, **attrs: differentiated.add(op) or rule(*inputs, **attrs)

    for op, rule in RULES.items():
        monkeypatch.setitem(RULES, op, spy_on(op, rule))
    programs = [formula_program(group) for group in GROUPS]
    for dtype in DTYPES:
        reduction = reduction_program(rows_to_reduce(dtype, 19), 1)
        programs += [elementwise_program(dtype), conversion_program(dtype), reduction]
    for program in programs:
        signature = [(x.shape, x.dtype, x._value.strides) for x in program.tensors]
        plan = Plan(Spy(dtypes.FLOAT32), lambda *xs, p=program: p.traced(*xs)[1], signature)
        for kernel in (step.kernel for step in plan.steps if isinstance(step, Launch)):
            for op, dtype, _, value in kernel.instructions:
                emitted.add(op)
                if op == "load":
                    loads.add((dtype, kernel.operands[value].moves[-1]))

    remedy = "add a formula to tests/tensor/formulas.py"
    assert {*ops.PRIMITIVES.values(), *ops.COMPOSITES.values()} - applied == set(), remedy
    assert RULES.keys() - differentiated == set(), remedy
    assert {*OPERATIONS, *REDUCTIONS, "cast", "index", "literal", "constant"} - emitted == set()
    assert set(itertools.product(DTYPES, [FIXED, ADJACENT, STRIDED])) - loads == set()
