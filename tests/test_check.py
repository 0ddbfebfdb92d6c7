"""`ruda check` passes on a device that works, and names the cause on one that does not."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ruda
from ruda.__main__ import main
from ruda.check import ops, training
from ruda.check.reference import Mismatch, compare
from ruda.kernel.cuda import emitter, gpu
from tests.gpu import stand_in


def in_a_process(*arguments, before="", **environment):
    program = f"import sys; {before}\nfrom ruda.__main__ import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert "Traceback" not in done.stderr and f"ruda {ruda.__version__}, Python" in done.stdout
    return done


def test_the_cpu_passes(kernels, capsys):
    state = ruda.random_state()
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].endswith("checks passed on NumpyBackend(0).")
    assert "ms compiled" in lines[-3] and f"numpy {np.__version__}" in lines[1]
    assert ruda.random_state() == state


def test_the_gpu_passes(make_gpu, capsys):
    status, output = main(["check", "--backend", "cuda"]), capsys.readouterr().out
    assert status == 0 and "checks passed on CupyBackend(0)." in output, output
    assert "GPU 0 of " in output and "NVRTC" in output and "products in tf32" in output


def test_a_wrong_product_fails_and_the_other_checks_still_run(make_gpu, monkeypatch, capsys):
    if gpu.library() is not stand_in.cupy:
        pytest.skip("only the stand-in can be made to fail")
    real = stand_in._matrices

    def one_row_short(address, data_type, shape, *rest):
        matrices = real(address, data_type, shape, *rest)
        return matrices * (np.arange(shape[1]) > 0)[:, None] if rest[2:] else matrices

    kept = "products", "running sums", "attention"
    monkeypatch.setattr(stand_in, "_matrices", one_row_short)
    monkeypatch.setattr(ops, "CASES", {x: ops.CASES[x] for x in kept})
    monkeypatch.setattr(training, "TIMED_STEPS", 1)
    assert main(["check", "--backend", "cuda"]) == 1
    output, complaint = capsys.readouterr()
    assert "first products: the result is 0 at [" in complaint and complaint.count("\n") == 1
    verdicts = {line[:24].strip(): line[24:].split()[0] for line in output.splitlines()[6:]}
    assert (verdicts["running sums"], verdicts["eager training"]) == ("ok", "FAILED")


def test_an_update_that_misses_one_element_is_found(make_gpu, monkeypatch):
    def one_short(*arguments):
        return real(*arguments).replace("n0 = piece[2]", "n0 = piece[2] - (piece[2] == 10)")

    real = emitter.multi_tensor_source
    monkeypatch.setattr(emitter, "multi_tensor_source", one_short)
    monkeypatch.setattr(gpu, "find_gpu", gpu.Gpu)  # one for which no kernel is cached
    with pytest.raises(Mismatch):
        training.check_steps(make_gpu(), is_compiled=False)


def test_output_that_nobody_reads_is_no_pass():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ruda", "check"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 1 and done.stderr.startswith("ruda check: not finished")


def test_a_resume_that_differs_is_found(monkeypatch):
    monkeypatch.setattr(training, "_loss", lambda m, x: m(x[0]).sum() * np.random.rand())
    with pytest.raises(Mismatch, match="a resumed run ends with other bits"):
        training.check_resume(ruda.NumpyBackend())


@pytest.mark.parametrize("got", [[1.0, np.nan], [1.0, np.inf], [1.01, 2.0], [[1.0, 2.0]]])
def test_a_comparison_fails(got):
    with pytest.raises(Mismatch):
        compare("it", np.array(got), np.array([1.0, 2.0]), 1e-3)


def test_without_cupy():
    done = in_a_process("--backend", "cuda", before="sys.modules['cupy'] = None")
    assert done.returncode == 1 and "CuPy is missing; install ruda with its extra" in done.stderr


@pytest.mark.parametrize(
    ("before", "switches", "cause"),
    [
        ("sys.modules['llvmlite'] = None", {"RUDA_JIT": "1"}, "cannot build or load"),
        ("", {"RUDA_JIT": "0"}, "RUDA_JIT=0"),
        ("", {"RUDA_COMPILE": "0"}, "RUDA_COMPILE=0"),
    ],
)
def test_without_kernels_there_is_nothing_to_pass(before, switches, cause):
    done = in_a_process(before=before, **switches)
    assert done.returncode == 1 and cause in done.stderr
