"""`ruda.array_api` beside array-api-strict, the standard's own reference, and under einops."""

import inspect
import itertools
from math import inf, nan

import array_api_strict as strict
import einops.array_api as einops
import numpy as np
import pytest

import ruda
from ruda import Tensor
from ruda import array_api as xp
from tests.oracles import assert_close, normal

FOR_COMPLEX_NUMBERS = {"complex64", "complex128", "imag", "fft", "eig", "eigvals"}
NOT_STANDARD = {"Device", "ArrayAPIStrictFlags", "__version__"}
NOT_STANDARD |= {f"{verb}_array_api_strict_flags" for verb in ("get", "set", "reset")}
NAMES = sorted(set(strict.__all__) - FOR_COMPLEX_NUMBERS - NOT_STANDARD)
ELEMENTWISE = sorted(set(xp.elementwise.__all__) - {"clip"})
DTYPES = ["bool", "uint8", "int32", "float32", "float64"]


@pytest.fixture(autouse=True)
def _one_version():
    with strict.ArrayAPIStrictFlags(api_version=xp.__array_api_version__):
        yield


def test_it_has_the_standards_names_and_no_others():
    assert sorted(xp.__all__) == NAMES
    assert set(strict.linalg.__all__) - FOR_COMPLEX_NUMBERS <= set(xp.linalg.__all__)
    assert xp.linalg is ruda.linalg


def test_signatures():
    def form(function):
        parameters = inspect.signature(function).parameters.values()
        # The reference has a marker of its own where the standard's default is None.
        return [
            (x.name, x.kind, None if "Undef" in repr(x.default) else x.default) for x in parameters
        ]

    for name in NAMES:
        if inspect.isfunction(getattr(strict, name)):
            assert form(getattr(xp, name)) == form(getattr(strict, name)), name


def assert_same(ours, theirs):
    if isinstance(theirs, tuple):
        assert isinstance(ours, tuple)
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif hasattr(theirs, "__dlpack__"):
        assert_close(ours.numpy(), np.from_dlpack(theirs))
    else:
        assert ours == theirs


def edge_values(dtype):
    if dtype.startswith("float"):
        return np.array([0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, inf, -inf, nan], dtype)
    return np.array([0, 1, 2, 7] if dtype != "int32" else [0, 1, 7, -3]).astype(dtype)


@pytest.mark.parametrize("name", ELEMENTWISE)
@np.errstate(all="ignore")
def test_elementwise_functions_on_special_values(device, name):
    ours, theirs, compared = getattr(xp, name), getattr(strict, name), 0
    for x in map(edge_values, DTYPES):
        is_count = x.dtype == "int32" and name.endswith(("pow", "shift"))
        others, calls = np.abs(x) if is_count else x, [[x]]
        if len(inspect.signature(theirs).parameters) == 2:
            number = 2.5 if x.dtype.kind == "f" else x[2].item()
            # In parts that are too small to be worth a kernel on the CPU.
            calls = [[x[at : at + 2, None], others] for at in range(0, len(x), 2)]
            calls += [[x, number], [number, others]]
        for operands in calls:
            try:
                expected = theirs(*(strict.asarray(x) if np.ndim(x) else x for x in operands))
            except (TypeError, ValueError):
                continue  # the standard leaves these operands open
            tensors = [xp.asarray(x, device=device) if np.ndim(x) else x for x in operands]
            result, expected = ours(*tensors).numpy(), np.from_dlpack(expected)
            assert_close(result, expected)
            if name not in ("sign", "maximum", "minimum"):  # whose zeros may have either sign
                assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()
            compared += 1
    assert compared


ARRAYS = {
    "x": normal(2, 3, 4),
    "v": np.float32([3, 1, nan, 1, -0.5, 3, nan]),
    "m": normal(3, 3, dtype="float64"),
    "i": np.int8([[3, 0, -2], [100, 100, 0]]),
    "u": np.uint8([200, 200, 7]),
    "k": np.int64([2, 0, 1]),
    "s": np.array(2.5, "float32"),
    "nothing": np.zeros((0, 3), "float32"),
}
CALLS = """
arange(5); arange(2, 9, 3, dtype=int8); arange(5, 0, -2); arange(3, 1); arange(0.5, 2, 0.25)
asarray(1); asarray(True); asarray([[1.5, 2]]); asarray([]); asarray(i, dtype=float32)
asarray(np.float32([1, 2])); asarray(np.uint16(3)); asarray(x, copy=False); asarray(m, copy=True)
astype(x, int32); astype(i, bool); from_dlpack(np.float32([1, 2])); from_dlpack(i)
empty((2, 0)); empty_like(nothing, dtype=int8); zeros(2); ones((1, 2), dtype=bool)
zeros_like(i); ones_like(x, dtype=uint8); full(2, 3); full((), True); full((2,), 0.5)
full_like(u, 3); eye(2); eye(2, 4, k=1, dtype=int8); eye(3, 2, k=-1, dtype=bool); eye(0)
linspace(0, 1, 5); linspace(1, 0, 4, endpoint=False, dtype=float32); linspace(2, 3, 1)
linspace(0, 1, 0, endpoint=False); tril(x, k=-1); triu(i, k=1)
meshgrid(); meshgrid(k); meshgrid(k, k[:2], k[:1]); meshgrid(k, k[:2], indexing="ij")
broadcast_arrays(s, i, u); broadcast_shapes((2, 1), (3,)); broadcast_shapes()
broadcast_to(u, (2, 3)); concat([x, x[:, :1, :]], axis=-2); concat((x, s), axis=None)
stack([i, i], axis=-1); unstack(x, axis=1); unstack(nothing)
expand_dims(i, axis=-1); expand_dims(i, (0, -1)); expand_dims(s, 0); squeeze(x[:1, :1, :], (0, 1))
flip(x); flip(x, axis=(0, -1)); moveaxis(x, 0, -1); moveaxis(x, (0, 1), (-1, 0))
permute_dims(x, (2, 0, 1)); permute_dims(s, ()); reshape(x, (4, -1)); reshape(s, (1, 1), copy=True)
repeat(i, 2); repeat(i, k, axis=1); repeat(i, k[:1], axis=0); repeat(u, 0)
roll(x, 5); roll(x, (1, -1), axis=(0, 2)); roll(x, 1, axis=(1, 2)); roll(x, (1, 1), axis=(2, 2))
roll(nothing, 1, axis=0); roll(s, 1); tile(i, (2,)); tile(u, (2, 0, 1)); tile(s, ())
take(u, k); take(x, k - 3, axis=-1); take_along_axis(m, argsort(m, axis=0), axis=0)
all(i, axis=0); any(nothing); count_nonzero(i, axis=1, keepdims=True); count_nonzero(v)
max(x, axis=(0, 2)); min(i, keepdims=True); max(v); argmax(i); argmin(x, axis=1, keepdims=True)
mean(x, axis=()); mean(x, axis=-1); var(x, axis=0, correction=0.5); std(m, correction=1)
sum(u); sum(i, axis=0); sum(u, dtype=uint8); sum(x, dtype=float64); sum(nothing, axis=0)
prod(u); prod(i, axis=1, dtype=float32, keepdims=True); prod(nothing); prod(s)
cumulative_sum(u); cumulative_sum(x, axis=1, include_initial=True); cumulative_sum(u, dtype=uint8)
cumulative_prod(i, axis=-1, include_initial=True); cumulative_prod(nothing, axis=0)
cumulative_prod(nothing, axis=0, include_initial=True)
diff(x, n=2); diff(u); diff(i, axis=0, prepend=i, append=i); diff(k, n=5); diff(k, n=0)
clip(x, -0.5, 0.5); clip(i, max=5); clip(v, min=s); clip(u)
where(i > 0, i, 7); where(x > 0, 1.0, x)
sort(v); sort(i, axis=0, descending=True); argsort(v); argsort(i, descending=True)
nonzero(i); nonzero(v); nonzero(nothing); searchsorted(sort(v), v, side="right")
searchsorted(k, k, sorter=argsort(k)); searchsorted(sort(k), 1)
isin(i, u); isin(k, i); isin(2, k); isin(k, 1); isin(i, k[:0])
unique_all(i); unique_all(v); unique_all(nothing); unique_all(s); unique_counts(u)
unique_inverse(i); sort(unique_values(i))
matmul(m, m); matrix_transpose(x); tensordot(m, m, axes=1); vecdot(x, x, axis=-2); x.mT
(e, pi, inf, newaxis, isnan(asarray(nan)))
"""
CALLS = [call.strip() for line in CALLS.strip().splitlines() for call in line.split(";")]


@pytest.mark.parametrize("call", CALLS)
def test_calls(make_backend, monkeypatch, call):
    monkeypatch.setattr(xp.datatypes, "_CPU", make_backend(float_dtype="float64"))  # as theirs
    results = []
    for library in (xp, strict):
        names = {name: getattr(library, name) for name in NAMES} | {"np": np}
        results.append(eval(call, names | {k: library.asarray(x) for k, x in ARRAYS.items()}))
    assert_same(*results)


def test_dtype_functions():
    names = list(xp.__array_namespace_info__().dtypes())
    assert set(names) == set(strict.__array_namespace_info__().dtypes()) - FOR_COMPLEX_NUMBERS
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
    for name in names:
        ours, theirs = getattr(xp, name), getattr(strict, name)
        for kind in [*kinds, "complex floating", ("bool", "real floating")]:
            assert xp.isdtype(ours, kind) == strict.isdtype(theirs, kind)
        if name != "bool":
            ask = "finfo" if "float" in name else "iinfo"
            info, expected = getattr(xp, ask)(xp.ones(1, dtype=ours)), getattr(strict, ask)(theirs)
            assert info._asdict() == vars(expected) | {"dtype": ours}
    for pair in itertools.product(names, names):
        ours, theirs = ([getattr(library, name) for name in pair] for library in (xp, strict))
        assert xp.can_cast(*ours) == strict.can_cast(*theirs), pair
        assert xp.isdtype(*ours) == strict.isdtype(*theirs)
        try:
            expected = strict.result_type(*theirs)
        except TypeError:
            continue
        assert getattr(strict, xp.result_type(*ours).name) == expected
    assert xp.result_type(xp.ones(1, dtype=xp.int8), 3) == xp.int8
    assert xp.finfo("bfloat16").eps == 2**-7


def test_a_backend_is_a_device(backend, make_backend):
    x, info = Tensor([1.0], backend).require_grad(), xp.__array_namespace_info__()
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2024.12") is xp
    assert xp.ones(2, device=x.device).device == xp.zeros_like(x).device == backend
    assert xp.ones(2).device == info.default_device() == info.devices()[0] == ruda.NumpyBackend()
    assert xp.asarray([0.5]).dtype == info.default_dtypes()["real floating"] == xp.float32
    assert xp.asarray(np.float64([0.1])).item() == 0.1
    wide = Tensor(0.1, make_backend(float_dtype="float64"))
    assert xp.asarray(wide, device=backend).item() == 0.1
    joined = xp.asarray([[x[0], 2.0], [x[0] * 3, x[0]]], dtype=xp.float64)
    assert x.grad(joined.backward()).tolist() == [5]


def test_isin_inverted_and_of_floats():
    """The reference ignores `invert`, and takes only integers."""
    x = ARRAYS["v"]
    for table, invert in itertools.product([x[:3], x[:0]], [False, True]):
        found = xp.isin(xp.asarray(x), xp.asarray(table), invert=invert)
        assert_close(found, np.isin(x, table, invert=invert))


def test_too_few_values_for_a_variance():
    assert xp.isnan(xp.var(xp.arange(2.0), correction=2)).item()


def with_einops(x):
    y = einops.rearrange(x, "b (h w) c -> b c h w", h=2)
    pooled = sum(einops.reduce(y, "b c h w -> b c", how) for how in ("max", "mean", "prod"))
    packed, shapes = einops.pack([einops.repeat(pooled, "b c -> b (c r)", r=2), y], "b *")
    first, second = einops.unpack(packed, shapes, "b *")
    return einops.rearrange([first, first], "n b c -> b (n c)") * second[:, :1, 0, 0]


def without_einops(x):
    pooled = (x.max(1) + x.mean(1) + x.prod(1)).repeat(2, 1)
    return ruda.concat([pooled, pooled], 1) * x[:, 0, :1]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_einops_with_gradients(backend, is_compiled):
    def run(function, x):
        x = x.require_grad()
        y = function(x)
        return y.detach(), x.grad((y * y).backward())

    ours = ruda.compile(lambda x: run(with_einops, x), enabled=is_compiled)
    for seed in range(2):
        x = normal(2, 4, 2, seed=seed)
        for pair in zip(ours(Tensor(x, backend)), run(without_einops, Tensor(x, backend))):
            assert_close(*pair)
        assert_close(with_einops(Tensor(x, backend)), with_einops(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: xp.sin(np.ones(2)), TypeError, "sin: expected a Tensor"),
        (lambda x: xp.add(1, 2), TypeError, "add: at least one argument must be a Tensor"),
        (lambda x: xp.atan2(x, x.T), ValueError, "atan2: shapes .* do not broadcast"),
        (lambda x: xp.greater(x, x.T), ValueError, "greater: shapes .* do not broadcast"),
        (lambda x: xp.asarray([1], copy=False), ValueError, "asarray: a tensor holds its own"),
        (lambda x: xp.asarray(x, dtype=xp.int8, copy=False), ValueError, "asarray: another dtype"),
        (lambda x: xp.ones(1, device="cpu"), TypeError, "ones: expected a backend"),
        (lambda x: xp.arange(0, 1, 0), ValueError, "arange: needs finite ends"),
        (lambda x: xp.expand_dims(x, 3), IndexError, "expand_dims: axis 3 is out of range"),
        (lambda x: xp.moveaxis(x, (0, 1), 0), ValueError, "moveaxis: axes .* differ in number"),
        (lambda x: xp.permute_dims(x, ()), ValueError, "permute_dims: axes"),
        (lambda x: xp.repeat(x, xp.arange(2)), ValueError, "repeat: needs one count"),
        (lambda x: xp.roll(x, (1, 2, 3), axis=(0, 1)), ValueError, "roll: shifts"),
        (lambda x: xp.tile(x, (-1,)), ValueError, "tile: .* has a negative size"),
        (lambda x: xp.take(x, xp.arange(2)), ValueError, "take: .* needs an axis"),
        (lambda x: xp.cumulative_sum(x), ValueError, "cumulative_sum: .* needs an axis"),
        (lambda x: xp.nonzero(x[0, 0]), ValueError, r"nonzero: a tensor of shape \(\)"),
        (lambda x: ruda.compile(xp.nonzero)(x), ruda.CaptureError, "has no value"),
        (lambda x: xp.searchsorted(x, x), ValueError, "searchsorted: the sorted tensor needs one"),
        (lambda x: xp.finfo(xp.int8), TypeError, "finfo: expected a float dtype"),
        (lambda x: xp.isdtype(x.dtype, "float"), ValueError, "isdtype: kind must be"),
        (lambda x: x.__array_namespace__(api_version="1"), ValueError, "no version '1'"),
        (lambda x: x.to_device(x.device, stream=1), ValueError, "to_device: a backend chooses"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(xp.ones((2, 3)))
