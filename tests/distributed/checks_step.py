"""`replicate`, and the loop of one process on several."""

import numpy as np
from pytest import approx, raises

import ruda
from ruda import Distribution, Module, Param, Tensor, nn
from ruda.distributed import CollectiveError, replicate
from ruda.optim import (
    LBFGS,
    AdamW,
    GradientClipping,
    GradientsAccumulator,
    GradientsParams,
    LossScaler,
    MultiGradientsParams,
    NonFiniteError,
    Sgd,
    StepLr,
)
from tests.distributed.helpers import (
    BACKEND,
    Weights,
    assert_equal_on_all,
    assert_replica_of,
    backward,
    bits,
    counted,
    gradients,
    network,
    samples,
    share,
)


def draw():
    return Tensor.random(4, Distribution.Default, BACKEND)


class Everything(Module):
    def __init__(self):
        self.linear = nn.Linear(4, 4, backend=BACKEND)
        self.tied, self.frozen = self.linear.weight, Param(draw()).no_grad()
        self.state, self.constant = ruda.RunningState(draw()), draw()
        self.indices = Param((draw() * 99).astype("int64"))


def check_replicate(collective, folder):
    ruda.seed(collective.rank)
    own = Everything()
    before, stream = bits(own), ruda.random_state()
    model = replicate(own, collective)
    assert bits(model) == collective.all_gather_object(before)[0] and bits(own) == before
    ids = [*ruda.module.list_param_ids(model), model.state.id]
    assert_equal_on_all(collective, (ids, model.constant.tolist(), ruda.random_state()["seed"]))
    assert model.tied is model.linear.weight and not model.frozen.is_trainable
    assert model.tied.value.is_require_grad and not own.tied.is_distributed
    assert model.valid().train().load_record(own.into_record()).tied.is_distributed
    assert (ruda.random_state() == stream) == (collective.rank == 0)
    draws = [draw().numpy().tobytes() for _ in range(1 + collective.rank)]
    model = replicate(model, collective)
    draws = collective.all_gather_object([*draws, draw().numpy().tobytes()])
    assert len({x for part in draws for x in part}) == sum(map(len, draws))


def check_replicate_refuses_models_that_differ(collective, folder):
    with raises(CollectiveError, match=r"b is a Param of float64 \(1,\) on rank 0, but .*\(2,\)"):
        _ = replicate(Weights(a=0, b=[0] * (1 + collective.rank)), collective)
    with raises(CollectiveError, match="b is absent on rank 0"):
        _ = replicate(Weights(a=0, b=0) if collective.rank else Weights(a=0), collective)


def check_weights_equal_those_of_one_process(collective, folder):
    def train_step(model, optim, x, y):
        return optim.step(0.05, model, backward(model, x, y))

    def train(model, step, cut, **options):
        optim = AdamW().init(grad_clipping=GradientClipping.global_norm(0.5), **options)
        for number in range(5):
            model = step(model, optim, *(Tensor(x, BACKEND) for x in cut(*samples(6, number))))
        return model

    reference, compiled = train(network(), train_step, lambda *x: x), ruda.compile(train_step)
    start = replicate(network(collective.rank), collective)
    for step in (train_step, compiled):
        for sharded in (False, True):
            model = train(start, step, lambda *x: share(collective, *x), sharded=sharded)
            assert_replica_of(collective, model, reference)
            assert all(param.is_distributed for _, param in model.named_params())
    assert bits(start) == bits(network()) and compiled.traces == 2


def check_collective_calls_in_a_compiled_function(collective, folder):
    @ruda.compile
    def step(model, optim, x):
        loss = (model.w.value * x).sum()
        grads = GradientsParams.from_grads(loss.backward(), model)
        grads.all_reduce(collective, "sum")
        collective.barrier()
        others = collective.all_gather(x).sum() - collective.broadcast(x, 1)
        return optim.step(1.0, model, grads), collective.all_reduce(x, "mean") * 2, others

    model, optim, size = replicate(Weights(w=0), collective), Sgd().init(), collective.size
    for number in (1, 2, 3):
        model, mean, others = step(model, optim, Tensor(float(number * collective.rank), BACKEND))
        assert (mean.item(), others.item()) == (number * (size - 1), number * sum(range(2, size)))
    assert (model.w.value.item(), step.traces) == (-6 * sum(range(size)), 1)


def check_weighted_means(collective, folder):
    """One token with gradient 1 and three with mean gradient 3. A third rank has nothing."""
    model, window = replicate(Weights(w=0), collective), GradientsAccumulator()
    value, weight = [(1, 1), (3, 3), (np.nan, 0)][collective.rank]
    window.accumulate(model, gradients(model, w=value), weight)
    assert Sgd().init().step(1.0, model, window.mean()).w.value.item() == -2.5
    window.accumulate(model, gradients(model, w=value), weight)
    assert window.mean().all_reduce(collective, "mean").get(model.w.id).item() == 2.5
    assert Sgd().init().step(1.0, model, window.mean()).w.value.item() == 0


def check_uneven_windows_stay_local_until_the_step(collective, folder):
    model, reference = replicate(network(), collective), network()
    optim, alone, window = AdamW().init(), AdamW().init(), GradientsAccumulator()
    sent = counted(collective, "all_reduce")
    for number, count in enumerate([11, 1, 7]):
        x, y = samples(count, number)
        reference = alone.step(0.05, reference, backward(reference, x, y))
        x, y = share(collective, x, y)
        for at in range(0, len(x), 2):
            part = x[at : at + 2], y[at : at + 2]
            window.accumulate(model, backward(model, *part), len(part[0]))
        assert len(sent) == number
        model = optim.step(0.05, model, window.mean())
    assert_replica_of(collective, model, reference)


def check_nothing_is_reduced_twice(collective, folder):
    model, window = replicate(Weights(w=0), collective), GradientsAccumulator()
    sent, optim = counted(collective, "all_reduce"), Sgd().init()
    model = optim.step(1.0, model, gradients(model, w=1).all_reduce(collective, "sum"))
    window.accumulate(model, gradients(model, w=1).all_reduce(collective, "sum"))
    model = optim.step(1.0, model, window.mean())
    assert (model.w.value.item(), len(sent)) == (-2 * collective.size, 2)


def check_the_new_weights_take_the_memory_of_the_reduced_gradient(collective, folder):
    model, addresses = replicate(Weights(w=np.zeros((301, 401))), collective), []

    def all_reduce(*args, original=collective.all_reduce):
        result = original(*args)
        addresses.append(result.numpy().ctypes.data)
        return result

    collective.all_reduce = all_reduce
    model = Sgd().init().step(1.0, model, gradients(model, w=np.ones((301, 401))))
    assert addresses == [model.w.value.numpy().ctypes.data]


def check_lbfgs_with_a_closure_that_reduces(collective, folder):
    def closure(model):
        x, y = (Tensor(x, BACKEND) for x in share(collective, *samples(6)))
        loss = nn.mse_loss(model(x), y)
        grads = GradientsParams.from_grads(loss.backward(), model)
        return collective.all_reduce(loss, "mean"), grads.all_reduce(collective, "mean")

    x, y = (Tensor(x, BACKEND) for x in samples(6))
    reference, _ = LBFGS(max_iter=3).step(0.5, network(), lambda model: nn.mse_loss(model(x), y))
    model, _ = LBFGS(max_iter=3).step(0.5, replicate(network(), collective), closure)
    assert_replica_of(collective, model, reference)


def check_missing_and_unmarked_gradients_in_a_step(collective, folder):
    model = replicate(Weights(a=0, b=0, c=1, own=0), collective)
    model = model.replace(own=model.own.set_distributed(None))
    held = [{"a": 2}, {"a": 4, "b": 6}, {}][collective.rank] | {"own": collective.rank}
    parts = MultiGradientsParams([gradients(model, **held), GradientsParams()])
    new = Sgd(weight_decay=0.5).init().step_multi(1.0, model, parts)
    mean = -6 / collective.size
    assert [p.value.item() for _, p in new.named_params()] == [mean, mean, 1, -collective.rank]
    with raises(ValueError, match="own is not replicated"):
        new = Sgd().init(non_finite="skip").step(1.0, model, gradients(model, **held))


def check_ranks_that_would_drift_apart_raise(collective, folder):
    model, optim = replicate(Weights(w=0), collective), Sgd().init()
    with raises(CollectiveError, match=r"the rate is 1\.0 on rank 0, but 2\.0 on rank 1"):
        model = optim.step(1.0 + collective.rank, model, gradients(model, w=1))
    model = model.clone()
    with raises(CollectiveError, match="replicate again"):
        model = optim.step(1.0, model, gradients(model, w=1))


def check_guards_give_one_verdict(collective, folder):
    model, scaler = replicate(Weights(w=0), collective), LossScaler(4)
    bad = np.inf if collective.rank == 1 else 1
    with raises(NonFiniteError, match="w"):
        model = Sgd().init(non_finite="raise").step(1.0, model, gradients(model, w=bad))
    optim, lr = Sgd().init(loss_scaler=scaler, sharded=True), StepLr(0.1, 1)
    model = optim.step(lr, model, gradients(model, w=bad))
    assert optim.last_step.skipped and scaler.loss_scale == 2
    model = optim.step(lr, model, gradients(model, w=2))
    assert model.w.value.item() == approx(-0.1)


def check_running_statistics_are_those_of_the_first_rank_with_data(collective, folder):
    model, optim = replicate(nn.BatchNorm(2, backend=BACKEND), collective), Sgd().init()
    window, kept = GradientsAccumulator(), model
    x = np.array([[0.0, 0.0], [2.0, 4.0]]) * (collective.rank + 1)
    for leader, expected in [(0, [0.1, 0.2]), (1, [0.29, 0.58])]:
        if collective.rank >= leader:
            window.accumulate(model, backward(model, x, x), 2)
        model = optim.step(0.1, model, window.mean())
        assert model.running_mean.value.tolist() == approx(expected)
        assert_equal_on_all(collective, bits(model))
    assert kept.running_mean.value.tolist() == [0, 0]
