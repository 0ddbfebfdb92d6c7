"""Arguments and results of a compiled function: tapes, aliases, writes and kinds."""

import collections
import dataclasses
import gc
import numbers
import types
import warnings

import numpy as np
import pytest

import ruda
from ruda import Autodiff, CaptureError, Module, Tensor
from ruda.autodiff.tape import TapeNode
from ruda.capture import RetraceWarning
from ruda.optim import GradientsParams, Sgd
from tests.capture.helpers import Weight, count_traces, gradients
from tests.capture.test_training import both, descend

LOST = "part of the tape is outside"


class Pair(Module):
    def __init__(self, backend):
        self.first, self.second = Weight(2.0, backend), Weight(3.0, backend)


def slopes(model, hidden):
    return gradients(model.second.w.value * hidden, model)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_argument_that_was_computed_from_another_raises(backend, is_compiled):
    model, function = Pair(backend), ruda.compile(slopes)
    encode = ruda.compile(lambda model: model.first.w.value * 5, enabled=is_compiled)
    for _ in range(3):  # a plan for an unrelated tensor must not serve
        assert len(function(model, encode(Pair(backend)))) == 1
    with pytest.raises(CaptureError, match=LOST):
        function(model, encode(model))
    with pytest.raises(CaptureError, match=LOST):
        function(model, ruda.compile(lambda h: h + 1)(encode(model)).exp())
    assert function(model, encode(model).detach()).get(model.second.w.id).item() == 10


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_critic_steps_on_a_generators_tracked_output(backend, is_compiled):
    """The generator is an argument too, but nothing asks for its gradient."""

    @ruda.compile
    def step(gan, optim, fake):
        grads = gradients(gan.second.w.value * fake, gan.second)
        return gan.replace(second=optim.step(0.1, gan.second, grads))

    gan, optim = Pair(backend), Sgd().init()
    generate = ruda.compile(lambda gan: gan.first.w.value * 5, enabled=is_compiled)
    for _ in range(3):
        gan = step(gan, optim, generate(gan))
    assert (gan.second.w.value.item(), step.traces) == (pytest.approx(0), 1)


def test_a_tensor_that_is_given_twice(backend):
    slope = ruda.compile(lambda a, b: a.grad((a * b).sum().backward()))
    x, y = (Tensor([1.0, 2.0], backend).require_grad() for _ in range(2))
    for _ in range(3):
        assert [slope(x, y).tolist(), slope(x, x).tolist()] == [[1, 2], [2, 4]]
    with pytest.raises(CaptureError, match=LOST):
        slope(x, x * 2)
    assert slope(x * 2, x).tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["tensor", "module"])
@pytest.mark.parametrize("way", ["is", "in a list", "in a set", "as a key"])
def test_an_argument_that_is_looked_for_among_outside_objects(device, kind, way):
    special, other = (
        Weight(1.0, device) if kind == "module" else Tensor(1.0, device) for _ in "ab"
    )
    in_list, in_set, table = [special], {special}, {special: True}
    is_special = {
        "is": lambda value: value is special,
        "in a list": lambda value: value in in_list,
        "in a set": lambda value: value in in_set,
        "as a key": lambda value: table.get(value, False),
    }[way]
    function, x = ruda.compile(lambda a, x: x * 2 if is_special(a) else x), Tensor(1.0, device)
    if (kind, way) != ("tensor", "in a list"):  # which compares values
        assert [function(other, x).item() for _ in range(4)] == [1] * 4
    with pytest.raises(CaptureError, match=r"pass a bool|has no value"):
        function(special, x)


def test_arguments_that_are_one_object_are_so_in_the_trace(device):
    function = ruda.compile(lambda a, b: a * 2 if a is b else a)
    x, y = Tensor(1.0, device), Tensor(1.0, device)
    assert [function(x, b).item() for b in (y, y, y, x, y, x)] == [1, 1, 1, 2, 1, 2]


def test_a_module_with_computed_parameters(backend):
    """Inside the function their tape is whole. From outside, only their own gradient can be had."""
    model, code = Weight(3.0, backend), Tensor([2.0], backend).require_grad()

    def fed(model, code):
        return model.with_values({model.w.id: code * code})

    inside = ruda.compile(lambda m, code: code.grad((fed(m, code).w.value * 5).backward()))
    assert [inside(model, code).item() for _ in range(3)] == [20] * 3
    own = ruda.compile(lambda m, code: gradients(m.w.value * 5, m).get(m.w.id))
    assert own(fed(model, code), code).item() == 5
    through = ruda.compile(lambda m, code: code.grad((m.w.value * 5).backward()))
    with pytest.raises(CaptureError, match=LOST):
        through(fed(model, code), code)
    grads = ((result := ruda.compile(fed)(model, code)).w.value * 5).backward()
    assert (code.grad(grads).item(), result.w.value.grad(grads).item()) == (20, 5)


def test_a_parameters_value_as_an_argument(backend):
    model, other = Weight(3.0, backend), Weight(3.0, backend)
    slope = ruda.compile(lambda model, w: gradients(model.w.value * w, model).get(model.w.id))
    assert [slope(model, w.w.value).item() for w in (model, other, model)] == [6, 3, 6]


def test_a_module_that_is_linked_to_another(backend, second_device):
    model = Weight(3.0, backend)
    moved = model.to_device(Autodiff(second_device))
    own = ruda.compile(lambda a, b: gradients(b.w.value * 2, b))
    assert own(model, moved).get(model.w.id).item() == 2
    with pytest.raises(CaptureError, match=LOST):
        ruda.compile(lambda a, b: gradients(b.w.value * 2, a))(model, moved)
    result = ruda.compile(lambda model: model.to_device(Autodiff(second_device)))(model)
    assert gradients(result.w.value * 2, model).get(model.w.id).item() == 2


def test_a_tensor_that_only_an_inner_tape_tracks(backend):
    outer, x = Autodiff(backend), Tensor(3.0, backend).require_grad()
    slope = ruda.compile(lambda x, lifted: x.grad((lifted * lifted).inner().backward()))
    assert slope(x, Tensor.from_inner(x)).item() == 6
    assert Tensor.from_inner(x).backend == outer
    with pytest.raises(CaptureError, match=LOST):
        slope(x, Tensor.from_inner(x * 2))


def test_a_returned_argument_keeps_its_tape(backend):
    x = Tensor(3.0, backend).require_grad()
    assert x.grad((ruda.compile(lambda h: h)(x * 2) * 5).backward()).item() == 10


def test_the_gradient_of_a_closed_over_tensor_raises(backend):
    w = Tensor(3.0, backend).require_grad()
    with pytest.raises(CaptureError, match="as an argument"):
        ruda.compile(lambda h: w.grad((h * 2).backward()))(w * 2)


def test_a_parameter_that_a_step_left_keeps_its_tape(backend):
    def run(wrap):
        @wrap
        def step(gan, optim):
            fake = gan.first.w.value * 5
            gan = optim.step(0.1, gan, gradients(gan.second.w.value * fake.detach(), gan))
            return optim.step(0.1, gan, gradients(gan.second.w.value * fake, gan))

        gan = step(Pair(backend), Sgd().init())
        return gan.first.w.value.item(), gan.second.w.value.item()

    got, wanted = both(run)
    assert [*got, *wanted] == pytest.approx([1] * 4)


def test_a_state_that_is_carried_without_detach_holds_no_old_tape(backend):
    @ruda.compile
    def step(model, optim, hidden):
        return descend(model, optim, 0.1), model.w.value * hidden

    def nodes_after(steps, model, hidden):
        for _ in range(steps):
            model, hidden = step(model, optim, hidden)
        gc.collect()
        return sum(issubclass(type(x), TapeNode) for x in gc.get_objects())

    optim, start = Sgd().init(), (Weight(1.0, backend), Tensor([1.0], backend))
    assert nodes_after(10, *start) == nodes_after(100, *start)


def test_a_cloned_target_needs_no_new_trace(backend, monkeypatch):
    @ruda.compile
    def step(q, target, optim):
        loss = (q.w.value - target.w.value.detach() - 1) ** 2
        return optim.step(0.25, q, gradients(loss, q))

    q, optim, traced = Weight(0.0, backend), Sgd().init(), count_traces(monkeypatch)
    with warnings.catch_warnings(action="error"):
        for _ in range(7):
            q = step(q, q.clone(), optim)
    assert (q.w.value.item(), step.traces, len(traced)) == (3.5, 1, 2)


def test_ids_that_the_function_depends_on(backend):
    models = [Weight(float(n), backend) for n in range(8)]
    scales = {model.w.id: n for n, model in enumerate(models)}
    scaled = ruda.compile(lambda model: model.w.value.detach() * scales[model.w.id])
    slope = ruda.compile(lambda model: gradients(model.w.value**2, model))
    with pytest.warns(RetraceWarning, match="other parameter ids"):
        for n, model in enumerate(models):
            assert (scaled(model).item(), slope(model).get(model.w.id).item()) == (n * n, 2 * n)


def test_gradients_that_are_given_twice(backend):
    model = Weight(1.0, backend)
    take = ruda.compile(lambda a, b: (a.remove(model.w.id), len(b))[1])
    first, second = (gradients(model.w.value * 2, model) for _ in range(2))
    assert (take(first, second), take(second, second)) == (1, 0)
    assert isinstance(second, GradientsParams)


def test_writes_to_containers_reach_the_caller(device):
    @dataclasses.dataclass
    class Box:
        total: Tensor
        note: str = "old"

    def function(past, table, box, x):
        past.append(x * 2)
        table["new"] = table.pop("old") + 1
        box.total, box.extra = box.total + x, [1]
        del box.note

    array, x, compiled = np.ones(1), Tensor(1.0, device), ruda.compile(function)
    for _ in range(3):
        past, table, box = [array], {"old": x, "kept": array}, Box(x, "given")
        compiled(past, table, box, x)
        assert (past[0] is array, past[1].item(), len(past)) == (True, 2, 2)
        assert (list(table), table["kept"] is array, table["new"].item()) == (["kept", "new"], 1, 2)
        assert (box.total.item(), box.extra, box.note) == (2, [1], "old")
    assert compiled.traces == 1


def test_a_container_that_is_reached_in_two_ways(device):
    x, shared = Tensor(1.0, device), []
    twice = ruda.compile(lambda a, b: a.append(1) or x * len(b))
    assert [twice([], []).item(), twice([], []).item(), twice(*[[]] * 2).item()] == [0, 0, 1]
    closed = ruda.compile(lambda a: a.append(1) or x * len(shared))
    assert [closed([]).item() for _ in range(3)] == [0] * 3
    with pytest.raises(CaptureError, match="both as an argument and from elsewhere"):
        closed(shared)
    assert shared == []


def test_a_float_argument_is_a_float(device):
    def function(x, s):
        return x**s * (s % 2 + s // 2), isinstance(s, float), isinstance(s, numbers.Real)

    y, *kinds = ruda.compile(function)(Tensor(2.0, device), 3.0)
    assert (y.item(), kinds) == (16, [True, True])
    for function in (lambda s: type(s) is float, lambda s: f"{s:.1f}", round, lambda s: {s: 1}):
        with pytest.raises(CaptureError, match="float argument"):
            ruda.compile(function)(1.0)


class Attributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __init__(self, x):
        super().__init__(x=x)
        self.x, self.scale = x, 2


@pytest.mark.parametrize(
    "make",
    [
        lambda x: collections.OrderedDict(x=x),
        lambda x: collections.defaultdict(list, x=x),
        Attributes,
        Mirrored,
    ],
)
def test_kinds_of_dict_go_in_and_out(device, make):
    function = ruda.compile(lambda d: make(getattr(d, "x", d["x"]) * getattr(d, "scale", 2)))
    for value in (1.0, 2.0, 3.0):
        given = make(Tensor(value, device))
        result = function(given)
        assert type(result) is type(given)
        assert result["x"].item() == getattr(result, "x", result["x"]).item() == 2 * value
        assert getattr(result, "default_factory", list) is list
    assert function.traces == 1


def test_results_are_shared_only_where_eager_ones_are():
    table, items = np.ones(2), [1]
    function = ruda.compile(lambda: (np.zeros(2), {1}, table, items))
    objects = ruda.compile(lambda: types.SimpleNamespace(n=0))
    for _ in range(5):
        fresh, numbers, same_table, same_items = function()
        assert (fresh.tolist(), numbers, same_table is table) == ([0, 0], {1}, True)
        made = objects()
        assert (same_items is items, made.n) == (True, 0)
        fresh[0] = made.n = 1
        numbers.add(2)
    assert function.traces == 1
