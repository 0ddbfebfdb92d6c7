"""Trains, saves and resumes on whatever runs it, and writes what it saw as JSON.

    python -m tests.platforms.train FOLDER NAME [ORIGIN ...]

FOLDER/NAME.json gets the report, and FOLDER/NAME-*.ruda the checkpoints. Each ORIGIN is the name
of an earlier run, whose checkpoints are resumed.
"""

import hashlib
import json
import platform
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np

import ruda
from ruda import Autodiff, Distribution, NumpyBackend, Tensor, nn
from ruda.kernel.cpu import cache, machine
from ruda.optim import AdamW, GradientClipping, GradientsParams
from ruda.train import TrainingRecord

STEPS, SAVED_AFTER = 6, 3


class Net(ruda.Module):
    def __init__(self, backend):
        self.conv = nn.Conv2d(2, 8, 3, padding=1, backend=backend)
        self.pool, self.dropout = nn.MaxPool2d(2), nn.Dropout(0.1)
        self.norm = nn.LayerNorm(288, backend=backend)
        self.out = nn.Linear(288, 4, backend=backend)

    def forward(self, x):
        x = self.pool(self.conv(x)).flatten(1)
        return self.out(self.dropout(nn.gelu(self.norm(x))))


class Mlp(ruda.Module):
    def __init__(self, backend):
        self.hidden = nn.Linear(288, 40, backend=backend)
        self.out = nn.Linear(40, 4, backend=backend)

    def forward(self, x):
        return self.out(self.hidden(x.flatten(1)).tanh())


def step(model, optim, x, y):
    loss = nn.cross_entropy(model(x), y)
    return optim.step(1e-3, model, GradientsParams.from_grads(loss.backward(), model)), loss


def digest(tensors):
    return hashlib.sha256(b"".join(x.numpy().tobytes() for x in tensors)).hexdigest()


def train(dtype, is_compiled, checkpoint, resumes):
    """From the start, with a save on the way, or else from that checkpoint."""
    ruda.seed(1 if resumes else 0)  # so that a resume gets nothing right by itself
    backend = Autodiff(NumpyBackend(float_dtype=dtype))
    model = Net(backend) if dtype == "float32" else Mlp(backend)
    optim = AdamW().init(grad_clipping=GradientClipping.global_norm(1.0))
    if resumes:
        model = TrainingRecord.load_file(checkpoint).restore(model, optim=optim)
    function, losses = ruda.compile(step, enabled=is_compiled), []
    points = np.random.default_rng(0).uniform(-1, 1, (48, 2, 12, 12))
    x, y = Tensor(points, backend), Tensor(np.arange(48) % 4, backend)
    for number in range(SAVED_AFTER if resumes else 0, STEPS):
        model, loss = function(model, optim, x, y)
        losses.append(loss.item())
        if number + 1 == SAVED_AFTER:
            TrainingRecord(model, optim=optim).save_file(checkpoint)
    weights = digest(param.value for _, param in model.named_params())
    return {"losses": losses, "weights": weights, "traces": function.traces}


def c_library():
    """The functions that kernels take from the C library, checked against float64."""
    x = np.linspace(0.1, 3, 2**16, dtype="float32")
    t, wide = Tensor(x, NumpyBackend()), x.astype("float64")
    results = [t**t, t.sin(), t.log1p()]
    for result, exact in zip(results, [wide**wide, np.sin(wide), np.log1p(wide)]):
        np.testing.assert_allclose(result, exact, rtol=1e-6)
    return digest(results)


def main(folder, name, *origins):
    report = {"runs": {}, "resumed": {origin: {} for origin in origins}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in ("float32", "float16"):
            for mode in ("eager", "compiled"):
                case, is_compiled = f"{dtype}-{mode}", mode == "compiled"
                own = Path(folder, f"{name}-{case}.ruda")
                report["runs"][case] = train(dtype, is_compiled, own, resumes=False)
                for origin in origins:
                    saved = Path(folder, f"{origin}-{case}.ruda")
                    report["resumed"][origin][case] = train(dtype, is_compiled, saved, resumes=True)
        ruda.seed(0)
        report["draws"] = digest([Tensor.random(2**16, Distribution.Default, NumpyBackend())])
        report["c_library"] = c_library()
    report["warnings"] = [str(x.message) for x in caught if "ruda" in x.filename]
    report["compiled"], report["imported_numba"] = cache.compiled, "numba" in sys.modules
    triple, cpu, features = machine.cpu()
    report["lacks_float16"] = triple.startswith("x86") and "+f16c" not in features
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "llvmlite"))
    report["platform"] = f"{triple} ({cpu}), Python {platform.python_version()}, {packages}"
    Path(folder, f"{name}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
