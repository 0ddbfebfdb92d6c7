"""`ctc_loss` against a sum over every alignment, and against PyTorch where that sum is too long."""

import itertools
import math

import numpy as np
import pytest

import ruda
from ruda import Autocast, Autodiff, NumpyBackend, Tensor, nn
from ruda.backend import numpy_backend
from ruda.tensor.composites import ctc
from tests.oracles import LAYOUTS, Draws, assert_agrees, assert_close, laid_out, normal
from tests.recording import optional
from tests.tensor.test_ops import Spy

torch = optional("torch")


@pytest.fixture(params=["eager", "compiled", "nested", "outside"])
def run(request, device):
    """The loss and its gradient, by the kernels or the decomposition, with or without its rule."""
    inner = {"nested": Autodiff(device), "outside": Spy(device)}.get(request.param, device)

    def both(x, *rest, **options):
        return with_gradient(Autodiff(inner), x, *rest, **options, compiled=is_compiled)

    is_compiled = request.param == "compiled"
    return both


def with_gradient(backend, x, *rest, compiled=False, layout="contiguous", **options):
    def function(x, *rest):
        x = x.require_grad()
        loss = nn.ctc_loss(x, *rest, **{"reduction": "none"} | options)
        return loss.detach(), x.grad(loss.backward())

    tensors = [laid_out(array, backend, layout) for array in (x, *rest)]
    return [y.numpy() for y in ruda.compile(function, enabled=compiled)(*tensors)]


def by_enumeration(x, targets, input_lengths, target_lengths, blank=0):
    losses, gradient = np.zeros(x.shape[1]), np.zeros(x.shape)
    for at, (target, frames, count) in enumerate(zip(targets, input_lengths, target_lengths)):
        total = 0.0
        for path in itertools.product(range(x.shape[2]), repeat=frames):
            if [c for c, _ in itertools.groupby(path) if c != blank] == list(target[:count]):
                cells = np.arange(frames), at, np.array(path, int)
                total += (chance := np.exp(x[cells].astype("float64").sum()))
                gradient[cells] -= chance
        losses[at] = -math.log(total) if total else math.inf
        gradient[:, at] /= total or 1
    return losses.astype(x.dtype), gradient.astype(x.dtype)


def awkward_batch():
    """Scores that are not normalized, so that only the true gradient passes."""
    rows = [
        ([1, 2, 1], 5, 3),
        ([1, 1, 1], 5, 3),  # just enough frames for the repeats
        ([2, 2, 2], 4, 3),  # too few
        ([2, 2, -1], 4, 2),
        ([0, 99, -1], 3, 0),
        ([-1, -1, -1], 0, 0),
        ([1, -1, -1], 0, 1),
        ([1, 2, 0], 5, 2),  # with some chances of 0
        ([1, 2, 0], 4, 2),  # with no chance of a 2
        ([2, 7, 7], 1, 1),
    ]
    targets, input_lengths, target_lengths = map(np.array, zip(*rows))
    x = normal(5, len(rows), 3)
    x[[0, 2, 3, 4], 7, [0, 1, 0, 2]] = x[:, 8, 2] = -math.inf
    x[np.arange(5)[:, None] >= input_lengths] = math.nan
    x[4, 2] = math.inf
    return x, targets, input_lengths, target_lengths


def test_against_every_alignment(run):
    batch = awkward_batch()
    (losses, gradient), expected = run(*batch), by_enumeration(*batch)
    assert np.isinf(losses).nonzero()[0].tolist() == [2, 6, 8]
    assert_close(losses, expected[0], 1e-6)
    assert_close(gradient, expected[1], 1e-6)
    assert not gradient[~np.isfinite(batch[0])].any()


def test_reductions_and_zero_infinity(backend):
    batch = awkward_batch()
    losses, gradient = by_enumeration(*batch)
    shares = (1 / np.maximum(batch[3], 1) / len(losses)).astype("float32")
    finite = np.where(np.isinf(losses), 0, losses)
    for reduction, weights in {"sum": np.ones_like(shares), "mean": shares}.items():
        assert with_gradient(backend, *batch, reduction=reduction)[0] == math.inf
        results = with_gradient(backend, *batch, reduction=reduction, zero_infinity=True)
        assert_close(results[0], (finite * weights).sum())
        assert_close(results[1], gradient * weights[:, None])


@pytest.mark.parametrize("shape", [(0, 2, 1), (3, 0, 2), (3, 12, 0), (0, 40, 1), (1, 1, 1)])
def test_sizes_of_zero_and_one(run, shape):
    time, batch, most = shape
    x, lengths = normal(time, batch, 2), [np.full(batch, size) for size in (time, most)]
    arrays = x, np.zeros((batch, most), int), *lengths
    for result, expected in zip(run(*arrays, blank=-1), by_enumeration(*arrays, blank=1)):
        assert_close(result, expected)


def test_a_nan_in_a_frame_spoils_only_its_own_sequence(backend):
    x, *rest = awkward_batch()
    expected, x[2, 0, 2] = by_enumeration(x, *rest), math.nan
    losses, gradient = with_gradient(backend, x, *rest, zero_infinity=True)
    assert np.isnan(losses[0]) and np.isnan(gradient[:, 0]).any()
    assert_close(gradient[:, 1:], expected[1][:, 1:])


def seeded_batch(seed, time, batch, classes, most, dtype="float32"):
    draw = Draws(seed)
    logits = normal(time, batch, classes, seed=seed, dtype="float64") * 3
    x = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    input_lengths = [time, *draw.integers(time * 3 // 4, time, batch - 1)]
    target_lengths = [most, *draw.integers(0, most, batch - 1)]
    targets = draw.indices(classes - 1, (batch, most)) + 1
    return x.astype(dtype), targets, np.array(input_lengths), np.array(target_lengths)


def check_with_torch(backend, batch, tolerance, **how):
    """PyTorch computes in float64. Its gradient has an extra exp(x) in each frame."""
    x, *rest = batch

    def ask():
        peer = torch.tensor(x.astype("float64"), requires_grad=True)
        losses = torch.nn.functional.ctc_loss(peer, *map(torch.tensor, rest), reduction="none")
        losses.sum().backward()
        extra = np.exp(x.astype("float64")) * (np.arange(len(x))[:, None] < rest[1])[..., None]
        return losses.detach().numpy().astype(x.dtype), (peer.grad.numpy() - extra).astype(x.dtype)

    assert_agrees(torch, with_gradient(backend, *batch, **how), ask, tolerance)


def test_targets_that_end_in_every_lane_of_a_vector(backend):
    x, targets, *_ = seeded_batch(0, 70, 35, 4, 34)
    for layout in LAYOUTS:
        check_with_torch(
            backend, (x, targets, 70 - np.arange(35) % 3, np.arange(35)), 2e-6, layout=layout
        )


def test_long_inputs_keep_the_precision_of_float32(backend):
    """A sum of logarithms in float32 would leave about two digits of this gradient."""
    check_with_torch(backend, seeded_batch(1, 1500, 2, 20, 100), 1e-5)


def test_float64(backend64):
    check_with_torch(backend64, seeded_batch(2, 24, 2, 4, 10, "float64"), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_seeded_sizes(run, torch, seed):
    draw = Draws(seed)
    most = draw.integer(1, 40)
    x, *rest = seeded_batch(seed, 3 * most + 2, draw.integer(1, 20), draw.integer(2, 70), most)
    peer = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    losses = torch.nn.functional.ctc_loss(peer.log_softmax(-1), *map(torch.tensor, rest), 0, "none")
    losses.sum().backward()
    found, gradient = run(x, *rest)
    assert_close(found, losses.detach().float())
    assert_close(gradient - np.exp(x) * gradient.sum(-1, keepdims=True), peer.grad.float())


def test_second_derivatives_are_finite_at_minus_infinity_and_in_padding(device):
    x, *rest = awkward_batch()
    direction, step = normal(*x.shape, dtype="float64"), 1e-5
    leaf = Tensor(x, Autodiff(Autodiff(device)), "float64").require_grad()
    gradient = leaf.grad(nn.ctc_loss(leaf, *rest, reduction="sum").backward())
    second = leaf.grad((gradient * direction).backward())
    above, below = (by_enumeration(x + direction * shift, *rest)[1] for shift in (step, -step))
    assert_close(second, (above - below) / (2 * step), 1e-8)


def test_gradients_for_each_sequence_under_vmap_and_slopes_by_jvp(device):
    def loss(x, *rest):
        return nn.ctc_loss(x[:, None], *(y[None] for y in rest), reduction="sum")

    batch = awkward_batch()
    (x, *rest), gradient = (Tensor(y, device) for y in batch), by_enumeration(*batch)[1]
    assert_close(ruda.vmap(ruda.grad(loss), (1, 0, 0, 0), 1)(x, *rest), gradient)
    direction = normal(*x.shape, seed=1)
    slopes = ruda.jvp(lambda x: nn.ctc_loss(x, *rest, reduction="none"), (x,), (direction,))[1]
    assert_close(slopes, (gradient * direction).sum((0, 2)))


def test_half_precision_is_rounded_once_and_stays_wide_under_autocast(device):
    x, *rest = seeded_batch(3, 30, 2, 4, 5, "float16")
    losses, gradient = with_gradient(Autodiff(device), x.astype("float32"), *rest)
    for inner, dtype in {device: "float16", Autocast(device, "float16"): "float32"}.items():
        results = with_gradient(Autodiff(inner), x, *rest)
        assert_close(results[0], losses.astype(dtype), 0)
        assert_close(results[1], gradient.astype("float16"), 0)


def test_lists_and_any_integer_dtype(backend):
    x, *rest = seeded_batch(4, 9, 2, 4, 3)
    expected = nn.ctc_loss(Tensor(x, backend), *(Tensor(array, backend) for array in rest))
    assert_close(nn.ctc_loss(Tensor(x, backend), *(array.tolist() for array in rest)), expected, 0)
    narrow = map(Tensor, rest, [backend.inner] * 3, ["uint8", "int32", "uint64"])
    assert_close(nn.ctc_loss(Tensor(x, backend), *narrow), expected, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_bad_lengths_and_labels(device, compiled):
    function = ruda.compile(nn.ctc_loss, enabled=compiled)
    x, good = Tensor(normal(6, 2, 4), device), [[[1, 2], [3, -1]], [6, 5], [2, 1]]
    expected = function(x, *(Tensor(array, device) for array in good)).item()
    for at, bad, message in [
        (0, [[1, 4], [3, -1]], "targets holds 4, but the classes are 0 to 3"),
        (0, [[1, 2], [-1, -1]], "targets holds -1, but the classes are 0 to 3"),
        (0, [[1, 0], [3, 0]], "a target holds the blank among its first 2 labels"),
        (1, [6, 7], "input_lengths holds 7, but log_probs has 6 frames"),
        (1, [-1, 5], "input_lengths holds -1"),
        (2, [3, 1], "target_lengths holds 3, but targets has 2 columns"),
        (2, [2, -2], "target_lengths holds -2"),
    ]:
        arrays = [*good[:at], bad, *good[at + 1 :]]
        with pytest.raises(IndexError, match=f"^ctc_loss: {message}"):
            function(x, *(Tensor(array, device) for array in arrays)).item()
    assert function(x, *(Tensor(array, device) for array in good)).item() == expected


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"log_probs": normal(6, 4)}, ValueError, r"log_probs of shape \(time, batch, classes\)"),
        ({"targets": [1, 2, 3]}, ValueError, r"targets of shape \(2, labels\), got \(3,\)"),
        ({"targets": [[1.0], [2.0]]}, TypeError, "targets: indices must be integers"),
        ({"input_lengths": [6]}, ValueError, r"input_lengths of shape \(2\)"),
        ({"target_lengths": 1}, ValueError, r"target_lengths of shape \(2\)"),
        ({"blank": 4}, ValueError, "blank is 4, but log_probs has 4 classes"),
        ({"blank": 0.0}, TypeError, "blank must be an integer"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be one of"),
        ({"zero_infinity": "no"}, ValueError, "zero_infinity must be one of"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"targets": [[1], [2]], "input_lengths": [6, 6], "target_lengths": [1, 1]}
    arguments = {"log_probs": normal(6, 2, 4)} | good | change
    with pytest.raises(error, match=f"^ctc_loss: .*{message}"):
        nn.ctc_loss(Tensor(arguments.pop("log_probs"), NumpyBackend()), **arguments)


def test_the_work_of_planning_does_not_grow_with_the_frames(device, monkeypatch):
    steps, decompose = [], ctc.CTC_STEP.decompose
    monkeypatch.setattr(ctc.CTC_STEP, "decompose", lambda *xs: steps.append(1) or decompose(*xs))
    with_gradient(Autodiff(device), *seeded_batch(5, 101, 2, 4, 5), compiled=True)
    assert len(steps) <= 3


def test_lengths_that_keep_changing_are_not_planned_anew(kernels, monkeypatch):
    backend, planned, plan = Autodiff(NumpyBackend(32)), [], numpy_backend.Plan
    batches = [seeded_batch(at, 40 + at, 3, 5, 3 + at) for at in range(10)]
    expected = with_gradient(backend, *batches[-1], compiled=True, reduction="mean")
    for batch in batches[:5]:
        with_gradient(backend, *batch, reduction="mean")
    monkeypatch.setattr(numpy_backend, "Plan", lambda *xs: planned.append(xs) or plan(*xs))
    results = [with_gradient(backend, *batch, reduction="mean") for batch in batches[5:]]
    assert not planned
    for result, exact in zip(results[-1], expected):
        assert_close(result, exact, 0)
