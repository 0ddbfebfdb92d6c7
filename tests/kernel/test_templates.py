"""An eager op is planned once for all sizes, and then runs just as a plan of its own would."""

import math
import random

import pytest

from ruda import Autodiff, NumpyBackend, Tensor, concat, nn
from ruda.backend import numpy_backend, templates
from ruda.backend.device import op_as_function
from ruda.kernel.cpu.schedule import RunnableGraph, schedule
from ruda.kernel.plan import Plan
from ruda.tensor.sizes import Formulas, for_any_size
from tests.kernel.processes import run
from tests.oracles import normal


def encoder(backend):
    layer = nn.TransformerEncoder(32, 48, 2, 1, backend=backend)
    return lambda x: layer(concat([x, x * 2], 1), causal=True).mean(1), lambda n: (8, n, 32)


def convolutions(backend):
    layers = nn.Sequential(
        nn.Conv1d(8, 16, 3, 2, 1, backend=backend),
        nn.BatchNorm(16, backend=backend),
        nn.Relu(),
        nn.Conv1d(16, 16, 3, padding=1, groups=16, backend=backend),
        nn.GroupNorm(4, 16, backend=backend),
        nn.MaxPool1d(2),
        nn.ConvTranspose1d(16, 4, 2, 2, backend=backend),
    )
    return layers, lambda n: (4, 8, 4 * n)


def rows(backend):
    layer = nn.Linear(40, 300, backend=backend)
    return lambda x: nn.log_softmax(layer(x))[::2].sum(0), lambda n: (n, 40)


def recurrent(backend):
    first, second = nn.BiLstm(6, 20, backend=backend), nn.Gru(40, 9, backend=backend)
    return lambda x: second(first(x)[0], mask=x[..., 0] > -1)[0], lambda n: (5, n, 6)


@pytest.mark.parametrize("model", [encoder, convolutions, rows, recurrent])
def test_templates_give_the_schedules_of_plain_plans_and_save_most_of_them(
    kernels, monkeypatch, model
):
    backend, bound, planned = Autodiff(NumpyBackend(31)), [], []
    (function, shape), compile_op = model(backend), NumpyBackend._compile_op

    def checked(self, key):
        kind, sizes = templates.kind_and_sizes(key)
        known = numpy_backend._templates.get((self.key, kind))
        if found := known and known.bind(sizes):
            plan = Plan(RunnableGraph(self.float_dtype), *op_as_function(key))
            assert found._replace(constants=[]) == schedule(plan)._replace(constants=[]), key
        (bound if found else planned).append(key)
        return compile_op(self, key)

    monkeypatch.setattr(NumpyBackend, "_compile_op", checked)
    for at, length in enumerate(random.Random(0).sample(range(1, 200), 50)):
        if at == 25:
            bound.clear(), planned.clear()
        function(Tensor(normal(*shape(length)), backend).require_grad()).backward()
    assert len(bound) > 8 * len(planned)


def test_formulas_repeat_arithmetic_and_decline_other_outcomes():
    formulas = Formulas([12, 5])
    a, b = formulas.arguments
    low, high = for_any_size(lambda *xs: tuple(sorted(xs)))(a % 7, b)
    bind = formulas.function([(math.prod((a, b)) - 1) // 2, -max(a, 3), low, high, "text"])
    assert bind(12, 5) == [29, -12, 5, 5, "text"] and bind(8, 9) == [35, -8, 1, 9, "text"]
    assert bind(2, 9) is None


@pytest.mark.parametrize(
    "use", [float, range, "abcdef".__getitem__, lambda n: n * 0.5, lambda n: n < 4.5]
)
def test_any_other_use_fixes_a_size(use):
    formulas = Formulas([4])
    assert use(*formulas.arguments) == use(4)
    bind = formulas.function(1)
    assert (bind(4), bind(3)) == (1, None)


def test_a_template_without_a_launch_needs_no_machine_code(tmp_path):
    script = """
import os
os.environ["RUDA_JIT"] = "0"
import ruda
ones = lambda *shape: ruda.Tensor.ones(shape, ruda.NumpyBackend())
print([(ones(0, k) @ ones(k, k + 1)).shape[1] for k in range(6, 12)])
"""
    assert run(script, tmp_path) == list(range(7, 13))
