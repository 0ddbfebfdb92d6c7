"""Gradient containers, their records, and the accumulator."""

import asyncio
import threading

import numpy as np
import pytest

from ruda import Autodiff, ParamId, Tensor, nn
from ruda.module import list_param_ids
from ruda.optim import (
    GradAdaptor,
    GradientsAccumulator,
    GradientsParams,
    GradientsParamsRecord,
    MultiGradientsParams,
    Sgd,
    StepLr,
)
from ruda.record import MsgpackRecorder, RecorderError
from tests.module.helpers import Net, assert_identical, batch, weights
from tests.optim.helpers import gradients, stored


def backward(model, x):
    return GradientsParams.from_grads(model(x).sum().backward(), model)


def test_a_fork_has_the_same_ids_and_gradients_of_its_own(backend):
    layer = nn.Linear(3, 2, backend=backend)
    fork = layer.fork(backend)
    assert list_param_ids(layer) == list_param_ids(fork)
    for module in (layer, fork):
        grads = backward(module, batch(backend))
        assert (len(grads), grads.len(), list(grads)) == (2, 2, list_param_ids(layer))
        assert grads.get(layer.bias.id).backend == backend.inner
    with pytest.raises(ValueError, match="no parameter of this Linear has a gradient"):
        GradientsParams.from_grads(fork(batch(backend)).sum().backward(), layer)


def test_one_backward_pass_is_split_or_consumed(backend):
    model = Net(backend)
    raw = model(batch(backend)).sum().backward()
    with pytest.raises(ValueError, match="has no parameter"):
        GradientsParams.from_params(raw, model, [model.out.bias.id, ParamId()])
    shares = [
        GradientsParams.from_params(raw, model, [model.out.bias.id]),
        GradientsParams.from_module(raw, model.hidden),
        GradientsParams.from_grads(raw, model),
    ]
    assert [len(share) for share in shares] == [1, 2, 3]
    assert sorted(id for share in shares for id in share) == sorted(list_param_ids(model))
    with pytest.raises(RuntimeError, match="consumed"):
        GradientsParams.from_module(raw, model)


def test_register_get_and_remove(device):
    grads, id = GradientsParams(), ParamId()
    assert (grads.is_empty(), grads.get(id), grads.remove(id)) == (True, None, None)
    grads.register(id, Tensor([1.0], device))
    grads.register(id, Tensor([2.0], device))
    assert (len(grads), grads.get(id).item(), grads.remove(id).item(), len(grads)) == (1, 2, 2, 0)
    with pytest.raises(TypeError, match="floats"):
        grads.register(id, Tensor([1], device))
    with pytest.raises(TypeError, match="expected a ParamId"):
        grads.get("weight")


def test_to_device_moves_only_the_share_of_the_module(backend, second_device):
    model = Net(backend)
    grads = backward(model, batch(backend)).to_device(Autodiff(second_device), model.out)
    assert grads.get(model.out.bias.id).backend == second_device
    assert grads.get(model.hidden.bias.id).backend == backend.inner


@pytest.mark.parametrize(("id", "owner"), [(3, 0), (4, 2), (5, 2)])
def test_the_owner_is_found_cyclically(id, owner, device, second_device):
    id, parts, devices = ParamId(id), [GradientsParams() for _ in range(3)], {0: device}
    devices[2] = second_device
    for number, place in devices.items():
        parts[number].register(id, Tensor(number + 1.0, place))
    adaptor = GradAdaptor(MultiGradientsParams(parts))
    total, place = adaptor.remove(id)
    assert (total.item(), total.backend, place) == (4, devices[owner], devices[owner])
    assert adaptor.remove(id) is None and all(part.is_empty() for part in parts)


def test_the_adaptor_takes_single_gradients_and_shares_must_agree(backend):
    model = weights(backend, w=[1.0])
    total, place = GradAdaptor(gradients(model, w=[2.0])).remove(model.w.id)
    assert (total.item(), place) == (2, backend.inner)
    parts = MultiGradientsParams([gradients(model, w=[1.0]), gradients(model, w=[1.0, 1.0])])
    with pytest.raises(ValueError, match="step_multi: w has shape"):
        model = Sgd().init().step_multi(0.1, model, parts)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_record_keeps_every_bit(dtype, backend):
    model = weights(backend, dtype, a=0.0, b=[[0.0, 0.0]], c=[])
    grads = gradients(model, a=1 / 3, b=[[float("nan"), -0.0]], c=[])
    for record in (grads.try_to_record(), stored(grads.to_record(), "half")):
        loaded = GradientsParams.from_record(record, backend)
        assert_identical({id: loaded.get(id) for id in loaded}, {id: grads.get(id) for id in grads})


def test_bad_records_are_refused_and_leave_the_accumulator_alone(backend):
    model, accumulator = weights(backend, w=[1.0]), GradientsAccumulator()
    accumulator.accumulate(model, gradients(model, w=[1.0]), 2)
    tree = stored(accumulator.to_record())
    (entry,) = tree["gradients"]
    for change, text in [
        ({"gradients": [entry, entry]}, "twice"),
        ({"gradients": [entry | {"value": np.ones(1, int)}]}, "float array, not int64"),
        ({"gradients": [entry | {"value": b"\0\0\0"}]}, "float array, not bytes"),
        ({"gradients": [entry | {"id": "w"}]}, "base32hex"),
        ({"weight": float("nan")}, "weight nan"),
        ({"count": -1}, "count -1"),
        ({"kind": "optimizer"}, "kind 'gradients'"),
    ]:
        with pytest.raises(RecorderError, match=text):
            accumulator.load_record(tree | change, backend)
    with pytest.raises(RecorderError, match="truncated"):
        MsgpackRecorder().loads(MsgpackRecorder().dumps(tree)[:-4])
    assert_identical(accumulator.to_record(), tree)


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_async_record_is_a_snapshot_that_does_not_block(accumulates, backend, monkeypatch):
    model = weights(backend, w=[1.0])
    source = gradients(model, w=[3.0])
    if accumulates:
        grads, source = source, GradientsAccumulator()
        source.accumulate(model, grads)
    copying, loop_ran, to_numpy = threading.Event(), threading.Event(), Tensor.numpy

    def slow_copy(tensor):
        copying.set()
        assert loop_ran.wait(10), "the copy blocked the event loop"
        return to_numpy(tensor)

    async def main():
        pending = asyncio.ensure_future(source.to_record_async())
        new = Sgd().init().step(1.0, model, source.grads() if accumulates else source)
        while not copying.is_set():
            await asyncio.sleep(0.001)
        loop_ran.set()
        return await pending, new

    monkeypatch.setattr(Tensor, "numpy", slow_copy)
    record, new = asyncio.run(main())
    assert type(record) is GradientsParamsRecord
    assert (record[model.w.id].item(), new.w.value.item()) == (3, -2)


def test_the_accumulator_sums_what_there_is_and_resets(backend):
    model, accumulator = weights(backend, a=0.0, b=0.0, c=0.0), GradientsAccumulator()
    first = gradients(model, a=1.0, b=5.0)
    accumulator.accumulate(model, first)
    accumulator.accumulate(model, gradients(model, a=2.0), weight=0.5)
    assert (accumulator.count, accumulator.weight) == (2, 1.5)
    total = accumulator.grads()
    assert {id: total.get(id).item() for id in total} == {model.a.id: 2, model.b.id: 5}
    assert (accumulator.count, len(accumulator.grads()), len(accumulator.mean())) == (0, 0, 0)
    with pytest.raises(RuntimeError, match="consumed"):
        accumulator.accumulate(model, first)


def test_the_mean_over_unequal_micro_batches(backend):
    model, accumulator = weights(backend, w=0.0), GradientsAccumulator()
    for grad, tokens in [(1.0, 1), (float("nan"), 0), (3.0, Tensor(3, backend))]:
        accumulator.accumulate(model, gradients(model, w=grad), tokens)
    assert accumulator.mean().get(model.w.id).item() == 2.5


def test_half_gradients_add_up_in_float32(backend):
    model, accumulator = weights(backend, "float16", w=0.0), GradientsAccumulator()
    for grad in (60000.0, 60000.0, 1.0, -60000.0, -60000.0):
        accumulator.accumulate(model, gradients(model, w=grad))
    value = Sgd().init().step(1.0, model, accumulator.grads()).w.value
    assert (value.item(), value.dtype) == (-1, "float16")


def test_a_schedule_counts_updates_and_not_micro_batches(backend):
    model, accumulator = weights(backend, w=0.0), GradientsAccumulator()
    optim, schedule = Sgd().init(), StepLr(0.1, 1)
    for number in range(1, 6):
        accumulator.accumulate(model, gradients(model, w=1.0))
        if accumulator.count == 2 or number == 5:
            model = optim.step(schedule, model, accumulator.mean())
    assert model.w.value.item() == pytest.approx(-0.111)


def test_a_window_resumes_and_a_snapshot_does_not_end_it(backend):
    model, straight = weights(backend, w=0.0), GradientsAccumulator()
    for grad in (1.0, 2.0):
        straight.accumulate(model, gradients(model, w=grad))
    resumed = GradientsAccumulator().load_record(stored(straight.try_to_record()), backend)
    for accumulator in (straight, resumed):
        for grad in (3.0, 4.0):
            accumulator.accumulate(model, gradients(model, w=grad))
        assert accumulator.count == 4
        assert Sgd().init().step(0.1, model, accumulator.mean()).w.value.item() == -0.25


def test_a_bad_micro_batch_changes_nothing(backend):
    model, accumulator = weights(backend, a=[0.0], b=[0.0]), GradientsAccumulator()
    accumulator.accumulate(model, gradients(model, a=[1.0], b=[1.0]))
    before = stored(accumulator.to_record())
    for grads, weight, text in [
        (gradients(model, a=[1.0], b=[1.0, 1.0]), 1, "b has shape"),
        (gradients(model.clone(), a=[1.0]), 1, "another model's"),
        (gradients(model, a=[1.0]), -1, "weight must be"),
    ]:
        with pytest.raises(ValueError, match=text):
            accumulator.accumulate(model, grads, weight)
        assert not grads.is_empty()
    assert_identical(accumulator.to_record(), before)
