import numpy as np
import pytest

import ruda
from ruda import Autodiff, Module, NumpyBackend, Tensor, nn
from ruda.optim import (
    LBFGS,
    Adam,
    ExponentialLr,
    ExponentialMovingAverage,
    GradientsAccumulator,
    GradientsParams,
    LossScaler,
    ParamGroup,
    Sgd,
    StepLr,
)
from ruda.record import MsgpackRecorder, RecorderError
from ruda.train import TrainingRecord
from tests.train.helpers import Scalar, bits, gradient, noise, on_ranks

RECORDER = MsgpackRecorder()


def reloaded(record):
    return TrainingRecord.from_tree(RECORDER.loads(RECORDER.dumps(record)))


def test_adam_resumes_from_a_file_and_on_another_backend(backend, tmp_path):
    model, optim = Scalar(1.0, backend), Adam(epsilon=1e-8).init()
    model = optim.step(0.1, model, gradient(model, 1.0))
    TrainingRecord(model, optim=optim, data={"step": 1}).save_file(tmp_path / "run.ruda")
    expected_noise = noise(3)
    for other in (backend, Autodiff(NumpyBackend(1))):
        record, optim = TrainingRecord.load_file(tmp_path / "run.ruda"), Adam(epsilon=1e-8).init()
        model = record.restore(Scalar(7.0, other), optim=optim)
        model = optim.step(0.1, model, gradient(model, -1.0))
        assert model.w.value.item() == pytest.approx(0.905263, abs=1e-6)
        assert (model.w.value.backend, record.data) == (other, {"step": 1})
        assert noise(3).tolist() == expected_noise.tolist()


def test_an_open_window_resumes(backend):
    model, window = Scalar(0.0, backend), GradientsAccumulator()
    for value in (1.0, 2.0):
        window.accumulate(model, gradient(model, value))
    record, window = reloaded(TrainingRecord(model, window=window)), GradientsAccumulator()
    model = record.restore(Scalar(9.0, backend), window=window)
    for value in (3.0, 4.0):
        window.accumulate(model, gradient(model, value))
    assert window.count == 4
    assert Sgd().init().step(0.1, model, window.mean()).w.value.item() == pytest.approx(-0.25)


@pytest.mark.parametrize(("value", "mean"), [(1.0, 0.2), (np.inf, 0.0)])
def test_running_state_of_an_open_window_is_still_taken_back_by_a_skipped_step(
    backend, value, mean
):
    model, optim = nn.BatchNorm(1, backend=backend), Sgd().init(non_finite="skip")
    model(Tensor([[1.0], [3.0]], backend))
    model = reloaded(TrainingRecord(model)).restore(nn.BatchNorm(1, backend=backend))
    grads = GradientsParams.from_grads((model.gamma.value * value).backward(), model)
    assert optim.step(0.1, model, grads).running_mean.value.item() == pytest.approx(mean)


def test_a_record_is_a_snapshot(backend):
    model, optim, data = Scalar([1.0, 2.0], backend), Adam().init(), {"losses": [np.ones(2)]}
    model = optim.step(0.1, model, gradient(model, 1.0))
    record = TrainingRecord(model, optim=optim, data=data)
    saved = RECORDER.dumps(record)
    model = optim.step(0.1, model, gradient(model, 1.0))
    data["losses"][0] *= 2
    model = record.restore(model, optim=optim)
    model = optim.step(0.1, model, gradient(model, 1.0))
    assert RECORDER.dumps(record) == saved


class Pair(Module):
    def __init__(self, backend):
        self.first, self.second = Scalar([1.0, 2.0], backend), Scalar(3.0, backend)


def test_several_models_with_an_optimizer_for_each_layer(backend):
    def start():
        models = {"pair": Pair(backend), "critic": nn.Linear(2, 1, backend=backend)}
        return models, {
            "first": Adam().init(groups=[ParamGroup("w", lr_factor=0.5)]),
            "second": LBFGS(max_iter=2).init(),
            "critic": Adam().init(average=ExponentialMovingAverage(models["critic"], 0.5)),
        }

    def step(models, optims):
        pair, critic = models["pair"], models["critic"]
        first = optims["first"].step(0.1, pair.first, gradient(pair.first, pair.first.w.value))
        second, _ = optims["second"].step(0.5, pair.second, lambda x: x.w.value**4)
        grads = GradientsParams.from_grads(
            (critic(Tensor([1.0, 2.0], backend)) ** 2).backward(), critic
        )
        critic = optims["critic"].step(0.1, critic, grads)
        return {"pair": pair.replace(first=first, second=second), "critic": critic}

    models, optims = start()
    models = step(models, optims)
    record = reloaded(TrainingRecord(models, **optims))
    resumed, new_optims = start()
    resumed = step(record.restore(resumed, **new_optims), new_optims)
    straight = TrainingRecord(step(models, optims), **optims)
    assert RECORDER.dumps(TrainingRecord(resumed, **new_optims)) == RECORDER.dumps(straight)
    assert bits(Pair(backend).load_record(record.model["pair"])) == bits(models["pair"])


def advanced(backend, steps):
    model = Scalar([1.0, 2.0], backend)
    options = {"loss_scaler": LossScaler(2.0, 1), "average": ExponentialMovingAverage(model, 0.5)}
    optim, window, lr = Adam().init(**options), GradientsAccumulator(), ExponentialLr(0.1, 0.5)
    for _ in range(steps):
        model = optim.step(lr, model, gradient(model, 1.0))
    window.accumulate(model, gradient(model, float(steps)))
    return model, {"optim": optim, "window": window, "lr": lr}


def pending(tree):
    return tree["ranks"][0]["gradients"]["window"]["gradients"][0]


MISFITS = {
    "saved but not given: lr": lambda tree, parts: parts.pop("lr"),
    "given but not saved: more": lambda tree, parts: parts.update(more=LossScaler()),
    "given but not saved: loss_scaler": lambda tree, parts: tree["parts"]["optim"].pop(
        "loss_scaler"
    ),
    "saved but not given: average": lambda tree, parts: parts.update(optim=Adam().init()),
    "'lr': .*StepLr": lambda tree, parts: parts.update(lr=StepLr(0.1, 2, 0.5)),
    "'lr': it is 'loss_scaler'": lambda tree, parts: parts.update(lr=LossScaler()),
    "'window': .*none of the models": lambda tree, parts: pending(tree).update(id="0" * 13),
    r"'window': .*\(3,\) for w of \(2,\)": lambda tree, parts: pending(tree).update(
        value=np.ones(3)
    ),
    "'optim': .*none of the models": lambda tree, parts: tree["models"][""]["params"]["w"].update(
        id="0" * 13
    ),
    "misshapen: w": lambda tree, parts: tree["models"][""]["params"]["w"].update(value=np.ones(3)),
    "random stream": lambda tree, parts: tree["ranks"][0].update(random=None),
    "no rank": lambda tree, parts: tree["ranks"].clear(),
    "kind 'module'": lambda tree, parts: tree["models"].update({"": 1}),
}


@pytest.mark.parametrize("message", MISFITS)
def test_restoring_is_all_or_nothing(backend, message):
    model, parts = advanced(backend, 1)
    tree = RECORDER.loads(RECORDER.dumps(TrainingRecord(model, **parts)))
    ruda.seed(1)
    model, parts = advanced(backend, 3)
    MISFITS[message](tree, parts)
    before = RECORDER.dumps(TrainingRecord(model, **parts))
    with pytest.raises(RecorderError, match=message):
        _ = TrainingRecord.from_tree(tree).restore(model, **parts)
    assert RECORDER.dumps(TrainingRecord(model, **parts)) == before


def test_what_could_not_be_restored_is_not_recorded(backend):
    model, parts = advanced(backend, 1)
    with pytest.raises(RecorderError, match=r"record 'optim'.*none of the models"):
        TrainingRecord(model.clone(), **parts)
    with pytest.raises(RecorderError, match="set, which is not plain"):
        TrainingRecord(model, data={1})
    with pytest.raises(TypeError, match=r"step is a int.*data="):
        TrainingRecord(model, step=3)
    with pytest.raises(TypeError, match="Module or a dict"):
        TrainingRecord([model])
    with pytest.raises(RecorderError, match=r"models differ.*given but not saved: a"):
        _ = TrainingRecord(model).restore({"a": model})


def test_a_dropped_result_warns(backend):
    model = Scalar(1.0, backend)
    with pytest.warns(UserWarning, match="restore"):
        TrainingRecord(model).restore(model)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_two_ranks_resume_on_any_number(size):
    model = Scalar(0.0, Autodiff(NumpyBackend()))

    def save(collective):
        window = GradientsAccumulator()
        value, weight = [(1.0, 1), (3.0, 3)][collective.rank]
        window.accumulate(model, gradient(model, value), weight)
        return reloaded(TrainingRecord(model, window=window, collective=collective)), noise(
            2
        ).tobytes()

    (record, first), (_, second) = on_ranks(2, save)

    def resume(collective):
        window = GradientsAccumulator()
        _ = record.restore(model, window=window, collective=collective)
        count, weight, total = window.count, window.weight, window.grads().get(model.w.id)
        return count, weight, 0 if total is None else total.item(), noise(2).tobytes()

    counts, weights, totals, draws = zip(*on_ranks(size, resume))
    assert (set(counts), sum(totals) / sum(weights)) == ({1}, 2.5)
    assert draws[:2] == (first, second)[:size]
    assert len(set(draws)) == size
