"""The suite's own machinery, each time in a run of pytest of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_pytest(folder, *options, launcher=()):
    command = [*launcher, sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", *options]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=120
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


def test_tests_for_which_no_time_is_left_are_counted(tmp_path):
    (tmp_path / "test_late.py").write_text("def test_one(): 1 / 0\ndef test_two(): 1 / 0")
    assert "No time was left for 2 tests" in run_pytest(tmp_path, "--minutes=0")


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
    ignoring = ["sh", "-c", 'trap "" INT TERM; exec "$@"', "sh"]
    (tmp_path / "test_signals.py").write_text(SIGNALS)
    assert "3 passed" in run_pytest(tmp_path, launcher=ignoring)


ORACLE = """
import os
import numpy as np
from tests.oracles import assert_agrees, normal

def test_square():
    library = np if os.environ["IS_INSTALLED"] else None
    x = normal(40, 25)
    actual = x * x
    actual[7, 3] += float(os.environ["ERROR"])
    assert_agrees(library, [actual], lambda: [library.square(x) + float(os.environ["DRIFT"])])
"""


def test_recorded_answers_stand_in_for_the_oracle_and_are_held_to_it(tmp_path, monkeypatch):
    def run(*options, is_installed="yes", error="0", drift="0"):
        for name, value in {"IS_INSTALLED": is_installed, "ERROR": error, "DRIFT": drift}.items():
            monkeypatch.setenv(name, value)
        return run_pytest(tmp_path, *options)

    moved = "from tests import recording\nrecording.FOLDER = recording.Path(__file__).parent"
    (tmp_path / "conftest.py").write_text(moved)
    (tmp_path / "test_oracle.py").write_text(ORACLE)
    assert "is not recorded" in run()
    assert "1 passed" in run("--record-oracles")
    assert "1 passed" in run(is_installed="")
    assert "1 failed" in run(is_installed="", error="0.01")
    assert "is not the recorded one" in run(drift="0.01")
