"""The kernels with the vectors and tiles of other CPUs, compiled for this one."""

import pytest

from tests.kernel.processes import run

SCRIPT = """
import contextlib, sys, pytest
from ruda.kernel.cpu import machine
real = machine.cpu()
machine.target_machine = lambda: (
    machine.llvm().Target.from_triple(real[0]).create_target_machine(*real[1:], opt=3, jit=True)
)
machine.cpu = lambda: (*real[:2], {features!r})
from ruda.kernel.cpu import linker
linker.target_machine = machine.target_machine
assert (machine.lanes(), machine.tile_columns(4)) == {expected}
with contextlib.redirect_stdout(sys.stderr):
    tests = ["tests/kernel/test_tuned.py", "tests/kernel/test_plans.py", "tests/transforms"]
    status = pytest.main(["-q", "-x", "-p", "no:cacheprovider", *tests])
print(int(status))
sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("features", "expected"), [("+avx512f", (16, 64)), ("+sse2", (8, 8))])
def test_other_widths(kernels, tmp_path, features, expected):
    from ruda.kernel.cpu import machine

    if not machine.cpu()[0].startswith("x86_64"):
        pytest.skip("needs an x86 CPU")
    assert run(SCRIPT.format(features=features, expected=expected), tmp_path) == 0
