"""Scripts that run in a new process, with a kernel cache of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ruda

ROOT = Path(ruda.__file__).parents[1]
KERNEL = """
import json, sys
import ruda
from ruda.kernel.cpu import cache
COMPILER = 'ruda.kernel.cpu.native.compiler'
def value(x=0.5):
    return round(ruda.Tensor.full(400_000, x, ruda.NumpyBackend()).tanh().numpy().item(-1), 4)
def updated():
    from ruda.optim import GradientsParams, Sgd
    model = ruda.nn.RmsNorm(1, backend=ruda.Autodiff(ruda.NumpyBackend()))
    grads = GradientsParams.from_grads(model.gamma.value.backward(), model)
    return round(Sgd().init().step(1 - 0.4621, model, grads).gamma.value.item(), 4)
"""
REPORT = KERNEL + "print(json.dumps([value(), cache.compiled, COMPILER in sys.modules]))"
TANH = 0.4621


def run(script, cache, folder=ROOT, **variables):
    """What a new process prints as JSON. It imports ruda from `folder`, and must not warn."""
    environment = {**os.environ, "RUDA_CACHE_DIR": str(cache), "RUDA_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-B", "-W", "error::RuntimeWarning", "-c", script],
        cwd=folder,
        env={**environment, **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
