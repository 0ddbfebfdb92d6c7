"""The stand-in offers only what the real CuPy has, so whatever runs over it calls real names."""

import ast
import inspect
import re
from types import SimpleNamespace

import pytest

from ruda.kernel.cuda import contraction, gpu
from tests.gpu import stand_in

# CuPy records no signature for these.
UNDOCUMENTED = {"cupy.cuda.BaseMemory.__init__", "cupy.cuda.Function.__call__"}


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy", reason="CuPy is not installed")


def parameters(function):
    """The positional names, how many of them are required, and all keywords."""
    first_line = (function.__doc__ or "").strip().split("\n")[0]
    found = re.match(r"[\w.]+\((.*)\)", first_line)  # Cython writes the signature here
    if found and not inspect.isfunction(function):
        untyped = [re.sub(r"^[\w ]+ (?=\w+(=|$))", "", x) for x in found[1].split(", ")]
        untyped = [x.lstrip("\\") for x in untyped]  # a ufunc's has an escaped star
        arguments = ast.parse(f"def f({', '.join(untyped)}): pass").body[0].args
        names = [x.arg for x in (*arguments.posonlyargs, *arguments.args) if x.arg != "self"]
        keywords = {*names, *(x.arg for x in arguments.kwonlyargs)}
        return names, len(names) - len(arguments.defaults), keywords
    listed = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    positional = [x for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    required = sum(x.default is x.empty for x in positional)
    return (
        [x.name for x in positional],
        required,
        {x.name for x in listed if x.kind is not x.VAR_POSITIONAL},
    )


def members(ours):
    if isinstance(ours, type):
        special = ("__init__", "__call__", "__enter__", "__exit__")
        special += ("__dlpack__", "__dlpack_device__", "__getitem__", "__bool__")
        return [name for name in vars(ours) if name[0] != "_" or name in special]
    return [name for name in dir(ours) if name[0] != "_" and name != "cublas"]


def check(ours, real, path):
    if isinstance(ours, int):
        assert ours == real, path
    elif inspect.isfunction(ours):
        if path in UNDOCUMENTED or path.endswith(("__enter__", "__exit__", "__getitem__")):
            return
        (names, required, keywords), theirs = parameters(ours), parameters(real)
        assert names == theirs[0][: len(names)], path
        assert required >= theirs[1] and keywords <= theirs[2], path
    elif not isinstance(ours, property | stand_in.Stream):
        for name in members(ours):
            theirs = real if name == "__init__" else getattr(real, name)
            check(getattr(ours, name), theirs, f"{path}.{name}")


def test_every_name_and_signature_is_cupys(cupy):
    check(stand_in.cupy, cupy, "cupy")
    check(stand_in.cupyx, gpu.extensions(), "cupyx")
    cuda = cupy.cuda
    assert all(map(inspect.isdatadescriptor, (cuda.MemoryPointer.mem, cuda.MemoryPointer.ptr)))
    assert all(map(inspect.isdatadescriptor, (cuda.BaseMemory.ptr, cupy.ndarray.data)))


def test_the_product_is_cupys(cupy):
    try:
        cublas = cupy.cuda.cublas
    except ImportError:
        pytest.skip("cuBLAS is missing; pip install nvidia-cublas")
    check(stand_in.cuda.cublas, cublas, "cupy.cuda.cublas")
    codes = {"float16": "16F", "bfloat16": "16BF", "float32": "32F", "float64": "64F"}
    real = {name: getattr(cupy.cuda.runtime, f"CUDA_R_{code}") for name, code in codes.items()}
    assert real == contraction._DATA_TYPES


@pytest.mark.parametrize(
    "wrong",
    [
        SimpleNamespace(allocate=lambda size: None),
        SimpleNamespace(alloc=lambda size, device: None),
        SimpleNamespace(alloc=lambda size, *, pinned: None),
        SimpleNamespace(runtime=SimpleNamespace(memcpyPeer=lambda dst, dstDevice: None)),
    ],
)
def test_the_check_catches_an_invention(cupy, wrong):
    with pytest.raises((AssertionError, AttributeError)):
        check(wrong, cupy.cuda, "cupy.cuda")
