"""First weights are drawn on first use, and only memory shows it."""

import contextlib
import copy
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, Distribution, NumpyBackend, Param, Tensor, nn
from ruda.module import ModuleMapper
from ruda.optim import AdamW, ExponentialMovingAverage, GradientsParams, Sgd
from ruda.tensor import random
from tests.module.helpers import Holder, Net, assert_identical, batch

Init = nn.Initializer
SHAPE = (4, 6)
# Each initializer, and the draw that it stands for.
DRAWS = [
    (Init.uniform(-1, 2), Distribution.uniform(-1, 2)),
    (Init.normal(1, 2), Distribution.normal(1, 2)),
    (Init.constant(3), None),
    (Init.truncated_normal(), Distribution.truncated_normal()),
    (Init.kaiming_normal(gain=1), Distribution.normal(0, 0.5)),
]


def drawn(module):
    for _, param in module.named_params():
        param.value.numpy()
    return module


def assert_invisible(use, build):
    """`use` gives the same bits on a new module as on one whose weights have all been read."""
    results = []
    for prepare in (lambda module: module, drawn):
        ruda.seed(3)
        results.append([use(prepare(build())), ruda.random_state()])
    assert_identical(*results)


def gradients(loss, model):
    grads = GradientsParams.from_grads(loss.backward(), model)
    return [grads.get(param.id) for _, param in model.named_params()]


def mlp(backend):
    return nn.Sequential(nn.Linear(3, 3, backend=backend), nn.Linear(3, 3, backend=backend))


@pytest.mark.parametrize("order", [1, -1])
def test_values_and_later_numbers_are_those_of_draws_made_at_once(backend, order):
    ruda.seed(1)
    expected = [
        Tensor.random(SHAPE, draw, backend) if draw else Tensor.full(SHAPE, 3, backend)
        for _, draw in DRAWS
    ]
    state = ruda.random_state()
    ruda.seed(1)
    params = [initializer.init(SHAPE, backend) for initializer, _ in DRAWS]
    assert ruda.random_state() == state
    ruda.seed(2)
    assert_identical([param.value for param in params[::order]], expected[::order])
    assert ruda.random_state()["draws"] == 0


def test_an_orthogonal_weight_is_that_of_the_draw_at_its_place(backend):
    ruda.seed(1)
    normal, state = Tensor.random((6, 4), Distribution.normal(), backend), ruda.random_state()
    ruda.seed(1)
    param = Init.orthogonal().init((6, 4), backend)
    assert ruda.random_state() == state
    ruda.seed(2)
    triangle = param.value.numpy().T @ normal.numpy()
    assert np.abs(np.tril(triangle, -1)).max() < 1e-5 and (np.diag(triangle) > 0).all()


def test_bad_arguments_raise_at_once(backend):
    with pytest.raises(ValueError, match="two axes"):
        Init.orthogonal().init(3, backend)
    with pytest.raises(TypeError, match="fan_in"):
        Init.kaiming_normal().init((2, 2, 2), backend)
    with pytest.raises(TypeError, match="expected a backend"):
        Init.normal().init(3, "cpu")


CHANGES = {
    "nothing": lambda m: m,
    "valid and train": lambda m: m.valid().train(),
    "no_grad": lambda m: m.no_grad("*.bias"),
    "require_grad": lambda m: m.no_grad().require_grad(),
    "astype": lambda m: m.astype("float16").astype("float32"),
    "to_device": lambda m: m.to_device(Autodiff(NumpyBackend(1, "float64"))),
    "fork": lambda m: m.fork(Autodiff(Autocast(NumpyBackend(), "float16"))),
    "deepcopy": copy.deepcopy,
    "with_training": lambda m: m.with_training(False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_these_allocate_no_weights(change):
    tracemalloc.start()
    try:
        model = change(nn.Sequential(nn.Linear(3000, 3000, backend=Autodiff(NumpyBackend()))))
        assert model.num_params() == 3001 * 3000 and "[3000, 3000]" in repr(model)
        assert "(3000, 3000)" in repr(model[0].weight)
        assert tracemalloc.get_traced_memory()[1] < 3000 * 3000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_module_has_the_same_values_flags_and_gradients(backend, change):
    def use(model):
        changed = change(model)
        forms = [(p.is_trainable, repr(p).split("id=")[0]) for _, p in changed.named_params()]
        place = changed[0].weight.value.backend
        grads = changed(batch(place)).backward()
        both = [*changed.named_params(), *model.named_params()]
        return changed, forms, repr(place), [param.value.grad(grads) for _, param in both]

    assert_invisible(use, lambda: mlp(backend))


def test_gradients_are_summed_in_the_same_order(backend):
    def use(model):
        copies = [model.astype("float64") for _ in range(5)]
        x = batch(backend).astype("float64")
        terms = [copies[at](x * 1.7**at).sum() for at in (3, 0, 4, 1, 2)]
        return gradients(sum(terms), model)

    assert_invisible(use, lambda: mlp(backend))


def compiled(model, x):
    return gradients(ruda.compile(lambda m, x: m(x))(model, x), model)


def compiled_step(model, x):
    @ruda.compile
    def step(model, optim):
        return optim.step(0.1, model, GradientsParams.from_grads(model(x).backward(), model))

    return step(model, AdamW().init())


def given_gradients(model, x):
    grads = GradientsParams()
    grads.register(model[0].bias.id, x[0].inner())
    return Sgd().init().step(0.1, model, grads)


def scanned(model, x):
    return gradients(ruda.scan(lambda h, row: (model(h) + row, h), x[0], x)[0], model)


class Doubled(ModuleMapper):
    def map_float(self, param):
        return param.map(lambda value: value * 2)


FIRST_USES = {
    "pickle": lambda m, x: pickle.loads(pickle.dumps(m)),
    "mapper": lambda m, x: m.map(Doubled()),
    "with_values": lambda m, x: gradients(m.with_values({m[0].bias.id: x[0]})(x), m),
    "average": lambda m, x: ExponentialMovingAverage(m).to_record(),
    "step": given_gradients,
    "compile": compiled,
    "compiled step": compiled_step,
    "valid in a trace": lambda m, x: ruda.compile(lambda m, x: m.valid()(x))(m, x.inner()),
    "grad": lambda m, x: [g for _, g in ruda.grad(lambda m: m(x).sum())(m).items()],
    "closed over by grad": lambda m, x: ruda.grad(lambda x: m(x).sum())(x),
    "closed over by vmap": lambda m, x: gradients(ruda.vmap(m)(x), m),
    "changed in vmap": lambda m, x: ruda.vmap(lambda x: m.no_grad()(x))(x),
    "closed over by jvp": lambda m, x: ruda.jvp(m, (x,), (x,)),
    "closed over by scan": scanned,
    "checkpoint": lambda m, x: gradients(ruda.checkpoint(lambda m, x: m(x), m, x), m),
}


@pytest.mark.parametrize("use", FIRST_USES.values(), ids=FIRST_USES)
def test_any_first_use_gives_the_same(backend, use):
    assert_invisible(lambda model: use(model, batch(backend)), lambda: mlp(backend))


def test_a_replay_takes_new_weights_beside_nested_tapes(backend):
    add = ruda.compile(lambda param, x: (param.value * x).sum())
    x = Tensor.ones(3, Autodiff(backend))
    for value in range(5):
        assert add(Init.constant(value).init(3, backend.inner), x).item() == 3 * value


def test_a_function_that_closes_over_new_weights_is_still_refused(backend):
    def use(model):
        x = batch(backend).require_grad()
        with pytest.raises(ValueError, match="not among its arguments"):
            ruda.checkpoint(lambda x: model[0](x), x)
        with pytest.raises(ruda.CaptureError, match="Param"):
            ruda.compile(lambda x: model[1](x))(x)
        return gradients(model(x), model)

    assert_invisible(use, lambda: mlp(backend))


def test_a_profile_does_not_see_the_draw(backend):
    def use(model):
        x = batch(backend)
        with ruda.profile() as profile:
            model(x)
        return "sample" in str(profile)

    assert_invisible(use, lambda: mlp(backend))


def test_a_weight_made_in_a_compiled_function_is_new_in_each_call(backend):
    def make(x):
        return Init.normal().init(3, x.backend).value + x

    results = []
    for function in (make, ruda.compile(make)):
        ruda.seed(0)
        results.append([function(Tensor.zeros(3, backend.inner)) for _ in range(3)])
    assert_identical(*results)


def test_a_backend_from_outside_draws_at_once():
    class Counting(NumpyBackend):
        ops = 0

        def apply(self, op, *inputs, **attrs):
            self.ops += 1
            return super().apply(op, *inputs, **attrs)

    device = Counting()
    layer, count = nn.Linear(2, 2, backend=Autodiff(device)), device.ops
    drawn(layer)
    assert device.ops == count > 0


def test_ties_hold(backend):
    layer = nn.Linear(3, 3, backend=backend)
    early = layer.valid()
    assert Holder(a=early, b=layer.valid()).num_params() == 12
    assert Holder(a=early, b=drawn(layer).valid()).num_params() == 12
    param = Init.normal().init(3, backend)
    assert Holder(a=param, b=param.load_mapper(abs)).num_params() == 3
    with pytest.raises(ValueError, match="one id but are two values"):
        Holder(a=param, b=param.no_grad())


def test_a_donating_step_spares_a_copy_that_was_never_read(backend):
    def use(model):
        kept, optim = [model.valid(), model.clone()], Sgd().init(donate=True)
        for _ in range(3):
            loss = model(batch(backend))
            model = optim.step(0.1, model, GradientsParams.from_grads(loss.backward(), model))
        return kept, model

    assert_invisible(use, lambda: mlp(backend))


def test_any_number_of_changes_may_come_before_the_first_use(backend):
    def use(layer):
        for _ in range(sys.getrecursionlimit()):
            layer = layer.valid().train()
        return layer

    assert_invisible(use, lambda: nn.Linear(2, 2, backend=backend))


def test_threads_that_race_for_the_first_use_get_one_tensor():
    model, count = Net(Autodiff(NumpyBackend())).astype("float64"), 4
    barrier, losses = threading.Barrier(count), []

    def use():
        barrier.wait()
        losses.append(sum(param.value.sum() for _, param in model.named_params()))

    threads = [threading.Thread(target=use) for _ in range(count)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert all((grad.numpy() == count).all() for grad in gradients(sum(losses), model))


def test_an_interrupted_draw_is_made_again(backend, monkeypatch):
    def interrupted(*args):
        real(*args)
        raise KeyboardInterrupt

    def use(model):
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(random, "draw", interrupted)
            model[0].weight.value.numpy()
        return model

    real = random.draw
    assert_invisible(use, lambda: mlp(backend))


def test_a_donating_step_spares_a_quantized_copy_that_was_never_read(backend):
    def use(model):
        quantized, x = model.map(nn.Quantize()), batch(backend)
        grads = GradientsParams.from_grads(model(x).backward(), model)
        return Sgd().init(donate=True).step(0.1, model, grads), quantized(x)

    assert_invisible(use, lambda: nn.Sequential(nn.Linear(3, 3, False, backend=backend)))


def test_a_padded_table_keeps_the_dtype_and_flags_that_its_initializer_gave(backend):
    class FrozenHalves(Init):
        def init(self, shape, backend, *fans):
            return Param(Tensor.full(shape, 0.5, backend, "float16")).no_grad()

    layer = nn.Embedding(2, 1, padding_idx=0, initializer=FrozenHalves("", ()), backend=backend)
    assert not layer.weight.is_trainable and layer.weight.value.dtype == "float16"
    assert layer.weight.value.numpy().tolist() == [[0.0], [0.5]]
