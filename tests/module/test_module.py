"""Fields, modes, moves and copies."""

import copy
import dataclasses
import functools
import pickle
import types
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import ruda
from ruda import Autodiff, Module, Param, ParamId, RunningState, Tensor, nn
from ruda.module import ModuleMapper, list_param_ids
from tests.module.helpers import Holder, Net, assert_identical, batch, param, values, weights


class Pair(NamedTuple):
    left: object
    right: object


def paths(module, trainable=None):
    return [path for path, x in module.named_params() if trainable in (None, x.is_trainable)]


def test_ids_print_as_in_burn_and_do_not_come_from_the_stream(backend):
    assert (str(ParamId(123456)), ParamId.parse("83h0200000000")) == ("83h0200000000", 123456)
    assert ParamId(1) < ParamId(2**64 - 1) == ParamId.parse(f"{ParamId(2**64 - 1)}")
    for bad in (lambda: ParamId(-1), lambda: ParamId(2**64), lambda: ParamId.parse("weight")):
        with pytest.raises(ValueError, match="ParamId"):
            bad()
    first = Net(backend)
    ruda.seed(0)
    second = Net(backend)
    assert_identical(first, second)
    assert set(list_param_ids(first)).isdisjoint(list_param_ids(second))


def test_a_parameter_is_a_leaf_and_only_floats_train(backend):
    source = Tensor(2.0, backend).require_grad()
    own = Param(source * 3)
    grads = (own.value**2).backward()
    assert (own.value.grad(grads).item(), source.grad(grads)) == (12, None)
    assert (own.is_trainable, param(1, backend).is_trainable) == (True, False)
    with pytest.raises(TypeError, match="Param"):
        Param(np.ones(2))


def test_fields_are_found_in_containers_which_keep_their_kind(backend):
    a, b, c, d = (param([1.0, 2.0], backend) for _ in range(4))
    model = Holder(items=[a, (None, b)], named={"x": Pair(c, "note"), 3: Holder(w=d)}, sizes=[1])
    assert paths(model) == ["items.0", "items.1.1", "named.x.0", "named.3.w"]
    assert (model.num_params(), list_param_ids(model)) == (8, [a.id, b.id, c.id, d.id])
    moved = model.valid()
    assert isinstance(moved.items, list) and type(moved.items[1]) is tuple
    assert (moved.named["x"].right, moved.sizes) == ("note", [1])


def test_a_tuple_works_out_its_attributes_for_each_new_module(backend):
    class Stack(tuple):
        def __init__(self, layers):
            self.depth = len(self)

    assert Holder(layers=Stack([Net(backend)])).valid().layers.depth == 1


def test_the_constructor_of_a_list_runs_once(backend):
    class WithHead(list):
        def __init__(self, body):
            super().__init__([*body, Net(backend)])

    assert len(Holder(layers=WithHead([Net(backend)])).valid().layers) == 2


def test_checkpoint_keeps_the_attributes_of_a_list(backend):
    class Features(list):
        def __init__(self, items, scale=1.0):
            super().__init__(items)
            self.scale = scale

    x = Tensor([1.0], backend).require_grad()
    result = ruda.checkpoint(lambda f: Features([f[0] * f.scale], 5.0), Features([x], 3.0))
    assert (result[0] * result.scale).sum().backward().get(x).item() == 15


def test_a_module_and_its_containers_are_frozen(backend):
    layers = [Net(backend)]
    model = Holder(layers=layers, table={"a": 1})
    layers.clear()
    assert len(model.layers) == 1
    for module in (model, model.valid()):
        with pytest.raises(AttributeError, match=r"replace\(layers="):
            module.layers = []
        with pytest.raises(AttributeError, match="frozen"):
            del module.layers[0].out
        with pytest.raises(TypeError, match="replace"):
            module.layers.append(None)
        with pytest.raises(TypeError, match="replace"):
            module.table["b"] = 2


def test_replace(backend):
    model, head = Net(backend), nn.Linear(4, 7, backend=backend)
    new = model.replace(out=head)
    assert (new.out, new.hidden, type(new)) == (head, model.hidden, Net)
    assert (new(batch(backend)).shape, model(batch(backend)).shape) == ((8, 7), (8, 2))
    with pytest.raises(TypeError, match="no field 'head'; it has hidden"):
        _ = model.replace(head=head)


def test_state_that_the_walker_would_miss_is_refused(backend):
    layer = nn.Linear(1, 1, backend=backend)
    for hidden, text in [
        ({layer.weight}, "hides a Param inside a set"),
        ([types.SimpleNamespace(inner=[layer])], r"field\[0\] hides a Linear"),
        (np.array([layer.weight]), "hides a Param inside a ndarray"),
        (layer.forward, "first weights for ever"),
        (lambda x: layer(x), "first weights for ever"),
        (functools.partial(layer), "first weights for ever"),
    ]:
        with pytest.raises(TypeError, match=text):
            Holder(field=hidden)
        with pytest.raises(TypeError, match=text):
            _ = Holder(field=None).replace(field=hidden)
    with pytest.raises(TypeError, match="assign it in __init__"):
        type("Shared", (Module,), {"layer": layer})
    with pytest.raises(TypeError, match="__slots__"):
        type("Slotted", (Module,), {"__slots__": ("layer",)})
    with pytest.raises(TypeError, match="plain property"):
        type("Caching", (Module,), {"scale": functools.cached_property(len)})
    with pytest.raises(ValueError, match="no dot"):
        Holder(table={"a.b": layer})


def test_only_names_of_module_methods_are_taken(backend):
    for name in ("map", "train", "forward"):
        with pytest.raises(TypeError, match=f"would shadow Module.{name}"):
            Holder(**{name: 1})
    model = Holder(register=param(1.0, backend), activation=nn.relu, to=lambda x: x)
    assert paths(model) == ["register"]


def test_a_dataclass_can_be_a_module(backend):
    @dataclasses.dataclass
    class Scale(Module):
        factor: Param

    assert Scale(param(2.0, backend)).valid().factor.value.backend == backend.inner
    with pytest.raises(NotImplementedError, match="Scale has no forward"):
        Scale(None)(1)


def test_habits_from_pytorch_get_the_right_spelling(backend):
    model = Net(backend)
    for name, remedy in [("eval", "valid"), ("state_dict", "into_record"), ("cuda", "to_device")]:
        with pytest.raises(AttributeError, match=remedy):
            getattr(model, name)()
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'head'"):
        _ = model.head


def test_a_discarded_module_warns_and_a_used_one_does_not(backend, tmp_path):
    model, path = Net(backend), tmp_path / "model"
    model.save_file(path)
    arguments = {
        **dict.fromkeys(["valid", "train", "no_grad", "require_grad", "clone", "replace"], ()),
        **dict.fromkeys(["to_device", "fork"], (backend,)),
        **dict.fromkeys(["load_file", "load_partial"], (path,)),
        "load_record": (model.into_record(),),
        "with_training": (False,),
        "map": (ModuleMapper(),),
    }
    for name, given in arguments.items():
        with pytest.warns(UserWarning, match=rf"{name}\(\) is unused") as caught:
            getattr(model, name)(*given)
        assert [warning.filename for warning in caught] == [__file__]
        with warnings.catch_warnings(action="error"):
            assert getattr(model, name)(*given)
    for _ in range(20):  # the interpreter rewrites calls that it has run several times
        with pytest.warns(UserWarning, match="valid"):
            model.valid()


def test_valid_and_train_are_inverses(backend):
    model = Holder(net=Net(backend), mask=Tensor([1.0], backend)).no_grad("net.hidden")
    valid, x = model.valid(), batch(backend.inner)
    assert list_param_ids(valid) == list_param_ids(model) and not valid.net.drop.training
    assert {valid.mask.backend, valid.net(x).backend} == {backend.inner}
    assert_identical(valid.net(x), valid.valid().net(x))
    assert_identical(valid, model)
    for again in (valid.train(), valid.train().train()):
        assert again.net.drop.training and again.mask.backend == backend
        assert paths(again, False) == ["net.hidden.weight", "net.hidden.bias"]
        for _, own in again.named_params():
            assert (own.value.backend, own.value.is_require_grad) == (backend, own.is_trainable)


def test_valid_takes_off_one_level_of_a_nested_backend(backend):
    valid = Net(Autodiff(backend)).valid()
    assert valid.out.bias.value.backend == backend
    assert valid.train().out.bias.value.backend == Autodiff(backend)


def test_with_training_leaves_gradients_on(backend):
    model = Net(backend)
    quiet, x = model.with_training(False), batch(backend)
    assert model.drop.training and not quiet.drop.training
    assert_identical(quiet(x), model.valid()(x.inner()))
    assert quiet.hidden.weight.value.grad(quiet(x).backward()) is not None
    assert_identical(quiet, model)


def test_a_module_built_without_autodiff_is_for_inference(backend):
    model = Net(backend.inner)
    assert not model.drop.training and model.train().drop.training
    assert model.train().out.bias.value.is_require_grad


def test_patterns_freeze_and_unfreeze(backend):
    model = Net(backend)
    assert paths(model.no_grad(), True) == [] and paths(model, False) == []
    assert paths(model.no_grad("*.bias", "norm"), True) == ["hidden.weight", "out.weight"]
    head = model.no_grad().require_grad("out.*")
    grads = head(batch(backend)).backward()
    assert [x.value.grad(grads) is not None for _, x in head.named_params()] == [0, 0, 0, 0, 1, 1]
    with pytest.raises(ValueError, match=r"'hid' matches no parameter of hidden\.weight"):
        _ = model.no_grad("hid")
    with pytest.raises(TypeError, match="no_grad: expected patterns"):
        _ = model.no_grad(["out"])


@pytest.mark.parametrize(("move", "is_linked"), [("to_device", True), ("fork", False)])
def test_moves_keep_ids_and_flags(move, is_linked, backend, second_device):
    model = Holder(net=Net(backend), mask=Tensor([1.0], backend)).no_grad("*.gamma")
    moved = getattr(model, move)(target := Autodiff(second_device))
    assert list_param_ids(moved) == list_param_ids(model)
    assert paths(moved, False) == ["net.norm.gamma"] and moved.training
    assert {moved.mask.backend, moved.net.norm.running_var.value.backend} == {target}
    grads = moved.net(batch(target)).backward()
    assert moved.net.out.bias.value.grad(grads).tolist() == [8, 8]
    assert (model.net.out.bias.value.grad(grads) is not None) == is_linked


@pytest.mark.parametrize("duplicate", [Module.clone, copy.deepcopy])
def test_a_clone_has_fresh_ids_and_the_same_ties(duplicate, backend):
    net = Net(backend)
    model = Holder(first=net, again=net, bias=net.out.bias).no_grad("first.hidden")
    twin = duplicate(model)
    assert_identical(twin, model)
    assert twin.bias is twin.first.out.bias is twin.again.out.bias
    assert paths(twin, False) == paths(model, False)
    assert Holder(a=model, b=twin).num_params() == 2 * net.num_params() == 2 * 34
    assert model.bias.value.grad(twin.first(batch(backend)).backward()) is None
    assert not values(model)["first.norm.running_mean"].any()


def test_one_id_with_two_values_names_clone(backend):
    model = weights(backend, w=1.0)
    other = model.replace(w=model.w.map(lambda x: x + 1))
    with pytest.raises(ValueError, match=r"a\.w and b\.w have one id.*clone\(\)"):
        Holder(a=model, b=other)


def test_pickling_keeps_ids_ties_flags_and_statistics(backend):
    net = Net(backend)
    net(batch(backend))
    model = Holder(layers=[net], table={"bias": net.out.bias}).no_grad("*.hidden")
    for original in (model, model.valid()):
        loaded = pickle.loads(pickle.dumps(original))
        assert_identical(loaded.into_record(), original.into_record())
        assert (loaded.training, paths(loaded, False)) == (original.training, paths(model, False))
        assert loaded.train().table["bias"].value.is_require_grad
        with pytest.raises(TypeError, match="frozen"):
            loaded.layers.pop()


def test_running_state_keeps_its_form_and_derived_modules_have_their_own(backend):
    model = Holder(count=RunningState(Tensor([0.0], backend)))
    model.count.update(Tensor([1.0], backend, "float64").require_grad())
    derived = [model.valid(), model.no_grad(), model.fork(backend), model.map(ModuleMapper())]
    model.count.update(model.count.value + 1)
    assert [x.count.value.item() for x in (model, *derived)] == [2, 1, 1, 1, 1]
    assert (model.count.value.dtype, model.count.value.is_require_grad) == ("float32", False)
    with pytest.raises(ValueError, match=r"shape \(2,\) is not \(1,\)"):
        model.count.update(Tensor.ones(2, backend))


def test_the_summary(backend):
    layer = nn.Linear(30, 40, backend=backend)
    state, mask = RunningState(Tensor.ones(2, backend)), Tensor([True], backend)
    model = Holder(width=40, layers=[layer], head=layer.weight, seen=state, mask=mask)
    assert repr(model.no_grad("*.bias")).splitlines() == [
        "Holder(width=40)  1,240 parameters",
        "  layers: list  1,240 parameters",
        "    0: Linear()  1,240 parameters",
        "      weight: [30, 40] float32",
        "      bias: [40] float32 frozen",
        "  head: tied to layers.0.weight",
        "  seen: [2] float32 running state",
        "  mask: [1] bool constant",
    ]


@pytest.mark.parametrize(
    "derive",
    [
        lambda m: m.replace(k=2),
        lambda m: m.replace(layers=[m.layers[0], m.head]),
        copy.copy,
    ],
)
def test_a_derived_module_has_running_state_of_its_own(backend, derive):
    x, head = Tensor([[0.0], [2.0]], backend), nn.Linear(1, 1, backend=backend)
    norm = nn.BatchNorm(1, backend=backend)
    model = Holder(layers=[norm], tied=norm, head=head, k=1)
    model.tied(x)
    other = derive(model)
    other.layers[0](x)
    assert model.tied.running_mean.value.item() == pytest.approx(0.1)
    assert other.tied.running_mean.value.item() == pytest.approx(0.19)
    assert other.head is head and other.tied.running_mean.id == norm.running_mean.id


def test_a_layer_and_its_variant_still_tie_in_one_module(backend):
    norm = nn.BatchNorm(1, backend=backend)
    model = Holder(slow=norm, fast=norm.replace(momentum=0.5))
    model.fast(Tensor([[0.0], [2.0]], backend))
    assert model.slow.running_mean is model.fast.running_mean
    assert model.into_record()["slow.running_mean"] == 0.5


def test_replace_keeps_a_layer_from_elsewhere_as_it_is(backend):
    norm = nn.BatchNorm(4, backend=backend)
    assert Net(backend).replace(norm=norm).norm is norm


def test_astype_converts_every_float_and_keeps_ids_flags_and_ties(backend):
    class Mixed(Module):
        def __init__(self):
            self.first = self.again = ruda.nn.Linear(2, 2, backend=backend)
            self.norm = ruda.nn.BatchNorm(2, backend=backend).no_grad("beta")
            self.count, self.scale = Param(Tensor(3, backend)), Tensor(0.5, backend)

        def forward(self, x):
            return self.again(self.norm(self.first(x))) * self.scale

    model = Mixed()
    wide = model.astype("float64")
    leaves = [wide.first.weight.value, wide.norm.running_var.value, wide.scale, wide.count.value]
    assert [x.dtype.name for x in leaves] == ["float64"] * 3 + ["int64"]
    described = [[(p.id, p.is_trainable) for _, p in x.named_params()] for x in (wide, model)]
    assert described[0] == described[1] and wide.first.weight is wide.again.weight
    grads = (wide(Tensor([[1.0, 2.0], [0.0, 5.0]], backend, "float64")) ** 2).backward()
    own, original = (x.first.weight.value.grad(grads) for x in (wide, model))
    assert original.tolist() == own.astype("float32").tolist()
    assert model.norm.running_var.value.tolist() == [1, 1]
    with pytest.raises(TypeError, match="need a float dtype, got int8"):
        model.astype("int8")
