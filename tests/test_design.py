"""The structure that lets ruda be read beside Burn, so that it cannot be lost unnoticed."""

import ast
import graphlib
import importlib.util
import inspect
from pathlib import Path

import numpy as np
import pytest

import ruda
from ruda import Module, Tensor, nn
from ruda.optim import (
    Adam,
    GradAdaptor,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    Lamb,
    MultiGradientsParams,
    OptimizerChoice,
    Sgd,
)
from tests.module.helpers import assert_identical, weights
from tests.optim.helpers import descend, gradients, step

PACKAGE = Path(ruda.__file__).parent
WALKS = []


class Logged(Module):
    def __init__(self, backend):
        self.layer, self.norm = nn.Linear(2, 2, backend=backend), nn.BatchNorm(2, backend=backend)

    def forward(self, x):
        return self.norm(self.layer(x) ** 3) * x

    def visit(self, visitor):
        WALKS.append(type(visitor).__name__)
        super().visit(visitor)

    def map(self, mapper):
        WALKS.append(type(mapper).__name__)
        return super().map(mapper)


def backward(model, x):
    return GradientsParams.from_grads(model(x).backward(), model)


def walks_of(function):
    WALKS.clear()
    result = function()
    return result, list(WALKS)


def test_gradients_are_gathered_moved_and_accumulated_by_visitors(backend, second_device):
    model, window = Logged(backend), GradientsAccumulator()
    grads, walks = walks_of(lambda: backward(model, Tensor.eye(2, backend)))
    assert (walks, len(grads)) == (["GradientsParamsConverter"], 4)
    _, walks = walks_of(lambda: grads.to_device(second_device, model))
    assert walks == ["GradientsParamsChangeDevice"]
    assert {grads.get(id).backend for id in grads} == {second_device}
    _, walks = walks_of(lambda: window.accumulate(model, grads))
    assert (walks, len(window.grads())) == (["ModuleGradsAccumulator"], 4)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("rule", [Adam(), Lamb()], ids=["fused", "tensor"])
@pytest.mark.parametrize("clipping", [None, GradientClipping.global_norm(0.1)], ids=bool)
def test_every_step_is_one_map(backend, compiled, rule, clipping):
    model, x = Logged(backend), Tensor([[1.0, 2.0], [3.0, -1.0], [0.0, 1.0]], backend)
    update = ruda.compile(
        lambda model, optim, grads: optim.step(0.1, model, grads), enabled=compiled
    )
    plain = nn.Sequential(model.layer, model.norm.replace())
    optim, other = rule.init(grad_clipping=clipping), rule.init(grad_clipping=clipping)
    for _ in range(4):
        grads = backward(model, x)
        WALKS.clear()
        model = update(model, optim, grads)
        assert WALKS == ["SimpleOptimizerMapper"]
        plain = descend(other, 0.1, plain, plain[1](plain[0](x) ** 3) * x)
    assert_identical(nn.Sequential(model.layer, model.norm), plain)
    grads = MultiGradientsParams([backward(model, x), backward(model, x)])
    assert walks_of(lambda: optim.step_multi(0.1, model, grads))[1] == ["SimpleOptimizerMapper"]


def test_a_map_of_your_own_can_read_the_new_weights(backend):
    class Projected(Module):
        def __init__(self):
            self.inner = weights(backend, w=[3.0, 4.0])

        def map(self, mapper):
            inner = super().map(mapper).inner
            return self.replace(inner=inner.replace(w=inner.w.map(lambda w: w / w.norm())))

    model, optim = Projected(), Adam(epsilon=0).init()
    model = step(optim, 1.0, model, **{"inner.w": [-1.0, 1.0]})
    assert model.inner.w.value.tolist() == pytest.approx([0.8, 0.6])
    assert optim.to_record()[model.inner.w.id].state["time"] == 1


@pytest.mark.parametrize("rule", [Sgd(), Lamb()], ids=["fused", "tensor"])
def test_walks_written_as_in_burn_that_repeat_a_tie_and_miss_a_field(backend, rule):
    class Plain(Module):
        def __init__(self):
            self.a = self.b = weights(backend, w=[1.0])
            self.c = weights(backend, w=[2.0])

    class ByHand(Plain):
        def visit(self, visitor):
            self.a.visit(visitor)
            self.b.visit(visitor)

        def map(self, mapper):
            return self.replace(a=self.a.map(mapper), b=self.b.map(mapper))

    results = []
    for model in (Plain(), ByHand()):
        window, optim = GradientsAccumulator(), rule.init()
        for _ in range(2):
            loss = model.a.w.value * model.b.w.value * model.c.w.value
            window.accumulate(model, GradientsParams.from_grads(loss.backward(), model))
            model = optim.step(0.1, model, window.grads())
        results.append([part.w.value.item() for part in (model.a, model.b, model.c)])
    assert results[0] == results[1] and results[0][2] < 2


@pytest.mark.parametrize("rule", [Adam(), Lamb()], ids=["fused", "tensor"])
def test_the_step_goes_through_the_adaptors_and_the_choice(backend, rule, monkeypatch):
    calls = []
    for owner, name in ((GradAdaptor, "remove"), (OptimizerChoice, "step")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x, f=real, n=name: calls.append(n) or f(*x))
    model, optim = weights(backend, w=[1.0]), OptimizerChoice.left(rule).init()
    for _ in range(3):
        model = step(optim, 0.1, model, w=[1.0])
    # A fused rule's `step` runs once, to be traced.
    assert (calls.count("remove"), calls.count("step")) == (3, 1 if type(rule) is Adam else 3)


def test_the_gradient_adaptor_gives_a_gradient_as_it_is(backend):
    model = weights(backend, w=[1.0])
    model = model.replace(w=model.w.map(lambda x: x.astype("float16")))
    grads = gradients(model, w=[2.0])
    grad, device = GradAdaptor(grads).remove(model.w.id)
    assert (grad.dtype, device, len(grads)) == (np.float16, backend.inner, 0)


def imports_of(path):
    """The full names that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)
            yield source


def test_no_file_of_optim_imports_in_a_circle():
    paths = [path for path in (PACKAGE / "optim").rglob("*.py") if path.stem != "__init__"]
    files = {".".join(x.relative_to(PACKAGE.parent).with_suffix("").parts): x for x in paths}
    graph = {name: set(imports_of(path)) & files.keys() for name, path in files.items()}
    assert "ruda.optim.simple.adaptor" in graph["ruda.optim.simple.base"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


def test_watching_patches_no_class():
    kinds = [ruda.Backend, ruda.Autodiff, *ruda.NumpyBackend.__mro__[:2], ruda.CupyBackend]
    before = [dict(vars(kind)) for kind in kinds]
    with ruda.detect_nan(), ruda.profile():
        assert [dict(vars(kind)) for kind in kinds] == before


@pytest.mark.parametrize(
    "name",
    [
        "attention",
        "convolution",
        "dropout",
        "feed_forward",
        "linear",
        "norms",
        "pooling",
        "positions",
        "recurrent",
        "sequential",
        "transformer",
        "unfold",
        "upsample",
        "windows",
    ],
)
def test_a_layer_touches_nothing_private_of_a_tensor_or_a_sublayer(name):
    path = PACKAGE / "nn" / f"{name}.py"
    nodes = list(ast.walk(ast.parse(path.read_text())))
    private = [x for x in nodes if isinstance(x, ast.Attribute) and x.attr[0] == "_"]
    assert {ast.unparse(x.value) for x in private if x.attr[1] != "_"} <= {"self"}
    taken = {x.rpartition(".")[2] for x in imports_of(path) if x.startswith("ruda.tensor.")}
    assert taken <= {*ruda.tensor.__all__, "dtypes", "shapes", "Shape"}


def test_a_copied_layer_works_outside_the_package(backend):
    source, names = inspect.getsource(nn.MultiHeadAttention), {"__name__": "copied"}
    exec("import functools, math; from ruda import *; from ruda.nn import *", names)
    exec("from ruda.nn import checks, functional, masks; _NAME = 'Copy'", names)
    exec(source, names)
    x, outputs = Tensor(np.arange(24.0).reshape(2, 3, 4) / 9, backend), []
    for kind in (names["MultiHeadAttention"], nn.MultiHeadAttention):
        ruda.seed(0)
        outputs.append(kind(4, 2, backend=backend)(x, causal=True).tolist())
    assert outputs[0] == outputs[1]
