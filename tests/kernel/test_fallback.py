"""Where a kernel cannot be built or loaded, NumPy gives its values."""

import importlib.util
import signal

import numpy as np
import pytest

from ruda import NumpyBackend
from ruda.kernel import disk
from ruda.kernel.cpu import interpreter, linker, machine
from tests.kernel import programs
from tests.kernel.processes import KERNEL, TANH, run

TRAIN = """
import json, sys, warnings
import numpy as np
import ruda
from ruda import Distribution, Tensor, nn
from ruda.optim import AdamW, GradientClipping, GradientsParams

def step(model, optim, x, y):
    loss = nn.cross_entropy(model(x), y)
    return optim.step(1e-2, model, GradientsParams.from_grads(loss.backward(), model)), loss

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    backend, losses = ruda.Autodiff(ruda.NumpyBackend()), []
    for function in (step, ruda.compile(step)):
        ruda.seed(0)
        first, last = nn.Embedding(50, 40, backend=backend), nn.Linear(40, 7, backend=backend)
        model = nn.Sequential(first, nn.Dropout(0.3), last)
        optim = AdamW().init(grad_clipping=GradientClipping.global_norm(0.1))
        x, y = (Tensor(np.arange(64) % size, backend) for size in (50, 7))
        for _ in range(3):
            model, loss = function(model, optim, x, y)
            losses.append(loss.item())
    draws = Tensor.random(5000, Distribution.Default, backend).numpy().tolist()
print(json.dumps({
    "losses": losses,
    "draws": draws,
    "warnings": [str(x.message) for x in caught if x.category is RuntimeWarning],
    "imported": [name for name in ("numba", "llvmlite") if name in sys.modules],
}))
"""
FAILING_IMPORT = """
import sys
class Finder:
    def find_spec(self, name, *rest):
        if name == "{}":
            raise OSError("a library is damaged")
sys.meta_path.insert(0, Finder())
"""
# Each has some Python that runs first, and a part of the warning.
FAULTS = {
    "no numba": ("import sys; sys.modules['numba'] = None", "numba is not installed"),
    "no llvmlite": ("import sys; sys.modules['llvmlite'] = None", "llvmlite"),
    "numba fails": (FAILING_IMPORT.format("numba.core.types"), "a library is damaged"),
    "LLVM fails": (FAILING_IMPORT.format("llvmlite.binding.ffi"), "a library is damaged"),
    "numba is off": ("import os; os.environ['NUMBA_DISABLE_JIT'] = '1'", "NUMBA_DISABLE_JIT"),
    "another layout": ("from ruda.kernel.cpu import cache; cache.tuple = dict", "object layout"),
}


@pytest.fixture(scope="module")
def with_kernels(kernels):
    return run(TRAIN, disk.folder().parent if disk.folder() else "")


def assert_same_run(actual, expected):
    np.testing.assert_allclose(actual["losses"], expected["losses"], rtol=1e-5)
    assert actual["draws"] == expected["draws"]


def test_numpy_can_be_chosen(with_kernels, tmp_path):
    result = run(TRAIN, tmp_path, RUDA_JIT="0")
    assert_same_run(result, with_kernels)
    assert result["warnings"] == result["imported"] == with_kernels["warnings"] == []
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", FAULTS)
def test_a_compiler_that_fails_gives_one_warning(with_kernels, tmp_path, name):
    fault, cause = FAULTS[name]
    result = run(fault + TRAIN, tmp_path)
    assert_same_run(result, with_kernels)
    (warning,) = result["warnings"]
    assert cause in warning and "RUDA_JIT=0" in warning


ONE_FAILS = """
import numpy as np, warnings
{}
def function(x):
    return ({}).reshape(200, 200).max(0).sum()
x = np.linspace(0, 1, 40_000, dtype="float32")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for form in (function, ruda.compile(function)):
        actual = form(ruda.Tensor(x, ruda.NumpyBackend()))
        np.testing.assert_allclose(actual, function(x), rtol=1e-5)
print(json.dumps([str(x.message) for x in caught]))
"""
NO_SUCH_FUNCTION = """
from ruda.kernel.cpu.native import vectors
by_lane = vectors.Vector.by_lane
vectors.Vector.by_lane = lambda self, name, *rest: by_lane(self, "no_" + name, *rest)
"""
NO_F16C = """
triple = cache.machine.cpu()[0]
cache.machine.cpu = lambda: (triple, "nehalem", "")
"""


def test_a_function_that_the_c_library_lacks(kernels, tmp_path):
    (warning,) = run(KERNEL + ONE_FAILS.format(NO_SUCH_FUNCTION, "x**x"), tmp_path)
    assert "no function no_powf" in warning


def test_float16_on_x86_without_f16c(kernels, tmp_path):
    if not machine.cpu()[0].startswith("x86_64"):
        pytest.skip("needs an x86 CPU")
    script = KERNEL + ONE_FAILS.format(NO_F16C, "x.astype('float16').astype('float32')")
    cold, warm = (run(script, tmp_path) for _ in range(2))
    assert cold == warm and len(cold) == 1 and "float16" in cold[0]


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "apple-darwin", "pc-windows-msvc-elf"])
def test_undefined_symbols_in_each_kind_of_object_file(kernels, system):
    llvm = machine.llvm()
    module = llvm.parse_assembly("""
        declare double @outside(double)
        declare double @unused(double)
        define double @inside(double %x) {
            %y = call double @outside(double %x)
            %z = frem double %x, %y
            ret double %z
        }""")
    target = llvm.Target.from_triple(f"{machine.cpu()[0].partition('-')[0]}-{system}")
    code = target.create_target_machine(jit=True).emit_object(module)
    assert sorted(linker.undefined_symbols(code)) == ["fmod", "outside"]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("module", "then"),
    [
        ("llvmlite.binding.ffi", "print(updated())"),
        ("numba.core.types", "print(updated())"),
        ("numba.np.arrayobj", f"print({TANH})"),  # the process exits while numba is at work
    ],
)
def test_ctrl_c_while_the_compiler_is_imported(kernels, tmp_path, module, then):
    script = f"""
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *rest):
        if name == "{module}":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
sys.meta_path.insert(0, Finder())
try:
    updated()
except KeyboardInterrupt:
    {then}
"""
    assert run(KERNEL + script, tmp_path) == TANH


@pytest.mark.skipif(not importlib.util.find_spec("ml_dtypes"), reason="bfloat16 needs ml_dtypes")
@pytest.mark.parametrize("block", [interpreter.BLOCK, 700])
@pytest.mark.parametrize("kind", programs.KINDS)
def test_random_programs_in_numpy(monkeypatch, kind, block):
    monkeypatch.setenv("RUDA_JIT", "0")
    monkeypatch.setattr(interpreter, "BLOCK", block)
    for seed in range(10):
        programs.check_plan(NumpyBackend(), *kind(seed))
