"""ruda as a user installs it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.resources, sys
import numpy as np
import ruda
from ruda import Autodiff, NumpyBackend, Tensor, nn
from ruda.optim import AdamW, GradientsParams

assert ruda.__file__.startswith(sys.prefix)
assert importlib.resources.files("ruda").joinpath("py.typed").is_file()
backend = Autodiff(NumpyBackend())
x = np.random.default_rng(0).normal(size=(200, 8))
model, optim = nn.Linear(8, 3, backend=backend), AdamW().init()
for _ in range(200):
    loss = nn.cross_entropy(model(Tensor(x, backend)), Tensor(x[:, :3].argmax(1), backend))
    model = optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model))
model.save_file("model.ruda")
print(loss.item())
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_with_only_its_requirements(source, tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, target = str(tmp_path / "venv/bin/python"), f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", target, cwd=tmp_path)
        (target,) = tmp_path.glob("ruda-*.whl")
    run(python, "-m", "pip", "install", target, cwd=tmp_path)
    assert float(run(python, "-c", PROGRAM, cwd=tmp_path)) < 0.1
    assert "weight" in run(tmp_path / "venv/bin/ruda", "inspect", "model.ruda", cwd=tmp_path)
    if source == "wheel":
        assert "checks passed" in run(tmp_path / "venv/bin/ruda", "check", cwd=tmp_path)
