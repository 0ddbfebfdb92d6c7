"""Sharded optimizer state."""

import copy

import numpy as np
from pytest import raises

from ruda import Autodiff, NumpyBackend
from ruda.distributed import CollectiveError, replicate
from ruda.optim import (
    Adam,
    AdamW,
    ExponentialMovingAverage,
    GradientClipping,
    Lamb,
    Muon,
    ParamGroup,
    Sgd,
)
from ruda.optim.base import tensors_in
from ruda.record import MsgpackRecorder
from tests.distributed.helpers import (
    Weights,
    assert_equal_on_all,
    assert_replica_of,
    backward,
    bits,
    gradients,
    network,
    samples,
    share,
)
from tests.optim.test_own_rules import DecaysMatrices, Noisy


def mixed(**options):
    groups = [ParamGroup("*.weight", Muon()), ParamGroup("last", Lamb())]
    return AdamW().init(groups=groups, grad_clipping=GradientClipping.norm(0.1), **options)


def train(model, optim, steps, collective=None):
    for number in steps:
        batch = share(collective, *samples(6, number)) if collective else samples(6, number)
        model = optim.step(0.05, model, backward(model, *batch))
    return model


def state_bits(optim):
    """By path, since ids differ between two models."""
    return {x.path: MsgpackRecorder().dumps(x.to_tree()) for x in optim.to_record().values()}


def held(optim):
    states = optim._states
    live = [(x.state, x.master) for x in (*states.live.values(), *states.waiting.values())]
    return sum(tensor.size for tensor in tensors_in(live))


def check_sharding_changes_no_bit(collective, folder):
    start = replicate(network(), collective)
    for make in (Adam().init, Sgd().init, mixed):
        whole, sharded = make(), make(sharded=True)
        model = train(start, sharded, range(4), collective)
        assert bits(model) == bits(train(start, whole, range(4), collective))
        assert state_bits(sharded) == state_bits(whole)
        assert_replica_of(collective, model, train(network(), make(), range(4)))


def check_each_rank_holds_its_share(collective, folder):
    """Also where one tensor is most of the model, and again after a load."""
    lopsided = {"large": np.ones((401, 401)), "small": np.ones(7)}
    even = {f"w{number}": np.ones((4, 5)) for number in range(6)}
    for rule, values in [(Adam(), lopsided), (Muon(), even)]:
        model = replicate(Weights(**values), collective)
        whole, sharded = rule.init(), rule.init(sharded=True)
        for _ in range(2):
            results = [x.step(0.1, model, gradients(model, **values)) for x in (whole, sharded)]
            assert bits(results[0]) == bits(results[1])
            shares = collective.all_gather_object(held(sharded))
            # A piece of each of Adam's two buffers for each tensor ends on a block of 256.
            assert (
                sum(shares) == held(whole)
                and max(shares) <= held(whole) / collective.size + 4 * 256
            )
            sharded.load_record(sharded.to_record(), model)


def check_a_sharded_record_loads_anywhere(collective, folder):
    recorder, start = MsgpackRecorder(), replicate(network(), collective)
    for make in (Adam().init, mixed):
        optim = make(sharded=True)
        middle = train(start, optim, range(2), collective)
        record, twin = optim.to_record(), copy.deepcopy(optim)
        end, saved = train(middle, optim, range(2, 4), collective), recorder.dumps(record)
        assert_equal_on_all(collective, saved)
        loaded = make(sharded=True).load_record(recorder.loads(saved))
        for resumed in (twin, loaded, make().load_record(record, middle)):
            assert bits(train(middle, resumed, range(2, 4), collective)) == bits(end)
        alone = network().load_record(middle.into_record())
        alone = train(alone, make(sharded=True).load_record(record, alone), range(2, 4))
        assert_replica_of(collective, end, alone)


def check_sharded_state_follows_changes(collective, folder):
    """Master copies, a gradient that comes late, freezing, a move and new clipping."""
    outcomes = []
    for sharded in (False, True):
        model = replicate(Weights(dtype="float16", a=np.ones(5), b=1), collective)
        optim = Adam().init(sharded=sharded)
        a = np.arange(5.0) + collective.rank
        model = optim.step(1e-4, model, gradients(model, a=a))
        model = optim.step(1e-4, model.no_grad("a"), gradients(model, b=1))
        model = model.require_grad().to_device(Autodiff(NumpyBackend(1)))
        optim.with_grad_clipping(GradientClipping.value(2))
        for _ in range(4):
            model = optim.step(1e-4, model, gradients(model, a=a, b=1))
        outcomes.append((bits(model), state_bits(optim)))
    assert outcomes[0] == outcomes[1] and model.b.value.item() < 1


def check_sharding_errors_reach_every_rank(collective, folder):
    model, optim = replicate(Weights(a=[1, 2]), collective), Adam().init(sharded=True)
    with raises((ValueError, CollectiveError), match="a: Muon updates matrices"):
        model = Muon().init(sharded=True).step(0.1, model, gradients(model, a=[1, 1]))
    model = optim.step(0.1, model, gradients(model, a=[1, 1]))
    with raises(CollectiveError, match="same calls"):
        _ = optim.step(0.1, model, gradients(model)) if collective.rank else optim.to_record()
    with raises(CollectiveError, match="sharded is"):
        model = Adam().init(sharded=not collective.rank).step(0.1, model, gradients(model))
    model = model.replace(a=model.a.set_distributed(None))
    with raises(ValueError, match="not replicated on the same ranks"):
        model = optim.step(0.1, model, gradients(model, a=[1, 1]))


def check_a_rule_sees_whole_shapes_and_its_noise_is_the_same_on_all_ranks(collective, folder):
    values = {"matrix": np.ones((5, 3)), "vector": np.ones(4)}
    for sharded in (False, True):
        model = replicate(Weights(**values), collective)
        new = DecaysMatrices().init(sharded=sharded).step(0.25, model, gradients(model, **values))
        assert (set(new.matrix.value.numpy().flat), new.vector.value.tolist()) == (
            {0.25},
            [0.75] * 4,
        )
        optim, seen = Noisy().init(sharded=sharded), set()
        for _ in range(2):
            new = optim.step(0.0, model, gradients(model, **values))
            assert_equal_on_all(collective, (bits(new), state_bits(optim)))
            seen.update(new.vector.value.tolist())
        assert len(seen) == 8


def check_a_sharded_step_checks_everything_before_it_writes(collective, folder):
    class Clamped(Weights):
        def map(self, mapper):
            new = super().map(mapper)
            return new.replace(a=new.a.map(lambda value: value.clip(max=2.0)))

    other = ExponentialMovingAverage(Weights(b=[1]))
    for kind, average, message in (
        (Weights, other, "moving average"),
        (Clamped, None, "after the"),
    ):
        model, optim = kind(a=[1, 3]), Adam().init(sharded=True, average=average)
        model = replicate(model, collective)
        grads = gradients(model, a=[1, 1])
        with raises(ValueError, match=message):
            model = optim.step(0.1, model, grads)
        assert (len(grads), len(optim.to_record())) == (1, 0)
