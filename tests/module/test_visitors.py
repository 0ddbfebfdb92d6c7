import pytest

from ruda import Module, Param, RunningState, Tensor, nn
from ruda.module import ModuleMapper, ModuleVisitor, list_param_ids
from tests.module.helpers import Holder, Net, param, values, weights


@pytest.fixture
def model(backend):
    shared = param(1.0, backend)
    return Holder(
        layers=[Holder(w=shared, steps=param(2, backend))],
        tied=shared,
        table={"flag": param(True, backend)},
        seen=RunningState(Tensor(3.0, backend)),
        mask=Tensor(4.0, backend),
    )


class Log(ModuleVisitor, ModuleMapper):
    def __init__(self):
        self.names, self.lines = [], []
        for kind in ("float", "int", "bool", "state", "constant"):
            for verb in ("visit", "map"):
                setattr(self, f"{verb}_{kind}", lambda leaf, kind=kind: self.note(kind, leaf))

    def note(self, kind, leaf):
        self.lines.append((kind, ".".join(name for name, _ in self.names), self.names[-1][1]))
        return leaf

    def enter_module(self, name, container_type):
        self.names.append((name, container_type))

    def exit_module(self, name, container_type):
        assert self.names.pop() == (name, container_type)


class Doubling(ModuleMapper):
    def map_float(self, param):
        return param.map(lambda x: x * 2)

    map_state = map_float


@pytest.mark.parametrize("walk", [Module.visit, Module.map])
def test_each_leaf_is_met_once_by_its_kind(walk, model):
    _ = walk(model, log := Log())
    assert not log.names
    assert log.lines == [
        ("float", "layers.0.w", "Holder"),
        ("int", "layers.0.steps", "Holder"),
        ("bool", "table.flag", "dict"),
        ("state", "seen", "Holder"),
        ("constant", "mask", "Holder"),
    ]


def test_a_mapper_gives_every_place_of_a_tie_the_same_result(model):
    new = model.map(Doubling())
    assert new.tied is new.layers[0].w and list_param_ids(new) == list_param_ids(model)
    assert [(x.tied.value.item(), x.seen.value.item()) for x in (model, new)] == [(1, 3), (2, 6)]
    assert new.tied.value.is_require_grad and new.seen.id == model.seen.id


def test_map_runs_no_constructor(backend):
    calls = []

    class Counted(Module):
        def __init__(self):
            calls.append(self)
            self.w = param(1.0, backend)

    assert (values(Counted().map(Doubling())), len(calls)) == ({"w": 2}, 1)


@pytest.mark.parametrize("spelling", ["map", "consume"])
def test_a_mapped_parameter_keeps_its_id_flags_and_mappers(spelling, backend):
    own = param(1.0, backend).no_grad().save_mapper(lambda x: -x)
    id, value, mapper = own.consume()
    new = Param.from_mapped_value(id, value + 1, mapper)
    new = own.map(lambda x: x + 1) if spelling == "map" else new
    assert (new.id, new.is_trainable, new.value.is_require_grad) == (own.id, False, False)
    assert values(Holder(w=new)) == {"w": -2}


def test_map_module_replaces_layers_from_the_inside_out(backend):
    seen = []

    class Wrapping(ModuleMapper):
        def map_module(self, path, module):
            seen.append(path)
            return nn.Sequential(module) if isinstance(module, nn.Linear) else module

    net = Net(backend)
    new = Holder(net=net, again=net.out).map(Wrapping())
    assert seen == ["net.hidden", "net.norm", "net.drop", "net.out", "net", ""]
    assert new.again is new.net.out and list_param_ids(new) == list_param_ids(net)
    assert new.named_params()[0][0] == "net.hidden.0.weight"


def test_a_mapper_that_returns_the_wrong_thing_is_told_where(backend):
    class Bare(ModuleMapper):
        def map_float(self, param):
            return param.value

    class Forgetful(ModuleMapper):
        def map_module(self, path, module):
            pass

    model = Holder(inner=weights(backend, w=1.0))
    with pytest.raises(TypeError, match=r"returned Tensor at 'inner\.w'.*param\.map"):
        _ = model.map(Bare())
    with pytest.raises(TypeError, match="returned NoneType at 'inner'"):
        _ = model.map(Forgetful())
