"""One table of properties, which every update rule has."""

import dataclasses
import runpy
import subprocess
import sys

import numpy as np
import pytest

from ruda import Tensor, optim
from ruda.optim import (
    Adadelta,
    Adafactor,
    AdaGrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    AdEMAMix,
    ElementwiseRule,
    Lamb,
    Lars,
    Lion,
    Lookahead,
    Muon,
    NAdam,
    RAdam,
    RmsProp,
    ScheduleFreeAdamW,
    Sgd,
    SimpleOptimizer,
    Soap,
)
from ruda.record import MsgpackRecorder
from tests.module.helpers import assert_identical, values, weights
from tests.optim.helpers import ROOT, noise, row_gradients, run, sparse_table, step, stored
from tests.optim.references import run_optax, with_numpy, with_optax, with_torch

AdaBelief = runpy.run_path(ROOT / "examples/custom_rule.py")["AdaBelief"]
OwnLars = runpy.run_path(ROOT / "examples/tensor_rule.py")["Lars"]

L2 = {"weight_decay": 0.1}
MOMENTS = {"beta_1": 0.7, "beta_2": 0.8, "epsilon": 0.01, **L2}
# A rule, its oracle, and another value for each of its fields.
TABLE = [
    (Sgd(momentum=0.5), with_torch, {"momentum": 0.0, "dampening": 0.3, "nesterov": True, **L2}),
    (Adam(), with_torch, {**MOMENTS, "amsgrad": True}),
    (AdamW(), with_torch, {**MOMENTS, "amsgrad": True}),
    (AdamW(**L2), with_numpy, {"cautious_weight_decay": True}),
    (Sgd(momentum=0.5, nesterov=True), with_numpy, {"dampening": 0.3}),
    (AdaGrad(), with_torch, {"lr_decay": 0.1, "epsilon": 0.01, **L2}),
    (RmsProp(), with_torch, {"alpha": 0.9, "momentum": 0, "epsilon": 0.1, "centered": True, **L2}),
    (Adan(weight_decay=0.5), with_numpy, {**MOMENTS, "beta_3": 0.9, "no_prox": True}),
    (Lion(), with_optax, {"beta_1": 0.5, "beta_2": 0.5, **L2}),
    (Lamb(), with_optax, MOMENTS),
    (NAdam(), with_torch, {**MOMENTS, "momentum_decay": 0.1}),
    (RAdam(), with_torch, MOMENTS),
    (Adamax(), with_torch, MOMENTS),
    (Adadelta(), with_torch, {"rho": 0.5, "epsilon": 0.01, **L2}),
    (
        Adafactor(),
        with_torch,
        {"beta_2_decay": -0.3, "epsilon_1": 0.1, "epsilon_2": 5.0, "d": 2.0, **L2},
    ),
    (
        Muon(),
        with_numpy,
        {"momentum": 0.5, "nesterov": False, "ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 2}
        | {"epsilon": 50.0, "adjust_lr": "match_rms_adamw", **L2},
    ),
    (Muon(), with_numpy, {"adjust_lr": "original_transposed", "dampening": 0.3}),
    (AdEMAMix(), with_optax, {**MOMENTS, "beta_3": 0.9, "alpha": 2.0}),
    (AdEMAMix(beta_3=0.99), with_numpy, {"warmup_steps": 20}),
    (ScheduleFreeAdamW(), with_optax, MOMENTS),
    (ScheduleFreeAdamW(warmup_steps=9), with_numpy, {"warmup_steps": 20, "weight_lr_power": 1.0}),
    (
        Lars(),
        with_optax,
        {"momentum": 0.5, "nesterov": True, "trust_coefficient": 0.1, "epsilon": 0.5, **L2},
    ),
    (Lookahead(Lion()), with_optax, {"sync_period": 3, "slow_step_size": 0.8, "rule": Lamb()}),
    (
        Soap(),
        with_numpy,
        {**MOMENTS, "shampoo_beta": 0.5, "precondition_frequency": 3, "max_precond_dim": 3}
        | {"precondition_1d": True},
    ),
]
# Each rule with the most state that it can have.
RULES = [
    *(Sgd(), Sgd(momentum=0.9, dampening=0.1, nesterov=True), Adam(amsgrad=True, **L2), AdaGrad()),
    *(AdamW(cautious_weight_decay=True, **L2), RmsProp(centered=True), Adan(**L2), Lion(**L2)),
    *(NAdam(), RAdam(), Adamax(), Adadelta(), Lamb(), Adafactor(), Muon(), AdaBelief(), OwnLars()),
    *(AdEMAMix(warmup_steps=6), ScheduleFreeAdamW(warmup_steps=6), Lars()),
    Soap(precondition_frequency=3, precondition_1d=True),
    *(Lookahead(Adam(), 3), Lookahead(Lamb(), 3), Lookahead(Lookahead(ScheduleFreeAdamW(), 2), 3)),
]
ELEMENTWISE = [rule for rule in RULES if rule._is_elementwise()]


def label(value):
    return type(value).__name__ if isinstance(value, SimpleOptimizer) else ""


every_rule = pytest.mark.parametrize("rule", RULES, ids=label)


def problem(rule, steps=50):
    shapes = {"tall": (7, 3), "wide": (2, 19)}
    if not isinstance(rule, Muon):
        shapes |= {"scalar": (), "vector": (5,), "cube": (2, 3, 4)}
    if isinstance(rule, Soap):  # a repeated eigenvalue of 0 would leave its first basis open
        shapes |= {"tall": (4, 3), "wide": (5, 6), "vector": (2,)}
    return noise(shapes, 1, seed=1)[0], noise(shapes, steps)


def trained(rule, backend, start, sequence):
    return values(run(rule.init(), weights(backend, **start), sequence))


def distance(first, second):
    return np.max([np.abs(first[path] - second[path]).max() for path in first])


def test_the_table_has_every_rule_and_every_field():
    exported = [getattr(optim, name) for name in optim.__all__]
    rules = {x for x in exported if isinstance(x, type) and issubclass(x, SimpleOptimizer)}
    for kind in rules - {SimpleOptimizer, ElementwiseRule, optim.OptimizerChoice}:
        varied = {name for rule, _, options in TABLE if type(rule) is kind for name in options}
        assert varied == {field.name for field in dataclasses.fields(kind)}
        assert kind in map(type, RULES)


@pytest.mark.parametrize(("rule", "oracle", "options"), TABLE, ids=label)
def test_agrees_with_its_oracle_and_each_option_matters(rule, oracle, options, backend64):
    start, sequence = problem(rule)
    plain = trained(rule, backend64, start, sequence)
    assert distance(plain, oracle(rule, 0.01, start, sequence)) < 1e-10
    for name, value in options.items():
        variant = dataclasses.replace(rule, **{name: value})
        result = trained(variant, backend64, start, sequence)
        assert distance(result, oracle(variant, 0.01, start, sequence)) < 1e-10, name
        assert distance(result, plain) > 1e-7, name


@pytest.mark.parametrize("adjust_lr", ["original", "match_rms_adamw"])
def test_muon_is_near_torch_which_iterates_in_bfloat16(adjust_lr, backend64):
    rule = Muon(adjust_lr=adjust_lr, **L2)
    start, sequence = problem(rule)
    peer = with_torch(rule, 0.01, start, sequence, tolerance=1e-3)
    moved = distance(peer, start)
    assert distance(trained(rule, backend64, start, sequence), peer) < 0.02 * moved


@pytest.mark.parametrize(
    ("rule", "name", "settings"),
    [
        # optax weighs the change of the gradient by 1 - β₂, which is β₂ only here.
        (Adan(beta_2=0.5, no_prox=True, **L2), "adan", {"b2": 0.5, "eps_root": 0, **L2}),
        (AdaBelief(), "adabelief", {}),
        (OwnLars(), "lars", {}),
    ],
    ids=label,
)
def test_adan_and_the_examples_agree_with_optax(rule, name, settings, backend64):
    start, sequence = problem(rule)
    peer = run_optax(name, 0.01, start, sequence, **settings)
    assert distance(trained(rule, backend64, start, sequence), peer) < 1e-10


@every_rule
def test_the_adaptor_equals_the_rule_called_directly_which_changes_no_argument(rule, backend64):
    start, sequence = problem(rule, 12)
    direct, device = {}, backend64.inner
    for path, value in start.items():
        tensor, state = Tensor(value, device), None
        for grads in sequence:
            arguments = tensor, Tensor(grads[path], device), state
            before = optim.AdaptorRecord.from_state(arguments).to_tree()
            before = MsgpackRecorder().dumps(before)
            tensor, state = rule.step(0.01, *arguments)
            assert MsgpackRecorder().dumps(optim.AdaptorRecord.from_state(arguments)) == before
        direct[path] = tensor.numpy()
    assert distance(trained(rule, backend64, start, sequence), direct) < 1e-14


@every_rule
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_keeps_dtypes_leaves_old_values_alone_and_resumes_exactly(rule, dtype, backend, tmp_path):
    start, sequence = problem(rule, 12)
    first, optimizer = weights(backend, dtype, **start), rule.init()
    halfway = run(optimizer, first, sequence[:4])
    record, kept = optimizer.to_record(), values(halfway)
    end = run(optimizer, halfway, sequence[4:])

    assert_identical(first, weights(backend, dtype, **start))
    assert_identical(halfway, kept)
    assert {str(param.value.dtype) for _, param in end.named_params()} == {dtype}
    for entry in optimizer.to_record().values():
        assert (entry.master is None) == (dtype == "float32")
        state = entry.state.values() if isinstance(entry.state, dict) else [entry.state]
        assert all(x.dtype == "float32" for x in [*state, entry.master] if isinstance(x, Tensor))

    halfway.save_file(tmp_path / "model")
    MsgpackRecorder("half").save(record, tmp_path / "optim")
    loaded = weights(backend, dtype, **start).load_file(tmp_path / "model")
    for module in (None, loaded):
        resumed = rule.init().load_record(MsgpackRecorder().load(tmp_path / "optim"), module)
        assert_identical(run(resumed, loaded, sequence[4:]), end)
        assert_identical(resumed.to_record(), optimizer.to_record())


@pytest.mark.parametrize("rule", ELEMENTWISE, ids=label)
@pytest.mark.parametrize(("state_dtype", "error"), [("bfloat16", 0.01), ("int8", 0.06)])
def test_small_state_stays_near_and_resumes_exactly(rule, state_dtype, error, backend):
    shapes = {"scalar": (), "blocks": (3, 201), "empty": (0, 2)}
    start, sequence = noise(shapes, 1, seed=1)[0], noise(shapes, 12)
    optimizer = rule.init(state_dtype=state_dtype)
    halfway = run(optimizer, weights(backend, **start), sequence[:4])
    record, end = stored(optimizer.to_record()), run(optimizer, halfway, sequence[4:])
    for module in (None, halfway):
        resumed = rule.init(state_dtype=state_dtype).load_record(record, module)
        assert_identical(run(resumed, halfway, sequence[4:]), end)
        assert_identical(resumed.to_record(), optimizer.to_record())
    exact, near = trained(rule, backend, start, sequence)["blocks"], values(end)["blocks"]
    # Lion takes a sign, so a small error may turn one whole step around.
    error *= 3 if isinstance(rule, Lion) else 1
    assert np.linalg.norm(near - exact) <= error * np.linalg.norm(exact - start["blocks"])


@every_rule
def test_maximize_descends_the_negated_gradient_and_donate_changes_no_bit(rule, backend):
    start, sequence = problem(rule, 7)
    negated = [{path: -grad for path, grad in grads.items()} for grads in sequence]
    climbed = run(rule.init(maximize=True, donate=True), weights(backend, **start), negated)
    assert_identical(values(climbed), trained(rule, backend, start, sequence))


@pytest.mark.parametrize("rule", ELEMENTWISE, ids=label)
@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.filterwarnings("ignore:.*needs every step of every row")  # which these rows get
def test_rows_follow_the_rule_on_a_table_of_just_those_rows(rule, state_dtype, backend):
    """With 256 columns, a block is half a row in the one table and a whole row in the other."""
    (start,), sequence, rows = noise({"weight": (9, 256)}, 1), noise({"w": (3, 256)}, 7), [7, 0, 4]
    table, optimizer = sparse_table(backend, start["weight"]), rule.init(state_dtype=state_dtype)
    for number, grads in enumerate(sequence):
        if number == 4:
            record = stored(optimizer.to_record())
            twin, resumed = table, rule.init(state_dtype=state_dtype).load_record(record, table)
        table = optimizer.step(0.01, table, row_gradients(table, rows, grads["w"]))
        if number >= 4:
            twin = resumed.step(0.01, twin, row_gradients(twin, rows, grads["w"]))
    assert_identical(twin, table)
    result, first = table.weight.value.numpy(), start["weight"].astype("float32")
    assert (np.delete(result, rows, 0) == np.delete(first, rows, 0)).all()
    exact = trained(rule, backend, {"w": first[rows]}, sequence)["w"]
    error = (0.18 if isinstance(rule, Lion) else 0.06) if state_dtype else 1e-5
    assert np.linalg.norm(result[rows] - exact) <= error * np.linalg.norm(exact - first[rows])


@every_rule
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_master_weight_takes_the_path_of_a_float32_weight(rule, dtype, backend):
    def rounded(arrays):
        return {path: Tensor(x, backend, dtype).numpy() for path, x in arrays.items()}

    start, sequence = problem(rule, 8)
    start, sequence, optimizer = rounded(start), list(map(rounded, sequence)), rule.init()
    half = values(run(optimizer, weights(backend, dtype, **start), sequence))
    masters = {entry.path: entry.master.numpy() for entry in optimizer.to_record().values()}
    assert distance(masters, trained(rule, backend, start, sequence)) < 1e-6
    assert_identical(half, rounded(masters))


@every_rule
def test_zero_gradients_and_empty_parameters_stay_finite(rule, backend):
    start = {"ones": np.ones((2, 2)), "zeros": np.zeros((2, 2)), "empty": np.ones((0, 3))}
    result = trained(rule, backend, start, [{path: x * 0 for path, x in start.items()}] * 7)
    assert all(np.isfinite(result[path]).all() for path in start)
    assert (result["empty"].shape, result["zeros"].any()) == ((0, 3), False)


def test_a_large_parameter_is_updated_everywhere(backend64):
    shapes = {"large": (300_007,), "small": (3,)}
    start, sequence, rule = noise(shapes, 1, 1)[0], noise(shapes, 3), Adan(weight_decay=0.5)
    expected = with_numpy(rule, 0.01, start, sequence)
    assert distance(trained(rule, backend64, start, sequence), expected) < 1e-14


@pytest.mark.parametrize(("rule", "_", "options"), TABLE, ids=label)
def test_bad_settings_raise_at_construction_and_rules_are_frozen(rule, _, options):
    for name in options.keys() - {"rule"}:
        for bad in (0.5 if name == "beta_2_decay" else -0.5, float("nan"), "much"):
            with pytest.raises(ValueError, match=f"{type(rule).__name__}: {name} must be"):
                dataclasses.replace(rule, **{name: bad})
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(rule, name, options[name])


def test_numpy_scalars_serve_as_settings_and_rates(backend):
    optimizer = Lamb(weight_decay=np.float64(0.1)).init()
    model = step(optimizer, np.float32(0.5), weights(backend, w=[1.0]), w=[1.0])
    assert (model.w.value.dtype, model.w.value.tolist()) == ("float32", [0.5])
    model = step(Sgd(weight_decay=np.float64(1)).init(), np.int64(1), model, w=[1.0])
    assert (model.w.value.dtype, model.w.value.tolist()) == ("float32", [-1.0])


@pytest.mark.parametrize(
    ("name", "bias"), [("custom_rule", 1), ("tensor_rule", 3), ("sharpness_aware", 5)]
)
def test_the_examples_fit_their_line(name, bias):
    command = [sys.executable, ROOT / f"examples/{name}.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert output.stdout == f"y = 2.00 x + {bias}.00\n"
