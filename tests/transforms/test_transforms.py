"""`grad`, `vjp`, `jvp` and `vmap` on containers and modules, and with one another."""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, Module, Tensor, grad, jvp, nn, value_and_grad, vjp, vmap
from ruda.optim import Adam, GradientsAccumulator, GradientsParams, Sgd
from ruda.tensor.partial import Rows
from tests.module.helpers import assert_identical
from tests.oracles import assert_close, normal

X, V = normal(3, dtype="float64"), normal(3, dtype="float64", seed=1)
compiled_or_not = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@pytest.fixture
def device64(backend64):
    return backend64.inner


@pytest.fixture(params=["device", "tape"])
def anywhere(request, backend64):
    return backend64 if request.param == "tape" else backend64.inner


class Net(Module):
    def __init__(self, backend):
        self.first, self.norm = nn.Linear(3, 4, backend=backend), nn.LayerNorm(4, backend=backend)
        self.last = nn.Linear(4, 2, backend=backend)

    def forward(self, x):
        return self.last(self.norm(self.first(x).tanh()))


def loss_of(model, x, y):
    return nn.cross_entropy(model(x), y)


def data(backend, count=3):
    return Tensor(normal(count, 3), backend), Tensor(np.arange(count) % 2, backend)


def by_tape(model, *batch):
    return GradientsParams.from_grads(loss_of(model, *batch).backward(), model)


def assert_same_gradients(actual, expected, tolerance=None):
    assert set(actual) == set(expected)
    for id, value in expected.items():
        assert_close(actual.get(id).detach(), value, tolerance)


# Each order of nesting. A function maps [n] to [n], element by element, so each transform here
# gives its derivative, or the function itself.

DERIVATIVES = [
    lambda x: np.sin(x) * np.exp(x),
    lambda x: (np.sin(x) + np.cos(x)) * np.exp(x),
    lambda x: 2 * np.cos(x) * np.exp(x),
    lambda x: 2 * (np.cos(x) - np.sin(x)) * np.exp(x),
]
NESTED = {
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.ones_like(),))[1],
    "vmap": lambda f: lambda x: vmap(f)(ruda.stack([x * 2, x]))[1],
    "rows": lambda f: lambda x: vmap(vjp(f, x)[1])(Tensor.eye(3, x.backend))[0].sum(0),
}


@ruda.custom_gradient
def custom(x):
    sine, power = x.sin(), x.exp()
    y = sine * power
    return y, lambda g: g * (sine + x.cos()) * power


@ruda.custom_gradient
def hosted(x):
    """Only its backward can give a derivative."""
    y = ruda.on_host(lambda x: np.sin(x) * np.exp(x), x.shape, x.dtype, x)
    return y * 1.0, lambda g: g * (x.sin() + x.cos()) * x.exp()


def scanned(x):
    parts = ruda.stack([x.sin(), x.exp()])
    return ruda.scan(lambda product, part: (product * part, None), x.ones_like(), parts)[0]


FUNCTIONS = {
    "plain": lambda x: x.sin() * x.exp(),
    "custom": custom,
    "hosted": hosted,
    "scan": scanned,
    "checkpoint": lambda x: ruda.checkpoint(lambda x: x.sin() * x.exp(), x),
    "compiled": ruda.compile(lambda x: x.sin() * x.exp()),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_transforms_nest_in_any_order(anywhere, kind):
    for names in itertools.chain(*(itertools.product(NESTED, repeat=n) for n in (1, 2, 3))):
        function = FUNCTIONS[kind]
        for name in names:
            function = NESTED[name](function)
        order, x = len(names) - names.count("vmap"), Tensor(X, anywhere)
        x = x.require_grad() if anywhere.tapes else x
        y = function(x)
        assert y.backend == anywhere, names
        np.testing.assert_allclose(y.numpy(), DERIVATIVES[order](X), atol=1e-9, err_msg=str(names))
        if anywhere.tapes and order < 3:
            expected = DERIVATIVES[order + 1](X)
            np.testing.assert_allclose(
                x.grad(y.backward()), expected, atol=1e-9, err_msg=str(names)
            )


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_nested_transforms_are_compiled_and_scanned(anywhere, kind):
    function = NESTED["vmap"](NESTED["jvp"](NESTED["grad"](FUNCTIONS[kind])))
    step = ruda.compile(function)
    for scale in (1.0, 0.5, 2.0):
        assert_close(step(Tensor(X * scale, anywhere)), DERIVATIVES[2](X * scale))
    assert step.traces == 1
    xs = Tensor(np.stack([X, V]), anywhere)
    xs = xs.require_grad() if anywhere.tapes else xs
    ys = ruda.scan(lambda _, x: (None, function(x)), None, xs)[1]
    assert_close(ys.detach(), DERIVATIVES[2](xs.numpy()))
    if anywhere.tapes:
        assert_close(xs.grad(ys.backward()), DERIVATIVES[3](xs.numpy()))


@pytest.mark.parametrize(("outer", "inner"), [*itertools.product(["grad", "jvp"], repeat=2)])
def test_nested_derivatives_are_not_confused(anywhere, outer, inner):
    def f(x):  # x · d/dy (x + y) = x, and the inner argument is not from the outer one
        return x * NESTED[inner](lambda y: x + y)(Tensor(V, anywhere))

    assert NESTED[outer](f)(Tensor(X, anywhere)).tolist() == [1, 1, 1]


def test_a_function_may_close_over_a_tensor_with_more_decorators(backend64, device64):
    weight, x = Tensor(V, backend64).require_grad(), Tensor(X, device64)
    slopes = grad(lambda x: (x * x * weight).sum())(x)
    assert_close(weight.grad(slopes.backward()), 2 * X)
    products = vmap(lambda x: x * weight)(x)
    assert_close(weight.grad(products.backward()), np.full(3, X.sum()))
    assert_close(weight.grad(jvp(lambda x: x * weight, (x,), (V,))[1].backward()), V)


def test_nested_vmap_gives_an_outer_product_and_a_hessian(device64):
    x, v = Tensor(X, device64), Tensor(V, device64)
    assert_close(vmap(lambda a: vmap(lambda b: a * b)(v))(x), np.outer(X, V))
    gradient = grad(lambda x: x.prod())
    hessian = vmap(lambda v: jvp(gradient, (x,), (v,))[1])(Tensor.eye(3, device64))
    assert_close(hessian, X.prod() / np.outer(X, X) * (1 - np.eye(3)))


def test_detach_and_inner_stop_each_kind_of_derivative(anywhere):
    for stop, names in itertools.product([Tensor.detach, Tensor.inner], ["grad", "jvp"]):
        function = NESTED[names](NESTED["vmap"](lambda x, stop=stop: x * stop(x)))
        assert_close(function(Tensor(X, anywhere)), X)


# Containers


@dataclass
class Pair:
    left: object
    right: object


def test_grad_follows_containers_and_argnums(device64):
    x, v = Tensor(X, device64), Tensor(V, device64)

    def f(tree, scale, unused, *, shift):
        return (tree["a"].left * tree["a"].right[0]).sum() * scale + shift, {"seen": x * scale}

    tree = {"a": Pair(x, [v, None])}
    (value, aux), grads = value_and_grad(f, (0, -2, 2), has_aux=True)(tree, 2.0, v, shift=1.0)
    assert_close(value, np.float64(2 * X @ V + 1))
    assert_close(aux["seen"], 2 * X)
    assert_close(grads[0]["a"].left, 2 * V)
    assert_close(grads[0]["a"].right[0], 2 * X)
    assert_close(grads[1], np.float64(X @ V))
    assert (grads[0]["a"].right[1], grads[2].tolist()) == (None, [0, 0, 0])
    assert {value.backend, aux["seen"].backend, grads[2].backend} == {device64}
    assert [g.tolist() for g in grad(lambda a, b: (a * 2 + b).sum(), (0, 1))(x, x)] == [
        [2] * 3,
        [1] * 3,
    ]


def test_vjp_and_jvp_take_and_give_containers(device64):
    x, v = Tensor(X, device64), Tensor(V, device64)

    def f(a, tree):
        return {"sum": a + tree[0], "both": (a * tree[0], a.argmax())}, "note"

    out, pullback, aux = vjp(f, x, [v], has_aux=True)
    assert (aux, out["both"][1].item()) == ("note", X.argmax())
    for _ in range(2):
        for_a, (for_b,) = pullback({"both": (x, None), "sum": v})
        assert_close(for_a, V + X * V)
        assert_close(for_b, V + X * X)
    _, tangent, aux = jvp(f, (x, [v]), (v, [None]), has_aux=True)
    assert_close(tangent["sum"], V)
    assert_close(tangent["both"][0], V * V)


def test_vmap_follows_axes_into_containers(device64):
    a, b = normal(2, 3, dtype="float64"), normal(3, 4, dtype="float64")

    def f(tree, name, *, scale):
        return {"outer": tree["a"][:, None] * tree["b"] * scale, "same": tree["c"], name: 7}

    tree = {"a": Tensor(a, device64), "b": b, "c": Tensor(V, device64)}
    axes = ({"a": -1, "b": 0, "c": None}, None), {"outer": 1, "same": None, "seven": 0}
    out = vmap(f, *axes)(tree, "seven", scale=Tensor(X, device64))
    assert_close(out["outer"], np.einsum("ib,bj,b->ibj", a, b, X))
    assert (out["same"].tolist(), out["seven"].tolist()) == (V.tolist(), [7, 7, 7])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_each_example_has_indices_of_its_own(device64, count):
    tables, rows = normal(count, 4, 2, dtype="float64"), np.arange(count * 5).reshape(count, 5) % 4

    def f(table, rows):
        return value_and_grad(lambda table: (table[rows] ** 2).sum())(table)

    sums, grads = vmap(f)(Tensor(tables, device64), Tensor(rows, device64))
    uses = (rows[:, :, None] == np.arange(4)).sum(1)[..., None]
    assert_close(sums, (uses * tables**2).sum((1, 2)))
    assert_close(grads, 2 * uses * tables)
    if count:
        with pytest.raises(IndexError, match="index 4 is out of range"):
            vmap(f)(Tensor(tables, device64), Tensor(rows + 1, device64))[0].numpy()


def test_a_function_may_change_its_containers(device64):
    def f(tree):
        tree["a"].left = tree["a"].left * 2
        return (tree["a"].left * tree.pop("b")).sum()

    tree = {"a": Pair(Tensor(X, device64), None), "b": Tensor(V, device64)}
    for grads in (grad(f)(tree), vjp(f, tree)[1](1.0)[0]):
        assert_close(grads["a"].left, 2 * V)
        assert_close(grads["b"], 2 * X)
    assert_close(tree["a"].left, X)


def test_a_long_chain_of_pullbacks_has_a_tangent(device64):
    def chain(x):
        for _ in range(400):
            x = ruda.custom_gradient(lambda x: (x, lambda g: g * 1.01))(x)
        return x

    assert jvp(chain, (Tensor(1.0, device64),), (1.0,))[1].item() == pytest.approx(1.01**400)


def test_detect_nan_watches_all_examples(device):
    x, slope = Tensor([1.0, 4.0], device), vmap(grad(Tensor.sqrt))
    with ruda.detect_nan():
        assert slope(x).tolist() == [0.5, 0.25]
        with pytest.raises(FloatingPointError, match="the result of sqrt"):
            slope(2 - x)


def test_a_function_that_ignores_its_module_warns(backend):
    model, batch = Net(backend), data(backend)
    with pytest.warns(UserWarning, match="Does the function use the module") as caught:
        assert grad(lambda _: loss_of(model, *batch))(model).is_empty()
    assert caught[0].filename == __file__


def test_a_copy_warns_that_the_gradient_stops(device):
    with pytest.warns(UserWarning, match="its gradient stops here"):
        grad(lambda x: Tensor(x, device).sum())(Tensor(X, device))


# Modules


@compiled_or_not
@pytest.mark.parametrize("place", ["tape", "device", "autocast"])
def test_a_model_trains_by_grad_as_by_its_tape(device, place, compiled):
    inner = Autocast(device, "float16") if place == "autocast" else device
    taped = nn.Sequential(Net(Autodiff(inner)), nn.BatchNorm(2, backend=Autodiff(inner)))
    taped = taped.no_grad("0.first.bias")
    model = taped.replace() if place == "tape" else taped.fork(inner)
    first, second, batch = Sgd().init(), Sgd().init(), data(device)

    @ruda.compile(enabled=compiled)
    def step(model, optim, x, y):
        loss, grads = value_and_grad(loss_of)(model, x, y)
        return optim.step(0.1, model, grads), loss

    for _ in range(3):
        model, _ = step(model, first, *batch)
        taped = second.step(0.1, taped, by_tape(taped, *batch))
    for ours, theirs in zip(*(ruda.module.walker.flatten(x)[1] for x in (model, taped))):
        assert_close(
            ours.value.detach(), theirs.value.detach(), 2e-3 if place == "autocast" else None
        )


def test_gradients_from_grad_work_wherever_others_do(backend64):
    model, batch = Net(backend64), data(backend64)
    ours, theirs = grad(loss_of)(model, *batch), by_tape(model, *batch)
    assert_close(ours.norm().detach(), theirs.norm())
    assert_same_gradients(
        theirs + ours * 0.5 - ours / ours.norm(), theirs * (1.5 - 1 / theirs.norm())
    )
    assert_same_gradients(GradientsParams.from_record(ours.to_record(), backend64), theirs)
    assert ours.to_device(backend64, model).norm().backward().get(model.last.bias.value) is not None
    window = GradientsAccumulator()
    window.accumulate(model, ours.map(Tensor.sin))
    assert_same_gradients(window.grads(), theirs.map(Tensor.sin))
    step = ruda.compile(lambda model, optim, grads: optim.step(0.1, model, grads))
    new = step(model, Sgd().init(), grad(loss_of)(model, *batch))
    assert_close(
        new.last.bias.value.detach(),
        (model.last.bias.value - theirs.get(model.last.bias.id) * 0.1).detach(),
    )


def test_a_sparse_embedding_keeps_its_rows_and_a_tie_has_one_gradient(anywhere, backend64):
    class Tied(Module):
        def __init__(self):
            self.a = self.b = nn.Embedding(5, 2, sparse=True, backend=backend64)

    def loss(model, rows):
        return (model.a(rows) * vmap(model.b)(rows + 1)).sum()

    taped, rows = Tied(), Tensor([[0], [2]], anywhere)
    model, first, second = taped.fork(anywhere), Adam().init(), Adam().init()
    for own in rows:
        model = first.step(0.1, model, grad(loss)(model, own))
        taped = second.step(
            0.1, taped, GradientsParams.from_grads(loss(taped, own).backward(), taped)
        )
    assert_identical(model.fork(backend64), taped)
    assert type(grad(loss)(model, rows[0])._tensors[model.a.weight.id]) is Rows
    each = vmap(grad(loss), (None, 0))(model, rows)
    assert_same_gradients(
        each,
        GradientsParams._of(
            {id: ruda.stack([grad(loss)(model, x).get(id).detach() for x in rows]) for id in each}
        ),
    )


@compiled_or_not
def test_per_sample_gradients_equal_a_loop(anywhere, backend64, compiled):
    model, (x, y) = Net(backend64), data(anywhere)
    each = ruda.compile(vmap(grad(loss_of), (None, 0, 0)), enabled=compiled)
    grads = each(model.fork(anywhere), x, y)
    norms = vmap(GradientsParams.norm)(grads)
    for at in range(len(x)):
        expected = by_tape(model, x[at], y[at])
        assert_close(norms[at].detach(), expected.norm())
        for id, value in expected.items():
            assert_close(grads.get(id)[at].detach(), value)


def adapted_loss(model, x, y):
    grads = grad(loss_of)(model, x[:2], y[:2])
    values = {p.id: p.value - 0.3 * grads.get(p.id) for _, p in model.named_params()}
    return loss_of(model.with_values(values), x[2:], y[2:])


@compiled_or_not
def test_a_second_order_meta_gradient_agrees_with_finite_differences(backend64, compiled):
    model, batch = Net(backend64), data(backend64, 4)
    nested = ruda.compile(grad(adapted_loss), enabled=compiled)(model, *batch)
    taped = GradientsParams.from_grads(adapted_loss(model, *batch).backward(), model)
    assert_same_gradients(nested, taped)
    direction = {id: Tensor(normal(*x.shape), backend64) for id, x in taped.items()}

    def shifted(by):
        values = {p.id: p.value + direction[p.id] * by for _, p in model.named_params()}
        return adapted_loss(model.with_values(values), *batch).item()

    slope = (shifted(1e-6) - shifted(-1e-6)) / 2e-6
    assert sum((x * direction[id]).sum().item() for id, x in taped.items()) == pytest.approx(slope)
    forward = jvp(lambda model: adapted_loss(model, *batch), (model,), (direction,))[1]
    assert forward.item() == pytest.approx(slope)


def test_an_ensemble_is_made_run_and_trained_by_vmap(backend64):
    def member(_):
        last = nn.Linear(2, 2, initializer=nn.Initializer.orthogonal(), backend=backend64)
        return nn.Sequential(Net(backend64), nn.BatchNorm(2, backend=backend64), last)

    models, (x, y) = vmap(member)(Tensor.arange(2, backend64)), data(backend64)
    weights = models[0].first.weight.value
    assert weights.shape == (2, 3, 4) and (weights[0] != weights[1]).all()

    class Pick(ruda.module.ModuleMapper):
        def map_float(self, leaf):
            return leaf.map(lambda x: x[1])

        map_state = map_float

    second = models.map(Pick())
    losses = vmap(loss_of, (0, None, None))(models, x, y)
    grads, expected = GradientsParams.from_grads(losses.backward(), models), by_tape(second, x, y)
    for id, value in expected.items():
        assert_close(grads.get(id)[1], value)
    assert_close(models[1].running_var.value[1], second[1].running_var.value)
    assert (second[1].running_var.value != 1).all()


def test_valid_and_no_grad_stop_gradients_inside_transforms(backend64):
    model, (x, _) = Net(backend64), data(backend64)
    for frozen in (Module.valid, Module.no_grad):
        ours = grad(lambda m, frozen=frozen: vmap(lambda x: m(x) * frozen(m)(x))(x).sum())(model)
        loss = (model(x) * frozen(model)(x)).sum()
        assert_same_gradients(ours, GradientsParams.from_grads(loss.backward(), model))


@pytest.mark.parametrize("kind", ["Lstm", "MultiHeadAttention"])
def test_layers_with_loops_or_kernels_have_per_sample_gradients(backend64, kind):
    model = getattr(nn, kind)(2, 2, backend=backend64)
    x, mask = (
        Tensor(normal(2, 1, 3, 2), backend64),
        Tensor([[[1, 1, 0]], [[1, 0, 1]]], backend64) > 0,
    )

    def loss(model, x, mask):
        y = model(x, mask=mask)
        return (y[0] ** 2).sum()

    each = vmap(grad(loss), (None, 0, 0))(model.valid(), x.inner(), mask.inner())
    for at in range(2):
        for id, value in GradientsParams.from_grads(
            loss(model, x[at], mask[at]).backward(), model
        ).items():
            assert_close(each.get(id)[at], value)


def test_gradients_cross_devices_inside_transforms(device, second_device):
    def f(x):
        return (x.to_device(second_device) ** 2).sum()

    x = Tensor(normal(2, 3), device)
    grads = vmap(grad(f))(x)
    assert grads.backend == device
    assert_close(grads, 2 * x.numpy())
    assert_close(jvp(f, (x,), (x,))[1], (2 * x.numpy() ** 2).sum())


# Randomness


@compiled_or_not
def test_each_example_draws_its_own_numbers(device, compiled):
    def draw(x):
        return Tensor.random(4, ruda.Distribution.Default, device), nn.Dropout(0.5)(x)

    nested, x = ruda.compile(vmap(vmap(draw)), enabled=compiled), Tensor.ones((5, 6, 40), device)
    ruda.seed(3)
    numbers, masks = (y.numpy() for y in nested(x))
    assert len(np.unique(numbers)) == 120 and abs(numbers.mean() - 0.5) < 0.1
    assert len(np.unique(masks.reshape(30, 40), axis=0)) == 30
    assert not np.array_equal(nested(x)[0], numbers)
    ruda.seed(3)
    np.testing.assert_array_equal(vmap(vmap(draw))(x)[1], masks)


def test_all_derivatives_see_the_same_masks_under_vmap(backend):
    def dropped(x):
        return ruda.checkpoint(nn.Dropout(0.5), x)

    x = Tensor.ones((3, 10), backend).require_grad()
    y = vmap(dropped)(x)
    assert_close(x.grad(y.backward()), y.detach())
    for function in (
        lambda: jvp(vmap(dropped), (x,), (x,)),
        lambda: vmap(lambda x: jvp(dropped, (x,), (x,)))(x),
        lambda: grad(lambda x: ((y := vmap(dropped)(x)).sum(), y), has_aux=True)(x),
        lambda: vmap(grad(lambda x: ((y := dropped(x)).sum(), y), has_aux=True))(x),
    ):
        first, second = (y.detach().numpy() for y in function())
        assert_close(first, second)
        assert len(np.unique(first, axis=0)) == 3


def test_checkpoint_runs_again_under_each_transform(backend):
    calls = []

    def f(x):
        return ruda.checkpoint(lambda x: calls.append(1) or x.sin(), x).sum()

    x = Tensor(normal(2, 3), backend).require_grad()
    for run in (lambda: vmap(f)(x).backward(), lambda: grad(f)(x), lambda: vmap(grad(f))(x)):
        calls.clear()
        run()
        assert len(calls) == 2


@dataclass
class Adapted:
    model: Module
    grads: GradientsParams


def descended(model, grads):
    return model.with_values(
        {p.id: p.value - 0.3 * grads.get(p.id) for _, p in model.named_params()}
    )


def slope_of(model, x):
    return grad(lambda model: model(x).sin().sum())(model)


def adapted(state, x):
    return Adapted(descended(state.model, state.grads), slope_of(state.model, x) + state.grads)


# Each gives the model after a step of descent, and passes one part of that through `call`.
INNER_STEPS = {
    "gradients go in": lambda call, m, x: call(descended, m, slope_of(m, x)),
    "gradients come out": lambda call, m, x: descended(m, call(slope_of, m, x)),
    "a module comes out": lambda call, m, x: call(lambda m: descended(m, slope_of(m, x)), m),
    "a dataclass has both": lambda call, m, x: descended(
        **vars(call(adapted, Adapted(m, slope_of(m, x)), x))
    ),
}


@compiled_or_not
@pytest.mark.parametrize("how", ["grad", "backward", "grad of vmap"])
@pytest.mark.parametrize("name", INNER_STEPS)
def test_checkpoint_drops_the_tape_of_an_inner_step(backend64, name, how, compiled):
    model, runs = Net(backend64), []
    xs = Tensor(normal(2, 5, 3, dtype="float64"), backend64.inner)

    def checkpointed(function, *args):
        return ruda.checkpoint(lambda *args: runs.append(1) or function(*args), *args)

    def meta_gradients(call, model, xs):
        def loss(model, x):
            return INNER_STEPS[name](call, model, x)(x).cos().sum()

        if how == "backward":
            return GradientsParams.from_grads(loss(model, xs[0]).backward(), model)
        if how == "grad":
            return grad(loss)(model, xs[0])
        return grad(lambda model: vmap(loss, (None, 0))(model, xs).sum())(model)

    wanted = meta_gradients(lambda function, *args: function(*args), model, xs)
    found = ruda.compile(lambda *args: meta_gradients(checkpointed, *args), enabled=compiled)
    grads = found(model, xs)
    assert len(runs) == 2 and set(grads) == set(wanted)
    for id, value in wanted.items():
        assert_close(grads.get(id).detach(), value.detach())


def test_a_module_from_a_checkpoint_has_gradients_of_its_own(backend64):
    model, x = Net(backend64), Tensor(normal(5, 3, dtype="float64"), backend64)

    def both(model):
        return descended(model, slope_of(model, x)), model.fork(backend64)

    for made, wanted in zip(ruda.checkpoint(both, model), both(model)):
        found, wanted = (
            GradientsParams.from_grads(m(x).sum().backward(), m) for m in (made, wanted)
        )
        assert set(found) == set(wanted) and (found - wanted).norm().item() < 1e-12


@pytest.mark.parametrize("made", ["computed", "new"])
def test_a_module_from_a_checkpoint_gets_the_share_of_a_loss_beside_it(backend64, made):
    model, x = Net(backend64), Tensor(normal(5, 3, dtype="float64"), backend64)

    def with_loss(model):
        new = descended(model, slope_of(model, x)) if made == "computed" else model.fork(backend64)
        return new, (new(x) * model(x)).sum()

    found, wanted = (
        GradientsParams.from_grads((loss + new(x).sin().sum()).backward(), new)
        for new, loss in (ruda.checkpoint(with_loss, model), with_loss(model))
    )
    assert (found - wanted).norm().item() < 1e-12


@pytest.mark.parametrize("change", ["refilled", "consumed", "removed inside"])
def test_the_second_run_gets_gradients_as_the_first_did(backend, change):
    layer = nn.Linear(1, 1, bias=False, backend=backend)
    x, grads = Tensor([[1.0]], backend).require_grad(), GradientsParams()
    grads.register(id := layer.weight.id, Tensor([[2.0]], backend))
    read = GradientsParams.remove if change == "removed inside" else GradientsParams.get
    y = ruda.checkpoint(lambda state, x: x * read(state.grads, id), Adapted(layer, grads), x)
    if change == "refilled":
        grads.register(id, Tensor([[3.0]], backend))
    elif change == "consumed":
        layer = Sgd().init().step(0.1, layer, grads)
        y = ruda.checkpoint(lambda _, y: y * 1.0, grads, y)
    else:
        assert grads.is_empty()
    assert x.grad(y.backward()).item() == 2


def test_a_checkpoint_changes_the_callers_gradients_as_a_plain_call_does(backend):
    model, x = Net(backend), Tensor(normal(5, 3), backend)
    grads = slope_of(model, x)
    ruda.checkpoint(lambda grads: grads.remove(model.last.weight.id) * 2, grads)
    assert model.last.weight.id not in grads


def test_a_checkpoint_may_return_what_is_on_an_inner_tape(backend):
    model, x = Net(Autodiff(backend)), Tensor(normal(5, 3), Autodiff(backend)).require_grad()
    lowered, y = ruda.checkpoint(lambda m, x: (m.astype("float64"), x.sin().inner()), model, x)
    lowered = ruda.checkpoint(lambda m: m.to_device(backend), lowered)
    assert lowered.last.weight.value.backend == backend
    assert_close(x.inner().grad(y.backward()), np.cos(x.numpy()))


# What is refused


def test_a_refusal_names_its_cause(backend):
    x, model = Tensor(normal(2, 3), backend), nn.Linear(3, 1, backend=backend)
    norm, optim, kept = nn.BatchNorm(1, backend=backend), Sgd().init(), []
    vmap(lambda x: kept.append(x))(x)

    def closing(w):
        return ruda.custom_gradient(lambda x: (x * w, lambda g: g))

    def hosted(x):
        return ruda.on_host(np.sin, x.shape, x.dtype, x)

    def by_numpy(x):
        return x, lambda g: Tensor(g.numpy(), g.backend)

    def stepping(model):
        return optim.step(0.1, model, grad(lambda model: model(x).sum())(model))

    refusals = {
        "cannot be read, as by if": lambda: vmap(lambda x: x if x.sum() > 0 else -x)(x),
        "boolean index": lambda: vmap(lambda x: x[x > 0])(x),
        "as a BatchNorm in training": lambda: vmap(lambda x: norm(x[:, None]))(x),
        "backward cannot be used on a tensor in vmap": lambda: vmap(lambda x: x.backward())(x),
        "require_grad cannot be used on a tensor in grad": lambda: grad(Tensor.require_grad)(x),
        "backward cannot be used": lambda: vmap(lambda v: model(x).backward(gradient=v))(
            x.T[..., None]
        ),
        "takes no further decorator": lambda: vmap(Tensor.from_inner)(x),
        "as an optimizer or a record would": lambda: vjp(stepping, model),
        "used after that call": lambda: kept[0] + x,
        "sin has no derivative": lambda: grad(lambda x: hosted(x).sum())(x),
        "on_host: sin has no": lambda: jvp(lambda x: hosted(x) * 2, (x,), (x,)),
        "reads the value of its gradient": lambda: jvp(ruda.custom_gradient(by_numpy), (x,), (x,)),
        "vmap: cannot reach the tensors": lambda: vmap(lambda p, x: x)(SimpleNamespace(w=x), x),
        "vjp: cannot reach the tensors": lambda: vjp(lambda x: SimpleNamespace(w=x), x),
        "jvp: cannot reach the tensors": lambda: jvp(id, *[(SimpleNamespace(w=x),)] * 2),
        "pass every tensor": lambda: grad(lambda w: closing(w)(w * 2).sum())(x),
        "that it uses": lambda: jvp(
            lambda w: grad(lambda x: closing(w)(x).sum())(w * 2), (x,), (x,)
        ),
        r"float of shape \(\), got float32 of shape \(2, 3\)": lambda: grad(lambda x: x)(x),
        "use has_aux=True": lambda: grad(lambda x: (x.sum(), x))(x),
        "must return a pair": lambda: grad(Tensor.sum, has_aux=True)(x),
        "only floats have gradients": lambda: grad(Tensor.sum)(x > 0),
        "a str has no gradient": lambda: grad(len)(["a", x]),
        "no argument is or holds a tensor": lambda: grad(lambda x: x * x)(3.0),
        "among the 1 positional": lambda: grad(Tensor.sum, 1)(x),
        "expected a function": lambda: vmap(x),
        "has 2 examples, but shape \\(3, 1\\) has 3": lambda: vmap(lambda x, m: m(x))(x, model),
        "has no axis 2": lambda: vmap(abs, 2)(x),
        r"in_axes has the items \[0, 1\]": lambda: vmap(abs, (0, 0))(x),
        "in_axes needs at least one": lambda: vmap(abs, None)(x),
        "in_axes holds integers": lambda: vmap(abs, 0.5)(x),
        "out_axes: axis 2": lambda: vmap(abs, 0, 2)(x),
        "differs between examples": lambda: vmap(abs, 0, None)(x),
        r"got a derivative of shape \(3, 2\)": lambda: jvp(abs, (x,), (x.T,)),
        "cannot be the derivative of a tuple": lambda: vjp(lambda x: (x, x), x)[1](x),
        "is a GradientsParams": lambda: jvp(lambda m: m(x), (model,), (model,)),
        "are tuples": lambda: jvp(abs, x, x),
    }
    for message, call in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert vmap(abs)(x).backend == backend and not ruda.tensor.tracing.current.levels
    assert repr(kept[0]).startswith("vmap of Tensor([[")
