"""The suite's own machinery, each time in a run of pytest of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_pytest(folder, *options, **how):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", *options]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=120, **how
    ).stdout


SKIPS = """
import pytest

def test_expected():
    pytest.skip("there is no moon")

def test_in_the_body():
    pytest.skip("there is no sun")

@pytest.mark.skip(reason="there is no sun")
def test_by_a_mark():
    pass
"""


def test_a_skip_that_is_not_expected_fails(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_whole_file.py").write_text("import pytest\npytest.importorskip('the_sun')")
    output = run_pytest(tmp_path, "--expected-skips=star|moon", "--continue-on-collection-errors")
    assert "1 failed, 1 skipped, 2 errors" in output


SIGNALS = """
import signal, subprocess, sys
import pytest

def test_here():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)

@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_in_a_subprocess(name):
    program = f"import signal; signal.raise_signal(signal.{name})"
    assert subprocess.run([sys.executable, "-c", program]).returncode != 0
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_signals_arrive_in_a_job_that_was_started_with_them_ignored(tmp_path):
    def ignore():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)

    (tmp_path / "test_signals.py").write_text(SIGNALS)
    assert "3 passed" in run_pytest(tmp_path, preexec_fn=ignore)
