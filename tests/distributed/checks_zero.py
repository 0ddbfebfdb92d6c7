"""ZeRO stages 2 and 3, and sparse gradients, give the weights of one process."""

import copy
import gc
import os
import tracemalloc

import numpy as np
from pytest import MonkeyPatch, approx, raises

import ruda
from ruda import Autocast, Autodiff, Module, NumpyBackend, Param, Tensor, nn
from ruda.distributed import CollectiveError, replicate, shard
from ruda.kernel.cpu import buffers
from ruda.module import ModuleMapper
from ruda.optim import (
    LBFGS,
    Adam,
    AdamW,
    CosineLr,
    ExponentialMovingAverage,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    Lamb,
    Lookahead,
    Muon,
    NonFiniteError,
    ParamGroup,
    ScheduleFreeAdamW,
    Sgd,
)
from ruda.tensor.random import Stream, using
from tests.distributed.helpers import (
    BACKEND,
    Weights,
    assert_replica_of,
    backward,
    bits,
    gradients,
    samples,
    share,
)
from tests.optim.helpers import descend, row_gradients, sparse_table, with_sparse
from tests.optim.test_own_rules import DividesByRows


class Wide(Module):
    """Its tensors are cut unevenly, lie on one rank, or are tied, and one is frozen."""

    def __init__(self, backend):
        self.first, self.norm = (
            nn.Linear(5, 131, backend=backend),
            nn.LayerNorm(131, backend=backend),
        )
        self.twice = self.again = nn.Linear(131, 131, backend=backend)
        self.gain = Param(Tensor(np.linspace(0.5, 1, 131), backend)).no_grad()
        self.last = nn.Linear(5, 1, backend=backend)

    def forward(self, x):
        hidden = self.again(self.twice(self.norm(self.first(x))).tanh() * self.gain.value)
        return self.last(hidden.tanh() @ self.first.weight.value.T)


def wide(backend=BACKEND):
    with using(Stream(0)):
        return Wide(backend)


def in_stage(stage, model, collective):
    """The model, and the options of its optimizer."""
    return (shard if stage == 3 else replicate)(model, collective), {"sharded": stage % 3}


def one_step(model, optim, x, y):
    return optim.step(0.01, model, backward(model, x, y))


def train(model, optim, steps, collective=None, step=one_step):
    for number in steps:
        batch = share(collective, *samples(6, number)) if collective else samples(6, number)
        model = step(model, optim, *(Tensor(x, BACKEND) for x in batch))
    return model


def with_tensor_rules(**options):
    groups = [ParamGroup("twice.weight", Muon()), ParamGroup("last", Lookahead(Lamb(), 2))]
    return AdamW().init(groups=groups, grad_clipping=GradientClipping.norm(0.1), **options)


def with_every_option(**options):
    groups = [ParamGroup(lambda _, x: x.value.ndim == 1, Sgd(), schedule=CosineLr(0.1, 9))]
    groups.append(ParamGroup("last", DividesByRows()))
    clipping = GradientClipping.global_norm(0.1)
    return ScheduleFreeAdamW().init(
        groups=groups, grad_clipping=clipping, non_finite="skip", **options
    )


def with_8_bits(**options):
    return Lookahead(Adam(), 2).init(state_dtype="int8", donate=True, report_norm=True, **options)


OPTIMIZERS = with_tensor_rules, with_every_option, with_8_bits


def check_reduce_scatter(collective, folder):
    rank, size = collective.rank, collective.size
    for shape in [(), (0, 2), (5, 7)]:
        rows = np.random.default_rng(0).normal(size=(size, size, *shape))
        mine = Tensor(rows[rank], BACKEND)
        for op, function in (("sum", np.sum), ("mean", np.mean)):
            for call in (collective.reduce_scatter, ruda.compile(collective.reduce_scatter)):
                np.testing.assert_allclose(call(mine, op), function(rows, 0)[rank], atol=1e-15)
    counts = collective.reduce_scatter(Tensor.arange(size, BACKEND), "sum")
    assert (counts.item(), counts.dtype, counts.shape) == (rank * size, "int64", ())
    with raises(ValueError, match="one row for each"):
        collective.reduce_scatter(Tensor.zeros(4 * size, BACKEND), "sum")
    with raises(CollectiveError, match="must be alike"):
        collective.reduce_scatter(Tensor.zeros((size, rank + 1), BACKEND), "sum")


def check_stages_2_and_3_give_the_weights_of_one_process(collective, folder):
    for make in OPTIMIZERS:
        alone = train(wide(), plain := make(), range(3))
        for stage in (2, 3):
            model, options = in_stage(stage, wide(), collective)
            step = ruda.compile(one_step, enabled=make is with_every_option)
            model = train(model, optim := make(**options), range(3), collective, step)
            assert_replica_of(collective, model, alone)
            assert_replica_of(collective, optim.eval_module(model), plain.eval_module(alone))
            assert optim.last_step.grad_norm == approx(plain.last_step.grad_norm, rel=1e-10)
            own, expected = optim.state(model.twice.weight), plain.state(alone.twice.weight)
            for name in expected:
                np.testing.assert_allclose(own[name], expected[name], rtol=0, atol=1e-10)
            # A whole record goes on in one process.
            twin = wide().load_record(model.into_record())
            twin = train(twin, make().load_record(optim.to_record(), twin), [3])
            assert_replica_of(collective, train(model, optim, [3], collective, step), twin)


def check_sharded_windows_averages_and_gradients(collective, folder):
    outcomes = []
    for stage in (0, 2, 3):
        model, options = in_stage(stage, wide(), collective) if stage else (wide(), {})
        average, window = ExponentialMovingAverage(model, 0.5), GradientsAccumulator()
        optim = Adam().init(average=average, **options)
        for number in range(4):
            batch = share(collective, *samples(6, number)) if stage else samples(6, number)
            grads = backward(model, *batch)
            grads = grads.all_reduce(collective, "mean") if stage else grads
            mixed = (grads / grads.norm() + grads.map(lambda x: x - x.mean(0) + 1)) * 0.1
            seen = grads.get(model.first.weight.id).numpy()
            window.accumulate(model, mixed, number + 1)
            if number % 2:
                model = optim.step(0.01, model, window.mean())
            else:
                window = GradientsAccumulator().load_record(window.to_record(), BACKEND)
        outcomes.append((model, average.model(), seen))
    for model, averaged, seen in outcomes[1:]:
        assert_replica_of(collective, model, outcomes[0][0])
        assert_replica_of(collective, averaged, outcomes[0][1])
        np.testing.assert_allclose(seen, outcomes[0][2], rtol=0, atol=1e-10)


class Everything(Module):
    """Uses its weights in each way that ruda has."""

    def __init__(self):
        self.table = nn.Embedding(40, 16, padding_idx=0, backend=BACKEND)
        self.encoder = nn.TransformerEncoder(16, 40, 2, 1, dropout=0.0, backend=BACKEND)
        self.lstm = nn.Lstm(16, 16, backend=BACKEND)
        self.conv = nn.Conv1d(16, 16, 3, padding=1, backend=BACKEND)
        self.start, self.turn = (Param(Tensor(np.eye(16)[:n] / 2, BACKEND)) for n in (1, 16))

    def forward(self, tokens):
        x = ruda.checkpoint(self.encoder, self.table(tokens))
        x = self.conv(self.lstm(x)[0].swapaxes(1, 2)).moveaxis(2, 0)
        start = self.start.value.broadcast_to(x.shape[1:])
        x, _ = ruda.scan(lambda c, x: ((c + x) @ (self.turn.value * 2).T, None), start, x)
        return scaled(x, self.start.value) @ self.table.weight.value[1:].T


@ruda.custom_gradient
def scaled(x, gain):
    return x * (gain + 1), lambda grad: (grad * (gain + 1), grad * x)


def check_every_use_of_a_sharded_weight(collective, folder):
    def step(model, optim, tokens):
        loss = (model(tokens) ** 2).mean()
        return optim.step(0.01, model, GradientsParams.from_grads(loss.backward(), model))

    def run(model, tokens, step):
        optim = Sgd(momentum=0.5).init()
        for _ in range(3):
            model = step(model, optim, Tensor(tokens, BACKEND))
        return model

    with using(Stream(0)):
        start = Everything()
    tokens = np.random.default_rng(0).integers(40, size=(6, 4))
    alone = run(start, tokens, step)
    for function in (step, ruda.compile(step)):
        model = run(shard(start, collective), *share(collective, tokens), function)
        assert_replica_of(collective, model, alone)
    np.testing.assert_allclose(
        model.valid()(Tensor(tokens, BACKEND.inner)), alone(Tensor(tokens, BACKEND)), atol=1e-10
    )


def check_a_sharded_recurrent_layer_on_sequences_of_other_lengths(collective, folder):
    def loss(model, rank):
        x = np.random.default_rng(rank).normal(size=(2, 1 + 2 * rank, 3))
        return (model(Tensor(x, BACKEND))[0] ** 2).sum()

    with using(Stream(0)):
        plain = nn.Gru(3, 20, backend=BACKEND)
        layers = [plain, plain.map(nn.Lora(2))]
    for alone in layers:
        model = shard(alone, collective)
        total = sum(loss(alone, rank) for rank in range(collective.size)) / collective.size
        ends = [
            descend(Sgd().init(), 0.1, *x)
            for x in ((model, loss(model, collective.rank)), (alone, total))
        ]
        assert_replica_of(collective, *ends)


def check_a_sharded_module_is_still_a_module(collective, folder):
    alone, x = wide(), Tensor(samples(3)[0], BACKEND)
    model = shard(alone, collective)
    if collective.rank == 0:  # none of this needs the others
        assert (repr(model), model.num_params()) == (repr(alone), alone.num_params())
        assert model.twice.weight.value.T.shape == (131, 131)

    class Halve(ModuleMapper):
        def map_float(self, param):
            return param.map(lambda value: value / 2)

    def with_adapters(model):
        with using(Stream(1)):
            return model.map(nn.Lora(2, targets="last")).map(nn.MergeLora())

    changes = [Module.clone, Module.no_grad, lambda m: m.valid().train(), lambda m: m.map(Halve())]
    changes += [lambda m: m.fork(Autodiff(NumpyBackend(1, "float64"))).to_device(BACKEND)]
    changes += [lambda m: m.with_values({m.gain.id: m.gain.value * 2}), with_adapters]
    changes += [lambda m: m.load_record(wide().map(Halve()).into_record())]
    for change in changes:
        assert bits(change(model)) == bits(change(alone))
        assert change(model)(x).tolist() == change(alone)(x).tolist()
    assert model.valid()(x).tolist() == alone(x).tolist()  # as a teacher, with a taped input
    assert copy.copy(model.gain).value.tolist() == alone.gain.value.tolist()
    own = Tensor.full((131, 131), collective.rank, BACKEND)  # each rank computes with its own
    assert (
        model.with_values({model.twice.weight.id: own}).twice.weight.value.tolist() == own.tolist()
    )
    whole = replicate(model, collective)
    if collective.rank == 0:
        assert bits(whole) == bits(alone)

    def closure(model):
        loss = (model(x) ** 2).mean()
        return loss, GradientsParams.from_grads(loss.backward(), model)

    assert_replica_of(
        collective, *(LBFGS(max_iter=2).step(0.1, m, closure)[0] for m in (model, alone))
    )


def check_sharded_half_precision(collective, folder):
    """Every rank has the same batch, so that only the pieces differ from one process."""
    for backend in (Autodiff(NumpyBackend(0, "bfloat16")), Autodiff(Autocast(NumpyBackend()))):
        ends = []
        for model in (wide(backend), shard(wide(backend), collective)):
            optim, batch = Sgd(momentum=0.5).init(), [Tensor(x, backend) for x in samples(6)]
            for _ in range(3):
                model = one_step(model, optim, *batch)
            ends.append(model.twice.weight.value.numpy().astype(float))
        moved = np.abs(ends[0] - wide(backend).twice.weight.value.numpy().astype(float)).max()
        assert np.abs(ends[0] - ends[1]).max() <= moved / 4 and moved > 1e-3


def check_what_a_sharded_model_refuses(collective, folder):
    model = shard(Weights(a=np.ones(600), b=np.ones(600)), collective)
    with raises(CollectiveError, match=r"is a \(\w+\) on rank 0, but b \(\w+\) on rank 1"):
        _ = (model.b if collective.rank else model.a).value * 2
    other = shard(Weights(a=np.ones(600)), collective)
    with raises(CollectiveError, match="in the same order"):
        _ = (other if collective.rank else model).a.value * 2
    window, grads = GradientsAccumulator(), gradients(model, a=np.ones(600))
    with raises(CollectiveError, match="Multiply each rank's loss"):
        window.accumulate(model, grads, collective.rank + 1)
    assert (window.count, len(grads)) == (0, 1)
    with raises(ValueError, match="from_grads"):
        model.a.value.grad(model.a.value.sum().backward())
    with raises(NonFiniteError, match="gradients in b"):
        bad = gradients(
            model, a=np.ones(600), b=np.r_[np.ones(599), np.nan if collective.rank else 1]
        )
        model = Adam().init(non_finite="raise").step(0.1, model, bad)
    with raises((ValueError, CollectiveError), match="a: Muon updates matrices"):
        model = Muon().init().step(0.1, model, grads)
    with raises(ValueError, match="is a sparse embedding"):
        model = shard(sparse_table(BACKEND, np.ones((4, 2))), collective)
    table = replicate(sparse_table(BACKEND, np.ones((4, 2))), collective)
    grads = row_gradients(table, [1], [[1, 1]]) if collective.rank else GradientsParams()
    with raises(ValueError, match="a second optimizer that is not sharded"):
        model = Adam().init(sharded=True).step(0.1, table, grads)


def check_rows_are_reduced_as_rows(collective, folder):
    """The ranks have different numbers of rows, and the last has no gradient in the second step."""
    random, size = np.random.default_rng(0), collective.size
    start = random.normal(size=(30, 2))
    table, alone = replicate(sparse_table(BACKEND, start), collective), sparse_table(BACKEND, start)
    optim, plain = (
        AdamW(weight_decay=1).init(grad_clipping=GradientClipping.norm(1)) for _ in "ab"
    )
    for number in range(4):
        counts = [0 if (number, rank) == (1, size - 1) else 2 + 3 * rank for rank in range(size)]
        batches = [(random.integers(20, size=n), random.normal(size=(n, 2))) for n in counts]
        window = GradientsAccumulator()
        if count := counts[collective.rank]:
            window.accumulate(table, row_gradients(table, *batches[collective.rank]), count)
        grads = window.mean() if number < 3 else window.grads().all_reduce(collective, "sum")
        table = optim.step(0.1, table, grads)
        for batch, count in zip(batches, counts):
            window.accumulate(alone, row_gradients(alone, *batch), count)
        alone = plain.step(0.1, alone, window.mean() if number < 3 else window.grads())
    assert_replica_of(collective, table, alone)
    assert (table.weight.value.numpy()[20:] == start[20:]).all()
    mixed = row_gradients(with_sparse(table, bool(collective.rank)), [3], [[1, 2]])
    assert mixed.all_reduce(collective, "sum").get(table.weight.id)[3].tolist() == [size, 2 * size]


def traced_bytes():
    gc.collect()
    buffers.give_back()
    return tracemalloc.get_traced_memory()[0]


def check_the_memory_of_a_rank_falls_with_the_stage(collective, folder):
    """In units of the weights: what stays between steps, and the most during one."""
    backend, ranks = Autodiff(NumpyBackend()), collective.size
    # Without kernels, NumPy computes the whole update into new arrays before it writes.
    has_kernels = os.environ.get("RUDA_JIT") != "0"

    def step(model, optim, x):
        return optim.step(0.1, model, GradientsParams.from_grads(model(x).backward(), model))

    def measured(stage, step):
        tracemalloc.start()
        model = nn.Sequential(*(nn.Linear(384, 384, backend=backend) for _ in range(24)))
        (model, options), unit = in_stage(stage, model, collective), 4 * model.num_params()
        optim, x = Adam().init(**options), Tensor.ones((2, 384), backend)
        model = step(step(model, optim, x), optim, x)
        traced_bytes()
        tracemalloc.reset_peak()
        model = step(model, optim, x)
        peak, stays = tracemalloc.get_traced_memory()[1], traced_bytes()
        tracemalloc.stop()
        return stays / unit, peak / unit

    with MonkeyPatch.context() as patch:  # the pool's spare blocks would count too
        patch.setattr(buffers, "_lease", lambda kinds, count, shape, dtype: np.empty(shape, dtype))
        buffers.allocator.cache_clear()
        measured(3, step)  # which compiles the kernels
        for stage, stays, peak in [(2, 1 + 2 / ranks, 2 + 3 / ranks), (3, 3 / ranks, 4 / ranks)]:
            found = measured(stage, step)
            assert found[0] < stays + 0.15, (stage, found)
            assert found[1] < peak + 0.35 or not has_kernels, (stage, found)
        found = measured(3, ruda.compile(step))
        assert found[1] - found[0] < 1 / ranks + 0.35 or not has_kernels, found
    buffers.allocator.cache_clear()


def check_a_collective_without_reduce_scatter(collective, folder):
    class Own:
        """Written against the protocol as it was released."""

        def __getattr__(self, name):
            if name == "reduce_scatter":
                raise AttributeError(name)
            return getattr(collective, name)

    for stage in (2, 3):
        model, options = in_stage(stage, wide(), Own())
        model = train(model, Adam().init(**options), range(2), collective)
        assert_replica_of(collective, model, train(wide(), Adam().init(), range(2)))
    with raises(CollectiveError, match="in the same order"):
        _ = (model.norm.gamma if collective.rank else model.norm.beta).value * 2
