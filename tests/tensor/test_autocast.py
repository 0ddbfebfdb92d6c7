"""`Autocast` follows `torch.autocast`, and works wherever a backend does."""

import pickle

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, Module, NumpyBackend, Tensor, nn
from ruda.optim import AdamW, LossScaler, Sgd
from tests.capture.helpers import assert_same_state, gradients
from tests.train.helpers import bits, noisy_run

random = np.random.default_rng
HALVES = ["bfloat16", "float16"]
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}


@pytest.fixture(autouse=True)
def _needs_bfloat16():
    pytest.importorskip("ml_dtypes")


@pytest.fixture
def mixed(device):
    return Autodiff(Autocast(device, "bfloat16"))


def normal(backend, *shape, seed=0):
    return Tensor(random(seed).standard_normal(shape), backend)


def distance(got, wanted):
    """Relative to the whole, since an element may be a small difference of rounded terms."""
    got, wanted = (np.asarray(x, "float64") for x in (got, wanted))
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


class Everything(Module):
    """Each kind of layer that `Autocast` treats in its own way."""

    def __init__(self, backend):
        self.stem = nn.Conv2d(2, 8, 3, stride=2, padding=1, bias=False, backend=backend)
        self.norm = nn.BatchNorm(8, backend=backend)
        self.attention = nn.MultiHeadAttention(8, 2, bias=False, backend=backend)
        self.lstm = nn.Lstm(8, 6, backend=backend)
        self.out = nn.Linear(6, 3, backend=backend)

    def forward(self, x):
        tokens = nn.gelu(self.norm(self.stem(x))).flatten(2).swapaxes(1, 2)
        tokens = tokens + self.attention(tokens, causal=True)
        return self.out(self.lstm(tokens)[0][:, -1])


def batch(backend, seed=0):
    return normal(backend, 4, 2, 5, 4, seed=seed), Tensor(random(seed).integers(3, size=4), backend)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_dtype_of_each_kind_of_op(device, dtype):
    backend = Autodiff(Autocast(device, dtype))
    x, labels = normal(backend, 2, 4, 4, 4), Tensor.zeros((2, 4, 4), backend, "int64")
    half, on = x.astype(dtype), {"backend": backend}
    narrow = [x @ x, x @ half, ruda.einsum("abcd,abed,abef->acf", x, x, x), nn.attention(x, x, x)]
    narrow += [nn.Linear(4, 3, **on)(x), nn.Conv2d(4, 3, 2, **on)(x)]
    narrow += [nn.ConvTranspose2d(4, 3, 2, **on)(x), nn.LoraLinear(nn.Linear(4, 3, **on), 2)(x)]
    narrow += [nn.gelu(half), half * 2, half.max(), nn.MaxPool2d(2)(half), nn.Dropout(0.5)(half)]
    assert [y.dtype for y in narrow] == [half.dtype] * len(narrow)
    wide = [
        half.sum(),
        half.sum(()),
        half.mean(1),
        half.var(),
        half.std(),
        half.norm(),
        half.logsumexp(),
    ]
    wide += [half.cumsum(1), half.prod(1), ruda.einsum("abcd->a", half), half + x, x.exp()]
    wide += [nn.softmax(half), nn.log_softmax(half), nn.LayerNorm(4, **on)(half)]
    wide += [nn.InstanceNorm(4, affine=False, **on)(half), nn.BatchNorm(4, **on).valid()(half)]
    wide += [nn.cross_entropy(half, labels, **x) for x in ({}, {"ignore_index": 1})]
    pairs = nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.kl_div_loss, nn.cross_entropy
    wide += [loss(half, half.abs()) for loss in (*pairs, nn.binary_cross_entropy_with_logits)]
    assert [y.dtype for y in wide] == [np.float32] * len(wide)
    double, whole = x.astype("float64"), labels @ labels
    assert [(double @ x).dtype, double.sum().dtype, whole.dtype] == ["float64", "float64", "int64"]


def test_a_sum_and_a_loss_are_never_rounded(device):
    x = Tensor.full((2, 40_001), 2, Autocast(device, "float16"), "float16")
    assert x.sum(1).tolist() == [80_002] * 2  # which float16 cannot hold
    loss = nn.cross_entropy(x, Tensor([0, 1], device))
    assert loss.item() == pytest.approx(np.log(40_001), rel=1e-6)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_loss_does_not_round_integer_targets(device, is_mixed):
    x = Tensor([2048, 60_000], Autocast(device, "float16") if is_mixed else device, "float16")
    losses = nn.l1_loss(x, Tensor([2049, 70_000], device), reduction="none")
    assert losses.tolist() == [1, 10_000]


def in_torch(torch, name, xs):
    functional = torch.nn.functional
    if name == "linear":
        return functional.linear(xs[0], xs[1].T, xs[2])
    if name == "conv":
        return functional.conv2d(*xs, stride=2, padding=1)
    if name == "depthwise":
        return functional.conv2d(*xs, padding=1, groups=8)
    if name == "attention":
        return functional.scaled_dot_product_attention(*xs, is_causal=True)
    return xs[0] @ xs[1]


def in_ruda(name, xs, backend):
    if name in ("matmul", "attention"):
        return xs[0] @ xs[1] if name == "matmul" else nn.attention(*xs, causal=True)
    layer = {
        "linear": lambda: nn.Linear(33, 7, backend=backend),
        "conv": lambda: nn.Conv2d(5, 6, 3, 2, 1, backend=backend),
        "depthwise": lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, backend=backend),
    }[name]()
    return layer.with_values({layer.weight.id: xs[1], layer.bias.id: xs[2]})(xs[0])


SHAPES = {
    "matmul": [(3, 9, 33), (33, 7)],
    "linear": [(9, 33), (33, 7), (7,)],
    "conv": [(2, 5, 7, 8), (6, 5, 3, 3), (6,)],
    "depthwise": [(2, 8, 5, 6), (8, 1, 3, 3), (8,)],
    "attention": [(2, 2, 19, 8)] * 3,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", SHAPES)
def test_products_and_their_gradients_follow_pytorch(device, torch, name, dtype, compiled):
    arrays = [random(at).standard_normal(x, "float32") for at, x in enumerate(SHAPES[name])]
    narrow, seed = getattr(torch, dtype), None

    def oracle(is_autocast):
        """Without autocast: exact on the rounded inputs, with each result rounded once."""
        nonlocal seed
        xs = [torch.tensor(x, requires_grad=True) for x in arrays]
        with torch.autocast("cpu", narrow, enabled=is_autocast):
            y = in_torch(torch, name, xs if is_autocast else [x.to(narrow).double() for x in xs])
        seed = random(9).standard_normal(y.shape, "float32")
        (y.to(narrow) * torch.tensor(seed)).sum().backward()
        return y.detach().to(narrow).float(), *(x.grad for x in xs)

    autocast, exact = oracle(True), oracle(False)
    backend = Autodiff(Autocast(device, dtype))

    @ruda.compile(enabled=compiled)
    def run(seed, *xs):
        xs = [x.require_grad() for x in xs]
        y = in_ruda(name, xs, backend)
        grads = (y * seed).sum().backward()
        return y.inner(), [x.grad(grads) for x in xs]

    y, grads = run(*(Tensor(x, backend) for x in (seed, *arrays)))
    assert (y.dtype.name, {x.dtype.name for x in grads}) == (dtype, {"float32"})
    for got, theirs, best in zip((y, *grads), autocast, exact, strict=True):
        # Some of PyTorch's kernels round their partial sums. Attention rounds its weights and their
        # gradients, which takes PyTorch's own results 0.4 to 1.0 roundings from the exact ones.
        assert distance(got.numpy(), theirs) < 1.5 * ROUNDING[dtype]
        assert (
            distance(got.numpy(), best) < (1.5 if name == "attention" else 0.15) * ROUNDING[dtype]
        )


@pytest.mark.parametrize("dtype", HALVES)
def test_training_follows_pytorch(device, torch, dtype):
    backend = Autodiff(Autocast(device, dtype))
    on = {"backend": backend}
    layers = [nn.Linear(12, 32, **on), nn.LayerNorm(32, **on), nn.Gelu(), nn.Linear(32, 5, **on)]
    model, optim = nn.Sequential(*layers), Sgd().init()
    theirs = torch.nn.Sequential(
        torch.nn.Linear(12, 32), torch.nn.LayerNorm(32), torch.nn.GELU(), torch.nn.Linear(32, 5)
    )
    starts = [np.array(param.value.numpy()) for _, param in model.named_params()]
    for param, start in zip(theirs.parameters(), starts, strict=True):
        param.data = torch.tensor(start.T.copy())
    their_optim = torch.optim.SGD(theirs.parameters(), 0.3)
    for seed in range(10):
        x = random(seed).standard_normal((64, 12), "float32")
        loss = nn.cross_entropy(model(Tensor(x, backend)), Tensor(x[:, :5].argmax(1), backend))
        with torch.autocast("cpu", getattr(torch, dtype)):
            logits = theirs(torch.tensor(x))
            wanted = torch.nn.functional.cross_entropy(logits, torch.tensor(x[:, :5].argmax(1)))
        assert loss.item() == pytest.approx(wanted.item(), rel=ROUNDING[dtype])
        model = optim.step(0.3, model, gradients(loss, model))
        their_optim.zero_grad()
        wanted.backward()
        their_optim.step()
    for (_, ours), param, start in zip(model.named_params(), theirs.parameters(), starts):
        moves = ours.value.numpy() - start, param.detach().numpy().T - start
        assert ours.value.dtype == "float32" and distance(*moves) < 2 * ROUNDING[dtype]


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_near_those_of_float32(device, mixed, compiled):
    exact = Everything(Autodiff(device))
    run = ruda.compile(lambda m, x, y: gradients(nn.cross_entropy(m(x), y), m), enabled=compiled)
    got, wanted = run(exact.to_device(mixed), *batch(device)), run(exact, *batch(device))
    for path, param in exact.named_params():
        assert got.get(param.id).dtype == "float32"
        assert 0 < distance(got.get(param.id).numpy(), wanted.get(param.id).numpy()) < 0.04, path


@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_scaler_saves_gradients_from_underflow_and_skips_an_overflow(device, compiled):
    backend = Autodiff(Autocast(device, "float16"))
    start = nn.Linear(1, 1, bias=False, initializer=nn.Initializer.zeros(), backend=backend)

    def train(scale, steps):
        scaler, model = LossScaler(scale), start
        optim = Sgd().init(loss_scaler=scaler)

        @ruda.compile(enabled=compiled)
        def step(model, optim, scaler):
            loss = model(Tensor.ones((1, 1), device)).sum() * 2.0**-30
            return optim.step(2.0**30, model, gradients(scaler.scale(loss), model))

        for _ in range(steps):
            model = step(model, optim, scaler)
        return model.weight.value.item(), scaler.loss_scale

    assert train(1.0, 1) == (0, 1)
    assert train(2.0**47, 3) == (-1, 2.0**45)  # float16 ends below 2**16


def test_valid_keeps_the_casts_and_a_record_does_not(device, mixed, tmp_path):
    model, (x, _) = Everything(mixed), batch(device)
    y = model.valid()(x)
    assert (y.backend, y.dtype.name) == (Autocast(device), "bfloat16")
    assert model.valid().train().out.weight.value.backend == mixed
    model.save_file(tmp_path / "model.ruda")
    plain = Everything(Autodiff(device)).load_file(tmp_path / "model.ruda")
    assert bits(plain) == bits(model) and plain(x).dtype == "float32"
    assert bits(pickle.loads(pickle.dumps(model))) == bits(model)
    assert pickle.loads(pickle.dumps(mixed)) == mixed != Autodiff(Autocast(device, "float16"))


def test_compiled_steps_follow_eager_ones(mixed):
    def train(compiled):
        ruda.seed(0)
        model, optim = Everything(mixed), Sgd().init()

        @ruda.compile(enabled=compiled)
        def step(model, optim, x, y):
            return optim.step(0.1, model, gradients(nn.cross_entropy(model(x), y), model))

        for seed in range(3):
            model = step(model, optim, *batch(mixed, seed))
        return model

    assert_same_state(train(True), train(False), 1e-4)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_learner_resumes_with_the_same_bits(device, dtype, tmp_path):
    def fit(folder, epochs):
        learner, *loaders = noisy_run(Autodiff(Autocast(device, dtype)), folder)
        return learner.fit(*loaders, epochs=epochs)

    fit(tmp_path / "parts", 1)
    assert bits(fit(tmp_path / "parts", 3)) == bits(fit(tmp_path / "whole", 3))


def test_the_tape_keeps_no_float32_copy_of_a_narrow_input(mixed):
    layer, x = nn.Linear(4, 4, backend=mixed), normal(mixed, 3, 4).astype("bfloat16")
    with ruda.profile() as seen:
        layer(x.require_grad())
    assert sorted(x.name for x in seen.timings if "cast" in x.name) == ["cast (4, 4)", "cast (4,)"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scan_is_traced_once_and_has_a_float32_carry(device, mixed, compiled):
    calls = []

    @ruda.compile(enabled=compiled)
    def run(w, xs):
        w = w.require_grad()

        def step(h, x):
            calls.append(None)
            return (h @ w + x @ w).tanh(), h

        last, _ = ruda.scan(step, xs[0], xs)
        return last.inner(), w.grad(last.sum().backward())

    w, xs = random(0).normal(size=(5, 5)) / 4, random(1).normal(size=(9, 2, 5))
    last, grad = run(Tensor(w, mixed), Tensor(xs, mixed))
    assert len(calls) <= 2 and last.dtype == grad.dtype == "float32"
    for got, wanted in zip((last, grad), run(*(Tensor(x, Autodiff(device)) for x in (w, xs)))):
        assert 0 < distance(got.numpy(), wanted.numpy()) < 0.02


def test_a_carry_that_starts_narrow_is_not_rounded(mixed):
    xs, w = Tensor.ones((1000, 1, 1), mixed), Tensor.ones((1, 1), mixed)
    assert ruda.scan(lambda total, x: (total + x @ w, None), xs[0] @ w * 0, xs)[0].item() == 1000


@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_narrow_carry_may_come_from_the_plain_device(device, mixed, length):
    w, xs = Tensor.eye(2, mixed), Tensor.ones((length, 2), device, "bfloat16")
    last, _ = ruda.scan(lambda h, x: (h @ w + x, None), xs.sum(0), xs)
    assert last.tolist() == [2 * length] * 2


@pytest.mark.parametrize("are_swapped", [False, True])
def test_a_scan_refuses_to_mix_backends_as_a_loop_does(device, mixed, are_swapped):
    for pair in [(Autodiff(device), Autocast(device)), (Autodiff(device), mixed)]:
        for_w, for_xs = pair[::-1] if are_swapped else pair
        w, xs = normal(for_w, 2, 2), normal(for_xs, 3, 2)
        with pytest.raises(ValueError, match="move one with to_device"):
            ruda.scan(lambda h, x, w=w: (h @ w + x, None), xs[0], xs)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("where", ["outside", "in a scan", "in a scan without a tape"])
def test_one_product_can_run_in_float32(device, mixed, where, compiled):
    plain, near_one = Autodiff(device), 1 + 2.0**-10

    @ruda.compile(enabled=compiled)
    def run(w, xs):
        w = w.require_grad()

        def step(h, _):
            return (h.to_device(plain) @ w.to_device(plain)).to_device(mixed), None

        y = step(step(xs[0], 0)[0], 0)[0] if where == "outside" else ruda.scan(step, xs[0], xs)[0]
        return y.inner(), w.grad(y.backward())

    xs = Tensor.ones((2, 1, 1), mixed.inner if "without" in where else mixed)
    y, grad = run(Tensor([[near_one]], mixed), xs)
    assert (y.item(), grad.item(), grad.backend) == (near_one**2, 2 * near_one, mixed.inner)


def test_a_second_derivative(device):
    x = Tensor([[0.5, -1.0]], Autodiff(Autodiff(Autocast(device)))).require_grad()
    y = nn.softmax(x @ Tensor.eye(2, device))
    slope = x.grad(y[0, 0].backward())
    p = 1 / (1 + np.exp(-1.5))
    assert y.dtype == "float32"
    assert x.grad(slope[0, 0].backward())[0, 0].item() == pytest.approx(
        p * (1 - p) * (1 - 2 * p), rel=0.02
    )


def test_the_cache_is_narrow_and_merged_adapters_are_not(device, mixed):
    attention, x = nn.MultiHeadAttention(8, 2, backend=mixed).valid(), normal(device, 1, 3, 8)
    y, cache = attention.forward_cached(x, attention.new_cache(1, 5))
    assert cache.keys.dtype == y.dtype == "bfloat16"
    assert distance(y.numpy(), attention(x, causal=True).numpy()) < 2.0**-8
    layer = nn.LoraLinear(nn.Linear(8, 8, backend=Autodiff(device)), 2)
    layer = layer.replace(lora_b=layer.lora_b.map(lambda _: normal(Autodiff(device), 2, 8)))
    assert bits(layer.to_device(mixed).map(nn.MergeLora())) == bits(layer.map(nn.MergeLora()))


def test_the_optimizers_state_loads_onto_it(mixed):
    model, optim = Everything(mixed), AdamW().init()
    x, y = batch(mixed)
    model = optim.step(0.1, model, gradients(nn.cross_entropy(model(x), y), model))
    resumed = AdamW().init().load_record(optim.to_record(), model)
    grads = [gradients(nn.cross_entropy(model(x), y), model) for _ in range(2)]
    stepped = [x.step(0.1, model, own).out for x, own in zip((optim, resumed), grads)]
    assert bits(stepped[0]) == bits(stepped[1]) != bits(model.out)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((NumpyBackend(), "float32"), ValueError, 'dtype must be "bfloat16" or "float16"'),
        ((NumpyBackend(), "bf16"), TypeError, "dtype bf16 is not supported"),
        ((NumpyBackend(0, "float64"), "float16"), ValueError, "computes in float32"),
        ((Autocast(NumpyBackend(), "float16"),), ValueError, "computes in float32"),
        ((Autodiff(NumpyBackend()),), ValueError, "goes under the tape"),
        (("cuda",), TypeError, "Autocast: expected a backend"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Autocast(*arguments)
