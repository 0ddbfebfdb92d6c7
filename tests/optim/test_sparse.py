"""`Embedding(sparse=True)`: gradients of rows, and steps on only those rows."""

import asyncio
import tracemalloc

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, NumpyBackend, Tensor, nn
from ruda.optim import (
    Adam,
    AdamW,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    Lamb,
    Lookahead,
    LossScaler,
    MultiGradientsParams,
    NonFiniteError,
    ScheduleFreeAdamW,
    Sgd,
)
from ruda.record import RecorderError
from tests.module.helpers import Holder, assert_identical
from tests.optim.helpers import row_gradients, sparse_table, stored, with_sparse
from tests.optim.test_own_rules import DividesByRows, Noisy
from tests.oracles import recorded
from tests.recording import optional

torch = optional("torch")
RANDOM = np.random.RandomState(0)
START = RANDOM.normal(size=(40, 3))
# Repeats, a second axis, every row at once, a single row, and no row.
BATCHES = [RANDOM.randint(12, size=shape) for shape in [(5,), (4, 6), (100,), (), (0,), (3,)]]
BATCHES = [(rows, RANDOM.normal(size=(*np.shape(rows), 3))) for rows in [*BATCHES, np.arange(40)]]


def train(table, optim, batches=BATCHES):
    for rows, values in batches:
        table = optim.step(0.1, table, row_gradients(table, rows, values))
    return table


def weight(table):
    return table.weight.value.numpy()


@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize("donate", [False, True])
def test_adam_follows_sparse_adam(backend64, padding_idx, donate):
    batches = [batch for batch in BATCHES if np.size(batch[0])]  # PyTorch counts no empty step

    def peer():
        table = torch.nn.Embedding.from_pretrained(
            torch.tensor(START), False, padding_idx, sparse=True
        )
        optim = torch.optim.SparseAdam(table.parameters(), 0.1, eps=1e-30)
        for rows, values in batches:
            optim.zero_grad()
            table(torch.tensor(rows).flatten()).backward(torch.tensor(values).reshape(-1, 3))
            optim.step()
        return [table.weight.detach()]

    table = sparse_table(backend64, START, padding_idx=padding_idx)
    table = train(table, Adam(epsilon=1e-30).init(donate=donate), batches)
    np.testing.assert_allclose(weight(table), *recorded(torch, peer), rtol=0, atol=1e-10)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_padding_row_starts_at_zero_and_gets_no_gradient(backend, sparse):
    table = nn.Embedding(4, 2, sparse=sparse, padding_idx=-3, backend=backend)
    assert (table.padding_idx, weight(table).any(1).tolist()) == (1, [True, False, True, True])
    grads = row_gradients(table, [1, 3, 1], [[np.nan, 1], [2, 3], [4, 5]])
    assert grads.get(table.weight.id).tolist() == [[0, 0], [0, 0], [0, 0], [2, 3]]
    assert grads.map(lambda x: x + 1).norm().item() == pytest.approx(5 if sparse else 31**0.5)
    for settings in ({"padding_idx": 4}, {"padding_idx": -5}, {"sparse": "yes"}):
        with pytest.raises(ValueError, match=f"Embedding: {min(settings)} must be"):
            nn.Embedding(4, 2, **settings, backend=backend)


@pytest.mark.parametrize(
    "options",
    [
        {"grad_clipping": GradientClipping.value(0.5)},
        {"grad_clipping": GradientClipping.norm(0.5)},
        {"grad_clipping": GradientClipping.global_norm(0.5), "maximize": True},
        {"loss_scaler": 4.0},
    ],
    ids=str,
)
def test_descent_on_rows_is_descent_on_the_table(backend64, options):
    """Repeated rows add up before they are clipped or measured."""
    outcomes = []
    for sparse in (True, False):
        own = {"loss_scaler": LossScaler(4.0)} if "loss_scaler" in options else options
        optim = Sgd().init(**own, report_norm=True)
        table = train(sparse_table(backend64, START, sparse=sparse), optim, BATCHES[:-1][::-1])
        outcomes.append([*weight(table).ravel(), optim.last_step.grad_norm])
    np.testing.assert_allclose(*outcomes, rtol=1e-12)


@pytest.mark.parametrize(
    "rule",
    [AdamW(weight_decay=0.5), DividesByRows(), Noisy()],
    ids=lambda rule: type(rule).__name__,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_other_rows_and_their_state_keep_their_bits(backend, rule, dtype, state_dtype):
    optim = rule.init(state_dtype=state_dtype)
    table = train(sparse_table(backend, START, dtype, padding_idx=5), optim, BATCHES[-1:])
    before = {"weight": table.weight.value, **optim.state(table.weight)}
    new = train(table, optim, [([39, 5, 0, 39], np.full((4, 3), 9.0))])
    after = {"weight": new.weight.value, **optim.state(new.weight)}
    assert (before.pop("time"), after.pop("time")) == (1, 2)
    for name in before:
        changed = np.flatnonzero((before[name].numpy() != after[name].numpy()).any(1)).tolist()
        assert changed == [0, 39] or (name == "rate" and set(changed) <= {0, 39}), name
    assert before["weight"] is table.weight.value


def test_a_table_that_is_also_used_whole_or_by_a_tensor_rule_is_updated_whole(backend64):
    def tied(table, x):
        return table(x) @ table.weight.value.T

    def moved(table, x):
        return table.with_values({table.weight.id: table.weight.value * 2})(x)

    def scanned(table, x):
        return ruda.scan(lambda total, row: (total + table(row), None), table(x[0]), x)[0]

    for rule, forward in [
        (Adam(), tied),
        (Adam(), moved),
        (Adam(), scanned),
        (Lamb(), nn.Embedding.forward),
    ]:
        ends = []
        for sparse in (True, False):
            table, optim = sparse_table(backend64, START, sparse=sparse), rule.init()
            for x in ([1, 2, 1], [4, 5, 6]):
                grads = (forward(table, Tensor(x, backend64)) ** 2).backward()
                table = optim.step(0.1, table, GradientsParams.from_grads(grads, table))
            ends.append(weight(table))
        np.testing.assert_allclose(*ends, rtol=1e-12)


def test_dense_and_sparse_steps_may_alternate_with_8_bit_state(backend):
    ends = []
    for optim in (Adam().init(), Adam().init(state_dtype="int8")):
        table = sparse_table(backend, START)
        for number, batch in enumerate(BATCHES):
            table = train(with_sparse(table, number % 3 > 0), optim, [batch])
        ends.append(weight(table) - START)
    assert 0 < np.linalg.norm(ends[0] - ends[1]) < 0.03 * np.linalg.norm(ends[0])


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "autocast"])
def test_several_lookups_stay_rows(backend, how):
    def looked_up(table, x):
        return (table(x) * table(x[::-1]) + table(x[:1])).sum()

    def step(model, optim, x):
        loss = (
            ruda.checkpoint(looked_up, model, x) if how == "checkpointed" else looked_up(model, x)
        )
        return optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model))

    own = Autodiff(Autocast(backend.inner)) if how == "autocast" else backend
    step, optim = ruda.compile(step, enabled=how == "compiled"), AdamW(weight_decay=1).init()
    table, twin, plain = sparse_table(own, START), sparse_table(backend, START), optim.optim.init()
    for x in ([1, 2, 1], [4, 5, 6], [7, 7, 7], [0, 1, 4]):
        table = step(table, optim, Tensor(x, own))
        grads = GradientsParams.from_grads(looked_up(twin, Tensor(x, backend)).backward(), twin)
        twin = plain.step(0.1, twin, grads)
    np.testing.assert_allclose(weight(table), weight(twin), rtol=1e-5)
    assert (weight(table)[8:] == START[8:].astype("float32")).all()


def test_a_window_of_rows_is_saved_as_rows_and_resumes_exactly(backend, second_device):
    table, window, expected = sparse_table(backend, START), GradientsAccumulator(), START * 0
    for number, (rows, values) in enumerate(BATCHES[:-1], 1):
        np.add.at(expected, rows, values * number / 21)
        if number == 4:
            saved = stored(window.to_record())
            assert_identical(saved, asyncio.run(window.to_record_async()))
            resumed = GradientsAccumulator().load_record(saved, backend)
        for own in (window, resumed) if number >= 4 else (window,):
            own.accumulate(table, row_gradients(table, rows, values), number)
    assert saved["gradients"][0]["value"].shape == (12, 3)
    assert_identical(resumed.to_record(), window.to_record())
    np.testing.assert_allclose(window.to_record()[table.weight.id] / 21, expected, atol=1e-6)
    parts = MultiGradientsParams([window.mean(), resumed.mean().to_device(second_device, table)])
    new = Sgd(weight_decay=1.0).init().step_multi(0.5, table, parts)
    np.testing.assert_allclose(weight(new)[:12], (START / 2 - expected)[:12], atol=1e-6)
    assert (weight(new)[12:] == weight(table)[12:]).all()


@pytest.mark.parametrize(
    "damage",
    [{"rows": np.array(x)} for x in ([3, 1], [1, 1], [-1, 3], [1, 40], [1], [1.0, 3.0])]
    + [{"height": 3}, {"height": None}, {"value": np.array(1.0)}],
    ids=str,
)
def test_damaged_rows_are_refused(damage):
    table = sparse_table(Autodiff(NumpyBackend()), START)
    tree = row_gradients(table, [1, 3], np.ones((2, 3))).to_record().to_tree()
    tree["gradients"][0] |= damage
    with pytest.raises(RecorderError, match=r"ascending|height"):
        GradientsParams.from_record(tree, NumpyBackend())


@pytest.mark.parametrize("compiled", [False, True])
def test_map_sees_the_whole_table_however_often_a_row_was_looked_up(backend, compiled):
    table = sparse_table(backend, np.ones((8, 1)))
    centered = ruda.compile(lambda grads: grads.map(lambda x: x - x.mean()), enabled=compiled)
    for rows, values in [([1, 2], [7, 1]), ([1, 1, 2, 1], [4, 2, 1, 1])]:
        grads = row_gradients(table, rows, np.array(values)[:, None])
        assert centered(grads).get(table.weight.id).flatten().tolist() == [0, 6, 0, 0, 0, 0, 0, 0]
        assert np.flatnonzero((grads * np.inf).get(table.weight.id)).tolist() == [1, 2]


@pytest.mark.parametrize("rule", [ScheduleFreeAdamW(), Lookahead(Sgd())], ids=["average", "sync"])
def test_a_rule_that_needs_every_step_of_a_row_says_so_once(backend, rule):
    with pytest.warns(UserWarning, match="weight is a sparse embedding.*another rule") as caught:
        train(sparse_table(backend, START), rule.init())
    assert len(caught) == 1


def test_a_subclass_keeps_its_own_fields_by_the_names_of_the_settings(backend):
    class Own(nn.Embedding):
        def __init__(self):
            self.padding_idx = 1
            super().__init__(3, 1, backend=backend)
            self.sparse = "of no account"

    layer = Own()
    assert (layer.padding_idx, layer.sparse) == (1, "of no account")
    assert row_gradients(layer, [1], [[2.0]]).to_record().to_tree()["gradients"][0]["value"][1] == 2


def test_a_guard_sees_rows(backend):
    table = sparse_table(backend, START)
    model, grads = Holder(table=table), row_gradients(table, [3], [[np.inf, 0, 0]])
    with pytest.raises(NonFiniteError, match=r"table\.weight"):
        model = Adam().init(non_finite="raise").step(0.1, model, grads)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_donating_step_allocates_nothing_of_the_tables_size(kernels, compiled):
    backend = Autodiff(NumpyBackend())

    def step(model, optim, x):
        return optim.step(0.1, model, GradientsParams.from_grads(model(x).backward(), model))

    table, step = (
        nn.Embedding(500_000, 4, sparse=True, backend=backend),
        ruda.compile(step, enabled=compiled),
    )
    optim = Adam().init(donate=True, grad_clipping=GradientClipping.global_norm(1.0))
    address = weight(table).ctypes.data
    try:
        for number in range(6):
            if number == 3:
                tracemalloc.start()
            table = step(table, optim, Tensor([number, 499_999], backend))
            assert weight(table).ctypes.data == address
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
