import functools
import math

import numpy as np
import pytest

from ruda import Tensor, nn
from tests.nn.helpers import TOLERANCE
from tests.oracles import Draws, assert_close, check_against_torch, normal
from tests.recording import optional

torch = optional("torch")
REDUCTIONS = "mean", "sum", "none"
pytestmark = pytest.mark.filterwarnings("ignore:reduction")  # PyTorch's advice on kl_div


@pytest.fixture
def check(backend):
    return functools.partial(check_against_torch, torch, backend, tolerance=TOLERANCE)


def check_cross_entropy(check, draw, shape, reduction, is_soft=False):
    classes, smoothing = shape[-1], draw.pick(0.0, 0.2)
    weights = draw.pick(None, np.abs(normal(classes)) + 0.1)
    ignored = None if is_soft else draw.pick(None, -100, 1)
    targets = np.abs(normal(*shape, seed=1))
    if not is_soft:
        targets = draw.indices(classes, shape[:-1])
        targets.flat[1::3] = 0 if ignored is None else ignored
        targets.flat[0] = 0

    def ours(x, y):
        options = {"weights": weights, "smoothing": smoothing, "ignore_index": ignored}
        return nn.cross_entropy(x, y, reduction=reduction, **options)

    def theirs(x, y):
        x, y = (t.movedim(-1, 1) if t.ndim == len(shape) > 2 else t for t in (x, y))
        return torch.nn.functional.cross_entropy(
            x,
            y,
            None if weights is None else torch.tensor(weights),
            ignore_index=-100 if ignored is None else ignored,
            reduction=reduction,
            label_smoothing=smoothing,
        )

    check(ours, theirs, normal(*shape) * 3, targets)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("is_soft", [False, True])
def test_cross_entropy(check, draw, reduction, is_soft):
    shape = draw.integers(2, 5, draw.integer(1, 3))
    check_cross_entropy(check, draw, shape, reduction, is_soft)


def test_cross_entropy_in_fused_kernels(check):
    for seed in range(4):
        check_cross_entropy(check, Draws(seed), (40, 30), "mean")


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_elementwise_losses(check, draw, reduction):
    check_elementwise(check, draw, draw.integers(1, 4, draw.integer(1, 3)), reduction)


def test_elementwise_losses_in_fused_kernels(check):
    check_elementwise(check, Draws(0), (40, 30), "mean")


def check_elementwise(check, draw, shape, reduction):
    def both(name, x, y, peer_name=None, peer_options=None, **options):
        def theirs(x, y):
            given = (peer_options or options).items()
            given = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in given}
            return getattr(torch.nn.functional, peer_name or name)(
                x, y, reduction=reduction, **given
            )

        ours = functools.partial(getattr(nn, name), reduction=reduction, **options)
        check(ours, theirs, x, y)

    x, y = normal(*shape) * 3, normal(*shape, seed=1)
    chances = 1 / (1 + np.exp(-y))
    both("mse_loss", x, y)
    both("l1_loss", x, y)
    both("huber_loss", x, y, delta=draw.pick(1.0, 0.3, 2.5))
    both("binary_cross_entropy_with_logits", x * 30, chances)
    weights, positive = np.abs(normal(*shape, seed=2)), np.abs(normal(shape[-1], seed=3))
    peer = {"weight": weights, "pos_weight": positive}
    options = {"weights": weights, "positive_weights": positive, "peer_options": peer}
    both("binary_cross_entropy_with_logits", x, chances, **options)
    reduction = draw.pick(reduction, "batchmean")
    both("kl_div_loss", x, chances, "kl_div")
    both("kl_div_loss", x, np.log(chances), "kl_div", log_target=True)


@pytest.mark.parametrize(("targets", "expected"), [([0, 9], math.log(2)), ([9, 9], 0)])
def test_padding_does_not_count(backend, targets, expected):
    logits = Tensor.zeros((2, 2), backend).require_grad()
    loss = nn.cross_entropy(logits, Tensor(targets, backend), ignore_index=9)
    assert loss.item() == pytest.approx(expected)
    first = [-0.5, 0.5] if expected else [0, 0]
    assert logits.grad(loss.backward()).tolist() == [first, [0, 0]]


def test_a_class_of_probability_zero_adds_nothing(backend):
    logs, targets = Tensor([[0, -math.inf]], backend).require_grad(), Tensor([[1.0, 0]], backend)
    for loss in (nn.cross_entropy(logs, targets), nn.kl_div_loss(logs, targets)):
        assert loss.item() == 0
        assert logs.grad(loss.backward()).isfinite().all()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64"])
def test_targets_of_any_integer_dtype(backend, dtype):
    logits = Tensor(normal(2, 3), backend)
    expected = nn.cross_entropy(logits, Tensor([2, 0], backend))
    for ignored in (None, -100):
        loss = nn.cross_entropy(logits, Tensor([2, 0], backend.inner, dtype), ignore_index=ignored)
        assert_close(loss, expected)
