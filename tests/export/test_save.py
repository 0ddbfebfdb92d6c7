"""The names, weights and files of an export, and what it refuses."""

import contextlib
import dataclasses
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import ruda
from ruda import Autocast, Autodiff, Distribution, Module, Param, RunningState, Tensor, nn
from ruda.export import ExportError, save_onnx
from ruda.record import RecorderError
from tests.export.helpers import Exported, Function
from tests.oracles import normal

BATCH = {0: {0: "batch"}}


class Tied(Module):
    def __init__(self, backend):
        self.tokens = nn.Embedding(50, 8, backend=backend)
        self.norm, self.dropout = nn.BatchNorm(8, backend=backend), nn.Dropout()
        self.head, self.unused = self.tokens.weight, Param(Tensor.ones(300, backend))
        self.scale = Tensor(normal(50), backend)

    def forward(self, ids, mask=None, is_scaled=False):
        logits = self.dropout(self.norm(self.tokens(ids))) @ self.head.value.T
        logits = logits * self.scale if is_scaled else logits
        return {"logits": logits, "best": logits.argmax(-1)}


def shapes(values):
    return {
        x.name: [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim]
        for x in values
    }


def test_names_and_weights(backend, tmp_path):
    exported = Exported(tmp_path, Tied(backend), backend, [np.arange(3), None, True], BATCH)
    graph = exported.graph
    assert shapes(graph.input) == {"ids": ["batch"]}
    assert shapes(graph.output) == {"logits": ["batch", 50], "best": ["batch"]}
    norm = {f"norm.{field}" for field in ("gamma", "beta", "running_mean", "running_var")}
    assert {x.name for x in graph.initializer if x.name[0] != "/"} == {
        "tokens.weight",
        "scale",
    } | norm
    assert sum(np.prod(x.dims) == 400 for x in graph.initializer) == 1
    exported.check(np.arange(7), None, True)


def test_the_module_and_the_random_stream_stay_as_they_were(backend, tmp_path):
    model = Function(
        lambda a, b, x: b(a(x))[0],
        *[
            nn.Sequential(nn.BatchNorm(3, backend=backend), nn.Dropout()),
            nn.Gru(4, 2, backend=backend),
        ],
    )
    before, state = dict(model.into_record().items()), ruda.random_state()
    x = Tensor(normal(2, 3, 4), backend).require_grad()
    save_onnx(model, (x,), tmp_path / "model.onnx", BATCH)
    assert model.training and ruda.random_state() == state
    for path, value in model.into_record().items():
        np.testing.assert_array_equal(value, before[path])


@dataclasses.dataclass
class Result:
    x: Tensor
    parts: tuple
    nothing: None = None


class Nested(Module):
    def forward(self, x, pair, *rest):
        constant = Tensor([1.0, 2.0], x.backend)
        return Result(x, (pair["a"] + rest[0], nn.LstmState(x[1:], constant), x))


def test_containers_give_dotted_names(device, tmp_path):
    inputs = normal(3), {"a": normal(2), "unused": normal(1)}, normal(2, seed=1)
    exported = Exported(tmp_path, Nested(), device, inputs, BATCH)
    assert list(shapes(exported.graph.input)) == ["x", "pair.a", "pair.unused", "input_2"]
    assert shapes(exported.graph.output) == {
        "x_": ["batch"],
        "parts.0": [2],
        "parts.1.hidden": ["parts.1.hidden_axis_0"],
        "parts.1.cell": [2],
        "parts.2": ["batch"],
    }
    exported.check(normal(5), *inputs[1:])


def test_what_the_module_closed_over_is_constant(backend, tmp_path):
    weight, shift = (Tensor(normal(*x), backend).require_grad() for x in [(3, 2), (2,)])

    def function(x):
        print(x)
        return x @ weight + shift.exp() + Tensor.arange(len(x), backend)[:, None]

    Exported(tmp_path, Function(function), backend, [normal(2, 3)], BATCH).check(normal(4, 3))


@pytest.mark.parametrize("kind", ["float64", "float16", "bfloat16", "autocast", "two tapes"])
def test_other_backends(kind, make_backend, tmp_path):
    device = make_backend(float_dtype=kind if "float" in kind else "float32")
    backend = Autodiff({"autocast": Autocast, "two tapes": Autodiff}.get(kind, lambda x: x)(device))
    layers = nn.Embedding(40, 32, backend=backend), nn.LayerNorm(32, backend=backend)
    model = nn.Sequential(*layers, nn.Linear(32, 3, backend=backend), lambda y: y.astype("float32"))
    exported = Exported(tmp_path, model, backend, [np.arange(3)], BATCH)
    (weight,) = [x for x in exported.graph.initializer if x.name.endswith("0.weight")]
    assert len(weight.raw_data) == 40 * 32 * device.float_dtype.itemsize
    exported.check(np.arange(7), tolerance=1e-4 if kind in ("float64", "two tapes") else 2e-2)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_stay_small(bits, device, tmp_path):
    model = nn.Sequential(nn.Linear(256, 256, backend=device)).map(nn.Quantize(bits))
    exported = Exported(tmp_path, model, device, [normal(1, 256)], BATCH)
    assert exported.path.stat().st_size < 256 * 256 * (bits + 2) / 8
    exported.check(normal(3, 256))


def test_checkpoints_and_custom_gradients_are_their_forward(backend, tmp_path):
    @ruda.custom_gradient
    def rounded(x):
        return x.round(), lambda grad: grad

    layer = nn.Linear(3, 2, backend=backend)
    module = Function(lambda layer, x: rounded(ruda.checkpoint(layer, x) * 4), layer)
    Exported(tmp_path, module, backend, [normal(2, 3)], BATCH).check(normal(5, 3))


def test_padding_that_is_not_a_number_is_not_read(device, tmp_path):
    module = Function(lambda q, k, mask: nn.attention(q, k, k, mask[:, None, None]))
    q, mask = normal(2, 2, 3, 4), np.array([[True, True, False], [False] * 3])
    k = np.where(mask[:, None, :, None], q, np.nan)
    exported = Exported(tmp_path, module, device, [q, q, mask])
    assert np.isfinite(exported.run(q, k, mask)).all()
    exported.check(q, k, mask)


@pytest.mark.parametrize("low", [-1e4, -1e30, np.finfo("float32").min, -np.inf])
def test_a_float_mask_that_lowers_a_whole_row(low, device, tmp_path):
    module = Function(lambda q, mask: nn.attention(q, q, q, mask))
    q, mask = normal(1, 2, 2, 4).round(), np.array([[0, low], [low, low]], "float32")
    Exported(tmp_path, module, device, [q, mask]).check(q, mask)


def test_large_weights_go_into_a_second_file(device, tmp_path, monkeypatch):
    monkeypatch.setattr("ruda.export.model.MOST_BYTES", 5000)
    model = nn.Sequential(*(nn.Linear(33, 33, backend=device) for _ in range(2)))
    exported = Exported(tmp_path, model, device, [normal(1, 33)], BATCH)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert exported.path.stat().st_size < 2000
    exported.check(normal(3, 33))


def test_weights_are_written_one_at_a_time(device, tmp_path):
    sizes = [(600, 600)] * 7 + [(600, 1), (1, 4096)]  # whose lengths take 2 and 3 bytes
    model = nn.Sequential(*(nn.Linear(*size, backend=device) for size in sizes))
    exported = Exported(tmp_path, model, device, [normal(1, 600)])
    exported.check(normal(1, 600, seed=1))
    tracemalloc.start()
    try:
        save_onnx(model, (Tensor(normal(1, 600), device),), exported.path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < exported.path.stat().st_size / 2


@pytest.mark.slow
def test_a_model_above_2_gib(device, tmp_path):
    rows = 2**21 + 2**16
    weight = Tensor.arange(rows, device, "float32")[:, None].broadcast_to(rows, 256)
    model = nn.Embedding(1, 256, backend=device).replace(weight=Param(weight))
    exported = Exported(tmp_path, model, device, [np.arange(2)], BATCH)
    assert (tmp_path / "model.onnx.data").stat().st_size > 2**31
    ids = np.array([0, 5, rows - 1])
    np.testing.assert_array_equal(exported.run(ids)[0][:, -1], ids)


class Counting(Module):
    def __init__(self, backend):
        self.calls = RunningState(Tensor.zeros((), backend))

    def forward(self, x):
        self.calls.update(self.calls.value + 1)
        return x * self.calls.value


def hiding(x):
    with contextlib.suppress(Exception):
        return x * x.max().item()
    return x


def in_a_scan(x):
    return ruda.scan(lambda c, v: (ruda.linalg.inv(c), v), x, x)


READS = "reads a tensor's values"
REFUSED = {
    "item": (lambda x: x * x.sum().item(), READS),
    "if": (lambda x: x if x.sum() > 0 else -x, READS),
    "numpy": (lambda x: Tensor(np.sin(x.numpy()), x.backend), READS),
    "boolean index": (lambda x: x[x > 0], READS),
    "a caught error": (hiding, READS),
    "svd": (ruda.linalg.svd, "the op svd cannot be exported"),
    "in a scan": (in_a_scan, "the op inv cannot be exported"),
    "on_host": (lambda x: ruda.on_host(lambda a: a, x.shape, x.dtype, x), "the op on_host"),
    "random": (lambda x: x + Tensor.random(x.shape, Distribution.Default, x.backend), "random"),
    "NumPy's random": (lambda x: x * np.random.default_rng().random(), "else in each call"),
    "a number": (lambda x: (x, len(x)), "output.1 is of type int"),
    "no result": (lambda x: None, "returns no tensor"),
}


@pytest.mark.parametrize("name", [*REFUSED, "state"])
def test_a_refusal_leaves_the_folder_as_it_was(name, device, tmp_path):
    function, cause = REFUSED.get(name, (Counting(device), "updates layers.0.calls"))
    path, state = tmp_path / "model.onnx", ruda.random_state()
    path.write_bytes(b"old")
    module = Function(lambda f, x: f(x), function)
    with pytest.raises(ExportError, match=f"^save_onnx: .*{cause}.*; "):
        save_onnx(module, (Tensor(normal(3, 3), device),), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    assert ruda.random_state() == state


def test_bad_arguments(device, tmp_path):
    layer, x, path = nn.Relu(), Tensor(normal(2, 3), device), tmp_path / "model.onnx"
    for error, text, arguments in [
        (TypeError, "expected a Module", (nn.relu, (x,), path)),
        (TypeError, r"write \(x,\)", (layer, x, path)),
        (TypeError, "wrap it", (layer, (x.numpy(),), path)),
        (ValueError, "has no tensor", (layer, (), path)),
        (TypeError, "input position", (layer, (x,), path, {"x": {0: "batch"}})),
        (TypeError, "input position", (layer, (x,), path, {0: [0]})),
        (ValueError, "names input 1", (layer, (x,), path, {1: {0: "batch"}})),
        (ValueError, "axis 2 is out of range", (layer, (x,), path, {0: {2: "batch"}})),
        (ValueError, "is no tensor", (layer, (x, 3), path, {1: {0: "batch"}})),
        (ValueError, "both 2 and 3", (layer, (x,), path, {0: {0: "n", 1: "n"}})),
        (ValueError, "named both 'a' and 'b'", (layer, (x,), path, {0: {0: "a", -2: "b"}})),
        (TypeError, "path must be", (layer, (x,), None)),
        (ValueError, "is empty", (layer, (x[:0],), path, BATCH)),
        (ValueError, "Linear: expected", (nn.Linear(4, 1, backend=device), (x,), path)),
        (RecorderError, "not a regular file", (layer, (x,), tmp_path)),
    ]:
        with pytest.raises(error, match=text):
            save_onnx(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_the_same_module_gives_the_same_bytes(device, tmp_path):
    layer, x = nn.Lstm(3, 2, backend=device), Tensor(normal(1, 2, 3), device)
    paths = tmp_path / "new" / "a.onnx", tmp_path / "b.onnx"
    for path in paths:
        save_onnx(layer, [x], str(path), BATCH)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert [x.version for x in onnx.load(paths[0]).opset_import] == [23]


def test_onnx_is_imported_on_first_use():
    program = """if True:
        import sys
        sys.modules["onnx"] = None
        import ruda
        ruda.export.save_onnx(None, (), "")
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'ruda[onnx]'" in result.stderr.splitlines()[-1]
