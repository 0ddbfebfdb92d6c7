"""Saving and loading an optimizer, and `OptimizerChoice`."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgpack
import numpy as np
import pytest

from ruda import Autodiff, Tensor
from ruda.optim import (
    Adafactor,
    AdaGrad,
    Adam,
    AdamW,
    Adan,
    AdaptorRecord,
    AdaptorRecordV1,
    BranchMismatchError,
    ExponentialMovingAverage,
    Lion,
    LossScaler,
    Muon,
    OptimizerChoice,
    OptimizerChoiceState,
    ParamGroup,
    RmsProp,
    Sgd,
    SimpleOptimizer,
)
from ruda.record import BurnRecorder, MsgpackRecorder, RecorderError
from tests.module.helpers import Holder, assert_identical, param, weights
from tests.optim.helpers import ROOT, noise, run, step, stored

ADAM = Adam(epsilon=1e-8)
WARM = pytest.approx(0.905263, abs=1e-6)  # after gradients of 1 and -1; cold state gives 1
START, *SEQUENCE = noise({"a": (3, 2), "b": (2, 4)}, 7)


def started(rule, backend, dtype=None, **options):
    optim = rule.init(**options)
    return optim, run(optim, weights(backend, dtype, **START), SEQUENCE[:3])


def assert_continues(optim, resumed, model):
    assert_identical(run(resumed, model, SEQUENCE[3:]), run(optim, model, SEQUENCE[3:]))


def test_a_new_process_resumes(backend, tmp_path):
    optim = ADAM.init()
    step(optim, 0.1, weights(backend, w=1.0), w=1.0).save_file(tmp_path / "model")
    MsgpackRecorder().save(optim.to_record(), tmp_path / "optim")
    program = """if True:
        import sys, ruda
        from tests.module.helpers import weights
        from tests.optim.helpers import step
        model = weights(ruda.Autodiff(ruda.NumpyBackend()), w=0.0).load_file(sys.argv[1])
        optim = ruda.optim.Adam(epsilon=1e-8).init().load_record(ruda.record.load_any(sys.argv[2]))
        print(step(optim, 0.1, model, w=-1.0).w.value.item())
    """
    command = [sys.executable, "-c", program, tmp_path / "model", tmp_path / "optim"]
    assert float(subprocess.check_output(command, cwd=ROOT, timeout=120)) == WARM


def test_new_ids_are_matched_by_path_and_never_start_cold(backend):
    optim = ADAM.init()
    step(optim, 0.1, weights(backend, a=1.0, b=1.0), a=1.0, b=-1.0)
    record, fresh = stored(optim.to_record()), weights(backend, b=1.1, a=0.9)
    result = step(ADAM.init().load_record(record, fresh), 0.1, fresh, a=-1.0, b=1.0)
    assert result.a.value.item() == WARM and 2 - result.b.value.item() == WARM
    with pytest.raises(RecorderError, match=r"other ids than those of a, b.*load_record\("):
        step(ADAM.init().load_record(record), 0.1, fresh, a=1.0, b=1.0)


def test_a_record_has_the_paths_of_the_latest_step(backend):
    optim = ADAM.init()
    model = step(optim, 0.1, weights(backend, a=1.0), a=1.0)
    step(optim, 0.1, Holder(a=param(1.0, backend), b=model.a), b=1.0)
    assert optim.to_record()[model.a.id].path == "b"


def test_a_run_resumes_after_a_layer_was_replaced(backend):
    optim, model = started(ADAM, backend)
    model = run(optim, model.replace(a=param(START["a"], backend)), SEQUENCE[:1])
    assert_continues(optim, ADAM.init().load_record(stored(optim.to_record()), model), model)


def test_loaded_state_outlives_steps_and_saves_that_do_not_use_it(backend):
    optim, model = started(ADAM, backend)
    resumed = ADAM.init().load_record(stored(optim.to_record()))
    for each in (optim, resumed):
        step(each, 0.1, model, a=SEQUENCE[0]["a"])
    assert_continues(optim, ADAM.init().load_record(stored(resumed.to_record())), model)


def test_half_precision_does_not_narrow_the_state(backend):
    optim = ADAM.init()
    model = step(optim, 1e-3, weights(backend, w=0.0), w=1e-3)
    resumed = ADAM.init().load_record(stored(optim.to_record(), "half"))
    change = step(resumed, 1e-3, model, w=0.0).w.value - model.w.value
    assert change.item() == pytest.approx(-0.00067, abs=1e-6)


def test_one_record_serves_several_optimizers_and_devices(backend, second_device):
    optim, model = started(ADAM, backend)
    record = optim.to_record()
    before, expected = stored(record), run(optim, model, SEQUENCE[3:])
    for module in (model, model.fork(Autodiff(second_device))):
        assert_identical(run(ADAM.init().load_record(record), module, SEQUENCE[3:]), expected)
    assert_identical(record, before)


@pytest.mark.parametrize("rank", range(11))
def test_records_of_every_rank(rank, backend):
    optim, ones = ADAM.init(), np.ones((1,) * rank)
    model = step(optim, 0.1, weights(backend, w=ones), w=ones)
    record = optim.to_record()
    assert isinstance(record, Mapping)
    entry = AdaptorRecord.from_state(record[model.w.id].into_state())
    assert (type(entry), entry.version, entry.rank) == (AdaptorRecordV1, 1, rank)
    entry = AdaptorRecord.from_tree(stored(entry))
    assert entry.into_state(backend.inner)["moment_1"].backend == backend.inner
    resumed = ADAM.init().load_record({model.w.id: entry})
    assert step(resumed, 0.1, model, w=-ones).w.value.item() == WARM


def test_a_stateless_rule_has_an_empty_record(backend):
    optim, model = started(Sgd(), backend)
    assert len(optim.to_record()) == 0
    assert_continues(optim, Sgd().init().load_record(stored(optim.to_record()), model), model)


def test_bare_states_may_have_the_shapes_that_their_rule_gives_them(backend):
    optim, model = started(Adafactor(), backend)
    bare = {id: AdaptorRecord.from_state(x.into_state()) for id, x in optim.to_record().items()}
    with pytest.raises(RecorderError, match="a: the state has shape"):
        Adafactor().init().load_record(dict(zip(bare, reversed(bare.values()))), model)
    assert_continues(optim, Adafactor().init().load_record(bare, model), model)


@dataclass(frozen=True)
class Boxed:
    total: Tensor
    note: str


class Pair(NamedTuple):
    total: Tensor
    count: int


# How a running total is put into a state and taken out, in ways that only that type allows.
FORMS = {
    "tensor": (lambda x: x, lambda state: state),
    "tuple": (lambda x: (x, 1), lambda state: (state + ())[0]),  # noqa: RUF005
    "dict": (lambda x: {"in": [x], "sign": x > 0}, lambda state: state["in"][0] * state["sign"]),
    "dataclass": (lambda x: Boxed(x, "kept"), lambda state: state.total),
    "nested": (lambda x: [Pair(Boxed(x, ""), 2)], lambda state: state[0].total.total),
    "wider": (lambda x: x.astype("float64") / 3, lambda state: state * 3),
    "narrower": (lambda x: x.astype("float16"), lambda state: state / 3),
}


@dataclass(frozen=True)
class Summing(SimpleOptimizer):
    form: str

    def step(self, lr, tensor, grad, state):
        pack, unpack = FORMS[self.form]
        total = grad if state is None else unpack(state) + grad
        return tensor - lr * total, pack(total)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gives_module", [False, True])
def test_a_rule_of_your_own_resumes_whatever_its_state(form, gives_module, backend):
    optim, model = started(Summing(form), backend)
    record = stored(optim.to_record())
    resumed = Summing(form).init().load_record(record, model if gives_module else None)
    assert_continues(optim, resumed, model)
    assert_identical(resumed.to_record(), optim.to_record())


def test_records_that_do_not_fit_name_the_path_and_change_nothing(backend):
    def record_of(rule, dtype=None, **start):
        other = rule.init()
        step(other, 0.1, weights(backend, dtype, **START | start), **START | start)
        return stored(other.to_record())

    def damaged(**changes):
        tree = record_of(ADAM)
        state = list(tree["states"].values())[-1]["state"]
        state |= changes
        return tree

    optim, model = started(ADAM, backend)
    before = optim.to_record()
    for record, text in [
        (record_of(ADAM, b=np.ones((4, 2))), r"b: the state has shape \(4, 2\)"),
        (record_of(ADAM, "float64"), "a: the state has dtype float64"),
        (record_of(ADAM, c=1.0), "state for c"),
        (record_of(AdamW()), "a: the state is AdamW's, but the rule is Adam"),
        (record_of(Adam(amsgrad=True)), r"a: the state has .*max_moment_2"),
        (record_of(OptimizerChoice.left(ADAM)), "a: the state has left branch"),
        (damaged(moment_2=np.ones(4, "float32")), r"b: the state has shape \(4,\)"),
        (damaged(moment_2=np.ones((2, 4), int)), "b: the state has dtype int64"),
        (damaged(moment_2=None), "b: the state must hold tensors"),
        (damaged(time=-1), "b: .* step count"),
        (model.into_record(), "kind 'optimizer', got one of kind 'module'"),
    ]:
        with pytest.raises(RecorderError, match=text):
            optim.load_record(record, model)
    assert_identical(optim.to_record(), before)


def test_without_a_module_the_rule_is_checked_at_once_and_shapes_by_the_step(backend):
    optim, model = started(ADAM, backend)
    tree = stored(optim.to_record())
    with pytest.raises(RecorderError, match="a: the state is Adam's"):
        Lion().init().load_record(tree)
    wide = model.replace(b=model.b.map(lambda x: x.T))
    with pytest.raises(RecorderError, match=r"b: the state has shape \(2, 4\)"):
        step(ADAM.init().load_record(tree), 0.1, wide, b=np.ones((4, 2)))
    entry = tree["states"][str(model.a.id)]
    del entry["state"]["time"]
    with pytest.raises(RecorderError, match=r"a: .* step count"):
        ADAM.init().load_record(tree)
    entry["version"] = 2
    with pytest.raises(RecorderError, match="version 2 needs a newer ruda"):
        ADAM.init().load_record(tree)


@pytest.mark.parametrize(
    "rule",
    [
        *(Sgd(), Sgd(momentum=0.9, dampening=0.1, nesterov=True), ADAM, AdamW(amsgrad=True)),
        *(AdaGrad(lr_decay=0.1), RmsProp(centered=True), RmsProp(momentum=0), Adan(), Muon()),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_burn_files_resume_a_real_optimizer(rule, backend, tmp_path):
    groups = [ParamGroup("a", lr_factor=2)]
    optim, model = started(rule, backend, groups=groups)
    BurnRecorder().save(optim.to_record(), tmp_path / "optim.mpk")
    model.save_file(tmp_path / "model.mpk", BurnRecorder())
    loaded = weights(backend, **START).load_file(tmp_path / "model.mpk")
    record = BurnRecorder().load(tmp_path / "optim.mpk")
    assert_continues(optim, rule.init(groups=groups).load_record(record, loaded), loaded)


def test_burn_files_have_burns_layout_and_fit_only_their_rule(backend):
    optim, model = started(ADAM, backend)
    data = BurnRecorder().dumps(optim.to_record())
    state = msgpack.unpackb(data)["item"][str(model.a.id)]["V1"]["Rank2"]["momentum"]
    assert (state["time"], state["moment_1"]["shape"], state["max_moment_2"]) == (3, [3, 2], None)
    for rule in (Muon(), RmsProp()):
        with pytest.raises(RecorderError, match=r"a: the state has .*moment_1"):
            rule.init().load_record(BurnRecorder().loads(data), model)


def test_what_burn_has_no_place_for_is_refused(backend):
    average = ExponentialMovingAverage(weights(backend, **START))
    for name, (optim, _) in {
        "master": started(Sgd(), backend, "float16"),
        "branch": started(OptimizerChoice.left(ADAM), backend),
        "loss_scaler": started(Sgd(), backend, loss_scaler=LossScaler()),
        "average": started(ADAM, backend, average=average),
        "Lion": started(Lion(), backend),
    }.items():
        with pytest.raises(RecorderError, match=f"{name}.*use MsgpackRecorder"):
            BurnRecorder().dumps(optim.to_record())


sides = pytest.mark.parametrize(("side", "other"), [("left", "right"), ("right", "left")])


def of_choice(name, side):
    return getattr(OptimizerChoice, name.format(side))


@sides
@pytest.mark.parametrize("rule", [ADAM, Muon()], ids=["fused", "on tensors"])
def test_a_choice_acts_as_its_rule_and_refuses_the_other_branch(side, other, rule, backend):
    (plain, expected), choice = started(rule, backend), of_choice("{}", side)(rule)
    optim, model = started(choice, backend)
    assert_identical(model, expected)
    assert {entry.state.side for entry in optim.to_record().values()} == {side}
    record = stored(optim.to_record())
    for wrong in (of_choice("{}", other)(rule), rule):
        with pytest.raises(BranchMismatchError, match=f"a: the state has {side} branch"):
            wrong.init().load_record(record)
    wrapped = of_choice("wrap_{}_records", side)(plain.to_record())
    unwrapped = of_choice("try_unwrap_{}_records", side)(record)
    end = run(optim, model, SEQUENCE[3:])
    for each, saved in [(choice, record), (choice, wrapped), (rule, unwrapped)]:
        assert_identical(run(each.init().load_record(saved, model), model, SEQUENCE[3:]), end)


@sides
def test_a_choice_called_directly(side, other, device, second_device):
    choice, x = of_choice("{}", side)(Sgd(momentum=1.0)), Tensor(1.0, device)
    _, state = choice.step(1.0, x, x, None)
    assert type(state) is OptimizerChoiceState and choice.step(1.0, x, x, state)[0].item() == -1
    assert choice.to_device(state, second_device).state["velocity"].backend == second_device
    assert of_choice("{}", side)(Sgd()).step(1.0, x, x, None)[1] is None
    with pytest.raises(BranchMismatchError):
        choice.step(1.0, x, x, getattr(OptimizerChoiceState, other)(state.state))


@sides
def test_tags_come_and_go_without_touching_the_state_and_all_or_nothing(side, other, backend):
    records = started(ADAM, backend)[0].to_record()
    (first, entry), (second, _) = records.items()
    tagged = of_choice("wrap_{}_record", side)(entry)
    assert tagged.state.state is entry.state and (tagged.rank, tagged.path) == (2, "a")
    assert of_choice("try_unwrap_{}_record", side)(tagged).state is entry.state
    wrapped = of_choice("wrap_{}_records", side)(records)
    assert of_choice("try_unwrap_{}_records", side)(wrapped)[first].state is entry.state
    mixed = {first: tagged, second: of_choice("wrap_{}_record", other)(records[second])}
    for unwrap, given in [
        (of_choice("try_unwrap_{}_record", other), tagged),
        (of_choice("try_unwrap_{}_record", side), entry),
        (of_choice("try_unwrap_{}_records", side), mixed),
    ]:
        with pytest.raises(BranchMismatchError) as caught:
            unwrap(given)
        assert caught.value.record is given
    assert mixed[first] is tagged and tagged.state.side == side
