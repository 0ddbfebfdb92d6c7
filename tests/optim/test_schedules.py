import numpy as np
import pytest

from ruda.optim import (
    ComposedLr,
    ConstantLr,
    CosineLr,
    ExponentialLr,
    LinearLr,
    LrScheduler,
    NoamLr,
    OneCycleLr,
    PlateauLr,
    SequentialLr,
    StepLr,
)
from ruda.record import RecorderError
from tests.optim.helpers import stored
from tests.oracles import recorded
from tests.recording import optional

torch = optional("torch")
ONE_CYCLE = {"pct_start": 0.45, "div_factor": 4.0, "final_div_factor": 9.0}
LINEAR_CYCLE = {"anneal_strategy": "linear", **ONE_CYCLE}
# Each with its twin, given PyTorch's module of schedules and an optimizer whose rate is 0.5.
TWINS = {
    "constant": (lambda: ConstantLr(0.5), lambda s, o: s.ConstantLR(o, 1.0)),
    "linear": (lambda: LinearLr(0.05, 0.4, 7), lambda s, o: s.LinearLR(o, 0.1, 0.8, 7)),
    "cosine": (lambda: CosineLr(0.5, 19, 0.1), lambda s, o: s.CosineAnnealingLR(o, 19, 0.1)),
    "exponential": (lambda: ExponentialLr(0.5, 0.9), lambda s, o: s.ExponentialLR(o, 0.9)),
    "step": (lambda: StepLr(0.5, 3), lambda s, o: s.StepLR(o, 3)),
    "noam": (
        lambda: NoamLr(0.5, 6, 16),
        lambda s, o: s.LambdaLR(o, lambda k: min((k + 1) ** -0.5, (k + 1) * 6**-1.5) / 4),
    ),
    "one cycle": (lambda: OneCycleLr(0.5, 20), lambda s, o: s.OneCycleLR(o, 0.5, 20)),
    "linear cycle": (
        lambda: OneCycleLr(0.5, 20, **LINEAR_CYCLE),
        lambda s, o: s.OneCycleLR(o, 0.5, 20, **LINEAR_CYCLE),
    ),
    "composed": (
        lambda: ComposedLr([StepLr(1.0, 4, 0.5), ExponentialLr(1.0, 0.9), 0.5]),
        lambda s, o: s.ChainedScheduler([s.StepLR(o, 4, 0.5), s.ExponentialLR(o, 0.9)]),
    ),
    "sequential": (
        lambda: SequentialLr([0.5, StepLr(0.5, 2), ExponentialLr(0.5, 0.9)], [3, 9]),
        lambda s, o: s.SequentialLR(
            o, [s.ConstantLR(o, 1.0), s.StepLR(o, 2), s.ExponentialLR(o, 0.9)], [3, 9]
        ),
    ),
    "warm-up": (
        lambda: CosineLr(0.5, 15).with_warmup(4),
        lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.2, 1, 4), s.CosineAnnealingLR(o, 15)], [4]),
    ),
}


def rates(schedule, count):
    return [schedule.step() for _ in range(count)]


def peer_optimizer():
    return torch.optim.SGD([torch.zeros(1)], 0.5)


@pytest.mark.parametrize("name", TWINS)
def test_agrees_with_torch(name):
    make, make_peer = TWINS[name]

    def peer_rates():
        peer = make_peer(torch.optim.lr_scheduler, optimizer := peer_optimizer())
        for _ in range(20):
            yield peer.get_last_lr()[0]
            optimizer.step()
            peer.step()

    expected = np.array(recorded(torch, peer_rates))
    assert rates(make(), 20) == pytest.approx(expected, abs=1e-14, rel=1e-12)


@pytest.mark.parametrize("name", TWINS)
def test_resumes(name):
    schedule = TWINS[name][0]()
    rates(schedule, 7)
    resumed = TWINS[name][0]().load_record(stored(schedule.to_record(), "half"))
    assert rates(resumed, 20) == rates(schedule, 20)


@pytest.mark.parametrize(
    "settings",
    [{}, {"mode": "max"}, {"cooldown": 2}, {"threshold": 0.2}, {"min_lr": 0.1}],
    ids=str,
)
def test_plateau_agrees_with_torch_across_resumes(settings):
    settings = {"factor": 0.7, "patience": 1, **settings}
    metrics = np.random.RandomState(0).uniform(1, 2, 40) * np.linspace(2, 1, 40)

    def peer_rates():
        peer = torch.optim.lr_scheduler.ReduceLROnPlateau(peer_optimizer(), **settings)
        for metric in metrics:
            peer.step(metric)
            yield peer.get_last_lr()[0]

    schedule = PlateauLr(0.5, **settings)
    for metric, expected in zip(metrics, recorded(torch, peer_rates), strict=True):
        schedule = PlateauLr(0.5, **settings).load_record(stored(schedule.to_record()))
        schedule.observe(metric)
        assert schedule.step() == pytest.approx(float(expected), rel=1e-12)
    assert schedule.rate < 0.5


def test_schedules_hold_their_last_rate():
    assert rates(CosineLr(1.0, 4), 7) == pytest.approx([1, 0.8536, 0.5, 0.1464, 0, 0, 0], abs=5e-5)
    assert rates(LinearLr(0.0, 1.0, 2), 4) == [0, 0.5, 1, 1]
    assert rates(OneCycleLr(1.0, 5, **ONE_CYCLE), 8)[4:] == pytest.approx([1 / 36] * 4)


@pytest.mark.parametrize(("reduction", "expected"), [("sum", [3, 2]), ("mean", [1.5, 1])])
def test_reductions(reduction, expected):
    assert rates(ComposedLr([1.0, ExponentialLr(2.0, 0.5)], reduction), 2) == expected


def test_a_schedule_of_your_own():
    class Inverse(LrScheduler):
        def rate_at(self, k):
            return 1 / (k + 1)

    schedule = Inverse()
    assert rates(schedule, 3) == [1, 1 / 2, 1 / 3]
    assert Inverse().load_record(stored(schedule.to_record())).rate == 1 / 4


def test_the_record_of_another_schedule_changes_nothing():
    other = ComposedLr([StepLr(1.0, 1), CosineLr(1.0, 4)])
    rates(other, 3)
    schedule = ComposedLr([StepLr(1.0, 1), LinearLr(1.0, 0.0, 4)])
    with pytest.raises(RecorderError, match=r"CosineLr.*LinearLr"):
        schedule.load_record(other.to_record())
    assert schedule.rate == 1


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        (ConstantLr, [-1], "lr"),
        (LinearLr, [1, 0, 0], "num_iters"),
        (CosineLr, [1, 2.5], "num_iters"),
        (CosineLr, [1, 4, 2], "min_lr"),
        (ExponentialLr, [1, 0], "gamma"),
        (StepLr, [float("nan"), 1], "initial_lr"),
        (NoamLr, [1, 0], "warmup_steps"),
        (OneCycleLr, [1, 10, 1.5], "pct_start"),
        (PlateauLr, [1, "lowest"], "mode"),
        (ComposedLr, [[]], "at least one"),
        (ComposedLr, [[1], "max"], "reduction"),
        (SequentialLr, [[1, 2, 3], [4, 2]], "rising"),
    ],
)
def test_bad_settings(kind, arguments, name):
    with pytest.raises(ValueError, match=f"{kind.__name__}: .*{name}"):
        kind(*arguments)
